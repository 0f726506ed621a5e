"""When work runs: at once, or inside `busy()` as late as CUDA allows."""

import collections
import contextlib
import functools
import threading

from emulator.counting import counts, no_collection
from emulator.errors import Fault

lock = threading.RLock()
_calls = 0  # how deep the lock's holder is in calls of the emulator
_busy = 0
_backlog = {}  # as keys, the queues that have work left; the one used last comes last
_cleanups = collections.deque()
_faults = []


class Queue:
    """The work of one stream."""

    def __init__(self, device, *, null=False, blocking=False):
        self.device, self.null, self.blocking = device, null, blocking
        self.work = collections.deque()
        self.submitted = self.finished = 0

    def submit(self, action, *arguments):
        if not _busy and not _backlog:
            _attempt(action, arguments)
            return
        for other in _backlog:
            implied = other.blocking if self.null else self.blocking and other.null
            if implied and other.device == self.device:
                self._append(other.run, other.submitted)
        self._append(action, *arguments)
        _backlog.pop(self, None)
        _backlog[self] = None

    def _append(self, action, *arguments):
        self.work.append((action, arguments))
        self.submitted += 1

    def run(self, until):
        """Run the first `until` items ever queued, and of other queues only what those wait for."""
        while self.finished < until:
            _attempt(*self.work.popleft())
            self.finished += 1
        if not self.work:
            _backlog.pop(self, None)

    def synchronize(self):
        counts.syncs += 1
        self.submit(int)  # nothing, but in order with the null stream
        self.run(self.submitted)


def _attempt(action, arguments):
    try:
        action(*arguments)
    except Fault as fault:  # raised when the call ends, so that the queues stay in order
        _faults.append(fault)


def finish(device=None):
    """Run all work. The stream used last goes first, which is the order that exposes a missing wait."""
    for queue in reversed(list(_backlog)):
        if device is None or queue.device == device:
            queue.run(queue.submitted)


def _leave():
    global _calls
    try:
        while _calls == 1 and _cleanups:
            action, arguments = _cleanups.popleft()
            action(*arguments)
    finally:
        _calls -= 1


def call(function):
    """Mark a way into the emulator: it runs alone, and raises the first fault that came to light."""

    @functools.wraps(function)
    def guarded(*arguments, **keywords):
        global _calls
        with lock:
            _calls += 1
            try:
                result = function(*arguments, **keywords)
            finally:
                _leave()
            if _faults and not _calls:
                del _faults[1:]
                raise _faults.pop()
            return result

    return guarded


def clean_up(action, *arguments):
    """For finalizers, which can run in the middle of a call and cannot raise."""
    global _calls
    with lock:
        _cleanups.append((action, arguments))
        _calls += 1
        _leave()


@call
def _add_busy(step):
    global _busy
    _busy += step
    if not _busy:
        finish()


@contextlib.contextmanager
def busy():
    """As behind a long kernel, nothing runs in this block but what the host waits for."""
    with no_collection():
        try:
            _add_busy(1)
            yield
        finally:
            _add_busy(-1)
