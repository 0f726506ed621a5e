"""Move the arrays of a batch to a device, in the library that suits them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbuf._delivery import to_jax
from fastbuf._util.extras import require
from fastbuf._util.options import brief
from fastbuf.arrays import is_tensor
from fastbuf.nesting import leaves_of


def mover(values: dict[str, object], device: object, non_blocking: bool) -> Callable[[Any], object]:
    """What `batch.to` does to each array."""
    if "jax" in sys.modules:
        jax = sys.modules["jax"]
        if any(isinstance(array, jax.Array) for array in leaves_of(values)):
            target = to_jax.find_device(jax, device)

            def put(array: object) -> object:
                with jax.enable_x64(True):  # so that float64 is not rounded
                    return jax.device_put(array, target) if isinstance(array, jax.Array) else array

            return put

    torch = sys.modules.get("torch") or require("torch", "batch.to")
    if not isinstance(device, (str, int, torch.device)):
        raise TypeError(
            f"batch.to takes a device such as 'cuda', but got {brief(device)}. A dtype would also round the "
            "ids: use batch.map(lambda x: x.half() if x.is_floating_point() else x)."
        )

    def move(array: Any) -> object:
        if not isinstance(array, torch.Tensor):
            on_host = isinstance(array, (np.ndarray, np.generic))
            array = torch.as_tensor(array, device="cpu") if on_host else torch.from_dlpack(array)
        return array.to(device, non_blocking=non_blocking)

    return move


def pinned(value: Any) -> object:
    """What `batch.pin_memory` does to each array."""
    return value.pin_memory() if is_tensor(value) and value.is_cpu else value
