"""Masses, weights, beta and the priority of new records. How often each is drawn is tested apart."""

import numpy as np
import pytest
from support import assert_same, listed, make_buffer, make_replay, proportional

from fastbuf import EmptyBufferError, Prioritized


def holding(backend, priorities, capacity=8, **options):
    buffer = make_buffer(backend, capacity, priority=proportional(**options))
    buffer.extend(x=np.arange(len(priorities)), priority=priorities)
    return buffer


def stored(buffer):
    return listed(buffer.priorities(buffer.ids()))


def weights_by_id(batch):
    return dict(zip(listed(batch.ids), listed(batch.weight), strict=True))


def test_the_defaults():
    assert Prioritized() == Prioritized(0.6, 0.4, 0.0, 1e-6, 0.0, "batch", "seen")


def test_priorities_read_back_as_exact_magnitudes(backend):
    buffer = holding(backend, [1, 1, 1, 1], alpha=0.6, eps=0.5, floor=2)
    buffer.update_priorities([[0, 1], [2, 3]], [[-0.1, 1e-200], [-0.0, 1e200]])
    assert_same(buffer.priorities([[0, 1], [2, 3]]), np.array([[0.1, 1e-200], [0.0, 1e200]]))


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, 0 + 4 + 9),
        ({"alpha": 0.5}, 0 + 2 + 3),
        ({"alpha": 0.0}, 0 + 1 + 1),
        ({"alpha": 0.0, "eps": 1e-6}, 1 + 1 + 1),
        ({"alpha": 2.0, "eps": 1.0, "floor": 5.0}, 36 + 36 + 100),
    ],
)
def test_mass(backend, options, total):
    assert holding(backend, [0, -4, 9], **options).stats()["total_mass"] == pytest.approx(total)


def test_alpha_is_applied_once_to_a_new_record(backend):
    buffer = holding(backend, [6.25], alpha=0.5)
    buffer.add(x=1)
    assert stored(buffer) == [6.25, 6.25]
    assert buffer.stats()["total_mass"] == pytest.approx(2.5 + 2.5)


@pytest.mark.parametrize(("initial", "expected"), [("seen", 1000), ("held", 0.1)])
def test_an_outlier_outlives_its_record_only_under_seen(backend, initial, expected):
    buffer = holding(backend, [1, 1], initial=initial)
    buffer.update_priorities([0], [1000])
    buffer.update_priorities([0, 1], 0.1)
    buffer.add(x=2)
    assert stored(buffer) == [0.1, 0.1, expected]


@pytest.mark.parametrize(
    ("initial", "before", "expected"),
    [("seen", [], 1), ("seen", [0.25], 1), ("held", [], 1), ("held", [0.0], 1), ("held", [0.25], 0.25)],
)
def test_the_first_priorities(backend, initial, before, expected):
    buffer = holding(backend, before, initial=initial)
    buffer.add(x=0)
    assert stored(buffer) == [*before, expected]


def test_held_means_just_before_the_call(backend):
    buffer = holding(backend, [9, 2], capacity=2, initial="held")
    buffer.extend(x=[2, 3, 4])
    assert stored(buffer) == [9, 9]


def test_only_priorities_that_were_stored_count_as_seen(backend):
    buffer = holding(backend, [5, 1, 1], capacity=2)
    buffer.update_priorities([0, -1, 1, 1], [100, 200, 300, 2])
    buffer.add(x=3)
    assert stored(buffer) == [1, 5]
    assert (buffer.stats()["max_priority"], buffer.stats()["stale_updates"]) == (5, 1)


def test_clear_keeps_beta_and_the_largest_priority_seen(backend):
    buffer = holding(backend, [7, 3], beta=0.5, beta_increment=0.25)
    buffer.sample(1)
    buffer.clear()
    buffer.add(x=2)
    assert (buffer.beta, stored(buffer), buffer.stats()["total_mass"]) == (0.75, [7], 7)


@pytest.mark.parametrize(("normalize", "scale"), [("batch", 1), ("buffer", 1e-6)])
def test_weights_are_divided_by_the_largest_in_the_batch_or_the_buffer(backend, normalize, scale):
    # The smallest mass is too rare to be drawn, and mass 0 cannot be, so it must not set the scale.
    buffer = holding(backend, [1, 4, 1e-12, 0], beta=0.5, normalize=normalize)
    assert weights_by_id(buffer.sample(128)) == pytest.approx({0: scale, 1: scale / 2})


def test_beta_grows_after_each_call_up_to_one(backend):
    buffer = holding(backend, [1, 4], beta=0.0, beta_increment=0.375, normalize="buffer")
    for beta in [0, 0.375, 0.75, 1, 1]:
        assert buffer.beta == beta
        assert weights_by_id(buffer.sample(32))[1] == pytest.approx(4**-beta)


def test_beta_can_be_overridden_for_one_call(backend):
    buffer = holding(backend, [1, 4], beta=0.5, normalize="buffer")
    assert weights_by_id(buffer.sample(32, beta=0))[1] == 1
    assert weights_by_id(buffer.sample(32))[1] == pytest.approx(0.5)


def test_buffers_that_share_their_options_do_not_share_beta(backend):
    options = Prioritized(beta=0.5, beta_increment=0.25)
    first, second = (make_buffer(backend, priority=options) for _ in range(2))
    first.add(x=0)
    first.sample(1)
    assert (first.beta, second.beta, options.beta) == (0.75, 0.5, 0.5)


def test_there_is_nothing_to_draw_while_every_mass_is_zero(backend):
    buffer = holding(backend, [0, 0], beta=0.5, beta_increment=0.25)
    with pytest.raises(EmptyBufferError):
        buffer.sample(1)
    assert buffer.beta == 0.5
    buffer.update_priorities([1], [1])
    assert set(listed(buffer.sample(32).ids)) == {1}


@pytest.mark.parametrize("scale", [1e-320, 1.0, 1e290])
def test_draws_stay_on_held_rows_at_any_scale(backend, scale):
    # These masses do not sum exactly, which can lead a descent past the last one to an empty row.
    batch = holding(backend, scale * np.array([0.1, 0.2, 0.3]), beta=1.0).sample(512)
    assert weights_by_id(batch) == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 3}, rel=0.01)


def test_a_huge_priority_leaves_no_trace_in_the_total(backend):
    buffer = holding(backend, np.full(100, 0.125), capacity=100)
    buffer.update_priorities([37], [1e30])
    buffer.update_priorities([37], [0.125])
    assert buffer.stats()["total_mass"] == 12.5


def test_a_scalar_or_a_column_serves_as_priorities(backend):
    buffer = make_replay(backend, num_envs=4, priority=proportional())
    zeros = np.zeros(4)
    ids = buffer.add(zeros, zeros, zeros, zeros + 1, False, priority=np.float32(3))
    assert stored(buffer) == [3, 3, 3, 3]
    buffer.update_priorities(ids, np.array([[1], [2], [3], [4]]))
    assert stored(buffer) == [1, 2, 3, 4]
