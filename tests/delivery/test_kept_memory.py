"""The memory that a buffer keeps for batches: never taken from a holder, and within one budget."""

import bdb
import contextlib
import cProfile
import sys

import numpy as np
import pytest
from support import listed, make_buffer, make_replay

from fastbuf import Field, Mix
from fastbuf._delivery import leases


class Stepper(bdb.Bdb):
    """Steps into calls and looks at their variables, as pdb does, and after so many stops continues."""

    def __init__(self, stops):
        super().__init__()
        self.stops = stops

    def user_line(self, frame):
        self.seen, self.stops = frame.f_locals, self.stops - 1
        self.set_step() if self.stops > 0 else self.set_continue()


def watching(install):
    def run(call, stops):
        def watch(frame, event, _):
            nonlocal stops
            frame.f_locals  # noqa: B018 (which copies the variables, and so changes their reference counts)
            if (stops := stops - 1) <= 0:
                install(None)
            return watch

        install(watch)
        return call()

    return run


WATCHERS = {
    "debugger": lambda call, stops: Stepper(stops).runcall(call),
    "tracer": watching(sys.settrace),
    "profile hook": watching(sys.setprofile),
    "cProfile": lambda call, _: cProfile.Profile().runcall(call),
}


@contextlib.contextmanager
def hooks_restored():
    trace, profile = sys.gettrace(), sys.getprofile()
    try:
        yield
    finally:
        sys.settrace(trace), sys.setprofile(profile)


@pytest.mark.parametrize("output", ["numpy", pytest.param("torch", marks=pytest.mark.with_torch)])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("mixed", [False, True])
def test_an_unread_batch_stays_intact_however_its_call_was_watched(request, watcher, output, mixed):
    if output == "torch":
        request.getfixturevalue("torch")
    for stops in range(1, 150, 7):
        sources = [make_buffer("numba", 99, output=output) for _ in range(2)]
        for buffer in sources:
            buffer.extend(x=np.arange(99))
        source, twin = (Mix([(buffer, 1)]) if mixed else buffer for buffer in sources)
        for _ in range(3):
            source.sample(8), twin.sample(8)
        assert sources[0].batch_nbytes > 0
        with hooks_restored():
            kept = WATCHERS[watcher](lambda source=source: source.sample(8), stops)
        for _ in range(3):
            source.sample(8)
        assert listed(kept.x) == listed(twin.sample(8).x), f"after {stops} stops"


def test_changing_the_base_of_a_field_spoils_no_later_batch():
    buffer = make_buffer("numba", 99)
    buffer.extend(x=np.arange(99))
    for _ in range(4):
        field = buffer.sample(8).x
        assert (field.shape, field.flags.writeable) == ((8,), True)
        field.base.shape, field.base.flags.writeable = (2, 4), False
        del field
    assert buffer.batch_nbytes > 0


@pytest.mark.parametrize("keep", [False, True], ids=["dropped", "one field kept"])
def test_all_kinds_of_batch_share_one_budget_that_clear_gives_back(monkeypatch, keep):
    monkeypatch.setattr(leases, "BUDGET", 2**20)
    buffer, frames = make_replay("numba", 16, Field((1024,), "uint8")), np.zeros((16, 1024), np.uint8)
    buffer.extend(frames, np.arange(16), np.zeros(16), frames + 0, False)
    sizes, kept = [], []
    for length in [*range(4, 12)] * 3:
        for _ in range(2):
            batch = buffer.sample_sequences(16, length)
            kept += [(batch.action, listed(batch.ids))] * keep
            sizes.append(buffer.batch_nbytes)
    assert 2**19 < max(sizes) <= 2**20
    buffer.clear()
    assert buffer.batch_nbytes == 0
    assert all(listed(action) == ids for action, ids in kept)
