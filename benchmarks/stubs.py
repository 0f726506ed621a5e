"""A CuPy whose launches do nothing, and CPU tensors that pass for CUDA ones."""

import contextlib
import ctypes
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch


def nothing(*args, **options):
    return None


class Memory:
    """Host memory, so that the state which a buffer writes can be read back."""

    def __init__(self, size):
        self._bytes = ctypes.create_string_buffer(size)
        self.ptr = ctypes.addressof(self._bytes)


class Pointer:
    ptr = 1 << 20

    def __init__(self, size=0):
        pass

    def __add__(self, offset):
        return self


class Array:
    data = Pointer()

    def __init__(self, shape, dtype, memptr=None):
        pass


class Stream:
    ptr = 0
    synchronize = wait_event = nothing

    @classmethod
    def from_external(cls, foreign):
        stream = cls()
        stream.ptr = foreign.__cuda_stream__()[1]
        return stream


Stream.null = Stream()


class Event:
    done = True
    __init__ = record = synchronize = nothing


class Module:
    __init__ = nothing

    def get_function(self, name):
        return SimpleNamespace(kernel=lambda grid, block, args, shared_mem, stream: None)


def _cupy():
    runtime = SimpleNamespace(
        **dict.fromkeys(["setDevice", "memsetAsync", "deviceSynchronize"], nothing),
        **dict.fromkeys(["memcpyHostToDevice", "memcpyDeviceToHost"]),
        CUDARuntimeError=RuntimeError,
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        memGetInfo=lambda: (1 << 40, 1 << 40),
        streamIsCapturing=lambda stream: False,
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
    )
    cupy = ModuleType("cupy")
    cupy.ndarray, cupy.RawModule = Array, Module
    cupy.cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(ctxGetCurrent=lambda: 1, ctxSetCurrent=nothing),
        function=SimpleNamespace(CPointer=int),
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
        get_current_stream=lambda device: Stream.null,
        alloc=Pointer,
        Device=type("Device", (), {}),
        Event=Event,
        Memory=Memory,
        PinnedMemory=Memory,
        Stream=Stream,
    )
    return cupy


@contextlib.contextmanager
def stubbed(stream=0):
    """In this block a buffer with backend="cupy" runs on the stubs, with `stream` as torch's current one."""
    empty, outer = torch.empty, sys.modules.get("cupy")
    sys.modules["cupy"] = _cupy()
    try:
        with (
            mock.patch.multiple(torch.cuda, is_available=lambda: True),
            mock.patch.multiple(torch._C, create=True, _cuda_getCurrentRawStream=lambda device: stream),
            mock.patch.multiple(torch.Tensor, is_cuda=True, get_device=lambda tensor: 0),
            mock.patch.object(torch, "empty", lambda *size, device, **options: empty(*size, **options)),
        ):
            yield
    finally:
        del sys.modules["cupy"]
        if outer:
            sys.modules["cupy"] = outer
