"""Just enough of torch's CUDA side, on top of its CPU build.

As in the real pair, torch and CuPy share the current device, but each has its own current stream.
"""

import contextlib
import threading

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from emulator import arrays, streams
from emulator.counting import counts
from emulator.queues import call
from emulator.streams import Device, queue_of


def _index(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return streams.check_device(streams.current.device if device is None else device)


class Stream:
    def __init__(self, device=None, *, _null=False):
        self.device = torch.device("cuda", _index(device))
        with Device(self.device.index):
            self._stream = streams.Stream(null=_null, non_blocking=True)
        self.cuda_stream = self._stream.ptr
        self._queue = queue_of(self.cuda_stream, self.device.index)

    @call
    def wait_stream(self, stream):
        self._queue.submit(stream._queue.run, stream._queue.submitted)

    @call
    def synchronize(self):
        self._queue.synchronize()


class _Current(threading.local):
    def __init__(self):
        self.streams = [Stream(device, _null=True) for device in range(streams.DEVICES)]


_current = _Current()


def current_stream(device=None):
    return _current.streams[_index(device)]


@contextlib.contextmanager
def use_stream(stream):
    index = stream.device.index
    outer, _current.streams[index] = _current.streams[index], stream
    try:
        with Device(index):
            yield
    finally:
        _current.streams[index] = outer


# What replaces the members of `torch.cuda`.
CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "current_device": lambda: streams.current.device,
    "current_stream": current_stream,
    "Stream": Stream,
    "stream": use_stream,
    "synchronize": lambda device=None: Device(_index(device)).synchronize(),
}

_plain = torch._C.DisableTorchFunctionSubclass
_HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__repr__"}
_SPLITS = {"unbind", "split", "chunk"}


class CudaTensor(torch.Tensor):
    """A tensor in emulated memory. What is computed from it is queued on torch's current stream."""

    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self._index)

    def get_device(self):
        return self._index

    @call
    def cpu(self):
        counts.from_device += 1
        current_stream(self._index).synchronize()
        return _unwrapped(self).clone().requires_grad_(self.requires_grad)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        return self.cpu().numpy(force=True)

    def __array__(self, dtype=None, copy=None):
        return self.numpy()

    def to(self, *arguments, **keywords):
        device, dtype, _, _ = torch._C._nn._parse_to(*arguments, **keywords)
        result = self if dtype is None else super().to(dtype)
        if device is None or (device.type == "cuda" and _index(device) == self._index):
            return result
        return result.cpu() if device.type == "cpu" else cuda_tensor(result.cpu(), device)

    def __dlpack_device__(self):
        return (arrays.DLPACK_CUDA, self._index)

    @call
    def __dlpack__(self, *, stream=-1, **options):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        if stream != -1:
            producer = current_stream(self._index)._queue
            queue_of(stream or 0, self._index).submit(producer.run, producer.submitted)
        return torch.utils.dlpack.to_dlpack(_unwrapped(self))

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.__name__
        if name in _HOST_READS:
            return function(arguments[0].cpu(), *arguments[1:], **keywords)
        source = next(value for value in tree_leaves((arguments, keywords)) if isinstance(value, cls))

        def compute():
            with _plain():
                return function(*arguments, **keywords)

        if name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_"))):
            _launch(source._index, compute)
            return source
        # Only a trial run tells a view from new values, and the shape of those.
        result = compute()
        if name in _SPLITS:
            return tuple(_wrapped(view, source._index, view.requires_grad) for view in result)
        if not isinstance(result, torch.Tensor) or isinstance(result, cls):
            return result
        with _plain():
            if result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
                return _wrapped(result, source._index, result.requires_grad)
        target = _on_device(result, source._index)
        _launch(source._index, lambda: target.copy_(compute().detach()))
        return _wrapped(target, source._index, result.requires_grad)


def _unwrapped(tensor):
    with _plain():
        return tensor.detach()


def _wrapped(tensor, device, requires_grad):
    result = torch.Tensor._make_subclass(CudaTensor, tensor.detach(), requires_grad)
    result._index = device
    return result


@call
def _launch(device, action):
    counts.launches += 1
    current_stream(device)._queue.submit(action)


def _on_device(like, device):
    """An unset plain tensor in emulated memory, with the strides and storage offset of `like`."""
    with Device(device), current_stream(device)._stream:
        memory = arrays.empty(like.untyped_storage().nbytes(), np.uint8)
    storage = torch.from_numpy(arrays.owning_view(memory)).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


@call
def cuda_tensor(tensor, device=None):
    device, source = _index(device), tensor.detach().resolve_neg()
    target = _on_device(source, device)
    counts.to_device += 1
    current_stream(device).synchronize()
    target.untyped_storage().copy_(source.untyped_storage())
    return _wrapped(target, device, tensor.requires_grad)
