"""CuPy's arrays. They are opaque: values get out only through `get`, DLPack or a kernel."""

import inspect
import math
import types

import numpy as np

from emulator import capsules
from emulator.contexts import getDevice, visiting
from emulator.counting import counts
from emulator.errors import Fault
from emulator.memory import MemoryPointer, UnownedMemory, alloc, check_range
from emulator.pools import ANY_DEVICE
from emulator.queues import Mark, call
from emulator.runtime_api import HOST_TO_DEVICE, check_pageable, memcpyAsync, memsetAsync
from emulator.streams import (
    LEGACY_STREAM,
    Device,
    get_current_stream,
    queue_for_work,
    queue_of,
    streamSynchronize,
)


def _host_view(address, shape, dtype, strides=None, owner=None):
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "strides": strides,
        "data": (address or 1, False),  # NumPy refuses null even for an empty array
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _address(view):
    return view.__array_interface__["data"][0]


def _check_view(what, view, device):
    if view.size:
        reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
        first = _address(view) + sum(step for step in reach if step < 0)
        check_range(what, first, sum(map(abs, reach)) + view.itemsize, device)


def _assign(target, target_device, source, source_device):
    """A device of None stands for the host."""
    for view, device in ((target, target_device), (source, source_device)):
        if device is not None:
            _check_view("array copy", view, device)
    np.copyto(target, source, casting="unsafe")


def _from_view(name):
    return property(lambda self: getattr(self._view, name))


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        dtype = np.dtype(dtype)
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {dtype}")
        if memptr is None:
            memptr = alloc(math.prod(shape) * dtype.itemsize)
        if not isinstance(memptr, MemoryPointer):
            raise TypeError(f"Cannot convert {type(memptr).__name__} to MemoryPointer")
        self.data = memptr
        # It does not own the memory, so that queued work does not keep a block out of the pool.
        self._view = _host_view(memptr.ptr, shape, dtype, strides and tuple(strides))

    shape = _from_view("shape")
    strides = _from_view("strides")
    dtype = _from_view("dtype")
    ndim = _from_view("ndim")
    size = _from_view("size")
    itemsize = _from_view("itemsize")
    nbytes = _from_view("nbytes")
    flags = _from_view("flags")

    @property
    def device(self):
        return self.data.device

    def __len__(self):
        return len(self._view)

    def __repr__(self):
        return f"<emulated cupy.ndarray {self.shape} {self.dtype} on device {self.data.device_id}>"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __bool__(self):
        raise Fault("the truth of a device array is a hidden sync")

    def __eq__(self, other):
        raise Fault("emulated arrays have no arithmetic; compare what `get()` returns")

    def _like(self, view):
        offset = _address(view) - self.data.ptr if view.size else 0
        return ndarray(view.shape, view.dtype, self.data + offset, view.strides)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if not all(
            type(part) in (int, slice, type(None), type(...)) or isinstance(part, np.integer)
            for part in parts
        ):
            raise Fault("emulated arrays have only basic indexing")
        return self._like(self._view[parts if ... in parts else (*parts, ...)])

    @call
    def __setitem__(self, index, source):
        if not isinstance(source, ndarray):
            raise Fault("emulated arrays are assigned only other arrays")
        counts.launches += 1
        queue_for_work().submit(_assign, self[index]._view, getDevice(), source._view, getDevice())

    def swapaxes(self, axis1, axis2):
        return self._like(self._view.swapaxes(axis1, axis2))

    def transpose(self, *axes):
        return self._like(self._view.transpose(*axes))

    @property
    def T(self):
        return self.transpose()

    def reshape(self, *shape):
        view = self._view.reshape(*shape)
        if view.size and not np.may_share_memory(view, self._view):
            return self.copy().reshape(*shape)
        return self._like(view)

    def copy(self):
        return _converted(self, self.dtype)

    @call
    def get(self):
        result, stream = np.empty(self.shape, self.dtype), get_current_stream()
        if result.size:
            with self.device:  # too late to decide the stream, as in CuPy
                queue = queue_of(stream.ptr)
            check_pageable(queue)
            counts.from_device += 1
            queue.submit(_assign, result, None, self._view, self.data.device_id)
            queue.synchronize()
        return result

    @call
    def set(self, arr):
        """A copy from pageable memory on the current stream. The driver takes the bytes at once."""
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"Only a numpy.ndarray of {self.dtype} can be set to this array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        values, stream = np.ascontiguousarray(arr), get_current_stream()
        with self.device:
            memcpyAsync(self.data.ptr, values.ctypes.data, self.nbytes, HOST_TO_DEVICE, stream.ptr)

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
            "stream": get_current_stream().ptr or LEGACY_STREAM,
        }

    def __dlpack_device__(self):
        return (capsules.CUDA, self.data.device_id)

    @call
    def __dlpack__(self, *, stream=None, max_version=None):
        """The host waits for nothing, and with `stream=-1` no stream does."""
        if stream is not None and (not isinstance(stream, int) or stream < -1 or stream == 0):
            raise ValueError(f"On CUDA, the stream of the DLPack protocol is -1, or 1 or more, not {stream}")
        if stream != -1 and (consumer := queue_of(stream or LEGACY_STREAM)) is not queue_for_work():
            consumer.wait(Mark(queue_for_work()))
        return capsules.labelled(owning_view(self).__dlpack__(), self.__dlpack_device__())


def owning_view(array):
    """A NumPy array on the same memory, which keeps it allocated."""
    return _host_view(array.data.ptr, array.shape, array.dtype, array.strides, owner=array)


@call
def _converted(array, dtype):
    """A copy on the current device."""
    result = ndarray(array.shape, dtype)
    if result.size:
        counts.launches += 1
        queue_for_work().submit(_assign, result._view, getDevice(), array._view, ANY_DEVICE)
    return result


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    array = ndarray(shape, dtype)
    memsetAsync(array.data.ptr, 0, array.nbytes, get_current_stream().ptr)
    return array


@call
def arange(start, stop=None, step=1, dtype=None):
    values = np.arange(*((0, start) if stop is None else (start, stop)), step, dtype=dtype)
    array = ndarray(values.shape, values.dtype)
    if array.size:
        counts.launches += 1
        queue_for_work().submit(_assign, array._view, getDevice(), values, None)
    return array


def _borrowed(owner, address, shape, dtype, strides, device=-1):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = UnownedMemory(address, size, owner, device if size else getDevice())
    return ndarray(shape, dtype, MemoryPointer(memory, 0), strides)


@call
def asarray(a, dtype=None):
    if not isinstance(a, ndarray) and (given := getattr(a, "__cuda_array_interface__", None)):
        a = _borrowed(a, given["data"][0], given["shape"], given["typestr"], given.get("strides"))
        if given.get("stream") is not None:
            streamSynchronize(given["stream"])
    if isinstance(a, ndarray):
        dtype = a.dtype if dtype is None else dtype
        same = a.dtype == dtype and a.data.device_id == getDevice()
        return a if same else _converted(a, dtype)
    values = np.asarray(a, dtype)
    values = values.astype(values.dtype.newbyteorder("="), order="F" if values.flags.fnc else "C")
    array = ndarray(values.shape, values.dtype, alloc(values.nbytes), values.strides)
    if array.size:  # CuPy sends a pinned copy, which it does not wait for and which a graph would outlive
        check_pageable(queue_for_work())
        counts.to_device += 1
        queue_for_work().submit(_assign, array._view, getDevice(), values, None)
    return array


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type {type(a).__name__}")
    dtype = a.dtype if dtype is None else dtype
    if a.dtype != dtype or not a.flags.c_contiguous:
        if a.data.device_id != getDevice():
            raise ValueError("The device where the array resides is different from the current device")
        a = _converted(a, dtype)
    return a if a.ndim else a.reshape(1)


def _computed(function, names):
    """A CuPy function that is NumPy's, as one launch on the current stream. It has these parameters."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])

    @call
    def launch(*arguments, **options):
        signature.bind(*arguments, **options)
        device, views = getDevice(), []
        arguments = [_on_host(argument, views) for argument in arguments]

        def run(target):
            for view in views:
                _check_view(function.__name__, view, device)
            _assign(target, device, function(*arguments, **options), None)

        with np.errstate(all="ignore"):  # the inputs may not be ready, and only shape and dtype count
            trial = np.asarray(function(*map(_blank, arguments), **options))
        result = ndarray(trial.shape, trial.dtype)
        counts.launches += 1
        queue_for_work().submit(run, result._view)
        return result

    launch.__name__, launch.__signature__ = function.__name__, signature
    return launch


def _on_host(value, views):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list):
        return [_on_host(part, views) for part in value]
    if isinstance(value, ndarray):
        views.append(value := value._view)
    return value


def _blank(value):
    if isinstance(value, list):
        return [_blank(part) for part in value]
    return np.zeros_like(value) if isinstance(value, np.ndarray) else value


_FUNCTIONS = {
    **dict.fromkeys([np.add, np.multiply, np.floor_divide, np.remainder, np.not_equal], "x1 x2"),
    np.where: "condition x y",
    np.concatenate: "tup",
    np.take: "a indices axis",
}
COMPUTED = [_computed(function, names) for function, names in _FUNCTIONS.items()]


def from_dlpack(array):
    if isinstance(array, ndarray):
        return array[...]
    kind, device = array.__dlpack_device__()
    if kind != capsules.CUDA:
        raise BufferError("Only arrays on a CUDA device can be imported to CuPy")
    with Device(device):
        capsule = array.__dlpack__(stream=get_current_stream().ptr or LEGACY_STREAM)
    capsules.take_label(capsule)
    view = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **options: capsule))
    with visiting(device):
        return _borrowed(view, _address(view), view.shape, view.dtype, view.strides, device)
