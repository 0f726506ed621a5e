"""Time calls inside `torch.compile` against a ring of tensors, and inside a jitted `scan` against Flashbax.

Buffers are full, with 1M rows of 17 + 6 floats, and batches have 256.
"""

from functools import partial
from itertools import repeat

import numpy as np
import pytest
import torch

import fastbuf

from .timing import CLOCK, Job, time_in_turns

OBS, ACTION, BATCH, EPISODE, SCANNED = 17, 6, 256, 1000, 100
NAMES = ("obs", "action", "reward", "next_obs", "discount")
ALPHA, BETA = 0.6, 0.4


@pytest.fixture
def rows(request):
    return max(1, round(1000 * request.config.getoption("scale"))) * EPISODE


def episode():
    random = np.random.default_rng(0)
    obs, action = (random.random((EPISODE + 1, size), np.float32) for size in (OBS, ACTION))
    return obs[:-1], action[:-1], action[:-1, 0].copy(), obs[1:], np.arange(EPISODE) == EPISODE - 1


def full_buffer(rows, **options):
    buffer, steps = (
        fastbuf.ReplayBuffer(rows, fastbuf.Field((OBS,)), fastbuf.Field((ACTION,)), **options),
        episode(),
    )
    for _ in range(rows // EPISODE):
        buffer.extend(*steps)
    return buffer


def report(benchmark, request, record_property, jobs, calls=1):
    seconds = time_in_turns(jobs, request.config.getoption("rounds"))
    for name, rounds in seconds.items():
        benchmark.extra_info[name] = float(np.median(rounds)) / calls
        record_property(f"µs, {name}", benchmark.extra_info[name] * 1e6)
    CLOCK.play(benchmark, seconds["fastbuf"])


@pytest.fixture(params=[1, None], ids=["one_thread", "all_threads"])
def threads(request):
    """Threads may help a ring's gather, or hinder it."""
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param or usual)
    yield
    torch.set_num_threads(usual)


@pytest.mark.benchmark(group="traced", timer=CLOCK.read)
def test_a_compiled_sample(benchmark, request, record_property, rows, threads):
    buffer = full_buffer(rows)
    # NumPy allocates them, for huge pages.
    ring = [torch.from_numpy(np.resize(x.astype(np.float32), (rows, *x.shape[1:]))) for x in episode()]

    def ours():
        batch = buffer.sample(BATCH)
        return [batch[name] for name in NAMES]

    def by_hand():
        ids = torch.randint(rows, (BATCH,))
        return [column.index_select(0, ids) for column in ring]

    draws = {
        "fastbuf": torch.compile(ours, fullgraph=True),
        "a torch ring": torch.compile(by_hand, fullgraph=True),
        # Otherwise Inductor works each random id out again for every float that it copies.
        "a torch ring, with fallback_random": torch.compile(
            by_hand, fullgraph=True, options={"fallback_random": True}
        ),
        "fastbuf, not compiled": ours,
        "a torch ring, not compiled": by_hand,
        "a compiled function that only adds 1": partial(torch.compile(lambda x: x + 1), torch.zeros(1)),
    }
    jobs = {name: Job(lambda draw: draw(), repeat(draw)) for name, draw in draws.items()}
    report(benchmark, request, record_property, jobs)
    assert [x.shape for x in draws["fastbuf"]()] == [x.shape for x in draws["a torch ring"]()]


def scanning(jax, step, state):
    """A job that scans `step(state, obs, next_obs)` over some observations, with the state donated."""
    obs = jax.numpy.asarray(episode()[0][: SCANNED + 1])
    run = jax.jit(
        lambda state: jax.lax.scan(lambda s, x: step(s, *x), state, (obs[:-1], obs[1:])), donate_argnums=0
    )

    def call(_):
        nonlocal state
        state, totals = run(state)
        totals.block_until_ready()

    return Job(call, repeat(None))


def errors_of(obs, action, reward, next_obs, discount):
    """As a loss would, it uses all five, so that the compiler can drop none of them."""
    return reward + discount * next_obs.sum(1) - obs.sum(1) + action.sum(1)


@pytest.mark.parametrize("prioritized", [False, True], ids=["add_and_sample", "with_priorities"])
@pytest.mark.benchmark(group="traced", timer=CLOCK.read)
def test_a_step_in_scan(benchmark, request, record_property, rows, prioritized):
    jax, flashbax = pytest.importorskip("jax"), pytest.importorskip("flashbax")
    priority = fastbuf.Prioritized(alpha=ALPHA, beta=BETA) if prioritized else None
    buffer = full_buffer(rows, priority=priority, output="jax")

    def ours(state, obs, next_obs):
        buffer.add(obs, obs[:ACTION], obs[0], next_obs, obs[0] > 0.999)
        batch = buffer.sample(BATCH)
        errors = errors_of(*[batch[name] for name in NAMES])
        if prioritized:
            buffer.update_priorities(batch.ids, errors)
        return state, (batch.weight * errors).sum()

    make = flashbax.make_flat_buffer
    if prioritized:
        make = partial(flashbax.make_prioritised_flat_buffer, priority_exponent=ALPHA)
    theirs, block = make(rows, 1, BATCH), make(rows, 1, BATCH, add_sequences=True)
    obs, action, reward, _, ended = episode()
    steps = {
        "obs": obs,
        "action": action,
        "reward": reward,
        "discount": 0.99 * (1 - ended.astype(np.float32)),
    }
    stored = theirs.init({name: column[0] for name, column in steps.items()})
    extend = jax.jit(block.add, donate_argnums=0)
    for _ in range(rows // EPISODE):
        stored = extend(stored, steps)

    def flashbax_step(state, obs, _):
        stored, (key, own) = state[0], jax.random.split(state[1])
        discount = 0.99 * (1 - (obs[0] > 0.999).astype(np.float32))
        stored = theirs.add(
            stored, {"obs": obs, "action": obs[:ACTION], "reward": obs[0], "discount": discount}
        )
        drawn = theirs.sample(stored, own)
        first, weight = drawn.experience.first, 1.0
        errors = errors_of(
            first["obs"], first["action"], first["reward"], drawn.experience.second["obs"], first["discount"]
        )
        if prioritized:
            weight = drawn.probabilities**-BETA
            stored, weight = (
                theirs.set_priorities(stored, drawn.indices, abs(errors) + 1e-6),
                weight / weight.max(),
            )
        return (stored, key), (weight * errors).sum()

    record_property("bytes a row, fastbuf", buffer.nbytes / rows)
    record_property("bytes a row, Flashbax", sum(leaf.nbytes for leaf in jax.tree.leaves(stored)) / rows)

    def callbacks(state, obs, _):  # the least that JAX takes for as many calls, arguments and results
        call(lambda _: np.int32(0), jax.ShapeDtypeStruct((), np.int32), obs)
        results = call(lambda: arrays, arrays)
        if prioritized:
            call(lambda _: None, None, results[2])
        return state, results[0].sum()

    call = partial(jax.experimental.io_callback, ordered=True)
    arrays = [
        np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        for _, array in buffer.sample(BATCH).items()
    ]
    jobs = {
        "empty callbacks": scanning(jax, callbacks, ()),
        "fastbuf": scanning(jax, ours, ()),
        "Flashbax": scanning(jax, flashbax_step, (stored, jax.random.key(0))),
    }
    report(benchmark, request, record_property, jobs, SCANNED)
