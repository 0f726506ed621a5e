"""Describe a call's inputs to the kernels. Device arrays are read where they lie, and the rest are staged."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastbuf import arrays
from fastbuf._storage import inputs
from fastbuf._storage.layout import ENV_IDS, FIRST_FIELD, IDS, PRIORITY, WHERE, Layout
from fastbuf._storage.protocol import Columns
from fastbuf._storage.structs import Span
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda import launches
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import DIRECT_INPUTS, Input, Inputs, Kind
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.launches import Kernels, Step
from fastbuf.backends.cuda.scratch import Scratch
from fastbuf.backends.cuda.staging import Staging
from fastbuf.fields import held_name

_INPUT_WORDS = ctypes.sizeof(Input) // 8
_DLPACK_CUDA = 2
# What float32 rounds, though it never overflows.
_LONG_INTEGERS = {Kind.INT32, Kind.UINT32, Kind.INT64, Kind.UINT64}


class OnDevice(NamedTuple):
    """A torch or CuPy array on the buffer's GPU. Strides are in bytes."""

    array: Any
    address: int
    shape: Shape
    strides: Shape
    item_size: int
    kind: Kind
    foreign: bool  # whether its library is not the one whose stream the buffer works on
    negated: bool = False  # whether torch has yet to flip the signs in its memory


@dataclass(slots=True)
class Call:
    """The inputs of one call. It must live until its kernels are launched."""

    struct: Inputs
    argument: object  # passes `struct` to a kernel
    unchecked: bool  # whether only the device can tell which rows are valid and wanted
    foreign: bool  # as for `OnDevice`, of any input
    where: Array | None  # that input, if it came from the host
    keep: list[object]  # the memory that was made for it. A call that has any cannot be repeated.
    # What lets a later call with like inputs use it again.
    steps: list[Step] = field(default_factory=list)
    ids: Span[int] | None = None  # of an add: where its launches put the ids
    set_addresses: Callable[[list[int]], object] = len  # does nothing unless `keep` is empty


@functools.cache
def _kind_of(dtype: object) -> Kind:
    """ABSENT for a dtype that the kernels cannot read."""
    return Kind.__members__.get(str(dtype).removeprefix("torch.").upper(), Kind.ABSENT)


@functools.cache
def _may_lose(kind: Kind, target: Kind) -> bool:
    """Whether a cast may change a value that becomes an integer or bool, or make a finite one infinite."""
    if kind == target or target == Kind.FLOAT64:
        return False
    if target in (Kind.FLOAT32, Kind.BFLOAT16):
        return kind in (Kind.FLOAT32, Kind.FLOAT64)
    if target in (Kind.FLOAT16, Kind.ROUNDED_FLOAT16):
        return kind not in (Kind.BOOL, Kind.UINT8, Kind.INT8, Kind.INT16, Kind.FLOAT16)
    return kind >= Kind.FLOAT16 or not np.can_cast(kind.name.lower(), target.name.lower())


class DeviceIntake:
    """Every method needs the device to be current.

    Attributes:
        defaults: The address of each column's default value, or 0.
        flags: The address of a False and a True.
    """

    def __init__(
        self, layout: Layout, device: Device, kernels: Kernels, memory: DeviceMemory, scratch: Scratch
    ) -> None:
        self._layout, self._device, self._kernels, self._scratch = layout, device, kernels, scratch
        self._staging = Staging(device, scratch)
        self._on_host = [_kind_of(column.field.dtype) for column in layout.inputs]
        self._targets = [
            Kind.ROUNDED_FLOAT16 if column.field.store_as == "float16" else _kind_of(held_name(column.field))
            for column in layout.inputs
        ]
        self._items = [math.prod(column.field.shape) for column in layout.inputs]
        self._flag_columns = [c for c in range(FIRST_FIELD, len(layout.inputs)) if layout.inputs[c].broadcast]
        self.flags = memory.copy_of(bytes([False, True]))
        self.defaults = [
            0 if column.field.default is None else memory.copy_of(column.field.default_bytes())
            for column in layout.inputs
        ]

    def locate(self, value: Any) -> Any:
        """An `OnDevice` for an array that kernels can read in place. Any other value is returned as it is."""
        if value is None or isinstance(value, np.ndarray | float | int | OnDevice):
            return value
        device, cupy = self._device, self._device.cupy
        if arrays.is_tensor(value):
            is_here = value.is_cuda and value.get_device() == device.index
            kind = _kind_of(value.dtype)
            if not is_here or value.layout is not sys.modules["torch"].strided or kind == Kind.ABSENT:
                return value
            size, shape = value.element_size(), tuple(value.shape)
            strides = tuple([stride * size for stride in value.stride()])
            return OnDevice(
                value, value.data_ptr(), shape, strides, size, kind, not device.torch, value.is_neg()
            )
        if isinstance(value, cupy.ndarray):
            kind, size = _kind_of(value.dtype), value.dtype.itemsize
            if value.device.id != device.index or kind == Kind.ABSENT:
                return value
            return OnDevice(value, value.data.ptr, value.shape, value.strides, size, kind, bool(device.torch))
        if _dlpack_device(value) == (_DLPACK_CUDA, device.index) and not device.capturing:
            # Its library may reuse the memory on a stream that we cannot see, so it is read before we return.
            view = cupy.from_dlpack(value)
            device.afterwards.append((_wait, device.stream, view))
            return self.locate(view)
        return value

    def refuse_capture(self, name: str, value: object) -> None:
        """Refuse a located value that a graph would not read again at each replay."""
        if value is not None and not isinstance(value, OnDevice):
            self._device.refuse_capture(
                f"A call whose {name} is not a torch or CuPy array on cuda:{self._device.index}",
                "Pass such an array, and write the new values into it before each replay.",
            )

    def integers(self, name: str, value: object) -> Any:
        """Ids or env ids, as an `OnDevice` or as an int64 array on the host."""
        value = self.locate(value)
        if not isinstance(value, OnDevice):
            self.refuse_capture(name, value)
            return inputs.read_integers(name, value)
        inputs.check_ids_shape(name, value.shape)
        if not Kind.UINT8 <= value.kind <= Kind.INT64 and 0 not in value.shape:
            raise inputs.not_integers(name, value.kind.name.lower())
        return value

    def read(self, values: Columns, shape: Shape, partial: bool = False) -> Call:
        """Check inputs for rows of `shape` as far as the host can, and start copying those that it holds."""
        located = [self.locate(value) for value in values]
        if located[ENV_IDS] is not None:
            located[ENV_IDS] = self.integers("env_ids", located[ENV_IDS])
        on_device = {column: value for column, value in enumerate(located) if isinstance(value, OnDevice)}
        for column, value in on_device.items():
            expected = self._layout.inputs[column]
            arrays.check_shape(expected.name, value.shape, shape + expected.field.shape)
        flags = {c for c in self._flag_columns if c < len(values) and type(values[c]) is bool}
        if self._device.capturing:
            self._check_capture(located, flags, shape)
        try:
            converted = inputs.convert(
                self._layout, tuple(located), shape, partial, skip=flags | {*on_device}
            )
        except (TypeError, ValueError):
            if WHERE not in on_device or self._device.capturing:
                raise
            # The bad value may be in a row that is skipped, and only the device knows.
            where = arrays.as_array("where", on_device[WHERE].array)
            return self.read((*located[:WHERE], where, *located[WHERE + 1 :]), shape, partial)

        keep: list[object] = []
        described = [Input()] * len(values)
        staged = {}
        for column, value in enumerate(converted):
            items, target = self._items[column], self._targets[column]
            if column in on_device:
                if (stride := _row_stride(value, shape)) is None:
                    keep.append(value := self._packed_copy(value))
                    stride = _row_stride(value, shape)
                strict = self._layout.inputs[column].field.from_float64
                lossy = _may_lose(value.kind, target) or (strict and value.kind in _LONG_INTEGERS)
                described[column] = Input(value.address, stride, items, value.kind, target, lossy, strict)
            elif column in flags:
                described[column] = Input(self.flags + value, 0, items, target, target)
            elif value is not None:
                staged[column] = value
            elif not partial and self._layout.inputs[column].field.default is not None:
                described[column] = self._from_host(column, self.defaults[column], 0)
        if staged:
            block, addresses = self._staging.upload(list(staged.values()))
            keep.append(block)
            for column, address in zip(staged, addresses, strict=True):
                described[column] = self._from_host(column, address, self._layout.inputs[column].field.nbytes)
        if foreign := any(value.foreign for value in on_device.values()):
            self._device.join_other_library()

        struct = _first_inputs(described)
        struct.columns = len(values)
        if len(values) > DIRECT_INPUTS:
            keep.append(self._put_further(described[DIRECT_INPUTS:], struct))
        unchecked = any(
            column in (IDS, ENV_IDS, WHERE, PRIORITY) or described[column].lossy for column in on_device
        )
        call = Call(struct, self._kernels.argument(struct), unchecked, foreign, staged.get(WHERE), keep)
        if not keep:
            words = (ctypes.c_int64 * (_INPUT_WORDS * len(values))).from_buffer(struct)
            call.set_addresses = functools.partial(words.__setitem__, slice(None, None, _INPUT_WORDS))
        return call

    def _from_host(self, column: int, address: int, stride: int) -> Input:
        return Input(address, stride, self._items[column], self._on_host[column], self._targets[column])

    def _check_capture(self, located: list[object], flags: set[int], shape: Shape) -> None:
        for column, value in enumerate(located):
            name = self._layout.inputs[column].name
            if column not in flags:
                self.refuse_capture(name, value)
            # Its own library would copy it, on a stream that is not being captured.
            if isinstance(value, OnDevice) and value.foreign and _row_stride(value, shape) is None:
                self._device.refuse_capture(f"The copy that {name} needs", "Pass a contiguous array.")

    def _packed_copy(self, value: OnDevice) -> Any:
        if arrays.is_tensor(value.array):
            return self.locate(value.array.detach().resolve_neg().contiguous())
        copy = value.array.copy()
        self._scratch.retain(copy)
        return self.locate(copy)

    def upload(self, array: Array) -> tuple[object, int]:
        """Start copying a contiguous host array. Returns its block, to keep until the launch, and address."""
        block, (address,) = self._staging.upload([array])
        return block, address

    def _put_further(self, described: list[Input], struct: Inputs) -> object:
        """Write the descriptions that do not fit a launch to the device. Returns their block."""
        block, address = self._scratch.block(len(described) * ctypes.sizeof(Input))
        struct.further = Span(address, len(described))
        for first in range(0, len(described), DIRECT_INPUTS):
            part = _first_inputs(described[first:])
            args = (address + first * ctypes.sizeof(Input), self._kernels.argument(part))
            launches.run(self._kernels.spread("put_inputs", part.columns, args, self._device.stream))
        return block


def _wait(stream: Any, borrowed: object) -> None:
    """Wait for the stream, and keep `borrowed` alive until then."""
    stream.synchronize()


def _first_inputs(described: list[Input]) -> Inputs:
    struct = Inputs(columns=min(len(described), DIRECT_INPUTS))
    struct.direct[: struct.columns] = described[:DIRECT_INPUTS]
    return struct


def _row_stride(value: OnDevice, shape: Shape) -> int | None:
    """The bytes from one row to the next, if each row is contiguous and rows are evenly spaced."""
    axes = [axis for axis in zip(value.shape, value.strides, strict=True) if axis[0] != 1]
    row_axes = len(arrays.squeezed(shape))
    spacing = axes[row_axes - 1][1] if row_axes else 0
    # Torch keeps its elements aligned. A CuPy view may not, and its copy then is.
    aligned = value.address % value.item_size == 0 and spacing % value.item_size == 0
    packed = _packed(axes[row_axes:], value.item_size) and _packed(axes[:row_axes], spacing)
    return spacing if 0 in value.shape or (aligned and packed and not value.negated) else None


def _dlpack_device(value: Any) -> tuple[int, ...]:
    try:
        return tuple(value.__dlpack_device__())
    except Exception:  # no array, or one that the host's conversion will have the words for
        return ()


def _packed(axes: list[tuple[int, int]], stride: int) -> bool:
    """Whether axes of (length, stride) lie in C order, the last with this stride."""
    for length, actual in reversed(axes):
        if actual != stride:
            return False
        stride *= length
    return True
