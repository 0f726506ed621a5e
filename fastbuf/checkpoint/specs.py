"""Nested fields as JSON."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fastbuf._util import lz4, options
from fastbuf.fields import (
    MAX_DEPTH,
    Field,
    GraphField,
    Spec,
    as_held,
    dtype_name,
    for_space,
    like,
    parts,
    repeated,
)
from fastbuf.frames import Framing, read_framing
from fastbuf.terms import Terms

_NAME = re.compile(r"[A-Za-z0-9-][\w/~-]*", re.ASCII)  # names that start with "_" are the format's own
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|str")
_MAX_KEY_LENGTH = 48
_MAX_ITEMS = 2**48
STREAM_TABLES = ("rows", "pool", "heads")


@dataclass(frozen=True)
class StoredField:
    """One field of a checkpoint. Nested in dicts and tuples, these mirror a spec."""

    name: str  # of its arrays
    field: Field
    default: str | None  # "scalar" or "array", if the field has one
    framing: Framing
    # The bytes of its compressed frames, or of its values of varying length, in each of `STREAM_TABLES`.
    stream_bytes: tuple[int, ...] = (0, 0, 0)

    def has_stream(self, table: str) -> bool:
        """Whether its values lie back to back there, with an array of their sizes."""
        return self.field.varies or (self.framing.compressed and table != "heads")

    @property
    def frames(self) -> int:
        return self.framing.frames

    @property
    def held(self) -> Field:
        return as_held(self.framing.column(self.field))

    @property
    def whole(self) -> Field:
        """What the pool and the heads hold: one frame after the other, or terms as they were given."""
        return repeated(self.frame, self.frames) if self.framing.last else self.held

    @property
    def frame(self) -> Field:
        """What a row holds: the whole value, or the oldest frame of a stack."""
        return like(self.held, self.framing.frame_shape(self.field.shape))


StoredSpec: TypeAlias = StoredField | dict[Hashable, "StoredSpec"] | tuple["StoredSpec", ...]


def stored_fields(
    specs: Mapping[str, Spec], framings: Iterator[Framing], vector_reward: bool
) -> dict[str, StoredSpec]:
    """`specs` with a `StoredField` for each field. The first fields take their framing from `framings`."""
    uses = Counter[str]()

    def walk(spec: Spec, path: str) -> StoredSpec:
        if isinstance(spec, Field):
            uses[path] += 1
            name = path if uses[path] == 1 else f"{path}~{uses[path]}"
            default = None if spec.default is None else "array" if spec.default.ndim else "scalar"
            return StoredField(name, spec, default, next(framings, Framing()))
        inner = {key: walk(part, f"{path}/{_word(key)}") for key, part in parts(spec)}
        return inner if isinstance(spec, dict) else tuple(inner.values())

    # The name "reward" is taken by the array of scalar rewards.
    return {
        name: walk(spec, "reward-vector" if vector_reward and name == "reward" else _word(name))
        for name, spec in specs.items()
    }


def _word(key: Hashable) -> str:
    """A key as part of a name that is safe to unzip anywhere."""
    return re.sub(r"^_|\W", "-", str(key), flags=re.ASCII)[:_MAX_KEY_LENGTH] or "-"


def to_json(nested: StoredSpec | dict[str, StoredSpec], objects: list[Hashable] | None) -> dict[str, object]:
    """Keys that JSON cannot hold exactly are appended to `objects`, if there is such a list."""
    if isinstance(nested, dict):
        return {
            "dict": [[_key_to_json(key, objects), to_json(part, objects)] for key, part in nested.items()]
        }
    if isinstance(nested, tuple):
        return {"tuple": [to_json(part, objects) for part in nested]}
    return {
        "name": nested.name,
        **_field_to_json(nested.field),
        "default": nested.default,
        "frames": asdict(nested.framing.terms) if nested.framing.terms else nested.frames,
        **({"store_as": nested.framing.store_as} if nested.framing.store_as else {}),
        **({"frame_axis": -1} if nested.framing.last else {}),
        **({"lz4_bytes": nested.stream_bytes[:2]} if nested.framing.compressed else {}),
        **({"value_bytes": nested.stream_bytes} if nested.field.varies else {}),
    }


def _field_to_json(field: Field) -> dict[str, object]:
    if isinstance(field, GraphField):
        return _field_to_json(field.nodes) | {"edges": field.edges and _field_to_json(field.edges)}
    flags = {"from_float64": True} if field.from_float64 else {}
    return {"shape": field.shape, "dtype": dtype_name(field), **flags}


def _field_from_json(node: Any) -> Field:
    if not _DTYPE.fullmatch(node["dtype"]):
        raise ValueError(f"a field has the dtype {node['dtype']!r}")
    field = Field(tuple(node["shape"]), node["dtype"])
    if options.flag("from_float64", node.get("from_float64", False)):
        if node["dtype"] != "float32" or node.get("default") is not None:
            raise ValueError("a field for a float64 space is not float32, or has a default")
        field = for_space(field.shape, "float64")
    if math.prod(length or 1 for length in field.shape) > _MAX_ITEMS:
        raise ValueError(f"the shape {field.shape} is too large")
    if "edges" not in node:
        return field
    edges = None if node["edges"] is None else _field_from_json(node["edges"])
    if any(None not in part.shape or type(part) is not Field for part in (field, edges or field)):
        raise ValueError("the nodes or edges of a graph are not rows")
    return GraphField(field, edges)


def _key_to_json(key: Hashable, objects: list[Hashable] | None) -> object:
    if objects is not None and type(key) is not str:
        objects.append(key)
        return {"object": len(objects) - 1}
    if isinstance(key, np.bool_ | np.number):
        key = key.item()
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    if isinstance(key, tuple):
        return [_key_to_json(part, None) for part in key]
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    raise TypeError(
        f"A checkpoint cannot hold the dict key {key!r}. Declare the fields with keys that are strings, "
        "finite numbers, bytes, None or tuples of those, or pickle the buffer."
    )


def from_json(node: Any, objects: list[Hashable], depth: int = 0) -> Any:
    """The fields come without their defaults, which are arrays. Bad JSON raises Python's usual errors."""
    if depth > MAX_DEPTH + 1:
        raise ValueError(f"the fields nest deeper than {MAX_DEPTH} levels")
    if "dict" in node:
        pairs = [
            (_key_from_json(k, objects), from_json(part, objects, depth + 1)) for k, part in node["dict"]
        ]
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a dict of fields has a key twice")
        return dict(pairs)
    if "tuple" in node:
        return tuple(from_json(part, objects, depth + 1) for part in node["tuple"])
    if not _NAME.fullmatch(node["name"]):
        raise ValueError(f"a field has the name {node['name']!r}")
    field = _field_from_json(node)
    if node["default"] is not None:
        options.choice("default", node["default"], ("scalar", "array"))
    frames = Terms(**node["frames"]) if isinstance(node["frames"], dict) else node["frames"]
    framing = read_framing(
        field, node["name"], frames, node.get("frame_axis") or 0, None, node.get("store_as")
    )
    if framing.store_as != node.get("store_as") or (framing.terms and "lz4_bytes" in node):
        raise ValueError("a field cannot be stored as it says")
    stored = StoredField(node["name"], field, node["default"], framing)
    if field.varies:
        if node["default"] is not None or "lz4_bytes" in node:
            raise ValueError("a field of varying length has a default, or is compressed")
        in_rows, in_pool, in_heads = (options.whole("value_bytes", n, 0, 2**62) for n in node["value_bytes"])
        return replace(stored, stream_bytes=(in_rows, in_pool, in_heads))
    if "lz4_bytes" not in node:
        return stored
    options.whole("the bytes of a compressed frame", stored.frame.nbytes, 1, lz4.MAX_BYTES)
    in_rows, in_pool = (options.whole("lz4_bytes", size, 0, 2**62) for size in node["lz4_bytes"])
    return replace(stored, framing=framing._replace(compressed=True), stream_bytes=(in_rows, in_pool, 0))


def _key_from_json(key: object, objects: list[Hashable]) -> Hashable:
    if isinstance(key, list):
        return tuple(_key_from_json(part, objects) for part in key)
    if isinstance(key, dict):
        return objects[key["object"]] if "object" in key else bytes.fromhex(key["bytes"])
    return key
