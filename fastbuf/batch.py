"""What sampling returns."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from fastbuf._util.options import brief
from fastbuf.arrays import Shape
from fastbuf.nesting import map_leaves


class Batch:
    """Arrays with a row for each draw, by attribute (`batch.obs`) and by key (`batch["obs"]`).

    Fields are nested as declared. `ids` names the rows, and `weight` holds their importance weights.
    The arrays are the caller's own: no later call changes them, unless it is given this batch as `out`.
    `len(batch)` is the number of rows, and `batch[a:b]` is a batch of views.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __init__(self, /, **values: Any) -> None:
        self.__dict__.update(values)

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

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def keys(self) -> list[str]:
        """The names of the fields, then `ids` and `weight`."""
        return list(self.__dict__)

    def items(self) -> list[tuple[str, Any]]:
        """Each name with its array, or its dict or tuple of arrays."""
        return [(name, getattr(self, name)) for name in self.keys()]

    def to_tensordict(self) -> Any:
        """A `TensorDict` of the same memory, under the keys that TorchRL's losses read.

        | here | there |
        |---|---|
        | `obs`, `next_obs` | `"observation"`, `("next", "observation")`; a dict's own keys in its place |
        | `reward`, `terminated`, `truncated` | the same under `"next"`, with `"done"` for either flag |
        | `steps`, `weight`, `ids` | `"steps_to_next_obs"`, `"priority_weight"`, `"index"` |
        | `is_first`, `valid` | `"is_init"`, `("collector", "mask")` |

        Other fields keep their names. Rewards, flags, `steps` and `is_first` get a last axis of length 1.
        """
        from fastbuf.integrations.tensordict import to_tensordict  # which needs torch

        return to_tensordict(self)

    def __getitem__(self, key: str | slice) -> Any:
        if isinstance(key, slice):
            return self._sliced(key)
        if not isinstance(key, str):
            raise TypeError(
                f"A batch takes a field's name or a slice, but got {brief(key)}. Pick rows of a field, as in "
                "batch.reward[rows], or use buffer.get(batch.ids[rows])."
            )
        if key not in self:
            raise KeyError(f"{brief(key)} is not in this batch, which has {self.keys()}")
        return getattr(self, key)

    def _sliced(self, given: slice) -> "Batch":
        size = len(self)
        try:
            rows = slice(*given.indices(size))
        except (TypeError, ValueError, RuntimeError):
            rows = None
        if rows is None or rows.step < 0:
            raise ValueError(f"A batch is sliced by whole numbers and forwards, but got {brief(given)}")
        rows = slice(rows.start, rows.stop, min(rows.step, size + 1))
        # What the caller has added without rows, such as a note or a loss, is kept whole.
        return self._like(map_leaves(lambda v: v[rows] if getattr(v, "ndim", 0) else v, dict(self.items())))

    def _like(self, values: dict[str, Any]) -> "Batch":
        return Batch(**values)

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str) or key.startswith("_") or key in ("keys", "items"):
            raise ValueError(
                f"{brief(key)} cannot name a field. Use a string that does not start with '_', and is not "
                "'keys' or 'items'."
            )
        setattr(self, key, value)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        if not (shape := self._ids_shape()):
            raise TypeError("This batch has no axis of rows. For one of a single row, call buffer.get([id]).")
        return shape[0]

    def __bool__(self) -> bool:
        return 0 not in self._ids_shape()

    def _ids_shape(self) -> Shape:
        return tuple(getattr(getattr(self, "ids", None), "shape", ()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (), dict(self.items())

    def __repr__(self) -> str:
        return f"Batch({', '.join(f'{name}={describe(value)}' for name, value in self.items())})"


def describe(value: Any) -> str:
    """Nested arrays or fields in brief, such as `{'position': float32[256, 3]}`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(describe, value)) + ")"
    if not hasattr(value, "dtype"):
        return brief(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


class LazyBatch(Batch):
    """A batch whose data is complete, but whose arrays are each wrapped for the caller on first use.

    Making a tensor costs more than gathering a column of 256 rows, and few callers read every field.
    """

    __slots__ = ("_addresses", "_data", "_shape", "_wrapped")
    _names: ClassVar[tuple[str, ...]]
    _form: ClassVar[Any]
    # The plain fields that callers have asked for lately, with their columns.
    _read: ClassVar[tuple[tuple[str, int], ...]] = ()

    def __init__(self, data: Any, shape: Shape) -> None:
        self._data = data
        self._shape = shape
        self._wrapped: dict[Any, Any] = {}  # plain fields by name, nested leaves by column

    def keys(self) -> list[str]:
        return [*self._names, *(name for name in self.__dict__ if name not in self._names)]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and (key in self._names or key in self.__dict__)


class _Attribute:
    """One name of a lazy batch. It leaves its value in the batch's `__dict__`, which then answers first."""

    def __init__(self, name: str, columns: Any, wrap: Callable[[Any, Shape, int], Any]) -> None:
        self._name, self._columns, self._wrap = name, columns, wrap

    def __get__(self, batch: LazyBatch | None, owner: Any = None) -> Any:
        if batch is None:
            return self
        if type(self._columns) is int:
            value = batch._wrapped[self._name] = self._wrap(batch._data, batch._shape, self._columns)
            if (self._name, self._columns) not in batch._read:
                type(batch)._read += ((self._name, self._columns),)
        else:
            value = self._nested(batch, self._columns)
        batch.__dict__[self._name] = value
        return value

    def _nested(self, batch: LazyBatch, columns: Any) -> Any:
        if type(columns) is dict:
            return {key: self._nested(batch, part) for key, part in columns.items()}
        if type(columns) is tuple:
            return tuple([self._nested(batch, part) for part in columns])
        if columns not in batch._wrapped:
            batch._wrapped[columns] = self._wrap(batch._data, batch._shape, columns)
        return batch._wrapped[columns]


def lazy_batch_class(
    names: dict[str, Any], wrap: Callable[[Any, Shape, int], Any], form: Any
) -> type[LazyBatch]:
    """The class of one buffer's batches. Batches of equal `form` can stand in for each other as `out`."""
    members = {"__slots__": (), "_names": tuple(names), "_form": form}
    return type(
        "Batch", (LazyBatch,), members | {name: _Attribute(name, names[name], wrap) for name in names}
    )
