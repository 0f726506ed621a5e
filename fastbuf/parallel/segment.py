"""Shared memory that has no name, so that the system frees it however its last user ends."""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import size_text

_IN_MEMORY = "/dev/shm"
_PIECE = 1 << 18

_locked_here: set[bytes] = set()  # the system's locks do not keep a process from itself


def folder() -> str:
    return _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else tempfile.gettempdir()


def check_room(nbytes: int) -> None:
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

    def __init__(self, descriptor: int, nbytes: int, token: bytes, name: Any) -> None:
        self._descriptor, self._nbytes, self._token, self._name = descriptor, nbytes, token, name
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False

    @classmethod
    def create(cls, nbytes: int) -> "Segment":
        """Zeros, with every page in place: a page that the system cannot supply later is a bus error."""
        check_room(nbytes)
        try:
            with tempfile.TemporaryFile(dir=folder(), prefix="fastbuf-", buffering=0) as file:
                zeros, left = memoryview(bytes(_PIECE)), nbytes
                while left:
                    left -= file.write(zeros[:left])
                return cls(os.dup(file.fileno()), nbytes, os.urandom(16), file.name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
                raise _too_little(nbytes) from error
            raise

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, self._nbytes)

    def lock(self) -> bool:
        """Take the lock, unless it is taken. Nobody ever waits for it, and `fork` does not pass it on."""
        if self._token in _locked_here:
            return False
        try:
            _set_lock(self._descriptor, True)
        except (BlockingIOError, PermissionError):
            return False
        _locked_here.add(self._token)
        return True

    def unlock(self) -> None:
        if self._token in _locked_here:
            if not self.closed:
                _set_lock(self._descriptor, False)
            _locked_here.discard(self._token)

    def is_locked(self) -> bool:
        if self._token in _locked_here:
            return True
        try:
            _set_lock(self._descriptor, True)
        except (BlockingIOError, PermissionError):
            return True
        _set_lock(self._descriptor, False)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        handle = None
        if sys.platform != "win32":
            handle = reduction.DupFd(self._descriptor)
        return _receive, (handle, self._nbytes, self._token, self._name)


def _receive(handle: Any, nbytes: int, token: bytes, name: Any) -> Segment:
    if sys.platform == "win32":  # where the file keeps its name until its last handle closes
        descriptor = os.open(name, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
    else:
        descriptor = handle.detach()
    os.set_inheritable(descriptor, False)
    return Segment(descriptor, nbytes, token, name)


def _set_lock(descriptor: int, wanted: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if wanted else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if wanted else fcntl.LOCK_UN)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locked_here.clear)
