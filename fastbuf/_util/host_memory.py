"""How much memory the host has."""

import ctypes
import functools
import os
import sys
from pathlib import Path

from fastbuf._util.options import size_text

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def check_fits(what: str, nbytes: int, fix: str) -> None:
    """Refuse now what the system would grant, and then kill the process for using."""
    if nbytes > memory_limit():
        raise MemoryError(
            f"{what} needs {size_text(nbytes)}, but this machine or container has "
            f"{size_text(memory_limit())} of memory. {fix}"
        )


@functools.cache
def memory_limit() -> int:
    """The machine's memory, or its container's share of it."""
    return min([_physical_memory(), *_cgroup_limits()])


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cgroup_limits() -> list[int]:
    """The limits of this process's control group and all its parents, as Docker and Slurm set them."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return []
    limits = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (
            (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        )
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                limits.append(int((root / folder / name).read_text()))
            except (OSError, ValueError):  # no such group in this mount, or "max"
                continue
    return limits
