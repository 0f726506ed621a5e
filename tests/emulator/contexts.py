"""Each thread's current context. A device has one, its primary context, and making it takes memory there."""

import contextlib
import operator
import threading

from emulator.errors import INVALID_CONTEXT, INVALID_DEVICE, CUDADriverError, CUDARuntimeError

DEVICES = 2

_HANDLES = [0xC000 + 0x100 * device for device in range(DEVICES)]
_watchers = {}


class _Thread(threading.local):
    def __init__(self):
        self.context = None  # the device whose context is current
        self.chosen = 0  # where the runtime goes while none is
        self.ensured = set()


_thread = _Thread()


def check_device(device):
    if not 0 <= operator.index(device) < DEVICES:
        raise CUDARuntimeError(INVALID_DEVICE)
    return device


def getDevice():
    return _thread.chosen if _thread.context is None else _thread.context


def setDevice(device):
    """Since CUDA 12 this makes the context at once."""
    _thread.context = _thread.chosen = check_device(device)
    for made in _watchers.values():
        made.add(device)


def bind():
    """Return the current device. As most calls of the runtime do, first give the thread a context."""
    if _thread.context is None:
        setDevice(_thread.chosen)
    return _thread.context


def for_driver():
    """The device that a call of the driver goes to. CuPy binds a context only before a thread's first."""
    if getDevice() not in _thread.ensured:
        _thread.ensured.add(bind())
    if _thread.context is None:
        raise CUDADriverError(INVALID_CONTEXT)
    return _thread.context


def ctxGetCurrent():
    return 0 if _thread.context is None else _HANDLES[_thread.context]


def ctxSetCurrent(ctx):
    if operator.index(ctx) and ctx not in _HANDLES:
        raise CUDADriverError(INVALID_CONTEXT)
    _thread.context = _HANDLES.index(ctx) if ctx else None


@contextlib.contextmanager
def visiting(device):
    """Torch's device guard. Unlike CuPy's, it makes no context on the device that it goes back to."""
    if device == getDevice():
        yield
        return
    outer = _thread.context, _thread.chosen
    setDevice(device)
    try:
        yield
    finally:
        _thread.context, _thread.chosen = outer


@contextlib.contextmanager
def contexts_made():
    """Yield a set that collects the devices on which this block would make a context, had they none."""
    key = object()
    _watchers[key] = set()
    try:
        yield _watchers[key]
    finally:
        del _watchers[key]
