"""Torch's CUDA tensors. Each operation below autograd is queued on torch's stream, to run on the CPU."""

import contextlib
import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from emulator import capsules, captures, contexts, queues, torch_memory
from emulator.counting import counts
from emulator.errors import Fault
from emulator.queues import Mark, call
from emulator.runtime_api import check_pageable
from emulator.streams import LEGACY_STREAM
from emulator.torch_memory import Place, is_pinned, on_device
from emulator.torch_streams import ExternalStream, current_stream, default_stream, index_of, queue_of

aten = torch.ops.aten
_plain = torch._C._DisableTorchDispatch
_to = torch.Tensor.to
_UNSET = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

generator = torch.Generator()  # of the devices, so that their draws do not disturb the host's


class CudaTensor(torch.Tensor):
    """To torch's C++ this is a CPU tensor, whose storage lies in emulated memory."""

    is_cuda, is_cpu = True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def device(self):
        return torch.device("cuda", self._index)

    def get_device(self):
        return self._index

    def cpu(self):
        return self.to("cpu")

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        return self.cpu().numpy(force=True)

    def __repr__(self):
        return f"{self.detach().cpu()!r}"[:-1] + f", device='{self.device}')"

    def __format__(self, specification):
        return format(self.detach().cpu(), specification)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol):
        return cuda_tensor, (self.detach().cpu().requires_grad_(self.requires_grad), self._index)

    def record_stream(self, stream):
        torch_memory.record_stream(self, stream)

    def __dlpack_device__(self):
        return (capsules.CUDA, self._index)

    def __dlpack__(self, *, stream=-1, max_version=None):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        if self._index != contexts.getDevice():
            raise BufferError("Can't export tensors on a different CUDA device index.")
        if stream == 0:
            raise AssertionError("unsupported stream on CUDA: 0.")
        if stream != -1:
            consumer = default_stream() if stream in (None, LEGACY_STREAM) else ExternalStream(stream)
            if consumer != current_stream():
                consumer.wait_stream(current_stream())
        with _plain():
            return capsules.labelled(torch.utils.dlpack.to_dlpack(self.detach()), self.__dlpack_device__())

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operation.overloadpacket.__name__
        # In inference mode, what autograd would have taken apart arrives whole.
        if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        if operation is aten.copy_.default:
            return _copy(*arguments, **keywords)
        device = _common_device(name, arguments, keywords)
        if operation.is_view or torch.Tag.inplace_view in operation.tags or name in _UNDECLARED_VIEWS:
            with _plain():
                result = operation(*arguments, **keywords)
            return tree_map_only(torch.Tensor, lambda view: wrapped(view, device), result)
        if now := _reads_values(operation, name, arguments):
            _wait(device)
        random = torch.Tag.nondeterministic_seeded in operation.tags
        return compute(operation, name, arguments, keywords, device, random=random, now=now)


def wrapped(tensor, device):
    if isinstance(tensor, CudaTensor):
        return tensor
    result = torch.Tensor._make_subclass(CudaTensor, tensor)
    result._index = device
    return result


def _common_device(name, arguments, keywords):
    tensors = [value for value in tree_leaves((arguments, keywords)) if isinstance(value, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    on_host = [tensor for tensor in tensors if not tensor.is_cuda and tensor.dim()]
    device = next(iter(devices))
    if name in _INDEXING and arguments[0].is_cuda and on_host:
        _wait(device.index)  # torch uploads the indices
    elif name.endswith("_") and isinstance(arguments[0], torch.Tensor):
        devices.add(arguments[0].device)
    # Autograd's formulas make their constants where they believe the gradient to be.
    if name not in _INDEXING or not arguments[0].is_cuda:
        devices.update(tensor.device for tensor in on_host if torch._C._current_graph_task_id() < 0)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
    return device.index


def _reads_values(operation, name, arguments):
    """Whether the host needs values from the device, as for `item()` or the shape that a mask selects."""
    if name not in _INDEXING:
        return not _READING.isdisjoint(operation.tags)
    is_fill = name != "index" and not arguments[2].is_cuda and arguments[2].numel() == 1
    return not is_fill and any(index is not None and index.dtype is torch.bool for index in arguments[1])


@call
def _wait(device):
    counts.from_device += 1
    current_stream(device).synchronize()


@contextlib.contextmanager
def _device_draws():
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _frozen(value):
    """An argument as a launch keeps it."""
    if isinstance(value, CudaTensor):
        return Place(value, value.get_device())
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _meta(value):
    if isinstance(value, Place):
        return value.meta()
    if isinstance(value, torch.Tensor) and value.dim():
        return _to(value, "meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


@call
def compute(function, name, arguments, keywords, device, *, random=False, now=False):
    """Queue a function of tensors as one launch. `now` says that the stream has just been waited for."""
    queue, given = queue_of(current_stream(device)), (arguments, keywords)
    frozen = tree_map(_frozen, given)

    def run():
        inputs = tree_map_only(Place, lambda place: place.tensor(name), frozen)
        with torch.no_grad(), _device_draws() if random else contextlib.nullcontext():
            return inputs, function(*inputs[0], **inputs[1])

    def run_later(places):
        try:
            results = [value for value in tree_leaves(run()[1]) if isinstance(value, torch.Tensor)]
        except (RuntimeError, IndexError) as error:
            raise Fault(f"{name}: device-side assert: {error}") from error
        for place, result in zip(places, results, strict=True):
            if place:
                place.tensor(name).copy_(result)

    at_once = name not in _UNSET and (now or (queues.is_idle() and not captures.active))
    if at_once:
        inputs, trial = run()
    else:  # only the shapes can be known yet
        inputs = tree_map(_meta, frozen)
        trial = function(*inputs[0], **inputs[1])
    originals = dict(zip(map(id, tree_leaves(inputs)), tree_leaves(given), strict=True))
    places = []

    def output(result):
        if id(result) in originals:  # changed in place
            places.append(None)
            return originals[id(result)]
        target = on_device(result, device)
        places.append(Place(target, device))
        if at_once:
            queue.run(queue.submitted)  # the pool's own steps
            target.copy_(result)
        return wrapped(target, device)

    outputs = tree_map_only(torch.Tensor, output, trial)
    if name not in _UNSET:
        counts.launches += not now or bool(places)
        if not at_once:
            queue.submit(run_later, places)
    return outputs


@call
def _copy(target, source, non_blocking=False):
    torch.empty(target.shape, device="meta").copy_(torch.empty(source.shape, device="meta"))  # do they fit?
    devices = [tensor.get_device() for tensor in (source, target) if tensor.is_cuda]
    queue, other = queue_of(current_stream(devices[0])), queue_of(current_stream(devices[-1]))
    host = next((tensor for tensor in (source, target) if not tensor.is_cuda), None)
    pageable = host is not None and not is_pinned(host)
    if pageable:
        check_pageable(queue)
    ends = [_frozen(end) if end.is_cuda or (pageable and end is source) else end for end in (target, source)]

    def run():
        to, values = (end.tensor("copy_") if isinstance(end, Place) else end for end in ends)
        with torch.inference_mode():
            to.data.copy_(values)

    if other is not queue:
        queue.wait(Mark(other))
    queue.submit(run)
    if other is not queue:
        other.wait(Mark(queue))
    counts.on_device += host is None
    counts.to_device += host is source
    counts.from_device += host is target
    if host is not None and (not non_blocking or (pageable and host is target)):
        queue.synchronize()
    elif pageable:
        counts.syncs += 1  # it may wait, but nothing can rely on that
    return target


def to(self, *arguments, **keywords):
    """`Tensor.to`, for tensors on the host and on a device."""
    if arguments and isinstance(other := arguments[0], torch.Tensor):
        arguments = (other.device, other.dtype, *arguments[1:])
    options = {name: value for name, value in keywords.items() if name != "copy"}
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    device = self.device if device is None else device
    if device.type == "cuda":
        device = torch.device("cuda", index_of(device))
    elif not self.is_cuda:
        return _to(self, *arguments, **keywords)
    if device == self.device:
        options = {name: keywords[name] for name in ("copy", "memory_format") if name in keywords}
        return _to(self, dtype=dtype, **options)
    with _plain():
        like = torch.empty_like(self, dtype=dtype, device="meta")
    if device.type == "cuda":
        target = wrapped(on_device(like, device.index), device.index)
    else:
        target = torch_memory.pinned(like) if non_blocking else torch.empty_like(like, device=device)
    return target.copy_(self, non_blocking)


@call
def cuda_tensor(tensor, device=None):
    device, source = index_of(device), tensor.detach().resolve_neg()
    target = on_device(source, device)
    counts.to_device += 1
    current_stream(device).synchronize()
    target.untyped_storage().copy_(source.untyped_storage())
    return wrapped(target, device).requires_grad_(tensor.requires_grad)
