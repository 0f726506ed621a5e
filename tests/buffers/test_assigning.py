"""Assigning an option takes effect or is refused. Other attributes are left alone."""

import pickle

import pytest
from support import listed, make_buffer, make_replay, played, proportional
from test_hindsight import GOALS, reached

import fastbuf
from fastbuf import Field, Goals, Hindsight, Mix

pytestmark = pytest.mark.filterwarnings("error")

OBJECTS = {
    "uniform": lambda: make_replay("numba"),
    "prioritized": lambda: make_replay("numba", priority=proportional()),
    "held": lambda: make_replay("numba", priority=proportional(initial="held")),
    "records": lambda: make_buffer("numba"),
    "mix": lambda: Mix([(make_buffer("numba"), 1)]),
    "hindsight": lambda: Hindsight(make_replay("numba", obs=GOALS), reached),
    "goals": lambda: Goals(make_replay("numba")),
}


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("uniform", "compress", r"ReplayBuffer\(\.\.\., compress="),
        ("uniform", "frame_stack", "fixed"),
        ("uniform", "capacity", "fixed"),
        ("uniform", "seed", r"seed\(n\)"),
        ("uniform", "alpha", "Prioritized"),
        ("uniform", "max_priority", "Prioritized"),
        ("prioritized", "beta_increment", r"Prioritized\(beta_increment="),
        ("prioritized", "eps", "fixed"),
        ("held", "max_priority", "priority=p"),
        ("records", "num_envs", "fixed"),
        ("mix", "parts", "fixed"),
        ("hindsight", "strategy", "fixed"),
        ("hindsight", "reward_fn", "fixed"),
        ("goals", "discount", "fixed"),
    ],
)
def test_an_assignment_that_would_have_no_effect_is_refused(kind, name, words):
    target = OBJECTS[kind]()
    before = getattr(target, name, None)
    with pytest.raises(AttributeError, match=words):
        setattr(target, name, 2)
    assert getattr(target, name, None) == before


@pytest.mark.parametrize("kind", ["uniform", "records", "mix", "hindsight", "goals"])
def test_other_attributes_are_left_alone(kind):
    target = OBJECTS[kind]()
    for name in ("name", "step", "steps", "size", "seeds", "beta1", "epoch_count"):
        setattr(target, name, 2)
        assert getattr(target, name) == 2


class Own(fastbuf.Buffer):
    __slots__ = ("eps",)


def test_a_pickle_opens_with_attributes_that_are_named_like_options():
    buffer = Own(4, {"x": Field()}, output="numpy")
    buffer.eps = 4
    vars(buffer).update(alpha=3, floor=2)  # as earlier releases allowed
    buffer.add(x=5)
    opened = pickle.loads(pickle.dumps(buffer))
    assert (opened.eps, opened.floor, vars(opened)["alpha"], listed(opened.sample(2).x)) == (4, 2, 3, [5, 5])


def test_alpha_and_max_priority_take_effect_and_are_saved(backend, tmp_path):
    buffer = played(backend, 4, priority=proportional())
    buffer.update_priorities(buffer.ids(), [1, 4, 9, 16])
    buffer.alpha, buffer.max_priority = 0.5, 0.25
    for name, value in [("alpha", -1), ("max_priority", float("nan"))]:
        with pytest.raises(ValueError, match=name):
            setattr(buffer, name, value)
    buffer.save(tmp_path / "file")
    for each in (buffer, fastbuf.load(tmp_path / "file", backend=backend)):
        each.extend([[0, 0, 0]], [0], [0], [[0, 0, 1]], False)
        assert (each.alpha, each.stats()["total_mass"]) == (0.5, pytest.approx(2 + 3 + 4 + 0.5))


def test_the_other_spelling_of_n_step_is_refused(backend):
    buffer = make_replay(backend)
    with pytest.raises(AttributeError, match=r"buffer\.n_step = 3"):
        buffer.n_steps = 3
    assert buffer.n_step == 1
