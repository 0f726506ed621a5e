"""Calls inside `torch.compile` and `jax.jit`.

Such a call is recorded with the shapes of its results. When the compiled code runs, it makes the same call
eagerly, so both give the same rows.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from fastbuf._core.tracing import Handle, is_compiling
from fastbuf._storage.batches import WINDOW_OPTIONS
from fastbuf._util.untraced import refuse_recording
from fastbuf.batch import Batch


def read(
    method: Callable[..., Batch],
    owner: object,
    handle: Handle | None,
    values: dict[str, Any],
    window: tuple[object, ...] = (),
    **options: object,
) -> Batch:
    """Record a read. `values` may differ each time that it runs. The rest decide its batch's shapes."""
    if window:
        options = options | dict(zip(WINDOW_OPTIONS, window, strict=False))  # only draws have a stride
    batch: Batch = _library().call(method, owner, handle, values, options)
    return batch


def write(method: Callable[..., object], owner: object, handle: Handle | None, values: dict[str, Any]) -> Any:
    """Record an add or an update."""
    return _library().call(method, owner, handle, values, {})


def _library() -> ModuleType:
    if is_compiling():
        from fastbuf._traced import with_torch

        return with_torch
    refuse_recording()
    from fastbuf._traced import with_jax

    return with_jax
