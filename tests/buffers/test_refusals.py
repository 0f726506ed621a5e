"""A bad call raises an error that names what is wrong, and leaves the buffer exactly as it was."""

import functools

import numpy as np
import pytest
from support import assert_same, held, host, make_buffer, make_replay, proportional

from fastbuf import Field

WRONG_TYPE = (TypeError, ValueError)
OBS = {"pixels": Field((2, 2), "uint8"), "state": (Field(), Field((), "int32"))}


def observation(t):
    pixels = np.array([[t, t], [t + 1, t + 1]], np.uint8)
    return {"pixels": np.stack([pixels] * 3), "state": (np.full(3, t, np.float32), np.full(3, t, np.int32))}


def step(t, **changes):
    """Return the arguments for step t of three envs. A change to `...` leaves that argument out."""
    arguments = {
        "obs": observation(t),
        "action": np.arange(3),
        "reward": np.ones(3, np.float32),
        "next_obs": observation(t + 1),
        "terminated": np.zeros(3, bool),
        "cost": np.zeros(3, np.float32),
        **changes,
    }
    return {name: value for name, value in arguments.items() if value is not ...}


def busy_replay(backend):
    """Return a full buffer, with every option on and open episodes, that holds ids 2 to 8."""
    buffer = make_replay(
        backend,
        7,
        OBS,
        extras={"cost": Field()},
        num_envs=3,
        frame_stack={"pixels": 2},
        n_step=3,
        priority=proportional(beta_increment=0.125),
    )
    for t in range(3):
        buffer.add(**step(t), priority=[1, 2, 3])
    return buffer


def busy_buffer(backend):
    buffer = make_buffer(backend, 3, {"x": Field((2,)), "count": Field((), "uint8")})
    buffer.extend(x=np.arange(8).reshape(4, 2), count=np.arange(4))
    return buffer


def present_and_future(buffer):
    """Return all that can be seen of a buffer, now and after its next step and draw."""
    now = {"held": held(buffer), "stats": buffer.stats()}
    if "obs" in now["held"]:
        buffer.add(**step(3))
        now["priorities"] = host(buffer.priorities(buffer.ids()))
    else:
        buffer.add(x=[0, 0], count=0)
    return {**now, "draw": host(buffer.sample(32)), "held later": held(buffer)}


@functools.cache
def never_called(build, backend):
    return present_and_future(build(backend))


@pytest.fixture
def refused(backend):
    """Check that a call on a new buffer raises, and that the buffer then acts like one never called."""

    def check(build, call, error, match):
        buffer = build(backend)
        with pytest.raises(error, match=match):
            call(buffer)
        assert_same(present_and_future(buffer), never_called(build, backend))

    return check


def next_obs(**changes):
    return {"next_obs": {**observation(4), **changes}}


# Where it can be, the fault is in the last row, so that a check made while writing comes too late.
BAD_STEPS = {
    "one reward for three envs": ({"reward": np.ones(1, np.float32)}, ValueError, "reward"),
    "a scalar reward": ({"reward": 1.0}, ValueError, "reward"),
    "too many rewards": ({"reward": np.ones(4, np.float32)}, ValueError, "reward"),
    "a square of rewards": ({"reward": np.ones((3, 3), np.float32)}, ValueError, "reward"),
    "ragged rewards": ({"reward": [1, 2, [3, 4]]}, ValueError, "reward"),
    "text rewards": ({"reward": ["1", "2", "3"]}, WRONG_TYPE, "reward"),
    "None among rewards": ({"reward": [1, 2, None]}, WRONG_TYPE, "reward"),
    "None as reward": ({"reward": None}, WRONG_TYPE, "reward"),
    "complex rewards": ({"reward": np.full(3, 1j)}, WRONG_TYPE, "reward"),
    "a dict for a leaf": ({"reward": {"a": np.ones(3)}}, WRONG_TYPE, "reward"),
    "a fractional action": ({"action": [0, 1, 0.5]}, ValueError, "action"),
    "a flag of 2": ({"terminated": [0, 1, 2]}, ValueError, "terminated"),
    "a scalar flag of 0.5": ({"truncated": 0.5}, ValueError, "truncated"),
    "a 0-d flag": ({"terminated": np.array(False)}, ValueError, "terminated"),
    "one flag for three envs": ({"truncated": [False]}, ValueError, "truncated"),
    "None as terminated": ({"terminated": None}, WRONG_TYPE, "terminated"),
    "the right size in the wrong shape": (next_obs(pixels=np.zeros((3, 4), np.uint8)), ValueError, "pixels"),
    "envs last": (next_obs(pixels=np.zeros((2, 2, 3), np.uint8)), ValueError, "next_obs.*pixels"),
    "pixels out of range": (next_obs(pixels=np.arange(245, 257).reshape(3, 2, 2)), ValueError, "pixels"),
    "a short tuple": (next_obs(state=(np.zeros(3),)), ValueError, "state"),
    "a long tuple": (next_obs(state=(np.zeros(3),) * 3), ValueError, "state"),
    "an unknown leaf": (next_obs(sound=np.zeros(3)), ValueError, "sound"),
    "a missing leaf": ({"next_obs": {"pixels": observation(4)["pixels"]}}, ValueError, "state"),
    "an array for a dict": ({"next_obs": np.zeros((3, 6))}, WRONG_TYPE, "next_obs"),
    "a missing extra": ({"cost": ...}, ValueError, "cost"),
    "an unknown extra": ({"done": np.zeros(3)}, ValueError, "done"),
    "a misspelt extra": ({"cost": ..., "cots": np.zeros(3)}, ValueError, "cots"),
    "a NaN priority": ({"priority": [50, 50, np.nan]}, ValueError, "priorit"),
    "an infinite priority": ({"priority": -np.inf}, ValueError, "priorit"),
    "a priority that could overflow the total": ({"priority": [50, 50, 1e308]}, ValueError, "priorit"),
    "too few priorities": ({"priority": [50, 50]}, ValueError, "priorit"),
    "a 0-d priority": ({"priority": np.array(50.0)}, ValueError, "priorit"),
}


@pytest.mark.parametrize("method", ["add", "extend"])
@pytest.mark.parametrize(("changes", "error", "match"), BAD_STEPS.values(), ids=BAD_STEPS)
def test_a_bad_step(refused, method, changes, error, match):
    refused(busy_replay, lambda buffer: getattr(buffer, method)(**step(3, **changes)), error, match)


BAD_REPLAY_CALLS = {
    "an env id too large": (lambda b: b.add(**step(3), env_ids=[0, 1, 3]), ValueError, "env_ids"),
    "a negative env id": (lambda b: b.add(**step(3), env_ids=[0, 1, -1]), ValueError, "env_ids"),
    "an env id past 32 bits": (lambda b: b.add(**step(3), env_ids=[0, 1, 2**32 + 2]), ValueError, "env_ids"),
    "a repeated env id": (lambda b: b.add(**step(3), env_ids=[0, 1, 0]), ValueError, "env_ids"),
    "fractional env ids": (lambda b: b.add(**step(3), env_ids=[0, 1, 2.5]), WRONG_TYPE, "env_ids"),
    "more rows than env ids": (lambda b: b.add(**step(3), env_ids=[0, 1]), ValueError, r"\(3,.*\(2,"),
    "a short where": (lambda b: b.add(**step(3), where=[True, False]), ValueError, "where"),
    "a 0-d where": (lambda b: b.add(**step(3), where=np.array(True)), ValueError, "where"),
    "indices as where": (lambda b: b.add(**step(3), where=[0, 1, 2]), ValueError, "where"),
    "a bad row that where keeps": (
        lambda b: b.add(**step(3, action=[0, 0, 0.5]), where=[True, False, True]),
        ValueError,
        "action",
    ),
    "extend an unknown env": (lambda b: b.extend(**step(3), env_id=3), ValueError, "env_id"),
    "extend a negative env": (lambda b: b.extend(**step(3), env_id=-1), ValueError, "env_id"),
    "end an unknown env": (lambda b: b.end_episode([0, 3]), ValueError, "env_ids"),
    "end a negative env": (lambda b: b.end_episode([0, -1]), ValueError, "env_ids"),
    "update obs": (lambda b: b.update([6, 7, 8], obs=observation(0)), ValueError, "obs"),
    "update next_obs": (lambda b: b.update([6, 7, 8], next_obs=observation(0)), ValueError, "next_obs"),
    "update terminated": (lambda b: b.update([8], reward=[9], terminated=[True]), ValueError, "terminated"),
    "update truncated": (lambda b: b.update([8], truncated=[True]), ValueError, "truncated"),
    "update discount": (lambda b: b.update([8], discount=[0.5]), ValueError, "discount"),
    "update with one bad field": (lambda b: b.update([8], reward=[9], action=[0.5]), ValueError, "action"),
    "update with a scalar": (lambda b: b.update([7, 8], reward=9.0), ValueError, "reward"),
    "update an unissued id": (lambda b: b.update([0, 8, 9], reward=[9, 9, 9]), IndexError, "9"),
    "prioritize an unissued id": (lambda b: b.update_priorities([0, 8, 9], 50), IndexError, "9"),
    "prioritize id -2": (lambda b: b.update_priorities([8, -2], 50), IndexError, "-2"),
    "a NaN priority": (lambda b: b.update_priorities([0, 7, 8], [50, 50, np.nan]), ValueError, "priorit"),
    "an infinite priority": (lambda b: b.update_priorities([7, 8], [50, np.inf]), ValueError, "priorit"),
    "an overflowing priority": (lambda b: b.update_priorities([7, 8], [50, 1e308]), ValueError, "priorit"),
    "a square of priorities": (
        lambda b: b.update_priorities([5, 6, 7, 8], np.ones((4, 4))),
        ValueError,
        "priorit",
    ),
    "one priority for two ids": (lambda b: b.update_priorities([7, 8], [50]), ValueError, "priorit"),
    "None as priorities": (lambda b: b.update_priorities([7, 8], None), WRONG_TYPE, "priorit"),
    "swapped arguments": (lambda b: b.update_priorities([2.5, 3.5], [7, 8]), WRONG_TYPE, "ids"),
    "the priority of an evicted id": (lambda b: b.priorities([8, 1]), IndexError, "1"),
    "the priority of an unissued id": (lambda b: b.priorities([9]), IndexError, "9"),
    "a negative beta": (lambda b: b.sample(4, beta=-0.1), ValueError, "beta"),
    "a NaN beta": (lambda b: b.sample(4, beta=np.nan), ValueError, "beta"),
    "text as beta": (lambda b: b.sample(4, beta="high"), WRONG_TYPE, "beta"),
    "a prioritized batch of 0": (lambda b: b.sample(0), ValueError, "batch_size"),
    "get 0 steps": (lambda b: b.get([8], n_step=0), ValueError, "n_step"),
    "set n_step to 0": (lambda b: setattr(b, "n_step", 0), ValueError, "n_step"),
    "set n_step to 1.5": (lambda b: setattr(b, "n_step", 1.5), WRONG_TYPE, "n_step"),
    "set gamma above 1": (lambda b: setattr(b, "gamma", 1.5), ValueError, "gamma"),
    "set gamma to NaN": (lambda b: setattr(b, "gamma", np.nan), ValueError, "gamma"),
}


@pytest.mark.parametrize(("call", "error", "match"), BAD_REPLAY_CALLS.values(), ids=BAD_REPLAY_CALLS)
def test_a_bad_call_on_a_replay_buffer(refused, call, error, match):
    refused(busy_replay, call, error, match)


BAD_BUFFER_CALLS = {
    "a missing field": (lambda b: b.add(x=[1, 2]), ValueError, "count"),
    "no fields": (lambda b: b.extend(), ValueError, "x"),
    "an unknown field": (lambda b: b.add(x=[1, 2], count=1, colour=3), ValueError, "colour"),
    "a scalar for a vector": (lambda b: b.add(x=1, count=1), ValueError, "x"),
    "many records to add": (lambda b: b.add(x=np.ones((2, 2)), count=[1, 1]), ValueError, "x"),
    "uneven columns": (lambda b: b.extend(x=np.ones((3, 2)), count=[1, 1]), ValueError, "count"),
    "scalars to extend": (lambda b: b.extend(x=1, count=1), ValueError, "x"),
    "a bad row that would be evicted at once": (
        lambda b: b.extend(x=np.ones((5, 2)), count=[300, 1, 1, 1, 1]),
        ValueError,
        "count",
    ),
    "update an unknown field": (lambda b: b.update([3], count=[9], colour=[1]), ValueError, "colour"),
    "get an evicted id": (lambda b: b.get([3, 0]), IndexError, "0"),
    "get an unissued id": (lambda b: b.get([3, 4]), IndexError, "4"),
    "get the padding id": (lambda b: b.get([-1]), IndexError, "-1"),
    "get the smallest int64": (lambda b: b.get([-(2**63)]), IndexError, "id"),
    "get an id past 32 bits": (lambda b: b.get([2**32 + 3]), IndexError, str(2**32 + 3)),
    "get an id past 64 bits": (lambda b: b.get([2**64 + 3]), (IndexError, *WRONG_TYPE), "id"),
    "update an id that wraps to -1": (
        lambda b: b.update(np.array([2**64 - 1], np.uint64), count=[9]),
        (IndexError, ValueError),
        "id",
    ),
    "float ids": (lambda b: b.get([1.5]), WRONG_TYPE, "ids"),
    "a mask as ids": (lambda b: b.get(np.array([True, True, True])), WRONG_TYPE, "ids"),
    "None as ids": (lambda b: b.get(None), WRONG_TYPE, "ids"),
    "a batch of 0": (lambda b: b.sample(0), ValueError, "batch_size"),
    "a negative batch": (lambda b: b.sample(-1), ValueError, "batch_size"),
    "a fractional batch": (lambda b: b.sample(2.5), WRONG_TYPE, "batch_size"),
    "text as batch size": (lambda b: b.sample("4"), WRONG_TYPE, "batch_size"),
    "a batch that cannot fit": (lambda b: b.sample(2**62), (MemoryError, ValueError), None),
    "an epoch in batches of 0": (lambda b: b.epoch(0), ValueError, "batch_size"),
    "add with a priority": (lambda b: b.add(x=[1, 2], count=1, priority=2), ValueError, "Prioritized"),
    "extend with a priority": (
        lambda b: b.extend(x=[[1, 2]], count=[1], priority=2),
        ValueError,
        "Prioritized",
    ),
    "set priorities": (lambda b: b.update_priorities([3], [2]), ValueError, "Prioritized"),
    "read priorities": (lambda b: b.priorities([3]), ValueError, "Prioritized"),
}


@pytest.mark.parametrize(("call", "error", "match"), BAD_BUFFER_CALLS.values(), ids=BAD_BUFFER_CALLS)
def test_a_bad_call_on_a_uniform_buffer(refused, call, error, match):
    refused(busy_buffer, call, error, match)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", np.int8(-1)),
        ("int8", np.uint8(128)),
        ("int32", 0.5),
        ("int32", np.float32(2**31)),
        ("int64", np.nan),
        ("int64", np.inf),
        ("int64", 2.0**63),
        ("int64", 2**63),
        ("int64", 10**30),
        ("uint64", -1),
        ("uint64", 2.0**64),
        ("bool", 2),
        ("bool", np.nan),
    ],
)
def test_a_cast_that_would_change_the_value(backend, dtype, value):
    buffer = make_buffer(backend, fields={"count": Field((), dtype)})
    for form in [value, np.array(value)]:
        with pytest.raises(ValueError, match="count"):
            buffer.add(count=form)
    assert len(buffer) == 0


def test_a_message_says_what_came_and_what_was_expected(backend):
    buffer = make_buffer(backend, fields={"image": Field((5, 7), "uint8")})
    with pytest.raises(ValueError, match=r"(?s)(?=.*image)(?=.*\(7, 5\))(?=.*\(5, 7\))"):
        buffer.add(image=np.zeros((7, 5)))
    with pytest.raises(ValueError, match=r"(?s)(?=.*image)(?=.*300)(?=.*uint8)"):
        buffer.add(image=np.full((5, 7), 300))
    with pytest.raises(ValueError, match=r"(?s)(?=.*imgae)(?=.*image)"):
        buffer.add(imgae=np.zeros((5, 7)))
