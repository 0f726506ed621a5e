"""Masks over envs, as NumPy arrays or, where `gpu` names a torch device, as tensors that stay on it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from fastbuf.arrays import is_tensor
from fastbuf.integrations.gymnasium.values import Mask, arrays_in, to_numpy, unless_empty

if TYPE_CHECKING:
    from torch import Tensor, device

Gpu: TypeAlias = "device | None"
AnyMask: TypeAlias = "Mask | Tensor"
Verdict: TypeAlias = "bool | Tensor"  # a scalar on the GPU where reading it would take a wait


def is_cuda_tensor(value: Any) -> TypeGuard[Tensor]:
    return type(value) is not np.ndarray and is_tensor(value) and bool(value.is_cuda)


def mask_of(flags: Any, count: int, gpu: Gpu) -> AnyMask:
    """A new mask of the values that are not 0. A scalar stands for all envs."""
    on_gpu = gpu is not None and is_cuda_tensor(flags)
    mask = (flags if on_gpu else to_numpy(flags)).reshape(-1) != 0
    if len(mask) != count:
        if len(mask) != 1:
            raise ValueError(f"the env returned {len(mask)} flags for {count} envs. Return one for each env")
        mask = mask.expand(count) if on_gpu else mask.repeat(count)
    if gpu is None:
        return mask
    if not on_gpu:  # an upload from pageable memory would wait
        mask = sys.modules["torch"].from_numpy(mask).pin_memory()
    return mask.to(gpu, non_blocking=not on_gpu)


def mask_at(name: str, indices: object, count: int, gpu: Gpu) -> AnyMask:
    """The mask of the envs that `indices` would select as an index."""
    if gpu is not None and is_cuda_tensor(indices):
        torch = sys.modules["torch"]
        if indices.dtype is torch.bool:
            return mask_of(indices, count, gpu)
        mask = indices.new_zeros(count, dtype=torch.bool)
        return mask.index_fill_(0, indices.reshape(-1).long(), True).to(gpu)
    mask = np.zeros(count, bool)
    index: Any = indices if isinstance(indices, slice) else to_numpy(indices).reshape(-1)
    try:
        mask[index if np.size(index) else []] = True
    except IndexError as error:
        raise ValueError(f"{name}: {error}. Pass integers from 0 to {count - 1}") from None
    return mask_of(mask, count, gpu)


def unless_known_empty(mask: AnyMask) -> AnyMask | None:
    """None for a mask on the host that marks no env. Whether one on a GPU does would take a wait."""
    return unless_empty(mask) if type(mask) is np.ndarray else mask


def differ(a: Any, b: Any, gpu: Gpu = None) -> Verdict:
    """Whether two nested values differ. NaN equals NaN."""
    if type(a) is type(b) is np.ndarray:  # spares the usual case the slow checks for Mapping
        return _arrays_differ(a, b, None)
    if isinstance(a, Mapping) and isinstance(b, Mapping) and set(a.keys()) == set(b.keys()):
        pairs = [(part, b[key]) for key, part in a.items()]
    elif isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b):
        pairs = list(zip(a, b, strict=True))
    else:
        return isinstance(a, Mapping | tuple) or isinstance(b, Mapping | tuple) or _arrays_differ(a, b, gpu)
    found: Verdict = False
    for pair in pairs:
        if found is not True:
            found = found | differ(*pair, gpu)
    return found


def _arrays_differ(a: object, b: object, gpu: Gpu) -> Verdict:
    if gpu is not None and is_cuda_tensor(a) and is_cuda_tensor(b):
        return a.shape != b.shape or a.device != b.device or changed_rows(a, b, 1, gpu)[0]
    a, b = to_numpy(a), to_numpy(b)
    return not np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def changed_rows(before: object, after: object, count: int, gpu: Gpu) -> AnyMask:
    """The mask of the envs whose rows differ in two nested values of the same shapes."""
    rows = []
    for a, b in zip(arrays_in(before), arrays_in(after), strict=True):
        if gpu is None or not (is_cuda_tensor(a) and is_cuda_tensor(b)):
            a, b = to_numpy(a), to_numpy(b)
        changed = (a != b) & ((a == a) | (b == b))  # NaN stays NaN
        rows.append(mask_of(changed.reshape(count, -1).any(1), count, gpu))
    return reduce(operator.or_, rows)


def select(mask: AnyMask, chosen: Any, other: Any) -> Any:
    """A new nested value like `other`, with the rows of `chosen` that `mask` marks."""
    if isinstance(other, Mapping):
        return {key: select(mask, chosen[key], part) for key, part in other.items()}
    if isinstance(other, tuple):
        return tuple(select(mask, *parts) for parts in zip(chosen, other, strict=True))
    if is_tensor(other):
        torch = sys.modules["torch"]
        rows = mask_of(mask, len(mask), other.device if other.is_cuda else None)
        rows = rows if other.is_cuda else torch.from_numpy(rows).to(other.device)
        chosen = chosen.detach() if is_tensor(chosen) else torch.as_tensor(to_numpy(chosen))
        chosen = chosen.to(other.device, other.dtype).reshape(other.shape)
        return torch.where(rows.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)
    merged, rows = to_numpy(other).copy(), to_numpy(mask)
    merged[rows] = to_numpy(chosen).reshape(merged.shape)[rows]
    return merged
