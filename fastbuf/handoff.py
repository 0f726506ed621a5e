"""Hand a backend's arrays to the caller as torch tensors or NumPy arrays, without a copy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbuf import options
from fastbuf.backends.layout import IDS, Layout
from fastbuf.backends.protocol import Columns
from fastbuf.batch import Batch, LazyBatch, lazy_batch_class


class Handoff:
    """Makes the batches of one buffer. `columns` gives each name's column, or nested columns."""

    def __init__(self, layout: Layout, columns: dict[str, Any], output: str, device: Any) -> None:
        options.choice("output", output, ("torch", "numpy"))
        if device is not None and str(device).partition(":")[0] != "cpu":
            raise ValueError(f"device must be None or 'cpu', but got {device!r}")
        self._torch = _import_torch() if output == "torch" else None
        self.batch = lazy_batch_class(columns, _to_tensor(self._torch) if self._torch else np.ndarray.view)
        self._form = self.batch._form = (output, columns, layout.outputs)  # type: ignore[attr-defined]

    def arrays_of(self, out: Any, rows: int) -> Columns:
        """The arrays behind an earlier batch, if it can be refilled with `rows` draws."""
        if type(out) is not self.batch and not (isinstance(out, LazyBatch) and out._form == self._form):
            got = (
                "a batch with other fields, or a slice or copy"
                if isinstance(out, Batch)
                else type(out).__name__
            )
            raise ValueError(f"out must be a batch that this buffer's sample returned, but got {got}")
        arrays: Columns = out._arrays
        if arrays[IDS].shape != (rows,):
            raise ValueError(
                f"out has shape {arrays[IDS].shape}, but batch_size is {rows}. Pass a batch of that size, or none."
            )
        return arrays

    def refilled(self, out: LazyBatch) -> Batch:
        """Make a batch show the new contents of its arrays, whatever the caller has done to it."""
        out.__dict__.clear()  # drops values that were assigned over the fields
        if self._torch and (wrapped := out._wrapped):
            addresses = getattr(out, "_addresses", None)
            if addresses is None:
                addresses = out._addresses = [array.ctypes.data for array in out._arrays]
            for column, tensor in list(wrapped.items()):
                if tensor.data_ptr() != addresses[column]:  # moved, by `share_memory_` for one
                    del wrapped[column]
                else:  # so that a graph which saved the old values raises, and does not use the new ones
                    self._torch.autograd.graph.increment_version(tensor)
        return out


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError("output='torch' needs PyTorch. Install torch, or pass output='numpy'.") from error
    return torch


def _to_tensor(torch: Any) -> Callable[[Any], Any]:
    # The public function spends a quarter of its time finding out that it was given a capsule.
    from_capsule = getattr(torch._C, "_from_dlpack", torch.from_dlpack)
    in_inference_mode = torch.is_inference_mode_enabled

    def to_tensor(array: Any) -> Any:
        if in_inference_mode():  # where a field is first read must not decide whether autograd may use it
            with torch.inference_mode(False):
                return from_capsule(array.__dlpack__())
        return from_capsule(array.__dlpack__())

    return to_tensor
