"""Check how steps and heads refer to each other. Kernels follow these links with raw pointers."""

from collections.abc import Iterable

import numpy as np

from fastbuf.arrays import Array
from fastbuf.checkpoint.manifest import HEAD_ARRAYS, Chunk, Manifest, require


def by_env(env: Array, envs: int) -> tuple[Array, Array, Array]:
    """The order that puts each env's rows together, and in that order the places of its first and last."""
    order = np.argsort(env.astype(np.min_scalar_type(envs)), kind="stable")  # narrow keys get a radix sort
    changes = np.flatnonzero(np.diff(env[order])) + 1
    return order, np.append(0, changes), np.append(changes - 1, len(env) - 1)


class LinkChecker:
    """Takes every chunk of the rows, in order, and then every chunk of the heads."""

    def __init__(self, manifest: Manifest) -> None:
        self._held, self._envs = manifest.held, manifest.envs
        self._headers = manifest.header_arrays
        self._flags_end = manifest.version < 3  # later, an episode of a dataset may go on after a flag
        self._stacked = any(leaf.frames > 1 for leaf in manifest.obs)
        self._pooled, self._position = manifest.tables["pool"].length, 0
        # Each env's latest row so far. An id of -1 stands for none.
        self._id = np.full(self._envs, -1, np.int64)
        self._next = np.zeros(self._envs, np.int64)
        self._step = np.zeros(self._envs, np.int64)
        self._ended = np.zeros(self._envs, bool)

    def check_rows(self, chunk: Chunk) -> Array:
        """Return where each row's pool entries start, counted from the first in the checkpoint."""
        _check_flags(chunk, self._headers)
        env, broke, unshifted = (chunk.arrays[f"rows/_{name}"] for name in ("env", "broke", "unshifted"))
        require((env >= 0) & (env < self._envs), "a step belongs to no env")
        require(self._stacked or not unshifted.any(), "a step is marked unshifted, but nothing is stacked")

        order, firsts, lasts = by_env(env, self._envs)
        envs = env[order[firsts]]

        def previous(values: Array, latest: Array) -> Array:
            """The value of the same env's row before each. Moves `latest` on."""
            before = np.roll(values, 1).astype(latest.dtype, copy=False)
            before[firsts], latest[envs] = latest[envs], values[lasts]
            return before

        ids = order + (self._held.start + chunk.rows.start)
        step = chunk.arrays["rows/_step"][order]
        ended = (chunk.arrays["rows/terminated"] | chunk.arrays["rows/truncated"])[order] & self._flags_end
        require((step >= 0) & (step <= ids), "a step's number in its episode is out of range")
        id_before = previous(ids, self._id)
        is_first = id_before < 0
        linked = previous(chunk.arrays["rows/_next"][order], self._next) == ids - id_before
        require(is_first | linked, "a step does not link to its env's next step")
        follows = (step == previous(step, self._step) + 1) & ~previous(ended, self._ended)
        require((step == 0) | ((is_first | follows) & ~broke[order]), "a step continues an episode wrongly")

        entries = broke.astype(np.int64) + unshifted
        ends = self._position + np.cumsum(entries)
        self._position = int(ends[-1])
        positions: Array = ends - entries
        return positions

    def check_end_of_rows(self) -> None:
        require(self._next == 0, "an env's newest step links to a later one")
        require(
            self._position == self._pooled,
            f"its steps need {self._position:,} pooled observations, but it has {self._pooled:,}",
        )

    def check_heads(self, chunk: Chunk) -> None:
        _check_flags(chunk, HEAD_ARRAYS)
        newest, steps, started, is_open = (chunk.arrays[name] for name in HEAD_ARRAYS)
        envs = slice(chunk.rows.start, chunk.rows.stop)
        last_id, last_step, ended = self._id[envs], self._step[envs], self._ended[envs]
        of_held_row = started & (newest == last_id) & (steps == last_step + 1) & ~(is_open & ended)
        of_evicted_row = (newest >= 0) & (newest < self._held.start) & (steps > 0) & (steps <= newest + 1)
        unused = (newest == 0) & (steps == 0) & ~is_open
        require(
            np.where(last_id >= 0, of_held_row, np.where(started, of_evicted_row, unused)),
            "an env's head does not match its newest step",
        )


def _check_flags(chunk: Chunk, names: Iterable[str]) -> None:
    for name in names:
        if chunk.arrays[name].dtype == bool:
            require(chunk.arrays[name].view(np.uint8) <= 1, f"{name} has a flag that is neither 0 nor 1")
