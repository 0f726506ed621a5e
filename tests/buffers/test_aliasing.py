"""One mutable array as both obs and next_obs is refused once it shows, and only then."""

import numpy as np
import pytest
from support import add_step, assert_same, held, make_replay

from fastbuf import Field
from fastbuf.parallel import Inbox

FORMS = {
    "array": (Field((2,)), lambda memory: memory),
    "view": (Field((2,)), lambda memory: memory[...]),
    "list": (Field((2,)), lambda memory: list(memory) if memory.ndim > 1 else memory),
    "dict": ({"state": Field((2,))}, lambda memory: {"state": memory}),
}


@pytest.fixture(params=["buffer", "inbox"])
def target_of(request):
    """What to add to, for a buffer."""
    inboxes = []

    def target(buffer):
        if request.param == "buffer":
            return buffer
        inboxes.append(Inbox(buffer))
        return inboxes[-1].writer(list(range(buffer.num_envs)) if buffer.num_envs else 0)

    yield target
    for inbox in inboxes:
        inbox.close()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_an_env_that_overwrites_its_observation_is_refused(backend, target_of, num_envs, dtype, form):
    (spec, wrap), shape = FORMS[form], () if num_envs is None else (num_envs,)
    buffer, memory = make_replay(backend, obs=spec, num_envs=num_envs), np.zeros((*shape, 2), dtype)
    target = target_of(buffer)

    def add():
        memory[...] += 1
        target.add(wrap(memory), np.zeros(shape), np.zeros(shape), wrap(memory), False)

    add()
    before = held(buffer)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"same array.*obs = obs\.copy\(\)"):
            add()
    assert_same(held(buffer), before)
    target.end_episode()
    add()


def refuses_the_second_step(target, wrap):
    memory = np.zeros(2, np.float32)
    add_step(target, wrap(memory), wrap(memory))
    memory += 1
    with pytest.raises(ValueError, match="same array"):
        add_step(target, wrap(memory), wrap(memory))


@pytest.mark.parametrize(("call", "form"), [("extend", "view"), ("extend", "dict"), ("add", "dict")])
def test_earlier_steps_do_not_delay_the_refusal(backend, target_of, call, form):
    spec, wrap = FORMS[form]
    target, rows = target_of(make_replay(backend, 999, spec)), (1,) if call == "extend" else ()
    for t in range(140):
        obs, next_obs = (wrap(np.full((*rows, 2), value)) for value in (t, t + 1))
        getattr(target, call)(obs, np.zeros(rows), np.zeros(rows), next_obs, False)
    refuses_the_second_step(target, wrap)


def test_steps_from_an_inbox_do_not_delay_the_refusal(backend):
    buffer, steps = make_replay(backend, 999, Field((2,))), np.arange(141.0)[:, None].repeat(2, 1)
    with Inbox(buffer) as inbox:
        inbox.writer(0).extend(steps[:-1], np.zeros(140), np.zeros(140), steps[1:], False)
        inbox.drain()
    refuses_the_second_step(buffer, FORMS["view"][1])


def test_a_tensor_and_an_array_of_one_memory_are_the_same(backend, torch):
    buffer, memory = make_replay(backend, obs=Field((2,))), np.zeros(2, np.float32)
    add_step(buffer, torch.from_numpy(memory), memory)
    memory += 1
    with pytest.raises(ValueError, match="same array"):
        add_step(buffer, torch.from_numpy(memory), memory)


def test_it_is_refused_however_late_it_starts_and_on_the_gpu(cupy):
    buffer, memory = make_replay("cupy", 999, Field((2,)), output="cupy"), cupy.zeros(2)
    steps = np.arange(1001.0)[:, None].repeat(2, 1)
    buffer.extend(steps[:-1], np.zeros(1000), np.zeros(1000), steps[1:], False)
    add_step(buffer, memory, memory)
    memory.set(np.ones(2))
    with pytest.raises(ValueError, match="same array"):
        add_step(buffer, memory, memory)
    assert buffer.stats()["added"] == 1001


@pytest.mark.parametrize("env_id", [1, None])
def test_one_array_of_steps_as_both_is_refused_whole(backend, target_of, env_id):
    buffer, shape = make_replay(backend, obs=Field((2,)), num_envs=2), (3,) if env_id else (3, 2)
    target, obs = target_of(buffer), np.random.default_rng(0).random((*shape, 2))
    with pytest.raises(ValueError, match="same array"):
        target.extend(obs, np.zeros(shape), np.zeros(shape), obs, False, env_id=env_id)
    assert len(buffer) == 0
    target.extend(obs, np.zeros(shape), np.zeros(shape), obs, False, has_next=False, env_id=env_id)


def test_cached_arrays_and_a_shared_goal_are_ordinary(backend, target_of):
    one_hot, goal = list(np.eye(3, dtype=np.float32)), np.zeros(3)
    grid, reacher = (
        make_replay(backend, obs=Field(3)),
        make_replay(backend, obs={"x": Field(3), "goal": Field(3)}),
    )
    targets = target_of(grid), target_of(reacher)
    for here, there, ends in [(0, 0, 0), (0, 1, 0), (1, 1, 0), (1, 1, 1), (2, 2, 0), (2, 0, 0), (0, 0, 0)]:
        add_step(targets[0], one_hot[here], one_hot[there], terminated=bool(ends))
        goal += 1
        obs, next_obs = ({"x": one_hot[state].copy(), "goal": goal} for state in (here, there))
        add_step(targets[1], obs, next_obs, terminated=bool(ends))
    assert len(grid) == len(reacher) == (7 if targets[0] is grid else 0)


@pytest.mark.parametrize("nested", [False, True])
def test_the_argument_order_of_td7_is_named(backend, nested):
    obs = {"x": np.zeros(3)} if nested else np.zeros(3)
    buffer = make_replay(backend, obs={"x": Field(3)} if nested else Field(3))
    with pytest.raises(ValueError, match=r"add\(obs, action, reward, next_obs, terminated\)"):
        buffer.add(obs, 0, obs.copy(), 1.0, False)
