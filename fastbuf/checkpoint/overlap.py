"""Write one chunk while the next is being read from the buffer."""

import threading
from collections.abc import Callable, Iterable

from fastbuf.checkpoint.manifest import Chunk

# Less than this is written sooner than a thread starts.
_LEAST_BYTES = 1 << 19


def overlapped(consume: Callable[[Chunk], None], chunks: Iterable[Chunk]) -> None:
    """Consume chunks in order. Only this thread reads them, because it holds the buffer's lock."""
    errors: list[BaseException] = []

    def run(chunk: Chunk) -> None:
        try:
            consume(chunk)
        except BaseException as error:
            errors.append(error)

    thread = None
    try:
        for chunk in chunks:
            if thread:
                thread.join()
            if errors:
                break
            thread = _started(run, chunk) if chunk.nbytes >= _LEAST_BYTES else None
            if thread is None:
                consume(chunk)
    finally:
        if thread:
            thread.join()
    if errors:
        raise errors.pop()


def _started(run: Callable[[Chunk], None], chunk: Chunk) -> threading.Thread | None:
    thread = threading.Thread(target=run, args=(chunk,), name="fastbuf-save")
    try:
        thread.start()
    except RuntimeError:  # no more threads, or a save while the interpreter exits
        return None
    return thread
