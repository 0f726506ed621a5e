"""Stream capture: what is recorded, what is refused meanwhile, and what a refusal does to the capture."""

import contextlib
import threading

from emulator import errors
from emulator.counting import no_collection
from emulator.errors import CUDARuntimeError, Fault
from fastbuf.errors import add_note

GLOBAL, THREAD_LOCAL, RELAXED = range(3)

active = []
begun = 0  # how many captures there have been
_uncollected = contextlib.ExitStack()


class Capture:
    """A graph in the making. It replays its nodes in the order in which they were recorded."""

    def __init__(self, origin, mode):
        global begun
        if origin.null:
            raise CUDARuntimeError(errors.UNSUPPORTED)
        if origin.capture:
            raise CUDARuntimeError(errors.ILLEGAL_STATE)
        if mode not in (GLOBAL, THREAD_LOCAL, RELAXED):
            raise CUDARuntimeError(errors.INVALID_VALUE)
        self.origin, self.mode, self.thread = origin, mode, threading.get_ident()
        self.nodes = []
        self.behind = {origin: 0}  # for each stream that takes part, a bit for each node that it follows
        self.pool = None  # where torch allocates, if it began the capture
        self.failure = None
        origin.capture = self
        if not active:
            _uncollected.enter_context(no_collection())
        active.append(self)
        begun += 1

    def refuse(self, status, what):
        self.failure = self.failure or what
        error = CUDARuntimeError(status)
        add_note(error, f"The capture was invalidated by {self.failure}.")
        raise error

    def check(self):
        if self.failure:
            self.refuse(errors.INVALIDATED, self.failure)

    def add(self, queue, action, arguments):
        self.check()
        self.behind[queue] |= 1 << len(self.nodes)
        self.nodes.append((action, arguments))

    def note(self, action, *arguments):
        """Add a step of the emulator's own, which no stream has to join."""
        self.nodes.append((action, arguments))
        for queue in self.behind:
            self.behind[queue] |= 1 << len(self.nodes) - 1

    def join(self, queue, behind):
        """Make a stream wait for these nodes, which draws it into the capture."""
        self.check()
        if queue.null:
            self.refuse(errors.IMPLICIT, "the legacy stream waiting for captured work")
        if queue.capture not in (None, self):
            queue.capture.failure = "a wait for another capture"
            self.refuse(errors.MERGE, queue.capture.failure)
        queue.capture = self
        self.behind[queue] = self.behind.get(queue, 0) | behind

    def close(self):
        for queue in self.behind:
            queue.capture = None
        self.pool = None  # events outlive the capture, and must not keep this
        active.remove(self)
        if not active:
            _uncollected.close()


def end(queue):
    """End the capture that began on this stream, and return its nodes."""
    capture = queue.capture
    if capture is None:
        raise CUDARuntimeError(errors.ILLEGAL_STATE)
    if queue is not capture.origin:
        capture.refuse(errors.UNMATCHED, "ending it on another stream")
    if capture.mode != RELAXED and capture.thread != threading.get_ident():
        capture.refuse(errors.WRONG_THREAD, "ending it in another thread")
    capture.close()
    capture.check()
    if any(behind & ~capture.behind[queue] for behind in capture.behind.values()):
        capture.refuse(errors.UNJOINED, "a stream that did not join the first one again")
    return capture.nodes


def replay(nodes):
    for action, arguments in nodes:
        action(*arguments)


def check_unsafe(what):
    """Before a call that waits, queries, allocates or frees, whichever stream or device it is for."""
    for capture in active:
        if capture.mode == GLOBAL or (capture.mode, capture.thread) == (THREAD_LOCAL, threading.get_ident()):
            capture.refuse(errors.UNSUPPORTED, what)


def check_legacy(queue):
    """Before any use of a stream. The legacy one would wait for a blocking stream that is capturing."""
    for capture in active if queue.null else ():
        if any(other.blocking and other.device == queue.device for other in capture.behind):
            capture.refuse(errors.IMPLICIT, "a use of the legacy stream")


def check_work(queue):
    """Before work goes to a stream that is not capturing."""
    check_legacy(queue)
    for capture in active if queue.null else ():
        if capture.thread == threading.get_ident() and capture.origin.device == queue.device:
            capture.failure = capture.failure or "work on the legacy stream"
            raise Fault("work on the legacy stream during a capture runs once, and is missing from replays")


def check_wait(queue, what):
    """Before the host waits for a stream or asks whether it is done."""
    if queue.capture:
        queue.capture.refuse(errors.UNSUPPORTED, what)
    check_legacy(queue)
    check_unsafe(what)


def check_device_wait(device):
    for capture in active:
        if any(queue.device == device for queue in capture.behind):
            capture.refuse(errors.UNSUPPORTED, "a sync of the device")
    check_unsafe("a sync of a device")
