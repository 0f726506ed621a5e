"""Share the entries of a batch or an add among threads, a chunk at a time.

A helper touches the buffer only while it holds a chunk, and the caller waits for every chunk. So one that
wakes late costs nothing and harms nothing.
"""

from fastbuf._storage.structs import Span
from fastbuf.backends.cpu.lowering.intrinsics import atomic_add, yield_core
from fastbuf.backends.cpu.lowering.jit import kernel

# The words of a job. It is open once it has entries.
JOB_WORDS = 6
_ENTRIES, _CHUNK, _CLAIMED, _DONE, _FRONT, _BACK = range(JOB_WORDS)
_CHUNK_BYTES = 1 << 17


@kernel
def open_job(job: Span[int], entries: int, nbytes: int) -> None:
    job[_CHUNK] = max(1, entries * _CHUNK_BYTES // max(nbytes, 1))
    atomic_add(job, _ENTRIES, entries)


@kernel
def is_open(job: Span[int]) -> bool:
    return atomic_add(job, _ENTRIES, 0) > 0


@kernel
def claim(job: Span[int], done: int, helps: bool) -> tuple[int, int]:
    """Report the entries of the last chunk as done, and take another, which is empty if none is left.

    Helpers start at the end, so that from call to call most memory stays with the same core.
    """
    entries = atomic_add(job, _ENTRIES, 0)
    if entries == 0:
        return 0, 0
    atomic_add(job, _DONE, done)
    chunk = job[_CHUNK]
    if atomic_add(job, _CLAIMED, chunk) >= entries:
        return 0, 0
    first = (
        (entries - 1) // chunk * chunk - atomic_add(job, _BACK, chunk)
        if helps
        else atomic_add(job, _FRONT, chunk)
    )
    return first, min(first + chunk, entries)


@kernel
def wait_for(job: Span[int]) -> None:
    while atomic_add(job, _DONE, 0) < job[_ENTRIES]:
        yield_core()
