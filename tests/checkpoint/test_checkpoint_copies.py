"""Pickle and deepcopy."""

import copy
import enum
import pickle
import sys
import threading

import pytest
from support import add_step, assert_same, held, make_buffer
from test_checkpoint import assert_same_future, eventful

import fastbuf
from fastbuf import Field


class Side(enum.Enum):
    LEFT = 0


class Tagged(fastbuf.ReplayBuffer):
    __slots__ = ("tag",)

    def __init__(self, tag):
        super().__init__(4, Field(), Field(), output="numpy")
        self.tag, self._notes, self.itself = tag, ["one"], self


class Guarded(fastbuf.Buffer):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "guard"}

    def __setstate__(self, state):
        vars(self).update(state, guard="new")


@pytest.fixture(params=["pickle", "deepcopy"])
def clone(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda value: pickle.loads(pickle.dumps(value))


def test_a_copy_is_independent_and_has_the_same_future(backend, clone):
    buffer = eventful(backend)
    twin = clone(buffer)
    assert twin.backend == backend
    assert_same_future(twin, buffer)


def test_a_subclass_keeps_its_class_and_attributes(clone):
    buffer = Tagged("mine")
    add_step(buffer, 1, 2)
    twin, same_twin = clone([buffer, buffer])
    assert (type(twin), twin.tag, twin._notes) == (Tagged, "mine", ["one"])
    assert twin.itself is twin is same_twin
    assert twin._notes is not buffer._notes
    assert_same(held(twin), held(buffer))


def test_a_subclass_may_choose_its_own_state(clone):
    buffer = Guarded(4, {"x": Field()}, output="numpy")
    buffer.guard, buffer.kept = threading.Lock(), 3
    twin = clone(buffer)
    twin.add(x=1)
    assert (twin.guard, twin.kept, len(twin), len(buffer)) == ("new", 3, 1, 0)


def test_any_dict_key_survives(clone):
    buffer = make_buffer("numba", fields={"x": {Side.LEFT: Field()}})
    buffer.add(x={Side.LEFT: 5})
    assert clone(buffer).get(0).x[Side.LEFT] == 5


def test_a_pickle_from_a_gpu_opens_without_one(cupy, monkeypatch):
    buffer = eventful("cupy", output="cupy", device=cupy.cuda.Device(0))
    data, expected = pickle.dumps(buffer), held(buffer)
    assert pickle.loads(data).output == "cupy"
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(fastbuf.BufferWarning, match="now on the CPU"):
        twin = pickle.loads(data)
    assert (twin.backend, twin.output) == ("numba", "numpy")
    assert_same(held(twin), expected)


def test_a_pickle_opens_where_its_storage_dir_is_missing(tmp_path):
    data = pickle.dumps(eventful(storage_dir=tmp_path / "scratch"))
    (tmp_path / "scratch").rmdir()
    with pytest.warns(fastbuf.BufferWarning, match="now in memory"):
        assert_same(held(pickle.loads(data)), held(eventful()))
