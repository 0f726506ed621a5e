"""Replace a file all at once, or not at all."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import IO

_OWN_FILES = "/proc/self/fd"


@contextlib.contextmanager
def replacing(target: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `target`, which is no symlink, once all of it is on the disk."""
    old = _existing(target)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".fastbuf-{os.urandom(8).hex()}.tmp")
    mode = 0o600 if old else 0o666  # never, even briefly, more open than the file that it replaces
    try:
        nameless = _open_nameless(folder, mode)
        with nameless or open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            if old:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            _sync(file.fileno())
            if nameless:  # any dir_fd makes Python use linkat, the one call that follows the link
                os.link(f"{_OWN_FILES}/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    _sync_folder(folder)


def _existing(target: str) -> os.stat_result | None:
    """A rename would also replace what `open` protects: a read-only file, or a device."""
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(old.st_mode) else errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only")
    return old


def _open_nameless(folder: str, mode: int) -> IO[bytes] | None:
    """A file that a kill cannot leave behind, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """As far as this user and this file system may."""
    if hasattr(os, "fchown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, *owner)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _sync(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache, which a power cut empties."""
    if sys.platform != "win32":
        import fcntl

        if (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
            try:
                fcntl.fcntl(descriptor, full)
                return
            except OSError as error:
                if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # other errors mean: not supported
                    raise
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    """Make the rename survive a power cut. Windows and some network file systems cannot, and need not."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
