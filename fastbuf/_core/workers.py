"""A DataLoader's worker has a copy of each buffer, and refuses to read it once the original has changed.

The first change raises a flag in shared memory, which the worker looks at before each read.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from fastbuf._storage.schema import Schema

if TYPE_CHECKING:
    from fastbuf._core.core import Core

Flag: TypeAlias = "mmap.mmap | _NamedFlag | bytes"

_cores: weakref.WeakValueDictionary[int, Core[Schema]] = weakref.WeakValueDictionary()
_forking = threading.local()
_parent_rank = 0


def info() -> Any:
    """What torch knows of the DataLoader worker that this process is, or None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def rank() -> int:
    """That of this process in torch's process group, or of the process whose worker it is. Otherwise 0."""
    group = sys.modules.get("torch.distributed")
    return (
        int(group.get_rank()) if group and group.is_available() and group.is_initialized() else _parent_rank
    )


def register(core: Core[Schema]) -> None:
    """Make a new core known, since a fork copies all."""
    _cores[id(core)] = core


@dataclass
class Watchers:
    """The flags of the workers that have copied a buffer since it last changed."""

    inherited: mmap.mmap | None = None  # that of forked workers
    named: _NamedFlag | None = None  # that of spawned ones

    def tell(self) -> None:
        for flag in (self.inherited, self.named):
            if flag is not None:
                flag[0] = 1


def refuse_stale(flag: Flag) -> None:
    """Before a worker reads its copy."""
    if flag[0] and info():
        raise RuntimeError(
            "The buffer has changed since this DataLoader worker copied it, so its batches would be out of "
            "date. Use DataLoader(dataset, batch_size=None, num_workers=0), or "
            "fastbuf.parallel.prefetch(buffer, batch_size). Or change it only between epochs, with "
            "persistent_workers=False."
        )


def _watchers_of(core: Core[Schema]) -> Watchers:
    """Needs the lock."""
    core.watchers = core.watchers or Watchers()
    return core.watchers


def _starts_worker() -> bool:
    """Whether a DataLoader is starting a process in this thread. torch has no hook for that."""
    frame: FrameType = sys._getframe()
    while frame.f_back:
        # Only the innermost such frame counts: a forked worker runs below the one that started it.
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            return str(frame.f_back.f_globals.get("__name__")).endswith("dataloader")
        frame = frame.f_back
    return False


class _NamedFlag:
    """A byte that a process can find without having inherited it. Its maker gives up the name with it."""

    def __init__(self, name: str | None = None) -> None:
        from multiprocessing.shared_memory import SharedMemory

        self._memory: Any = SharedMemory(name, create=name is None, size=1)
        self.name: str = self._memory.name
        if name is None:
            weakref.finalize(self, _unlink, self._memory, os.getpid())

    def __getitem__(self, index: int) -> int:
        return int(self._memory.buf[index])

    def __setitem__(self, index: int, value: int) -> None:
        self._memory.buf[index] = value


def _unlink(memory: Any, maker: int) -> None:
    if os.getpid() == maker:
        with contextlib.suppress(FileNotFoundError):
            memory.unlink()


class Parent(NamedTuple):
    """What a spawned worker cannot inherit, and so gets with the pickle of a buffer."""

    flag: str
    rank: int


def parent_for(core: Core[Schema]) -> Parent | None:
    """Needs the lock. None unless the buffer is being pickled for a worker."""
    if not _starts_worker():
        return None
    watchers = _watchers_of(core)
    if watchers.named is None:
        watchers.named = _NamedFlag()
    return Parent(watchers.named.name, rank())


def follow(core: Core[Schema], parent: Parent) -> None:
    """In a spawned worker, for a buffer that has just been unpickled."""
    global _parent_rank
    _parent_rank = parent.rank
    try:
        core.copy_flag = _NamedFlag(parent.flag)
    except FileNotFoundError:  # it has changed already
        core.copy_flag = b"\1"


def _before_fork() -> None:
    _forking.flags = []
    for ref in _cores.valuerefs() if _starts_worker() else ():
        if core := ref():
            with core.lock:
                watchers = _watchers_of(core)
                watchers.inherited = watchers.inherited or mmap.mmap(-1, 1)
                _forking.flags.append((core, watchers.inherited))


def _in_parent() -> None:
    _forking.flags = []


def _in_child() -> None:
    for core in _cores.values():  # a child's changes are its own
        core.watchers = None
    for core, flag in _forking.flags:
        core.copy_flag = flag
    _forking.flags = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
