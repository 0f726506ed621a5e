"""Full rings, interruptions, closing, second writers and too little memory, within one process."""

import copy
import gc
import pickle
import sys
import threading
import time

import numpy as np
import pytest
from support import add_step, assert_same, held, listed, make_buffer, make_replay

from fastbuf import Field, Prioritized
from fastbuf.parallel import Inbox, InboxClosedError, atomics, feed, ring, segment


def test_a_full_ring_times_out_and_loses_nothing():
    buffer = make_buffer("numba", 16)
    with Inbox(buffer, ring_size=3, timeout=0.05) as inbox:
        writer = inbox.writer()
        writer.extend(x=[0, 1])
        with pytest.raises(TimeoutError):
            writer.extend(x=[-1, -1])
        writer.add(x=2)
        start = time.monotonic()
        with pytest.raises(TimeoutError, match=r"waited 0\.05 s, and its ring of 3 adds is full"):
            writer.add(x=-1)
        assert time.monotonic() - start >= 0.05
        assert inbox.drain() == 3
        with pytest.raises(TimeoutError, match="The first 3 of these 4 rows were sent"):
            writer.extend(x=[3, 4, 5, -1])
    assert listed(held(buffer)["x"]) == [0, 1, 2, 3, 4, 5]


def test_threads_may_share_a_writer_and_wait_for_room():
    buffer = make_buffer("numba", 999)
    with Inbox(buffer, ring_size=8, warmup=400, timeout=20) as inbox:
        writer = inbox.writer()
        jobs = [lambda: [writer.add(x=x) for x in range(200)], lambda: writer.extend(x=np.arange(200, 400))]
        threads = [threading.Thread(target=job) for job in jobs]
        for thread in threads:
            thread.start()
        assert inbox.drain() == 400
        for thread in threads:
            thread.join()
    assert sorted(held(buffer)["x"]) == list(range(400))


def interrupted(function, at):
    """Call it with Ctrl-C at the start or end of its `at`th inner call. False if it makes fewer."""
    left = at

    def profile(frame, event, argument):
        nonlocal left
        # Python swallows what a finalizer raises, and delivers no signal just before a call into C.
        if (
            event != "c_call"
            and frame.f_code.co_filename != __file__
            and "fastbuf" in frame.f_code.co_filename
        ):
            left -= 1
            if left == -1 and frame.f_code.co_name not in ("<genexpr>", "attempts"):
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return left < 0


@pytest.mark.parametrize("method", ["drain", "close"])
def test_ctrl_c_anywhere_in_the_learner_neither_loses_nor_repeats_a_step(method):
    at, reached = 0, True
    while reached:
        buffer = make_replay("numba", 32, num_envs=2, n_step=9)
        with Inbox(buffer, ring_size=5) as inbox:
            writer = inbox.writer()
            for t in range(8):  # the last five wrap around: two go by slot, and three by env
                if t == 3:
                    inbox.drain()
                if t == 6:
                    writer.end_episode([0])
                writer.add([t, t], [t, 10 + t], [0, 0], [t + 1, t + 1], False)
            reached, at = interrupted(getattr(inbox, method), at), at + 1
        rows = held(buffer)
        order = np.argsort(rows["action"])
        assert listed(rows["action"][order]) == [*range(8), *range(10, 18)], at
        assert listed(rows["steps"][order]) == [6, 5, 4, 3, 2, 1, 2, 1, *range(8, 0, -1)], at
    assert at > 50


def test_ctrl_c_anywhere_in_an_add_sends_the_whole_step_or_none():
    at, reached, buffer = 0, True, make_buffer("numba", 999, {"x": Field(), "y": Field()})
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        while reached:
            writer.add(x=at, y=at)
            reached, at = interrupted(lambda: writer.add(x=[-1], y=[-1]), at), at + 1
    rows = held(buffer)
    assert_same(rows["x"], rows["y"])
    assert [x for x in rows["x"] if x >= 0] == list(range(at))
    assert at < len(buffer) < 2 * at


def test_steps_that_the_buffer_refuses_wait_for_the_next_drain_or_close(backend, monkeypatch):
    buffer = make_replay(backend, num_envs=2)
    add, refusals = buffer._core.store.add, iter([False, True, True, False])

    def short_of_memory(*arguments):
        if next(refusals):
            raise MemoryError
        return add(*arguments)

    monkeypatch.setattr(buffer._core.store, "add", short_of_memory)
    inbox = Inbox(buffer)
    writer = inbox.writer()
    for t in range(3):
        writer.add([t, t], [t, 10 + t], [0, 0], [t + 1, t + 1], False)
    for call in (inbox.drain, inbox.close):
        with pytest.raises(MemoryError):
            call()
    inbox.close()
    assert listed(held(buffer)["action"]) == [0, 1, 2, 10, 11, 12]


@pytest.mark.parametrize("published", [False, True])
def test_an_add_that_meets_the_close_returns_exactly_if_its_step_is_stored(published):
    buffer = make_buffer("numba")
    inbox = Inbox(buffer)
    writer = inbox.writer()
    writer.add(x=0)
    calls = atomics.atomics()

    def close_in_between(address, position, gate):
        if published:
            calls.store(address, position)
        inbox.close()
        return calls.store_then_load(address, position, gate)

    writer._exchange = close_in_between
    if published:
        writer.add(x=1)
    with pytest.raises(InboxClosedError, match="inbox was closed"):
        writer.add(x=2)
    assert listed(held(buffer)["x"]) == [0, 1][: 1 + published]


def test_closed_things_say_so():
    inbox = Inbox(make_buffer("numba"))
    closed, unused = inbox.writer(), inbox.writer()
    closed.close()
    closed.close()
    with pytest.raises(InboxClosedError, match="This writer is closed"):
        closed.add(x=0)
    inbox.close()
    inbox.close()
    for call in (inbox.drain, inbox.writer, lambda: pickle.dumps(unused), lambda: unused.add(x=0)):
        with pytest.raises(InboxClosedError, match=r"inbox (is|was) closed"):
            call()
    orphan = Inbox(make_buffer("numba")).writer()
    gc.collect()
    with pytest.raises(InboxClosedError, match="dropped its inbox"):
        orphan.add(x=0)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("dropped", [False, True])
def test_an_env_has_one_writer_at_a_time(used, dropped, monkeypatch):
    monkeypatch.setattr("fastbuf.parallel.inbox._DYING_SECONDS", 0)
    buffer = make_replay("numba", num_envs=3, n_step=9)
    with Inbox(buffer) as inbox:
        first = inbox.writer([0, 1])
        if used:
            first.add([0, 0], [0, 0], [0, 0], [1, 1], False)
        with pytest.raises(ValueError, match="env 1 already has a writer"):
            inbox.writer([2, 1])
        assert inbox.live_writers == 1
        if dropped:
            del first
        else:
            first.close()
        assert inbox.live_writers == 0
        add_step(inbox.writer(1), 1, 2)
        assert inbox.drain() == len(buffer) == 1 + 2 * used
    assert set(held(buffer)["steps"]) == {1}


def test_episodes_do_not_run_on_between_the_learners_own_adds_and_a_writers():
    buffer = make_replay("numba", n_step=9)
    add_step(buffer, 0, 1)
    with Inbox(buffer) as inbox:
        add_step(inbox.writer(), 1, 2)
    add_step(buffer, 2, 3)
    assert listed(held(buffer)["steps"]) == [1, 1, 1]


def test_only_one_copy_of_a_writer_can_be_used():
    buffer = make_buffer("numba")
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        twin = pickle.loads(pickle.dumps(writer))
        twin.add(x=1)
        for call in (lambda: writer.add(x=2), lambda: copy.deepcopy(twin)):
            with pytest.raises(RuntimeError, match="already been used"):
                call()
        with pytest.raises(TypeError, match=r"Pass each actor an inbox\.writer"):
            pickle.dumps(inbox)
    assert listed(held(buffer)["x"]) == [1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda buffer: Inbox([buffer]), "needs a fastbuf.Buffer or fastbuf.ReplayBuffer"),
        (lambda buffer: Inbox(type("ReplayBuffer", (), {})()), rf"got a {__name__}\.ReplayBuffer"),
        (lambda buffer: Inbox(buffer, ring_size=0), "ring_size"),
        (lambda buffer: Inbox(buffer, timeout=-1), "timeout"),
        (lambda buffer: Inbox(buffer, samples_per_insert=0), "samples_per_insert"),
        (lambda buffer: Inbox(buffer, slack=0), "slack"),
        (lambda buffer: Inbox(buffer).writer([2]), "has envs 0 to 1"),
        (lambda buffer: Inbox(buffer).writer([0, 0]), "more than once"),
        (lambda buffer: Inbox(buffer).writer([]), "at least one"),
        (lambda buffer: Inbox(buffer).writer([True, False]), "must be integers"),
        (lambda buffer: add_step(Inbox(buffer).writer(0), 0, 1, env_ids=[0]), "needs an env axis"),
        (lambda buffer: Inbox(make_buffer("numba")).writer([0]), "has no envs"),
    ],
)
def test_bad_options_are_refused(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(make_replay("numba", num_envs=2))


def test_too_little_shared_memory_is_an_error_at_construction():
    buffer = make_buffer("numba", 1, {"x": Field((2**20,))})
    with pytest.raises(
        MemoryError, match=r"needs .* TiB of shared memory, but .* free\. Pass a smaller ring_size"
    ):
        Inbox(buffer, ring_size=2**30)


def test_memory_that_runs_out_while_a_ring_is_made_is_the_same_error():
    resource = pytest.importorskip("resource")
    with Inbox(make_buffer("numba")) as inbox:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            with pytest.raises(MemoryError, match="of shared memory"):
                inbox.writer()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert inbox.live_writers == 0
        inbox.writer().add(x=1)
        assert inbox.drain() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems may compress zeros")
def test_a_ring_has_all_its_pages_and_no_name():
    made = segment.Segment.create(1 << 20)
    status = segment.os.fstat(made._descriptor)
    assert (status.st_nlink, status.st_size) == (0, 1 << 20)
    assert status.st_blocks * 512 >= 1 << 20


def test_rings_also_work_where_there_is_no_dev_shm_and_with_large_steps(monkeypatch):
    monkeypatch.setattr(segment, "_IN_MEMORY", "/no/such/folder")
    buffer = make_replay("numba", 8, Field((2**16,), "uint8"), num_envs=2, n_step=9)
    assert ring.slot_size(buffer._core.layout, 2) > feed._LARGE_SLOT_BYTES
    with Inbox(buffer) as inbox:
        writer, ones = inbox.writer(), np.ones((2, 2**16), np.uint8)
        for t in range(4):
            writer.add(ones * t, [0, 0], [0, 0], ones * (t + 1), False)
    assert listed(held(buffer)["steps"]) == [4, 4, 3, 3, 2, 2, 1, 1]
    assert (held(buffer)["next_obs"] == 4).all()


@pytest.mark.may_skip(reason="needs an LLVM that can compile for ARM")
def test_on_arm_the_shared_words_get_acquire_and_release_instructions():
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this LLVM cannot compile for ARM")
    words = machine.emit_assembly(binding.parse_assembly(atomics.source())).split()
    accesses = [word for word in words if word in ("ldar", "stlr", "ldr", "str", "ldapr")]
    assert accesses == ["ldar", "stlr", "stlr", "ldar"]


@pytest.mark.parametrize("envs", [1, 2, 8])
@pytest.mark.parametrize("bad", [0, 2, 4])
@pytest.mark.parametrize("call", ["drain", "close"])
def test_a_priority_that_a_newer_alpha_cannot_take_costs_only_its_step(backend, envs, bad, call):
    buffer = make_replay(backend, 64, num_envs=envs, priority=Prioritized())
    with Inbox(buffer) as inbox:
        writer, zeros = inbox.writer(), np.zeros(envs)
        buffer.alpha = 10
        for t in range(5):
            priority = np.where((np.arange(envs) == 0) & (t == bad), -1e35, 1)
            writer.add(zeros, np.arange(envs) * 10 + t, zeros, zeros.copy(), False, priority=priority)
        with pytest.raises(ValueError, match=r"Left out 1 .* priority 1e\+35"):
            getattr(inbox, call)()
        assert len(buffer) == 5 * envs - 1
        assert getattr(inbox, call)() in (None, 5 * envs - 1)
    rows = held(buffer, n_step=9)
    steps = dict(zip(rows["action"].tolist(), rows["steps"].tolist(), strict=True))
    expected = {env * 10 + t: 5 - t for env in range(envs) for t in range(5) if env or t > bad}
    assert steps == expected | {t: bad - t for t in range(bad)}


def test_records_with_such_priorities_are_reported_together():
    buffer = make_buffer("numba", priority=Prioritized())
    with Inbox(buffer) as inbox:
        (writer := inbox.writer()).extend(x=range(5), priority=[1e35, 1, 1e35, 1e35, 1])
        buffer.alpha = 10
        with pytest.raises(ValueError, match="Left out 3 "):
            inbox.drain()
        writer.add(x=5)
    assert listed(held(buffer)["x"]) == [1, 4, 5]
