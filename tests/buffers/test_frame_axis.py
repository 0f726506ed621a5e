"""Channels-last stacks of every width. The random programs cover what is done with them."""

import copy
import pickle

import pytest
from support import assert_same, held, make_replay
from videos import filled, frames_of, steps_of

import fastbuf
from fastbuf import BufferWarning, Field
from fastbuf._core import core_of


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


def lasts(buffer):
    return [framing.last for framing in core_of(buffer).layout.framings]


def test_an_axis_of_exactly_k_wins_the_first_before_the_last():
    shapes = [(84, 84, 4), (10, 10, 4), (4, 84, 4), (12, 84, 84), (84, 84, 8)]
    buffer = make_replay("numba", 8, tuple(Field(shape, "uint8") for shape in shapes), frame_stack=4)
    assert lasts(buffer) == [True, True, False, False, False]


def test_channels_last_stacks_share_frames_by_default(backend):
    steps = steps_of(frames_of(60, (8, 8, 1)), axis=-1)
    buffer = filled(steps, backend=backend)
    for each in (buffer, fastbuf.load_dataset(buffer.to_dict(), frame_stack=4, output="numpy")):
        assert_same(held(each)["obs"], steps["obs"])
        assert each.stats()["unshifted"] == 0


@pytest.mark.parametrize(
    ("axis", "expected"), [(0, [False, False]), ({"a": 0}, [False, True]), (None, [True, True])]
)
def test_stored_buffers_keep_their_axis(axis, expected, tmp_path):
    buffer = make_replay("numba", 8, dict.fromkeys("ab", Field((8, 8, 4))), frame_stack=4, frame_axis=axis)
    buffer.save(tmp_path / "file")
    copies = [fastbuf.load(tmp_path / "file"), pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)]
    assert [lasts(each) for each in (buffer, *copies)] == [expected] * 4


def test_mistakes_name_the_option():
    with pytest.raises(ValueError, match="Pass frame_axis=-1"):
        make_replay("numba", 8, Field((10, 10, 8), "uint8"), frame_stack=4)
    with pytest.raises(ValueError, match="Pass frame_axis=0"):
        make_replay("numba", 8, Field((4, 10, 10), "uint8"), frame_stack=4, frame_axis=-1)
    with pytest.raises(ValueError, match="0 for first, -1 for last"):
        make_replay("numba", 8, Field((10, 10, 4), "uint8"), frame_stack=4, frame_axis=2)
    with pytest.warns(BufferWarning, match="frame_axis=-1"):
        filled(steps_of(frames_of(60, (8, 8, 2)), axis=-1))
