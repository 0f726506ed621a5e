"""What a gathered batch may still need: its derived fields, zeros for its padding, and float32."""

from typing import Any

from fastbuf._storage.derived import ENV_ID, RETURN_TO_GO, TIMESTEP, VALID
from fastbuf._storage.layout import WEIGHT
from fastbuf._storage.structs import Span
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.halves import widen
from fastbuf.backends.cpu.lowering.intrinsics import as_flags, as_float32s, as_floats, as_ints, part, zero
from fastbuf.backends.cpu.lowering.jit import Object, inlined, kernel
from fastbuf.backends.cpu.outputs import Outputs, copied_ids, entry_in, extra, outputs_at, point_columns
from fastbuf.backends.cpu.rows import following, header_of, prefetch_row, rewards_of, row_of, state_at

_AHEAD = 8


@kernel
def is_blank(out: Outputs, entry: int) -> bool:
    return out.grid.padded and not out.grid.edge and not as_flags(extra(out, VALID))[entry]


def derive(state: int, outputs: int, arrays: Object) -> bool:
    """Fill in the derived fields, other than `return_to_go`."""
    s, out = state_at(state), outputs_at(outputs)
    point_columns(out, arrays)
    ids = copied_ids(out)
    for entry in range(len(ids)):
        header = header_of(s, row_of(s, ids[entry]))
        _put(out, ENV_ID, as_ints(extra(out, ENV_ID)), entry, header.env)
        _put(out, TIMESTEP, as_ints(extra(out, TIMESTEP)), entry, header.step)
    return True


@inlined
def _put(out: Outputs, column: int, values: Span[Any], entry: int, value: float) -> None:
    """Write to a derived column's `values`, if they are wanted at this entry of `ids`. Padding gets 0."""
    if len(values):
        at = entry_in(out, out.grid.extra + column, entry)
        if at >= 0:
            values[at] = 0 if is_blank(out, entry) else value


def sum_returns(
    state: int, outputs: int, arrays: Object, order: Object, env_rows: Object, env_sums: Object, item: int
) -> bool:
    """Fill in an `item` of `return_to_go`, given the entries' `order` by id, and -1 and any sum by env.

    Later steps come first, and an earlier one stops where they started. So no reward is added twice.
    """
    s, out, entries = state_at(state), outputs_at(outputs), as_ints(array_bytes(order, 8))
    done, sums = as_ints(array_bytes(env_rows, 8)), as_floats(array_bytes(env_sums, 8))
    point_columns(out, arrays)
    for k in range(len(entries) - 1, -1, -1):
        at = entry_in(out, out.grid.extra + RETURN_TO_GO, entries[k])
        if at < 0:
            continue
        total = 0.0
        if not is_blank(out, entries[k]):
            row = first = row_of(s, copied_ids(out)[entries[k]])
            env = header_of(s, row).env
            while row >= 0 and row != done[env]:
                total += rewards_of(s, row)[item]
                prefetch_row(s, min(row + _AHEAD * header_of(s, row).next, s.capacity - 1), 1)
                row = following(s, row, False)
            total += sums[env] if row >= 0 else 0.0
            done[env], sums[env] = first, total
        as_float32s(extra(out, RETURN_TO_GO))[at * (s.rewards.size // 4) + item] = total
    return True


def blank_padding(outputs: int, arrays: Object) -> bool:
    """Give zeros to the entries that are not valid, a run at a time. All columns have all positions."""
    out = outputs_at(outputs)
    point_columns(out, arrays)
    valid, stop = as_flags(extra(out, VALID)), 0
    while stop < len(valid):
        first = stop
        while stop < len(valid) and not valid[stop]:
            stop += 1
        for column in range(WEIGHT + 1, out.grid.extra if stop > first else 0):
            size = len(out.columns[column]) // len(valid)
            zero(part(out.columns[column], first * size, (stop - first) * size))
        stop += 1
    return True


def widen_column(singles: Object, halves: Object, is_bfloat16: bool) -> bool:
    widen(array_bytes(singles, 4), array_bytes(halves, 4), is_bfloat16)
    return True
