"""What `Buffer` and `ReplayBuffer` share, and a sharded buffer lacks."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, Literal

from typing_extensions import Self

from fastbuf._core import Core
from fastbuf._core.epochs import Epoch
from fastbuf._read import requests
from fastbuf._storage.schema import Records, Schema
from fastbuf._util import options
from fastbuf._util.untraced import eager
from fastbuf.batch import Batch, describe
from fastbuf.readable import ReadableBuffer, Size


@eager
class BaseBuffer(ReadableBuffer):
    """A ring of rows in this process."""

    _core: Core[Schema]

    @property
    def nbytes(self) -> int:
        """The memory allocated for stored data. It grows a little with the number of resets held."""
        return self._core.nbytes

    @property
    def batch_nbytes(self) -> int:
        """The host memory kept to hold batches again: at most 256 MiB. `clear` gives it back."""
        return self._core.batch_nbytes

    def __len__(self) -> int:
        self._core.refuse_tracing()
        return len(self._core.held())

    def epoch(
        self,
        batch_size: Size,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        fields: Iterable[str] | None = None,
        n_step: int | None = None,
    ) -> Iterator[Batch]:
        """Iterate once over the rows held now, without replacement. Rows evicted meanwhile are skipped.

        Every batch but the last has `batch_size` rows. `drop_last` leaves out a shorter last one. With a
        shape, the last has fewer minibatches, and then one of the rows that are left.
        """
        core, shape = self._core, requests.read_shape(batch_size)
        shuffle, drop_last = options.flag("shuffle", shuffle), options.flag("drop_last", drop_last)
        plan, n_step = core.plan(fields), None if n_step is None else core.read_n_step(n_step)
        return Epoch(core, plan, shape, shuffle, drop_last, n_step)

    def check(self) -> None:
        """Raise the error of an earlier call that could not be checked at once. On the CPU there is none."""
        self._core.check()

    def prepare_capture(self, *, pool: int | Literal["worst"] | None = None) -> None:
        """Ready a CuPy buffer for CUDA graphs: replays of captured calls then do what the calls would.

        It waits for the GPU, and ends the warnings about steps. Without `pool`, it takes no memory.

        Args:
            pool: Needed only to capture the adds of a `ReplayBuffer`, since a replay cannot allocate. It
                is the room for observations that steps cannot share. `"worst"` always suffices: one for each
                row, or two with `frame_stack`. With a number, of which one for each reset held is enough, an
                add that needs more is skipped, and a later call raises. None keeps an earlier choice.

        Raises:
            ValueError: The backend is not `"cupy"`, or batches do not stay on the GPU.
            MemoryError: The pool does not fit.
        """
        most = 2 * options.MAX_CAPACITY
        if isinstance(pool, str):
            options.choice("pool, if it is no number,", pool, ("worst",))
            pool = most
        self._core.prepare_capture(None if pool is None else options.whole("pool", pool, 0, most))

    def stats(self) -> dict[str, Any]:
        """Sizes and counters, ready for a logger.

        Always: `size`, `capacity`, `nbytes`, and the rows `added`, `sampled` and skipped as `stale_updates`.
        When prioritized: `beta`, the `max_priority` seen and the `total_mass`. For transitions: `episodes`
        started, `breaks` (resets without a flag), steps with `unshifted` stacks, and the observations that
        are now `pooled` outside the ring.
        """
        self._core.refuse_tracing()
        with self._core.lock:
            counters = self._core.counters()
            stats: dict[str, Any] = {"size": counters.added - counters.oldest, "capacity": self.capacity}
            stats["nbytes"] = self._core.nbytes
            names = ["added", "sampled", "stale_updates"]
            if not isinstance(self._core.schema, Records):
                names += ["episodes", "breaks", "unshifted", "pooled"]
            if self.priority:
                names += ["max_priority", "total_mass"]
                stats["beta"] = self._core.beta
        return stats | {name: getattr(counters, name) for name in names}

    def _described(self) -> list[str]:
        """What `repr` says between the size and the options that every buffer has."""
        return [f"{name}={describe(spec)}" for name, spec in self._core.schema.fields.items()]

    def __repr__(self) -> str:
        parts = [f"{len(self._core.held()):,} of {self.capacity:,}", *self._described()]
        if self.priority:
            parts.append(f"priority={self.priority}")
        parts += [f"backend={self.backend!r}", f"output={self.output!r}", options.size_text(self.nbytes)]
        return f"{type(self).__name__}({', '.join(parts)})"

    def save(self, path: "str | PathLike[str]", *, compress: bool = False, progress: bool = False) -> None:
        """Write a checkpoint that `fastbuf.load` resumes from. A failed save leaves the previous file whole.

        Args:
            path: The file to write or replace.
            compress: Deflate the arrays. Smaller for images, and much slower.
            progress: Show a progress bar.
        """
        from fastbuf.checkpoint.saving import save  # most processes never need zipfile and its kin

        save(self._core, path, compress=compress, progress=progress)

    def __reduce__(self) -> tuple[object, ...]:
        from fastbuf.checkpoint.copies import reduce

        return reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from fastbuf.checkpoint.copies import duplicate

        return duplicate(self, memo)
