"""Helpers that let one test body serve every backend and every output."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

import fastbuf
from fastbuf import Field
from fastbuf.ragged import GraphInstance


def host(value):
    """Return a result as NumPy, wherever it lives. A batch becomes a dict; nesting is kept."""
    if isinstance(value, fastbuf.Ragged | fastbuf.Graphs):
        return host_packed(value)
    if hasattr(value, "items"):
        plain = {name: host(part) for name, part in value.items()}
        if isinstance(value, fastbuf.Batch):
            plain.update(ids=host(value.ids), weight=host(value.weight))
        return plain
    if isinstance(value, tuple):
        return tuple(host(part) for part in value)
    if hasattr(value, "detach"):  # torch
        return value.detach().cpu().numpy()
    if hasattr(value, "get"):  # CuPy
        return value.get()
    return np.asarray(value)


def host_packed(value):
    """A `Ragged` or `Graphs` as a dict of its arrays."""
    return {"shape": np.array(value.shape, np.int64), **host(dict(value.items()))}


def listed(value):
    """Return one array of any backend as plain lists and numbers."""
    return host(value).tolist()


def assert_same(actual, expected, path="result"):
    """Assert equal nesting, dtypes, shapes and bytes: -0.0 is not 0.0, and NaN equals itself."""
    if isinstance(expected, Mapping | fastbuf.Batch | fastbuf.Ragged | fastbuf.Graphs):
        actual, expected = host(actual), host(expected)
        assert isinstance(actual, dict), path
        assert set(actual) == set(expected), path
        for name in expected:
            assert_same(actual[name], expected[name], f"{path}.{name}")
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple), path
        assert len(actual) == len(expected), path
        for index, part in enumerate(expected):
            assert_same(actual[index], part, f"{path}[{index}]")
    else:
        actual, expected = host(actual), host(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), f"{path}:\n{actual}\nis not\n{expected}"


def assert_same_batch(actual, expected):
    actual, expected = host(actual), host(expected)
    np.testing.assert_allclose(actual.pop("weight"), expected.pop("weight"), rtol=1e-6)  # through pow
    assert_same(actual, expected)


def assert_same_state(buffer, twin):
    assert len(buffer) == len(twin)  # first, before any other call brings the host up to date
    buffer.check()
    assert_same(held(buffer), held(twin))
    assert {**buffer.stats(), "nbytes": 0} == {**twin.stats(), "nbytes": 0}
    if twin.priority:
        assert buffer.beta == twin.beta
        assert_same(buffer.priorities(buffer.ids()), twin.priorities(twin.ids()))


def stacked_steps(envs, shape=(2, 3), resets=0.15):
    """Endless arguments of `add`, with stacks of two frames that mostly shift."""
    rng = np.random.default_rng(0)
    obs = rng.random((envs, *shape), np.float32)
    while True:
        fresh = rng.random((2, envs, *shape), np.float32)
        next_obs, ended = np.concatenate([obs[:, 1:], fresh[0, :, :1]], axis=1), rng.random(envs) < resets
        yield [obs, rng.integers(9, size=envs), rng.random(envs, np.float32), next_obs, ended]
        obs = np.where(ended[:, None, None], fresh[1], next_obs)


def make_buffer(backend, capacity=8, fields=None, **options):
    """Return a seeded Buffer with NumPy output. By default it has one float field, `x`."""
    fields = {"x": Field()} if fields is None else fields
    return fastbuf.Buffer(capacity, fields, **{"backend": backend, "output": "numpy", "seed": 0, **options})


def make_replay(backend, capacity=8, obs=None, action=None, **options):
    """Return a seeded ReplayBuffer with NumPy output. Its gamma of 0.5 keeps sums exact."""
    obs = Field() if obs is None else obs
    action = Field((), "int64") if action is None else action
    options = {"backend": backend, "output": "numpy", "seed": 0, "gamma": 0.5, **options}
    return fastbuf.ReplayBuffer(capacity, obs, action, **options)


def proportional(**options):
    """Return priority options under which a record's mass is simply its priority."""
    return fastbuf.Prioritized(**{"alpha": 1.0, "eps": 0.0, **options})


def add_step(buffer, obs, next_obs, reward=0.0, *, terminated=False, truncated=False, **options):
    """Add the step obs -> next_obs to a single-env buffer whose action does not matter."""
    return buffer.add(obs, 0, reward, next_obs, terminated, truncated, **options)


def held(buffer, **options):
    """Return everything that a buffer holds, oldest first, as a dict of NumPy arrays."""
    return host(buffer.get(buffer.ids(), **options))


def played(backend, capacity=120, rounds=60, pace=(1, 0.7, 0.4), **options):
    """Return a ReplayBuffer of envs that step at these rates, with episodes of 1 to 9 steps.

    An observation is `[env, the env's episode, timestep]`, and a step's action and reward are its id.
    """
    envs, rng = len(pace), np.random.default_rng(5)
    buffer = make_replay(backend, capacity, Field((3,), "int32"), num_envs=envs, **options)
    obs, ends, count = np.arange(envs)[:, None] * [1, 0, 0], rng.integers(1, 10, envs), 0
    for _ in range(rounds):
        where, next_obs = rng.random(envs) < pace, obs + np.array([0, 0, 1])
        ids, over = count + where.cumsum() - 1, where & (next_obs[:, 2] == ends)
        buffer.add(obs, ids, ids, next_obs, over, where=where)
        obs, count = np.where(where[:, None], next_obs, obs), count + where.sum()
        obs[over], ends[over] = obs[over] * [1, 1, 0] + [0, 1, 0], rng.integers(1, 10, over.sum())
    return buffer


def term_steps(terms, envs, resets=0.1, seed=0):
    """Endless arguments of `add`, as a simulator gives them: a reset fills each history with one reading."""
    rng = np.random.default_rng(seed)
    shapes = list(zip(terms.steps, terms.widths, strict=True))

    def readings():
        return [rng.standard_normal((envs, 1, width), np.float32) for _, width in shapes]

    def flat(histories):
        return np.concatenate([history.reshape(envs, -1) for history in histories], axis=1)

    old = [reading.repeat(steps, 1) for reading, (steps, _) in zip(readings(), shapes, strict=True)]
    while True:
        new = [np.concatenate([history[:, 1:], now], 1) for history, now in zip(old, readings(), strict=True)]
        ended = rng.random(envs) < resets
        yield [flat(old), rng.integers(9, size=envs), rng.random(envs, np.float32), flat(new), ended]
        old = [np.where(ended[:, None, None], *pair) for pair in zip(readings(), new, strict=True)]


def graph_space(edges):
    """As Gymnasium's `Graph`, with two floats for a node."""
    return SimpleNamespace(node_space=Field((2,)), edge_space=edges)


GRAPH = graph_space(Field((), "int16"))


def graph(nodes, edges, seed=0):
    rng = np.random.default_rng([nodes, edges, seed])
    links = rng.integers(max(nodes, 1), size=(edges, 2), dtype=np.int32)
    return GraphInstance(rng.random((nodes, 2), np.float32), rng.integers(99, size=edges, dtype="i2"), links)
