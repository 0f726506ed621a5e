"""The slow path of a call: convert its inputs to what any backend takes, or explain what is wrong."""

import math
from collections.abc import Container

import numpy as np

from fastbuf import arrays, nesting
from fastbuf._storage import varying
from fastbuf._storage.batches import Window
from fastbuf._storage.layout import ENV_IDS, FIRST_FIELD, PRIORITY, WHERE, ColumnSpec, Layout
from fastbuf._storage.protocol import Columns, Pick
from fastbuf._util import options
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import FEW_ELEMENTS, Array, Shape
from fastbuf.errors import EmptyBufferError
from fastbuf.fields import Field, cast_for

SMALLER_BUFFER = "Lower the capacity, store smaller dtypes (uint8 for pixels), or use frame_stack."

NEW_REWARDS = ColumnSpec("the result of reward_fn", Field())
NEW_ENDINGS = ColumnSpec("the result of terminated_fn", Field((), "bool"))

_FEW_ROWS = 4096
_FEWER_ROWS = "Pass fewer at a time."

_INT64 = np.dtype(np.int64)
_PLAIN = {type(None), bool, int, float, *np.sctypeDict.values()}


def unwrap(inputs: Columns, most: float = FEW_ELEMENTS) -> Columns:
    """Tensors, lists and strided arrays as plain arrays, unchecked. Often that is all a store needs.

    A copy of more than `most` elements is left to `convert`, which looks at the shape first.
    """
    try:
        return tuple([value if type(value) in _PLAIN else arrays.contiguous(value, most) for value in inputs])
    except Exception:
        return inputs  # `convert` will say why


def convert(
    layout: Layout, inputs: Columns, shape: Shape, partial: bool = False, skip: Container[int] = ()
) -> Columns:
    """Check the inputs for rows of `shape`, and return them as contiguous arrays with one axis of rows.

    Ids pass through, as do the columns in `skip`. Only a `partial` call may leave out required fields.
    """
    converted = list(inputs)
    given = [value is not None and column not in skip for column, value in enumerate(inputs)]
    active = None
    if given[WHERE]:
        active = converted[WHERE] = convert_one(layout.inputs[WHERE], inputs[WHERE], shape, None)
        inputs = tuple([_without_skipped(c, v, active) for c, v in zip(layout.inputs, inputs, strict=False)])
    if math.prod(shape) > _FEW_ROWS:
        _check_bulk([(layout.inputs[c], inputs[c]) for c in range(WHERE, len(inputs)) if given[c]], shape)
    if given[ENV_IDS]:
        envs = converted[ENV_IDS] = read_integers("env_ids", inputs[ENV_IDS]).reshape(-1)
        check_envs(envs if active is None else envs[active], layout.envs, distinct=True)
    if inputs[PRIORITY] is not None and layout.priority is None:
        raise not_prioritized("priority=")
    if given[PRIORITY] and layout.priority:
        priorities = convert_one(layout.inputs[PRIORITY], inputs[PRIORITY], shape, active)
        _check_priorities(priorities if active is None else priorities[active], layout.priority.limit)
        converted[PRIORITY] = priorities
    for index in range(FIRST_FIELD, len(inputs)):
        column = layout.inputs[index]
        if given[index]:
            converted[index] = convert_one(column, inputs[index], shape, active)
        elif inputs[index] is None and column.field.default is None and not partial:
            raise nesting.missing(column.name)
    return tuple(converted)


def convert_varying(layout: Layout, inputs: Columns, shape: Shape) -> Columns:
    """As `convert`, for only the values of varying length that are given."""
    converted, where = list(inputs), inputs[WHERE]
    active = None if where is None else convert_one(layout.inputs[WHERE], where, shape)
    for column in layout.varying:
        if inputs[column] is not None:
            converted[column] = convert_one(layout.inputs[column], inputs[column], shape, active)
    return tuple(converted)


def leading_shape(column: ColumnSpec, value: object, axes: int) -> Shape:
    """The shape of an input, or for values of varying length just that of so many axes of rows."""
    return (
        varying.leading_shape(value, axes) if column.field.stands_for else arrays.shape_of(column.name, value)
    )


def _without_skipped(column: ColumnSpec, value: object, active: Array) -> object:
    """A list of rows may hold anything for those that are skipped, as Gymnasium's `final_obs` holds None."""
    if column.field.stands_for:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.shape == active.shape:
        value = list(value)
    if not isinstance(value, list | tuple) or len(value) != len(active):
        return value
    filler = value[active.argmax()] if active.any() else np.zeros(column.field.shape, column.field.dtype)
    return [row if wanted else filler for row, wanted in zip(value, active, strict=True)]


def _check_bulk(given: list[tuple[ColumnSpec, object]], shape: Shape) -> None:
    """Before the first of many rows is copied: all the shapes, and that all the copies fit in memory."""
    row_bytes = _INT64.itemsize
    for column, value in given:
        field = column.field
        if not (field.stands_for or _serves_all(column, value)):
            arrays.check_shape(column.name, arrays.shape_of(column.name, value), shape + field.shape)
        if not (isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype == field.dtype):
            row_bytes += field.nbytes
    rows = math.prod(shape)
    check_fits(f"Converting {rows:,} rows", rows * row_bytes, _FEWER_ROWS)


def _serves_all(column: ColumnSpec, value: object) -> bool:
    return column.broadcast and isinstance(value, int | float | np.generic)


def convert_one(column: ColumnSpec, value: object, shape: Shape, active: Array | None = None) -> Array:
    """One input, checked and converted. `active` is a mask of the rows whose values count."""
    field, rows = column.field, math.prod(shape)
    if field.stands_for:
        return varying.encode(field.stands_for, column.name, value, shape, active)
    if type(value) not in _PLAIN and math.prod(given := arrays.shape_of(column.name, value)) > FEW_ELEMENTS:
        arrays.check_shape(column.name, given, shape + field.shape)
    array = arrays.as_array(column.name, value)
    if _serves_all(column, value):
        array = np.full(rows, array)
    elif rows or array.shape != (0,):  # an empty list cannot show the shape of its rows
        arrays.check_shape(column.name, array.shape, shape + field.shape)
    array = array.reshape((rows, *field.shape))
    return cast_for(field, column.name, array, active)


def leading_length(layout: Layout, inputs: Columns, first: int) -> int:
    """The number of rows in an `extend`: the leading axis of the first input given from column `first` on."""
    shape: Shape = inputs[first].shape if type(inputs[first]) is np.ndarray else ()
    if shape and shape[0] <= _FEW_ROWS and shape[1:] == layout.inputs[first].field.shape:
        return shape[0]  # the usual case, in fewer steps
    for column in range(first, len(inputs)):
        name, value = layout.inputs[column].name, inputs[column]
        if value is None:
            continue
        shape = leading_shape(layout.inputs[column], value, 1)
        if not shape:
            raise ValueError(
                f"extend takes rows along a leading axis, but {name} is a scalar. Use add for one."
            )
        if len(shape) > 1 + len(layout.inputs[column].field.shape):
            _refuse_block(layout, layout.inputs[column], shape)
        if shape[0] > _FEW_ROWS:
            _check_count(f"rows in {name}", shape[0])
        return shape[0]
    raise ValueError("extend needs at least one field, to know how many rows to add")


def _refuse_block(layout: Layout, column: ColumnSpec, shape: Shape) -> None:
    """Explain rows that come along two axes, as a vector env's rollout does."""
    steps, envs, inner = shape[0], shape[1], column.field.shape
    if envs < 2 or arrays.squeezed(shape[2:]) != arrays.squeezed(inner):
        return
    if not layout.envs:
        fix = f"Merge its first two axes, with reshape{(-1, *inner)}"
    elif layout.envs == steps != envs and steps > 1:
        fix = "For steps of all envs, put time first with swapaxes(0, 1), and pass env_id=None"
    elif layout.envs == envs:
        fix = "For steps of all envs, pass env_id=None"
    else:
        fix = f"For steps of all envs, make the buffer with num_envs={envs}, and pass env_id=None"
    raise ValueError(
        f"{column.name} has shape {shape}, but {(steps, *inner)} is expected: extend takes rows along one "
        f"axis. {fix}."
    )


def _check_count(what: str, count: int) -> None:
    """Refuse more rows than a call may have, or so many that their ids would not fit in memory."""
    options.whole(f"the number of {what}", count, 0)
    check_fits(f"A call with {count:,} {what}", count * _INT64.itemsize, _FEWER_ROWS)


def check_ids_shape(name: str, shape: Shape) -> None:
    """Refuse ids that are too many, whatever they are."""
    if len(shape) > 1:
        arrays.check_axes(name, shape)
    if (count := math.prod(shape)) > _FEW_ROWS:
        _check_count(name, count)


def read_integers(name: str, value: object) -> Array:
    """Ids or env ids as a contiguous int64 array. Floats and masks are mistakes, whatever their values."""
    array = arrays.as_array(name, value)
    if array.ndim > 1 or array.size > _FEW_ROWS:
        check_ids_shape(name, array.shape)
    if array.dtype is _INT64 and array.flags.c_contiguous:
        return array
    if array.size and array.dtype.kind not in "iuO":
        raise not_integers(name, array.dtype)
    if array.dtype.kind == "O" and any(isinstance(item, float | np.floating) for item in array.flat):
        raise not_integers(name, "floats")
    if array.dtype.kind in "uO" and array.size and not -(2**63) <= array.min() <= int(array.max()) < 2**63:
        raise IndexError(f"{name} holds a number beyond int64, which names nothing in this buffer.")
    return arrays.cast(name, array, _INT64)


def _outside(numbers: Array, start: int, stop: int) -> int | None:
    """One of the numbers that is not in this range. Unlike a mask, the search takes no memory."""
    if numbers.size:
        for number in (int(numbers.max()), int(numbers.min())):
            if not start <= number < stop:
                return number
    return None


def not_integers(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} must be integers, but got {dtype}. Pass the ids themselves, not a mask.")


def check_envs(envs: Array, count: int, distinct: bool) -> None:
    if (outside := _outside(envs, 0, count)) is not None:
        raise ValueError(f"env_ids holds {outside}, but this buffer has envs 0 to {count - 1}. See num_envs.")
    if distinct and envs.size and (counts := np.bincount(envs)).max() > 1:
        raise ValueError(
            f"env_ids names env {counts.argmax()} more than once. Pass each env at most once in a call, or "
            "use extend for consecutive steps of one env."
        )


def read_envs(layout: Layout, env_ids: object, where: object) -> Array:
    """The envs that `end_episode` names. None stands for all, and for no mask."""
    envs = np.arange(layout.envs) if env_ids is None else read_integers("env_ids", env_ids)
    if where is not None:
        envs = envs.reshape(-1)[convert_one(layout.inputs[WHERE], where, envs.shape)]
    check_envs(envs, layout.envs, distinct=False)
    return envs.reshape(-1)


def check_issued(ids: Array, held: range) -> None:
    """Refuse ids that this buffer never gave out. The padding id -1 passes."""
    if (unknown := _outside(ids, -1, held.stop)) is not None:
        issued = f"ids 0 to {held.stop - 1}" if held.stop else "no ids yet"
        raise IndexError(f"id {unknown} was never issued: the buffer has given out {issued}. Pass batch.ids.")


def check_held(ids: Array, held: range) -> None:
    if (absent := _outside(ids, held.start, held.stop)) is not None:
        holds = f"ids {held.start} to {held.stop - 1}" if held else "nothing"
        fix = (
            "It is the id of padding and skipped rows: leave those out, as in ids[ids >= 0], or for zeros "
            "pass pad=True to get"
            if absent == -1
            else "Pass ids from buffer.ids()"
        )
        raise IndexError(f"id {absent} is not held: the buffer holds {holds}. {fix}.")


def nothing_to_draw(held: range) -> EmptyBufferError:
    if held:
        return EmptyBufferError(
            "Every record has priority 0, so none can be drawn. Set one, or use an eps above 0."
        )
    return EmptyBufferError("The buffer is empty. Add to it before sampling.")


def no_window(held: range, window: Window) -> EmptyBufferError:
    if not held:
        return nothing_to_draw(held)
    if window.rule and window.rule.steps == 1:
        return EmptyBufferError(
            f"No step{_on_stride(window)} can be drawn. Add more steps, or lower the stride."
        )
    within, others = ("env", "'pad'") if window.boundary == "cross" else ("episode", "'pad' or 'cross'")
    ended = ", or a termination," * (window.boundary == "absorb")
    return EmptyBufferError(
        f"No {within} has {window.length:,} steps{ended} stored from a start{_on_stride(window)} that can be "
        f"drawn. Add more steps, lower the length, or pass boundary={others}."
    )


def not_a_start(id_: object, window: Window) -> ValueError:
    options = f"{window.length}, boundary={window.boundary!r}"
    if window.stride > 1:
        options += f", stride={window.stride}"
        return ValueError(f"{id_} is not a start that counts. Choose among buffer.starts({options}).")
    within = "env" if window.boundary == "cross" else "episode"
    ended = ", or fewer that terminate it" * (window.boundary == "absorb")
    return ValueError(
        f"{id_} does not start {window.length:,} stored steps of one {within}{ended}. Choose among "
        f"buffer.starts({options}), or pass boundary='pad'."
    )


def _on_stride(window: Window) -> str:
    return f" whose timestep is a multiple of {window.stride:,}" * (window.stride > 1)


def no_priorities() -> TypeError:
    return TypeError("priorities must be a number, or an array in the shape of ids, but got None")


def empty_part(number: int) -> EmptyBufferError:
    return EmptyBufferError(f"Part {number} of the mix is empty. Add to it, or sample the others.")


def nothing_to_pick(
    held: range, window: Window | None, shape: Shape, how: Pick, env: object
) -> EmptyBufferError:
    """`env` is the one that had nothing, if `how` names envs and that is known."""
    if not held:
        return nothing_to_draw(held)
    what = f"start of {window.length:,} steps{_on_stride(window)}" if window else "row"
    if how.distinct:
        cause, fix = f"The buffer has fewer than {shape[-1]:,} choices of a {what}", "or draw fewer"
    elif how.per_env or how.env_ids is not None:
        cause, fix = f"{'An env' if env is None else f'Env {env}'} has no {what}", "of that env"
    elif how.newest:
        cause, fix = f"The newest {how.newest:,} rows hold no {what}", "or raise newest"
    else:
        cause, fix = f"The buffer has no {what}", "or lower the length"
    return EmptyBufferError(f"{cause}. Add more steps {fix}.")


def _check_priorities(priorities: Array, limit: float) -> None:
    bad = priorities[~(np.abs(priorities) <= limit)]
    if bad.size:
        raise ValueError(
            f"priority must be finite, and at most {limit:.3g} in size, but got {bad[0]}. Check the loss for "
            "divergence, or clip it."
        )


def not_prioritized(what: str) -> ValueError:
    return ValueError(f"{what} needs a prioritized buffer. Make it with priority=fastbuf.Prioritized().")
