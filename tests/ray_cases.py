"""The sharded buffer on real Ray. test_ray_cluster.py runs these cases, through ray_launcher.py."""

# ruff: noqa: E402
import ray_launcher

ray_launcher.require_isolation()  # before Ray is even imported

import os
import re
import runpy
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import ray
import ray_support as checks
from support import host

import fastbuf
from fastbuf.integrations.ray import ShardedReplayBuffer, ShardLostError, ShardLostWarning

EXAMPLE = Path(__file__).parents[1] / "examples" / "apex_ray.py"


def in_shard(buffer, shard, function):
    return ray.get(buffer._links.remotes[shard].handle.__ray_call__.remote(lambda _: function()))


def kill(buffer, shard):
    os.kill(in_shard(buffer, shard, os.getpid), signal.SIGKILL)


@pytest.fixture(scope="module")
def fed():
    """Two shards that a task and an actor fed, one buffer with the same steps, and the writers' modules."""

    def feed(*arguments):
        checks.feed(*arguments)
        return set(sys.modules)

    class Feeder:
        def feed(self, *arguments):
            return feed(*arguments)

    priority = fastbuf.Prioritized(beta_increment=0.1, normalize="buffer")
    options = {**checks.NESTED, "num_envs": 4, "priority": priority, "seed": 0}
    output = "torch" if find_spec("torch") else "numpy"
    feeder = ray.remote(Feeder).remote()
    with ShardedReplayBuffer(1000, checks.OBS, checks.NUMBER, shards=2, output=output, **options) as buffer:
        jobs = [
            ray.remote(feed).remote(buffer.writer([0], chunk_size=1), 40, 0),
            feeder.feed.remote(buffer.writer([3, 1, 2], chunk_size=5, max_in_flight=8), 40, 1),
        ]
        big = fastbuf.ReplayBuffer(1000, checks.OBS, checks.NUMBER, output="numpy", **options)
        checks.feed_big(big, [0], 40, 0)
        checks.feed_big(big, [3, 1, 2], 40, 1)
        yield buffer, big, ray.get(jobs)


def test_steps_from_tasks_and_actors_arrive_whole_and_in_order(fed):
    checks.assert_same_rows(*fed[:2])


def test_draws_and_updates_are_those_of_one_buffer(fed):
    buffer, big, _ = fed
    checks.assert_draws_as(buffer, big, batches=5)
    for each in (buffer, big):
        ids = checks.ids_by_action(each)
        each.update_priorities(ids, np.linspace(50, 1, len(ids)))
        each.update(ids[::2], reward=np.arange(len(ids))[::2])
    checks.assert_draws_as(buffer, big, batches=5)


def test_windows_are_those_of_one_buffer(fed):
    checks.assert_windows_as(*fed[:2], 4, before=2, last_obs=True, fields=["obs", "action", "env_id"])


def test_samplers_and_mixes_work_while_a_writer_evicts_rows():
    def write(writer):
        steps = np.arange(6000)
        with writer:
            for first in range(0, len(steps), 20):
                run = steps[first : first + 20]
                writer.extend(run, run, np.ones(20), run + 1, False)

    with checks.numbered_buffer(ShardedReplayBuffer, 40) as buffer:
        checks.walk(buffer.writer(1), range(-20, 0))
        mix = fastbuf.Mix(
            [
                (buffer, 1, fastbuf.samplers.Distinct(ignore_priorities=True)),
                (buffer, 1, lambda b, *_: b.ids()[:8]),
            ]
        )
        job, seen = ray.remote(write).remote(buffer.writer(0, chunk_size=20)), set()
        while not ray.wait([job], timeout=0)[0]:
            batch = mix.sample(16)
            assert (batch.next_obs == batch.action + 1).all()
            seen.add(batch.action.max() // 20)
        ray.get(job)
        assert len(seen) > 3
        assert buffer.column("action").tolist() == [*range(5980, 6000), *range(-20, 0)]


def test_batches_are_writable_and_the_callers_own(fed):
    buffer = fed[0]
    batch = buffer.sample(20_000)  # large enough to come through Ray's shared memory
    assert type(batch.weight).__module__ == buffer.output
    pixels = host(batch.obs["pixels"])
    pixels[:] = 0
    assert host(buffer.sample(20_000).obs["pixels"]).any()
    assert not pixels.any()


def test_shards_and_writers_do_not_import_torch(fed):
    buffer, _, writers = fed
    for modules in (*writers, *(in_shard(buffer, shard, lambda: set(sys.modules)) for shard in range(2))):
        assert "fastbuf" in modules
        assert "torch" not in modules


def test_a_bad_step_raises_in_its_task(fed):
    with pytest.raises(ValueError, match="obs must be a dict"):
        ray.get(ray.remote(lambda writer: writer.add(0, 0, 0, 0, False)).remote(fed[0].writer(0)))


def test_killed_shards_restart_and_old_ids_never_land_on_new_rows(tmp_path):
    with checks.numbered_buffer(ShardedReplayBuffer, checkpoint_dir=tmp_path) as buffer:
        old = checks.check_two_losses(buffer, lambda shard: kill(buffer, shard))
        writer = buffer.writer(1)
    with ShardedReplayBuffer.load(tmp_path) as loaded:
        checks.check_resumed(loaded, old, [0, 1, 2, 3, 900, 901, 902])
        # A small chunk, which Ray sends directly, must not overtake a large one in its shared memory.
        checks.walk(loaded.writer(0, chunk_size=20_000), range(20_002))
        assert loaded.get(loaded.ids()[:50]).action.tolist() == list(range(19_952, 20_002))
    with pytest.raises(ShardLostError, match="Shard 1 is gone"):
        checks.walk(writer, [0])


def test_calls_that_ray_gives_up_on_during_a_restart_are_sent_again():
    with checks.numbered_buffer(ShardedReplayBuffer, actor_options={"max_task_retries": 0}) as buffer:
        kill(buffer, 0)
        checks.walk(buffer.writer(0, chunk_size=10), range(40))
        with pytest.warns(ShardLostWarning):
            assert buffer.get(buffer.ids(), n_step=40).steps.tolist() == list(range(40, 0, -1))


def test_without_restarts_a_lost_shard_raises():
    with checks.numbered_buffer(ShardedReplayBuffer, actor_options={"max_restarts": 0}) as buffer:
        kill(buffer, 0)
        with pytest.raises(ShardLostError, match="Shard 0 is gone"):
            len(buffer)


def test_a_shard_that_cannot_start_says_why():
    with pytest.raises(TimeoutError, match="Shard 0 has not answered"):
        checks.numbered_buffer(ShardedReplayBuffer, actor_options={"resources": {"absent": 1}}, timeout=0.2)
    huge = fastbuf.Field((2**20,))
    with pytest.raises(MemoryError, match="Raised in shard 0"):
        ShardedReplayBuffer(1e9, huge, checks.NUMBER, num_envs=1, shards=1, output="numpy")


@pytest.mark.soak
def test_soak_the_example_learns(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(EXAMPLE))["main"]([])
    out = capsys.readouterr().out
    assert float(re.search(r"evaluation return: ([\d.]+)", out)[1]) > 150, out


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore::fastbuf.integrations.ray.ShardLostWarning")
def test_soak_shards_are_killed_while_writers_and_the_learner_work(tmp_path):
    @ray.remote
    def write(writer, first, stop):
        # Every obs is the same, so only the chunks' numbers can keep a return from bridging lost steps.
        with writer:
            while not stop.exists():
                writer.add(0, first, first % 1024, 0, False, priority=1)
                first += 1

    options = {"checkpoint_dir": tmp_path, "n_step": 2, "gamma": 1}
    with checks.numbered_buffer(ShardedReplayBuffer, 2e7, **options) as buffer:
        jobs = [write.remote(buffer.writer(env), env * 2**40, tmp_path / "stop") for env in range(2)]
        while not all(stats["size"] for stats in buffer.shard_stats()):
            time.sleep(0.1)
        rows = {}
        for step in range(1, 1250):
            batch = buffer.sample(64)
            buffer.update_priorities(batch.ids, 2)
            for id_, action in zip(batch.ids.tolist(), batch.action.tolist(), strict=True):
                assert rows.setdefault(id_, action) == action
            if step % 200 == 100:
                buffer.save()
            if step % 200 == 0:
                kill(buffer, step // 200 % 2)
        (tmp_path / "stop").touch()
        ray.get(jobs)
        assert buffer.stats()["restarts"] == 6
        held = buffer.get(buffer.ids())
        gaps = np.diff(held.action)
        assert gaps.min() == 1  # nothing twice, and nothing out of order
        assert (gaps > 1).sum() > 1
        assert np.array_equal(held.steps[:-1] == 2, gaps == 1)
        # Only rows that were drawn have been updated. A loss undoes the updates since the last save.
        assert (
            set(batch.ids.tolist()) <= set(held.ids[buffer.priorities(held.ids) == 2].tolist()) <= set(rows)
        )
