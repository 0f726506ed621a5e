"""What sampling returns."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from sys import modules
from types import GetSetDescriptorType
from typing import TYPE_CHECKING, Any

from fastbuf._delivery.moves import mover, pinned
from fastbuf._delivery.to_tensordict import to_tensordict
from fastbuf._util import pytrees
from fastbuf._util.options import brief
from fastbuf._util.untraced import untraced
from fastbuf.arrays import Shape
from fastbuf.fields import Field, dtype_name
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.ragged import Graphs, Packed, Ragged

# From a batch's data and shape, and a column, to that column's array for the caller.
Wrap = Callable[[Any, Shape, int], Any]
# The arrays of a batch that are wrapped so far: plain fields by name, and nested leaves by column.
Wrapped = dict[Any, Any]

# A field that was read once, for a log say, is wrapped in advance for at most this many batches.
_RELEARN_BATCHES = 256


class _Attributes:
    """Holds the real `__dict__`, which `Batch` covers with a property."""

    __slots__ = ("__dict__", "__weakref__")


class _Computed(property):
    """A property that `torch.compile` evaluates: it does so only for what seems to be written in C.

    With a plain property, torch 2.13 fails on a compiled function that builds, maps, slices or assigns to a
    batch.
    """

    __class__: Any = GetSetDescriptorType


class Batch(_Attributes):
    """Arrays with a row for each draw, by attribute (`batch.obs`) and by key (`batch["obs"]`).

    Fields are nested as declared. `ids` names the rows, and `weight` holds their importance weights.
    The arrays are the caller's own: no later call changes them, unless it is given this batch as `out`.
    `len(batch)` is the number of rows, and `batch[a:b]` is a batch of views, as is `batch[i]` of minibatches.
    To torch and JAX a batch is a pytree, so compiled functions take it whole. A field hides a method of the
    same name.
    """

    # All batches are of this one class, because compilers and pytrees match by class. One from a buffer has
    # a `_source`: its maker, data and shape, and the arrays wrapped so far. `BatchMaker` says why.
    # `_time_major` is kept because shapes cannot tell when there are as many draws as steps.
    __slots__ = ("_names", "_source", "_time_major")
    _names: tuple[str, ...]
    _time_major: bool
    _source: Any

    def __init__(self, /, **values: object) -> None:
        _pytrees.register()
        object.__setattr__(self, "_names", tuple(values))
        object.__setattr__(self, "_source", None)
        object.__setattr__(self, "_time_major", False)
        for name, value in values.items():
            object.__setattr__(self, name, value)

    if TYPE_CHECKING:
        ids: Any
        weight: Any
        # Those of transitions, for editors to offer.
        obs: Any
        action: Any
        reward: Any
        next_obs: Any
        terminated: Any
        truncated: Any
        discount: Any
        steps: Any

    def __getattr__(self, name: str) -> Any:
        if name in Batch.__slots__:  # a subclass did not call `__init__`
            return () if name == "_names" else None
        if name not in self._names:
            raise AttributeError(_missing(self, name))
        return untraced(_first_read)(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._names:
            object.__setattr__(self, "_names", (*self._names, name))
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        object.__delattr__(self, name)
        object.__setattr__(self, "_names", tuple([other for other in self._names if other != name]))

    @_Computed
    def __dict__(self) -> dict[str, object]:
        # `torch.compile` looks for an attribute here, and so finds a plain tensor. What it then guards and
        # passes to the graph is `batch.name`, which works for the next batch too.
        attributes: dict[str, object] = _attributes_of(self)
        if self._source is not None:
            # A name without a value is one that a compiled function is about to assign.
            names = [name for name in self._names if name in attributes or name in self._source[0].columns]
            if list(attributes) != names:
                attributes = {name: getattr(self, name) for name in names} | attributes
                _set_attributes(self, attributes)
        return attributes

    def keys(self) -> list[str]:
        """The names of the fields, then `ids` and `weight`."""
        return list(self._names)

    def items(self) -> list[tuple[str, Any]]:
        """Each name with its array, or its dict or tuple of arrays."""
        return [(name, getattr(self, name)) for name in self._names]

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A batch of `function(array)` for each array, `ids` included. Values that are no arrays are kept."""

        def apply(value: Any) -> Any:
            if isinstance(value, Packed):
                return value.map(function)
            return function(value) if hasattr(value, "shape") else value

        return _mapped(self, apply)

    def to(self, device: object, non_blocking: bool = False) -> "Batch":
        """A batch on `device`. Arrays that are already there are shared, not copied.

        NumPy and CuPy arrays become torch tensors. JAX arrays stay JAX arrays, with `ids` on the host.
        """
        return Batch.map(self, mover(dict(self.items()), device, non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch whose CPU tensors are in pinned memory, as `DataLoader(pin_memory=True)` asks for."""
        return Batch.map(self, pinned)

    def to_tensordict(self) -> Any:
        """A `TensorDict` of the same memory, under the keys that TorchRL's losses read.

        | here | there |
        |---|---|
        | `obs`, `next_obs` | `"observation"`, `("next", "observation")`; a dict's own keys in its place |
        | `reward`, `terminated`, `truncated` | the same under `"next"`, with `"done"` for either flag |
        | `steps`, `weight`, `ids` | `"steps_to_next_obs"`, `"priority_weight"`, `"index"` |
        | `is_first`, `valid` | `"is_init"`, `("collector", "mask")` |

        Those losses discount by themselves, so `terminated` is also set for a placeholder: where `has_next`
        is False or, without that field, where `discount` is 0.
        Other fields keep their names. Rewards, flags, `steps` and `is_first` get a last axis of length 1.
        """
        return to_tensordict(self, self._time_major)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return self._sliced(key)
        if not isinstance(key, str):
            if (
                isinstance(key, Integral)
                and type(key) is not bool
                and getattr(self, "weight", None) is not None
                and self.weight.ndim > 1
            ):
                return self._minibatch(int(key))
            raise TypeError(
                f"A batch takes a field's name or a slice, or with several minibatches a number, but got "
                f"{brief(key)}. Pick rows of a field, as in batch.reward[rows], or use "
                f"buffer.get(batch.ids[rows])."
            )
        if key not in self:
            raise KeyError(_missing(self, key))
        return getattr(self, key)

    def _minibatch(self, number: int) -> "Batch":
        if not -len(self) <= number < len(self):
            raise IndexError(f"This batch has {len(self)} minibatches, so it has no number {number}.")
        return _rows(self, number)

    def _sliced(self, given: slice) -> "Batch":
        size = len(self)
        draws = getattr(getattr(self, "weight", None), "shape", (size,))
        if ("valid" in self and draws[:1] != (size,)) or (len(draws) < 2 and self._time_major):
            raise ValueError(
                "Only batches whose first axis is that of the draws can be sliced. Use batch.map."
            )
        try:
            rows = slice(*given.indices(size))
        except (TypeError, ValueError, RuntimeError):
            rows = None
        if rows is None or rows.step < 0:
            raise ValueError(f"A batch is sliced by whole numbers and forwards, but got {brief(given)}")
        return _rows(self, slice(rows.start, rows.stop, min(rows.step, size + 1)))

    def __setitem__(self, key: str, value: object) -> None:
        if not isinstance(key, str) or key.startswith("_") or key in ("keys", "items"):
            raise ValueError(
                f"{brief(key)} cannot name a field. Use a string that does not start with '_', and is not "
                "'keys' or 'items'."
            )
        setattr(self, key, value)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        if not (shape := self._ids_shape()):
            raise TypeError("This batch has no axis of rows. For one of a single row, call buffer.get([id]).")
        return shape[0]

    def __bool__(self) -> bool:
        return 0 not in self._ids_shape()

    def _ids_shape(self) -> Shape:
        return tuple(getattr(getattr(self, "ids", None), "shape", ()))

    def __reduce__(self) -> tuple[object, ...]:
        return Batch, (), dict(self.items()) | ({"_time_major": True} if self._time_major else {})

    def __setstate__(self, values: dict[str, object]) -> None:
        Batch.__init__(self, **{name: value for name, value in values.items() if name != "_time_major"})
        _set_time_major(self, "_time_major" in values)

    def __repr__(self) -> str:
        return f"Batch({', '.join(f'{name}={describe(value)}' for name, value in self.items())})"


# These go round `Batch.__setattr__`, and cost less than `object.__setattr__`.
_attributes_of = vars(_Attributes)["__dict__"].__get__
_set_attributes = vars(_Attributes)["__dict__"].__set__
_set_names = vars(Batch)["_names"].__set__
_set_source = vars(Batch)["_source"].__set__
_set_time_major = vars(Batch)["_time_major"].__set__
_new = object.__new__

_pytrees = pytrees.Registry(Batch, Ragged, Graphs)
_pytrees.register()
_unregistered = _pytrees.waiting


def batch_of(values: dict[str, Any], time_major: bool) -> Batch:
    batch = Batch(**values)
    object.__setattr__(batch, "_time_major", time_major)
    return batch


def unconverted(batch: Batch, column: int) -> object:
    """A column of a buffer's batch for JAX, as the NumPy or CuPy array that it would be made from."""
    maker, data, shape, _ = batch._source
    return maker.unconverted(data, shape, column)


def put_leaves(batch: Batch, values: Mapping[int, object]) -> Batch:
    """Give a buffer's new batch these values for some of its columns."""
    maker, data, shape, wrapped = batch._source
    for name, columns in maker.columns.items():
        if columns in values if type(columns) is int else not values.keys().isdisjoint(leaves_of(columns)):
            _attributes_of(batch)[name] = maker.value(name, data, shape, wrapped, values)
    return batch


def _mapped(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    return batch_of({name: map_leaves(function, value) for name, value in batch.items()}, batch._time_major)


def _rows(batch: Batch, index: int | slice) -> Batch:
    """What the caller has added without rows, such as a note or a loss, is kept whole."""
    return _mapped(batch, lambda value: value[index] if getattr(value, "ndim", 0) else value)


def _missing(batch: Batch, name: str) -> str:
    message = f"This batch has no {brief(name)}. It has {list(batch._names)}."
    if name in ("done", "dones", "not_done"):
        message += (
            " Bootstrap with batch.reward + batch.discount * value, since discount is 0 where a step is "
            "terminated. An episode is over where batch.terminated | batch.truncated."
        )
    return message


def _first_read(batch: Batch, name: str) -> object:
    maker, data, shape, wrapped = batch._source
    return _attributes_of(batch).setdefault(name, maker.first_read(name, data, shape, wrapped))


def describe(value: object) -> str:
    """Nested arrays or fields in brief, such as `{'position': float32[256, 3]}`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(describe, value)) + ")"
    if isinstance(value, Field) and (own := value.stands_for or value).varies:
        return repr(own)
    if isinstance(value, Packed):
        return repr(value)
    if not (hasattr(value, "dtype") and hasattr(value, "shape")):
        return brief(value)
    dtype = dtype_name(value) if isinstance(value, Field) else str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}"


class BatchMaker:
    """Makes batches of the same fields, whose data is complete but whose arrays are wrapped only when wanted.

    Making a tensor costs more than gathering a column of 256 rows, and few callers read every field. So a
    batch starts with the fields that were read of recent ones, and wraps any other when it is first read.

    Args:
        names: The column, or nested columns, behind each name.
        wrap: Makes a column's array. Its result must not depend on when or where it is called.
        form: Batches of equal form can stand in for each other as `out`. None if they cannot be refilled.
        early: Whether to wrap fields in advance. Not if `wrap` may refuse one.
        time_major: Whether steps come before draws.
        unconverted: For JAX, makes the array that `wrap` converts.
    """

    def __init__(
        self,
        names: dict[str, Any],
        wrap: Wrap,
        form: object = None,
        early: bool = True,
        time_major: bool = False,
        unconverted: Wrap | None = None,
    ) -> None:
        self.unconverted = unconverted
        self.columns, self._names = names, tuple(names)
        self._wrap, self._form, self._early, self._time_major = wrap, form, early, time_major
        self._hiding = [name for name in names if hasattr(Batch, name)]  # `__getattr__` never gets these
        self._relearn()

    def _relearn(self) -> None:
        self._until_relearning = _RELEARN_BATCHES
        self.plain: tuple[tuple[str, int], ...] = ()
        """The fields of one array to wrap in advance, with their columns."""
        self._others = tuple(self._hiding)

    def make(self, data: object, shape: Shape, wrapped: Wrapped | None = None) -> Batch:
        """A batch of this data. A caller with a quicker way to wrap the `plain` fields may pass them."""
        if wrapped is None:
            wrapped = {name: self._wrap(data, shape, column) for name, column in self.plain}
        attributes = wrapped.copy()
        for name in self._others:
            attributes[name] = self.value(name, data, shape, wrapped)
        batch = _new(Batch)
        _set_attributes(batch, attributes)
        _set_names(batch, self._names)
        _set_source(batch, (self, data, shape, wrapped))
        _set_time_major(batch, self._time_major)
        self._until_relearning -= 1
        if self._until_relearning <= 0:
            self._relearn()
        for library in _unregistered:
            if library in modules:
                _pytrees.register()
                break
        return batch

    def first_read(self, name: str, data: object, shape: Shape, wrapped: Wrapped) -> object:
        """The value of a field that was not wrapped in advance, as it will be from now on."""
        if self._early:
            columns = self.columns[name]
            if type(columns) is not int:
                self._others += () if name in self._others else (name,)
            elif (name, columns) not in self.plain:
                self.plain += ((name, columns),)
        return self.value(name, data, shape, wrapped)

    def value(
        self,
        name: str,
        data: object,
        shape: Shape,
        wrapped: Wrapped,
        given: Mapping[int, object] | None = None,
    ) -> object:
        def leaf(column: int, key: str | int | None = None) -> object:
            if given and column in given:
                return given[column]
            key = key or column
            if key in wrapped:
                return wrapped[key]
            return wrapped.setdefault(key, self._wrap(data, shape, column))

        columns = self.columns[name]
        return leaf(columns, name) if type(columns) is int else map_leaves(leaf, columns)

    def contents(self, out: object) -> tuple[Any, Shape, Wrapped]:
        """The data, shape and wrapped arrays of a batch that this maker could have made."""
        source = out._source if isinstance(out, Batch) else None
        if source is None or (source[0] is not self and source[0]._form != self._form):
            got = "one with other fields, or a copy" if isinstance(out, Batch) else f"a {type(out).__name__}"
            raise ValueError(f"out must be a batch that this buffer returned, but got {got}")
        return source[1:]  # type: ignore[no-any-return]

    def reset(self, out: Batch) -> None:
        """Drop what was assigned to a batch, so that it shows its wrapped arrays again."""
        _, data, shape, wrapped = out._source
        attributes = {key: value for key, value in wrapped.items() if type(key) is str}
        for name in self._others:
            attributes[name] = self.value(name, data, shape, wrapped)
        _set_attributes(out, attributes)
        _set_names(out, self._names)
