"""Describe a call's inputs to the kernels. Device arrays are read where they lie, and the rest are staged."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from fastbuf import arrays
from fastbuf._storage import inputs
from fastbuf._storage.layout import ENV_IDS, IDS, PRIORITY, WHERE, Layout
from fastbuf._storage.protocol import Columns
from fastbuf._storage.structs import Span
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import DIRECT_INPUTS, Input, Inputs, Kind, by_value
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.staging import Staging

_DLPACK_CUDA = 2
_kinds: dict[Any, Kind] = {}


class OnDevice(NamedTuple):
    """A torch or CuPy array on the buffer's GPU. Strides are in bytes."""

    array: Any
    address: int
    shape: Shape
    strides: Shape
    item_size: int
    kind: Kind


class Call(NamedTuple):
    """The inputs of one call."""

    argument: Array  # an `Inputs`, in the form that CuPy passes by value
    unchecked: bool  # whether only the device can tell which rows are valid and wanted
    where: Array | None  # that input, if it came from the host
    keep: list[Any]  # what must live until the kernels are launched


def _kind_of(dtype: Any) -> Kind:
    """ABSENT for a dtype that the kernels cannot read."""
    if dtype not in _kinds:
        _kinds[dtype] = Kind.__members__.get(str(dtype).removeprefix("torch.").upper(), Kind.ABSENT)
    return _kinds[dtype]


def _may_lose(kind: Kind, target: Kind) -> bool:
    if kind == target or target >= Kind.FLOAT16:
        return False
    return kind >= Kind.FLOAT16 or not np.can_cast(kind.name.lower(), target.name.lower())


_LOSSY = {(kind, target) for kind in list(Kind)[1:] for target in list(Kind)[1:] if _may_lose(kind, target)}


class Intake:
    """Every method needs the device to be current."""

    def __init__(self, layout: Layout, device: Device, memory: DeviceMemory) -> None:
        self._layout, self._device = layout, device
        self._staging = Staging(device)
        self._targets = [_kind_of(column.field.dtype) for column in layout.inputs]
        self._items = [math.prod(column.field.shape) for column in layout.inputs]
        self._defaults = [
            None if column.field.default is None else memory.copy_of(column.field.default_bytes())
            for column in layout.inputs
        ]

    def locate(self, value: Any) -> Any:
        """An `OnDevice` for an array that kernels can read in place. Any other value is returned as it is."""
        if value is None or isinstance(value, np.ndarray | float | int | OnDevice):
            return value
        device, cupy = self._device, self._device.cupy
        if arrays.is_tensor(value):
            torch, kind = sys.modules["torch"], _kind_of(value.dtype)
            if not (value.is_cuda and value.get_device() == device.index and value.layout is torch.strided):
                return value
            if kind == Kind.ABSENT or value.is_neg():
                return value
            device.join_torch(torch)
            size = value.element_size()
            strides = tuple([stride * size for stride in value.stride()])
            return OnDevice(value, value.data_ptr(), tuple(value.shape), strides, size, kind)
        if isinstance(value, cupy.ndarray):
            kind = _kind_of(value.dtype)
            if value.device.id != device.index or kind == Kind.ABSENT:
                return value
            device.join_cupy()
            return OnDevice(value, value.data.ptr, value.shape, value.strides, value.dtype.itemsize, kind)
        if _dlpack_device(value) == (_DLPACK_CUDA, device.index):
            # Its library may reuse the memory on a stream that we cannot see, so it is read before we return.
            view = cupy.from_dlpack(value)
            device.finish_on_exit(view)
            return self.locate(view)
        return value

    def integers(self, name: str, value: Any) -> Any:
        """Ids or env ids, as an `OnDevice` or as an int64 array on the host."""
        value = self.locate(value)
        if not isinstance(value, OnDevice):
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
        try:
            converted = inputs.convert(self._layout, tuple(located), shape, partial, skip=on_device)
        except (TypeError, ValueError):
            if WHERE not in on_device:
                raise
            # The bad value may be in a row that is skipped, and only the device knows.
            where = arrays.as_array("where", on_device[WHERE].array)
            return self.read((*located[:WHERE], where, *located[WHERE + 1 :]), shape, partial)

        keep: list[Any] = []
        described = [Input()] * len(values)
        staged = {}
        for column, value in enumerate(converted):
            items, target = self._items[column], self._targets[column]
            if column in on_device:
                value, stride = self._in_rows(value, shape)
                keep.append(value)
                lossy = (value.kind, target) in _LOSSY
                described[column] = Input(value.address, stride, items, value.kind, target, lossy)
            elif value is not None:
                staged[column] = value
            elif not partial and (default := self._defaults[column]) is not None:
                described[column] = Input(default, 0, items, target, target)

        call = Inputs(columns=len(values))
        if staged or len(values) > DIRECT_INPUTS:
            keep.append(self._stage(staged, described, call))
        call.direct[: min(len(values), DIRECT_INPUTS)] = described[:DIRECT_INPUTS]
        unchecked = any(
            column in (IDS, ENV_IDS, WHERE, PRIORITY) or described[column].lossy for column in on_device
        )
        return Call(by_value(call), unchecked, staged.get(WHERE), keep)

    def _in_rows(self, value: OnDevice, shape: Shape) -> tuple[OnDevice, int]:
        """`value` with each row contiguous and rows evenly spaced, and that spacing."""
        axes = [axis for axis in zip(value.shape, value.strides, strict=True) if axis[0] != 1]
        row_axes = len(arrays.squeezed(shape))
        spacing = axes[row_axes - 1][1] if row_axes else 0
        # Torch keeps its elements aligned. A CuPy view may not, and its copy then is.
        aligned = value.address % value.item_size == 0 and spacing % value.item_size == 0
        packed = _packed(axes[row_axes:], value.item_size) and _packed(axes[:row_axes], spacing)
        if 0 in value.shape or (aligned and packed):
            return value, spacing
        copy = value.array.detach().contiguous() if arrays.is_tensor(value.array) else value.array.copy()
        return self._in_rows(self.locate(copy), shape)

    def _stage(self, staged: dict[int, Array], described: list[Input], call: Inputs) -> Any:
        """Upload the host arrays, and the descriptions that do not fit the launch. Returns their block."""
        further = max(len(described) - DIRECT_INPUTS, 0)
        offsets = self._staging.offsets(
            [*(array.nbytes for array in staged.values()), further * ctypes.sizeof(Input)]
        )
        block = self._device.cupy.cuda.alloc(max(offsets[-1], 1))
        for column, offset in zip(staged, offsets, strict=False):
            size, target = self._layout.inputs[column].field.nbytes, self._targets[column]
            described[column] = Input(block.ptr + offset, size, self._items[column], target, target)
        table = np.frombuffer(b"".join(map(bytes, described[DIRECT_INPUTS:])), np.uint8)
        call.further = Span(block.ptr + offsets[-2], further)
        self._staging.upload(block.ptr, [*staged.values(), table], offsets)
        return block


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
