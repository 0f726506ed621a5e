"""The lock of a buffer, which survives `fork`."""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.local()


def new_lock() -> "threading.RLock":
    """Reentrant, so that a signal handler may use the buffer that the interrupted code was using."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def holding(locks: "Iterable[threading.RLock]") -> ExitStack:
    """Acquire several locks. Everyone takes them in the same order, so nobody waits in a circle."""
    with ExitStack() as stack:
        for lock in sorted(locks, key=id):
            stack.enter_context(lock)
        return stack.pop_all()


def _before_fork() -> None:
    # Otherwise a child could inherit half an add, and a lock that no thread of its own will release.
    while True:
        try:
            locks = list(_locks)
        except RuntimeError:  # another thread made a buffer meanwhile
            continue
        _forking.held = holding(locks)
        return


def _after_fork() -> None:
    _forking.held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
