"""Sum vectors of rewards over n steps, in a pass of its own after a gather."""

from collections.abc import Callable
from typing import Any

from fastbuf._storage.layout import REWARD
from fastbuf.backends.cpu.finishing import is_blank
from fastbuf.backends.cpu.gather import HELP
from fastbuf.backends.cpu.lowering.intrinsics import as_float32s
from fastbuf.backends.cpu.lowering.jit import Object, compiled
from fastbuf.backends.cpu.outputs import copied_ids, entry_in, outputs_at
from fastbuf.backends.cpu.rows import following, header_of, return_goes_on, rewards_of, row_of, state_at


def summing(fill: Callable[..., bool]) -> Callable[..., bool]:
    """A function like `gather.fill`, which then replaces all that it has written of the rewards."""
    replace = compiled(sum_rewards)

    def fill_and_sum(state: int, intake: int, outputs: int, arrays: Object, task: int, *more: Any) -> bool:
        filled, (_, n_step, gamma, _, _) = fill(state, intake, outputs, arrays, task, *more), more
        return filled and (task == HELP or replace(state, outputs, n_step, gamma))

    return fill_and_sum


def sum_rewards(state: int, outputs: int, n_step: int, gamma: float) -> bool:
    s, out = state_at(state), outputs_at(outputs)
    ids, sums, items = copied_ids(out), as_float32s(out.columns[REWARD]), s.rewards.size // 4
    for entry in range(len(ids)):
        at = entry_in(out, REWARD, entry)
        for item in range(items if at >= 0 else 0):
            row = row_of(s, ids[entry])
            total, discount = rewards_of(s, row)[item], gamma
            for _ in range(n_step - 1):
                earlier, row = row, following(s, row, False)
                if row < 0 or not return_goes_on(header_of(s, earlier), header_of(s, row)):
                    break
                total += discount * rewards_of(s, row)[item]
                discount *= gamma
            sums[at * items + item] = 0.0 if is_blank(out, entry) else total
    return True
