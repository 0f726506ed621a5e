"""`Buffer`: the ring, its ids, `update`, `epoch`, `clear` and its generator."""

import random

import numpy as np
import pytest
from support import assert_same, held, host, listed, make_buffer, proportional

from fastbuf import EmptyBufferError, Field


def counting(backend, capacity, count, **options):
    """Return a buffer in which each record's `x` is its id."""
    buffer = make_buffer(backend, capacity, **options)
    buffer.extend(x=np.arange(count))
    return buffer


def test_it_holds_the_newest_records(backend):
    buffer = make_buffer(backend, 3)
    assert [listed(buffer.add(x=10 * i)) for i in range(5)] == [0, 1, 2, 3, 4]
    assert (len(buffer), buffer.capacity) == (3, 3)
    assert_same(buffer.ids(), np.array([2, 3, 4], np.int64))
    assert listed(held(buffer)["x"]) == [20, 30, 40]


def test_capacity_may_be_a_whole_float(backend):
    capacity = make_buffer(backend, 1e3).capacity
    assert (capacity, type(capacity)) == (1000, int)


def test_extend_past_capacity_issues_every_id(backend):
    buffer = counting(backend, 4, 1)
    assert listed(buffer.extend(x=np.arange(1, 11))) == list(range(1, 11))
    assert listed(held(buffer)["x"]) == [7, 8, 9, 10]


def test_ids_are_not_reused_after_clear(backend):
    buffer = counting(backend, 4, 3)
    buffer.clear()
    assert (len(buffer), listed(buffer.ids())) == (0, [])
    assert listed(buffer.extend(x=[3, 4])) == [3, 4]
    assert set(listed(buffer.sample(64).x)) == {3, 4}


def test_a_batch_gives_fields_by_attribute_and_by_key(backend):
    buffer = make_buffer(backend, fields={"x": Field(), "y": Field((2,), "uint8")})
    buffer.add(x=1.5, y=[2, 3])
    batch = buffer.sample(2)
    assert {"x", "y"} <= set(batch.keys())
    for values in [batch.y, batch["y"], dict(batch.items())["y"]]:
        assert_same(values, np.array([[2, 3], [2, 3]], np.uint8))
    assert_same(batch.ids, np.zeros(2, np.int64))
    assert_same(batch.weight, np.ones(2, np.float32))
    assert not hasattr(batch, "z")
    with pytest.raises(KeyError, match="z"):
        batch["z"]


@pytest.mark.parametrize("ids", [5, [], [6], [[3, 6, 3], [4, 5, 5]]])
def test_get_follows_the_shape_of_ids(backend, ids):
    expected = {
        "x": np.array(ids, np.float32),
        "ids": np.array(ids, np.int64),
        "weight": np.ones(np.shape(ids), np.float32),
    }
    assert_same(counting(backend, 4, 7).get(ids), expected)


def test_update_skips_evicted_and_padding_ids_and_the_last_duplicate_wins(backend):
    buffer = counting(backend, 4, 6)
    # Id 0 once had the row that id 4 has now, and -1 would index the last row.
    buffer.update([[2, 0], [-1, 2]], x=[[20, 21], [22, 23]])
    assert listed(held(buffer)["x"]) == [23, 3, 4, 5]
    assert buffer.stats()["stale_updates"] == 1


def test_update_keeps_what_is_left_out_even_if_it_has_a_default(backend):
    fields = {"x": Field(default=9), "tree": {"a": Field(), "b": Field(default=9)}}
    buffer = make_buffer(backend, fields=fields)
    buffer.add(x=1, tree={"a": 2, "b": 3})
    buffer.update([0], tree={"a": [20]})
    record = host(buffer.get(0))
    assert (record["x"], record["tree"]) == (1, {"a": 20, "b": 3})


@pytest.mark.parametrize(
    ("drop_last", "expected"), [(False, [[2, 3], [4, 5], [6]]), (True, [[2, 3], [4, 5]])]
)
def test_an_unshuffled_epoch_runs_from_oldest_to_newest(backend, drop_last, expected):
    batches = counting(backend, 5, 7).epoch(2, shuffle=False, drop_last=drop_last)
    assert [listed(batch.x) for batch in batches] == expected


def test_each_epoch_is_a_new_permutation(backend):
    buffer = counting(backend, 50, 70)
    first, second = ([x for batch in buffer.epoch(32) for x in listed(batch.x)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20, 70))
    assert sorted(first) != first != second


def test_an_epoch_covers_what_was_held_at_the_call_and_is_still_there(backend):
    buffer = counting(backend, 8, 8)
    batches = buffer.epoch(2, shuffle=False)
    buffer.add(x=8)
    assert listed(next(batches).x) == [1, 2]
    buffer.extend(x=[9, 10, 11])
    assert [listed(batch.x) for batch in batches] == [[4, 5], [6, 7]]


def test_an_epoch_ignores_priorities(backend):
    buffer = make_buffer(backend, priority=proportional(beta=0.5, beta_increment=0.1))
    buffer.extend(x=[0, 1, 2], priority=[0, 1, 100])
    (batch,) = buffer.epoch(8)
    assert (sorted(listed(batch.x)), listed(batch.weight)) == ([0, 1, 2], [1, 1, 1])


def test_an_empty_buffer_has_an_empty_epoch_and_no_sample(backend):
    buffer = make_buffer(backend)
    assert list(buffer.epoch(4)) == []
    with pytest.raises(EmptyBufferError):
        buffer.sample(1)
    assert issubclass(EmptyBufferError, ValueError)


def test_stats_count_what_happened(backend):
    buffer = counting(backend, 1000, 1200)
    buffer.sample(5)
    buffer.sample(6)
    expected = {"size": 1000, "capacity": 1000, "added": 1200, "sampled": 11, "nbytes": buffer.nbytes}
    assert {name: buffer.stats()[name] for name in expected} == expected
    assert buffer.nbytes >= 4 * 1000


def test_repr_shows_the_fill_and_the_fields(backend):
    buffer = make_buffer(backend, 321, {"velocity": Field()})
    buffer.extend(velocity=np.zeros(57))
    assert all(part in repr(buffer) for part in ["Buffer", "57", "321", "velocity"])


@pytest.mark.parametrize("priority", [None, proportional()], ids=["uniform", "prioritized"])
def test_the_seed_alone_decides_the_draws(backend, priority):
    def draws(buffer):
        return listed(buffer.sample(32).ids), listed(next(buffer.epoch(32)).ids)

    first, second, other = (counting(backend, 100, 100, seed=seed, priority=priority) for seed in [7, 7, 8])
    for _ in range(2):
        expected = draws(first)
        np.random.random(), random.random()  # noqa: NPY002
        assert all(ours != theirs for ours, theirs in zip(draws(other), expected, strict=True))
        assert draws(second) == expected


def test_unseeded_buffers_differ_and_leave_the_global_generators_alone(backend):
    def global_state():
        _, key, position, *_ = np.random.get_state()  # noqa: NPY002
        return key.tobytes(), position, random.getstate()

    before = global_state()
    first, second = (counting(backend, 100, 100, seed=None) for _ in range(2))
    assert listed(first.sample(32).ids) != listed(second.sample(32).ids)
    next(first.epoch(32))
    assert global_state() == before
