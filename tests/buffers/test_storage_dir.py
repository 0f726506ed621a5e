"""Rows in a scratch file."""

import contextlib
import copy
import errno
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from checkpoint.test_checkpoint import assert_same_future, eventful
from support import add_step, assert_same, held, make_buffer, make_replay

from fastbuf import Field
from fastbuf._util import host_memory as memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def open_files(folder):
    """This process's descriptors for files in a folder, named or not."""
    return [link for link in Path("/proc/self/fd").iterdir() if str(folder) in os.path.realpath(link)]


def exit_code_of_child(action):
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", refuse, raising=False)
        yield


def test_it_behaves_like_a_buffer_in_memory(tmp_path):
    assert_same_future(eventful(storage_dir=tmp_path / "new" / "folder"), eventful())


def test_it_may_be_larger_than_memory_and_so_may_its_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 100_000)
    with pytest.raises(MemoryError):
        make_replay("numba", 500, Field((100,)))
    buffer = make_replay("numba", 500, Field((100,)), storage_dir=tmp_path)
    obs, next_obs = np.random.default_rng(0).random((2, 700, 100), np.float32)
    for t in range(700):  # each step needs the pool
        add_step(buffer, obs[t], next_obs[t])
    twin = copy.deepcopy(buffer)
    monkeypatch.undo()
    rows = held(twin)
    assert_same((rows["obs"], rows["next_obs"]), (obs[200:], next_obs[200:]))


@linux
@pytest.mark.parametrize("fallocate", [True, False])
def test_the_file_is_reserved_nameless_and_gone_with_the_buffer(tmp_path, monkeypatch, fallocate):
    if not fallocate:
        monkeypatch.delattr(os, "posix_fallocate")
    buffer = make_buffer("numba", 600_000, storage_dir=tmp_path)
    assert open_files(tmp_path)[0].stat().st_blocks * 512 >= 2_400_000
    assert not list(tmp_path.iterdir())  # so a kill leaves nothing either
    buffer.add(x=3)
    batch = buffer.sample(1)
    del buffer
    assert not open_files(tmp_path)
    assert batch.x.tolist() == [3]


@linux
def test_the_system_is_told_that_reads_are_random(tmp_path):
    buffer = make_buffer("numba", storage_dir=tmp_path)
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path))[2]
    assert "rr" in mapping.partition("VmFlags:")[2].splitlines()[0].split(), buffer


def test_a_buffer_that_the_disk_cannot_hold_is_refused_with_both_sizes(tmp_path):
    with pytest.raises(OSError, match=r"needs .* TiB in storage_dir.*only .* are free") as caught:
        make_buffer("numba", 2e9, {"x": Field((1000, 1000))}, storage_dir=tmp_path)
    assert caught.value.errno == errno.ENOSPC


def test_an_add_that_finds_the_disk_full_changes_nothing(tmp_path, monkeypatch):
    buffer = make_replay("numba", 8, Field((4096,)), storage_dir=tmp_path)
    obs = np.arange(4, dtype=np.float32).repeat(4096).reshape(4, 4096)
    add_step(buffer, obs[0], obs[1])
    before = held(buffer)
    with full_disk(monkeypatch), pytest.raises(OSError, match=r"more in storage_dir.*Free some space"):
        add_step(buffer, obs[2], obs[3])
    assert_same(held(buffer), before)
    assert add_step(buffer, obs[2], obs[3]) == 1
    assert_same(held(buffer)["next_obs"], obs[[1, 3]])


def test_a_bad_storage_dir_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="storage_dir cannot hold a file"):
        make_buffer("numba", storage_dir=tmp_path / "file")
    with pytest.raises(TypeError, match="storage_dir must be the path of a folder"):
        make_buffer("numba", storage_dir=True)


@linux
def test_a_forked_child_is_refused_and_lets_go_of_the_file(tmp_path):
    buffer, in_memory = eventful(storage_dir=tmp_path), eventful()
    with pytest.raises(ValueError, match="device") as _kept:  # its traceback keeps half a buffer alive
        make_buffer("numba", storage_dir=tmp_path, device="cuda")

    def in_child():
        for call in (buffer.clear, lambda: buffer.update(18, reward=7), lambda: buffer.sample(1)):
            with pytest.raises(RuntimeError, match="forked process"):
                call()
        assert not open_files(tmp_path)
        assert_same_future(eventful(storage_dir=tmp_path), in_memory)  # its own buffers work

    assert exit_code_of_child(in_child) == 0
    assert_same_future(buffer, in_memory)


@linux
def test_a_kill_leaves_no_file(tmp_path):
    def in_child():
        buffer = eventful(storage_dir=tmp_path)
        assert open_files(tmp_path), buffer
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code_of_child(in_child) == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@linux
def test_a_file_that_keeps_growing_takes_one_descriptor_and_is_unmapped_at_the_end(tmp_path):
    pytest.importorskip("lz4")
    buffer = make_replay("numba", 1000, Field((4096,), "uint8"), compress=True, storage_dir=tmp_path)
    frames = np.random.default_rng(0).integers(256, size=(1001, 4096), dtype=np.uint8)
    for t in range(1000):
        add_step(buffer, frames[t], frames[t + 1])
    assert len(open_files(tmp_path)) == 1
    assert_same(held(copy.deepcopy(buffer))["next_obs"], frames[1:])
    del buffer
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
