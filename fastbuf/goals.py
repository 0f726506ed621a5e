"""`Goals`: transitions with a goal each, for goal-conditioned learning."""

import math
from collections.abc import Iterable

from fastbuf._core import core_of
from fastbuf._read import requests
from fastbuf._read.plan import GoalRule
from fastbuf._read.planner import check_added
from fastbuf._util import options
from fastbuf._util.assigning import HasOptions
from fastbuf._util.untraced import eager
from fastbuf.batch import Batch
from fastbuf.choices import Sampler
from fastbuf.readable import Size
from fastbuf.replay import ReplayBuffer

_ADDS = ("goal", "goal_ids", "goal_steps")


@eager
class Goals(HasOptions):
    """Samples a buffer, and adds a whole observation as each row's `goal`, as in OGBench (Park et al., 2024).

    `goal_ids` names the step whose `obs` the goal is, or whose `next_obs` for a future one. `goal_steps` is 0
    for the row's own `obs`, k >= 1 for the observation k steps later, and -1 for a random one. Rewards are
    left alone.

    Args:
        buffer: Where the rows come from.
        current: The probability that the goal is the row's own `obs`.
        future: That it is a later observation of the row's episode, its final one included.
        random: That it is the `obs` of any held row, drawn uniformly.
        discount: Draw k with probability `(1 - discount) * discount**(k - 1)`, and clip it to the episode's
            last stored observation. By default k is uniform.
    """

    _fixed = ("buffer", "current", "future", "random", "discount")

    def __init__(
        self,
        buffer: ReplayBuffer,
        *,
        current: float = 0.0,
        future: float = 1.0,
        random: float = 0.0,
        discount: float | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"Goals needs the episodes of a ReplayBuffer, but got a {type(buffer).__name__}")
        check_added(buffer.fields, _ADDS)
        current = options.real("current", current, 0.0, 1.0)
        future = options.real("future", future, 0.0, 1.0)
        random = options.real("random", random, 0.0, 1.0)
        if not math.isclose(total := current + future + random, 1.0, abs_tol=1e-6):
            raise ValueError(
                f"current, future and random must add up to 1, but {current:g} + {future:g} + {random:g} is "
                f"{total:g}. Pass all three: future is 1 by default."
            )
        if discount is not None and (discount := options.real("discount", discount, 0.0, 1.0)) == 1.0:
            raise ValueError("discount must be below 1. For uniform offsets, leave it out.")
        self._buffer = buffer
        self._options = {"current": current, "future": future, "random": random, "discount": discount}
        self._rule = GoalRule(
            current / total, (current + future) / total, -1.0 if discount is None else discount
        )

    @property
    def buffer(self) -> ReplayBuffer:
        """The buffer that is sampled."""
        return self._buffer

    def sample(
        self,
        batch_size: Size,
        *,
        beta: float | None = None,
        out: Batch | None = None,
        fields: Iterable[str] | None = None,
        n_step: int | None = None,
        sampler: Sampler | None = None,
    ) -> Batch:
        """Draw as `buffer.sample` does. The three fields of the goal always come."""
        core, shape = core_of(self._buffer), requests.read_shape(batch_size)
        plan = core.plan(fields, adds=_ADDS)
        return core.sample(self._buffer, plan, shape, beta, sampler, n_step, self._rule, out)  # type: ignore[no-any-return]

    def update_priorities(self, ids: object, priorities: object) -> None:
        """The buffer's `update_priorities`."""
        self._buffer.update_priorities(ids, priorities)

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"Goals({self._buffer!r}, {', '.join(f'{name}={p}' for name, p in self._options.items())})"
