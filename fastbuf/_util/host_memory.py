"""How much memory the host has."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastbuf._util.options import size_text

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
# What is left for batches and for the rest of the program: a part of the limit, up to so many bytes.
_SPARE_PART, _MOST_SPARE = 16, 1 << 28


class _Cgroup(NamedTuple):
    folder: Path
    limit: int
    is_v1: bool


def check_fits(what: str, nbytes: int, fix: str) -> None:
    """Refuse now what the system would grant, and then kill the process for using."""
    if nbytes > memory_limit():
        raise MemoryError(
            f"{what} needs {size_text(nbytes)}, but this machine or container has "
            f"{size_text(memory_limit())} of memory. {fix}"
        )


def check_growth(what: str, held: int, more: int, fix: str) -> None:
    """As `check_fits`, but what the program and its neighbours use by now counts too."""
    check_fits(what, held + more, fix)
    free = max(min(_free_memory(), default=sys.maxsize), 0)
    spare = min(memory_limit() // _SPARE_PART, _MOST_SPARE)
    if more + spare > free:
        raise MemoryError(
            f"{what} needs {size_text(more)} more, but this machine or container has only "
            f"{size_text(free)} free, and {size_text(spare)} must stay so. {fix}"
        )


def _free_memory() -> Iterator[int]:
    """The most that Linux can give, on the machine and in each control group. Cached files would make way."""
    # Not MemAvailable, which leaves out caches that do make way, such as that of ZFS.
    if (m := _counts(_MEMINFO)).keys() >= {"MemTotal", "SwapFree", "AnonPages", "Shmem"}:
        yield 1024 * (m["MemTotal"] + m["SwapFree"] - m["AnonPages"] - m["Shmem"])
    for folder, limit, is_v1 in _cgroups():
        if limit < _physical_memory():
            with contextlib.suppress(OSError, ValueError):
                used = int((folder / ("memory.usage_in_bytes" if is_v1 else "memory.current")).read_text())
                counts = _counts(folder / "memory.stat")
                cached = ("active_file", "inactive_file", "slab_reclaimable")
                yield limit - used + sum(counts.get("total_" * is_v1 + name, 0) for name in cached)


def _counts(path: Path) -> dict[str, int]:
    """From lines of a name and a number."""
    try:
        return {name.rstrip(":"): int(n) for name, n, *_ in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}


@functools.cache
def memory_limit() -> int:
    """The machine's memory, or its container's share of it."""
    return min([_physical_memory(), *(group.limit for group in _cgroups())])


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cgroups() -> Iterator[_Cgroup]:
    """This process's control group and all its parents, if they have a limit, as Docker and Slurm set it."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root = _CGROUPS / "memory" if controllers else _CGROUPS
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such group in this mount, or "max"
                yield _Cgroup(root / folder, int((root / folder / name).read_text()), bool(controllers))
