"""The description of a read, the columns of its batch, and how those lie in one block of memory."""

import math
from collections.abc import Sequence
from itertools import accumulate, count
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fastbuf._storage.derived import ALL_DERIVED, FIRST_GOAL, LENGTHS, PART, RETURN_TO_GO
from fastbuf._storage.layout import ABSORBED, ACROSS, FIRST_OBS, IDS, INSIDE, REWARD, WEIGHT, Layout
from fastbuf._storage.structs import Leaf
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.fields import Field, as_held, like, repeated
from fastbuf.nesting import find, leaves_of, map_leaves, part_at, pruned

# Room for a multiple of this many rows keeps every column of a block aligned for the widest moves.
_ALIGNED_ROWS = 16
# A draw with a goal uses three random numbers: for its row, for the kind of goal, and for the goal.
_NUMBERS_WITH_GOAL = 3
_KINDS = {"cross": ACROSS, "absorb": ABSORBED}

# Of a window: so many of its first, these relative to the drawn step, or for None all.
Positions: TypeAlias = int | tuple[int, ...] | None
# Names such as "action" or "obs/state", each with the positions that are wanted.
Wanted: TypeAlias = tuple[tuple[str, Positions], ...]
# Whom a read is for. The "caller" gets a `Batch`, and the package itself a tuple of columns: the arrays of
# the "backend", NumPy's on the "host", or NumPy's for a "mix", which have bfloat16 as the caller gets it.
Target: TypeAlias = Literal["caller", "backend", "host", "mix"]


class StartRule(NamedTuple):
    """Which rows start a window."""

    kind: int
    steps: int  # how many must be stored from there on, unless `ABSORBED` and the episode terminates sooner
    stride: int  # their timesteps are multiples of this


class Window(NamedTuple):
    """The steps of one sequence."""

    length: int
    boundary: str
    before: int = 0
    last_obs: bool = False
    time_major: bool = False
    stride: int = 1

    @property
    def rule(self) -> StartRule | None:
        """None if every row is a start."""
        steps = 1 if self.boundary in ("pad", "edge") else self.length
        if steps == 1 == self.stride:
            return None
        return StartRule(_KINDS.get(self.boundary, INSIDE), steps, self.stride)


WINDOW_OPTIONS = tuple(Window.__annotations__)


class ReadSpec(NamedTuple):
    """All that the columns of a batch follow from, whatever its size."""

    fields: Wanted | None = None  # by default, all that is stored
    window: Window | None = None
    adds: tuple[str, ...] = ()  # the derived columns that come whatever is wanted, such as "relabeled"
    pad: bool = False  # whether the id -1 may be asked for
    target: Target = "caller"


_PLAIN = ReadSpec()


class BatchLayout:
    """The columns of the batches of one spec.

    Args:
        names: The column, or nested columns, of all that is stored.
        narrow: Whether bfloat16 comes as its bits, for a library that has the dtype, and not as float32.

    Attributes:
        names: The column, or nested columns, behind each name that the caller sees.
        fields: Each column's value for one draw. Kernels skip a column of size 0.
        positions: How many steps of a draw each column has.
        listed: For each column whose positions were listed, their places in the window.
        extra: Where the columns of `fastbuf._storage.derived` start, or 0 if there are none.
        uneven: Whether some columns have other positions than `ids`, or `obs` has the last observation.
        numbers: The random numbers that a draw uses up.
        varying: The columns that are gathered as references, each with the field of its values.
    """

    def __init__(
        self, layout: Layout, names: dict[str, Any], spec: ReadSpec = _PLAIN, narrow: bool = False
    ) -> None:
        fields, window, adds, pad, self.target = spec
        self.narrow = narrow
        self.window, self.width = window, window.before + window.length if window else 1
        self.may_pad = pad or bool(window and (window.before or window.boundary not in ("inside", "cross")))
        self.has_goals = "relabeled" in adds or "goal" in adds
        self.numbers = _NUMBERS_WITH_GOAL if self.has_goals else 1
        self.wanted = None if fields is None else dict(fields)
        wanted = dict.fromkeys(names) if self.wanted is None else self.wanted
        if layout.has_next and "has_next" in wanted:
            names = names | {"has_next": layout.has_next}
        paths = {name: find(names, name) or (name,) for name in wanted}
        self.names: dict[str, Any] = pruned(names, [("ids",), ("weight",), *paths.values()])
        if window and window.last_obs:
            self.names.pop("next_obs", None)
        more = [
            *(name for name in wanted if paths[name][0] not in names),
            *(("valid", "is_first") if window else ()),
        ]
        steps, needed = [as_held(field) if narrow else field for field in layout.outputs], {IDS}
        self.extra = len(steps) if more or adds or pad else 0
        if self.extra:
            needed |= self._add_extras(steps, names, [*more, *adds], hidden=bool(window or pad))

        positions = dict.fromkeys(needed, self.width)
        self.listed: dict[int, tuple[int, ...]] = {}
        chosen = [((name,), None) for name in self.names] + [(paths[name], n) for name, n in wanted.items()]
        for path, some in sorted(chosen, key=lambda each: len(each[0])):  # so a leaf's win over its group's
            last_obs = bool(window and window.last_obs and path[0] == "obs")
            for column in leaves_of(part_at(self.names, path)) if path[0] in self.names else ():
                self.listed.pop(column, None)
                if window and isinstance(some, tuple):
                    self.listed[column] = tuple([window.before + position for position in some])
                positions[column] = len(some) if isinstance(some, tuple) else (some or self.width) + last_obs
        self.uneven = len(set(positions.values())) > 1 or bool(self.listed or (window and window.last_obs))
        if layout.obs and not self.uneven:  # they are small, and the quickest gather always fills them
            positions |= dict.fromkeys(range(FIRST_OBS), self.width)
        self._for_each_draw = {WEIGHT, self.extra + LENGTHS, self.extra + PART} if self.extra else {WEIGHT}
        self.positions = [positions.get(column, 0) for column in range(len(steps))]
        self.fields: tuple[Field, ...] = tuple(
            self._field(column, field) for column, field in enumerate(steps)
        )
        self.varying = {c: f.stands_for for c, f in enumerate(self.fields) if f.stands_for and f.nbytes}
        self.offsets = [0, *accumulate(field.nbytes for field in self.fields)]
        self.draw_size = self.offsets[-1]

    def _add_extras(self, steps: list[Field], own: dict[str, Any], more: list[str], hidden: bool) -> set[int]:
        """Append the derived columns. Returns those that kernels fill, even if a field has taken the name."""
        columns: dict[str, Any] = {name: self.extra + derived.column for name, derived in ALL_DERIVED.items()}
        steps += [derived.field for derived in sorted(ALL_DERIVED.values())]
        if "steps" in own:
            steps[self.extra + RETURN_TO_GO] = steps[REWARD]
        if "goal" in more:
            numbers = count(len(steps))
            columns["goal"] = map_leaves(lambda _: next(numbers), own["obs"])
            steps += [steps[column] for column in leaves_of(own["obs"])]
        self.names |= {name: columns[name] for name in more if name not in own}
        return {
            c for name in (*more, *(("_copied", "valid") if hidden else ())) for c in leaves_of(columns[name])
        }

    def _field(self, column: int, step: Field) -> Field:
        if not self.positions[column]:
            return like(step, (0,))
        return repeated(step, self.positions[column]) if self.has_positions(column) else step

    def has_positions(self, column: int) -> bool:
        return bool(self.window and self.positions[column] and column not in self._for_each_draw)

    def places(self, column: int) -> Sequence[int]:
        """Those in the window of a column's positions."""
        return self.listed.get(column) or range(self.positions[column])

    def columns_of(self, leaf: Leaf) -> list[int]:
        """Those that are wanted of a leaf, which for the observation's are in obs, next_obs and goal."""
        goal = [self.extra + FIRST_GOAL + leaf.column - FIRST_OBS] if self.extra else []
        columns = [leaf.column, leaf.next_column, *goal] if leaf.next_column else [leaf.column]
        return [column for column in columns if column < len(self.fields) and self.positions[column]]

    def shape_of(self, shape: Shape, column: int) -> Shape:
        """That of a column's array, for draws of this shape."""
        inner = self.fields[column].shape
        if self.window and self.window.time_major and self.has_positions(column):
            return (*shape[:-1], inner[0], *shape[-1:], *inner[1:])
        return shape + inner

    def check_fits(self, shape: Shape) -> None:
        """Raise `MemoryError` if the host has no room for such a batch."""
        nbytes = math.prod(shape) * self.draw_size
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")

    @staticmethod
    def padded(shape: Shape) -> int:
        """The draws that each column of a block has room for."""
        return -(-math.prod(shape) // _ALIGNED_ROWS) * _ALIGNED_ROWS

    def offset(self, shape: Shape, column: int) -> int:
        """Where a column starts in a block. Column -1 gives the size of the block."""
        return self.padded(shape) * self.offsets[column]

    def view(self, block: Array, shape: Shape, column: int) -> Array:
        """A column of a block on the host."""
        dtype = self.fields[column].dtype
        return np.ndarray(self.shape_of(shape, column), dtype, block, self.offset(shape, column))
