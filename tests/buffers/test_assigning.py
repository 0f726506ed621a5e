"""Assigning an option takes effect or warns. Other attributes are left alone."""

import pickle

import pytest
from support import listed, make_buffer, make_replay, played, proportional
from test_hindsight import GOALS, reached

import fastbuf
from fastbuf import BufferWarning, Field, Goals, Hindsight, Mix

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
        ("uniform", "n_steps", "named n_step"),
        ("uniform", "nstep", "named n_step"),
        ("uniform", "Gamma", "named gamma"),
        ("uniform", "frame_stack", "fixed"),
        ("uniform", "seed", r"seed\(n\)"),
        ("uniform", "alpha", "Prioritized"),
        ("uniform", "max_priority", "Prioritized"),
        ("prioritized", "beta_increment", "fixed"),
        ("prioritized", "eps", "fixed"),
        ("prioritized", "maxpriority", "named max_priority"),
        ("held", "max_priority", "priority="),
        ("records", "num_envs", "fixed"),
        ("mix", "share", "named shares"),
        ("mix", "parts", "fixed"),
        ("hindsight", "strategy", "fixed"),
        ("hindsight", "reward_fn", "fixed"),
        ("hindsight", "ratios", "named ratio"),
        ("goals", "discount", "fixed"),
    ],
)
def test_an_assignment_without_effect_warns_at_its_line(kind, name, words):
    with pytest.warns(BufferWarning, match=words) as caught:
        setattr(OBJECTS[kind](), name, 2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("kind", ["uniform", "records", "mix", "hindsight", "goals"])
def test_other_attributes_are_left_alone(kind):
    target = OBJECTS[kind]()
    for name in (
        "name",
        "step",
        "steps",
        "size",
        "seeds",
        "beta1",
        "epoch_count",
        "episodes",
        "batch_nbytes",
    ):
        setattr(target, name, 2)
        assert getattr(target, name) == 2


class Own(fastbuf.Buffer):
    """As written before buffers had members with these names."""

    def __init__(self, **options):
        self.alpha = self.seed = 3
        super().__init__(4, {"x": Field()}, output="numpy", **options)
        self.max_priority = self.num_envs = self.eps = self.column = self.choices = self.starts = 4


def test_a_subclass_keeps_attributes_of_its_own():
    buffer = Own()
    buffer.add(x=5)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert (each.alpha, each.seed, each.max_priority, each.num_envs, each.eps) == (3, 3, 4, 4, 4)
        assert listed(each.sample(2).x) == listed(next(each.epoch(1)).x) * 2 == [5, 5]


class Labelled(Mix):
    def __init__(self, parts):
        self.shares = {"demos": 1}
        super().__init__(parts)


class Described(Mix):
    shares = property(lambda self: "all demos")


def test_a_subclass_of_mix_keeps_shares_of_its_own():
    for cls, shares in [(Labelled, {"demos": 1}), (Described, "all demos")]:
        mix = cls([(played("numba"), 3), (played("numba"), 1)])
        assert (mix.shares, mix.sample(8).source.sum(), ", 0.25)" in repr(mix)) == (shares, 2, True)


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
