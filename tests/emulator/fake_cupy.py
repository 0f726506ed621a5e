"""The modules that stand in for CuPy's. Whatever is not listed here is an AttributeError."""

import importlib.machinery
import importlib.util

from emulator import arrays, captures, contexts, errors, kernels, memory, runtime_api, streams

MODULES = {}


def _module(name, *members, **values):
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    module.__file__ = __file__  # `inspect` trips over a loaded module whose file is None
    vars(module).update({member.__name__: member for member in members}, **values)
    MODULES[name] = module
    return module


_MEMORY = (memory.alloc, memory.Memory, memory.MemoryPointer, memory.UnownedMemory)

_runtime = _module(
    "cupy.cuda.runtime",
    errors.CUDARuntimeError,
    runtime_api.memcpyAsync,
    runtime_api.memsetAsync,
    runtime_api.memGetInfo,
    runtime_api.getDeviceCount,
    contexts.getDevice,
    contexts.setDevice,
    streams.deviceSynchronize,
    streams.streamSynchronize,
    streams.streamIsCapturing,
    runtime_api.getDeviceProperties,
    runtime_api.runtimeGetVersion,
    runtime_api.driverGetVersion,
    memcpyHostToDevice=runtime_api.HOST_TO_DEVICE,
    memcpyDeviceToHost=runtime_api.DEVICE_TO_HOST,
    memcpyDeviceToDevice=runtime_api.DEVICE_TO_DEVICE,
    streamCaptureModeGlobal=captures.GLOBAL,
    streamCaptureModeThreadLocal=captures.THREAD_LOCAL,
    streamCaptureModeRelaxed=captures.RELAXED,
)
_cuda = _module(
    "cupy.cuda",
    *_MEMORY,
    memory.PinnedMemory,
    streams.Device,
    streams.Event,
    streams.Graph,
    streams.Stream,
    streams.get_current_stream,
    memory=_module("cupy.cuda.memory", *_MEMORY, errors.OutOfMemoryError),
    runtime=_runtime,
    driver=_module(
        "cupy.cuda.driver", errors.CUDADriverError, contexts.ctxGetCurrent, contexts.ctxSetCurrent
    ),
    function=_module("cupy.cuda.function", kernels.CPointer),
)
cupy = _module(
    "cupy",
    kernels.RawModule,
    memory.get_default_memory_pool,
    arrays.ndarray,
    arrays.empty,
    arrays.zeros,
    arrays.arange,
    arrays.asarray,
    arrays.ascontiguousarray,
    arrays.from_dlpack,
    *arrays.COMPUTED,
    cuda=_cuda,
    __version__="14.0.0+emulated",
)
