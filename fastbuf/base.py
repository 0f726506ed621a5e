"""What `Buffer` and `ReplayBuffer` share: everything but the way that rows come in."""

from collections.abc import Iterator, Sequence
from itertools import count
from os import PathLike
from typing import Any, Self

import numpy as np

from fastbuf import backends, nesting
from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.handoff import OUTPUTS, is_host
from fastbuf._storage import inputs
from fastbuf._storage.layout import FIRST_FIELD, IDS, WEIGHT, Column, Layout
from fastbuf._storage.protocol import OWN_BETA
from fastbuf._util import options
from fastbuf._util.locks import new_lock
from fastbuf.arrays import Array
from fastbuf.batch import Batch, describe
from fastbuf.fields import Spec, leaves
from fastbuf.priority import Prioritized, check_priority


def columns_of(specs: dict[str, Spec]) -> list[Column]:
    return [Column(path, field) for name, spec in specs.items() for path, field in leaves(spec, name)]


class BaseBuffer:
    """A ring of rows with ids, priorities and a private random generator. Any thread may call any method."""

    _n_step = 1
    _gamma = 1.0

    def __init__(
        self,
        capacity: float,
        fields: dict[str, Spec],
        columns: Sequence[Column],
        priority: Prioritized | None,
        backend: str,
        output: str,
        device: Any,
        seed: int | None,
        storage_dir: Any,
        stacks: Sequence[int] = (),
        envs: int = 0,
    ) -> None:
        """`fields` is in the order of `columns`."""
        check_priority(priority)
        seed = options.seed(seed)
        options.check_device(device)
        if options.choice("output", output, OUTPUTS) == "cupy" and is_host(device):
            raise ValueError("CuPy arrays cannot arrive on device='cpu'. Pass output='numpy', or a GPU.")
        store_class = backends.store_class(backend)
        self._fields = fields
        self._device, self._storage_dir = device, storage_dir
        self._backend, self._output = backend, output
        self._layout = Layout(options.whole("capacity", capacity, 1), columns, priority, stacks, envs)
        numbers = count(FIRST_FIELD)
        names = self._batch_names({name: nesting.numbered(spec, numbers) for name, spec in fields.items()})
        key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        self._batch = BatchLayout(self._layout.outputs, {**names, "ids": IDS, "weight": WEIGHT})
        self._store = store_class(self._layout, key, self._batch, output, device, storage_dir)
        self._lock = new_lock()

    def _batch_names(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The names that a batch shows, in order, given each field's columns."""
        return columns

    @property
    def capacity(self) -> int:
        """The most rows that are held."""
        return self._layout.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """What a row holds, as nested dicts and tuples of `Field`."""
        return nesting.map_leaves(lambda field: field, self._fields)  # type: ignore[no-any-return]

    @property
    def priority(self) -> Prioritized | None:
        """The options of prioritized replay, or None if draws are uniform."""
        return self._layout.priority

    @property
    def backend(self) -> str:
        """Where the data lives."""
        return self._backend

    @property
    def output(self) -> str:
        """The library whose arrays a batch holds."""
        return self._output

    @property
    def device(self) -> str:
        """Where batches arrive, such as "cpu" or "cuda:0"."""
        return self._store.reader.device

    @property
    def nbytes(self) -> int:
        """The memory allocated for stored data. It grows a little with the number of resets held."""
        with self._lock:
            return self._store.nbytes

    @property
    def batch_nbytes(self) -> int:
        """The host memory kept to hold batches again: at most 256 MiB. `clear` gives it back."""
        with self._lock:
            return self._store.batch_nbytes

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be assigned."""
        if self.priority is None:
            raise AttributeError(str(inputs.not_prioritized("beta")))
        with self._lock:
            return self._store.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        with self._lock:
            self._store.beta = self._read_beta(beta)

    def _read_beta(self, beta: float) -> float:
        if self._layout.priority is None:
            raise inputs.not_prioritized("beta")
        return options.real("beta", beta, 0.0, 1.0)

    def _beta_for(self, beta: float | None) -> float:
        return OWN_BETA if beta is None else self._read_beta(beta)

    def _take_back(self, draws: int, numbers: int, beta: float) -> None:
        """Undo a batch of `draws` that used this many random numbers and was drawn at this `beta`."""
        s = self._store.state()
        s.sampled, s.draws, s.beta = s.sampled - draws, s.draws - numbers, beta
        self._store.restore(s)

    def __len__(self) -> int:
        with self._lock:
            return len(self._store.held())

    def sample(self, batch_size: int, *, beta: float | None = None, out: Batch | None = None) -> Batch:
        """Draw `batch_size` rows, independently and with replacement.

        Args:
            batch_size: The number of draws. It may exceed the number of rows held.
            beta: Replaces `buffer.beta` for this call.
            out: An earlier batch of this size, to overwrite and return.

        Raises:
            EmptyBufferError: No row is held, or all have mass 0.
        """
        if type(batch_size) is not int or not 0 < batch_size <= options.MAX_CAPACITY:
            batch_size = options.whole("batch_size", batch_size, 1)
        with self._lock:
            beta = OWN_BETA if beta is None else self._read_beta(beta)
            return self._store.reader.sample(batch_size, self._n_step, self._gamma, beta, out)

    def get(self, ids: Any) -> Batch:
        """The rows with these ids, as a batch in the shape of `ids`, with weights of 1.

        Raises:
            IndexError: An id is not held.
        """
        with self._lock:
            return self._store.reader.get(ids, self._n_step, self._gamma)

    def epoch(self, batch_size: int, *, shuffle: bool = True, drop_last: bool = False) -> Iterator[Batch]:
        """Iterate once over the rows held now, without replacement. Rows evicted meanwhile are skipped.

        Every batch but the last has `batch_size` rows. `drop_last` leaves out a shorter last one.
        """
        batch_size = options.whole("batch_size", batch_size, 1)
        shuffle, drop_last = options.flag("shuffle", shuffle), options.flag("drop_last", drop_last)
        with self._lock:
            held = self._store.held()
            seed = self._store.random_words() if shuffle else None
        order = np.arange(held.start, held.stop, dtype=np.int64)
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        return self._batches(order, batch_size, batch_size if drop_last else 1)

    def _batches(self, order: Array, batch_size: int, least: int) -> Iterator[Batch]:
        while True:
            with self._lock:
                oldest = self._store.held().start
                window = batch_size
                while len(held := np.flatnonzero(order[:window] >= oldest)) < batch_size and window < len(
                    order
                ):
                    window *= 2
                if len(held) < least:
                    return
                held = held[:batch_size]
                batch = self.get(order[held])
            order = order[held[-1] + 1 :]
            yield batch

    def update(self, ids: Any, **fields: Any) -> None:
        """Overwrite fields of the rows with these ids. Fields and nested leaves that are left out are kept.

        `ids` may have any shape, and each value has that shape in front of its own. Evicted ids and the
        padding id -1 are skipped, and the last of several equal ids wins.

        Raises:
            IndexError: An id was never issued.
        """
        if "priority" in fields:
            raise ValueError("priority is not a field. Call update_priorities(ids, priorities).")
        for name, value in fields.items():
            if value is None:
                raise ValueError(
                    f"{name} is None. Pass its new values, or leave it out to keep the old ones."
                )
        values = nesting.flatten(self._fields, fields, "", partial=True)
        with self._lock:
            self._store.update(ids, values)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of these ids to `abs(priorities)`. Ids are treated as in `update`.

        Raises:
            IndexError: An id was never issued.
            ValueError: A priority is NaN or infinite.
        """
        if self._layout.priority is None:
            raise inputs.not_prioritized("update_priorities")
        if priorities is None:
            raise TypeError("priorities must be a number, or an array in the shape of ids, but got None")
        with self._lock:
            self._store.update_priorities(ids, priorities)

    def priorities(self, ids: Any) -> Any:
        """The stored `abs(p)` of these ids, as a float64 array of the backend.

        Raises:
            IndexError: An id is not held.
        """
        if self._layout.priority is None:
            raise inputs.not_prioritized("priorities")
        with self._lock:
            return self._store.priorities(ids)

    def ids(self) -> Any:
        """The ids held, oldest first, as an int64 array of the backend."""
        with self._lock:
            return self._store.ids()

    def clear(self) -> None:
        """Evict every row and end every episode. Ids, beta and the largest priority seen carry on."""
        with self._lock:
            self._store.clear()

    def check(self) -> None:
        """Raise the error of an earlier call that could not be checked at once. On the CPU there is none."""
        with self._lock:
            self._store.check()

    def prepare_capture(self, *, pool: int | None = None) -> None:
        """Ready a CuPy buffer for CUDA graphs: replays of captured calls then do what the calls would.

        It waits for the GPU, takes the memory that later adds may need, and ends the warnings about steps.

        Args:
            pool: Room for this many observations that steps cannot share, which is one for each reset held.
                An add that needs more is skipped, and a later call raises. By default, room for the worst
                case: one for each row, or two with `frame_stack`.

        Raises:
            ValueError: The backend is not `"cupy"`, or batches do not stay on the GPU.
            MemoryError: The pool does not fit.
        """
        pool = None if pool is None else options.whole("pool", pool, 0, 2 * options.MAX_CAPACITY)
        with self._lock:
            self._store.prepare_capture(pool)

    def stats(self) -> dict[str, Any]:
        """Sizes and counters, ready for a logger.

        Always: `size`, `capacity`, `nbytes`, and the rows `added`, `sampled` and skipped as `stale_updates`.
        When prioritized: `beta`, the `max_priority` seen and the `total_mass`. For transitions: `episodes`
        started, `breaks` (resets without a flag), steps with `unshifted` stacks, and the observations that
        are now `pooled` outside the ring.
        """
        with self._lock:
            counters = self._store.counters()
            stats: dict[str, Any] = {"size": counters.added - counters.oldest, "capacity": self.capacity}
            stats["nbytes"] = self._store.nbytes
            names = ["added", "sampled", "stale_updates"]
            if self._layout.obs:
                names += ["episodes", "breaks", "unshifted", "pooled"]
            if self.priority:
                names += ["max_priority", "total_mass"]
                stats["beta"] = self._store.beta
        return stats | {name: getattr(counters, name) for name in names}

    def _described(self) -> list[str]:
        """What `repr` says between the size and the options that every buffer has."""
        return [f"{name}={describe(spec)}" for name, spec in self._fields.items()]

    def __repr__(self) -> str:
        parts = [f"{len(self):,} of {self.capacity:,}", *self._described()]
        if self.priority:
            parts.append(f"priority={self.priority}")
        parts += [f"backend={self._backend!r}", f"output={self._output!r}", options.size_text(self.nbytes)]
        return f"{type(self).__name__}({', '.join(parts)})"

    def save(self, path: "str | PathLike[str]", *, compress: bool = False, progress: bool = False) -> None:
        """Write a checkpoint that `fastbuf.load` resumes from. A failed save leaves the previous file whole.

        Args:
            path: The file to write or replace.
            compress: Deflate the arrays. Smaller for images, and much slower.
            progress: Show a progress bar.
        """
        from fastbuf import checkpoint  # which builds buffers, and so cannot be imported first

        checkpoint.save(self, path, compress=compress, progress=progress)

    def __reduce__(self) -> tuple[Any, ...]:
        from fastbuf import checkpoint

        return checkpoint.reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from fastbuf import checkpoint

        return checkpoint.duplicate(self, memo)
