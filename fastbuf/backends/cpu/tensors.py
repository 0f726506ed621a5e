"""Let the intake read torch tensors in place, through DLPack's C exchange API.

`Tensor.numpy()` costs as much as a whole add. A torch without that API is read the slow way.
"""

import ctypes
import sys
from collections.abc import Callable

import numpy as np

from fastbuf._storage.protocol import Columns
from fastbuf._storage.state import Memory, table
from fastbuf._storage.structs import Byte, Int, Int32, Span, Struct, offset_of, struct
from fastbuf.backends.cpu.intake import intake_at, tuple_items, type_of
from fastbuf.backends.cpu.lowering.intrinsics import call_c, ints_at
from fastbuf.backends.cpu.lowering.jit import Object, compiled, kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at
from fastbuf.backends.cpu.objects import C_CONTIGUOUS

_DLPACK_MAJOR = 1
_DLPACK_CPU = 1
_DLPACK_BOOL = 6
# NumPy's dtypes, by DLPack's code for their kind and by their size.
_CODES = {"i": 0, "u": 1, "f": 2, "b": _DLPACK_BOOL}
_SIZES = 9
_DTYPES = [np.dtype(name) for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]


@struct
class ExchangeApi(Struct):
    major: Int32
    minor: Int32
    previous: Int
    allocate: Int
    export: Int
    adopt: Int
    describe: Int  # int (PyObject*, DLTensor*), which only borrows


@struct
class DLTensor(Struct):
    data: Int
    device_type: Int32
    device_id: Int32
    ndim: Int32
    code: Byte
    bits: Byte
    shape: Int
    strides: Int
    byte_offset: Int


@struct
class Torch(Struct):
    """The addresses of the objects and C functions that reading a tensor takes."""

    tensor_type: Int
    is_neg: Int
    describe: Int
    call: Int
    release: Int
    clear_error: Int
    dtypes: Span[Int]
    tensor: DLTensor


_torch_at = struct_at(Torch)
_TENSOR_OFFSET = offset_of(Torch, "tensor")


def tensor_describer(intake: int, memory: Memory) -> Callable[[Columns], bool] | None:
    """A function that describes a call's tensors to the intake, and says whether there were any."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    if tensor_type is None or type(capsule).__name__ != "PyCapsule":
        return None
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = ExchangeApi.from_address(
        pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    )
    if api.major != _DLPACK_MAJOR or not api.describe:
        return None

    def address(name: str) -> int | None:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value

    by_type = {_CODES[dtype.kind] * _SIZES + dtype.itemsize: id(dtype) for dtype in _DTYPES}
    found = Torch(
        tensor_type=id(tensor_type),
        is_neg=id(tensor_type.is_neg),
        describe=api.describe,
        call=address("PyObject_CallOneArg"),
        release=address("Py_DecRef"),
        clear_error=address("PyErr_Clear"),
        dtypes=table(memory, [ctypes.c_int64(by_type.get(key, 0)) for key in range(max(by_type) + 1)]),
    )
    torch, run = memory.copy_of(bytes(found)), compiled(describe_tensors)
    return lambda values: run(intake, torch, values)


def describe_tensors(intake: int, torch_address: int, inputs: Object) -> bool:
    """Make each plain CPU tensor among the inputs look like a NumPy array."""
    sources, torch, values = intake_at(intake).sources, _torch_at(torch_address), tuple_items(inputs)
    tensor, found = torch.tensor, False
    for column in range(len(values)):
        source = sources[column]
        source.tensor = 0
        if type_of(values[column]) != torch.tensor_type:
            continue
        if call_c(torch.describe, values[column], torch_address + _TENSOR_OFFSET) & 0xFFFFFFFF:
            call_c(torch.clear_error, 0, 0)  # a sparse tensor, say: the slow path has the words for it
            continue
        if tensor.device_type != _DLPACK_CPU or tensor.data == 0:
            continue
        key = tensor.code * _SIZES + tensor.bits // 8
        if key >= len(torch.dtypes) or not torch.dtypes[key] or not _is_contiguous(tensor):
            continue
        # DLPack cannot say that torch has put off a negation, as in `z.conj().imag`. Bools have none.
        if tensor.code != _DLPACK_BOOL:
            negated = call_c(torch.call, torch.is_neg, values[column])
            call_c(torch.release if negated else torch.clear_error, negated, 0)
            if negated != intake_at(intake).false:
                continue
        source.tensor, found = values[column], True
        source.array.data = tensor.data + tensor.byte_offset
        source.array.ndim = tensor.ndim
        source.array.shape = tensor.shape
        source.array.dtype = torch.dtypes[key]
        source.array.flags = C_CONTIGUOUS
    return found


@kernel
def _is_contiguous(tensor: DLTensor) -> bool:
    shape, strides, items = ints_at(tensor.shape, tensor.ndim), ints_at(tensor.strides, tensor.ndim), 1
    for axis in range(len(shape) - 1, -1, -1):
        if shape[axis] != 1 and strides[axis] != items:
            return False
        items *= shape[axis]
    return True
