"""What makes torch's CPU build look as if it had CUDA."""

import functools

import torch

from emulator import capsules, contexts, runtime_api, torch_memory, torch_streams, torch_tensors
from emulator.torch_streams import index_of

_FACTORIES = "empty empty_strided zeros ones full arange linspace eye rand randn randint randperm normal"
_LIKES = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_METHODS = "new_empty new_zeros new_ones new_full"
_from_dlpack, _apply = torch._C._from_dlpack, torch.nn.Module._apply


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _factory(name, original):
    """A function that makes a tensor without data from the host."""

    @functools.wraps(original)
    def make(*arguments, **keywords):
        device = keywords.get("device")
        if keywords.pop("pin_memory", False):
            return original(*arguments, **keywords).pin_memory()
        if not _is_cuda(device):
            if device is not None and arguments and isinstance(arguments[0], torch_tensors.CudaTensor):
                arguments = (torch.empty(arguments[0].shape, dtype=arguments[0].dtype), *arguments[1:])
            return original(*arguments, **keywords)
        requires_grad, keywords["device"] = keywords.pop("requires_grad", False), torch.device("cpu")
        random = name.startswith(("rand", "normal"))
        made = torch_tensors.compute(original, name, arguments, keywords, index_of(device), random=random)
        return made.requires_grad_(requires_grad)

    return make


def _converter(original):
    """A function that makes a tensor from data."""

    @functools.wraps(original)
    def convert(data, *arguments, device=None, **keywords):
        if not _is_cuda(device) and (device is None or not isinstance(data, torch_tensors.CudaTensor)):
            return original(data, *arguments, device=device, **keywords)
        requires_grad = keywords.pop("requires_grad", False)
        made = original(data, *arguments, **keywords).to(device)
        return made.requires_grad_() if requires_grad else made

    return convert


def _new_tensor(self, data, *, dtype=None, device=None, requires_grad=False):
    device = self.device if device is None else device
    return torch.tensor(data, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad)


def _cuda(self, device=None, non_blocking=False):
    return self.to(torch.device("cuda", index_of(device)), non_blocking=non_blocking)


def _read_capsule(capsule):
    device = capsules.take_label(capsule)
    tensor = _from_dlpack(capsule)
    return tensor if device is None else torch_tensors.wrapped(tensor, device)


def _apply_to_module(self, fn, recurse=True):
    """Assigning to `data`, as `Module.to` would, leaves a parameter its class."""
    outer = torch.__future__.get_swap_module_params_on_conversion()
    moves = any(fn(torch.empty(0, device=p.device)).is_cuda != p.is_cuda for p in self.parameters(False))
    torch.__future__.set_swap_module_params_on_conversion(outer or moves)
    try:
        return _apply(self, fn, recurse)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(outer)


def _check_optimizer(self):
    """Torch makes this check only where its C++ finds a GPU."""
    if torch.cuda.is_current_stream_capturing() and not all(g["capturable"] for g in self.param_groups):
        raise RuntimeError(
            f"Attempting CUDA graph capture of {type(self).__name__}, but capturable is False."
        )


def _mem_get_info(device=None):
    with contexts.visiting(index_of(device)):
        return runtime_api.memGetInfo()


def _wrap_all(owner, names):
    return {name: _factory(name, getattr(owner, name)) for name in names.split()}


def _from_streams(names):
    return {name: getattr(torch_streams, name) for name in names.split()}


# Each object that the emulator changes, and the attributes that it gives it.
REPLACEMENTS = [
    (
        torch.cuda,
        {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "device_count": lambda: contexts.DEVICES,
            "current_device": contexts.getDevice,
            "set_device": lambda device: contexts.setDevice(index_of(device)),
            "device": lambda device: contexts.visiting(index_of(device)),
            "get_device_name": lambda device=None: "Emulated GPU",
            "mem_get_info": _mem_get_info,
            "manual_seed": torch_tensors.generator.manual_seed,
            "manual_seed_all": torch_tensors.generator.manual_seed,
            "get_rng_state": lambda device=None: torch_tensors.generator.get_state(),
            "set_rng_state": lambda state, device=None: torch_tensors.generator.set_state(state),
            "stream": torch_streams.use_stream,
            **_from_streams("Stream ExternalStream Event current_stream default_stream set_stream"),
            **_from_streams("CUDAGraph graph graph_pool_handle is_current_stream_capturing"),
            **_from_streams("synchronize empty_cache"),
        },
    ),
    (
        torch._C,
        {
            "_cuda_getCurrentRawStream": torch_streams.raw_stream,
            "_cuda_getDevice": contexts.getDevice,
            "_cuda_isCurrentStreamCapturing": torch_streams.is_current_stream_capturing,
            "_from_dlpack": _read_capsule,
        },
    ),
    (
        torch,
        {
            **_wrap_all(torch, f"{_FACTORIES} {_LIKES}"),
            **{name: _converter(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")},
        },
    ),
    (
        torch.Tensor,
        {
            **_wrap_all(torch.Tensor, _METHODS),
            "new_tensor": _new_tensor,
            "to": torch_tensors.to,
            "cuda": _cuda,
            "pin_memory": lambda self: torch_memory.pinned(self).copy_(self),
            "is_pinned": torch_memory.is_pinned,
        },
    ),
    (torch.nn.Module, {"_apply": _apply_to_module}),
    (torch.optim.Optimizer, {"_accelerator_graph_capture_health_check": _check_optimizer}),
]
