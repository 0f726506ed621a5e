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
        return Field(dim, dtype)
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
        self._shared: _SharedState | None = None

    def _add(self, values: tuple[object, ...]) -> int:
        """Add one row and return its id. Needs the lock.

        This goes straight to the store, with every check but without keyword arguments, which alone would
        cost as much as a hand-written add. `values` are four Nones (no ids, env ids, mask or priority), and
        then the buffer's columns in order. Joining the Nones on here would cost 5% of an add.
        """
        return self._inner.store.add_one(values)

    def _stored_key(self) -> int:
        """The key of the buffer's generator, even if this process has yet to choose its own."""
        return self._inner.store.generator()[0]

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
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_inner", "_shared")
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():  # touching __dict__ would slow every later attribute down
            setattr(self, name, value)
        Adapter.__init__(self, self.buffer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.buffer!r})"
