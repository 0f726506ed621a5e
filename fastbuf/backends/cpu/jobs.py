"""Share the entries of a batch among threads, a chunk at a time.

A helper touches the buffer only while it holds a chunk, and the caller waits for every chunk. So one that
wakes late costs nothing and harms nothing.
"""

from fastbuf._storage.structs import Span
from fastbuf.backends.cpu.lowering.intrinsics import atomic_add, yield_core
from fastbuf.backends.cpu.lowering.jit import kernel

# The words of a job. It is open once it has entries.
JOB_WORDS = 4
_ENTRIES, _CHUNK, _CLAIMED, _DONE = range(JOB_WORDS)
_CHUNK_BYTES = 1 << 17


@kernel
def open_job(job: Span[int], entries: int, nbytes: int) -> None:
    job[_CHUNK] = max(1, entries * _CHUNK_BYTES // max(nbytes, 1))
    atomic_add(job, _ENTRIES, entries)


@kernel
def claim(job: Span[int], done: int) -> tuple[int, int]:
    """Report the entries of the last chunk as done, and take another, which is empty if none is left."""
    entries = atomic_add(job, _ENTRIES, 0)
    if entries == 0:
        return 0, 0
    atomic_add(job, _DONE, done)
    first = atomic_add(job, _CLAIMED, job[_CHUNK])
    return first, min(first + job[_CHUNK], entries)


@kernel
def wait_for(job: Span[int]) -> None:
    while atomic_add(job, _DONE, 0) < job[_ENTRIES]:
        yield_core()
