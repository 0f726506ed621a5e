"""What sampling returns."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from fastbuf.nesting import map_leaves


class Batch:
    """Arrays with a row for each draw, by attribute (`batch.obs`) and by key (`batch["obs"]`).

    Fields are nested as they were declared. `ids` names the rows, and `weight` holds their importance weights.
    The arrays are the caller's own: no later call changes them, unless it is given this batch as `out`.
    `len(batch)` is the number of rows, and `batch[a:b]` is a batch of views.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __init__(self, /, **values: Any) -> None:
        self.__dict__.update(values)

    if TYPE_CHECKING:
        ids: Any
        weight: Any

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def keys(self) -> list[str]:
        """The names of the fields, then `ids` and `weight`."""
        return list(self.__dict__)

    def items(self) -> list[tuple[str, Any]]:
        """Each name with its array, or its dict or tuple of arrays."""
        return [(name, getattr(self, name)) for name in self.keys()]

    def __getitem__(self, key: str | slice) -> Any:
        if isinstance(key, slice):
            return Batch(**map_leaves(lambda array: array[key], dict(self.items())))
        if key not in self:
            raise KeyError(f"{key!r} is not in this batch, which has {self.keys()}")
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.ids)

    def __bool__(self) -> bool:
        return 0 not in self.ids.shape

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
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


class LazyBatch(Batch):
    """A batch whose data is complete, but whose arrays are each wrapped for the caller on first use.

    Making a tensor costs more than gathering a column of 256 rows, and few callers read every field.
    """

    __slots__ = ("_addresses", "_arrays", "_wrapped")
    _names: ClassVar[tuple[str, ...]]

    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays
        self._wrapped: dict[int, Any] = {}

    def keys(self) -> list[str]:
        return [*self._names, *(name for name in self.__dict__ if name not in self._names)]

    def __contains__(self, key: object) -> bool:
        return key in self._names or key in self.__dict__


class _Attribute:
    """One name of a lazy batch. It leaves its value in the batch's `__dict__`, which then answers first."""

    def __init__(self, name: str, columns: Any, wrap: Callable[[Any], Any]) -> None:
        self._name, self._columns, self._wrap = name, columns, wrap

    def __get__(self, batch: LazyBatch | None, owner: Any = None) -> Any:
        if batch is None:
            return self
        wrapped, column = batch._wrapped, self._columns
        if type(column) is not int:
            value = map_leaves(lambda leaf: self._leaf(batch, leaf), column)
        elif column in wrapped:
            value = wrapped[column]
        else:
            value = wrapped[column] = self._wrap(batch._arrays[column])
        batch.__dict__[self._name] = value
        return value

    def _leaf(self, batch: LazyBatch, column: int) -> Any:
        if column not in batch._wrapped:
            batch._wrapped[column] = self._wrap(batch._arrays[column])
        return batch._wrapped[column]


def lazy_batch_class(columns: dict[str, Any], wrap: Callable[[Any], Any]) -> type[LazyBatch]:
    """The class of one buffer's batches. `columns` gives each name's column, or nested columns."""
    attributes = {name: _Attribute(name, column, wrap) for name, column in columns.items()}
    return type("Batch", (LazyBatch,), {"__slots__": (), "_names": tuple(columns), **attributes})
