"""The warm-up, and the samples-per-insert limit that holds actors and learner to a replay ratio."""

import threading

import numpy as np
import pytest
from support import make_buffer, make_replay

from fastbuf.parallel import Inbox, InboxClosedError


def add_until_held(writer):
    for count in range(10_000):
        try:
            writer.add(x=0)
        except TimeoutError as error:
            assert "samples_per_insert holds it back" in str(error)  # noqa: PT017
            return count
    pytest.fail("the writer was never held")


def test_a_writer_is_held_until_the_learner_has_sampled(backend):
    buffer = make_buffer(backend, 64)
    with Inbox(buffer, samples_per_insert=4, warmup=10, slack=5, timeout=0) as inbox:
        writer = inbox.writer()
        assert add_until_held(writer) == 15
        assert inbox.drain() == 15
        assert add_until_held(writer) == 0
        buffer.sample(12)
        assert inbox.drain() == 0
        assert add_until_held(writer) == 3


def test_the_learner_is_held_until_the_writers_have_added(backend):
    buffer = make_buffer(backend, 64)
    with Inbox(buffer, samples_per_insert=0.5, warmup=2, timeout=0.01) as inbox:
        writer = inbox.writer()
        writer.add(x=0)
        with pytest.raises(TimeoutError, match="for 1 more steps"):
            inbox.drain()
        writer.add(x=0)
        assert inbox.drain() == 2
        buffer.sample(3)
        with pytest.raises(TimeoutError, match="for 6 more steps"):
            inbox.drain()
        assert inbox.drain(wait=False) == 0
        writer.extend(x=np.zeros(6))
        assert inbox.drain() == 6


def test_a_resumed_buffer_needs_no_second_warm_up_and_its_earlier_samples_do_not_count():
    buffer = make_buffer("numba", 64)
    buffer.extend(x=np.zeros(20))
    buffer.sample(1000)
    with Inbox(buffer, samples_per_insert=1, warmup=10, slack=3, timeout=0) as inbox:
        writer = inbox.writer()
        assert inbox.drain() == 0
        assert add_until_held(writer) == 3


def test_an_idle_writer_does_not_sit_on_what_the_others_need():
    with Inbox(make_buffer("numba"), samples_per_insert=1, warmup=60, slack=4, timeout=0) as inbox:
        busy, _idle = inbox.writer(), inbox.writer()
        added = 0
        while count := add_until_held(busy):
            added += count
            inbox.drain(wait=False)
        assert 64 <= added <= 65


def test_the_learner_does_not_wait_for_writers_that_have_ended():
    with Inbox(make_buffer("numba"), warmup=5, timeout=20) as inbox:
        writer = inbox.writer()
        writer.add(x=0)
        threading.Timer(0.02, writer.close).start()
        assert inbox.drain() == 1


def test_closing_wakes_a_waiting_learner():
    inbox = Inbox(make_buffer("numba"), warmup=5, timeout=20)
    _writer = inbox.writer()
    threading.Timer(0.02, inbox.close).start()
    with pytest.raises(InboxClosedError):
        inbox.drain()


@pytest.mark.parametrize("batch_size", [4, 200])  # the writers are the faster side, and then the learner
def test_the_ratio_holds_throughout_a_run(batch_size):
    def act(writer):
        with pytest.raises(InboxClosedError):  # noqa: PT012
            while True:
                writer.add([0, 0], [0, 0], [0, 0], [0, 0], False)

    buffer = make_replay("numba", 64, num_envs=6)
    with Inbox(buffer, samples_per_insert=2, warmup=30, slack=10, timeout=20) as inbox:
        threads = [threading.Thread(target=act, args=(inbox.writer([i, i + 3]),)) for i in range(3)]
        for thread in threads:
            thread.start()
        for batches in range(25):
            inbox.drain()
            ahead = buffer.stats()["added"] - 30 - batches * batch_size / 2
            assert 0 <= ahead <= 10 + 2 * 6  # the slack, and two adds of each writer
            buffer.sample(batch_size)
    for thread in threads:
        thread.join()
