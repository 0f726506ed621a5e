"""`Hindsight`: replay with goals that were really reached."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

from fastbuf._core import core_of
from fastbuf._core.columns import on_host
from fastbuf._read import requests
from fastbuf._read.plan import Relabeling
from fastbuf._storage.layout import FIRST_OBS
from fastbuf._util import options
from fastbuf._util.assigning import HasOptions
from fastbuf._util.untraced import eager
from fastbuf.arrays import is_tensor
from fastbuf.batch import Batch, describe
from fastbuf.choices import Sampler
from fastbuf.fields import Field
from fastbuf.readable import Size
from fastbuf.replay import ReplayBuffer

GoalFunction = Callable[[Any, Any], Any]
Endings = GoalFunction | Literal["stored"] | None


@eager
class Hindsight(HasOptions):
    """Samples a buffer with some rows relabeled (Andrychowicz et al., 2017). Storage is never changed.

    In a relabeled row, `desired_goal` in `obs` and `next_obs` is an `achieved_goal` reached after this or a
    later step of the same episode. Each step of its n-step window is rewarded anew, and the window stops
    at the first that terminates.

    Args:
        buffer: Its observations are dicts with the arrays `achieved_goal` and `desired_goal`.
        reward_fn: Maps batched `(achieved_goal, desired_goal)`, as arrays of the backend, to a reward for
            each row. It also sees rows that are not relabeled, and must not change the buffer.
        terminated_fn: The same, for whether a step ends its episode. With `"stored"` the stored flags stand,
            as suits an env that ends on a crash. It may be left out only while no held step is terminated.
        strategy: Take the goal from a uniform `"future"` step, or from the `"final"` step stored so far.
        ratio: The probability that a row is relabeled.
    """

    _fixed = ("buffer", "reward_fn", "terminated_fn", "strategy")

    def __init__(
        self,
        buffer: ReplayBuffer,
        reward_fn: GoalFunction,
        *,
        terminated_fn: Endings = None,
        strategy: Literal["future", "final"] = "future",
        ratio: float = 0.8,
    ) -> None:
        self._set_up(buffer, reward_fn, terminated_fn, strategy, ratio)
        with core_of(buffer).lock:
            self._check_endings()

    def _set_up(
        self,
        buffer: ReplayBuffer,
        reward_fn: GoalFunction,
        terminated_fn: Endings,
        strategy: str,
        ratio: float,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"Hindsight needs the episodes of a ReplayBuffer, but got a {type(buffer).__name__}"
            )
        usage = "must be a function of (achieved_goal, desired_goal)"
        if not callable(reward_fn):
            raise TypeError(f"reward_fn {usage}, but got {options.brief(reward_fn)}")
        stored = isinstance(terminated_fn, str) and terminated_fn == "stored"
        if not (stored or terminated_fn is None or callable(terminated_fn)):
            raise TypeError(f"terminated_fn {usage} or 'stored', but got {options.brief(terminated_fn)}")
        _check_goals(buffer.fields["obs"])
        self._buffer, self._reward_fn, self._terminated_fn = buffer, reward_fn, terminated_fn
        self._strategy = options.choice("strategy", strategy, ("future", "final"))
        self.ratio = ratio
        self._checked = 0  # no held step below this id is terminated
        columns = core_of(buffer).batch.names["obs"]
        self._leaves = columns["achieved_goal"] - FIRST_OBS, columns["desired_goal"] - FIRST_OBS
        layout = core_of(buffer).layout
        if layout.vector_reward:
            raise ValueError(
                "Hindsight gives a step one reward for its new goal, but this buffer has a reward_space. "
                "Leave that out, and keep the vector as an extra."
            )
        if any(layout.framings[k].store_as for k in self._leaves):
            raise ValueError(
                "reward_fn would judge rounded goals. Leave them out of store_as, as in "
                "store_as={'observation': 'float16'}."
            )
        framings = {
            layout.framings[k] if k in layout.paged or layout.obs[k].run else None for k in self._leaves
        }
        if len(framings) > 1:
            raise ValueError(
                "achieved_goal stands in for desired_goal, so they must be stored alike. Give both the same "
                "frame_stack, frame_axis and compress."
            )

    def _check_endings(self) -> None:
        """Needs the lock. Without `terminated_fn`, look at the steps that have come since the last time."""
        if self._terminated_fn is not None:
            return
        core = core_of(self._buffer)
        core.refuse_capture("Hindsight")
        held = core.held()
        if new := range(max(self._checked, held.start), held.stop):
            if on_host(core, new, "terminated")[0].any():
                raise ValueError(
                    "This buffer holds terminated steps, and Hindsight cannot know whether they depend on "
                    "the goal. If reaching it ends an episode, pass Hindsight(buffer, reward_fn, "
                    "terminated_fn=reached), a function of (achieved_goal, desired_goal). If something else "
                    'does, such as a crash, pass terminated_fn="stored".'
                )
            self._checked = new.stop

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
        """Draw as `buffer.sample` does. `batch.relabeled` marks the rows with a new goal."""
        core, shape = core_of(self._buffer), requests.read_shape(batch_size)
        core.refuse_capture("Hindsight")
        plan = core.plan(fields, adds=("relabeled",))
        with core.lock:
            return core.sample(self._buffer, plan, shape, beta, sampler, n_step, relabeling(self), out)  # type: ignore[no-any-return]

    def _judge(self, achieved: Any, desired: Any) -> tuple[object, object]:
        core = core_of(self._buffer)
        before = core.changes()
        if not callable(self._terminated_fn):
            verdicts = [self._reward_fn(achieved, desired)]
        else:  # the first may write to its arguments, and both may return the same scratch array
            rewards = self._reward_fn(achieved.copy(), desired.copy())
            shape = getattr(rewards, "shape", None)
            if isinstance(shape, tuple) and math.prod(shape) == len(achieved):  # or it will be refused
                rewards = rewards.clone() if is_tensor(rewards) else copy.copy(rewards)
            verdicts = [rewards, self._terminated_fn(achieved, desired)]
        if core.changes() != before:  # the rows that were drawn may be gone
            raise RuntimeError("reward_fn or terminated_fn changed the buffer. Add or clear outside of them.")
        if verdicts[0] is None or verdicts[-1] is None:
            raise ValueError("reward_fn or terminated_fn returned None. Return a value for each row.")
        return verdicts[0], verdicts[1] if len(verdicts) > 1 else None

    def update_priorities(self, ids: object, priorities: object) -> None:
        """The buffer's `update_priorities`."""
        self._buffer.update_priorities(ids, priorities)

    def __len__(self) -> int:
        return len(self._buffer)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self._buffer, self._reward_fn, self._terminated_fn, self._strategy, self._ratio)

    def __repr__(self) -> str:
        return f"Hindsight({self._buffer!r}, strategy={self._strategy!r}, ratio={self._ratio})"


def relabeling(hindsight: Hindsight) -> Relabeling:
    """What a read needs to know of it. It needs the buffer's lock until that read is over."""
    hindsight._check_endings()
    return Relabeling(*hindsight._leaves, hindsight._ratio, hindsight._strategy == "final", hindsight._judge)


def _rebuild(
    buffer: ReplayBuffer, reward_fn: GoalFunction, terminated_fn: Endings, strategy: str, ratio: float
) -> Hindsight:
    """A pickle opens whatever its buffer holds, and is refused only when it is sampled."""
    hindsight = object.__new__(Hindsight)
    hindsight._set_up(buffer, reward_fn, terminated_fn, strategy, ratio)
    return hindsight


def _check_goals(obs: object) -> None:
    goals = [obs.get(key) if isinstance(obs, dict) else None for key in ("achieved_goal", "desired_goal")]
    achieved, desired = goals
    if not (isinstance(achieved, Field) and isinstance(desired, Field) and achieved.nbytes):
        raise ValueError(
            "Hindsight needs observations that are dicts with the arrays 'achieved_goal' and "
            f"'desired_goal', but obs is {describe(obs)}. Put the goals under those keys."
        )
    if achieved.bfloat16 or desired.bfloat16:
        raise ValueError(
            "reward_fn would judge rounded goals, since they are bfloat16. Declare them as float32."
        )
    if (achieved.shape, achieved.dtype) != (desired.shape, desired.dtype):
        raise ValueError(
            f"achieved_goal is {describe(achieved)} but desired_goal is {describe(desired)}, so one cannot "
            "stand in for the other. Declare them alike."
        )
