"""Late errors: the words for what only the device could notice."""

from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.layout import ENV_IDS, IDS, PRIORITY, Layout
from fastbuf._storage.protocol import Pick
from fastbuf._storage.structs import State
from fastbuf.arrays import Shape
from fastbuf.backends.cuda.arguments import Fault
from fastbuf.errors import EmptyBufferError
from fastbuf.fields import held_name, space_advice

_FOUND_NOTHING = "found nothing, and gave ids of -1."
_LATE = "An earlier call was given device"
_INTACT = "The buffer is intact, and this call has done nothing."


def fault_count(layout: Layout) -> int:
    return Fault.BAD_VALUE + len(layout.inputs)


class Faults:
    """Which faults the caller has been told of.

    Attributes:
        reported: The device's counters, as far as they have been reported.
        window: The latest that was asked for, for the error if none is found.
        pick: Likewise, the window, shape and options of a sampler's choice.
    """

    def __init__(self, layout: Layout) -> None:
        self.reported = bytes(8 * fault_count(layout))
        self.window = Window(1, "inside")
        self.pick: tuple[Window | None, Shape, Pick] = None, (), Pick(0)
        self._layout = layout

    def report(self, counts: bytes, s: State) -> None:
        """Raise the error of the first counter that has grown."""
        for fault in range(fault_count(self._layout)):
            end = 8 * (fault + 1)
            if counts[:end] != self.reported[:end]:
                self.reported = counts[:end] + self.reported[end:]
                raise self._error(fault, range(s.oldest, s.count))

    def _error(self, fault: int, held: range) -> Exception:
        column = fault - Fault.BAD_VALUE
        if fault == Fault.NOTHING_TO_DRAW:
            return EmptyBufferError(f"A draw {_FOUND_NOTHING} {inputs.nothing_to_draw(held)}")
        if fault == Fault.NO_WINDOW:
            return EmptyBufferError(f"A draw {_FOUND_NOTHING} {inputs.no_window(held, self.window)}")
        if fault == Fault.NOTHING_TO_PICK:
            cause = inputs.nothing_to_pick(held, *self.pick, None)
            return EmptyBufferError(f"A sampler {_FOUND_NOTHING} {cause}")
        if fault == Fault.NOT_A_START:
            return inputs.not_a_start("An id that was given, and got zeros,", self.window)
        if fault == Fault.POOL_FULL:
            return MemoryError(
                "An add needed more whole observations than prepare_capture made room for, so it was skipped "
                "and its episodes were ended. Call prepare_capture with a larger pool, or pool='worst'. "
                + _INTACT
            )
        if fault == Fault.BAD_VERDICT:
            return ValueError(
                "In an earlier call, the result of reward_fn had finite values that float32 cannot hold, or "
                "that of terminated_fn had others than 0 and 1. Those rows were not relabeled. Scale or clip "
                f"the rewards, and return bools as flags. {_INTACT}"
            )
        if fault == Fault.NOT_HELD:
            return IndexError(
                f"{_LATE} ids that were not held, and gave zeros. Pass ids from buffer.ids(). {_INTACT}"
            )
        if column == IDS:
            return IndexError(
                f"{_LATE} ids that were never issued, and skipped them. Pass batch.ids. {_INTACT}"
            )
        name, field = self._layout.inputs[column].name, self._layout.inputs[column].field
        if column == ENV_IDS:
            fault_text = f"that were repeated or not from 0 to {self._layout.envs - 1}"
            fix = "Name each env at most once."
        elif column == PRIORITY:
            fault_text = "that were NaN, infinite or too large"
            fix = "Check the loss for divergence, or clip it."
        elif field.from_float64:
            fault_text, fix = "that float32 cannot hold to within 0.5", space_advice(field)
        elif field.dtype.kind == "f":
            fault_text = f"that {held_name(field)} cannot hold, as they would become infinite"
            fix = "Scale or clip them, or declare a dtype that holds them."
        else:
            fault_text = f"that {field.dtype} cannot hold"
            fix = "Pass whole values in range, or a wider dtype."
        return ValueError(f"{_LATE} values for {name} {fault_text}, and skipped those rows. {fix} {_INTACT}")
