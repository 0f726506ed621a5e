"""`cupy.RawModule` and its kernels. CuPy checks no argument of a launch; this checks them all."""

import ctypes
import operator
import struct

import numpy as np

from emulator import compiler, contexts
from emulator.arrays import ndarray
from emulator.counting import counts
from emulator.errors import INVALID_HANDLE, CUDADriverError, CUDARuntimeError, Fault
from emulator.memory import MemoryPointer, device_of
from emulator.queues import call
from emulator.streams import queue_for_work

MAX_BLOCKS, MAX_THREADS, MAX_ARGUMENT_BYTES = 2**31 - 1, 1024, 4096

_KINDS = {"P": "pointer", "V": "struct", "b": "bool", "f": "float", "i": "integer", "u": "unsigned integer"}
_pack_int, _pack_float = struct.Struct("q").pack, struct.Struct("d").pack


class _Description(ctypes.Structure):
    """`Kernel` in export.h."""

    _fields_ = (
        ("run", ctypes.c_size_t),
        ("max_threads", ctypes.c_long),
        ("count", ctypes.c_long),
        ("parameters", ctypes.c_long * 3 * 64),
    )


class CPointer:
    """The address of an argument. A launch reads as many bytes there as the parameter has."""

    def __init__(self, p=0):
        self._address = operator.index(p)

    @property
    def ptr(self):
        return self._address


def _encode(value, size):
    """The bytes that CuPy passes for a value, and the kinds of parameter that they suit."""
    if isinstance(value, CPointer):
        if value.ptr < 1 << 16 or device_of(value.ptr) is not None:
            raise Fault(f"a CPointer must hold the argument's address on the host, not {value.ptr:#x}")
        return ctypes.string_at(value.ptr, size), "".join(_KINDS)
    if value is None:
        return _pack_int(0), "P"
    if type(value) is int:  # not bool, whose size depends on CuPy's version
        if not -(2**63) <= value < 2**63:
            raise OverflowError("Python int too large to convert to C long")
        return _pack_int(value), "iuP"
    if type(value) is float:
        return _pack_float(value), "f"
    if isinstance(value, np.ndarray) and value.size == 1:
        return value.tobytes(), value.dtype.kind
    if isinstance(value, np.number | np.bool_):
        return value.tobytes(), value.dtype.kind + ("P" if isinstance(value, np.integer) else "")
    if isinstance(value, ndarray):
        value = value.data
    if isinstance(value, MemoryPointer):
        return _pack_int(value.ptr), "P"
    return b"", ""


class RawModule:
    def __init__(self, code=None, *, options=()):
        if not isinstance(code, str) or not isinstance(options, tuple):
            raise TypeError("code must be a str, and options a tuple")
        self.code, self.options = code, options
        self._library = None

    @call
    def get_function(self, name):
        if self._library is None:  # CuPy also compiles at the first use
            compiler.runtime()
            self._path = compiler.kernels_path(self.code, self.options)
            self._library = ctypes.PyDLL(str(self._path))
            self._image = (ctypes.c_size_t * 2).in_dll(self._library, "emulator_image")
        return RawKernel(self, name)

    def _quote(self, address):
        """The source lines behind a return address."""
        lines = self.code.split("\n")
        numbers = compiler.source_lines(self._path, address - self._image[0])
        return "".join(f"\n  line {n}: {lines[n - 1].strip()}" for n in numbers if 0 < n <= len(lines))


class RawKernel:
    def __init__(self, module, name):
        self._module, self.name = module, name
        self._functions = {contexts.getDevice(): Function(module, name)}

    @property
    def kernel(self):
        device = contexts.getDevice()
        if device not in self._functions:
            self._functions[device] = Function(self._module, self.name)
        return self._functions[device]

    def __call__(self, grid, block, args):
        self.kernel(grid, block, args)


class Function:
    """A kernel as loaded on one device."""

    def __init__(self, module, funcname):
        self._module, self._name, name = module, funcname, funcname
        self._device = contexts.for_driver()
        try:
            description = _Description.in_dll(module._library, f"kernel_{name}_info")
        except ValueError:
            raise Fault(f'the source has no `extern "C" __global__ void {name}`') from None
        self._entry = (description.run, ctypes.addressof(module._image))
        self._max_threads = min(description.max_threads, MAX_THREADS)
        self._parameters, end = [], 0
        for kind, size, offset in description.parameters[: description.count]:
            self._parameters.append((chr(kind), size, bytes(offset - end)))
            end = offset + size
        if end > MAX_ARGUMENT_BYTES:
            raise Fault(f"kernel {name}: its parameters take {end} bytes, above {MAX_ARGUMENT_BYTES}")

    @call
    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        if operator.index(shared_mem):
            raise Fault(f"kernel {self._name}: dynamic shared memory is not emulated")
        blocks = self._extent("grid", grid, MAX_BLOCKS)
        threads = self._extent("block", block, self._max_threads)
        packed = self._pack(args)
        if contexts.for_driver() != self._device:
            raise CUDADriverError(INVALID_HANDLE)
        try:
            queue = queue_for_work(None if stream is None else stream.ptr)
            queue.submit(self._run, queue.device, blocks, threads, packed)
        except CUDARuntimeError as error:
            raise CUDADriverError(error.status) from error
        counts.launches += 1

    def _extent(self, what, shape, limit):
        # CuPy turns 0 into 1, so a launch that was meant to be empty would run.
        if type(shape) is not tuple or len(shape) != 1 or not 1 <= operator.index(shape[0]) <= limit:
            raise Fault(f"kernel {self._name}: {what} must be (n,) with n from 1 to {limit}, but is {shape}")
        return int(shape[0])

    def _pack(self, args):
        if len(args) != len(self._parameters):
            raise Fault(f"kernel {self._name}: takes {len(self._parameters)} arguments, but got {len(args)}")
        parts = []
        for value, (kind, size, padding) in zip(args, self._parameters, strict=True):
            data, kinds = _encode(value, size)
            if len(data) != size or kind not in kinds:
                raise Fault(
                    f"kernel {self._name}: argument {len(parts)} must be a {size}-byte {_KINDS[kind]}, "
                    f"but is {type(value).__name__} ({len(data) or 'no defined number of'} bytes)"
                )
            parts.append(padding + data)
        return b"".join(parts)

    def _run(self, device, blocks, threads, packed):
        if found := compiler.runtime().launch(*self._entry, device, blocks, threads, packed, len(packed)):
            fault = found.contents
            raise Fault(
                f"kernel {self._name}: {fault.kind.decode()} in block {fault.block}, thread {fault.thread}: "
                f"{fault.detail.decode()}{self._module._quote(fault.code)}"
            )
