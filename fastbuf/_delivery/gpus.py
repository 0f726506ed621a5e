"""Find CuPy and a GPU, and view a batch there. Either backend may deliver CuPy arrays."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fastbuf._delivery.to_jax import name_of
from fastbuf._storage.batches import BatchLayout
from fastbuf._util.extras import require
from fastbuf.arrays import Shape

CPU_WORKS = "backend='numba' works without a GPU."


def import_cupy() -> Any:
    return require("cupy", "Using a GPU", "cuda12", "cuda13", otherwise=f"Match the driver. {CPU_WORKS}")


def device_index(cupy: ModuleType, device: object) -> int:
    """The GPU that `device` names: "cuda:1", 1 or a torch or CuPy device. Otherwise the current one."""
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(f"CuPy found no usable NVIDIA driver or GPU ({error}). {CPU_WORKS}") from error
    if count == 0:
        raise RuntimeError(f"CuPy found no GPU. {CPU_WORKS}")
    name = f"cuda:{device.id}" if isinstance(device, cupy.cuda.Device) else name_of(device)
    if name in ("None", "cuda", "cpu", "cpu:0"):
        return int(runtime.getDevice())
    match = re.fullmatch(r"(?:cuda:|gpu:)?([0-9]+)", name)
    if not match or int(match[1]) >= count:
        raise ValueError(
            f"device must be 'cpu', 'cuda' or 'cuda:0' to 'cuda:{count - 1}', but got {device!r}"
        )
    return int(match[1])


def cupy_viewer(cupy: ModuleType, layout: BatchLayout) -> Callable[[Any, Shape, int], Any]:
    """A function from a batch's block and shape, and a column, to that column as a CuPy array."""

    def to_cupy(block: Any, shape: Shape, column: int) -> object:
        dtype = layout.fields[column].dtype
        return cupy.ndarray(layout.shape_of(shape, column), dtype, block + layout.offset(shape, column))

    return to_cupy
