"""A batch as a `TensorDict`, under TorchRL's key names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf._delivery import derived
from fastbuf._util.extras import require
from fastbuf.arrays import Shape, is_tensor
from fastbuf.nesting import leaves_of
from fastbuf.ragged import Packed

if TYPE_CHECKING:
    from torch import Tensor

    from fastbuf.batch import Batch

Key = tuple[str, ...]

_RENAMED: dict[str, Key] = {
    "ids": ("index",),
    "weight": ("priority_weight",),
    "steps": ("steps_to_next_obs",),
    "is_first": ("is_init",),
    "valid": ("collector", "mask"),
    "reward": ("next", "reward"),
    "terminated": ("next", "terminated"),
    "truncated": ("next", "truncated"),
}
_WITH_LAST_AXIS = ("reward", "terminated", "truncated", "steps", "is_first")
_FOR_EACH_DRAW = ("weight", "lengths", "source")
_OBSERVATIONS: dict[str, Key] = {"obs": (), "next_obs": ("next",)}


def to_tensordict(batch: "Batch", time_major: bool) -> Any:
    """See `Batch.to_tensordict`."""
    tensordict = require("tensordict", "to_tensordict", "tensordict")
    shape = tuple(batch.ids.shape)
    entries: dict[Key, Tensor] = {}
    for name, value in batch.items():
        if any(isinstance(leaf, Packed) for leaf in leaves_of(value)):
            raise ValueError(
                f"{name} varies in length, and a TensorDict holds tensors with a row for each draw. Put "
                "value.padded()[0] in its place, or delete it from the batch."
            )
        if any(tuple(getattr(leaf, "shape", ()))[: len(shape)] != shape for leaf in leaves_of(value)):
            _check_for_each_draw(name, value, shape, time_major)
    for name, value in batch.items():
        key = _RENAMED.get(name, (name,))
        if name in _OBSERVATIONS:
            key = _OBSERVATIONS[name] + (() if isinstance(value, dict) else ("observation",))
        for leaf_key, tensor in _leaves(key, value):
            if name in _FOR_EACH_DRAW and tensor.ndim < len(shape):
                tensor = tensor.unsqueeze(-2 if time_major and tensor.ndim else -1).expand(shape)
            if name in _WITH_LAST_AXIS and tensor.shape == shape:
                tensor = tensor[..., None]
            _put(entries, leaf_key, tensor, name)
    if _RENAMED["terminated"] in entries:
        _put_endings(entries, batch, shape)
    device = _tensor(batch.weight).device
    return tensordict.TensorDict(entries, batch_size=shape, device=device)


def _put_endings(entries: dict[Key, "Tensor"], batch: "Batch", shape: Shape) -> None:
    """TorchRL's losses discount by themselves, so only `terminated` keeps them from a placeholder."""
    # Without `has_next`, a placeholder shows only by its discount of 0.
    mark = "has_next" if "has_next" in batch else "discount"
    given = {name: batch[name] for name in ("terminated", "truncated", mark, "valid") if name in batch}
    flags = {name: x for name, x in given.items() if getattr(x, "shape", ()) == batch.terminated.shape}
    if len(set(map(type, flags.values()))) > 1 or _is_jax(batch.terminated):
        flags = {name: _tensor(value) for name, value in flags.items()}

    def stops() -> Any:
        if mark not in flags:
            return flags["terminated"] != 0
        unknown = flags[mark] == 0
        return (flags["terminated"] != 0) | (unknown & (flags["valid"] != 0) if "valid" in flags else unknown)

    functions = {}
    if mark in flags:
        del entries[_RENAMED["terminated"]]
        functions["terminated"] = stops
    if "truncated" in flags:
        functions["done"] = lambda: stops() | (flags["truncated"] != 0)
    with import_module("torch").inference_mode(False):  # or a refill outside that mode could not write
        for name, function in functions.items():
            flag = _tensor(derived.kept_up(flags["terminated"], function))
            _put(entries, ("next", name), flag[..., None] if flag.shape == shape else flag, "terminated")


def _check_for_each_draw(name: str, value: Any, shape: Shape, time_major: bool) -> None:
    """A sequence's one weight, length or source is repeated along its steps."""
    draws = shape[:-2] + shape[-1:] if time_major and len(shape) > 1 else shape[:-1]
    if name not in _FOR_EACH_DRAW or tuple(value.shape) != draws:
        raise ValueError(
            f"A TensorDict has one batch size, {shape} here, which {name} does not start with. Sample "
            "without last_obs and lengths for fields, and delete what was added in another shape."
        )


def _leaves(key: Key, value: object) -> list[tuple[Key, "Tensor"]]:
    if not isinstance(value, dict | tuple):
        return [(key, _tensor(value))]
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for name, part in parts for leaf in _leaves((*key, str(name)), part)]


def _tensor(array: object) -> "Tensor":
    torch = import_module("torch")
    if is_tensor(array):
        return array
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    tensor = torch.from_dlpack(array)
    return tensor.clone() if _is_jax(array) else tensor  # JAX's must not change


def _is_jax(array: object) -> bool:
    return type(array).__module__.startswith("jax")


def _put(entries: dict[Key, "Tensor"], key: Key, tensor: "Tensor", name: str) -> None:
    for other in entries:
        if key[: len(other)] == other[: len(key)]:
            raise ValueError(
                f"{name} and another field would both go under the key {min(key, other, key=len)}. Rename "
                "one of them when the buffer is made."
            )
    entries[key] = tensor
