"""Shared memory that has no name, so that the system frees it however its last user ends."""

import errno
import mmap
import os
import shutil
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import size_text

_IN_MEMORY = "/dev/shm"
_PIECE = 1 << 18

_locked_here: set[bytes] = set()  # the system lets a process take a lock that it already holds


def folder() -> str:
    return _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else tempfile.gettempdir()


def check_space(nbytes: int) -> None:
    if os.name != "posix":
        raise NotImplementedError("Inbox needs POSIX file locks. Use Linux, macOS or WSL.")
    if nbytes > shutil.disk_usage(folder()).free:
        raise _too_little(nbytes)
    check_fits("A writer's ring in shared memory", nbytes, "Pass a smaller ring_size to Inbox.")


def _too_little(nbytes: int) -> MemoryError:
    free = shutil.disk_usage(folder()).free
    return MemoryError(
        f"Each writer needs {size_text(nbytes)} of shared memory, but {folder()} has {size_text(free)} free. "
        "Pass a smaller ring_size to Inbox, or make more room (in Docker, with --shm-size)."
    )


class Segment:
    """An open file that is already deleted. Its lock ends with the process that took it."""

    def __init__(self, descriptor: int, nbytes: int, token: bytes) -> None:
        self._descriptor, self._nbytes, self._token = descriptor, nbytes, token
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False

    @classmethod
    def create(cls, nbytes: int) -> "Segment":
        """Zeros, with every page in place: a page that the system cannot supply later is a bus error."""
        check_space(nbytes)
        try:
            with tempfile.TemporaryFile(dir=folder(), prefix="fastbuf-", buffering=0) as file:
                zeros, left = memoryview(bytes(_PIECE)), nbytes
                while left:
                    left -= file.write(zeros[:left])
                return cls(os.dup(file.fileno()), nbytes, os.urandom(16))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
                raise _too_little(nbytes) from error
            raise

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, self._nbytes)

    def lock(self) -> bool:
        """Take the lock, unless it is taken. Nobody ever waits for it, and `fork` does not pass it on."""
        if not self._is_free(os.F_TLOCK):
            return False
        _locked_here.add(self._token)
        return True

    def unlock(self) -> None:
        if self._token in _locked_here:
            if self.close.alive:
                os.lockf(self._descriptor, os.F_ULOCK, 0)
            _locked_here.discard(self._token)

    def is_locked(self) -> bool:
        return not self._is_free(os.F_TEST)

    def _is_free(self, command: int) -> bool:
        """Whether nobody had the lock when this `lockf` command ran."""
        if self._token in _locked_here:
            return False
        try:
            os.lockf(self._descriptor, command, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def __reduce__(self) -> tuple[object, ...]:
        return _receive, (reduction.DupFd(self._descriptor), self._nbytes, self._token)


def _receive(handle: Any, nbytes: int, token: bytes) -> Segment:
    descriptor = handle.detach()
    os.set_inheritable(descriptor, False)
    return Segment(descriptor, nbytes, token)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locked_here.clear)
