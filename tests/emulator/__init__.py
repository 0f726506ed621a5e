"""Runs CUDA kernels, and the CuPy code that launches them, on the host. It needs Linux and g++.

    with emulator.installed():
        import cupy  # the stand-in

        with emulator.counts.during() as added, emulator.busy():
            kernel((blocks,), (threads,), arguments)
        assert added.syncs == 0

A data race, a stray or misaligned access, a divergent barrier or a wrong argument raises `Fault`.
It cannot see speed, a device's rounding of `pow`, or an overflow that needs large sizes. Work on two
streams is not checked for races: a missing wait shows as a wrong result inside `busy()`.

A capture refuses what CUDA refuses, and a replay that touches memory given back to a pool raises `Fault`.
A graph's branches replay in the order of their capture, and Python's cycle collector rests during one.
`python -m emulator script.py` runs a whole program on the stand-ins, with tests/ on PYTHONPATH.

| files | job |
|---|---|
| native/, compiler.py | CUDA for g++, threads as fibers, and the checks on each access |
| queues.py, captures.py, contexts.py, pools.py | the driver: when work runs, graphs, devices and memory |
| streams.py, memory.py, arrays.py, kernels.py, runtime_api.py | CuPy's objects, listed in fake_cupy.py |
| torch_*.py | torch's streams, graphs and CUDA tensors, listed in fake_torch.py |
| conformance.py | compares the stand-in with the real CuPy |
"""

import contextlib
import importlib
import sys
from unittest import mock

from emulator import captures, compiler, fake_cupy, queues
from emulator.contexts import contexts_made
from emulator.counting import counts
from emulator.errors import CompileError, Fault
from emulator.pools import device_memory
from emulator.queues import busy

__all__ = [
    "CompileError",
    "Fault",
    "busy",
    "contexts_made",
    "counts",
    "cuda_tensor",
    "device_memory",
    "installed",
]

_users = 0
_undo = contextlib.ExitStack()


def _torch_replacements():
    try:
        importlib.import_module("torch")
    except ImportError:
        return []
    return importlib.import_module("emulator.fake_torch").REPLACEMENTS


def _install(seed):
    compiler.runtime().seed(seed)
    for owner, members in _torch_replacements():
        _undo.enter_context(mock.patch.multiple(owner, create=True, **members))
    for name in fake_cupy.MODULES:
        if name in sys.modules:
            _undo.callback(sys.modules.__setitem__, name, sys.modules[name])
        else:
            _undo.callback(sys.modules.pop, name, None)
    sys.modules.update(fake_cupy.MODULES)


def _uninstall():
    for capture in captures.active.copy():  # left open by a test that failed
        capture.close()
    _undo.close()


@contextlib.contextmanager
def installed(seed=0):
    """Make `import cupy` and `torch.cuda` lead to the emulator, and yield the stand-in for CuPy.

    Blocks may nest or overlap. The first one's `seed` decides the order in which threads run.
    """
    global _users
    with queues.lock:
        if not _users:
            _install(seed)
        _users += 1
    try:
        yield fake_cupy.cupy
    finally:
        with queues.lock:
            _users -= 1
            if not _users:
                _uninstall()


def cuda_tensor(tensor, device=None):
    """A copy of a CPU tensor on an emulated device, with the same strides. Like `.cuda()`, it is a sync."""
    return importlib.import_module("emulator.torch_tensors").cuda_tensor(tensor, device)
