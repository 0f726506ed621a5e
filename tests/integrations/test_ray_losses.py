"""Saves and lost shards, on shards in this process. Ray is not needed."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from ray_support import (
    NESTED,
    NUMBER,
    OBS,
    LocalBuffer,
    LocalRemote,
    assert_land_on,
    assert_same_rows,
    check_resumed,
    check_two_losses,
    feed,
    numbered_buffer,
    walk,
)
from support import assert_same

import fastbuf
from fastbuf.integrations.ray import ShardedReplayBuffer, ShardLostWarning, actors


@pytest.fixture
def buffer(tmp_path):
    return numbered_buffer(LocalBuffer, checkpoint_dir=tmp_path)


def test_a_loaded_buffer_goes_on_as_the_saved_one(backend, tmp_path):
    priority = fastbuf.Prioritized(beta_increment=0.01, normalize="buffer")
    options = {"priority": priority, "output": "numpy", "checkpoint_dir": tmp_path / "new", **NESTED}
    buffer = LocalBuffer(50, OBS, NUMBER, num_envs=3, shards=2, backend=backend, **options)
    feed(buffer.writer([0, 1, 2]), 40, 0)
    buffer.save()
    buffer.n_step = 2
    buffer.update_priorities(buffer.sample(9).ids, 77)  # still with the learner when the save begins
    buffer.save(compress=True)
    assert len(list((tmp_path / "new").iterdir())) == 2

    loaded = LocalBuffer.load(tmp_path / "new", backend=backend)
    assert_same(loaded.ids(), buffer.ids())
    assert_same_rows(loaded, buffer)
    assert loaded.stats() | {"nbytes": 0} == buffer.stats() | {"nbytes": 0}
    for _ in range(3):
        assert_same(loaded.sample(32), buffer.sample(32))
    feed(loaded.writer([2, 0]), 5, 1)
    assert loaded.stats()["added"] > buffer.stats()["added"]


def test_old_ids_never_land_on_new_rows(backend, tmp_path):
    buffer = numbered_buffer(LocalBuffer, checkpoint_dir=tmp_path, backend=backend)
    old = check_two_losses(buffer, lambda shard: buffer.process(shard).restart())
    saved = [0, 1, 2, 3, 900, 901, 902]
    for _ in range(2):  # the second knows nothing of the first
        loaded = LocalBuffer.load(tmp_path, backend=backend)
        old = check_resumed(loaded, old, saved)
    loaded.process(1).restart()
    with pytest.warns(ShardLostWarning, match="Shard 1"):
        walk(loaded.writer(1), range(600, 630)), len(loaded)
    assert_land_on(loaded, old, [*saved[:4], *range(500, 520), *saved[4:]])


@pytest.mark.filterwarnings("ignore::fastbuf.integrations.ray.ShardLostWarning")
@pytest.mark.parametrize("seed", range(3))
def test_an_id_names_one_row_through_any_history(seed, tmp_path):
    rng, rows, step = np.random.default_rng(seed), {}, 0
    buffer = numbered_buffer(LocalBuffer, 16, checkpoint_dir=tmp_path)
    buffer.save()
    for event in rng.choice(["add", "look", "lose", "save", "load"], 80, p=[0.35, 0.3, 0.15, 0.12, 0.08]):
        if event == "add":
            walk(buffer.writer(rng.integers(2)), range(step, step := step + rng.integers(1, 6)))
        elif event == "lose":
            buffer.process(rng.integers(2)).restart()
        elif event == "save":
            buffer.save()
        elif event == "load":
            buffer = LocalBuffer.load(tmp_path)
        else:
            batch = buffer.get(buffer.ids())
            for id_, action in zip(batch.ids.tolist(), batch.action.tolist(), strict=True):
                assert rows.setdefault(id_, action) == action
            assert_land_on(buffer, np.array(list(rows), np.int64), sorted(batch.action))
    assert len(rows) > 16


def test_without_a_save_a_lost_shard_starts_empty():
    buffer = numbered_buffer(LocalBuffer)
    for env in range(2):
        walk(buffer.writer(env), [env])
    old = buffer.ids()
    buffer.update_priorities(old, 5)  # on its way when the shard is lost
    buffer.process(1).restart()
    walk(buffer.writer(1), [7], priority=0)
    with pytest.warns(ShardLostWarning, match="Shard 1 was lost with 1 rows, and has restarted with no rows"):
        assert set(buffer.sample(50).action) == {0}
    assert buffer.priorities(buffer.ids()).tolist() == [5, 0]


def test_a_chunk_that_was_saved_is_not_added_again_and_its_episode_goes_on(buffer):
    writer, process = buffer.writer(0), buffer.process(0)
    walk(writer, [0, 1])
    repeated = process.log[-1]
    buffer.save()
    process.restart()
    process.calls.append(repeated)  # as Ray does with a call whose answer was lost
    walk(writer, [2])
    with pytest.warns(ShardLostWarning):
        assert buffer.get(buffer.ids(), n_step=9).steps.tolist() == [3, 2, 1]


def test_a_failed_save_leaves_the_last_one(buffer, tmp_path, monkeypatch):
    for env in range(2):
        walk(buffer.writer(env), [env])
    buffer.save()
    files = sorted(tmp_path.rglob("*"))
    walk(buffer.writer(0), [5])

    def full(*_, **__):
        raise OSError("No space left")

    monkeypatch.setattr(buffer.process(1).host._shard._buffer, "save", full)
    with pytest.raises(OSError, match="No space left"):
        buffer.save()
    assert sorted(tmp_path.rglob("*")) == files
    assert (len(buffer), len(LocalBuffer.load(tmp_path))) == (3, 2)


def test_a_restart_follows_a_save_that_replaces_the_one_it_was_reading(buffer, tmp_path, monkeypatch):
    buffer.save()
    walk(buffer.writer(0), [0])
    load = fastbuf.checkpoint.load

    def load_late(path, **options):
        monkeypatch.undo()
        buffer.save()
        return load(path, **options)

    monkeypatch.setattr(fastbuf.checkpoint, "load", load_late)
    buffer.process(0).restart()
    with pytest.warns(ShardLostWarning):
        assert len(buffer) == 1


def test_a_folder_holds_one_buffer(buffer, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no saved buffer"):
        LocalBuffer.load(tmp_path)
    (tmp_path / "save-mine").mkdir()
    buffer.save()
    assert (tmp_path / "save-mine").exists()
    with pytest.raises(FileExistsError, match=r"ShardedReplayBuffer\.load"):
        numbered_buffer(LocalBuffer, checkpoint_dir=tmp_path)
    shutil.copytree(tmp_path, copy := tmp_path.with_name(tmp_path.name + "-copy"))
    assert LocalBuffer.load(copy).capacity == 100


@pytest.mark.parametrize("name", ["latest.json", "options.npz", "1.npz", "1.json"])
def test_a_damaged_file_is_named_and_leaves_no_shards_behind(buffer, tmp_path, name):
    buffer.save()
    (path,) = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[:-30])
    running = set(LocalRemote.processes)
    with pytest.raises(fastbuf.CheckpointError, match=name):
        LocalBuffer.load(tmp_path)
    assert set(LocalRemote.processes) == running


def test_cleared_rows_do_not_come_back_with_a_restart(buffer, tmp_path):
    walk(buffer.writer(0), [0, 1])
    buffer.save()
    buffer.clear()
    buffer.process(0).restart()
    with pytest.warns(ShardLostWarning, match="with no rows"):
        assert len(buffer) == 0
    walk(buffer.writer(0), [2])
    buffer.save()
    for each in (buffer, LocalBuffer.load(tmp_path)):
        each.process(0).restart()
        with pytest.warns(ShardLostWarning):
            assert each.column("action").tolist() == [2]


def test_a_save_from_before_clears_were_noted_loads(buffer, tmp_path):
    walk(buffer.writer(0), [0])
    buffer.save()
    (path,) = tmp_path.rglob("0.json")
    path.write_text(json.dumps({n: v for n, v in json.loads(path.read_text()).items() if n != "cleared"}))
    assert len(LocalBuffer.load(tmp_path)) == 1


def test_an_update_that_timed_out_cannot_undo_a_later_one(buffer):
    walk(buffer.writer(0), [0])
    ids, process = buffer.ids(), buffer.process(0)
    buffer.update_priorities(ids, 2)
    process.stalled = True
    with pytest.raises(TimeoutError):
        len(buffer)
    buffer.update_priorities(ids, 3)
    with pytest.raises(TimeoutError):
        len(buffer)
    process.calls.reverse()
    process.stalled = False
    assert buffer.priorities(ids).tolist() == [3]


class StandInRay:
    """What `Actor` uses of Ray, in this process. While `outage` lasts, calls fail as Ray's do."""

    class exceptions:
        GetTimeoutError = type("GetTimeoutError", (TimeoutError,), {})
        RayActorError = type("RayActorError", (Exception,), {})
        ActorUnavailableError = type("ActorUnavailableError", (RayActorError,), {})
        ActorUnschedulableError = type("ActorUnschedulableError", (Exception,), {})

    outage, runs_anyway = 0, False

    def options(self, **_):
        return self

    def remote(self, *arguments):
        host = actors.ShardHost(*arguments)

        def call(message):
            if not self.outage:
                return host.call(message)
            self.outage -= 1
            if self.runs_anyway:
                host.call(message)
            return self.exceptions.ActorUnavailableError()

        return SimpleNamespace(call=SimpleNamespace(remote=call))

    def get(self, answer, timeout):
        if isinstance(answer, self.exceptions.RayActorError):
            raise answer
        return answer


@pytest.fixture(params=[False, True], ids=["calls lost", "answers lost"])
def ray(request, monkeypatch):
    ray = StandInRay()
    ray.runs_anyway = request.param
    for name in ("_running_ray", "_actor_class"):
        monkeypatch.setattr(actors, name, lambda: ray)
    monkeypatch.setattr(actors, "_RETRY_SECONDS", 0.001, raising=False)
    return ray


def test_a_shard_that_is_unavailable_for_a_while_is_waited_for(ray):
    buffer = numbered_buffer(ShardedReplayBuffer)
    ray.outage = 3
    walk(buffer.writer(0, chunk_size=2), range(12))
    ray.outage = 3
    assert buffer.get(buffer.ids(), n_step=12).steps.tolist() == [*range(12, 0, -1)]


def test_a_shard_that_stays_unavailable_times_out_and_loses_nothing(ray):
    buffer = numbered_buffer(ShardedReplayBuffer, timeout=0.02)
    writer = buffer.writer(0)
    walk(writer, [0])
    buffer.update_priorities(buffer.ids(), 7)
    ray.outage = 10**9
    for call in (lambda: walk(writer, [1], priority=2), writer.flush, buffer.stats):
        with pytest.raises(TimeoutError, match="Shard 0 has not answered"):
            call()
    ray.outage, buffer._links.timeout, writer._timeout = 0, 60, 60
    writer.flush()
    assert buffer.priorities(buffer.ids()).tolist() == [7, 2]
