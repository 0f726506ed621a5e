"""Random programs, run on a buffer and on the model, must give the same bits.

Hypothesis picks the options and the calls. Bulk data comes from a NumPy generator that it seeds, which is
many times faster than drawing each value. Set HYPOTHESIS_PROFILE=thorough for a long run.
"""

import contextlib
import copy
import importlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from model import Model, ReplayModel, map_leaves
from read_rules import RowRules, StepRules
from support import assert_same, held, host, listed, make_buffer, make_replay

from fastbuf import EmptyBufferError, Field, Hindsight, Mix, Prioritized, Terms, load
from fastbuf.backends.cuda.graphs import CupyGraphs
from fastbuf.fields import like

# The data is odd on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")

NESTED = {"a": {"b": Field((), "int16")}, "c": (Field((3,), "bool"), {"d": Field((2, 1), "float64")})}
RECORDS = [
    {"x": Field()},
    {"x": Field((3,), "uint8"), "y": Field((), "int64"), "z": Field((2,), "float16", default=0.5)},
    {"x": Field((1,), "uint32"), "tree": NESTED, "flag": Field((), "bool", default=True)},
    {"x": Field((3,), "bfloat16"), "y": Field((), "bfloat16", default=0.1)},
]
GOALS = {
    "frames": Field((2, 2), "uint8"),
    "desired_goal": Field((2,), "int16"),
    "achieved_goal": Field((2,), "int16"),
}
# Each observation spec with its frame_stack option.
OBSERVATIONS = [
    (GOALS, None),
    (GOALS, {"frames": 2}),
    (GOALS, 2),
    (Field(), None),
    (Field((3,), "int8"), None),
    (NESTED, None),
    (Field((3, 2), "uint8"), 3),
    (Field((4, 1), "float32"), 2),
    (Field((5,), "float16"), 5),
    (Field((1, 2), "int32"), 1),
    (Field((3,), "bfloat16"), 3),
    ({"left": Field((2, 3), "uint8"), "right": Field((4,), "float64")}, 2),
    (
        {"pixels": Field((4, 3), "uint8"), "state": (Field(), Field((), "bool")), "depth": Field((6,))},
        {"pixels": 4, "depth": 2},
    ),
]
# Their stacks fit either axis.
FRAMES = [
    (Field((4, 9, 4), "uint8"), 4),
    (Field((3, 7, 9), "uint8"), 3),
    (Field((2, 5, 2), "float16"), 2),
    (Field((2, 12), "float64"), 2),
    (Field((6, 8), "int16"), None),
    (Field((2, 9, 2), "bfloat16"), 2),
    (GOALS, 2),
    (GOALS, {"frames": 2}),
    (
        {"left": Field((2, 9, 6), "uint8"), "state": (Field(), Field((), "bool")), "depth": Field((3, 5, 3))},
        {"left": 2, "depth": 3},
    ),
]
HISTORIES = [
    (Field((12,)), Terms([1, 2, 1], 3)),
    (Field((1, 16), "uint8"), Terms([3, 1, 2, 1], [2, 5, 1, 3])),
    (Field((9,), "bfloat16"), Terms([1, 3], [3, 2])),
    (Field((40,), "float64"), Terms([2], 20)),
    (
        {"policy": Field((7,), "float16"), "pixels": Field((2, 5, 2), "uint8"), "critic": Field((8,))},
        {"policy": Terms([1, 1], [1, 6]), "pixels": 2, "critic": Terms([1, 3], 2)},
    ),
]
FEWER = settings(max_examples=settings().max_examples // 3)
ACTIONS = [
    Field((), "int64"),
    Field((2, 2)),
    {"move": Field((2,), "float16"), "use": (Field((), "uint8"), Field((), "bool"))},
]
EXTRAS = [
    {},
    {"log_prob": Field(default=-1.0)},
    {"value": Field((3,), "bfloat16", default=0.1)},
    {"mask": Field((3,), "bool", default=True), "memory": {"h": Field((2,)), "age": Field((), "uint16")}},
]
PRIORITIES = [0.0, 0.0, 2.0**-20, 0.25, -0.5, 1.0, 3.0, -7.0, 1024.0]

# Tiny rings wrap often. The larger ones reach what only they have: deeper trees, fuller pages of the pool.
capacities = st.sampled_from([*range(1, 13), 17, 25, 33, 66])
seeds = st.integers(0, 2**32 - 1)
n_steps = st.sampled_from([3, 1, 2, 5, 20])
gammas = st.sampled_from([0.5, 0.99, 0.0, 1.0])
prioritized = st.builds(
    Prioritized,
    alpha=st.sampled_from([0.6, 0.0, 1.0, 2.0]),
    beta=st.sampled_from([0.4, 0.0, 1.0]),
    beta_increment=st.sampled_from([0.0, 0.25]),
    eps=st.sampled_from([0.0, 1e-6, 0.5]),
    floor=st.sampled_from([0.0, 0.0, 1.0]),
    normalize=st.sampled_from(["batch", "buffer"]),
    initial=st.sampled_from(["seen", "held"]),
)
id_shapes = st.sampled_from([(4,), (), (1,), (9,), (2, 3), (0,)])


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_values(rng, spec, leading=()):
    """Draw from a few awkward values, so that different observations often share most of their bytes."""

    def leaf(field):
        dtype = np.dtype(field.dtype)
        if dtype.kind == "f":
            largest = 2.0**128 - 2.0**119 - 2.0**104 if field.bfloat16 else np.finfo(dtype).max
            values = [0.0, -0.0, 0.1, -3.0, np.nan, np.inf, largest, np.finfo(dtype).tiny]
        elif dtype.kind == "b":
            values = [False, True]
        else:
            values = [0, 1, 2, 77, np.iinfo(dtype).min, np.iinfo(dtype).max]
        return np.asarray(np.array(values, dtype)[rng.integers(len(values), size=leading + field.shape)])

    return map_leaves(leaf, spec)


def disguised(rng, tree, backend):
    """Return the same values in the forms that callers use. Half the calls stay exact, for the fast path."""

    def leaf(array):
        form = pick(rng, ["exact", "wide", "strided", "fortran", "frozen", "python", "numpy", "extra axis"])
        if form == "wide" and array.dtype != np.int64:  # float64 cannot hold every int64
            return array.astype(np.float64)
        if form == "strided":
            return np.stack([array, np.zeros_like(array)], axis=-1)[..., 0]
        if form == "fortran":
            return np.array(array, order="F")
        if form == "python" and array.size:
            return array.tolist()
        if form == "numpy":
            return array.copy()[()]
        if form == "extra axis":
            return array.copy()[..., None]
        array = array.copy()
        array.flags.writeable = form != "frozen"
        return array

    tree = map_leaves(leaf if rng.random() < 0.5 else np.copy, tree)
    if backend == "cupy" and rng.random() < 0.6:
        return map_leaves(lambda value: on_device(rng, value), tree)
    return tree


def on_device(rng, value):
    """Move most arrays to the GPU, some with gaps between their rows or between their elements."""
    if not isinstance(value, np.ndarray) or rng.random() < 0.2:
        return value
    cupy = importlib.import_module("cupy")
    gap = pick(rng, [None, None, min(1, value.ndim), value.ndim])
    if gap is None:
        return cupy.asarray(np.array(value, order="C"))
    padded = np.ascontiguousarray(np.stack([value, np.zeros_like(value)], axis=gap))
    return cupy.asarray(padded)[(*[slice(None)] * gap, 0, ...)]


def some_leaves(rng, spec):
    """Return a spec with some of its dicts' entries left out."""
    if isinstance(spec, dict):
        kept = pick(rng, list(spec))
        return {key: some_leaves(rng, spec[key]) for key in spec if key == kept or rng.random() < 0.5}
    return tuple(some_leaves(rng, part) for part in spec) if isinstance(spec, tuple) else spec


def rows_of(columns, shape):
    return [map_leaves(lambda column, at=at: np.asarray(column[at]), columns) for at in np.ndindex(shape)]


def columns_of(rows):
    return map_leaves(lambda *values: np.stack(values), *rows)


class CommonRules(RowRules, RuleBasedStateMachine):
    """The calls that both buffers have. A subclass sets `buffer`, `model`, `rng` and `updatable`."""

    def __init__(self, backend, graphs=None):
        """With `graphs`, batches stay on the GPU, so that calls can be captured."""
        super().__init__()
        self.backend, self.graphs, self.output = backend, graphs, graphs.output if graphs else "numpy"
        self.replays = []  # each runs a captured call on new values, and checks it against the model

    def assert_finds_nothing(self, draw):
        def draw_and_wait():
            draw()
            self.buffer.check()

        with pytest.raises(EmptyBufferError):
            draw_and_wait() if self.graphs else draw()  # on the GPU, the error may be late

    def disguised(self, tree):
        return disguised(self.rng, tree, self.backend)

    def write(self):
        """Make one valid call that adds data."""
        raise NotImplementedError

    def spoiled_write(self, wrong):
        """Make a call that would add data, but for the arguments in `wrong`."""
        raise NotImplementedError

    def supplied(self, fields):
        """Leave out some of the fields that have a default."""
        optional = [name for name, spec in fields.items() if getattr(spec, "default", None) is not None]
        return {name: fields[name] for name in fields if name not in optional or self.rng.random() < 0.5}

    def some_priorities(self, shape):
        """Return a priority argument and the value that it gives each row."""
        # Some always top the largest so far, so that a mistake in tracking it cannot hide.
        choices = [*PRIORITIES, self.model.largest_seen + 1, -self.model.largest_seen - 2]
        if self.rng.random() < 0.2:
            priority = pick(self.rng, choices)
            return pick(self.rng, [float, np.float32])(priority), [priority] * int(np.prod(shape))
        priorities = np.asarray(self.rng.choice(choices, shape), np.float32)
        return self.disguised(priorities), priorities.ravel().tolist()

    def maybe_priorities(self, shape):
        return (
            self.some_priorities(shape) if self.model.priority and self.rng.random() < 0.5 else (None, None)
        )

    def issued_ids(self, shape):
        """Return held ids with duplicates, just-evicted ids and the padding id."""
        recent = range(len(self.model.records))[-self.model.capacity - 2 :]
        return np.asarray(self.rng.choice([-1, *recent], shape), np.int64)

    def as_ids(self, ids):
        ids = pick(self.rng, [ids, ids.astype(np.int32), ids.tolist() if ids.size else ids])
        return on_device(self.rng, ids) if self.backend == "cupy" and self.rng.random() < 0.5 else ids

    @invariant()
    def holds_what_the_model_holds(self):
        self.buffer.check()
        ids = np.array(self.model.ids(), np.int64)
        assert len(self.buffer) == len(ids)
        assert_same(held(self.buffer), self.model.get(ids))
        if self.model.priority:
            assert_same(self.buffer.priorities(ids), np.array(self.model.priorities(), np.float64))
        stats, expected = self.buffer.stats(), self.model.stats()
        assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-12, abs=0)

    @rule(batch_size=st.sampled_from([16, 1, 3, 40]), beta=st.sampled_from([None, None, 0.0, 0.7]))
    def sample(self, batch_size, beta):
        beta = beta if self.model.priority else None
        if not self.model.masses():
            self.assert_finds_nothing(lambda: self.buffer.sample(batch_size, beta=beta))
        else:
            self.check_batch(host(self.buffer.sample(batch_size, beta=beta)), batch_size, beta)

    def check_batch(self, batch, batch_size, beta):
        ids = batch["ids"].tolist()
        assert len(ids) == batch_size
        assert set(ids) <= set(self.model.masses())
        # Weights go through pow, whose last bit is the platform's.
        np.testing.assert_allclose(batch["weight"], self.model.drawn(ids, beta), rtol=1e-6)
        assert_same(batch, {**self.model.get(ids), "weight": batch["weight"].astype(np.float32)})

    @precondition(lambda self: self.model.ids())
    @rule(shape=id_shapes)
    def get(self, shape):
        ids = np.asarray(self.rng.choice(self.model.ids(), shape), np.int64)
        assert_same(self.buffer.get(self.as_ids(ids)), self.model.get(ids))

    @rule(batch_size=st.integers(1, 5), shuffle=st.booleans(), drop_last=st.booleans(), busy=st.booleans())
    def epoch(self, batch_size, shuffle, drop_last, busy):
        waiting = self.model.ids()
        batches = self.buffer.epoch(batch_size, shuffle=shuffle, drop_last=drop_last)
        while True:
            if busy and self.rng.random() < 0.5:
                self.write()
            waiting = [index for index in waiting if index in self.model.ids()]
            batch = next(batches, None)
            if batch is None:
                break
            ids = listed(batch.ids)
            assert len(set(ids)) == len(ids) == (batch_size if drop_last else min(batch_size, len(waiting)))
            assert set(ids) <= set(waiting)
            assert shuffle or ids == waiting[:batch_size]
            assert_same(batch, self.model.get(ids))
            waiting = [index for index in waiting if index not in ids]
        assert len(waiting) < (batch_size if drop_last else 1)

    @rule(shape=id_shapes)
    def update(self, shape):
        ids = self.issued_ids(shape)
        columns = self.values(some_leaves(self.rng, self.updatable), shape)
        self.buffer.update(self.as_ids(ids), **self.disguised(columns))
        self.model.update(ids.ravel().tolist(), rows_of(columns, shape))

    @precondition(lambda self: self.model.priority)
    @rule(shape=id_shapes)
    def update_priorities(self, shape):
        ids = self.issued_ids(shape)
        argument, priorities = self.some_priorities(shape)
        self.buffer.update_priorities(self.as_ids(ids), argument)
        self.model.update_priorities(ids.ravel().tolist(), priorities)

    @precondition(lambda self: self.graphs)
    @rule(fresh=st.booleans(), times=st.sampled_from([3, 1, 8]))
    def capture_and_replay(self, fresh, times):
        """The graphs live on, so every other rule comes between their replays."""
        if fresh or not self.replays:
            self.buffer.prepare_capture(pool="worst")
            captures = self.captures() if self.rng.random() < 0.5 else [pick(self.rng, self.captures())]
            self.replays += [capture() for capture in captures]
        for _ in range(times):
            pick(self.rng, self.replays)()

    def captures(self):
        """Methods that each capture a call, and return a function for `replays`."""
        return [self.capture_add, self.capture_sample] + [self.capture_update] * bool(self.model.priority)

    def graph_of(self, call, inputs):
        """Capture `call(**inputs)`. Return a function that replays it on other inputs."""
        arrays = map_leaves(self.graphs.put, inputs)
        replay, result = self.graphs.capture(lambda: call(**arrays))
        frozen = {
            name: getattr(self.model, name) for name in ("n_step", "gamma") if hasattr(self.model, name)
        }

        def run(check, **values):
            """`check` gets the result, while the model has the options that the graph was captured with."""
            map_leaves(self.graphs.refill, arrays, values)
            replay()
            with mock.patch.multiple(self.model, **frozen) if frozen else contextlib.nullcontext():
                check(result)

        return run

    def capture_sample(self):
        beta = pick(self.rng, [None, None, 0.7]) if self.model.priority else None
        run = self.graph_of(lambda: self.buffer.sample(5, beta=beta), {})

        def check(batch):
            if self.model.masses():
                self.check_batch(host(batch), 5, beta)
            else:
                self.assert_finds_nothing(lambda: None)

        return lambda: run(check)

    def capture_update(self):
        def inputs():
            return {"ids": self.issued_ids((6,)), "priorities": self.rng.choice(PRIORITIES, 6)}

        run = self.graph_of(self.buffer.update_priorities, inputs())

        def replay():
            given = inputs()
            run(lambda _: self.model.update_priorities(*map(listed, given.values())), **given)

        return replay

    # Only once the ring has wrapped, or most programs would never fill it.
    @precondition(lambda self: len(self.model.records) - self.model.first_after_clear > self.model.capacity)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.model.clear()

    @rule(fault=st.sampled_from(["shape", "unknown field", "priority", "unknown id", "evicted id"]))
    def refused_call(self, fault):
        """The model is left alone, so the invariant shows that nothing changed."""
        if fault == "unknown id":
            ids = [*self.model.ids(), len(self.model.records)]
            with pytest.raises(IndexError):
                self.buffer.update(ids, **self.values(self.updatable, (len(ids),)))
            if self.model.priority:
                with pytest.raises(IndexError):
                    self.buffer.update_priorities(ids, 5000.0)
        elif fault == "evicted id":
            with pytest.raises(IndexError):
                self.buffer.get([*self.model.ids(), len(self.model.records) - len(self.model.ids()) - 1])
        else:
            name = pick(self.rng, list(self.updatable))
            wrong, message = {
                "shape": ({name: map_leaves(lambda _: np.zeros((7, 11)), self.updatable[name])}, name),
                "unknown field": ({"surplus": 1.0}, "surplus"),
                "priority": ({"priority": np.nan}, "(?i)priorit"),
            }[fault]
            with pytest.raises(ValueError, match=message):
                self.spoiled_write(wrong)

    def values(self, fields, shape):
        columns = random_values(self.rng, fields, shape)
        if "reward" in fields:  # finite, because the bits of a sum of NaNs are the platform's
            columns["reward"] = np.asarray(self.rng.normal(size=shape + fields["reward"].shape), np.float32)
        return columns


class BufferMachine(CommonRules):
    @initialize(
        capacity=capacities, fields=st.sampled_from(RECORDS), priority=prioritized | st.none(), seed=seeds
    )
    def build(self, capacity, fields, priority, seed):
        self.rng = np.random.default_rng(seed)
        options = {"priority": priority, "seed": seed, "output": self.output}
        self.buffer = make_buffer(self.backend, capacity, fields, **options)
        self.model = Model(capacity, fields, priority)
        self.updatable = fields

    @rule()
    def write(self):
        values = self.values(self.supplied(self.model.fields), ())
        argument, priorities = self.maybe_priorities(())
        new_id = self.buffer.add(priority=argument, **self.disguised(values))
        assert [listed(new_id)] == self.model.extend([values], priorities)

    @rule(count=st.sampled_from([3, 0, 1, 2, 7, 13, 30]))
    def extend(self, count):
        columns = self.values(self.supplied(self.model.fields), (count,))
        argument, priorities = self.maybe_priorities((count,))
        ids = self.buffer.extend(priority=argument, **self.disguised(columns))
        assert_same(ids, np.array(self.model.extend(rows_of(columns, (count,)), priorities), np.int64))

    def capture_add(self):
        fields = self.supplied(self.model.fields)
        run = self.graph_of(self.buffer.extend, self.values(fields, (3,)))

        def replay():
            columns = self.values(fields, (3,))
            expected = np.array(self.model.extend(rows_of(columns, (3,)), None), np.int64)
            run(lambda ids: assert_same(ids, expected), **columns)

        return replay

    def spoiled_write(self, wrong):
        self.buffer.add(**{**self.values(self.model.fields, ()), **wrong})


class LinkedMachine(CommonRules):
    """`Buffer(num_envs=...)`. An env's records are simply those of the model that have its number."""

    @initialize(
        capacity=capacities,
        fields=st.sampled_from(RECORDS),
        envs=st.sampled_from([3, 1, 2, 14]),
        priority=prioritized | st.none(),
        seed=seeds,
    )
    def build(self, capacity, fields, envs, priority, seed):
        self.rng, self.envs = np.random.default_rng(seed), envs
        self.updatable = fields = fields | {"is_first": Field((), "bool")}
        self.buffer = make_buffer(self.backend, capacity, fields, num_envs=envs, priority=priority, seed=seed)
        self.model = Model(capacity, fields, priority)

    def added(self, envs, rows, priorities):
        ids = self.model.extend(rows, priorities)
        for index, env in zip(ids, envs, strict=True):
            self.model.records[index].env = env
        return np.array(ids, np.int64)

    @rule()
    def write(self):
        envs, options = np.arange(self.envs), {}
        if self.rng.random() < 0.4:
            envs = self.rng.permutation(envs)[: self.rng.integers(self.envs) + 1]
            options["env_ids"] = self.as_ids(envs)
        where = self.rng.random(envs.shape) < pick(self.rng, [1, 0.6])
        columns, expected = self.values(self.supplied(self.model.fields), envs.shape), np.full(envs.shape, -1)
        options["where"] = None if where.all() else self.disguised(where)
        rows = [row for row, kept in zip(rows_of(columns, envs.shape), where, strict=True) if kept]
        expected[where] = self.added(envs[where], rows, None)
        assert_same(self.buffer.add(**self.disguised(columns), **options), expected)

    @rule(count=st.sampled_from([3, 1, 7, 30]))
    def extend(self, count):
        columns, env = self.values(self.model.fields, (count,)), int(self.rng.integers(self.envs))
        argument, priorities = self.maybe_priorities((count,))
        ids = self.buffer.extend(priority=argument, env_id=env, **self.disguised(columns))
        assert_same(ids, self.added([env] * count, rows_of(columns, (count,)), priorities))

    def spoiled_write(self, wrong):
        self.buffer.add(**{**self.values(self.model.fields, (self.envs,)), **wrong})

    @rule(
        length=st.sampled_from([2, 1, 4]),
        boundary=st.sampled_from(["inside", "cross", "pad"]),
        before=st.integers(0, 1),
    )
    def sample_sequences(self, length, boundary, before):
        length, records, windows = min(length, self.model.capacity), self.model.records, {}
        for start in self.model.ids():
            own = [-1] * before + [i for i in self.model.ids() if records[i].env == records[start].env]
            ids = own[own.index(start) - before :][: before + length]
            if boundary == "pad" or len(ids) == before + length:
                windows[start] = ids + [-1] * (before + length - len(ids))
        assert listed(self.buffer.starts(length, boundary=boundary)) == list(windows)
        assert listed(self.buffer.column("env_id")) == [records[i].env for i in self.model.ids()]

        def draw():
            return host(self.buffer.sample_sequences(6, length, boundary=boundary, before=before))

        if not (masses := {i: mass for i, mass in self.model.masses().items() if i in windows}):
            self.assert_finds_nothing(draw)
            return
        batch = draw()
        starts = batch["ids"][:, before].tolist()
        np.testing.assert_allclose(batch["weight"], self.model.drawn(starts, masses=masses), rtol=1e-6)
        ids = np.array([windows[start] for start in starts])
        assert_same(batch, self.model.get(ids) | {"valid": ids >= 0, "weight": batch["weight"]})


class ReplayMachine(StepRules, CommonRules):
    frame_axis, compress = 0, False

    @initialize(
        capacity=capacities,
        observation=st.sampled_from(OBSERVATIONS),
        action=st.sampled_from(ACTIONS),
        extras=st.sampled_from(EXTRAS),
        num_envs=st.sampled_from([None, 1, 2, 3, 5, 14]),
        n_step=n_steps,
        gamma=gammas,
        priority=prioritized | st.none(),
        upset=st.sampled_from([0.1, 0.02, 0.3]),
        seed=seeds,
    )
    def build(self, capacity, observation, action, extras, num_envs, n_step, gamma, priority, upset, seed):
        self.rng = np.random.default_rng(seed)
        self.obs, frame_stack = observation
        self.extras, self.num_envs = extras, num_envs
        self.upset = upset  # the chance of each kind of irregular step
        self.placeholders = seed % 2
        options = {"extras": extras, "n_step": n_step, "gamma": gamma, "priority": priority}
        # Not with goals, which are for hindsight.
        vectors = [] if self.has_goals() else [Field((3,)), Field((1,))]
        options["reward_space"] = pick(self.rng, [None, None, None, *vectors])
        storage = {"num_envs": num_envs, "frame_stack": frame_stack, "output": self.output}
        storage |= {"frame_axis": self.frame_axis, "compress": self.compress}
        self.buffer = make_replay(self.backend, capacity, self.obs, action, **storage, **options)
        self.model = ReplayModel(capacity, self.obs, action, **options)
        self.updatable = {"action": action, "reward": self.model.fields["reward"], **extras}
        if isinstance(frame_stack, dict):
            self.depths = {
                name: map_leaves(lambda _, name=name: frame_stack.get(name, 1), spec)
                for name, spec in self.obs.items()
            }
        else:
            self.depths = map_leaves(lambda _: frame_stack or 1, self.obs)
        self.current = [random_values(self.rng, self.obs) for _ in range(num_envs or 1)]

    def has_goals(self):
        return isinstance(self.obs, dict) and "desired_goal" in self.obs

    def rarely(self):
        return self.rng.random() < self.upset

    def shifted(self, stack, fresh, depth):
        if depth == 1 or self.rarely():
            return fresh
        if isinstance(depth, Terms):
            newer, start = fresh.copy().reshape(-1), 0
            for width, steps in zip(depth.widths, depth.steps, strict=True):
                newer[start:][: width * (steps - 1)] = stack.reshape(-1)[
                    start + width : start + width * steps
                ]
                start += width * steps
            return newer.reshape(stack.shape)
        axis = self.frame_axis
        return np.concatenate([*np.split(stack, depth, axis)[1:], np.split(fresh, depth, axis)[0]], axis)

    def nudged(self, array, field):
        """Change at most one element, which a partial comparison would miss."""
        array = array.copy()
        array.flat[self.rng.integers(array.size)] = random_values(self.rng, like(field, ()))
        return array

    def next_step(self, env, fields):
        """Make up an env's next step. After an ending it may or may not start from a new observation."""
        obs = map_leaves(self.nudged, self.current[env], self.obs) if self.rarely() else self.current[env]
        next_obs = map_leaves(self.shifted, obs, random_values(self.rng, self.obs), self.depths)
        flags = {"terminated": np.array(self.rarely()), "truncated": np.array(self.rarely())}
        resets = any(flags.values()) and self.rng.random() < 0.7
        self.current[env] = random_values(self.rng, self.obs) if resets else next_obs
        flags["has_next"] = np.array(not (self.placeholders and self.rarely()))
        return {"obs": obs, "next_obs": next_obs, **flags, **self.values(fields, ())}

    def arguments(self, columns):
        arguments = self.disguised(columns)
        for name in ["terminated", "truncated"]:
            if not columns[name].any() and self.rng.random() < 0.3:
                arguments[name] = pick(self.rng, [False, np.False_, None if name == "truncated" else 0])
        if columns["has_next"].all() and self.rng.random() < 0.7:
            arguments["has_next"] = pick(self.rng, [None, None, True])
        return arguments

    def write(self):
        fields = self.supplied(self.updatable)
        if self.num_envs is None:
            envs, shape, options = [0], (), {}
        elif self.rng.random() < 0.6:
            envs, shape, options = list(range(self.num_envs)), (self.num_envs,), {}
        else:
            chosen = self.rng.permutation(self.num_envs)[: self.rng.integers(self.num_envs) + 1]
            envs, shape, options = chosen.tolist(), chosen.shape, {"env_ids": self.as_ids(chosen)}
        where = np.ones(shape, bool)
        if self.rng.random() < 0.3:
            where = np.asarray(self.rng.random(shape) < 0.6)
            options["where"] = self.disguised(where)
        kept = np.flatnonzero(where)
        steps = [
            self.next_step(env, fields) if row in kept else self.junk(fields) for row, env in enumerate(envs)
        ]
        argument, priorities = self.maybe_priorities(shape)
        columns = columns_of(steps) if shape else steps[0]
        ids = self.buffer.add(**self.arguments(columns), priority=argument, **options)

        expected = np.full(len(envs), -1, np.int64)
        expected[kept] = self.model.add_steps(
            [envs[row] for row in kept],
            [steps[row] for row in kept],
            priorities and [priorities[row] for row in kept],
        )
        assert_same(ids, expected.reshape(shape))

    def captures(self):
        return [*super().captures(), self.capture_sequences]

    def capture_add(self):
        fields = self.supplied(self.updatable)
        envs = list(range(self.num_envs)) if self.num_envs else [0, 0]  # a lone env's steps go to `extend`
        masked = self.num_envs and self.rng.random() < 0.5
        mask = {"where": np.ones(len(envs), bool)} if masked else {}
        call = self.buffer.add if self.num_envs else self.buffer.extend
        run = self.graph_of(call, self.junk(fields, (len(envs),)) | mask)

        def replay():
            where = self.rng.random(len(envs)) < (0.6 if masked else 1)
            pairs = zip(envs, where, strict=True)
            steps = [self.next_step(env, fields) if wanted else self.junk(fields) for env, wanted in pairs]
            kept, expected = np.flatnonzero(where), np.full(len(envs), -1, np.int64)
            expected[kept] = self.model.add_steps([envs[i] for i in kept], [steps[i] for i in kept], None)
            run(lambda ids: assert_same(ids, expected), **columns_of(steps), **dict.fromkeys(mask, where))

        return replay

    def capture_sequences(self):
        # Few kinds, since each keeps one of the buffer's indexes for good.
        length, boundary = min(2, self.model.capacity), pick(self.rng, ["inside", "pad", "cross"])
        names = list(self.model.batch_fields)

        def draw():
            return self.buffer.sample_sequences(12, length, boundary=boundary)

        def check(batch):
            if self.model.starts(length, boundary):
                self.check_sequences(host(batch()), length, boundary, names)
            else:
                self.assert_finds_nothing(batch)

        check(draw)  # the call that must come before the capture
        run = self.graph_of(draw, {})
        return lambda: run(lambda batch: check(lambda: batch))

    def junk(self, fields, shape=()):
        """Return a step that has nothing to do with any env's episode."""
        step = {name: self.model.fields[name] for name in ["obs", "next_obs", "terminated", "truncated"]}
        return self.values({**step, "has_next": step["terminated"], **fields}, shape)

    def spoiled_write(self, wrong):
        shape = () if self.num_envs is None else (self.num_envs,)
        self.buffer.add(**{**self.junk(self.updatable, shape), **wrong})

    @rule(times=st.sampled_from([2, 1, 4]))
    def add(self, times):
        for _ in range(times):
            self.write()

    @rule(count=st.sampled_from([3, 1, 2, 7, 13, 26]))
    def extend(self, count):
        env = int(self.rng.integers(self.num_envs or 1))
        fields = self.supplied(self.updatable)
        steps = [self.next_step(env, fields) for _ in range(count)]
        argument, priorities = self.maybe_priorities((count,))
        ids = self.buffer.extend(**self.arguments(columns_of(steps)), env_id=env, priority=argument)
        assert_same(ids, np.array(self.model.add_steps([env] * count, steps, priorities), np.int64))

    @precondition(lambda self: self.num_envs)
    @rule(count=st.sampled_from([3, 1, 6]))
    def extend_by_a_block(self, count):
        envs, fields = list(range(self.num_envs)), self.supplied(self.updatable)
        block = [[self.next_step(env, fields) for env in envs] for _ in range(count)]
        argument, priorities = self.maybe_priorities((count, len(envs)))
        columns = columns_of([columns_of(steps) for steps in block])
        ids = self.buffer.extend(**self.arguments(columns), env_id=None, priority=argument)
        expected = [
            self.model.add_steps(envs, steps, priorities and priorities[t * len(envs) :][: len(envs)])
            for t, steps in enumerate(block)
        ]
        assert_same(ids, np.array(expected, np.int64))

    @rule(everyone=st.booleans())
    def end_episode(self, everyone):
        envs = None
        if self.num_envs and not everyone:
            envs = np.flatnonzero(self.rng.random(self.num_envs) < 0.5).tolist()
        self.buffer.end_episode(envs)
        self.model.end_episode(envs)

    @rule(n_step=n_steps, gamma=gammas)
    def reassign(self, n_step, gamma):
        self.buffer.n_step = self.model.n_step = n_step
        self.buffer.gamma = self.model.gamma = gamma

    @rule(
        length=st.sampled_from([3, 1, 2, 4, 7]),
        boundary=st.sampled_from(["inside", "pad", "cross"]),
        some_fields=st.booleans(),
    )
    def sample_sequences(self, length, boundary, some_fields):
        length = min(length, self.model.capacity)
        names = list(
            some_leaves(self.rng, self.model.batch_fields) if some_fields else self.model.batch_fields
        )
        options = {"boundary": boundary, "fields": names if some_fields else None}
        masses = self.model.starts(length, boundary)
        if not masses:
            self.assert_finds_nothing(lambda: self.buffer.sample_sequences(4, length, **options))
            return
        # Enough draws to miss no start, if they are few and equally likely.
        size = 150 if len(masses) <= 6 and len(set(masses.values())) == 1 else 12
        batch = host(self.buffer.sample_sequences(size, length, **options))
        assert size < 150 or set(batch["ids"][:, 0].tolist()) == set(masses)
        self.check_sequences(batch, length, boundary, names)

    def check_sequences(self, batch, length, boundary, names):
        starts, masses = batch["ids"][:, 0].tolist(), self.model.starts(length, boundary)
        assert set(starts) <= set(masses)
        np.testing.assert_allclose(batch.pop("weight"), self.model.drawn(starts, masses=masses), rtol=1e-6)
        expected = self.model.sequences(starts[:12], length, boundary)
        kept = {name: expected[name] for name in [*names, "ids", "valid", "is_first"]}
        assert_same(map_leaves(lambda column: column[:12], batch), kept)

    @precondition(lambda self: self.has_goals() and self.model.masses())
    @rule(strategy=st.sampled_from(["future", "final"]), judged=st.booleans())
    def hindsight(self, strategy, judged):
        def reward_fn(achieved, desired):
            return (host(achieved) % 7 - host(desired) % 5).sum(axis=1) / 3

        def terminated_fn(achieved, desired):
            return host(achieved)[:, 0] == host(desired)[:, 0]

        functions = {"reward_fn": reward_fn, "terminated_fn": terminated_fn if judged else None}
        batch = host(
            Hindsight(
                self.buffer,
                reward_fn,
                terminated_fn=terminated_fn if judged else "stored",
                strategy=strategy,
                ratio=0.7,
            ).sample(12)
        )
        ids, rows = batch["ids"].tolist(), []
        for index, relabeled, goal in zip(
            ids, batch.pop("relabeled"), batch["obs"]["desired_goal"], strict=True
        ):
            assert not relabeled or goal.tolist() in [g.tolist() for g in self.model.goals(index, strategy)]
            rows.append(
                self.model.relabeled(index, goal, **functions) if relabeled else self.model.read(index)
            )
        np.testing.assert_allclose(batch["weight"], self.model.drawn(ids), rtol=1e-6)
        assert_same(batch, {**self.model.batch(ids, rows), "weight": batch["weight"]})

    @precondition(lambda self: self.model.masses())
    @rule(size=st.integers(1, 9))
    def mix_with_itself(self, size):
        mix = Mix([(self.buffer, 2), (self.buffer, 1)])
        batch = host(mix.sample(size))
        ids, sources = batch["ids"] // 2, batch.pop("source")
        assert (sources.tolist(), sources.sum()) == ((batch["ids"] % 2).tolist(), round(size / 3))
        weights = np.zeros(size)
        for source in sorted(set(sources)):
            weights[sources == source] = self.model.drawn(ids[sources == source].tolist())
        np.testing.assert_allclose(batch["weight"], weights, rtol=1e-6)
        assert_same(batch, {**self.model.get(ids), "ids": batch["ids"], "weight": batch["weight"]})

    @rule(n_step=n_steps)
    def get_with_another_n_step(self, n_step):
        ids = np.array(self.model.ids(), np.int64)
        assert_same(self.buffer.get(ids, n_step=n_step), self.model.get(ids, n_step=n_step))


class FramesMachine(ReplayMachine):
    """Frames that are stacked last, compressed or both. Copies take the buffer's place now and then."""

    compressions = (False,)

    @initialize(
        capacity=capacities,
        observation=st.sampled_from(FRAMES),
        num_envs=st.sampled_from([None, 1, 2, 5]),
        n_step=n_steps,
        priority=prioritized | st.none(),
        upset=st.sampled_from([0.1, 0.02, 0.3]),
        seed=seeds,
    )
    def build(self, capacity, observation, num_envs, n_step, priority, upset, seed):
        self.compress = pick(np.random.default_rng(seed), self.compressions)
        self.frame_axis = pick(np.random.default_rng(seed + 1), [0, -1]) if self.compress else -1
        super().build(capacity, observation, ACTIONS[0], {}, num_envs, n_step, 0.5, priority, upset, seed)

    def shifted(self, stack, fresh, depth):
        if self.rng.random() < 0.7:  # or hardly a frame would shrink
            fresh = np.where(self.rng.random(fresh.shape) < 0.05, fresh, fresh.flat[0])
        return super().shifted(stack, np.asarray(fresh), depth)

    @precondition(lambda self: not self.graphs)
    @rule(through_file=st.booleans())
    def go_on_with_a_copy(self, through_file):
        if not through_file:
            self.buffer = copy.deepcopy(self.buffer)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(path := Path(folder, "buffer.npz"))
            self.buffer = load(
                path, backend=self.backend, compress=pick(self.rng, [None, *self.compressions])
            )


class CompressedMachine(FramesMachine):
    compressions = (True, True, True, False)


class TermsMachine(FramesMachine):
    @initialize(
        capacity=capacities,
        observation=st.sampled_from(HISTORIES),
        num_envs=st.sampled_from([None, 1, 2, 14]),
        n_step=n_steps,
        priority=prioritized | st.none(),
        upset=st.sampled_from([0.1, 0.02, 0.3]),
        seed=seeds,
    )
    def build(self, capacity, observation, num_envs, n_step, priority, upset, seed):
        super().build(capacity, observation, num_envs, n_step, priority, upset, seed)


def test_random_programs_with_terms_match_the_model(backend):
    run_state_machine_as_test(lambda: TermsMachine(backend), settings=FEWER)


@pytest.mark.capture
def test_random_programs_with_terms_and_graphs_match_the_model(cupy):
    run_state_machine_as_test(lambda: TermsMachine("cupy", CupyGraphs()), settings=FEWER)


def test_random_programs_with_channels_last_match_the_model(backend):
    run_state_machine_as_test(lambda: FramesMachine(backend), settings=FEWER)


def test_random_programs_with_compressed_frames_match_the_model(monkeypatch):
    pytest.importorskip("lz4")
    monkeypatch.setattr("fastbuf.frames.LEAST_COMPRESSED_BYTES", 4)
    run_state_machine_as_test(lambda: CompressedMachine("numba"), settings=FEWER)


@pytest.mark.parametrize("machine", [BufferMachine, ReplayMachine])
def test_random_programs_match_the_model(backend, machine):
    run_state_machine_as_test(lambda: machine(backend))


def test_random_programs_on_records_with_an_env_axis_match_the_model(backend):
    fewer = settings(max_examples=settings().max_examples // 3)
    run_state_machine_as_test(lambda: LinkedMachine(backend), settings=fewer)


@pytest.mark.capture
@pytest.mark.parametrize("machine", [BufferMachine, ReplayMachine])
def test_random_programs_with_graphs_match_the_model(cupy, machine):
    run_state_machine_as_test(lambda: machine("cupy", CupyGraphs()))
