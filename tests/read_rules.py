"""Rules for the state machines: every way of choosing ids, and of gathering them, against the model."""

import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule
from model import map_leaves
from support import assert_same, held, host, listed

from fastbuf import Goals
from fastbuf.samplers import Distinct, PerEnv, Recent

DERIVED = ["env_id", "timestep", "return_to_go"]
samplers = st.sampled_from(["recent", "distinct", "per env", "own"])


def assert_batch(actual, expected):
    """Sums of rewards to go may be taken in any order."""
    actual, expected = host(actual), dict(expected)
    if "return_to_go" in expected:
        np.testing.assert_allclose(actual["return_to_go"], expected["return_to_go"], rtol=2e-7, atol=1e-12)
        expected["return_to_go"] = actual["return_to_go"].astype(np.float32)
    assert_same(actual, expected)


def table_of(episodes):
    columns = {field.name: getattr(episodes, field.name).tolist() for field in dataclasses.fields(episodes)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class RowRules:
    """For any buffer."""

    def everything(self, ids, **options):
        return self.model.get(ids, **options)

    def read_options(self):
        return {}

    def some_names(self):
        names = [name for name in self.everything([]) if name not in ("ids", "weight")]
        return [name for name in names if self.rng.random() < 0.5]

    def check_rows(self, batch, names, weights, **options):
        batch = host(batch)
        np.testing.assert_allclose(batch["weight"], weights, rtol=1e-6)
        expected = self.everything(batch["ids"], **options) | {"weight": batch["weight"]}
        assert_batch(batch, {name: expected[name] for name in [*names, "ids", "weight"]})

    @precondition(lambda self: self.model.masses())
    @rule(shape=st.sampled_from([(2, 5), (7,), (3, 1), (2, 2, 3)]))
    def sample_some_fields_in_a_shape(self, shape):
        names, options, batch = self.some_names(), self.read_options(), None
        for _ in range(2):
            batch = self.buffer.sample(shape, fields=names, out=batch, **options)
            calls = host(batch.ids).reshape(-1, shape[-1]).tolist()
            self.check_rows(
                batch, names, np.reshape([self.model.drawn(ids) for ids in calls], shape), **options
            )

    @rule(shape=st.sampled_from([(6,), (), (2, 3), (0,)]))
    def get_with_padding(self, shape):
        ids = np.asarray(self.rng.choice([-1, *self.model.ids()[-3:]], shape), np.int64)
        names, options = self.some_names(), self.read_options()
        batch = self.buffer.get(self.as_ids(ids), fields=names, pad=True, **options)
        assert_same(batch.ids, ids)
        self.check_rows(batch, names, np.ones(shape), **options)

    @rule()
    def column(self):
        options = {"n_step": 1} if self.read_options() else {}
        expected = self.everything(np.array(self.model.ids(), np.int64), **options)
        for name in self.some_names()[:3]:
            assert_batch({name: self.buffer.column(name)}, {name: expected[name]})

    def sampled(self, draw, kind, choices):
        """Draw with a sampler, and check its ids. Returns the batch and its weights, or None if refused."""
        envs = self.buffer.num_envs or 1
        if kind == "per env" and not hasattr(self.model, "last_steps"):
            kind = "own"
        newest, size = int(self.rng.integers(1, 8)), 2 * envs if kind == "per env" else 3
        weights = self.rng.random((2, size)) if kind == "own" else np.ones((2, size))
        allowed = [choices] * size
        if kind == "recent":
            sampler, allowed = (
                Recent(newest, ignore_priorities=True),
                [[i for i in choices if i in self.model.ids()[-newest:]]] * size,
            )
        elif kind == "per env":
            sampler = PerEnv(ignore_priorities=True)
            allowed = [
                [i for i in choices if self.model.records[i].env == place // 2] for place in range(size)
            ]
        elif kind == "distinct":
            sampler = Distinct(ignore_priorities=True)
        elif choices:
            sampler = lambda buffer, shape, random: (self.as_ids(random.choice(choices, shape)), weights)  # noqa: E731
        else:
            return None
        if not all(allowed) or (kind == "distinct" and len(choices) < size):
            self.assert_finds_nothing(lambda: draw((2, size), sampler))
            return None
        batch, starts = draw((2, size), sampler)
        for ids in listed(starts):
            assert all(index in some for index, some in zip(ids, allowed, strict=True))
            assert kind != "distinct" or len(set(ids)) == size
            if self.model.priority:
                self.model.beta = min(self.model.beta + self.model.priority.beta_increment, 1.0)
        return batch, weights

    @rule(kind=samplers)
    def sample_with_a_sampler(self, kind):
        names = self.some_names()

        def draw(shape, sampler):
            batch = self.buffer.sample(shape, sampler=sampler, fields=names)
            return batch, batch.ids

        if result := self.sampled(draw, kind, self.model.ids()):
            self.check_rows(result[0], names, result[1])

    @precondition(lambda self: self.model.priority)
    @rule(alpha=st.sampled_from([0.3, 0.0, 1.0, 2.0]), largest=st.sampled_from([None, 0.5, 5.0]))
    def assign_priority_options(self, alpha, largest):
        self.buffer.alpha = alpha
        self.model.priority = dataclasses.replace(self.model.priority, alpha=alpha)
        assert self.buffer.priority == self.model.priority
        if largest and self.model.priority.initial == "held":
            with pytest.raises(AttributeError, match="priority=p"):
                self.buffer.max_priority = largest
        elif largest:
            self.buffer.max_priority = self.model.largest_seen = largest

    @precondition(lambda self: not self.graphs)
    @rule()
    def resume_from_a_pickle(self):
        self.buffer = pickle.loads(pickle.dumps(self.buffer))


class StepRules:
    """For a `ReplayBuffer`."""

    def everything(self, ids, **options):
        return self.model.get(ids, **options) | self.model.derived(ids, **options)

    def read_options(self):
        return {"n_step": int(self.rng.integers(1, 4))}

    def window_options(self, boundary, length):
        """Return the options of a read of windows, and the model's share of them."""
        shared = {
            "before": min(int(self.rng.choice([0, 0, 1, 3])), self.model.capacity),
            **self.read_options(),
        }
        shared["last_obs"] = boundary != "cross" and bool(self.rng.random() < 0.4)
        names = [name for name in self.some_names() if name != "next_obs" or not shared["last_obs"]]
        most, uneven = shared["before"] + length, self.rng.random() < 0.4
        fields = {name: int(self.rng.integers(most)) + 1 if uneven else None for name in names}
        return {
            **shared,
            "boundary": boundary,
            "fields": fields,
            "time_major": self.rng.random() < 0.3,
        }, shared

    def check_windows(self, batch, starts, length, options, shared, **more):
        starts, batch = np.array(starts), host(batch)
        whole = self.model.sequences(starts.ravel(), length, options["boundary"], **shared)
        expected = {}
        for name, count in (options["fields"] | dict.fromkeys(["ids", "valid", "is_first"])).items():
            count = count and count + (name == "obs" and shared["last_obs"])

            def arranged(column, count=count):
                column = column[:, :count].reshape(*starts.shape, -1, *column.shape[2:])
                return column.swapaxes(starts.ndim - 1, starts.ndim) if options["time_major"] else column

            expected[name] = map_leaves(arranged, whole[name])
        assert_batch(batch, {**expected, "weight": batch["weight"], **more})

    @staticmethod
    def starts_of(batch, options):
        return host(batch.ids).take(options["before"], axis=-2 if options["time_major"] else -1)

    @rule(
        length=st.sampled_from([3, 1, 2, 5, 17]),
        boundary=st.sampled_from(["inside", "pad", "edge", "cross", "absorb"]),
        stride=st.sampled_from([1, 1, 2, 3]),
        kind=samplers | st.sampled_from([None, "given"]),
    )
    def read_windows(self, length, boundary, stride, kind):
        length = min(length, self.model.capacity)
        options, shared = self.window_options(boundary, length)
        choices = [i for i in self.model.ids() if self.model.is_start(i, length, boundary, stride)]
        assert listed(self.buffer.starts(length, boundary=boundary, stride=stride)) == choices

        def draw(shape, sampler):
            batch = self.buffer.sample_sequences(shape, length, stride=stride, sampler=sampler, **options)
            return batch, self.starts_of(batch, options)

        if kind == "given" and choices:
            starts = self.rng.choice(choices, 4)
            result = self.buffer.get_sequences(self.as_ids(starts), length, **options), np.ones(4)
            assert_same(self.starts_of(result[0], options), starts)
        elif kind is None and (masses := self.model.starts(length, boundary, stride)):
            batch, starts = draw((2, 4), None)
            result = batch, [self.model.drawn(ids, masses=masses) for ids in starts.tolist()]
        else:
            result = kind not in (None, "given") and self.sampled(draw, kind, choices)
        if result:
            np.testing.assert_allclose(host(result[0].weight), result[1], rtol=1e-6)
            self.check_windows(result[0], self.starts_of(result[0], options), length, options, shared)

    @rule(n=st.integers(1, 3), replace=st.booleans(), most=st.sampled_from([None, None, 2]))
    def episodes(self, n, replace, most):
        table = self.model.episode_table()
        assert table_of(self.buffer.episodes()) == table
        lengths = {row["first_id"]: min(row["length"], most or 10**6) for row in table if row["complete"]}
        options, shared = self.window_options("pad", 1)
        shared["before"] = options["before"] = 0
        options["fields"] = dict.fromkeys(options["fields"])
        given = {name: options[name] for name in options if name not in ("before", "boundary")}
        if len(lengths) < (1 if replace else n):
            self.assert_finds_nothing(lambda: self.buffer.sample_episodes(n, replace=replace))
            return
        batch = self.buffer.sample_episodes(n, max_length=most, replace=replace, **given)
        starts = self.starts_of(batch, options).tolist()
        assert replace or len(set(starts)) == n
        drawn = np.array([lengths[start] for start in starts])
        self.check_windows(batch, starts, drawn.max(), options, shared, lengths=drawn)
        if self.model.priority:
            self.model.beta = min(self.model.beta + self.model.priority.beta_increment, 1.0)

    @precondition(lambda self: not self.graphs)
    @rule()
    def subset(self):
        table = [row for row in self.model.episode_table() if self.rng.random() < 0.6]
        ids = [i for row in table for i in self.model.sequence(row["first_id"], row["length"], "pad")]
        part = pickle.loads(pickle.dumps(self.buffer.subset([row["first_id"] for row in table])))
        assert_same(held(part), self.model.get(np.array(ids, np.int64)) | {"ids": part.ids()})
        for name in ("timestep", "has_next"):
            assert_same(part.column(name), self.model.derived(ids, 1)[name])
        assert [row | {"first_id": 0} for row in table_of(part.episodes())] == [
            row | {"first_id": 0} for row in table
        ]
        if self.model.priority:
            assert listed(part.priorities(part.ids())) == [self.model.records[i].priority for i in ids]
            assert (part.beta, part.max_priority) == (pytest.approx(self.model.beta), self.model.largest_seen)

    @precondition(lambda self: self.model.masses())
    @rule(discount=st.sampled_from([None, 0.0, 0.8]))
    def goals(self, discount):
        batch = host(
            Goals(self.buffer, current=0.2, future=0.6, random=0.2, discount=discount).sample((2, 8))
        )
        ids, goal_ids, steps = (batch[name].ravel().tolist() for name in ("ids", "goal_ids", "goal_steps"))
        goals = []
        for index, goal, k in zip(ids, goal_ids, steps, strict=True):
            assert (
                goal in self.model.ids()
                if k < 0
                else goal == self.model.sequence(index, k, "pad")[max(k, 1) - 1]
            )
            assert k <= 0 or self.model.records[goal].has_next
            assert k <= 1 or discount != 0
            goals.append(self.model.records[goal].values["next_obs" if k > 0 else "obs"])
        expected = map_leaves(lambda *parts: np.stack(parts).reshape(2, 8, *parts[0].shape), *goals)
        assert_same({"goal": batch.pop("goal")}, {"goal": expected})
        del batch["goal_ids"], batch["goal_steps"]
        weights = [self.model.drawn(call) for call in batch["ids"].tolist()]
        self.check_rows(batch, list(self.model.batch_fields), weights)
