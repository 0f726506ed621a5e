"""Cut a `(T, num_envs, ...)` block of steps into the T calls of `add` that it stands for."""

from collections.abc import Iterator

from fastbuf import arrays
from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Columns
from fastbuf._util import options


def as_adds(
    layout: Layout, values: Columns, first: int, envs: int | None, on_gpu: bool = False
) -> tuple[tuple[int, int], Iterator[Columns]]:
    """`(T, num_envs)`, and each call's values. All are checked first. `on_gpu` keeps arrays there."""
    if envs is None:
        raise ValueError(
            "env_id=None takes a block with an env axis. Make the buffer with num_envs=..., or leave env_id "
            "out."
        )
    given = zip(layout.inputs[first:], values[first:], strict=True)
    lengths = (arrays.shape_of(column.name, value) for column, value in given if value is not None)
    if not (leading := next(lengths, ())):
        raise ValueError(
            f"extend with env_id=None takes arrays of shape (T, {envs}, ...). Use add for one step."
        )
    shape = (leading[0], envs)
    options.whole("the number of rows", shape[0] * envs, 0)
    resident = {column for column, value in enumerate(values) if on_gpu and arrays.is_on_gpu(value)}
    for column in resident:
        expected = layout.inputs[column]
        arrays.check_shape(expected.name, tuple(values[column].shape), shape + expected.field.shape)
    converted = inputs.convert(layout, values, shape, skip=resident)
    block = [
        value if value is None or tuple(value.shape) == whole else value.reshape(whole)
        for value, whole in zip(
            converted, (shape + column.field.shape for column in layout.inputs), strict=True
        )
    ]
    return shape, (tuple([None if value is None else value[t] for value in block]) for t in range(shape[0]))
