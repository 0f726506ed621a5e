"""Pickle and deepcopy, which also carry a buffer's class, its place, and attributes that others gave it."""

import copy
import io
import os
import warnings
from collections.abc import Hashable
from inspect import getmembers, ismemberdescriptor
from typing import Any, TypeVar

from fastbuf._core import attach, core_of, workers
from fastbuf._core.source import Place
from fastbuf._delivery.handoff import is_host
from fastbuf.checkpoint import restore, writer
from fastbuf.checkpoint.loading import FileReader
from fastbuf.checkpoint.snapshot import frozen
from fastbuf.errors import BufferWarning

B = TypeVar("B")


def reduce(buffer: object) -> tuple[object, ...]:
    """See `object.__reduce__`."""
    file, keys, core = io.BytesIO(), list[Hashable](), core_of(buffer)
    with frozen(core) as snapshot:
        writer.write(file, snapshot, objects=keys)
        parent = workers.parent_for(core)
    place = core.place._asdict()
    if not isinstance(place["device"], str | int | None):  # or unpickling would need torch or JAX
        place["device"] = core.device
    arguments = (type(buffer), file.getvalue(), keys, place, core.seeding.given)
    return unpickle, (*arguments, parent) if parent else arguments, _state_without_core(buffer)


def unpickle(
    cls: type[B],
    data: bytes,
    keys: list[Hashable],
    place: dict[str, Any],
    seeded: bool = True,
    parent: workers.Parent | None = None,
) -> B:
    """Stored pickles call this, so a move needs a row in `_old_paths`, and new parameters need defaults."""
    source = FileReader(io.BytesIO(data), keys)
    m = source.manifest
    if place["storage_dir"] is not None and not os.path.isdir(place["storage_dir"]):
        warnings.warn(
            f"The pickled buffer's storage_dir {os.fspath(place['storage_dir'])!r} is not here, so its rows "
            "are now in memory. To choose, use buffer.save and fastbuf.load.",
            BufferWarning,
            stacklevel=2,
        )
        place = place | {"storage_dir": None}
    try:
        core = restore.new_core(m, m.capacity, Place(**place))
    except (ImportError, RuntimeError, ValueError) as error:
        on_host = place["device"] is None or is_host(place["device"])
        if on_host and "cupy" not in (place["backend"], place["output"]):
            raise
        output = "numpy" if m.output == "cupy" else m.output
        core = restore.new_core(m, m.capacity, Place(output=output, storage_dir=place["storage_dir"]))
        warnings.warn(
            f"The pickled buffer's GPU is not available, so it is now on the CPU, with output={output!r}. "
            f"To choose, use buffer.save and fastbuf.load. ({error})",
            BufferWarning,
            stacklevel=2,
        )
    restore.fill(core, source)
    core.seeding.given = seeded  # which the manifests of older pickles do not say
    if parent:
        workers.follow(core, parent)
    return attach(object.__new__(cls), core)


def duplicate(buffer: B, memo: dict[int, object]) -> B:
    """A deep copy, streamed from one buffer to the other."""
    with frozen(source := core_of(buffer)) as snapshot:
        core = restore.new_core(snapshot.manifest, source.layout.capacity, source.place)
        restore.fill(core, snapshot)
    twin: B = attach(object.__new__(type(buffer)), core)
    memo[id(buffer)] = twin  # an attribute may refer back to the buffer
    state = copy.deepcopy(_state_without_core(buffer), memo)
    if hasattr(twin, "__setstate__"):
        twin.__setstate__(state)
    elif state:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(twin).update(attributes)
        for name, value in slots.items():
            setattr(twin, name, value)
    return twin


def _state_without_core(buffer: object) -> Any:
    """What `__getstate__` gives, which a subclass may override, without the buffer's own attribute."""

    def without_core(state: object) -> object:
        if not isinstance(state, dict):
            return state
        return {name: value for name, value in state.items() if name != "_core"}

    if hasattr(buffer, "__getstate__"):
        state = buffer.__getstate__()
    else:  # Python 3.10 has no default
        slots = [name for name, _ in getmembers(type(buffer), ismemberdescriptor) if hasattr(buffer, name)]
        state = (vars(buffer), {name: getattr(buffer, name) for name in slots}) if slots else vars(buffer)
    return (without_core(state[0]), *state[1:]) if type(state) is tuple and state else without_core(state)
