"""Random programs that stop and resume at random moments still match the model."""

import copy
import pickle

import pytest
from buffers.test_state_machine import BufferMachine, ReplayMachine, capacities
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test
from support import assert_same

import fastbuf
from fastbuf.checkpoint import manifest

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


def resuming(machine, path):
    class Resuming(machine):
        def loaded(self, **options):
            self.buffer.save(path, compress=self.rng.random() < 0.3)
            on_disk = self.backend == "numba" and self.rng.random() < 0.3
            return fastbuf.load(
                path, backend=self.backend, storage_dir=path.parent if on_disk else None, **options
            )

        @rule(way=st.sampled_from(["file", "pickle", "deepcopy"]))
        def resume(self, way):
            self.write()
            old = self.buffer
            if way == "file":
                self.buffer = self.loaded()
            else:
                self.buffer = pickle.loads(pickle.dumps(old)) if way == "pickle" else copy.deepcopy(old)
            if self.model.masses():
                batch = self.buffer.sample(8)
                assert_same(batch, old.sample(8))
                self.model.drawn(batch.ids.tolist())

        @rule(capacity=capacities)
        def resize(self, capacity):
            self.write()
            self.buffer = self.loaded(capacity=capacity)
            self.model.first_after_clear = len(self.model.records) - len(self.model.ids())
            self.model.capacity = capacity

    return Resuming


@pytest.mark.parametrize("machine", [BufferMachine, ReplayMachine])
def test_random_programs_that_resume_match_the_model(backend, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 300)  # so that links cross chunks
    share = 4 if machine is ReplayMachine else 15
    resumer = resuming(machine, tmp_path / "buffer.npz")
    run_state_machine_as_test(
        lambda: resumer(backend), settings=settings(max_examples=settings().max_examples // share)
    )
