"""What a read asks for, and the primitives that a backend provides for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from fastbuf._delivery.handoff import Handoff
from fastbuf._storage.batches import BatchLayout, StartRule, Window
from fastbuf._storage.protocol import OWN_BETA, Columns, Pick
from fastbuf._storage.structs import Tree
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch

# Choosing so many ids takes long enough to ask first whether their batch can fit.
MANY_DRAWS = 1 << 14

# From achieved and desired goals to a reward for each, and to whether each ends its episode or None.
Judge: TypeAlias = Callable[[Any, Any], tuple[object, object]]


class ReadPlan(Protocol):
    """All that a source has prepared for reads of one `ReadSpec`."""

    @property
    def batch(self) -> BatchLayout: ...

    @property
    def handoff(self) -> Handoff: ...


class Read(Protocol):
    """One read in progress, as `plan.run` drives it. A backend may put off a step, to fuse it with the next.

    Nothing is counted, and `out` is not written to, until no step can refuse any more.
    """

    draws: int
    """Once the ids are chosen, how many rows or sequences there are to gather."""

    def accept(self) -> None:
        """Choose the request's own ids, or raise."""

    def pick(self, how: Pick) -> None:
        """Choose ids as a built-in sampler does."""

    def draw(self) -> None:
        """Choose ids by the buffer's own rule: uniformly, or by priority."""

    def add_goals(self, current: float, future: float, discount: float) -> None:
        """Give each draw an observation as its goal. See `GoalRule`."""

    def judge_goals(self, achieved: int, ratio: float, final: bool, judge: Judge) -> None:
        """Choose new goals, and have each step of their returns judged. See `Relabeling`."""

    def place(self) -> None:
        """Put the ids into the batch, with those of the other steps of their sequences."""

    def gather(self) -> None:
        """Count the draws, and copy their rows."""

    def relabel(self, achieved: int, desired: int) -> None:
        """Put in the goals and the verdicts of `judge_goals`."""

    def finish(self) -> Any:
        """Fill in derived fields and padding, and hand the batch to the spec's target."""


class GoalStep(Protocol):
    """What `Goals` or `Hindsight` adds to a read."""

    def before_gather(self, read: Read) -> None: ...

    def after_gather(self, read: Read) -> None: ...


class Request(NamedTuple):
    """What may differ between reads of one plan. Without `ids` or a `pick`, the buffer's own rule draws."""

    shape: Shape | None  # of its draws, if it counts as a sampling call. The last axis is one call's.
    n_step: int
    gamma: float
    beta: float = OWN_BETA
    ids: object = None  # as the caller or a sampler gave them
    weights: Array | None = None  # float32, to go with `ids`. By default 1.
    pick: Pick | None = None
    step: GoalStep | None = None


class Share(NamedTuple):
    """Which of the shuffled slots in each call of a mix one part fills."""

    part: int
    first: int
    rows: int
    parts: int  # how many the mix has


class Slots(NamedTuple):
    """The batch of a mix while its parts fill it."""

    shape: Shape
    memory: Any  # its arrays on the host, or its address on a GPU
    order: Any  # likewise, the shuffled slots
    owner: Any  # what the `MixTarget` needs to finish it


class MixTarget(Protocol):
    """Where the batches of a mix are put together: on the host, or on a GPU."""

    def open(self, shape: Shape, first: Share, order: Array | None, out: Batch | None) -> Slots:
        """Memory for a batch. Without an `order` from the host, the `first` part's device shuffles."""

    def on_host(self, slots: Slots) -> AbstractContextManager[Columns]:
        """The batch's arrays, for the rows that the host puts in. That comes before any `fill_part`."""

    def finish(self, slots: Slots, out: Batch | None) -> Batch: ...


class Reader(Protocol):
    """The ways of getting a batch out of a store."""

    @property
    def plain(self) -> ReadPlan:
        """The plan for a read without options."""

    def prepare(self, batch: BatchLayout) -> ReadPlan: ...

    def read(self, plan: Any, request: Request, out: Batch | None) -> Any:
        """`plan.run` with this backend's `Read`."""

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        """A draw with the `plain` plan, with all its steps fused."""

    def check_fits(self, plan: Any, shape: Shape) -> None:
        """Raise `MemoryError` if such a batch cannot fit."""

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        """Ids of held rows, or of starts of this window. No draw is counted."""

    def starts(self, rule: StartRule) -> Any:
        """The ids that the rule lets start a window, oldest first."""

    def start_tree(self, rule: StartRule, weighted: bool) -> Tree:
        """For `Store.read`: the masses of the rule's starts, which are 1 unless `weighted`."""

    def prepare_part(self, plan: Any, within: BatchLayout) -> object:
        """What gathers a plan's rows straight into a mix's batch, or None if this backend cannot."""

    def check_part(self, part: Any, share: Share, pick: Pick | None) -> None:
        """Raise what the host can know would stop `fill_part`."""

    def fill_part(self, part: Any, request: Request, share: Share, slots: Slots) -> None: ...
