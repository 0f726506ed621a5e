"""What every classic class shares."""

from typing import Any, Generic, TypeVar

from fastbuf._core import aliasing, core_of
from fastbuf._util.untraced import eager
from fastbuf.arrays import as_array
from fastbuf.base import BaseBuffer
from fastbuf.fields import Field

B = TypeVar("B", bound=BaseBuffer)

SCALAR = Field((1,))  # so that batches have it as (B, 1)


def sized(name: str, dim: Any, dtype: str = "float32") -> Field:
    """The field for an argument such as `state_dim`."""
    try:
        return Field(dim, dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


@eager
class Adapter(Generic[B]):
    """Forwards to a fastbuf buffer.

    An add goes straight to that buffer's store, with every check but without keyword arguments, which alone
    would cost as much as a hand-written add. Its values are four Nones (no ids, env ids, mask or priority),
    and then the buffer's columns in order.

    Attributes:
        buffer: The fastbuf buffer that holds the data.
    """

    def __init__(self, buffer: B) -> None:
        self.buffer = buffer
        self._inner = core_of(buffer)
        self._lock = self._inner.lock
        # The latest array that was both states of a step, its bytes then, and the id that would continue it.
        self._shared: tuple[Any, bytes, int] | None = None

    def _check_shared(self, state: Any, name: str, flag: Any, ends_if: bool = True) -> None:
        """For a step whose state is its next state. A cached array may be both, but that never changes."""
        if not aliasing.is_mutable(state):
            return
        content, id_ = as_array("state", state).tobytes(), self._held().stop
        if (last := self._shared) and last[0] is state and last[2] == id_ and last[1] != content:
            raise ValueError(
                "state and the next state are the same array, and it has changed since the previous step. So "
                "env.step has overwritten state, and that step was stored with its next state for both. "
                "Write `state = state.copy()` before env.step."
            )
        ends = flag is None or bool(as_array(name, flag).any()) == ends_if
        self._shared = None if ends else (state, content, id_ + 1)

    def __len__(self) -> int:
        return len(self.buffer)

    def _held(self) -> range:
        return self._inner.held()

    def _position(self) -> int:
        """Where a hand-written ring would write next."""
        return self._held().stop % self.buffer.capacity

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_inner", "_shared")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():  # touching __dict__ would slow every later attribute down
            setattr(self, name, value)
        Adapter.__init__(self, self.buffer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.buffer!r})"
