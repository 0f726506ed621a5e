"""What the CPU prepares for reads of one spec: the kernel that gathers, and what it gathers into."""

import ctypes
from typing import Any, Protocol

from fastbuf._delivery.upload import HostHandoff
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.derived import COPIED, DERIVED, FIRST_GOAL, RETURN_TO_GO
from fastbuf._storage.layout import AS_BFLOAT16, IDS, REWARD, Layout
from fastbuf.arrays import Shape
from fastbuf.backends.cpu import finishing, gather, uneven
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.helpers import Trials
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.outputs import new_outputs
from fastbuf.backends.cpu.paged.collating import delivering
from fastbuf.backends.cpu.rewards import summing
from fastbuf.batch import Batch

# Waking another thread for a smaller batch costs more than it saves.
_SHARED_BYTES = 1 << 19
# Padding in steps of more bytes is not worth copying before it gets its zeros.
_LARGE_STEP_BYTES = 1024
# From this many steps on, copying a window in runs is quicker.
_LONG_WINDOW = 16


class Destination(Protocol):
    """What kernels gather a batch for. Their arrays are the first item of what `take` gives."""

    def take(self, shape: Shape, out: Batch | None) -> Any: ...

    def deliver(self, memory: Any, shape: Shape, out: Batch | None) -> Batch: ...


class CpuPlan:
    """See `ReadPlan`.

    Attributes:
        outputs: The address of its `Outputs`.
        destination: What kernels gather for: the `handoff`, or a step on the way to it.
        in_place: Whether they gather into the batch's own arrays.
        shared_draws: From this many on, threads may share the copying. Below twice as many, `trials` decide.
        blanks: Whether padding still needs its zeros after `fill`.
        copied: The column with the id that each entry is copied from.
    """

    def __init__(self, layout: Layout, batch: BatchLayout, handoff: HostHandoff, threads: bool) -> None:
        self.batch, self.handoff = batch, handoff
        self._memory = HostMemory()
        self._struct = new_outputs(layout, batch, self._memory)
        self.outputs = ctypes.addressof(self._struct)
        self.shared_draws = max(2, _SHARED_BYTES // batch.draw_size) if threads else 2**63
        self.trials = Trials()
        zeros = batch.may_pad and not self._struct.grid.edge
        by_entry = batch.uneven or (zeros and batch.draw_size > _LARGE_STEP_BYTES * batch.width)
        by_entry |= batch.width >= _LONG_WINDOW and not self._struct.grid.across
        fill = compiled(uneven.fill if by_entry else gather.fill)
        self.fill = summing(fill) if layout.vector_reward and batch.positions[REWARD] else fill
        self.blanks = zeros and not by_entry
        wide = {c: True for c, f in enumerate(batch.fields) if f.bfloat16 and f.nbytes and not batch.narrow}
        for leaf in layout.obs:
            wide |= dict.fromkeys(
                batch.columns_of(leaf) if leaf.store_as else (), leaf.store_as == AS_BFLOAT16
            )
        self.destination: Destination = delivering(handoff, batch)
        self.destination = Widening(self.destination, wide) if wide else self.destination
        self.in_place = not wide
        filled = batch.positions[batch.extra :] if batch.extra else [0] * FIRST_GOAL
        self.derives = any(filled[each.column] for each in DERIVED.values() if each.column != RETURN_TO_GO)
        self.sums = bool(filled[RETURN_TO_GO])
        self.copied = batch.extra + COPIED if filled[COPIED] else IDS

    def fits_into(self, other: BatchLayout) -> bool:
        """Whether `fill` alone makes these draws, and so can gather them into the slots of such a batch."""
        alike = (self.batch.names, self.batch.fields) == (other.names, other.fields)
        plain = not (self.batch.window or self.batch.has_goals or self.derives or self.sums)
        return alike and plain and self.fill is compiled(gather.fill) and self.in_place


class Widening:
    """Has the kernels gather values of two bytes into the later half of their column, and widens them there.

    `columns` tells for each whether they are bfloat16.
    """

    def __init__(self, inner: Destination, columns: dict[int, bool]) -> None:
        self._inner, self._columns, self._widen = inner, columns, compiled(finishing.widen_column)

    def take(self, shape: Shape, out: Batch | None) -> Any:
        memory = self._inner.take(shape, out)
        arrays = list(memory[0])
        for column in self._columns:  # kernels count its bytes in float32s
            arrays[column] = arrays[column].reshape(-1)[arrays[column].size // 2 :]
        return tuple(arrays), memory

    def deliver(self, memory: Any, shape: Shape, out: Batch | None) -> Any:
        for column, is_bfloat16 in self._columns.items():
            self._widen(memory[1][0][column], memory[0][column], is_bfloat16)
        return self._inner.deliver(memory[1], shape, out)
