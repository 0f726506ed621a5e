"""The table of limits in docs/buffers.md: the last value that passes, and the first that does not."""

import numpy as np
import pytest
from bad_values import MEMORY, in_own_words, little_memory, nested, spread
from support import make_buffer, make_replay, proportional

import fastbuf
from fastbuf import Field


def steps(backend, obs=None, **options):
    buffer = make_replay(backend, 4, obs, **options)
    buffer.extend(*np.zeros((4, 4)), False)
    return buffer


def fields(count):
    return {f"x{number}": Field() for number in range(count)}


def deep_spec(depth):
    return (deep_spec(depth - 1),) if depth else Field()


def add_to_envs(backend, count):
    make_replay(backend, num_envs=2).add(0, 0, 0, 0, 0, env_ids=spread(count))


def dataset(rows):
    return dict.fromkeys(("obs", "action", "reward", "next_obs", "terminated"), spread(rows))


# A call, the limit on its second argument, and a part of the refusal.
WITHIN_MEMORY = {
    "n_step": (lambda b, n: steps(b, n_step=n).sample(2), 2**31 - 1, "n_step"),
    "length": (lambda b, n: steps(b).sample_sequences(1, n), 4, "length"),
    "seed": (lambda b, n: make_buffer(b, seed=n), 2**128 - 1, "seed"),
    "priority": (lambda b, n: steps(b, priority=proportional()).update_priorities(0, 10.0**n), 298, "finite"),
    "parts": (lambda b, n: fastbuf.Mix([(make_buffer("numba"), 1)] * n), 1024, "parts"),
    "arrays": (lambda b, n: make_buffer("numba", fields=fields(n)), 1024, "1024 arrays"),
    "nested specs": (lambda b, n: make_buffer(b, fields={"x": deep_spec(n)}), 32, "32 levels"),
    "nested lists": (lambda b, n: make_buffer(b).add(x=nested(n)), 32, "32 levels"),
    "axes": (lambda b, n: steps(b, Field((1,) * n)).sample_sequences(2, 2).items(), 16, "16 axes"),
    "axes of ids": (lambda b, n: steps(b).get(np.zeros((1,) * n, int)).items(), 16, "16 axes"),
    "an axis": (lambda b, n: Field((n,)), 2**48, "each length"),
    "an empty field": (lambda b, n: Field((0, n)), 2**24, "length 0"),
    "empty ids": (lambda b, n: steps(b).get(np.zeros((0, n), int)).items(), 2**24, "length 0"),
}

# Here the last value passes the limit, and is then refused for another reason, mostly for its size.
BEYOND_MEMORY = {
    "capacity": (lambda b, n: make_buffer(b, n, {"x": Field((10**6,))}), 2**31 - 1, "capacity must"),
    "batch_size": (lambda b, n: steps("numba").sample(n), 2**31 - 1, "batch_size"),
    "rows": (lambda b, n: make_buffer(b).extend(x=spread(n)), 2**31 - 1, "number of rows"),
    "rows of a source": (lambda b, n: fastbuf.load_dataset(dataset(n)), 2**31 - 1, "number of rows"),
    "ids": (lambda b, n: steps(b).get(spread(n)), 2**31 - 1, "number of ids"),
    "num_envs": (lambda b, n: make_replay(b, obs=Field((10**6,)), num_envs=n), 2**24, "num_envs"),
    "env_ids": (add_to_envs, 2**24, "number of env_ids"),
    "items": (lambda b, n: steps(b).get(range(n)), 2**28, "list or range"),
}


def refusal(call, *arguments):
    with little_memory(), pytest.raises((ValueError, MemoryError)) as caught:
        call(*arguments)
    assert in_own_words(caught.value)
    return caught.value


@pytest.mark.parametrize("name", WITHIN_MEMORY | BEYOND_MEMORY)
def test_a_limit(backend, name):
    call, limit, words = (WITHIN_MEMORY | BEYOND_MEMORY)[name]
    error = refusal(call, backend, limit + 1)
    assert (type(error), words in str(error)) == (ValueError, True)
    if name in WITHIN_MEMORY:
        call(backend, limit)
    else:
        assert words not in str(refusal(call, backend, limit))


def test_copies_that_fit_one_by_one_but_not_together(backend):
    buffer = make_buffer(backend, fields={name: Field((1000,)) for name in "xy"})
    rows = spread((MEMORY // 6000, 1000))
    assert "Converting" in str(refusal(lambda: buffer.extend(x=rows, y=rows)))
    assert "y has shape" in str(refusal(lambda: buffer.extend(x=rows, y=[1, 2])))


def test_ids_on_the_gpu_have_the_same_limits(cupy):
    buffer = steps("cupy", priority=proportional())
    ids = cupy.asarray(np.zeros((1,) * 17, int))
    for call in (buffer.get, lambda ids: fastbuf.Mix([(buffer, 1)]).update_priorities(ids, 1)):
        assert "16 axes" in str(refusal(call, ids))


@pytest.mark.parametrize("first", [[1], np.ones(1), [[1]], (1,)])
def test_a_huge_range_cannot_hide_behind_a_short_row(backend, first):
    buffer = make_buffer(backend)
    with little_memory(), pytest.raises(ValueError, match="differ in length"):
        buffer.extend(x=[first, range(10**10)])
