"""Hand batches over: on the device without a copy, or on the host after one."""

from typing import Any

import numpy as np

from fastbuf._delivery.gpus import cupy_viewer
from fastbuf._delivery.handoff import Handoff, Wrap, capsule_reader
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import IDS
from fastbuf._util.caches import BoundedCache
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.columns import BatchColumns, Geometry
from fastbuf.backends.cuda.session import Session
from fastbuf.batch import Batch


class FromDevice(Handoff):
    """Every method needs the device to be current."""

    def __init__(self, layout: BatchLayout, output: str, session: Session, device: str | None = None) -> None:
        self._session, self._scratch = session, session.scratch
        self.columns = BatchColumns(session, layout)
        self._geometries: BoundedCache[Geometry] = BoundedCache()
        super().__init__(layout, output, device or f"cuda:{session.device.index}")

    def geometry(self, shape: Shape) -> Geometry:
        return self._geometries.get(shape) or self._geometries.keep(shape, self._new_geometry(shape))

    def _new_geometry(self, shape: Shape) -> Geometry:
        return Geometry(self.columns, shape)

    def take(self, geometry: Geometry, out: Batch | None) -> tuple[Any, int]:
        """A block to gather a batch into, and its address."""
        raise NotImplementedError

    def deliver(self, block: Any, geometry: Geometry, out: Batch | None) -> Batch:
        """The batch for a block that `take` gave, and that kernels have been launched to fill."""
        return self.batch(block, geometry.shape) if out is None else self.refilled(out)


class DeviceToTorch(FromDevice):
    """The data of a batch is one block from torch's allocator, with its geometry's views."""

    def __init__(self, layout: BatchLayout, output: str, session: Session) -> None:
        super().__init__(layout, output, session)
        torch = self._torch
        with torch.inference_mode(False):  # so that autograd may use a field wherever it was first read
            self._empties = [
                torch.empty(0, dtype=getattr(torch, field.dtype.name), device=self.device)
                for field in layout.fields
            ]

    def _new_geometry(self, shape: Shape) -> Geometry:
        geometry, layout = super()._new_geometry(shape), self._layout
        geometry.views = [
            (
                self._empties[column],
                layout.offset(shape, column) // field.dtype.itemsize,
                layout.shape_of(shape, column),
            )
            for column, field in enumerate(layout.fields)
        ]
        return geometry

    def _wrapper(self) -> Wrap:
        def to_tensor(data: Any, shape: Shape, column: int) -> Any:
            empty, offset, shape = data[1][column]
            # Unlike a view it has its own version counter, so changing one field spoils no other's graph.
            return empty.data.set_(data[0], offset, shape)

        return to_tensor

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data[0].data_ptr()) + self._layout.offset(shape, column)

    def take(self, geometry: Geometry, out: Batch | None) -> tuple[Any, int]:
        if out is None:
            block, address = self._scratch.block(geometry.nbytes)
            return (block.untyped_storage(), geometry.views), address
        data = self.data_of(out, geometry.shape)
        self._scratch.retain(data)
        return data, data[0].data_ptr()


class DeviceToCupy(FromDevice):
    """The data of a batch is one block from CuPy's pool. JAX takes its arrays from CuPy's."""

    def _wrapper(self) -> Wrap:
        return cupy_viewer(self._session.device.cupy, self._layout)

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ptr) + self._layout.offset(shape, column)

    def take(self, geometry: Geometry, out: Batch | None) -> tuple[Any, int]:
        block = self._scratch.block(geometry.nbytes)[0] if out is None else self.data_of(out, geometry.shape)
        self._scratch.retain(block)
        return block, block.ptr

    def deliver(self, block: Any, geometry: Geometry, out: Batch | None) -> Batch:
        if self._output == "jax":
            # CuPy orders an export after the stream that is current when a field is read, which may be
            # another one, or on another GPU.
            self._session.device.stream.synchronize()
        return super().deliver(block, geometry, out)


class RawDeviceArrays(DeviceToCupy):
    """Gives each column's array, for the package's own use."""

    def deliver(self, block: Any, geometry: Geometry, out: Batch | None) -> Any:
        device, view = self._session.device, self._wrapper()
        if device.torch:  # the block is torch's, so CuPy gets one of its own
            own = self._scratch.result((geometry.nbytes,), np.dtype(np.uint8)).data
            device.copy(own.ptr, block.data_ptr(), geometry.nbytes, "DeviceToDevice")
            self._session.run([])
            block = own
        return [view(block, geometry.shape, column) for column in range(len(self._layout.fields))]

    def take(self, geometry: Geometry, out: Batch | None) -> tuple[Any, int]:
        return self._scratch.block(geometry.nbytes)


class Download(FromDevice):
    """The data of a batch is a copy of its block on the host."""

    def __init__(self, layout: BatchLayout, output: str, session: Session) -> None:
        super().__init__(layout, output, session, "cpu")

    def _wrapper(self) -> Wrap:
        view = self._layout.view
        if self._torch is None:
            return view
        to_tensor = capsule_reader(self._torch)
        return lambda data, shape, column: to_tensor(view(data, shape, column).__dlpack__())

    def _address(self, data: Array, shape: Shape, column: int) -> int:
        return data.ctypes.data + self._layout.offset(shape, column)

    def take(self, geometry: Geometry, out: Batch | None) -> tuple[Any, int]:
        if out is not None:
            self.data_of(out, geometry.shape)
        block, address = self._scratch.block(geometry.nbytes)
        return (block, address), address

    def deliver(self, block: Any, geometry: Geometry, out: Batch | None) -> Any:
        layout, shape, device = self._layout, geometry.shape, self._session.device
        data = np.empty(layout.offset(shape, -1), np.uint8)
        device.copy(data.ctypes.data, block[1], data.nbytes, "DeviceToHost")
        device.stream.synchronize()
        if (layout.view(data, shape, IDS) < 0).any():
            self._session.check()  # the host has waited anyway, so the error need not be late
        if layout.target != "caller":
            return tuple([layout.view(data, shape, column) for column in range(len(layout.fields))])
        if out is not None:
            self.data_of(out, shape)[:] = data
        return super().deliver(data, geometry, out)
