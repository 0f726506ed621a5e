"""Whatever stops a save, the previous file stays whole and nothing else stays behind."""

import errno
import os
import signal
import stat
import sys
import threading

import pytest
from support import held, make_buffer

import fastbuf
from fastbuf.checkpoint import atomic, manifest, overlap
from fastbuf.checkpoint.snapshot import Snapshot

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")


@pytest.fixture
def buffer():
    buffer = make_buffer("numba", 5000)
    buffer.extend(x=range(5000))
    return buffer


@pytest.fixture
def path(tmp_path):
    """An earlier checkpoint, of an empty buffer."""
    make_buffer("numba").save(tmp_path / "buffer.npz")
    return tmp_path / "buffer.npz"


@pytest.fixture(params=["nameless", "named"])
def temporary(request, monkeypatch):
    """Run a test with both kinds of temporary file."""
    if request.param == "named":
        monkeypatch.setattr(atomic, "_open_nameless", lambda folder, mode: None)


def assert_untouched(path):
    assert list(path.parent.iterdir()) == [path]
    assert len(fastbuf.load(path)) == 0


def midway(monkeypatch, action):
    """Have `action` called when a save has written its rows."""
    chunks = Snapshot.chunks

    def interrupted(self, table):
        yield from chunks(self, table)
        if table == "rows":
            action()

    monkeypatch.setattr(Snapshot, "chunks", interrupted)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the temporary file stays")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill(buffer, path, monkeypatch):
    midway(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
    if (child := os.fork()) == 0:
        try:
            buffer.save(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_untouched(path)


@pytest.mark.parametrize(("compress", "threaded_bytes"), [(False, 1), (True, 1), (False, 10**9)])
def test_a_write_that_the_system_refuses(buffer, path, temporary, monkeypatch, compress, threaded_bytes):
    import resource

    monkeypatch.setattr(overlap, "_LEAST_BYTES", threaded_bytes)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"not saved.*intact.*buffer\.npz") as caught:
            buffer.save(path, compress=compress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_untouched(path)


def test_the_file_is_the_same_with_a_thread_and_where_none_can_start(buffer, path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(overlap, "_LEAST_BYTES", 1)
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 1000)
    buffer.save(path)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    buffer.save(path.with_name("alone"))
    assert path.read_bytes() == path.with_name("alone").read_bytes()


def test_ctrl_c(buffer, path, temporary, monkeypatch):
    midway(monkeypatch, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        buffer.save(path)
    assert_untouched(path)


def test_an_add_from_a_signal_handler(buffer, path, monkeypatch):
    midway(monkeypatch, lambda: buffer.add(x=1))
    with pytest.raises(RuntimeError, match="signal handler"):
        buffer.save(path)
    assert_untouched(path)


def test_an_add_from_another_thread_waits(buffer, path, monkeypatch):
    adder = threading.Thread(target=lambda: buffer.add(x=-1))
    midway(monkeypatch, lambda: (adder.start(), adder.join(0.05)))
    buffer.save(path)
    adder.join()
    assert (held(fastbuf.load(path))["x"][-1], held(buffer)["x"][-1]) == (4999, -1)


def test_the_data_reaches_the_disk_before_the_rename_and_the_folder_after(
    buffer, path, temporary, monkeypatch
):
    synced = []

    def note(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, len(fastbuf.load(path))))

    monkeypatch.setattr(os, "fsync", note)
    buffer.save(path)
    assert synced == [(path.stat().st_size, 0), ("folder", 5000)]


def test_a_symlink_stays_and_its_target_is_replaced(buffer, path, temporary):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    buffer.save(link)
    assert link.is_symlink()
    assert len(fastbuf.load(path)) == 5000


def test_a_file_keeps_its_mode_and_a_new_one_follows_the_umask(buffer, path, temporary):
    path.chmod(0o664)
    umask = os.umask(0o027)
    try:
        buffer.save(path)
        buffer.save(path.with_name("new"))
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, path.with_name("new"))] == [0o664, 0o640]


def test_only_a_regular_file_in_an_existing_folder_is_written(buffer, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        buffer.save(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        buffer.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"missing/buffer\.npz"):
        buffer.save(tmp_path / "missing" / "buffer.npz")
    assert [file.is_fifo() for file in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("error", [None, errno.ENOTSUP, errno.EIO])
def test_the_drive_is_told_to_empty_its_cache_where_fsync_does_not(buffer, path, monkeypatch, error):
    fcntl, calls = pytest.importorskip("fcntl"), []

    def full_sync(descriptor, command):
        calls.append((command, len(fastbuf.load(path))))
        if error:
            raise OSError(error, os.strerror(error))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    if error == errno.EIO:
        with pytest.raises(OSError, match="not saved"):
            buffer.save(path)
        assert not len(fastbuf.load(path))
    else:
        buffer.save(path)
        instead = ["fsync"] * bool(error)
        assert calls == [(51, 0), *instead, (51, 5000), *instead]  # the file, and after the rename its folder
