"""The CUDA source: declarations generated from the Python ones, then the .cu files."""

import ctypes
import functools
from enum import EnumMeta
from importlib import resources
from typing import Any, get_args, get_origin

from fastbuf._storage import derived, layout, protocol, structs
from fastbuf._storage.structs import Span, Struct, ctype_of
from fastbuf.backends.cuda import arguments

# Without fused multiply-adds, sums round as they do on the CPU. CuPy adds the option that makes generic
# lambdas device code, and NVRTC before 12.9 refuses an option that is given twice.
OPTIONS = ("--std=c++17", "--fmad=false")

_FILES = (
    "threads",
    "blocks",
    "moves",
    "intake",
    "rows",
    "batches",
    "frames",
    "returns",
    "tree",
    "stacks",
    "planning",
    "ring",
    "update",
    "tracks",
    "indexes",
    "sampling",
    "picking",
    "decay",
    "placing",
    "gather",
    "goals",
    "hindsight",
)

_TYPES = """
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class T> struct Span {
    T* data;
    i64 count;
    __device__ T& operator[](i64 index) const { return data[index]; }
};
"""
_C_NAMES = {
    ctypes.c_bool: "bool",
    ctypes.c_uint8: "u8",
    ctypes.c_int32: "int",
    ctypes.c_int64: "i64",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
}


@functools.cache
def source() -> str:
    """One translation unit with every kernel. It includes no header."""
    folder = resources.files(__package__)
    files = [f'#line 1 "{name}.cu"\n{(folder / f"{name}.cu").read_text()}' for name in _FILES]
    return "\n".join([_TYPES, *_constants(), *_structs(), *files])


def _constants() -> list[str]:
    values = {
        name: value
        for module in (layout, derived, protocol, arguments)
        for name, value in vars(module).items()
        if name.isupper() and not name.startswith("_") and type(value) is int
    }
    for names in vars(arguments).values():
        if isinstance(names, EnumMeta):
            values |= {name: int(member) for name, member in dict[str, Any](names.__members__).items()}
    return [f"[[maybe_unused]] constexpr i64 {name} = {value};" for name, value in values.items()]


def _structs() -> list[str]:
    lines = []
    for module in (structs, arguments):
        for cls in vars(module).values():
            if isinstance(cls, type) and Struct in cls.__bases__ and cls.__module__ == module.__name__:
                members = " ".join(_declaration(name, hint) for name, hint in cls.members.items())  # type: ignore[attr-defined]
                lines.append(f"struct {cls.__name__} {{ {members} }};")
                lines.append(f"static_assert(sizeof({cls.__name__}) == {ctypes.sizeof(cls)});")
    return lines


def _declaration(name: str, hint: object) -> str:
    ctype = ctype_of(hint)
    if issubclass(ctype, ctypes.Array):
        return f"{_c_name(ctype._type_)} {name}[{ctype._length_}];"
    return f"{_c_name(hint)} {name};"


def _c_name(hint: Any) -> str:
    if get_origin(hint) is Span:
        return f"Span<{_c_name(get_args(hint)[0])}>"
    return _C_NAMES.get(ctype_of(hint)) or str(hint.__name__)
