"""DLPack capsules that name a GPU, although the libraries here make and take only those for the CPU."""

import ctypes

CPU, CUDA = 1, 2

_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def _device(capsule):
    name = _name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise RuntimeError("A DLPack capsule can be consumed only once")
    offset = 8 if name == b"dltensor" else 40
    return (ctypes.c_int32 * 2).from_address(_pointer(capsule, name) + offset)


def labelled(capsule, device):
    """The capsule, now naming what `__dlpack_device__` returned."""
    _device(capsule)[:] = device
    return capsule


def take_label(capsule):
    """Make a capsule name the CPU again, and return the GPU that it named, if any."""
    kind, index = device = _device(capsule)
    if kind != CUDA:
        return None
    device[:] = CPU, 0
    return index
