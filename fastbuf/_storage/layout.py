"""The columns of a call and the bytes of a row: the one source of offsets for every backend."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest

from fastbuf._storage.structs import FrameRef, Head, Header, Leaf, Term, offset_of
from fastbuf.fields import Field, as_held, is_halved, like
from fastbuf.frames import Framing
from fastbuf.priority import Prioritized
from fastbuf.terms import Terms

# A call passes its inputs, and receives its outputs, as one tuple with a column for each array.
IDS, ENV_IDS, WHERE, PRIORITY = range(4)  # the first inputs
WEIGHT, STEPS, DISCOUNT = range(1, 4)  # the first outputs, after IDS
FIRST_FIELD = 4
REWARD, TERMINATED, TRUNCATED, FIRST_OBS = range(FIRST_FIELD, FIRST_FIELD + 4)  # transitions only

# The bits of `Header.marks`. A placeholder is a next_obs that is not known. It ends its episode.
IS_TRUNCATED, IS_PLACEHOLDER = 1, 2

AS_BFLOAT16, AS_FLOAT16 = 1, 2
_HALVES = {None: 0, "bfloat16": AS_BFLOAT16, "float16": AS_FLOAT16}

# What an index holds: the starts of windows inside episodes or across them, or each env's steps by number.
INSIDE, ACROSS, ABSORBED, TRACKS = range(4)

CACHE_LINE = 64
REF_BYTES = ctypes.sizeof(FrameRef)
FAN_BITS = 3
FAN_OUT = 1 << FAN_BITS  # the float64 children of a tree node fill one cache line
_WIDEST_MOVE = 16
_PAGE_BYTES = 1 << 18


@dataclass(frozen=True)
class ColumnSpec:
    """One array of a call."""

    name: str
    field: Field
    broadcast: bool = False  # whether a scalar may serve every row
    compressed: bool = False  # only a record's field. An observation's `Framing` says so.


_FIRST_INPUTS = (
    ColumnSpec("ids", Field((), "int64")),
    ColumnSpec("env_ids", Field((), "int64")),
    ColumnSpec("where", Field((), "bool"), broadcast=True),
    ColumnSpec("priority", Field((), "float64"), broadcast=True),
)

HAS_NEXT = ColumnSpec("has_next", Field((), "bool", default=True), broadcast=True)


class Layout:
    """Where everything lies in a buffer of one shape.

    Args:
        capacity: The number of rows.
        columns: The fields. Transitions have reward, terminated and truncated first, then the leaves of
            obs, those of next_obs, the rest, and in a `ReplayBuffer` last of all `HAS_NEXT`.
        priority: The options of a prioritized buffer.
        framings: Transitions only: one for each leaf of obs.
        envs: Transitions only: the number of envs.
        on_host: Whether the CPU's kernels will use it.

    Attributes:
        has_next: That column, or 0 if there is none. The header holds it.
        obs_columns: Of each leaf that is not empty, its columns in obs and next_obs.
        paged: The leaves that lie in pages, by their place in `obs + plain`. Each has the size of a frame, or
            0 if that varies. To the ring, the pool and the heads, such a leaf is a stack of `FrameRef`s.
        compressed: Those of them that are.
        varying: The columns of a call whose values vary in length.
    """

    def __init__(
        self,
        capacity: int,
        columns: Sequence[ColumnSpec],
        priority: Prioritized | None,
        framings: Sequence[Framing] = (),
        envs: int = 0,
        on_host: bool = True,
    ) -> None:
        self.framings = framings
        self.stacks = stacks = tuple(framing.frames for framing in framings)
        self.capacity = capacity
        self.priority = priority
        self.envs = envs
        self.stacked = any(frames > 1 for frames in stacks)
        self.inputs = (*_FIRST_INPUTS, *columns)
        self.has_next = len(self.inputs) - 1 if columns[-1] is HAS_NEXT else 0
        per_step = () if stacks else (0,)  # records have neither steps nor discount
        self.outputs = (
            Field((), "int64"),
            Field((), "float32"),
            Field(per_step, "int64"),
            Field(per_step, "float32"),
            *(_output(column.field) for column in columns),
        )

        sizes = [as_held(column.field).nbytes for column in self.inputs]
        obs = range(FIRST_OBS, FIRST_OBS + len(stacks))
        runs = [framing.run(self.inputs[c].field) for c, framing in zip(obs, framings, strict=True)]
        plain = list(range(obs.stop + len(stacks) if stacks else FIRST_FIELD, self.has_next or len(sizes)))
        # The header has room for one reward. A vector of them is one more field, which reads then sum up.
        self.vector_reward = bool(stacks and self.inputs[REWARD].field.shape)
        plain += [REWARD] * self.vector_reward
        self.varying = tuple([c for c, column in enumerate(self.inputs) if column.field.stands_for])
        packs = [framing.compressed for framing in framings] + [self.inputs[c].compressed for c in plain]
        self.compressed, self.paged = {k for k, packed in enumerate(packs) if packed}, dict[int, int]()
        for k, (c, count) in enumerate(zip_longest([*obs, *plain], stacks, fillvalue=1)):
            if packs[k] or c in self.varying or (on_host and c in obs and runs[k]):
                self.paged[k], sizes[c] = 0 if c in self.varying else sizes[c] // count, count * REF_BYTES
        self.terms = [
            _terms(framing.terms, as_held(self.inputs[c].field).dtype.itemsize) if framing.terms else []
            for c, framing in zip(obs, framings, strict=True)
        ]
        frames = {
            c: sum(term.width for term in terms) or sizes[c] // k
            for c, k, terms in zip(obs, stacks, self.terms, strict=True)
        }
        # Observations follow the header, so that reading a successor touches the fewest cache lines.
        offsets, end = _pack(frames, ctypes.sizeof(Header) if stacks else 0)
        plain_offsets, end = _pack({c: sizes[c] for c in plain}, end)
        obs_offsets, obs_end = _pack({c: sizes[c] for c in obs}, 0)

        self.row_size = _round_up(end, max([8 if stacks else 1, *map(_alignment, frames.values())]))
        self.row_size = _round_up(self.row_size, max([1, *(_alignment(sizes[c]) for c in plain)]))
        if _round_up(self.row_size, CACHE_LINE) * 8 <= self.row_size * 9:
            self.row_size = _round_up(self.row_size, CACHE_LINE)  # worth up to an eighth more memory
        self.ring_size = capacity * self.row_size
        self.obs_size = _round_up(obs_end, max([1, *(_alignment(sizes[c]) for c in obs)]))
        self.obs = [
            Leaf(c, sizes[c], offsets[c], frames[c], c + len(stacks), obs_offsets[c], run, frames=k)
            for c, run, k in zip(obs, runs, stacks, strict=True)
        ]
        self.obs_columns = [(leaf.column, leaf.next_column) for leaf in self.obs if leaf.size]
        self.plain = [Leaf(c, sizes[c], plain_offsets[c], sizes[c], frames=1) for c in plain]
        for leaf in self.obs + self.plain:
            field = self.inputs[leaf.column].field
            leaf.item_size = as_held(field).dtype.itemsize
            leaf.varies = bool(field.stands_for)
            leaf.bfloat16, leaf.store_as = field.bfloat16, _HALVES[field.store_as]
        # The size of each input that is rounded on its way in.
        self.halved = [as_held(column.field).nbytes for column in columns if is_halved(column.field)]
        self.rewards = self.plain[-1] if self.vector_reward else Leaf(REWARD, 4, offset_of(Header, "reward"))
        # Small buffers get small pages, so that their pool is no larger than their ring.
        self.page_entries = max(1, min(_PAGE_BYTES // max(self.obs_size, 1), capacity // 8))
        self.page_size = self.page_entries * self.obs_size

        levels = _tree_levels(capacity)
        self.tree_starts = [0, *accumulate(levels)][:-1]
        self.tree_nodes = sum(levels)
        inner_nodes = sum(levels[:-1])
        self.priority_nodes = self.tree_nodes - inner_nodes if priority else 0
        self.min_nodes = inner_nodes if priority and priority.normalize == "buffer" else 0
        self.max_nodes = inner_nodes if priority and priority.initial == "held" else 0

    def gathered(self, leaf: int) -> Field:
        """What kernels give for a leaf of obs."""
        return (
            Field((self.obs[leaf].size,), "uint8") if leaf in self.paged else self.outputs[FIRST_OBS + leaf]
        )

    @property
    def nbytes(self) -> int:
        """The size of the ring, the heads and the tree. The pool comes on top, as it is needed."""
        tree = self.tree_nodes + self.priority_nodes + self.min_nodes + self.max_nodes if self.priority else 0
        return self.ring_size + self.envs * (ctypes.sizeof(Head) + self.obs_size) + 8 * tree


def _output(field: Field) -> Field:
    """Kernels gather references to values of varying length."""
    return like(field, (REF_BYTES,), "uint8") if field.stands_for else like(field, field.shape)


def _terms(terms: Terms, item_size: int) -> list[Term]:
    placed, start, offset = [], 0, 0
    for items, steps in zip(terms.widths, terms.steps, strict=True):
        placed.append(Term(start, offset, width := items * item_size, steps))
        start, offset = start + width * steps, offset + width
    return placed


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _alignment(size: int) -> int:
    """The widest move that divides `size`."""
    return min(size & -size, _WIDEST_MOVE) or 1


def _pack(sizes: dict[int, int], end: int) -> tuple[dict[int, int], int]:
    """Place columns from `end` on, each aligned for its widest move. Widest first leaves no gaps."""
    offsets = {}
    for column in sorted(sizes, key=lambda column: -_alignment(sizes[column])):
        offsets[column] = _round_up(end, _alignment(sizes[column]))
        end = offsets[column] + sizes[column]
    return offsets, end


def _tree_levels(leaves: int) -> list[int]:
    """The slots in each level, root first, padded to whole nodes."""
    counts = [_round_up(leaves, FAN_OUT)]
    while counts[0] > 1:
        counts.insert(0, -(-counts[0] // FAN_OUT))
    return [_round_up(count, FAN_OUT) for count in counts]
