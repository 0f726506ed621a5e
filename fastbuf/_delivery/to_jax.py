"""Hand the NumPy or CuPy arrays of a batch to JAX, through DLPack."""

import functools
import math
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape, as_array

ALIGNMENT = 64  # JAX copies host memory that is less aligned
_NARROW = {np.dtype(np.int64): np.int32, np.dtype(np.uint64): np.uint32}


def empty_aligned(shape: Shape, dtype: np.dtype) -> Array:
    """Like `np.empty`, for an array that JAX need not copy."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)


def is_tracing() -> bool:
    """Whether JAX is recording a computation, which would keep what is read now as a constant."""
    if (jax := sys.modules.get("jax")) is None:
        return False
    state, eager = _trace_states()
    # Under `grad` or `vmap` alone, Python runs at every call, and arithmetic on constants gives values.
    return state() is not eager and isinstance(jax.lax.add(0, 0), jax.core.Tracer)


def refuse_tracing() -> None:
    if is_tracing():
        raise RuntimeError(
            "This call cannot be made inside jax.jit, scan or another traced function, which would keep its "
            "result for ever. Make it outside, and pass the result in. With output='jax', a buffer's add, "
            "sample, get, their sequences and its updates can be traced, and so can a Mix."
        )


@functools.cache
def _trace_states() -> tuple[Callable[[], object], object]:
    """What tells this thread's state of tracing, and its answer outside all transformations."""
    try:
        old, new = import_module("jax.core"), import_module("jax.extend.core")  # it moved in JAX 0.10
        state = functools.partial(getattr(new, "find_top_trace", None) or old.find_top_trace, ())
        if hasattr(context := getattr(import_module("jax._src.core"), "trace_ctx", None), "trace"):
            state = functools.partial(getattr, context, "trace")  # the same, in half the time
        with old.eval_context():
            return state, state()
    except (ImportError, AttributeError, TypeError):
        # Buffers with other outputs come here too, in programs whose JAX is too old for `output="jax"`.
        return getattr(import_module("jax.core"), "trace_state_clean", lambda: True), True


def find_device(jax: ModuleType, device: object) -> Any:
    """The JAX device for one of its own, or for a name such as "cuda:1"."""
    if isinstance(device, jax.Device):
        return device
    platform, _, number = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(
            f"JAX cannot use device={device!r} ({error}). Install JAX for that device, or pass device='cpu'."
        ) from error


def name_of(device: object) -> str:
    """A name that `find_device` takes. How JAX prints its devices varies with its version."""
    if not type(device).__module__.startswith("jax") or not hasattr(device, "platform"):
        return str(device)
    return f"{device.platform}:{import_module('jax').local_devices(backend=device.platform).index(device)}"


def converter(device: Any) -> Callable[[Any], Any]:
    """A function from an array to a JAX array of the same values, on `device`."""
    jax = import_module("jax")
    quickly = _quick_importer(device)

    def slowly(array: object) -> object:
        with jax.ensure_compile_time_eval():  # a field that is first read under `jit` must not be a tracer
            return jax.dlpack.from_dlpack(array, device)

    def to_jax(array: Any) -> Any:
        if array.dtype.itemsize == 8 and not jax.config.jax_enable_x64:
            if array.dtype.kind == "f":  # which JAX would round
                with jax.enable_x64(True):
                    return slowly(array)
            narrow = narrowed(as_array("a field", array))
            array = narrow if type(array) is np.ndarray else array  # on a GPU, JAX narrows it there
        if quickly and type(array) is np.ndarray:
            return quickly(array)
        return slowly(array)

    return to_jax


def _quick_importer(device: Any) -> Callable[[Array], object] | None:
    """The private call inside `from_dlpack`, if this JAX has it.

    With it, `sample(256)` and the reading of five fields take 40 µs in place of 190 (JAX 0.10, on the CPU).
    """
    if device.platform != "cpu" or device.local_hardware_id:
        return None
    try:
        read = import_module("jaxlib._jax").dlpack_managed_tensor_to_buffer

        def quickly(array: Array) -> Any:
            return read(array.__dlpack__(), device, None, None)

        return quickly if quickly(np.arange(3, dtype=np.int32)).tolist() == [0, 1, 2] else None
    except Exception:
        return None


def narrowed(array: Array) -> Array:
    """JAX would do the same, but let large values wrap around."""
    narrow = array.astype(_NARROW[array.dtype])
    if (narrow != array).any():
        raise OverflowError(
            f"This {array.dtype} field holds values beyond 32 bits, which JAX does not keep by default. Call "
            "jax.config.update('jax_enable_x64', True), or pass output='numpy'."
        )
    return narrow
