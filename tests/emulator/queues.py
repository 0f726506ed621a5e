"""When work runs: at once, or inside `busy()` as late as CUDA allows."""

import collections
import contextlib
import functools
import threading

from emulator import captures, errors
from emulator.counting import counts, no_collection
from emulator.errors import CUDARuntimeError, Fault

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
        self.capture = None

    def submit(self, action, *arguments):
        """Queue work, or record it if the stream is capturing."""
        if self.capture:
            self.capture.add(self, action, arguments)
        else:
            captures.check_work(self)
            self.schedule(action, *arguments)

    def schedule(self, action, *arguments):
        """Queue a step, whether or not the stream is capturing."""
        if is_idle():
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

    def position(self):
        """What `finished` has to reach for all work so far to be done."""
        self.schedule(int)  # nothing, but in order with the null stream, and even an idle stream takes time
        return self.submitted

    def synchronize(self):
        captures.check_wait(self, "a sync of a stream")
        counts.syncs += 1
        self.run(self.position())

    def wait(self, mark):
        """Make later work wait for a mark. None stands for an event that was never recorded."""
        captures.check_legacy(self)
        if mark is None:
            return
        if mark.capture in captures.active:
            mark.capture.join(self, mark.position)
        elif self.capture:
            self.capture.refuse(errors.ISOLATION, "a wait for work outside the capture")
        elif mark.capture:
            raise CUDARuntimeError(errors.INVALID_VALUE)
        else:
            self.schedule(mark.queue.run, mark.position)


class Mark:
    """What recording an event notes: the work of a stream so far."""

    def __init__(self, queue):
        captures.check_legacy(queue)
        self.queue, self.capture = queue, queue.capture
        if self.capture:
            self.capture.check()
        self.position = self.capture.behind[queue] if self.capture else queue.position()


def _check_mark(mark, what):
    if mark and mark.capture in captures.active:
        mark.capture.refuse(errors.CAPTURED_EVENT, what)
    captures.check_unsafe(what)
    if mark and mark.capture:
        raise CUDARuntimeError(errors.CAPTURED_EVENT)


def query(mark):
    _check_mark(mark, "a query of an event")
    return mark is None or mark.queue.finished >= mark.position


def wait_for(mark):
    _check_mark(mark, "a sync of an event")
    counts.syncs += 1
    if mark:
        mark.queue.run(mark.position)


def is_idle():
    """Whether work that is queued now runs at once."""
    return not _busy and not _backlog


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
            with contextlib.suppress(CUDARuntimeError):  # Python ignores what a destructor raises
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
