"""`prefetch`: draw batches in a thread while the learner computes."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

from typing_extensions import Self

from fastbuf._core import tracing
from fastbuf._read import requests
from fastbuf._util import options
from fastbuf._util.untraced import eager
from fastbuf.parallel.handover import Handover

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# A dropped prefetcher may be collected by a thread that holds the very lock which its draw is waiting for.
_DROPPED_SECONDS = 2.0


class Sampleable(Protocol[T_co]):
    def sample(self, batch_size: int, /) -> T_co: ...


def prefetch(
    buffer: Sampleable[T], batch_size: object, depth: int = 2, **sample_options: object
) -> "Prefetcher[T]":
    """An endless iterator over `buffer.sample(batch_size)`, drawn ahead of time by a thread.

    An error in `sample` is raised in place of its batch, and ends the iteration. Use the result in a `with`
    block, or call its `close`. A batch on a GPU is ready for the stream that is current when it is taken.

    Args:
        buffer: Anything with a `sample` method, such as a buffer, a `Hindsight` or a `Mix`.
        batch_size: The rows in each batch.
        depth: The most batches that are drawn before they are asked for.
        sample_options: Passed on to `sample`, such as `sampler`. With `length=`, to `sample_sequences`.
    """
    method = "sample_sequences" if "length" in sample_options else "sample"
    if not callable(getattr(buffer, method, None)):
        raise TypeError(
            f"prefetch needs something with a {method} method, but got a {type(buffer).__name__}. Pass a "
            "buffer, a Hindsight or a Mix."
        )
    if sample_options.get("out") is not None:
        raise ValueError("prefetch cannot take out=, since it would overwrite a batch in use. Leave it out.")
    shape = requests.read_shape(batch_size)
    size = shape if isinstance(batch_size, tuple | list) else shape[0]
    draw = partial(getattr(buffer, method), size, **sample_options)
    return Prefetcher(draw, options.whole("depth", depth, 1))


class _Worker(Generic[T]):
    """The thread and its queue. It does not refer to its `Prefetcher`, which can therefore be collected."""

    def __init__(self, draw: Callable[[], T], depth: int) -> None:
        self._ready: deque[Handover[T]] = deque()
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._ended = False
        self._pid = os.getpid()
        self.thread = threading.Thread(target=self._run, args=(draw, depth), name="fastbuf-prefetch")
        self.thread.daemon = True  # exit handlers, which stop it, run only after other threads have ended

    def _run(self, draw: Callable[[], T], depth: int) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._ended or len(self._ready) < depth)
                    if self._ended:
                        return
                self._put(Handover(draw()))
        except BaseException as error:
            with self._changed:
                if not self._ended:
                    self._error, self._ended = error, True
                self._changed.notify_all()

    def _put(self, batch: Handover[T]) -> None:
        with self._changed:
            if not self._ended:
                self._ready.append(batch)
            self._changed.notify_all()

    def take(self) -> T:
        if os.getpid() != self._pid:
            raise RuntimeError("A prefetcher's thread does not survive fork. Call prefetch in this process.")
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended)
            self._changed.notify_all()
            if self._ready:
                batch = self._ready[0].take()
                self._ready.popleft()
                return batch
            error, self._error = self._error, None
        if isinstance(error, StopIteration):  # which a loop would take for a normal end
            raise RuntimeError("sample raised StopIteration") from error
        raise StopIteration if error is None else error

    def stop(self, patience: float | None = None) -> None:
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._error, self._ended = None, True
            self._ready.clear()
            self._changed.notify_all()
        if self.thread is not threading.current_thread():
            self.thread.join(patience)


@eager
class Prefetcher(Generic[T]):
    """The iterator that `prefetch` returns. Its thread ends when it is closed or dropped, or at exit."""

    def __init__(self, draw: Callable[[], T], depth: int) -> None:
        self._worker = _Worker(draw, depth)
        self._worker.thread.start()
        weakref.finalize(self, self._worker.stop, _DROPPED_SECONDS)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        tracing.refuse()
        tracing.refuse_redrawing()
        return self._worker.take()

    def close(self) -> None:
        """Drop the batches that were drawn ahead, and wait for the thread to end."""
        self._worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
