"""What the reader of any format is given, and what it hands back."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastbuf.arrays import Array
from fastbuf.fields import Spec
from fastbuf.offline.columns import NestedNames, Tree
from fastbuf.offline.report import include
from fastbuf.report import DatasetReport


@dataclass(frozen=True)
class LoadOptions:
    """The caller's options."""

    keys: "Mapping[str, NestedNames | None]"  # by role, or by the name of an extra
    extras: "Mapping[str, Spec | None] | None"  # a spec of None is taken from the column
    obs: "Spec | None"
    action: "Spec | None"
    alignment: str | None
    max_episode_steps: float | None  # whole, or infinite
    capacity: int | None
    episodes: str | None
    split: str | None
    flags: str | None
    keep_last: bool
    progress: bool | None
    make_buffer: "Callable[[Specs, int], object]"
    format: str | None  # without letter case or punctuation
    axes: tuple[str, ...]
    vectors: Mapping[str, object]  # the keys that hold lists, as they were given
    listed: bool = False  # the source is one of several
    is_episode: bool = False  # its name or its place in a list says that it is one episode
    reward_shape: tuple[int, ...] = ()  # of one step's reward, as reward_space gives it

    @property
    def has_time_limit(self) -> bool:
        return self.max_episode_steps not in (None, math.inf)


@dataclass(frozen=True)
class Table:
    """Columns, and what their format says about them. The caller's options come before all of it."""

    tree: Tree
    format: str | None = None  # a recognised one needs no reward and no flags
    roles: Mapping[str, NestedNames] = field(default_factory=dict)  # as in `keys=`; other roles are guessed
    known: Collection[str] = ()  # names that play no role, whatever they look like
    ends: Array | None = None  # the cumulative steps of the episodes
    seams: Array | None = None  # the cumulative steps of the envs, each of which may hold many episodes
    alignment: str | None = None
    notes: Sequence[str] = ()  # for the report
    home: str = ""  # the group that these columns lie in, such as "data/", which keys may or may not name
    split: str | None = None  # the split that these rows were already chosen by


class StepChunk(NamedTuple):
    """Consecutive steps."""

    values: dict[str, Any]  # the arguments of `ReplayBuffer.extend`
    starts: Array  # the step begins an episode


class Specs(NamedTuple):
    """The fields of the buffer."""

    obs: Spec
    action: Spec
    extras: dict[str, Spec]


class DatasetSteps(NamedTuple):
    """A source that has been checked and counted. Its bulk is read as `chunks` is iterated, once."""

    specs: Specs
    report: DatasetReport
    chunks: Iterator[StepChunk]
    counted: bool = True  # if not, the report grows as the chunks are read


class ReportMerger:
    """One report on several parts, which must have the same fields."""

    def __init__(self, source: str) -> None:
        self.report = DatasetReport(source)
        self._specs: Specs | None = None
        self._count = self._longest = 0

    def add(self, part: DatasetSteps) -> DatasetSteps:
        # An empty episode may have lost its shapes and dtypes, as `[]` has.
        if self._specs is None or (part.report.rows and not self.report.rows):
            self._specs = part.specs
        elif part.report.rows and part.specs != self._specs:
            raise ValueError(
                f"Source {self._count} ({part.report.source}) has {part.specs}, but the first has "
                f"{self._specs}. If only dtypes differ, choose them with observation_space=, action_space= "
                "or extras=."
            )
        self._count, self._longest = self._count + 1, max(self._longest, part.report.rows)
        include(self.report, part.report)
        return part

    def note_single_rows(self) -> None:
        """Transitions whose arrays all have a first axis of length 1 look like episodes of one step."""
        if self._longest == 1 and self.report.rows > 1:
            self.report.inferred.append(
                "Every source has one row, and was taken for an episode of one step. If they are single "
                "transitions, pass each reward as a scalar."
            )

    def steps(self, chunks: Iterator[StepChunk], counted: bool = True) -> DatasetSteps:
        """All parts as one source, with these chunks."""
        if self._specs is None:
            raise ValueError("The list of sources is empty. Check the pattern that was to find the files.")
        return DatasetSteps(self._specs, self.report, chunks, counted)


def merged(source: str, parts: Iterable[DatasetSteps]) -> DatasetSteps:
    """Join parts into one source. They are all kept open until they are read."""
    merger = ReportMerger(source)
    waiting = [merger.add(part).chunks for part in parts]
    return merger.steps(chunk for chunks in waiting for chunk in chunks)
