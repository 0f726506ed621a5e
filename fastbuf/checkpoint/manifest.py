"""The manifest: everything about a buffer but its arrays, and which arrays follow from it."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastbuf import nesting
from fastbuf._delivery.handoff import OUTPUTS
from fastbuf._storage.schema import MAX_ENVS, RESERVED_EXTRAS, Records, read_reward
from fastbuf._util import options
from fastbuf.arrays import Array
from fastbuf.checkpoint import specs
from fastbuf.checkpoint.specs import StoredField, StoredSpec
from fastbuf.errors import CheckpointError
from fastbuf.fields import Field, read_named_specs, read_spec
from fastbuf.frames import Framing
from fastbuf.nesting import leaves_of
from fastbuf.priority import Prioritized

MANIFEST = "manifest.json"
FORMAT = "fastbuf"
VERSION = 3
MAX_MANIFEST_BYTES = 1 << 24

# Large enough to spread the cost of a call, and small enough to stay in the processor's cache.
CHUNK_BYTES = 1 << 22
_MAX_CHUNK_ROWS = 1 << 16
MAX_COUNT = 2**62  # leaves int64 room to count on

# Each counter's name in a file, and in `State`.
COUNTERS = {"added": "count"} | {
    name: name for name in ("oldest", "draws", "sampled", "stale_updates", "episodes", "breaks", "unshifted")
}

# The arrays that hold members of `Header` and of `Head`, with those members' names.
_FLAG, _INT32, _INT64 = Field((), "bool"), Field((), "int32"), Field((), "int64")
_BYTE = Field((), "uint8")
HEADER_ARRAYS = {
    "rows/reward": Field(),
    "rows/terminated": _FLAG,
    "rows/truncated": _FLAG,
    "rows/_env": _INT32,
    "rows/_step": _INT64,
    "rows/_next": _INT32,
    "rows/_broke": _FLAG,
    "rows/_unshifted": _FLAG,
}
# In memory it is a bit of the same byte as `rows/truncated`.
HAS_NEXT_ARRAY = "rows/has_next"
HEAD_ARRAYS = {"heads/_newest": _INT64, "heads/_steps": _INT64, "heads/_started": _FLAG, "heads/_open": _FLAG}
PRIORITY_ARRAY = "rows/_priority"


class Stream(NamedTuple):
    """The compressed frames or the values of varying length of one leaf in one table, back to back."""

    name: str
    sizes: str  # the table's array that has the size of each
    nbytes: int
    frame: int  # the size of a decoded frame, or 0 if that varies


def stream_of(table: str, leaf: StoredField) -> Stream:
    nbytes, varies = leaf.stream_bytes[specs.STREAM_TABLES.index(table)], leaf.field.varies
    name = f"{table}/{'_values' if varies else '_lz4'}/{leaf.name}"
    return Stream(name, f"{table}/_sizes/{leaf.name}", nbytes, 0 if varies else leaf.frame.nbytes)


class StoredTable(NamedTuple):
    """Arrays of one length, which are streamed side by side."""

    length: int
    arrays: dict[str, Field]
    streams: tuple[Stream, ...] = ()

    @property
    def row_size(self) -> int:
        return sum(field.nbytes for field in self.arrays.values())

    def members(self) -> dict[str, tuple[int, Field]]:
        """The length and the item of each array in the file."""
        streams = {stream.name: (stream.nbytes, _BYTE) for stream in self.streams}
        return {name: (self.length, item) for name, item in self.arrays.items()} | streams

    def spans(self) -> Iterator[range]:
        """The rows of each chunk."""
        size = self.row_size + sum(s.frame * self.arrays[s.sizes].nbytes // 4 for s in self.streams)
        rows = max(1, min(CHUNK_BYTES // max(size, 1), _MAX_CHUNK_ROWS))
        return (
            range(i, min(i + rows, self.length)) for i in range(0, self.length if self.arrays else 0, rows)
        )


class Chunk(NamedTuple):
    """Some rows of a table. Each array is flat and contiguous."""

    rows: range
    arrays: dict[str, Array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def cut(self, sizes: list[Array]) -> Iterator["Chunk"]:
        """Smaller ones, each of which has about `CHUNK_BYTES` in values of varying length of these sizes."""
        if not sizes:
            yield self
            return
        groups, count = np.sum(sizes, axis=0, dtype=np.int64).cumsum() // CHUNK_BYTES, len(self.rows)
        for a, b in pairwise([0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), count]):
            arrays = {name: x[a * len(x) // count : b * len(x) // count] for name, x in self.arrays.items()}
            yield Chunk(self.rows[a:b], arrays)


@dataclass(frozen=True)
class StoredTransitions:
    """What only a buffer with linked rows has. A `Buffer`'s `records` are the action, and obs is empty."""

    num_envs: int | None
    n_step: int
    gamma: float
    pooled: int
    records: bool = False


@dataclass(frozen=True)
class StoredPriorities:
    """What only a prioritized buffer has."""

    options: Prioritized
    beta: float
    max_priority: float
    max_assigned: bool = False  # unless the user set max_priority, it is at least 1 and every priority


@dataclass(frozen=True)
class Manifest:
    """The `fields` of transitions are obs, action, the extras, and then any vector reward."""

    capacity: int
    output: str
    key: int
    counters: dict[str, int]
    transitions: StoredTransitions | None
    priorities: StoredPriorities | None
    fields: dict[str, StoredSpec]
    version: int = VERSION
    unseeded: bool = False

    @property
    def held(self) -> range:
        return range(self.counters["oldest"], self.counters["added"])

    @property
    def has_steps(self) -> bool:
        """Whether it is of a `ReplayBuffer`."""
        return self.transitions is not None and not self.transitions.records

    @property
    def vector_reward(self) -> bool:
        return self.has_steps and "reward" in self.fields

    @property
    def envs(self) -> int:
        return (self.transitions.num_envs or 1) if self.transitions else 0

    @cached_property
    def obs(self) -> list[StoredField]:
        return list(leaves_of(self.fields["obs"])) if self.transitions else []

    @property
    def marks_placeholders(self) -> bool:
        """Whether it has `HAS_NEXT_ARRAY`. Before version 3, only `load_dataset(keep_last=True)` added it."""
        return self.has_steps and (self.version >= 3 or "has_next" in self.fields)

    @property
    def header_arrays(self) -> list[str]:
        """The small arrays of `rows` that links and episodes are read from."""
        return [*HEADER_ARRAYS, *[HAS_NEXT_ARRAY] * self.marks_placeholders] if self.transitions else []

    @cached_property
    def tables(self) -> dict[str, StoredTable]:
        """Every array of the checkpoint, in the order of the file."""
        leaves, size = self.leaves_in("rows"), len(self.held)
        defaults = {f"defaults/{leaf.name}": leaf.field for leaf in leaves if leaf.default}
        headers = {HAS_NEXT_ARRAY: _FLAG} if self.marks_placeholders else {}
        tables = {
            "defaults": StoredTable(1, defaults),
            "rows": self._table("rows", size, headers | (HEADER_ARRAYS if self.transitions else {})),
        }
        if self.priorities:
            tables["priorities"] = StoredTable(size, {PRIORITY_ARRAY: Field((), "float64")})
        if self.transitions:
            tables["pool"] = self._table("pool", self.transitions.pooled, {})
            tables["heads"] = self._table("heads", self.envs, HEAD_ARRAYS)
        return tables

    def leaves_in(self, table: str) -> list[StoredField]:
        """In the order of a layout's `obs + plain`."""
        return list(leaves_of(self.fields)) if table == "rows" else self.obs

    def _table(self, table: str, length: int, more: dict[str, Field]) -> StoredTable:
        leaves, in_rows = self.leaves_in(table), table == "rows"
        streams = [(leaf, stream_of(table, leaf)) for leaf in leaves if leaf.has_stream(table)]
        arrays = {
            f"{table}/{x.name}": x.frame if in_rows else x.whole for x in leaves if not x.has_stream(table)
        }
        for leaf, stream in streams:
            arrays[stream.sizes] = _INT32 if in_rows or leaf.field.varies else Field((leaf.frames,), "int32")
        return StoredTable(length, arrays | more, tuple(stream for _, stream in streams))

    @property
    def array_bytes(self) -> dict[str, int]:
        """The size of each array."""
        members = (member for table in self.tables.values() for member in table.members().items())
        return {name: length * item.nbytes for name, (length, item) in members}


class CheckpointSource(Protocol):
    """A checkpoint that can be read once."""

    manifest: Manifest

    def chunks(self, table: str) -> Iterator[Chunk]: ...


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {cause}. Use another copy, or an earlier checkpoint.")


def require(holds: bool | Array, cause: str) -> None:
    if not np.all(holds):
        raise damaged(cause)


def encode(m: Manifest, objects: list[Hashable] | None) -> bytes:
    """See `specs.to_json` for `objects`."""
    content = {
        "format": FORMAT,
        "version": m.version,
        "capacity": m.capacity,
        "output": m.output,
        "key": f"{m.key:016x}",  # many JSON readers round large numbers
        "counters": m.counters,
        "transitions": m.transitions and asdict(m.transitions, dict_factory=_without_false),
        "priorities": m.priorities and asdict(m.priorities, dict_factory=_without_false),
        "fields": specs.to_json(m.fields, objects),
    } | _without_false([("unseeded", m.unseeded)])
    text = json.dumps(content, allow_nan=False).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The description of the fields takes {options.size_text(len(text))}, but a checkpoint allows "
            f"{options.size_text(MAX_MANIFEST_BYTES)}. Use fewer fields, or shorter keys."
        )
    return text


def _without_false(items: list[tuple[str, object]]) -> dict[str, object]:
    """Flags are optional, and written only if set."""
    return {name: value for name, value in items if value is not False}


def decode(text: bytes, objects: list[Hashable]) -> Manifest:
    """Read and check a manifest, so that a buffer's constructor finds nothing in it to refuse."""
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise CheckpointError(
                f"This is not a fastbuf checkpoint: its {MANIFEST} is another program's. Pass a file that "
                "buffer.save wrote."
            )
        if (version := options.whole("version", content["version"], 1)) > VERSION:
            raise CheckpointError(
                f"The checkpoint has format version {version}, which is newer than the version {VERSION} "
                "that this fastbuf reads. Upgrade fastbuf."
            )
        return _manifest(content, objects, version)
    except CheckpointError:
        raise
    except KeyError as error:
        raise damaged(f"its manifest lacks {error}") from None
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise damaged(f"its manifest is invalid ({str(error)[:300]})") from None


def _manifest(content: dict[str, Any], objects: list[Hashable], version: int) -> Manifest:
    counters = {name: options.whole(name, content["counters"][name], 0, MAX_COUNT) for name in COUNTERS}
    capacity = options.whole("capacity", content["capacity"], 1)
    size = options.whole("the number of rows", counters["added"] - counters["oldest"], 0, capacity)
    transitions, priorities = content["transitions"], content["priorities"]
    manifest = Manifest(
        capacity,
        options.choice("output", content["output"], OUTPUTS),
        options.whole("key", int(content["key"], 16), 0, 2**64 - 1),
        counters,
        None if transitions is None else _transitions(transitions, size),
        None if priorities is None else _priorities(priorities),
        specs.from_json(content["fields"], objects),
        version,
        options.flag("unseeded", content.get("unseeded", False)),
    )
    _check_fields(manifest)
    return _rename_old_has_next(manifest)


def _rename_old_has_next(m: Manifest) -> Manifest:
    """Before version 3, any extra could have that name. One that is not `keep_last`'s gets underscores."""
    leaf, name = m.fields.get("has_next") if m.has_steps else None, "has_next"
    if leaf is None or (
        isinstance(leaf, StoredField) and (leaf.name, leaf.field, leaf.default) == (name, _FLAG, "scalar")
    ):
        return m
    if m.version >= 3:
        raise ValueError("its has_next is not a flag")
    while name in m.fields:
        name += "_"
    return replace(m, fields={name if key == "has_next" else key: part for key, part in m.fields.items()})


def _transitions(content: dict[str, object], size: int) -> StoredTransitions:
    num_envs = content["num_envs"]
    return StoredTransitions(
        None if num_envs is None else options.whole("num_envs", num_envs, 1, MAX_ENVS),
        options.whole("n_step", content["n_step"], 1),
        options.real("gamma", content["gamma"], 0.0, 1.0),
        options.whole("pooled", content["pooled"], 0, 2 * size),
        options.flag("records", content.get("records", False)),
    )


def _priorities(content: Any) -> StoredPriorities:
    priority = Prioritized(**content["options"])
    assigned = options.flag("max_assigned", content.get("max_assigned", False))
    return StoredPriorities(
        priority,
        options.real("beta", content["beta"], 0.0, 1.0),
        options.real("max_priority", content["max_priority"], 0.0 if assigned else 1.0, priority.limit),
        assigned,
    )


def _check_fields(m: Manifest) -> None:
    fields = nesting.map_leaves(lambda leaf: leaf.field, m.fields)
    if not isinstance(fields, dict) or not fields:
        raise ValueError("it has no named fields")
    if m.transitions and m.transitions.records:
        if (
            list(fields) != ["obs", "action"]
            or fields["obs"] != Field((0,))
            or m.transitions.num_envs is None
        ):
            raise ValueError("its records are not those of a Buffer with envs")
        Records(fields["action"], linked=True)
    elif m.transitions:
        if list(fields)[:2] != ["obs", "action"]:
            raise ValueError("its fields do not start with obs and action")
        if m.vector_reward and (list(fields)[-1] != "reward" or not read_reward(fields.pop("reward")).shape):
            raise ValueError("its reward is not a vector that comes last")
        for name in ("obs", "action"):
            read_spec(fields.pop(name), name)
        read_named_specs("extras", fields, RESERVED_EXTRAS)
    else:
        read_named_specs("fields", fields)
    leaves = list(leaves_of(m.fields))
    allowed = (Framing(), Framing(compressed=not m.has_steps))  # a record's fields may be compressed
    if any(leaf.framing not in allowed for leaf in leaves[len(m.obs) * m.has_steps :]):
        raise ValueError("a field other than obs has frames")
    names = {f"rows/{leaf.name}" for leaf in leaves}
    if len(names) < len(leaves) or (m.transitions and names & HEADER_ARRAYS.keys()):
        raise ValueError("two fields share an array")
    if m.has_steps and m.version >= 3 and HAS_NEXT_ARRAY in names and "has_next" not in m.fields:
        raise ValueError("a field has the array of has_next")
