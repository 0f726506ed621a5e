"""The lock of a buffer, which survives `fork`."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_registry = threading.RLock()
_held_for_fork: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    """Reentrant, so that a signal handler may use the buffer that the interrupted code was using."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    # Otherwise a child could inherit half an add, and a lock that no thread of its own will release.
    _registry.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
