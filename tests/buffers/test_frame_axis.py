"""Channels-last stacks of every width. The random programs cover what is done with them."""

import pytest
from support import assert_same, held, make_replay
from videos import filled, frames_of, steps_of

from fastbuf import BufferWarning, Field


@pytest.mark.parametrize(
    ("shape", "depth"),
    [
        ((9, 7, 1), 4),
        ((5, 7, 3), 3),
        ((3, 1), 5),
        ((17, 2), 2),
        ((4, 27), 2),
        ((2, 300), 2),
        ((2, 1), 70),
        ((3, 1), 40),
        ((1, 3), 2),
    ],
)
def test_stacks_come_back_as_they_went_in(backend, shape, depth):
    steps = steps_of(frames_of(2 * depth + 30, shape, noisy=1.0), depth, -1, episode=12)
    buffer = filled(steps, backend=backend, depth=depth, frame_axis=-1)
    for name in ("obs", "next_obs"):
        assert_same(held(buffer)[name], steps[name])
    assert buffer.stats()["unshifted"] == 0


def test_they_cost_what_channels_first_stacks_do(backend):
    frames = frames_of(1100 if backend == "numba" else 40, (84, 84, 1))
    first = filled(steps_of(frames[..., 0], episode=500), backend=backend)
    last = filled(steps_of(frames, axis=-1, episode=500), backend=backend, frame_axis=-1)
    assert last.nbytes < 1.03 * first.nbytes


def test_mistakes_name_the_option():
    with pytest.raises(ValueError, match="Pass frame_axis=-1"):
        make_replay("numba", 8, Field((10, 10, 4), "uint8"), frame_stack=4)
    with pytest.raises(ValueError, match="Pass frame_axis=0"):
        make_replay("numba", 8, Field((4, 10, 10), "uint8"), frame_stack=4, frame_axis=-1)
    with pytest.raises(ValueError, match="0 for first, -1 for last"):
        make_replay("numba", 8, Field((10, 10, 4), "uint8"), frame_stack=4, frame_axis=2)
    with pytest.warns(BufferWarning, match="frame_axis=-1"):
        filled(steps_of(frames_of(60, (8, 8, 1)), axis=-1))
