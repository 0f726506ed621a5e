"""An inbox with real actor processes, which start in every way and die at the worst moments."""

import gc
import multiprocessing
import os
import sys
import time
from pathlib import Path

import inbox_actors as actors
import numpy as np
import pytest
from support import held, listed, make_replay, proportional

from fastbuf import Field
from fastbuf.parallel import Inbox, InboxClosedError

METHODS = multiprocessing.get_all_start_methods()
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning"),
]
needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def start():
    started = []

    def start(target, *arguments, method="fork"):
        process = multiprocessing.get_context(method).Process(target=target, args=arguments)
        process.start()
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.join()


def new_buffer(backend="numba", capacity=4096):
    return make_replay(
        backend, capacity, Field((actors.WIDTH,)), num_envs=3, n_step=3, priority=proportional()
    )


def receive(pipe):
    assert pipe.poll(60)
    return pipe.recv()


def whole_steps(buffer, env=0):
    """The times of an env's stored steps, in order, each checked for being in one piece."""
    rows = held(buffer, n_step=1)
    times = rows["reward"]
    assert (rows["obs"] == times[:, None]).all()
    assert (rows["next_obs"] == times[:, None] + 1).all()
    assert listed(buffer.priorities(buffer.ids())) == listed(times + 0.5)
    return listed(times[rows["action"] == env])


def drain_until(inbox, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        inbox.drain()
        time.sleep(0.0005)


@pytest.mark.parametrize("method", METHODS)
def test_actors_feed_a_learner_that_samples(backend, method, start):
    buffer, (ours, theirs) = new_buffer(backend), multiprocessing.Pipe()
    envs = [0, 2] if backend == "numba" else [2]
    with Inbox(buffer, ring_size=32, samples_per_insert=1, slack=64, timeout=60) as inbox:
        for env in envs:
            start(actors.send_and_report, inbox.writer(env_ids=[env]), 200, theirs, method=method)
        moved = 0
        while inbox.live_writers:
            moved += inbox.drain()
            batch = buffer.sample(32)
            assert (batch.next_obs == batch.obs + batch.steps[:, None]).all()
        assert moved + inbox.drain() == 200 * len(envs)
    for env in envs:
        assert whole_steps(buffer, env) == list(range(200))
        error, loaded = receive(ours)
        assert error.startswith("obs has shape (3,), but (1, 512) is expected")
        assert method == "fork" or not loaded  # a forked child has whatever its parent had
    assert buffer.stats()["episodes"] == len(envs)


@needs_fork
def test_a_writer_may_travel_to_a_process_that_is_already_running():
    buffer = new_buffer()
    with multiprocessing.get_context("fork").Pool(1) as pool, Inbox(buffer) as inbox:
        for times in ([0, 1], [2]):
            pool.apply(actors.send, (inbox.writer(0), times))
    assert whole_steps(buffer) == [0, 1, 2]


@needs_fork
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_actor_loses_nothing_and_its_replacement_starts_an_episode(method, start):
    buffer = new_buffer()
    with Inbox(buffer) as inbox:
        kept = inbox.writer(0)  # the learner's copy must not count as alive
        start(actors.send_and_die, kept, [0, 1, 2], method=method).join()
        start(actors.send_and_die, inbox.writer(0), [3, 4]).join()
        assert inbox.drain() == 5
    assert whole_steps(buffer) == [0, 1, 2, 3, 4]
    assert listed(held(buffer)["steps"]) == [3, 2, 1, 2, 1]


@needs_fork
def test_an_actor_that_dies_inside_add_leaves_no_half_step(start):
    buffer = new_buffer()
    with Inbox(buffer) as inbox:
        actor = start(actors.die_half_way, inbox.writer(0))
        actor.join()
        assert actor.exitcode == -9
        assert inbox.drain() == 2
    assert whole_steps(buffer) == [0, 1]


@needs_fork
@pytest.mark.parametrize("kills", [8, pytest.param(80, marks=pytest.mark.soak)])
def test_actors_killed_at_random_moments_block_nobody_and_lose_nothing(kills, start):
    rng = np.random.default_rng(0)
    for _ in range(kills // 4):
        buffer, counts = new_buffer(capacity=50_000), [multiprocessing.RawValue("q") for _ in range(2)]
        with Inbox(buffer, ring_size=16) as inbox:
            start(actors.send_for_ever, inbox.writer(1), counts[1])
            for _ in range(4):
                first = counts[0].value = len(whole_steps(buffer))
                actor = start(actors.send_for_ever, inbox.writer(0), counts[0], first)
                goal = first + rng.integers(1, 60)
                drain_until(inbox, lambda: counts[0].value >= goal)  # noqa: B023
                inbox.drain()
                actor.kill()
                actor.join()
                inbox.drain()
                assert len(whole_steps(buffer)) - counts[0].value in (0, 1)
            goal = counts[1].value + 20
            drain_until(inbox, lambda: counts[1].value >= goal)  # noqa: B023
        for env in (0, 1):
            assert whole_steps(buffer, env) == list(range(len(whole_steps(buffer, env))))
        assert buffer.stats()["episodes"] == 5


@needs_fork
@pytest.mark.parametrize("closes", [4, pytest.param(40, marks=pytest.mark.soak)])
def test_closing_under_a_running_actor_stores_exactly_the_adds_that_returned(closes, start):
    for _ in range(closes):
        buffer, returned = new_buffer(capacity=20_000), multiprocessing.RawValue("q")
        with Inbox(buffer) as inbox:
            actor = start(actors.send_for_ever, inbox.writer(0), returned)
            drain_until(inbox, lambda: returned.value > 20)  # noqa: B023
        actor.join(60)
        assert actor.exitcode == 0
        assert whole_steps(buffer) == list(range(returned.value))


@needs_fork
@pytest.mark.parametrize("method", METHODS)
def test_an_actor_holds_its_envs_from_its_start_to_its_death_even_without_a_step(method, start, monkeypatch):
    with Inbox(new_buffer()) as inbox:
        kept = inbox.writer(0)
        actor = start(actors.send_and_linger, kept, [], method=method)
        with monkeypatch.context() as patch:
            patch.setattr("fastbuf.parallel.inbox._DYING_SECONDS", 0)
            with pytest.raises(ValueError, match="env 0 already has a writer that has not sent"):
                inbox.writer([0, 1])
        actor.kill()
        actor.join()
        actors.send(inbox.writer(0), [0])
        with pytest.raises(InboxClosedError, match="replaced this writer"):
            actors.send(kept, [0])
        assert inbox.drain() == 1


@needs_fork
def test_forked_siblings_and_children_do_not_keep_a_dead_actors_envs(start):
    buffer, (ours, theirs) = new_buffer(), multiprocessing.Pipe()
    with Inbox(buffer) as inbox:
        writers = [inbox.writer(env) for env in range(3)]  # so each child inherits all three
        sibling = start(actors.send_and_linger, writers[0], [0])
        unborn = start(actors.send_and_linger, writers[1], [])
        start(actors.leave_a_child, writers[2], theirs)
        drain_until(inbox, lambda: len(buffer) == 2)
        with pytest.raises(ValueError, match=f"env 0 already has a writer in process {sibling.pid}"):
            inbox.writer(0)
        unborn.kill()
        unborn.join()
        drain_until(inbox, lambda: not any(feed.alive() for feed in inbox._feeds if feed.env_ids == (2,)))
        replacement = inbox.writer([1, 2])
        assert inbox.live_writers == 2
        replacement.close()
    ours.send("end")


@needs_fork
def test_an_actor_may_begin_to_use_a_second_writer_late(start, monkeypatch):
    def act(first, second):
        actors.send(first, [0])
        theirs.poll(60)
        actors.send(second, [0])

    monkeypatch.setattr("fastbuf.parallel.inbox._SWEEP_SECONDS", 0)
    buffer, (ours, theirs) = new_buffer(), multiprocessing.Pipe()
    with Inbox(buffer) as inbox:
        actor = start(act, inbox.writer(0), inbox.writer(1))
        drain_until(inbox, lambda: len(buffer) == inbox.live_writers == 1)
        inbox.drain()
        ours.send("go on")
        actor.join()
    assert listed(held(buffer)["action"]) == [0, 1]


@needs_fork
def test_a_limited_learner_does_not_wait_for_a_dead_actor(start):
    with Inbox(new_buffer(), samples_per_insert=1, warmup=100, timeout=60) as inbox:
        start(actors.send_and_die, inbox.writer(0), [0, 1])
        assert inbox.drain() == 2


@needs_fork
def test_a_forked_child_cannot_disturb_the_inbox_or_a_writer_in_use(start):
    buffer, (ours, theirs) = new_buffer(), multiprocessing.Pipe()
    with Inbox(buffer) as inbox:
        writer = inbox.writer(0)
        actors.send(writer, [0])
        start(actors.try_to_use, inbox, writer, theirs).join()
        assert "only in the process that made it" in receive(ours)
        assert "already been used" in receive(ours)
        actors.send(writer, [1])
    assert whole_steps(buffer) == [0, 1]


@needs_fork
@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.soak)])
def test_writers_raise_when_the_learner_is_killed_and_no_file_is_left(method, start):
    shared = Path("/dev/shm")
    ours, theirs = zip(multiprocessing.Pipe(), multiprocessing.Pipe(), strict=True)
    own_method = "spawn" if method == "forkserver" else "fork"  # a fork cannot use its parent's server
    learner = start(actors.learn_nothing, new_buffer(), method, theirs, method=own_method)
    assert [receive(pipe) for pipe in ours] == ["ready", "ready"]
    ours[1].send("add")  # and wait, for its ring is full
    time.sleep(0.02)
    learner.kill()
    learner.join()
    time.sleep(0.002)
    ours[0].send("add")
    for pipe in ours:
        assert receive(pipe).startswith("The learner's process has ended")
    assert not list(shared.glob("fastbuf*"))


def rings_and_descriptors(pid="self"):
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    rings = [line for line in maps if "/dev/shm/" in line and "pym-" not in line and "/sem." not in line]
    return len(rings), len(os.listdir(f"/proc/{pid}/fd"))


@needs_proc
def test_ended_writers_and_a_closed_inbox_leave_no_memory_or_descriptor(start, monkeypatch):
    monkeypatch.setattr("fastbuf.parallel.inbox._SWEEP_SECONDS", 0)

    def run(target, *arguments):
        process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
        process.start()
        process.join()
        process.close()

    buffer = new_buffer()
    gc.collect()
    before = rings_and_descriptors()
    with Inbox(buffer) as inbox:
        run(actors.send_and_die, inbox.writer(0), [0])
        run(actors.send, inbox.writer(1), [])
        inbox.writer(2).close()
        assert inbox.drain() == 1
        assert rings_and_descriptors() == before
        kept = [inbox.writer(0), inbox.writer(1)]
        run(actors.send, kept[0], [1])
        actors.send(kept[1], [0])
        assert rings_and_descriptors()[0] > before[0]
    assert rings_and_descriptors() == before


@needs_proc
def test_a_forked_actor_maps_no_ring_but_its_own(start):
    buffer = new_buffer()
    gc.collect()
    before = rings_and_descriptors()[0]
    with Inbox(buffer) as inbox:
        started = [start(actors.send_and_linger, inbox.writer(env), [0]) for env in range(3)]
        drain_until(inbox, lambda: len(buffer) == 3)
        assert rings_and_descriptors(started[-1].pid)[0] == before + 1
