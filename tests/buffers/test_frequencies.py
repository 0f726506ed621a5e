"""Records are drawn as often as the contract says, and independently. Seeded, so never flaky."""

import numpy as np
import pytest
from support import host, listed, make_buffer, make_replay, played, proportional

from fastbuf import EmptyBufferError
from fastbuf.samplers import Decay

DRAWS = 40_000


def fits(outcomes, masses):
    """Return whether outcomes 0, 1, ... pass a chi-square test that a fair sampler fails once in 30,000."""
    masses = np.asarray(masses, np.float64)
    counts = np.bincount(outcomes, minlength=len(masses))
    if len(counts) > len(masses) or counts[masses == 0].any():
        return False
    expected = len(outcomes) * masses[masses > 0] / masses.sum()
    statistic = np.sum((counts[masses > 0] - expected) ** 2 / expected)
    # The Wilson-Hilferty approximation of the quantile four standard deviations out.
    freedom = len(expected) - 1
    return statistic < freedom * (1 - 2 / (9 * freedom) + 4 * np.sqrt(2 / (9 * freedom))) ** 3


def positions(buffer, draws=DRAWS):
    """Draw records and return how far each is from the oldest."""
    return host(buffer.sample(draws).ids) - listed(buffer.ids())[0]


def test_the_check_notices_a_share_that_is_a_tenth_too_large():
    rng = np.random.default_rng(0)
    biased = np.array([1.1, 1, 1, 1, 1, 1, 1])
    assert fits(rng.integers(7, size=DRAWS), np.ones(7))
    assert not fits(rng.choice(7, DRAWS, p=biased / biased.sum()), np.ones(7))


@pytest.mark.parametrize("priority", [None, proportional()], ids=["uniform", "equal priorities"])
@pytest.mark.parametrize(("cleared", "added"), [(0, 4), (0, 7), (0, 17), (5, 4)])
def test_every_held_record_is_equally_likely(backend, cleared, added, priority):
    buffer = make_buffer(backend, 7, priority=priority)
    buffer.extend(x=np.zeros(cleared))
    buffer.clear()
    buffer.extend(x=np.zeros(added))
    assert fits(positions(buffer), np.ones(len(buffer)))


@pytest.mark.parametrize("priority", [None, proportional()], ids=["uniform", "equal priorities"])
def test_the_last_row_is_drawn(backend, priority):
    buffer = make_buffer(backend, 10, priority=priority)
    buffer.add(x=0)
    assert listed(positions(buffer, 64)) == [0] * 64
    buffer.add(x=1)
    assert fits(positions(buffer), [1, 1])


def test_episode_ends_and_each_envs_newest_step_are_as_likely_as_the_rest(backend):
    buffer = make_replay(backend, 11, num_envs=2, n_step=3)
    for t in range(9):
        buffer.add([t, t], [0, 0], [0, 0], [t + 1, t + 1], [t % 3 == 0, False], where=[True, t % 2 == 0])
    assert fits(positions(buffer), np.ones(11))


@pytest.mark.parametrize(
    ("options", "priorities", "masses"),
    [
        ({}, [2, 1, 3], [2, 1, 3]),
        ({}, [0, 1, 0, -3, 0], [0, 1, 0, 3, 0]),
        ({"alpha": 0.5}, [1, 4, 9], [1, 2, 3]),
        ({"alpha": 0.0}, [0, 4, 9], [0, 1, 1]),
        ({"eps": 1.0, "alpha": 2.0}, [0, 1, 2], [1, 4, 9]),
        ({"floor": 1.0, "beta": 0.0}, [0, 0.5, 1, 3], [1, 1, 1, 3]),
    ],
)
def test_shares_follow_the_masses(backend, options, priorities, masses):
    buffer = make_buffer(backend, len(masses), priority=proportional(**options))
    buffer.extend(x=np.zeros(len(masses)), priority=priorities)
    assert fits(positions(buffer), masses)


# On both sides of the sizes at which a tree gains a level.
@pytest.mark.parametrize("capacity", [8, 9, 64, 65, 513])
def test_shares_survive_wraps_and_updates(backend, capacity):
    rng = np.random.default_rng(capacity)
    buffer = make_buffer(backend, capacity, priority=proportional())
    priorities = rng.uniform(1, 9, capacity + capacity // 2)
    for part in np.array_split(priorities, 3):
        buffer.extend(x=part, priority=part)
    changed = rng.permutation(len(priorities))[: capacity // 2]
    priorities[changed] = rng.choice([0, 20], len(changed))
    buffer.update_priorities(changed, priorities[changed])
    assert fits(positions(buffer), priorities[-capacity:])


@pytest.mark.parametrize("masses", [None, [1, 2, 3]], ids=["uniform", "prioritized"])
def test_draws_are_independent_within_and_between_batches(backend, masses):
    buffer = make_buffer(backend, 3, priority=masses and proportional())
    buffer.extend(x=np.zeros(3), priority=masses)
    masses = masses or [1, 1, 1]
    first, second = positions(buffer), positions(buffer)
    pairs = np.outer(masses, masses).ravel()
    # Stratified or sorted batches would fail the first two, a generator that does not advance the third.
    assert fits(first[: DRAWS // 8], masses)
    assert fits(3 * first[::2] + first[1::2], pairs)
    assert fits(3 * first + second, pairs)


def test_neighbouring_seeds_give_unrelated_draws(backend):
    first, second = (make_buffer(backend, 3, seed=seed) for seed in [1, 2])
    for buffer in [first, second]:
        buffer.extend(x=np.zeros(3))
    ours, theirs = positions(first), positions(second)
    assert fits(3 * ours + theirs, np.ones(9))
    # A counter added to the seed would give the same stream, one draw apart.
    assert fits(3 * ours[1:] + theirs[:-1], np.ones(9))


def test_a_shuffled_epoch_mixes_old_and_new_records(backend):
    buffer = make_buffer(backend, 4000)
    buffer.extend(x=np.zeros(4000))
    order = np.concatenate([host(batch.ids) for batch in buffer.epoch(500)])
    assert fits(4 * (np.arange(4000) // 1000) + order // 1000, np.ones(16))


@pytest.mark.parametrize(("added", "half_life"), [(9, 2), (50, 7.5), (50, 1e18), (3, 0.4)])
def test_decay_halves_the_probability_with_each_half_life(backend, added, half_life):
    buffer, sampler = make_buffer(backend, 20), Decay(1e-9)
    buffer.extend(x=np.zeros(added))
    assert set(listed(buffer.sample(99, sampler=sampler).ids)) == {added - 1}
    sampler.half_life = half_life
    ages = added - 1 - host(buffer.sample(DRAWS, sampler=sampler).ids)
    assert fits(ages, 0.5 ** (np.arange(len(buffer)) / half_life))


# Few rows start 8 steps, so most of those draws are made by bands.
@pytest.mark.parametrize(("length", "half_life"), [(2, 20), (8, 17.3), (8, 1000), (7, 31)])
def test_decay_draws_sequences_by_the_age_of_their_start(backend, length, half_life):
    buffer, twin = played(backend, rounds=100), played("numba", rounds=100)
    starts = host(buffer.starts(length))
    drawn, same = (
        host(each.sample_sequences(DRAWS // 4, length, fields=[], sampler=Decay(half_life)).ids)[:, 0]
        for each in (buffer, twin)
    )
    assert set(drawn) == set(starts)
    assert fits(starts.searchsorted(drawn), 0.5 ** (-starts / half_life))
    assert (drawn == same).all()


def test_decay_finds_starts_that_are_thousands_of_half_lives_old(backend):
    buffer = make_replay(backend, 5000)
    buffer.extend(*[np.zeros(5000)] * 4, np.arange(5000) >= 4)
    drawn = host(buffer.sample_sequences(4000, 3, sampler=Decay(1)).ids)[:, 0]
    assert fits(drawn, [1, 2, 4])
    with pytest.raises(EmptyBufferError, match="no start of 9 steps"):
        [buffer.sample_sequences(4, 9, sampler=Decay(1)), buffer.check()]


def test_decay_is_checked_as_other_samplers_are(backend):
    buffer = make_buffer(backend, priority=proportional())
    with pytest.raises(ValueError, match=r"pass Decay\(3.0, ignore_priorities=True\)"):
        buffer.sample(1, sampler=Decay(3))
    with pytest.raises(EmptyBufferError):
        buffer.sample(1, sampler=Decay(3, ignore_priorities=True))
    buffer.extend(x=np.zeros(8))
    ids = Decay(3, ignore_priorities=True)(buffer, (DRAWS,), np.random.default_rng(0))
    assert fits(host(ids), 2 ** (np.arange(8) / 3))
    for bad in (0, -1, np.inf, np.nan):
        with pytest.raises(ValueError, match="half_life must be a finite number"):
            Decay(bad)
