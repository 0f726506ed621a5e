"""`prefetch`: the same batches, drawn ahead by a thread that passes errors on and always ends."""

import contextlib
import multiprocessing
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, listed, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import Field
from fastbuf.backends.cuda.graphs import CupyGraphs, TorchGraphs
from fastbuf.parallel import Inbox, prefetch


class Counter:
    """Its batches are 0, 1, 2 and so on, up to an error."""

    def __init__(self, error=None, at=None):
        self.calls, self.error, self.at, self.threads = 0, error, at, set()

    def sample(self, batch_size):
        self.threads.add(threading.current_thread())
        if self.calls == self.at:
            raise self.error
        self.calls += 1
        return self.calls - 1

    def settle_at(self, calls):
        deadline = time.monotonic() + 20
        while self.calls < calls and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.02)
        assert self.calls == calls


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "fastbuf-prefetch" not in [thread.name for thread in threading.enumerate()]


def filled(backend):
    goals = {"achieved_goal": Field((2,)), "desired_goal": Field((2,))}
    buffer = make_replay(backend, 16, goals, priority=proportional())
    obs = np.arange(34).reshape(17, 2)
    now, then = ({"achieved_goal": part, "desired_goal": obs[:16] * 0} for part in (obs[:-1], obs[1:]))
    buffer.extend(now, np.arange(16), np.arange(16), then, False, priority=np.arange(16) + 1)
    return buffer


SOURCES = {
    "buffer": filled,
    "hindsight": lambda backend: fastbuf.Hindsight(filled(backend), lambda reached, goal: reached[:, 0]),
    "mix": lambda backend: fastbuf.Mix([(filled(backend), 1), (filled(backend), 3)]),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_batches_are_those_that_sample_gives_and_stay_the_callers_own(backend, source):
    twin = SOURCES[source](backend)
    with prefetch(SOURCES[source](backend), 8, beta=1.0) as batches:
        kept = list(islice(batches, 10))
    for batch in kept:
        assert_same(batch, twin.sample(8, beta=1.0))


def test_tensors_arrive_while_an_inbox_fills_the_buffer(torch):
    buffer = make_buffer("numba", 8, {"x": Field((64,))}, output="torch", priority=proportional())
    buffer.add(x=np.zeros(64))
    with Inbox(buffer) as inbox, prefetch(buffer, 16) as batches:
        writer = inbox.writer()
        for t, batch in enumerate(islice(batches, 100), 1):
            writer.add(x=np.full(64, t))
            inbox.drain()
            assert torch.equal(batch.x, batch.ids[:, None].expand(16, 64).float())
            buffer.update_priorities(batch.ids, batch.x[:, 0] + 1)


@pytest.mark.parametrize("options", [{}, {"depth": 1}, {"depth": 5}], ids=str)
def test_another_thread_draws_exactly_depth_batches_ahead(options):
    source, depth = Counter(), options.get("depth", 2)
    with prefetch(source, 1, **options) as batches:
        source.settle_at(depth)
        assert iter(batches) is batches
        assert next(batches) == 0
        source.settle_at(depth + 1)
    assert threading.current_thread() not in source.threads


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(3)], ids=repr)
def test_an_error_comes_after_the_batches_before_it_and_ends_the_iteration(error):
    with prefetch(Counter(error, at=2), 1, depth=4) as batches:
        assert [next(batches), next(batches)] == [0, 1]
        with pytest.raises(type(error)) as caught:
            next(batches)
        assert caught.value is error
        assert list(batches) == []


def test_no_error_is_taken_for_the_end():
    with prefetch(make_buffer("numba"), 1) as batches, pytest.raises(fastbuf.EmptyBufferError):
        list(batches)
    with prefetch(Counter(StopIteration(), at=0), 1) as batches, pytest.raises(RuntimeError):
        list(batches)


def test_closing_waits_for_the_draw_in_progress_and_wakes_a_reader():
    drawing, may_finish, read = threading.Event(), threading.Event(), []

    class Slow:
        def sample(self, batch_size):
            drawing.set()
            may_finish.wait(20)

    batches = prefetch(Slow(), 1)
    reader = threading.Thread(target=lambda: (read.extend(batches), may_finish.set()))
    reader.start()
    assert drawing.wait(20)
    batches.close()
    assert may_finish.is_set()
    reader.join()
    batches.close()
    assert read == list(batches) == []


def test_leaving_a_loop_ends_the_thread():
    source = Counter()
    for _ in prefetch(source, 1):
        break
    assert not source.threads.pop().is_alive()


def test_being_collected_under_the_lock_that_the_thread_waits_for_does_not_hang(monkeypatch):
    monkeypatch.setattr("fastbuf.parallel.prefetching._DROPPED_SECONDS", 0.01)
    lock, drawing, got_it = threading.Lock(), threading.Event(), []

    class Locked:
        def sample(self, batch_size):
            drawing.set()
            got_it.append(lock.acquire(timeout=5))

    with lock:  # as when the cycle collector runs inside a buffer's add
        batches = prefetch(Locked(), 1)
        thread = batches._worker.thread
        assert drawing.wait(20)
        del batches
    thread.join()
    assert got_it == [True]


def test_a_program_that_forgets_to_close_exits_cleanly():
    code = """
import time
from fastbuf.parallel import prefetch
class Slow:
    def sample(self, batch_size):
        time.sleep(0.05)
        print("drawn")
batches = prefetch(Slow(), 1, depth=1000)
time.sleep(0.01)
next(batches)
"""
    root = Path(fastbuf.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert set(done.stdout.split()) == {"drawn"}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    def child():
        with batches, pytest.raises(RuntimeError, match="does not survive fork"):
            next(batches)

    with prefetch(Counter(), 1) as batches:
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(20)
        assert process.exitcode == 0
        assert next(batches) == 0


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (([], 1), {}, "sample method"),
        ((Counter(), 0), {}, "batch_size"),
        ((Counter(), 1, 0), {}, "depth"),
        ((Counter(), 1), {"out": object()}, "overwrite a batch in use"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        prefetch(*arguments, **options)


class Slow:
    """A buffer whose draws the test lets through one at a time, each behind a long kernel."""

    def __init__(self, buffer, delay):
        self.buffer, self.delay = buffer, delay
        self.allowed, self.done = threading.Semaphore(0), threading.Semaphore(0)

    def sample(self, batch_size):
        assert self.allowed.acquire(timeout=60)
        self.delay()
        batch = self.buffer.sample(batch_size)
        self.done.release()
        return batch

    def draw(self):
        self.allowed.release()
        assert self.done.acquire(timeout=60)


@pytest.mark.cuda_smoke
@pytest.mark.parametrize("output", ["torch", "cupy"])
@pytest.mark.parametrize("holder", ["cupy", "numba"])
def test_a_learner_on_a_side_stream_reads_its_batches_whole(request, cupy, torch, holder, output):
    real = request.config.getoption("--gpu")
    buffer, twin = make_buffer(holder, 99, output=output, device="cuda"), make_buffer("numba", 99)
    buffer.extend(x=np.arange(99)), twin.extend(x=np.arange(99))
    stream = torch.cuda.Stream() if output == "torch" else cupy.cuda.Stream(non_blocking=True)
    on_side = torch.cuda.stream(stream) if output == "torch" else stream

    def delay(stream=None):
        if real:
            with torch.cuda.stream(stream and torch.cuda.ExternalStream(stream.__cuda_stream__()[1])):
                torch.cuda._sleep(100_000_000)

    source, seen = Slow(buffer, delay), []
    late = contextlib.nullcontext() if real else sys.modules["emulator"].busy()
    with late, on_side, prefetch(source, 16, depth=1) as batches:
        for turn in range(4):
            source.draw()
            x = next(batches).x
            delay(stream)
            seen.append(x.clone() if output == "torch" else x.copy())
            del x  # the next draw must not take its memory yet
            if turn == 0:
                stream.synchronize()  # which does not run the draw, unless the stream waits for it
        source.draw()
        if not real:
            cupy.cuda.Stream.null.synchronize()  # the draws run as far ahead as they may
        stream.synchronize()
    assert [listed(x) for x in seen] == [listed(twin.sample(16).x) for _ in seen]


def test_a_batch_that_is_copied_for_a_side_stream_stays_time_major(cupy):
    buffer = make_buffer("cupy", output="cupy", num_envs=1)
    buffer.extend(x=np.arange(8))
    with cupy.cuda.Stream(non_blocking=True), prefetch(buffer, 3, length=3, time_major=True) as batches:
        batch = next(batches)
    with pytest.raises(ValueError, match="first axis is that of the draws"):
        batch[:1]


@pytest.mark.capture
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("graphs", [TorchGraphs, CupyGraphs])
def test_a_graph_cannot_capture_a_prefetched_batch(cupy, torch, graphs):
    buffer, twin = make_buffer("cupy", output=graphs.output), make_buffer("numba")
    buffer.extend(x=np.arange(8)), twin.extend(x=np.arange(8))

    def take():
        with pytest.raises(RuntimeError, match=r"capture buffer\.sample"):
            next(batches)

    with prefetch(buffer, 16, depth=1) as batches:
        while not batches._worker._ready:  # a draw during the capture would spoil that
            time.sleep(0.001)
        graphs().capture(take)
        assert_same(next(batches), twin.sample(16))
