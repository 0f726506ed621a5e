"""What the reader of any format is given, and what it hands back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastbuf.arrays import Array
from fastbuf.fields import Spec
from fastbuf.offline.report import DatasetReport


@dataclass(frozen=True)
class Request:
    """The caller's options."""

    keys: Mapping[str, Any]  # by role, or by the name of an extra
    extras: "Mapping[str, Spec | None] | None"  # None as a spec: as the column has it
    obs: "Spec | None"
    action: "Spec | None"
    alignment: str | None
    max_episode_steps: int | None
    capacity: int | None


class Chunk(NamedTuple):
    """Consecutive steps."""

    values: dict[str, Any]  # the arguments of `ReplayBuffer.extend`
    starts: Array  # the step begins an episode


class Specs(NamedTuple):
    """The fields of the buffer."""

    obs: Spec
    action: Spec
    extras: dict[str, Spec]


class Steps(NamedTuple):
    """A source that has been checked and counted. Its bulk is read as `chunks` is iterated, once."""

    specs: Specs
    report: DatasetReport
    chunks: Iterator[Chunk]


def merged(source: str, parts: Iterable[Steps]) -> tuple[Specs, DatasetReport]:
    """The specs that all parts share, and one report on them all."""
    report, specs = DatasetReport(source), None
    for number, part in enumerate(parts):
        specs = specs or part.specs
        if part.specs != specs:
            raise ValueError(
                f"Source {number} ({part.report.source}) has {part.specs}, but the first has {specs}. If "
                "only dtypes differ, choose them with observation_space=, action_space= or extras=."
            )
        report._include(part.report)
    if specs is None:
        raise ValueError("The list of sources is empty. Check the pattern that was to find the files.")
    return specs, report
