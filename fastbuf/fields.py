"""What a buffer stores: `Field`, and the reading of Gymnasium spaces and nested specs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fastbuf import arrays
from fastbuf._util import bfloat16, options
from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import brief
from fastbuf.arrays import Array, Shape

MAX_DEPTH = 32
MAX_LEAVES = 1024
MAX_LENGTH = 2**48
# A float64 space is stored as float32, which may not move a value this far: whole numbers must stay apart.
SPACE_TOLERANCE = 0.5
# Below this size, float32 never does.
ALWAYS_TOLERATED = 2.0**23

RESERVED = frozenset(
    {
        "self",
        "priority",
        "ids",
        "weight",
        "steps",
        "valid",
        "is_first",
        "relabeled",
        "source",
        "keys",
        "items",
    }
)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field:
    """One array of a record.

    Args:
        shape: The shape of one record's value; `()` for a scalar. A first length of None may vary.
        dtype: bool, an integer of any width, float16, float32, float64, "bfloat16", or "str" for one text.
            NumPy lacks bfloat16, so such a field has the `dtype` float32, and `bfloat16` set.
        default: Stored when a call leaves the field out: a scalar, or a value of the field's shape.
            Without one the field is required.
    """

    shape: Shape
    dtype: np.dtype
    default: Array | None
    bfloat16: bool = False
    # Whether it stands for a float64 space. That only limits what may be added, so equality ignores it.
    from_float64: bool = False
    # The dtype of two bytes that a buffer rounds this float32 field to. Only a buffer's columns have one.
    store_as: str | None = None
    # The field of varying length whose values this stands for. Only the columns of calls and batches do.
    stands_for: "Field | None" = None

    def __init__(self, shape: object = (), dtype: object = "float32", default: object = None) -> None:
        object.__setattr__(self, "shape", _read_shape(shape))
        if _is_bfloat16(dtype):
            object.__setattr__(self, "bfloat16", True)
        object.__setattr__(self, "dtype", _read_dtype("float32" if self.bfloat16 else dtype))
        if self.varies:
            _check_varying(self, default)
        if default is not None:
            if given := arrays.shape_of("default", default):
                arrays.check_shape("default", given, self.shape)
                check_fits("This default", self.nbytes, "Pass a scalar.")
            default = arrays.as_array("default", default).reshape(self.shape if given else ())
            default = cast_for(self, "default", default).copy()
            if self.bfloat16:
                default = bfloat16.widened(bfloat16.narrowed(default))
            default.flags.writeable = False
        object.__setattr__(self, "default", default)

    @property
    def is_text(self) -> bool:
        """Whether its values are `str`."""
        return self.dtype.kind == "U"

    @property
    def varies(self) -> bool:
        """Whether its values differ in length."""
        return self.is_text or None in self.shape

    @property
    def nbytes(self) -> int:
        """The size of one record's value in NumPy, or 0 if it varies. A buffer holds bfloat16 in half."""
        return 0 if self.varies else math.prod(self.shape) * self.dtype.itemsize

    def default_bytes(self) -> bytes:
        """The default as one record's value, or nothing if there is none."""
        return b"" if self.default is None else np.broadcast_to(self.default, self.shape).tobytes()

    def _key(self) -> tuple[object, ...]:
        default = None if self.default is None else self.default.tobytes()
        return self.shape, dtype_name(self), default, self.stands_for

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        default = "" if self.default is None else f", default={self.default.tolist()!r}"
        return f"Field({self.shape}, {dtype_name(self)!r}{default})"


class GraphField(Field):
    """What a `Graph` space is read as. `nodes` and `edges` are the fields of all their features."""

    nodes: Field
    edges: Field | None

    def __init__(self, nodes: Field, edges: Field | None) -> None:
        super().__init__(nodes.shape, nodes.dtype)
        vars(self).update(nodes=nodes, edges=edges)

    def _key(self) -> tuple[object, ...]:
        return self.nodes, self.edges

    def __repr__(self) -> str:
        return f"GraphField({self.nodes!r}, {self.edges!r})"


Spec: TypeAlias = "Field | dict[Any, Spec] | tuple[Spec, ...]"


def dtype_name(field: Field) -> str:
    return "bfloat16" if field.bfloat16 else field.dtype.name


def like(field: Field, shape: Shape, dtype: str | None = None) -> Field:
    """A field of the same dtype, with no default and with a shape that is not checked."""
    other = Field((), dtype or field.dtype)
    vars(other).update(shape=shape, bfloat16=field.bfloat16, from_float64=field.from_float64)
    vars(other).update({"stands_for": field.stands_for} if field.stands_for else {})
    return other


def row_of(field: Field) -> Field:
    """One row of a value of varying length. That of a text is a byte."""
    return Field((), "uint8") if field.is_text else like(field, field.shape[1:])


def as_column(field: Field) -> Field:
    """The field in a call that has been converted, which has one object for each value of varying length."""
    if not field.varies:
        return field
    column = Field()
    vars(column).update(dtype=np.dtype(object), stands_for=field)
    return column


def _check_varying(field: Field, default: object) -> None:
    if field.is_text and field.shape:
        problem = f"A text field has shape (), but got {field.shape}. For several, declare a tuple of them"
    elif not row_of(field).nbytes:
        problem = f"The rows of shape {field.shape} are empty. Store their number instead"
    elif field.bfloat16:
        problem = "Only fixed shapes can be bfloat16, which NumPy lacks. Declare float16 or float32"
    elif default is not None:
        problem = "A field of varying length has no default. Pass an empty value where there is none"
    else:
        return
    raise ValueError(f"{problem}.")


def for_space(shape: object, dtype: object) -> Field:
    """The field that stores a space of this dtype."""
    field = Field(shape, dtype)
    if field.dtype == np.float64:
        vars(field).update(dtype=np.dtype(np.float32), from_float64=True)
    return field


def cast_for(field: Field, name: str, array: Array, rows: Array | None = None) -> Array:
    """As `arrays.cast` to the field's `dtype`, and refusing all else that the field would not keep."""
    if field.from_float64 and not np.can_cast(array.dtype, field.dtype):
        return _cast_for_space(field, name, array, rows)
    if is_halved(field):
        return arrays.cast_for_half(name, array, held_name(field), rows)
    return arrays.cast(name, array, field.dtype, rows)


def _cast_for_space(field: Field, name: str, array: Array, rows: Array | None) -> Array:
    given = arrays.cast(name, array, np.dtype(np.float64), rows)
    with np.errstate(all="ignore"):
        result = given.astype(np.float32)
        if arrays.surely_below(result, ALWAYS_TOLERATED):
            return result
        moved = arrays.only_rows(np.abs(given - result) >= SPACE_TOLERANCE, rows)
    if moved.any():
        raise ValueError(
            f"{name} has a float64 space and is stored as float32, which cannot hold {given[moved][0]}: it "
            f"would become {float(result[moved][0])}. {space_advice(field)}"
        )
    return result


def space_advice(field: Field) -> str:
    return (
        f"In place of that space, declare fastbuf.Field({field.shape}, 'float64') to keep such values, or "
        f"fastbuf.Field({field.shape}, 'float32') to round them."
    )


def repeated(field: Field, count: int) -> Field:
    """`count` values along a new leading axis, which does not count towards the limit on axes."""
    return like(field, (count, *field.shape))


def stored_as(field: Field, dtype: str) -> Field:
    """A float32 field that is to be rounded to this dtype."""
    other = Field(field.shape, default=field.default)
    vars(other).update(store_as=dtype)
    return other


def is_halved(field: Field) -> bool:
    """Whether its values are float32 in NumPy, and two bytes in a buffer."""
    return field.bfloat16 or field.store_as is not None


def held_name(field: Field) -> str:
    return field.store_as or dtype_name(field)


def as_held(field: Field) -> Field:
    """The field as a buffer holds it: bfloat16 as the bits of an int16, and any other as it is."""
    if not is_halved(field):
        return field
    return like(field, field.shape, "float16" if field.store_as == "float16" else "int16")


def held_values(field: Field, values: Array) -> Array:
    """Values of the field's `dtype`, as a buffer holds them."""
    if field.store_as == "float16":
        with np.errstate(all="ignore"):  # every NaN is held as the usual one of its sign
            return np.where(np.isnan(values), np.copysign(np.nan, values), values).astype(np.float16)
    return bfloat16.narrowed(values) if is_halved(field) else values


def _is_bfloat16(dtype: object) -> bool:
    """By name, or as torch, JAX and ml_dtypes have it."""
    if isinstance(dtype, str | np.dtype) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.") == "bfloat16"
    return isinstance(dtype, type) and dtype.__name__ == "bfloat16"


def _read_shape(shape: Any) -> Shape:
    is_list = isinstance(shape, tuple | list | range) or getattr(shape, "ndim", None) == 1
    given = shape if is_list else (shape,)
    name = f"each length in shape {brief(shape)}"
    given = list(given[: arrays.MAX_AXES + 1])
    if is_list and any(length is None for length in given[1:]):
        raise ValueError(f"Only the first length may be None, but shape is {brief(shape)}. Put it first.")
    varies = is_list and any(length is None for length in given)
    fixed = given[varies:]
    lengths: tuple[Any, ...] = (None,) * varies + tuple(options.whole(name, n, 0, MAX_LENGTH) for n in fixed)
    arrays.check_axes("shape", lengths)
    return lengths


def _read_dtype(dtype: Any) -> np.dtype:
    problem = (
        "dtype must be bool, an integer type, bfloat16, float16, float32, float64 or 'str', but got "
        f"{brief(dtype)}"
    )
    if isinstance(dtype, list | tuple | Mapping):  # NumPy would read these as records, at any depth
        raise TypeError(problem)
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        known = np.dtype(dtype)
    except Exception:  # even SyntaxError, for some texts
        raise TypeError(problem) from None
    if dtype is None or (known.kind not in "biuf" and known != np.dtype(str)) or known.itemsize > 8:
        raise ValueError(problem)
    plain: np.dtype = np.dtype(known.name)  # native byte order, and one type for each width
    return plain


def read_spec(spec: object, path: str) -> Spec:
    """Reduce spaces, and dicts and tuples of specs, to plain dicts and tuples of `Field`."""
    count = 0

    def read(node: object, where: str, depth: int) -> Spec:
        nonlocal count
        if depth > MAX_DEPTH:
            raise ValueError(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        is_choice = any(cls.__name__ == "OneOf" for cls in type(node).__mro__)  # has `spaces`, like Tuple
        parts = node if is_choice else getattr(node, "spaces", node)
        # An empty part, as ManiSkill's obs["extra"] may be, counts too.
        count += not (isinstance(parts, Mapping | tuple | list) and parts)
        if count > MAX_LEAVES:
            raise ValueError(f"{path} has more than {MAX_LEAVES} arrays. Concatenate some of them.")
        if isinstance(parts, Mapping):
            return {key: read(part, f"{where}[{key!r}]", depth + 1) for key, part in parts.items()}
        if isinstance(parts, tuple) or (isinstance(parts, list) and parts is not node):
            return tuple(read(part, f"{where}[{i}]", depth + 1) for i, part in enumerate(parts))
        return node if isinstance(node, Field) else _read_space(node, where)

    whole = read(spec, path, 0)
    if not any(leaves(whole, path)):
        raise ValueError(f"{path} is empty. Give it at least one field, or leave it out.")
    return whole


def _read_space(space: object, path: str) -> Field:
    """Spaces are known by their attributes, so that old `gym` works and Gymnasium is not needed."""
    if hasattr(space, "character_set"):
        return Field((), "str")
    if hasattr(space, "feature_space"):
        return _read_rows(space.feature_space, path)
    if hasattr(space, "node_space") and hasattr(space, "edge_space"):
        edges = None if space.edge_space is None else _read_rows(space.edge_space, f"{path}.edges")
        return GraphField(_read_rows(space.node_space, f"{path}.nodes"), edges)
    shape, dtype = getattr(space, "shape", None), getattr(space, "dtype", None)
    if shape is None and isinstance(getattr(space, "n", None), int | np.integer):
        shape, dtype = (), "int64" if dtype is None else dtype
    if shape is not None and dtype is not None and not hasattr(space, "__array__"):
        try:
            return for_space(shape, dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
    if hasattr(space, "sample"):
        raise ValueError(
            f"{path} is a {type(space).__name__} space, whose values have no fixed shape. Encode them as "
            "arrays, and declare those with a Box or a fastbuf.Field."
        )
    raise TypeError(
        f"{path} must be a fastbuf.Field, a Gymnasium space, or a dict or tuple of those, but got a "
        f"{type(space).__name__}. For an array, write fastbuf.Field(shape, dtype)."
    )


def _read_rows(space: object, path: str) -> Field:
    """The field for any number of a space's values."""
    row = (
        None if hasattr(space, "spaces") else space if isinstance(space, Field) else _read_space(space, path)
    )
    if row is None or row.varies:
        raise ValueError(
            f"The items of {path} must be arrays of one shape, but have a {type(space).__name__} space. "
            "Flatten each into a Box, or declare a Sequence for each of their parts."
        )
    rows = Field((None, *row.shape), dtype_name(row))
    vars(rows).update(from_float64=row.from_float64)
    return rows


def read_named_specs(argument: str, specs: object, reserved: frozenset[str] = RESERVED) -> dict[str, Spec]:
    """Read a dict of specs whose keys become keyword arguments and attributes of a batch."""
    specs = getattr(specs, "spaces", specs)
    if not isinstance(specs, Mapping):
        raise TypeError(
            f"{argument} must be a dict such as {{'x': fastbuf.Field((3,))}}, but got a "
            f"{type(specs).__name__}"
        )
    for name in specs:
        if not isinstance(name, str):
            raise TypeError(f"the names in {argument} must be strings, but got {brief(name)}")
        if name in reserved or name.startswith("_") or not name:
            raise ValueError(
                f"{name!r} cannot name a field in {argument}. Choose a name that does not start with '_' and "
                f"is none of the reserved {', '.join(sorted(reserved))}."
            )
    read, count = {}, 0
    for name, spec in specs.items():
        read[name] = read_spec(spec, name)
        count += len(list(leaves(read[name], name)))
        if count > MAX_LEAVES:
            raise ValueError(f"{argument} has more than {MAX_LEAVES} arrays. Concatenate some of them.")
    return read


def parts(spec: "dict[Any, Any] | tuple[Any, ...]") -> Iterator[tuple[Any, Any]]:
    """The (key, part) pairs of a dict or tuple."""
    return iter(spec.items()) if isinstance(spec, dict) else enumerate(spec)


def leaves(spec: Spec, path: str) -> Iterator[tuple[str, Field]]:
    """Every field in `spec`, in order, with the path that errors call it by."""
    if isinstance(spec, Field):
        yield path, spec
    else:
        for key, part in parts(spec):
            yield from leaves(part, f"{path}[{key!r}]")
