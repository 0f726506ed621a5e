"""Runs CUDA kernels, and the CuPy code that launches them, on the host. It needs Linux and g++.

    with emulator.installed():
        import cupy  # the stand-in

        with emulator.counts.during() as added, emulator.busy():
            kernel((blocks,), (threads,), arguments)
        assert added.syncs == 0

A data race, a stray or misaligned access, a divergent barrier or a wrong argument raises `Fault`.
It cannot see speed, a device's rounding of `pow`, or an overflow that needs large sizes. Work on two
streams is not checked for races: a missing wait shows as a wrong result inside `busy()`.

| files | job |
|---|---|
| native/, compiler.py | CUDA for g++, threads as fibers, and the checks on each access |
| queues.py, streams.py | when work runs, and where |
| memory.py, arrays.py, kernels.py, runtime_api.py | CuPy's objects, listed in fake_cupy.py |
| fake_torch.py | torch's streams and CUDA tensors |
| conformance.py | compares the stand-in with the real CuPy |
"""

import contextlib
import functools
import importlib
import sys

from emulator import compiler, fake_cupy, queues
from emulator.counting import counts
from emulator.errors import CompileError, Fault
from emulator.memory import device_memory
from emulator.queues import busy

__all__ = ["CompileError", "Fault", "busy", "counts", "cuda_tensor", "device_memory", "installed"]

_ABSENT = object()
_users = 0
_replaced = []


@functools.cache
def _replacements():
    """Each namespace that the emulator changes, and what it puts there."""
    replacements = [(sys.modules, fake_cupy.MODULES)]
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return replacements
    return [*replacements, (vars(torch.cuda), importlib.import_module("emulator.fake_torch").CUDA)]


def _install(seed):
    compiler.runtime().seed(seed)
    for namespace, members in _replacements():
        _replaced.extend((namespace, name, namespace.get(name, _ABSENT)) for name in members)
        namespace.update(members)


def _uninstall():
    while _replaced:
        namespace, name, value = _replaced.pop()
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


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
    return importlib.import_module("emulator.fake_torch").cuda_tensor(tensor, device)
