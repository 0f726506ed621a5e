"""`Hindsight`: replay with goals that were really reached."""

from collections.abc import Callable
from typing import Any, Literal

from fastbuf._storage.layout import FIRST_OBS
from fastbuf._storage.protocol import Relabeling
from fastbuf._util import options
from fastbuf.batch import Batch, describe
from fastbuf.fields import Field
from fastbuf.replay import ReplayBuffer

GoalFunction = Callable[[Any, Any], Any]

# The random numbers that the kernels use up for a row: which row, whether to relabel it, and with what.
NUMBERS_A_DRAW = 3


class Hindsight:
    """Samples a buffer with some rows relabeled (Andrychowicz et al., 2017). Storage is never changed.

    In a relabeled row, `desired_goal` in `obs` and `next_obs` is an `achieved_goal` reached after this or a
    later step of the same episode. Each step of its n-step window is rewarded anew, and the window stops
    at the first that terminates.

    Args:
        buffer: Its observations are dicts with the arrays `achieved_goal` and `desired_goal`.
        reward_fn: Maps batched `(achieved_goal, desired_goal)`, as arrays of the backend, to a reward for
            each row. It also sees rows that are not relabeled, and must not change the buffer.
        terminated_fn: The same, for whether a step ends its episode. Without it the stored flags stand.
        strategy: Take the goal from a uniform `"future"` step, or from the `"final"` step stored so far.
        ratio: The probability that a row is relabeled.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        reward_fn: GoalFunction,
        *,
        terminated_fn: GoalFunction | None = None,
        strategy: Literal["future", "final"] = "future",
        ratio: float = 0.8,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"Hindsight needs the episodes of a ReplayBuffer, but got a {type(buffer).__name__}"
            )
        for name, function in (("reward_fn", reward_fn), ("terminated_fn", terminated_fn)):
            if not (callable(function) or (function is None and name == "terminated_fn")):
                raise TypeError(
                    f"{name} must be a function of (achieved_goal, desired_goal), but got "
                    f"{options.brief(function)}"
                )
        _check_goals(buffer.fields["obs"])
        self._buffer, self._reward_fn, self._terminated_fn = buffer, reward_fn, terminated_fn
        self._strategy = options.choice("strategy", strategy, ("future", "final"))
        self.ratio = ratio
        columns = buffer._batch.names["obs"]
        self._leaves = columns["achieved_goal"] - FIRST_OBS, columns["desired_goal"] - FIRST_OBS
        with buffer._lock:
            self._handoff = buffer._store.reader.handoff(buffer._batch.with_relabeled())

    @property
    def buffer(self) -> ReplayBuffer:
        """The buffer that is sampled."""
        return self._buffer

    @property
    def ratio(self) -> float:
        """The probability that a row is relabeled. It can be assigned at any time."""
        return self._ratio

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        self._ratio = options.real("ratio", ratio, 0.0, 1.0)

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw as `buffer.sample` does. `batch.relabeled` marks the rows with a new goal."""
        batch_size, buffer = options.whole("batch_size", batch_size, 1), self._buffer
        how = Relabeling(*self._leaves, self._ratio, self._strategy == "final", self._judge)
        with buffer._lock:
            n_step, beta = min(buffer.n_step, buffer.capacity), buffer._beta_for(beta)
            return buffer._store.reader.sample_relabeled(
                self._handoff, batch_size, how, n_step, buffer.gamma, beta
            )

    def _judge(self, achieved: Any, desired: Any) -> tuple[Any, Any]:
        store = self._buffer._store
        before = store.changes
        verdicts = [
            function(achieved, desired)
            for function in (self._reward_fn, self._terminated_fn)
            if function is not None
        ]
        if store.changes != before:  # the rows that were drawn may be gone
            raise RuntimeError("reward_fn or terminated_fn changed the buffer. Add or clear outside of them.")
        if any(verdict is None for verdict in verdicts):
            raise ValueError("reward_fn or terminated_fn returned None. Return a value for each row.")
        return verdicts[0], None if self._terminated_fn is None else verdicts[1]

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """The buffer's `update_priorities`."""
        self._buffer.update_priorities(ids, priorities)

    def __len__(self) -> int:
        return len(self._buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._buffer, self._reward_fn, self._terminated_fn, self._strategy, self._ratio)

    def __repr__(self) -> str:
        return f"Hindsight({self._buffer!r}, strategy={self._strategy!r}, ratio={self._ratio})"


def _rebuild(
    buffer: ReplayBuffer, reward_fn: GoalFunction, terminated_fn: Any, strategy: Any, ratio: float
) -> Hindsight:
    return Hindsight(buffer, reward_fn, terminated_fn=terminated_fn, strategy=strategy, ratio=ratio)


def _check_goals(obs: Any) -> None:
    goals = [obs.get(key) if isinstance(obs, dict) else None for key in ("achieved_goal", "desired_goal")]
    achieved, desired = goals
    if not (isinstance(achieved, Field) and isinstance(desired, Field) and achieved.nbytes):
        raise ValueError(
            "Hindsight needs observations that are dicts with the arrays 'achieved_goal' and "
            f"'desired_goal', but obs is {describe(obs)}. Put the goals under those keys."
        )
    if (achieved.shape, achieved.dtype) != (desired.shape, desired.dtype):
        raise ValueError(
            f"achieved_goal is {describe(achieved)} but desired_goal is {describe(desired)}, so one cannot "
            "stand in for the other. Declare them alike."
        )
