"""Find the likely reason why steps do not continue the histories that `Terms` describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastbuf._core.columns import on_host
from fastbuf._storage.schema import Schema
from fastbuf.arrays import Array
from fastbuf.terms import Terms, split

if TYPE_CHECKING:
    from fastbuf._core.core import Core

_ROWS = 64


def likely_cause(core: Core[Schema]) -> str | None:
    """Going by the newest rows. None if no leaf with terms is to blame."""
    layout = core.layout
    if not any(layout.terms):
        return None
    with core.lock:
        ids = core.held()[-_ROWS:]
        terminated, truncated, has_next = (
            on_host(core, ids, n)[0] for n in ("terminated", "truncated", "has_next")
        )
        sides = on_host(core, ids, "obs"), on_host(core, ids, "next_obs")
    goes_on, cause = has_next & ~terminated & ~truncated, None
    for leaf, framing, *values in zip(layout.obs, layout.framings, *sides, strict=True):
        if not (terms := framing.terms):
            continue
        obs, next_obs = (
            side.reshape(len(ids), leaf.size // leaf.item_size).view(f"u{side.itemsize}") for side in values
        )
        within = obs[goes_on], next_obs[goes_on]
        if broken := _unshifted(terms, *within):
            return f"In {layout.inputs[leaf.column].name}, {_cause(terms, *within, broken)}"
        if _unshifted(terms, obs, next_obs):
            cause = "Most steps end an episode, and their next_obs seems to come from after the reset."
    return cause


def _unshifted(terms: Terms, obs: Array, next_obs: Array) -> list[int]:
    """The terms whose history does not go on in a quarter or more of these rows."""
    pairs = enumerate(zip(split(terms, obs), split(terms, next_obs), strict=True))
    return [k for k, (old, new) in pairs if 4 * (old[:, 1:] != new[:, :-1]).any((1, 2)).sum() > len(obs)]


def _cause(terms: Terms, obs: Array, next_obs: Array, broken: list[int]) -> str:
    if not _unshifted(terms, next_obs, obs):
        return "the histories come newest first. Reverse each before you add it."
    steps = terms.steps[0]
    if len(set(terms.steps)) == 1 and not _unshifted(Terms([sum(terms.widths)], steps), obs, next_obs):
        return f"whole steps lie side by side, as in ABCABC. Pass frame_stack={steps} in place of Terms."
    old, new = (split(terms, side)[broken[0]] for side in (obs, next_obs))
    moved = [_moved(row, later.reshape(-1)[: -later.shape[1]]) for row, later in zip(obs, new, strict=True)]
    if np.mean(moved) > 0.1 or (old == new).all((1, 2)).any():
        return (
            f"term {broken[0]} is the first that does not shift, though its values come back. Check widths "
            "and steps against the order of the env's terms, and that each step takes one reading."
        )
    return (
        f"the values of terms {broken} change from step to step, as when noise or a normalizer comes after "
        "the history. Add the observations from before that, and apply it to batches. A term that has no "
        "history needs steps=1."
    )


def _moved(before: Array, after: Array) -> float:
    """The share of neighbouring pairs that were anywhere in `before`. Single values may recur by chance."""
    pairs = [set(zip(values[:-1].tolist(), values[1:].tolist(), strict=True)) for values in (before, after)]
    return len(pairs[0] & pairs[1]) / len(pairs[1]) if pairs[1] else float(after[0] in before)
