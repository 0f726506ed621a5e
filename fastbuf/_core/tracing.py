"""What a buffer keeps so that its calls can be traced by `torch.compile` and `jax.jit`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from sys import modules
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf._delivery import to_jax
from fastbuf._storage.schema import Schema
from fastbuf._util.untraced import is_recorded, refuse_recording
from fastbuf.arrays import Array, as_array

if TYPE_CHECKING:
    from fastbuf._core.core import Core
    from fastbuf._core.mixing import Mixer

# Without its 64-bit mode, JAX gets ids modulo this. Padding stays -1.
ID_PERIOD = 2**31

VARIES = "Compiled code needs fixed shapes, but this buffer has values of varying length. Call it outside."

_numbers = count()
handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call."""
    return (torch := modules.get("torch")) is not None and bool(torch.compiler.is_dynamo_compiling())


def refuse() -> None:
    """Before a call that a trace would make only once."""
    refuse_recording()
    to_jax.refuse_tracing()


def _is_traced() -> bool:
    if "torch" in modules and (is_compiling() or is_recorded()):
        return True
    return "jax" in modules and to_jax.is_tracing()


@functools.cache
def _quick_detector(torch: ModuleType) -> Callable[[], bool]:
    """`_is_traced` with fewer calls. The public `torch.jit.is_tracing` alone would double its time."""
    compiler, is_jit_tracing = torch.compiler, torch._C._is_tracing
    is_dynamo_compiling = compiler.is_dynamo_compiling

    def is_traced() -> bool:
        if is_dynamo_compiling() or is_jit_tracing() or (compiler._is_compiling_flag and is_recorded()):
            return True
        return "jax" in modules and to_jax.is_tracing()

    return is_traced if hasattr(compiler, "_is_compiling_flag") else _is_traced


def detector() -> Callable[[], bool]:
    """What tells a buffer that a call is being traced, in any way."""
    return _quick_detector(torch) if (torch := modules.get("torch")) else _is_traced


def add_detector(output: str, plain_cpu: bool) -> Callable[[], bool]:
    """Likewise for `add`. Looking for all tracers would cost the CPU's 10%, or 30% beside JAX.

    Its store looks for the others itself, once it finds a value that is neither NumPy's nor Python's.
    """
    if output == "jax" or not plain_cpu:
        return detector()
    return modules["torch"].compiler.is_dynamo_compiling if output == "torch" else is_compiling


def refuse_redrawing() -> None:
    """Before a draw. `torch.utils.checkpoint` restores torch's generators, but cannot know of a buffer's."""
    if (torch := modules.get("torch")) is not None and torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "A buffer cannot draw in a backward pass: under torch.utils.checkpoint, the gradient would be "
            "another batch's. Draw outside the checkpointed function or the hook, and pass the batch in."
        )


class Handle:
    """What compiled code knows of a core, or of a mix and its `mixer`. It keeps neither of them alive.

    Attributes:
        signature: Equal for those whose calls have results of equal shapes, so that they can share code.
        tokens: For torch, a tensor with this handle's number, and those of a mix's parts. Every call claims
            to change them, so the compiler keeps calls in order, and neither merges nor drops one.
        varies: Whether some field varies in length, so that no call can be traced.
    """

    def __init__(
        self, owner: object, output: str, description: object, varies: bool, mixer: Mixer | None = None
    ) -> None:
        self.varies = varies
        self.owner, self.mixer = weakref.ref(owner), mixer
        self.signature = hashlib.blake2s(repr(description).encode(), digest_size=16).hexdigest()
        self.tokens: list[Any] = []
        handles[number := next(_numbers)] = self
        if output == "torch":
            torch = modules["torch"]
            with torch.inference_mode(False):
                self.tokens.append(torch.tensor(number, device="cpu"))


def handle_of_mix(mix: object, mixer: Mixer) -> Handle | None:
    """None if a part has none."""
    parts = [handle for part in mixer.parts if (handle := part.source.handle)]
    if len(parts) < len(mixer.parts):
        return None
    description = [part.signature for part in parts], [bool(part.relabeling) for part in mixer.parts]
    varies = any(part.varies for part in parts)
    handle = Handle(mix, mixer.parts[0].source.place.output, description, varies, mixer)
    handle.tokens += [token for part in dict.fromkeys(parts) for token in part.tokens]
    return handle


class JaxLock(type(threading.RLock())):  # type: ignore[misc]
    """The lock of a buffer with `output="jax"`, which every call that cannot be traced takes.

    So such a call is refused while JAX traces, and otherwise waits for the traced calls that JAX has queued.
    Both are properties that hand back the C function, so that Ctrl-C cannot fall after the lock is taken.
    """

    was_traced = False

    @property
    def __enter__(self) -> Callable[[], bool]:
        to_jax.refuse_tracing()
        return self.acquire

    @property
    def acquire(self) -> Callable[[], bool]:
        if self.was_traced:
            jax = modules["jax"]
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # the failed function's caller gets it
                jax.effects_barrier()
        return super().acquire  # type: ignore[no-any-return]


def short_ids(ids: Array) -> Array:
    """As 32 bits."""
    return (ids & (ID_PERIOD - 1) | ids >> 63).astype(np.int32)


def id_stops(cores: Sequence[Core[Schema]]) -> list[int]:
    """Above the ids of a buffer, or of each part of a mix. Raises if 32 bits cannot tell their rows apart."""
    parts, stops = len(cores), [core.held().stop * len(cores) for core in cores]
    too_many = max(core.layout.capacity for core in cores) * parts > ID_PERIOD
    if max(stops) > ID_PERIOD and (ID_PERIOD % parts or too_many):
        raise OverflowError(
            "The ids of this mix have outgrown 32 bits. Call jax.config.update('jax_enable_x64', True), or "
            "give the mix 2, 4 or 8 parts, some with a share of 0, that each hold under 2**31 / parts rows."
        )
    return stops


def full_ids(ids: object, cores: Sequence[Core[Schema]]) -> object:
    """Ids that have passed through JAX's 32 bits as the latest that they can stand for. Others stay."""
    if isinstance(ids, list | tuple):
        return ids if set(map(type, ids)) <= {int} else [full_ids(part, cores) for part in ids]
    dtype = getattr(ids, "dtype", None)
    if not (isinstance(dtype, np.dtype) and dtype == np.int32) or max(stops := id_stops(cores)) <= ID_PERIOD:
        return ids
    short = as_array("ids", ids).astype(np.int64)
    latest = np.array(stops)[short % len(cores)] - 1
    return np.where(short == -1, -1, latest - (latest - short) % ID_PERIOD)
