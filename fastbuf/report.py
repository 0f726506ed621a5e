"""What `load_dataset` tells its caller about the data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

NO_SUCCESSOR, NO_STEP, OVER_CAPACITY = "no_successor", "no_step", "over_capacity"

_REASONS = {
    NO_SUCCESSOR: "with no known next observation (keep_last=True keeps them)",
    NO_STEP: "with an observation but no step",
    OVER_CAPACITY: "older than the capacity allows",
}


class DatasetWarning(UserWarning):
    """`load_dataset` dropped rows, or inferred what the data does not say. See `buffer.dataset_report`."""


@dataclass
class DatasetReport:
    """How a dataset was read. `str(report)` says it in words.

    Attributes:
        source: The file's name, or the kind of object.
        rows: The number of rows in the source.
        dropped_for: How many of them are not in the buffer, by reason: `"no_successor"`, `"no_step"` or
            `"over_capacity"`.
        inferred: A sentence for each thing that was assumed or worked out.
        keys: The column that served each role and each extra, in the form that `keys=` takes.
        ignored: The top-level names of which nothing was read.
        format: The format that was recognised, such as `"robomimic"`, or None for plain columns.
    """

    source: str
    rows: int = 0
    dropped_for: Counter[str] = field(default_factory=Counter)
    inferred: list[str] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    format: str | None = None

    @property
    def dropped(self) -> int:
        """The number of rows that are not in the buffer."""
        return self.dropped_for.total()

    @property
    def loaded(self) -> int:
        """The number of rows that are."""
        return self.rows - self.dropped

    def __str__(self) -> str:
        kind = f" (format: {self.format})" if self.format else ""
        lines = [f"Loaded {self.loaded:,} of {self.rows:,} rows from {self.source}{kind}."]
        lines += [f"Dropped {rows:,} {_REASONS[reason]}." for reason, rows in self.dropped_for.items()]
        lines += self.inferred
        if self.ignored:
            lines.append(f"Not read: {listing(self.ignored)}.")
        return "\n  ".join(lines)


def listing(names: list[Any], most: int = 20) -> str:
    """Names for a message. A file may have thousands."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
