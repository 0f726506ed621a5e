"""Memory that lies in a scratch file, for a buffer that is larger than the machine's memory."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import NoReturn

from fastbuf._storage.layout import CACHE_LINE
from fastbuf._util.options import brief, check_path, size_text

# A process may have only so many mappings, so small blocks share one of at least this part of the file.
_LEAST_GROWTH = 64
_ZEROS_BYTES = 1 << 20

_live: "weakref.WeakSet[MappedMemory]" = weakref.WeakSet()


class MappedMemory:
    """Blocks that start on a cache line and live as long as this object.

    The file has no name, so the system frees it however the process ends. `owner` is the store that holds
    the blocks' addresses.
    """

    def __init__(self, folder: object, owner: object) -> None:
        if sys.platform == "win32":
            raise ValueError("storage_dir is not supported on Windows. Leave it out.")
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"storage_dir must be the path of a folder, or None, but got {brief(folder)}")
        check_path("storage_dir", os.fsdecode(folder))
        self._folder = os.path.abspath(folder)
        try:
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="fastbuf-", dir=self._folder)  # noqa: SIM115
        except OSError as error:
            problem = f"storage_dir cannot hold a file ({error.strerror}). Pass a writable folder"
            raise OSError(error.errno, problem, self._folder) from None
        weakref.finalize(self, self._file.close)
        self._owner = weakref.ref(owner)
        self._mappings: dict[range, Callable[[], object]] = {}  # their addresses, and what unmaps each
        self._size = 0
        self._spare = range(0)  # the addresses in the newest mapping that no block has yet
        _live.add(self)

    def empty(self, nbytes: int) -> int:
        """The address of a new block. Raises `OSError` if the disk has no room for it."""
        nbytes = -(-max(nbytes, 1) // CACHE_LINE) * CACHE_LINE
        if nbytes > len(self._spare):
            self._grow(max(nbytes, self._size // _LEAST_GROWTH))
        address, self._spare = self._spare.start, self._spare[nbytes:]
        return address

    def read_ahead(self, address: int, nbytes: int) -> None:
        """Ask for a long stretch at once, which would otherwise come from the disk a page at a time."""
        for addresses in self._mappings:
            if address in addresses:
                _advise(range(address, min(address + nbytes, addresses.stop)), mmap.MADV_WILLNEED)

    def _grow(self, nbytes: int) -> None:
        nbytes += -nbytes % mmap.ALLOCATIONGRANULARITY
        try:
            self._reserve(nbytes)
            addresses = self._map(nbytes)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)  # gives back what a failed reservation took
            raise OSError(
                error.errno,
                f"The buffer needs {size_text(nbytes)} {'more ' * bool(self._size)}in storage_dir, but "
                f"cannot have it ({error.strerror}). Free some space, lower the capacity, or choose another "
                "folder",
                self._folder,
            ) from None
        _advise(addresses, mmap.MADV_RANDOM)  # or each draw would also read megabytes around its row
        self._size += nbytes
        self._spare = addresses

    def _map(self, nbytes: int) -> range:
        """Map the next part of the file. Before Python 3.13, `mmap.mmap` would keep a descriptor for each."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if (start := _libc().mmap(0, nbytes, access, mmap.MAP_SHARED, self._file.fileno(), self._size)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        addresses = range(start, start + nbytes)
        unmap = self._mappings[addresses] = weakref.finalize(self, _libc().munmap, start, nbytes)
        unmap.atexit = False  # a daemon thread or a later exit handler may still use the rows
        return addresses

    def _reserve(self, nbytes: int) -> None:
        """Take the disk's blocks now: a write to a mapped hole on a full disk is a bus error."""
        with contextlib.suppress(FileNotFoundError):  # the folder looks empty, so it may have been removed
            free = shutil.disk_usage(self._folder).free
            if nbytes > free:  # trying would fill the disk for everyone, if only for a moment
                raise OSError(errno.ENOSPC, f"only {size_text(free)} are free")
        if hasattr(os, "posix_fallocate"):
            try:
                return os.posix_fallocate(self._file.fileno(), self._size, nbytes)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
        self._file.seek(self._size)
        while nbytes:
            nbytes -= self._file.write(bytes(min(nbytes, _ZEROS_BYTES)))

    def _disown(self) -> None:
        """In a forked child, which shares the rows with its parent but has its own copy of the counters."""
        if (owner := self._owner()) is not None:
            owner.__class__ = _Inherited  # costs the parent's calls nothing, unlike a check in each
            vars(owner).pop("reader", None)  # a refused constructor leaves none
        for unmap in self._mappings.values():  # or the file would last as long as the child
            unmap()
        self._file.close()


class _Inherited:
    """What a store with mapped memory turns into in a forked child."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "A buffer with storage_dir cannot be used in a forked process, because its rows belong to the "
            "parent. Make or load a buffer in this process, or send the data to the parent."
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, word, integer = ctypes.CDLL(None, use_errno=True), ctypes.c_int64, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (word, word, integer, integer, integer, word), word
    libc.munmap.argtypes, libc.madvise.argtypes = (word, word), (word, word, integer)
    return libc


def _advise(addresses: range, advice: int) -> None:
    start = addresses.start - addresses.start % mmap.PAGESIZE
    _libc().madvise(start, addresses.stop - start, advice)


def give_back(addresses: range) -> None:
    """Return the whole pages among these to the system. The C library would keep them after a free."""
    start, stop = addresses.start + -addresses.start % mmap.PAGESIZE, addresses.stop & -mmap.PAGESIZE
    if hasattr(mmap, "MADV_DONTNEED") and start < stop:
        _advise(range(start, stop), mmap.MADV_DONTNEED)


def _after_fork() -> None:
    while _live:
        _live.pop()._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
