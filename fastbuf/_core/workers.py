"""A DataLoader's worker has a copy of each buffer, and refuses to read it once the original has changed.

From the start of a worker until the first change, a stand-in takes the place of the original's store, and
raises a flag in shared memory. So no other call pays for this.
"""

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

_CHANGES = frozenset(("add", "add_one", "update", "update_priorities", "clear", "set_alpha"))

_cores: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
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


def register(core: Any) -> None:
    """Make a new core known, since a fork copies all."""
    _cores[id(core)] = core


def changed(core: Any) -> None:
    """Tell the workers of a change that does not pass through the store."""
    with core.lock:
        if isinstance(watched := core.store, _Watched):
            for flag in (watched.inherited, watched.named):
                if flag is not None:
                    flag[0] = 1
            core.store = watched.real


def is_copy(core: Any) -> bool:
    """Whether this is a worker's copy of a buffer."""
    return isinstance(core.store, _Copied)


class _StandIn:
    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    @property
    def beta(self) -> Any:
        return self.real.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._change(setattr, self.real, "beta", beta)

    def _change(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class _Watched(_StandIn):
    """The store of a buffer that has not changed since workers copied it."""

    def __init__(self, core: Any) -> None:
        super().__init__(core.store)
        self._core = weakref.ref(core)
        self.inherited: mmap.mmap | None = None  # the flag of forked workers
        self.named: _NamedFlag | None = None  # that of spawned ones

    @property
    def reader(self) -> Any:
        return self.real.reader  # quicker than by `__getattr__`

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.real, name)
        return partial(self._change, value) if name in _CHANGES else value

    def _change(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)  # first, since a refused call changes nothing
        if (core := self._core()) is not None:
            changed(core)
        return result


class _Copied(_StandIn):
    """The store of a worker's copy."""

    def __init__(self, real: Any, flag: Any) -> None:
        super().__init__(real)
        self._flag = flag

    @property
    def reader(self) -> Any:
        if self._flag[0] and info():
            raise RuntimeError(
                "The buffer has changed since this DataLoader worker copied it, so its batches would be out "
                "of date. Use DataLoader(dataset, batch_size=None, num_workers=0), or "
                "fastbuf.parallel.prefetch(buffer, batch_size). Or change it only between epochs, with "
                "persistent_workers=False."
            )
        return self.real.reader


def _watched(core: Any) -> _Watched:
    """Needs the lock."""
    if not isinstance(core.store, _Watched):
        core.store = _Watched(core)
    return core.store


def _starts_worker() -> bool:
    """Whether a DataLoader is starting a process in this thread. torch has no hook for that."""
    frame: Any = sys._getframe()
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


def parent_for(core: Any) -> Parent | None:
    """Needs the lock. None unless the buffer is being pickled for a worker."""
    if not _starts_worker():
        return None
    watched = _watched(core)
    if watched.named is None:
        watched.named = _NamedFlag()
    return Parent(watched.named.name, rank())


def follow(core: Any, parent: Parent) -> None:
    """In a spawned worker, for a buffer that has just been unpickled."""
    global _parent_rank
    _parent_rank = parent.rank
    try:
        flag: Any = _NamedFlag(parent.flag)
    except FileNotFoundError:  # it has changed already
        flag = b"\1"
    core.store = _Copied(core.store, flag)


def _before_fork() -> None:
    _forking.flags = []
    for ref in _cores.valuerefs() if _starts_worker() else ():
        if core := ref():
            with core.lock:
                watched = _watched(core)
                watched.inherited = watched.inherited or mmap.mmap(-1, 1)
                _forking.flags.append((core, watched.inherited))


def _in_parent() -> None:
    _forking.flags = []


def _in_child() -> None:
    for core in _cores.values():  # a child's changes are its own
        if isinstance(core.store, _Watched):
            core.store = core.store.real
    for core, flag in _forking.flags:
        core.store = _Copied(core.store, flag)
    _forking.flags = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
