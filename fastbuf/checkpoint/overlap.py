"""Write one chunk while the next is being read from the buffer."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from fastbuf.checkpoint.manifest import Chunk

# Less than this is written sooner than a thread wakes.
_LEAST_BYTES = 1 << 19


def overlapped(consume: Callable[[Chunk], None], chunks: Iterable[Chunk]) -> None:
    """Consume chunks in order. Only this thread reads them, because it holds the buffer's lock."""
    writing: Future[None] | None = None
    alone = False
    with ThreadPoolExecutor(1, "fastbuf-save") as thread:
        for chunk in chunks:
            writing = writing and writing.result()
            if chunk.nbytes >= _LEAST_BYTES and not alone:
                try:
                    writing = thread.submit(consume, chunk)
                    continue
                except RuntimeError:  # no more threads, or a save while the interpreter exits
                    alone = True
            consume(chunk)
        if writing:
            writing.result()
