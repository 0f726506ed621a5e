"""What every classic class shares."""

from typing import Generic, NamedTuple, TypeVar

from fastbuf._core import aliasing, core_of
from fastbuf._util.untraced import eager
from fastbuf.arrays import as_array
from fastbuf.base import BaseBuffer
from fastbuf.fields import Field

B = TypeVar("B", bound=BaseBuffer)

SCALAR = Field((1,))  # so that batches have it as (B, 1)


def sized(name: str, dim: object, dtype: str = "float32") -> Field:
    """The field for an argument such as `state_dim`."""
    try:
        if (field := Field(dim, dtype)).varies:
            raise ValueError("each length must be a number. For one that varies, use fastbuf.Buffer.")
        return field
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


class _SharedState(NamedTuple):
    """The latest array that was both the state and the next state of a step."""

    array: object
    content: bytes
    next_id: int  # of the step that would continue its episode


@eager
class Adapter(Generic[B]):
    """Forwards to a fastbuf buffer.

    Attributes:
        buffer: The fastbuf buffer that holds the data.
    """

    def __init__(self, buffer: B) -> None:
        self.buffer = buffer
        self._inner = core_of(buffer)
        self._lock = self._inner.lock
        # It has every check but no keyword arguments, which alone would cost as much as a hand-written add.
        # It needs the lock, and takes four Nones (no ids, env ids, mask or priority) and then the columns.
        self._add = self._inner.add_one_unwatched
        self._shared: _SharedState | None = None

    def _check_shared(self, state: object, name: str, flag: object, ends_if: bool = True) -> None:
        """Check a step whose state and next state are one array. That is fine only if it never changes."""
        if not aliasing.is_mutable(state):
            return
        content, id_ = as_array("state", state).tobytes(), self._held().stop
        last = self._shared
        if last and last.array is state and last.next_id == id_ and last.content != content:
            raise ValueError(
                "state and the next state are the same array, and it has changed since the previous step. So "
                "env.step has overwritten state, and that step was stored with its next state for both. "
                "Write `state = state.copy()` before env.step."
            )
        ends = flag is None or bool(as_array(name, flag).any()) == ends_if
        self._shared = None if ends else _SharedState(state, content, id_ + 1)

    def __len__(self) -> int:
        return len(self.buffer)

    def _held(self) -> range:
        return self._inner.held()

    def _position(self) -> int:
        """Where a hand-written ring would write next."""
        return self._held().stop % self.buffer.capacity

    def __getstate__(self) -> dict[str, object]:
        made_anew = ("_lock", "_inner", "_add", "_shared")
        return {name: value for name, value in vars(self).items() if name not in made_anew}

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():  # touching __dict__ would slow every later attribute down
            setattr(self, name, value)
        Adapter.__init__(self, self.buffer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.buffer!r})"
