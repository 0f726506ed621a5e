"""Pickle and deepcopy, which also carry a buffer's class, its place, and attributes that others gave it."""

import copy
import io
import os
import warnings
from typing import Any, TypeVar

from fastbuf._delivery.handoff import is_host
from fastbuf.base import BaseBuffer
from fastbuf.buffer import Buffer
from fastbuf.checkpoint import restore, writer
from fastbuf.checkpoint.loading import Reader
from fastbuf.checkpoint.snapshot import frozen
from fastbuf.errors import BufferWarning
from fastbuf.fields import Field
from fastbuf.replay import ReplayBuffer

B = TypeVar("B", bound=BaseBuffer)

# The attributes that the constructor sets, by whether the buffer holds transitions.
_own_names: dict[bool, frozenset[str]] = {}


def reduce(buffer: BaseBuffer) -> tuple[Any, ...]:
    """See `object.__reduce__`."""
    file, keys = io.BytesIO(), list[Any]()
    with frozen(buffer) as snapshot:
        writer.write(file, snapshot, objects=keys)
    place = _place(buffer)
    if not isinstance(place["device"], str | int | None):  # a library's own, which would need it to unpickle
        place["device"] = buffer.device
    return unpickle, (type(buffer), file.getvalue(), keys, place), _foreign_state(buffer)


def unpickle(cls: type[B], data: bytes, keys: list[Any], place: dict[str, Any]) -> B:
    """Pickles name this function, so it must keep its name and its module."""
    source = Reader(io.BytesIO(data), keys)
    m = source.manifest
    if place["storage_dir"] is not None and not os.path.isdir(place["storage_dir"]):
        warnings.warn(
            f"The pickled buffer's storage_dir {os.fspath(place['storage_dir'])!r} is not here, so its rows "
            "are now in memory. To choose, use buffer.save and fastbuf.load.",
            BufferWarning,
            stacklevel=2,
        )
        place = place | {"storage_dir": None}
    buffer: B
    try:
        buffer = restore.new_buffer(m, cls, m.capacity, **place)
    except (ImportError, RuntimeError, ValueError) as error:
        on_host = place["device"] is None or is_host(place["device"])
        if on_host and "cupy" not in (place["backend"], place["output"]):
            raise
        output = "numpy" if m.output == "cupy" else m.output
        buffer = restore.new_buffer(m, cls, m.capacity, output=output, storage_dir=place["storage_dir"])
        warnings.warn(
            f"The pickled buffer's GPU is not available, so it is now on the CPU, with output={output!r}. "
            f"To choose, use buffer.save and fastbuf.load. ({error})",
            BufferWarning,
            stacklevel=2,
        )
    restore.fill(buffer, source)
    return buffer


def duplicate(buffer: B, memo: dict[int, Any]) -> B:
    """A deep copy, streamed from one buffer to the other."""
    with frozen(buffer) as snapshot:
        m = snapshot.manifest
        twin: B = restore.new_buffer(m, type(buffer), m.capacity, **_place(buffer))
        restore.fill(twin, snapshot)
    memo[id(buffer)] = twin  # an attribute may refer back to the buffer
    state = copy.deepcopy(_foreign_state(buffer), memo)
    if hasattr(twin, "__setstate__"):
        twin.__setstate__(state)
    elif state:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(twin).update(attributes)
        for name, value in slots.items():
            setattr(twin, name, value)
    return twin


def _place(buffer: BaseBuffer) -> dict[str, Any]:
    return {name: getattr(buffer, f"_{name}") for name in ("backend", "output", "device", "storage_dir")}


def _foreign_state(buffer: BaseBuffer) -> Any:
    """What `__getstate__` gives, which a subclass may override, without the buffer's own attributes."""
    linked = isinstance(buffer, ReplayBuffer)
    if linked not in _own_names:  # a tiny buffer shows which those are, so no list can fall out of date
        device = buffer._device if buffer._backend == "cupy" else None
        place: dict[str, Any] = {"backend": buffer._backend, "output": "numpy", "device": device}
        tiny = ReplayBuffer(1, Field(), Field(), **place) if linked else Buffer(1, {"x": Field()}, **place)
        _own_names[linked] = frozenset(vars(tiny))

    def foreign(state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        return {name: value for name, value in state.items() if name not in _own_names[linked]}

    state = buffer.__getstate__()
    return (foreign(state[0]), *state[1:]) if type(state) is tuple and state else foreign(state)
