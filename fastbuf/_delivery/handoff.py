"""What every way of handing batches to the caller shares."""

import math
from collections.abc import Callable
from typing import Any

from fastbuf._delivery import derived, to_jax
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import IDS
from fastbuf._util.extras import require
from fastbuf.arrays import Array, Shape, as_array
from fastbuf.batch import Batch, BatchMaker
from fastbuf.batch import Wrap as Wrap

OUTPUTS = ("torch", "numpy", "jax", "cupy")


class Handoff:
    """Makes the batches of one buffer. A subclass says what the data behind a batch is."""

    def __init__(self, layout: BatchLayout, output: str, device: Any) -> None:
        self._layout, self._output, names = layout, output, layout.names
        self.device = to_jax.name_of(device)
        self._torch: Any = import_output("torch") if output == "torch" else None
        self._keys: dict[str | int, int] = {column: column for column in range(len(layout.fields))}
        self._keys |= {name: column for name, column in names.items() if type(column) is int}
        own = self._wrapper()
        if output == "jax":
            self._to_jax = to_jax.converter(to_jax.find_device(import_output("jax"), device))
        wrap = _jax_wrapper(own, self._to_jax) if output == "jax" else own
        self._halves = {c for c, field in enumerate(layout.fields) if field.bfloat16 and layout.narrow}
        if self._halves and output in ("torch", "jax"):
            wrap = _bfloat16_wrapper(wrap, self._halves, output)
        time_major = layout.window and layout.window.time_major
        form = (type(self), output, self.device, names, layout.fields, time_major)
        self._maker = BatchMaker(names, wrap, form, output != "jax", bool(time_major), own)
        self.batch: Callable[[Any, Shape], Any] = self._maker.make

    def _wrapper(self) -> Wrap:
        """A function from a batch's data and shape, and a column, to that column's array for the caller.

        It must not refer to `self`: a batch would keep that alive, and with it any memory that it holds.
        """
        raise NotImplementedError

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        """Where a column of a batch lies."""
        raise NotImplementedError

    def send(self, array: Array) -> Any:
        """An array of its own on the host, such as a `Ragged` has, for the caller."""
        if self._output == "jax":
            return self._to_jax(array)
        if self._torch is None:
            return array
        with self._torch.inference_mode(False):
            return self._torch.from_numpy(array).to(self.device)

    def data_of(self, out: Any, shape: Shape) -> Any:
        """The data behind an earlier batch, if that can be refilled in this shape."""
        if self._output == "jax":
            raise ValueError("JAX arrays cannot be refilled. Leave out `out`.")
        data, had, _ = self._maker.contents(out)
        if had != shape:
            raise ValueError(f"out has shape {had}, but this call's is {shape}. Pass a batch that size.")
        return data

    def refilled(self, out: Batch) -> Batch:
        """Make a batch show the new contents of its data, whatever the caller has done to it."""
        data, shape, wrapped = self._maker.contents(out)
        if self._torch and wrapped:
            for key, tensor in list(wrapped.items()):
                if tensor.data_ptr() != self._address(data, shape, self._keys[key]):  # as by `share_memory_`
                    del wrapped[key]
            # A graph that saved the old values must raise, not use the new ones.
            self._torch.autograd.graph.increment_version(tuple(wrapped.values()))
        self._maker.reset(out)
        if derived.watched and (column := self._keys.get("terminated")) is not None:
            size = math.prod(shape) * self._layout.fields[column].nbytes
            derived.refresh(self._address(data, shape, column), size)
        return out


def _jax_wrapper(wrap: Wrap, convert: Callable[[Any], Any]) -> Wrap:
    """Ids stay NumPy, because JAX would cut them to 32 bits."""

    def wrap_for_jax(data: Any, shape: Shape, column: int) -> Any:
        array = wrap(data, shape, column)
        return as_array("ids", array) if column == IDS else convert(array)

    return wrap_for_jax


def _bfloat16_wrapper(wrap: Wrap, columns: set[int], output: str) -> Wrap:
    """These columns hold the bits of bfloat16."""
    library = import_output(output)

    def wrap_halves(data: Any, shape: Shape, column: int) -> Any:
        array = wrap(data, shape, column)
        if column not in columns:
            return array
        with library.inference_mode(False) if output == "torch" else library.ensure_compile_time_eval():
            return array.view(library.bfloat16 if output == "torch" else library.numpy.bfloat16)

    return wrap_halves


def is_host(device: Any) -> bool:
    return to_jax.name_of(device) in ("cpu", "cpu:0")


def import_output(output: str) -> Any:
    extras = ["jax"] if output == "jax" else []  # torch is no extra
    return require(output, f"output={output!r}", *extras, otherwise="Or pass output='numpy'.")


def from_capsule(torch: Any) -> Any:
    """`torch.from_dlpack`, which spends a quarter of its time finding out that it was given a capsule."""
    return getattr(torch._C, "_from_dlpack", torch.from_dlpack)


def capsule_reader(torch: Any) -> Callable[[Any], Any]:
    """A function from a DLPack capsule to a tensor that autograd may use."""
    read = from_capsule(torch)
    in_inference_mode = torch.is_inference_mode_enabled

    def to_tensor(capsule: Any) -> Any:
        if in_inference_mode():  # where a field is first read must not decide whether autograd may use it
            with torch.inference_mode(False):
                return read(capsule)
        return read(capsule)

    return to_tensor
