"""A call inside `jax.jit`, as an ordered `io_callback`. JAX's quicker callbacks do not keep their order."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from fastbuf._core import tracing
from fastbuf._delivery import to_jax
from fastbuf._read import requests
from fastbuf._storage.layout import IDS
from fastbuf._traced.results import Result, cores_of, describe
from fastbuf._util.options import is_iterable
from fastbuf.arrays import Array, as_array, shape_of
from fastbuf.batch import Batch, batch_of, unconverted
from fastbuf.fields import dtype_name
from fastbuf.nesting import map_leaves


@functools.cache
def _keep_calls_in_their_loops() -> None:
    """To differentiate a `scan`, JAX moves what does not depend on the step out of it, callbacks too.

    They would run once, and out of order. Nothing public prevents or reveals that, so this turns that
    optimisation off for loops with ordered callbacks, in the way that JAX's source describes.
    """
    loops: Any = sys.modules.get("jax._src.lax.control_flow.loops")
    if (hoist := getattr(loops, "_scan_known_hoisting", None)) is None:
        return
    with jax.core.eval_context():
        ordered = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects

    def hoist_unless_ordered(body: Any, constants: Any, residuals: int) -> Any:
        if ordered <= body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals)

    loops._scan_known_hoisting = hoist_unless_ordered


def call(
    method: Callable[..., Any],
    owner: object,
    handle: tracing.Handle | None,
    values: dict[str, Any],
    options: dict[str, Any],
) -> object:
    if handle is None:
        raise RuntimeError(
            "The calls of a sharded buffer, or of a mix with one, cannot be traced. Make them outside."
        )
    if handle.varies:
        raise RuntimeError(tracing.VARIES)
    if not all(core.with_jax for core in cores_of(handle)):
        to_jax.refuse_tracing()
    if options and values["out"] is not None:
        raise ValueError("JAX arrays cannot be refilled. Leave out `out`.")
    _keep_calls_in_their_loops()
    options = {name: _fixed(option) for name, option in options.items()}
    with jax.ensure_compile_time_eval():  # under which a buffer does not refuse to plan
        results = describe(handle, method.__name__, options, values.get("env_ids") is not None)
    each = results.each(_shape_of(values[results.rows_from]) if results.rows_from else ())
    dtypes = [_dtype_of(result) for result in each]
    for core in cores_of(handle):
        core.lock.was_traced = True  # type: ignore[attr-defined]

    # JAX's arrays go to the callback. Other values stay on the host, where nothing rounds them.
    leaves, structure = jax.tree.flatten(values)
    places = sorted(
        [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)],
        key=lambda place: -leaves[place].dtype.itemsize,  # which keeps each aligned
    )
    packed = _packed([leaves[place] for place in places])
    specs = [(place, leaves[place].shape, leaves[place].dtype, leaves[place].weak_type) for place in places]
    constants = [None if isinstance(leaf, jax.Array) else _kept(leaf) for leaf in leaves]
    # JAX's caches may outlive the function, and must not keep the buffer's memory.
    weak_owner, weak_handle = weakref.ref(owner), weakref.ref(handle)
    has_short_ids = any(result.column == IDS for result in each) and not jax.config.jax_enable_x64

    def run(*data: jax.Array) -> list[Array]:
        if (buffer := weak_owner()) is None or (own := weak_handle()) is None:
            raise ReferenceError(
                "The buffer that this function was traced with is gone. Keep a reference to it."
            )
        if has_short_ids and own.mixer:
            tracing.id_stops(cores_of(own))
        given, block, offset = constants.copy(), np.asarray(data[0]) if data else None, 0
        for place, shape, dtype, is_number in specs:
            array = np.ndarray(shape, dtype, block, offset)
            given[place], offset = array.item() if is_number and not shape else array, offset + array.nbytes
        got = method(buffer, **jax.tree.unflatten(structure, given), **options)
        arrays = [unconverted(got, r.column) if isinstance(got, Batch) else got for r in each]
        return [_as_dtype(*triple) for triple in zip(arrays, each, dtypes, strict=True)]

    shapes = [jax.ShapeDtypeStruct(result.shape, dtype) for result, dtype in zip(each, dtypes, strict=True)]
    arrays = iter(io_callback(run, shapes, *packed, ordered=True))
    if results.batch is None:
        return next(arrays, None)
    return batch_of(map_leaves(lambda _: next(arrays), results.batch.names), options.get("time_major", False))


def _shape_of(ids: Any) -> tuple[int, ...]:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ids)):
        return tuple(jnp.asarray(ids).shape)
    return shape_of("ids", ids)


def _fixed(option: Any) -> object:
    """A copy, since every run reads it again, and must get the shapes that were traced."""
    if isinstance(option, Mapping):
        return {name: copy.deepcopy(requests.rereadable(part)) for name, part in option.items()}
    if is_iterable(option) and not isinstance(option, str | tuple):
        return requests.rereadable(iter(option))
    return copy.deepcopy(option)


def _kept(value: object) -> object:
    """As it is now, like any array that a traced function closes over."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _packed(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The bytes of all, since each argument of a callback costs as much as several adds."""
    flat = [jax.lax.stop_gradient(array).reshape(-1).view(jnp.uint8) for array in arrays]
    return [jnp.concatenate(flat)] if flat else []


def _dtype_of(result: Result) -> np.dtype[np.generic]:
    dtype = jnp.dtype(dtype_name(result.field))
    if dtype == np.float64 and not jax.config.jax_enable_x64:
        raise ValueError(
            "Inside a traced function, JAX would round this batch's float64 values. Call "
            "jax.config.update('jax_enable_x64', True), or leave them out with fields=[...]."
        )
    return jax.dtypes.canonicalize_dtype(dtype)  # type: ignore[no-any-return]


def _as_dtype(value: object, result: Result, dtype: np.dtype[np.generic]) -> Array:
    array = as_array("a result", value)
    if array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)  # bfloat16 comes as its bits
    return tracing.short_ids(array) if result.column == IDS else to_jax.narrowed(array)
