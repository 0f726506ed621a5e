"""The lock of a buffer, which survives `fork` and Ctrl-C."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from operator import methodcaller
from typing import TypeVar

T = TypeVar("T")

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.local()
_acquire, _release = methodcaller("acquire"), methodcaller("release")


def new_lock(make: "Callable[[], threading.RLock]" = threading.RLock) -> "threading.RLock":
    """Reentrant, so that a signal handler may use the buffer that the interrupted code was using."""
    lock = make()
    _locks.add(lock)
    return lock


def in_order(locks: "Iterable[threading.RLock]") -> "list[threading.RLock]":
    """Everyone takes locks in this order, so that nobody waits in a circle."""
    return sorted(set(locks), key=id)


def _taking(locks: "list[threading.RLock]") -> tuple[Callable[[], None], Iterator[None]]:
    """What takes the locks, and what releases those taken. Both loop in C, where Ctrl-C cannot fall."""
    held: list[threading.RLock] = []
    return lambda: held.extend(compress(locks, map(_acquire, locks))), map(_release, held)


def holding(locks: "list[threading.RLock]", function: Callable[..., T], *args: object) -> T:
    """Call a function under several locks, which are `in_order`."""
    take, releases = _taking(locks)
    try:
        take()
        return function(*args)
    finally:
        [*releases]  # noqa: B018 (after a call, such as of `list`, Python would look for signals)


def _before_fork() -> None:
    # Otherwise a child could inherit half an add, and a lock that no thread of its own will release.
    while True:
        try:
            take, _forking.releases = _taking(in_order(_locks))
        except RuntimeError:  # another thread made a buffer meanwhile
            continue
        return take()


def _after_fork() -> None:
    list(_forking.releases)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
