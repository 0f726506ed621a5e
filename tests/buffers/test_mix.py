"""Batches from several buffers."""

import copy
from functools import partial
from itertools import pairwise, product

import numpy as np
import pytest
from support import (
    assert_same,
    assert_same_batch,
    host,
    listed,
    make_buffer,
    make_replay,
    played,
    proportional,
)
from test_frequencies import fits
from test_hindsight import GOALS, reached, walk

from fastbuf import EmptyBufferError, Field, Goals, Hindsight, Mix
from fastbuf.samplers import Distinct, PerEnv, Recent


def part(backend, first, **options):
    buffer = make_buffer(backend, fields={"x": Field(), "tree": {"y": (Field((2,)),)}}, **options)
    numbers = np.arange(first, first + 5)
    buffer.extend(x=numbers, tree={"y": (np.stack([numbers, -numbers], axis=1),)})
    return buffer


@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [
        ([0.5, 0.5], 7, [4, 3]),
        ([0.1, 0.2, 0.7], 30, [3, 6, 21]),
        ([5, 3, 2], 9, [4, 3, 2]),
        ([1, 0, 1000], 10, [0, 0, 10]),
        ([3], 2, [2]),
    ],
)
def test_shares_are_exact_and_rounded_by_largest_remainder(backend, shares, size, counts):
    mix = Mix([(part(backend, 100 * number), share) for number, share in enumerate(shares)])
    assert np.bincount(host(mix.sample(size).source), minlength=len(shares)).tolist() == counts


@pytest.mark.parametrize(
    "output",
    [
        "numpy",
        pytest.param("torch", marks=pytest.mark.with_torch),
        pytest.param("cupy", marks=pytest.mark.cuda),
    ],
)
def test_rows_are_shuffled_whole_and_priorities_find_their_part(backend, output, request):
    if output != "numpy":
        request.getfixturevalue(output)
    options = [{"priority": proportional()}, {}, {"priority": proportional()}]
    parts = [part(backend, 100 * number, output=output, **options[number]) for number in range(3)]
    mix = Mix([(buffer, 1) for buffer in parts])
    batch = mix.sample(300)
    assert type(batch.x) is type(batch.source) is type(batch.ids) is type(parts[0].sample(1).x)
    rows = host(batch)
    assert (
        listed(rows["x"])
        == listed(-rows["tree"]["y"][0][:, 1])
        == listed(rows["ids"] // 3 + 100 * rows["source"])
    )
    assert listed(rows["ids"] % 3) == listed(rows["source"])
    assert np.bincount(rows["source"][:100]).min() > 20
    mix.update_priorities(batch.ids, batch.x)
    assert listed(parts[0].priorities(range(5))) == [0, 1, 2, 3, 4]
    assert listed(parts[2].priorities(range(5))) == [200, 201, 202, 203, 204]


def test_a_part_may_be_a_hindsight_or_of_another_backend(backend):
    online, offline = (walk(make_replay(where, obs=GOALS), 0, 5) for where in (backend, "numba"))
    batch = Mix([(offline, 1), (Hindsight(online, reached, ratio=1), 1)]).sample(20)
    assert listed(batch.relabeled) == listed(batch.source == 1) == listed(batch.obs["desired_goal"] != -1)


def test_a_copy_goes_on_as_the_original_does(backend):
    mix = Mix([(part(backend, 0), 1), (part(backend, 100, seed=1), 2)])
    mix.sample(11)
    assert_same(copy.deepcopy(mix).sample(30), mix.sample(30))


def test_a_refused_call_changes_no_part(backend):
    first, twin = (part(backend, 0, priority=proportional()) for _ in range(2))
    second = part(backend, 100)
    mix = Mix([(first, 1), (second, 1)])
    for ids, priorities, error in [
        ([0, 11], 7.0, IndexError),
        ([0, -2], 7.0, IndexError),
        ([0, 1], [7, np.nan], ValueError),
    ]:
        with pytest.raises(error):
            mix.update_priorities(ids, priorities)
    second.clear()
    with pytest.raises(EmptyBufferError, match="Part 1"):
        mix.sample(4)
    assert_same(first.sample(20), twin.sample(20))


def test_parts_must_match(backend, cupy):
    good = make_buffer(backend)
    others = {
        r"x is float32\[\] in part 0 .* float64\[\] in part 1": make_buffer(
            backend, fields={"x": Field((), "f8")}
        ),
        "y is missing in part 0": make_buffer(backend, fields={"x": Field(), "y": Field()}),
        "same output and device": make_buffer(backend, output="cupy"),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            Mix([(good, 1), (other, 1)]).sample(2)
    for parts in ([], [good], good, [(good, -1)], [(good, 0)], [(good, "1")], [("good", 1)]):
        with pytest.raises((TypeError, ValueError), match="share"):
            Mix(parts)


def test_draws_are_taken_back_when_a_later_part_refuses(backend):
    first, twin = (part(backend, 0, priority=proportional(beta_increment=0.125)) for _ in range(2))
    last = part(backend, 100, priority=proportional())
    last.update_priorities(range(5), 0)
    with pytest.raises(EmptyBufferError):
        Mix([(first, 1), (first, 2), (last, 1)]).sample(8)
    assert first.stats() == twin.stats()
    assert_same(first.sample(20), twin.sample(20))


def test_a_priority_that_only_one_part_refuses_changes_none(backend):
    parts = [part(backend, 0, priority=proportional(alpha=alpha)) for alpha in (1, 100)]
    with pytest.raises(ValueError, match="priority must be finite"):
        Mix([(buffer, 1) for buffer in parts]).update_priorities([0, 1], 1e6)
    assert [listed(buffer.priorities([0])) for buffer in parts] == [[1], [1]]


PATHS = pytest.mark.parametrize("time_major", [False, True])


@PATHS
@pytest.mark.parametrize("boundary", ["pad", "edge"])
def test_windows_come_whole_and_in_exact_shares(backend, time_major, boundary):
    parts = [played(backend, 50, priority=proportional()), played("numba", 90)]
    mix = Mix([(parts[0], 1), (parts[1], 3, Recent(20))])
    options = {"boundary": boundary, "before": 1, "last_obs": True, "fields": {"obs": 2, "reward": None}}
    batch = mix.sample_sequences((3, 8), 3, time_major=time_major, n_step=2, **options)
    assert batch.obs.flags.c_contiguous
    rows = host(batch.map(lambda x: x.swapaxes(1, 2) if time_major and x.ndim > 2 else x))
    sources, ids = rows.pop("source"), rows["ids"]
    assert (listed(sources.sum(1)), (ids == -1).any()) == ([6] * 3, True)
    assert ids[sources == 1, 1].min() // 2 >= listed(parts[1].ids())[-20]
    for number, buffer in enumerate(parts):
        own = {name: column[sources == number] for name, column in rows.items()}
        expected = host(buffer.get_sequences(own["ids"][:, 1] // 2, 3, n_step=2, **options))
        assert_same(own, expected | {"ids": np.where(expected["valid"], 2 * expected["ids"] + number, -1)})
    mix.update_priorities(ids, 7)
    assert set(listed(parts[0].priorities(ids[(ids >= 0) & (ids % 2 == 0)] // 2))) == {7}


@PATHS
def test_out_must_fit_and_is_refilled(backend, time_major):
    mix, twin = (Mix([(played(backend), 1), (played(backend, seed=1), 1)]) for _ in range(2))
    out, _ = (each.sample_sequences(4, 2, time_major=time_major) for each in (mix, twin))
    for size, length, turned in [(5, 2, time_major), (4, 3, time_major), (4, 2, not time_major)]:
        with pytest.raises(ValueError, match="out"):
            mix.sample_sequences(size, length, time_major=turned, out=out)
    obs, out.note = out.obs, "dropped"
    assert mix.sample_sequences(4, 2, time_major=time_major, out=out).obs is obs
    assert_same(out, twin.sample_sequences(4, 2, time_major=time_major))


def test_shares_can_be_assigned(backend):
    mix = Mix([(part(backend, 0), 1), (part(backend, 100), 1), (part(backend, 0), 0)])
    mix.shares = np.array([3, 0, 1])
    for bad in ([1, 1], [0, 0, 0], [1, -1, 1], [1, 1, np.nan]):
        with pytest.raises(ValueError, match="share"):
            mix.shares = bad
    for each in (mix, copy.deepcopy(mix)):
        assert (each.shares, listed(np.bincount(each.sample(8).source))) == ((0.75, 0, 0.25), [6, 0, 2])


def test_a_copy_shuffles_alike_after_a_part_was_sampled_directly(backend):
    buffer = part(backend, 0)
    mix = Mix([(buffer, 1, Recent(2)), (part(backend, 100), 1)])
    mix.sample(9), buffer.sample(3), list(buffer.epoch(2))
    twin = copy.deepcopy(mix)
    for _ in range(2):
        assert_same(twin.sample(20), mix.sample(20))


def test_seeding_the_parts_repeats_the_batches(backend):
    parts = [part(backend, 100 * seed, seed=seed) for seed in range(2)]
    mix = Mix([(parts[0], 1, Recent(3)), (parts[1], 1)])
    first = mix.sample(20), mix.sample(20)
    for seed, buffer in enumerate(parts):
        buffer.seed(seed)
    assert_same((mix.sample(20), mix.sample(20)), first)


def test_writing_to_one_field_changes_no_other(backend):
    mix = Mix([(part(backend, 0), 1), (part(backend, 100), 1)])
    expected, batch = copy.deepcopy(mix).sample(9), mix.sample(9)
    batch.source *= 2
    assert_same((batch.ids, batch.x), (expected.ids, expected.x))


def test_goals_are_refused_as_a_part():
    with pytest.raises(TypeError, match=r"Goals cannot be a part.*join the batches"):
        Mix([(Goals(make_replay("numba")), 1)])


def test_time_major_sequences_keep_bfloat16(backend, torch):
    buffer = make_replay(backend, 8, Field((), "bfloat16"), output="torch", device="cpu")
    buffer.extend([1.5, 2.5], [0, 0], [0, 0], [2.5, 3.5], [False, True])
    batch = Mix([(buffer, 1), (buffer, 1)]).sample_sequences(4, 2, time_major=True)
    with torch.inference_mode():
        assert (batch.obs.dtype, batch.obs.is_inference()) == (torch.bfloat16, False)
    assert batch.obs.tolist() == [[1.5] * 4, [2.5] * 4]


@pytest.mark.parametrize("output", ["numpy", pytest.param("cupy", marks=pytest.mark.cuda)])
def test_every_order_of_the_parts_is_equally_likely(backend, output, request):
    if output == "cupy":
        request.getfixturevalue("cupy")
    mix = Mix([(part(backend, 0, output=output), 1) for _ in range(4)])
    orders, found = np.unique(host(mix.sample((2400, 4), fields=[]).source), axis=0, return_inverse=True)
    assert len(orders) == 24
    assert fits(found.ravel(), np.ones(24))


def test_seeding_repeats_the_shuffle_after_goals_have_been_drawn(backend):
    parts = [played(backend, seed=seed) for seed in range(2)]
    mix = Mix([(buffer, 1) for buffer in parts])
    first = mix.sample(20), mix.sample(20)
    Goals(parts[0]).sample(7)
    for seed, buffer in enumerate(parts):
        buffer.seed(seed)
    assert_same((mix.sample(20), mix.sample(20)), first)


def unlike_parts(backend, output):
    """Their keys are in different orders, and only one stacks frames and has priorities."""
    rng, spaces = np.random.default_rng(0), {"a": Field((2, 3), "uint8"), "b": Field((5,))}
    options = [
        {"frame_stack": {"a": 2}, "n_step": 3, "priority": proportional(beta_increment=0.1)},
        {"seed": 1},
    ]
    parts = []
    for keys, own in zip(("ab", "ba"), options, strict=True):
        parts.append(
            make_replay(backend, 40, {key: spaces[key] for key in keys}, num_envs=2, output=output, **own)
        )
        states = [{key: rng.integers(99, size=(2, *spaces[key].shape)) for key in keys} for _ in range(31)]
        for obs, next_obs in pairwise(states):
            parts[-1].add(obs, [1, 2], rng.random(2), next_obs, rng.random(2) < 0.1)
    return Mix(
        [
            (parts[0], 3),
            (parts[1], 2),
            (parts[0], 0),
            (parts[1], 2, Distinct(ignore_priorities=True)),
            (parts[0], 2, PerEnv(ignore_priorities=True)),
        ]
    )


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize(
    "read",
    [
        lambda mix, **out: mix.sample(9, **out),
        lambda mix, **out: mix.sample((70, 36), n_step=2, beta=0.0, fields=["next_obs", "timestep"], **out),
        lambda mix, **out: mix.sample_sequences((2, 9), 3, **out),
        lambda mix, **out: mix.sample_sequences(
            (2, 18), 3, boundary="edge", before=1, last_obs=True, time_major=True, **out
        ),
        lambda mix, **out: mix.sample_sequences(
            9, 4, boundary="pad", fields={"obs": 2, "reward": None}, **out
        ),
    ],
)
def test_a_mix_on_the_gpu_gives_what_one_on_the_cpu_gives(cupy, read):
    ours, theirs = unlike_parts("cupy", "cupy"), unlike_parts("numba", "numpy")
    batch = None
    for _ in range(3):
        batch, expected = read(ours, out=batch), read(theirs)
        assert_same_batch(batch, expected)
        errors = (expected.ids % 7 + 1).astype(np.float32)
        (
            ours.update_priorities(batch.ids, cupy.asarray(errors)),
            theirs.update_priorities(expected.ids, errors),
        )


def test_a_part_on_the_gpu_with_nothing_to_draw_is_refused_at_once_if_the_host_knows(cupy):
    first, twin, last = (part("cupy", 0, output="cupy", priority=proportional()) for _ in range(3))
    with pytest.raises(EmptyBufferError, match="fewer than 6"):
        Mix([(first, 1), (last, 1, Distinct(ignore_priorities=True))]).sample(12)
    with pytest.raises(EmptyBufferError, match="Part 1"):
        Mix([(first, 1), (make_buffer("cupy", fields=first.fields, output="cupy"), 1)]).sample(2)
    assert_same(first.sample(9), twin.sample(9))
    last.update_priorities(range(5), 0)
    batch = host(Mix([(first, 1), (last, 1)]).sample(8))
    assert listed(batch["ids"] == -1) == listed(batch["source"] == 1)
    with pytest.raises(EmptyBufferError, match="found nothing"):
        last.check()


def test_parts_need_the_same_gamma(backend):
    first, second = played(backend), played(backend, gamma=0.9)
    with pytest.raises(ValueError, match=r"part 1 has gamma=0.9.*buffer.gamma = 0.5"):
        Mix([(first, 1), (second, 1)])
    second.gamma = 0.5
    mix = Mix([(first, 1), (second, 1)])
    first.gamma = 0.25
    for each in (mix, copy.deepcopy(mix)):
        for call in (each.sample, partial(each.sample_sequences, length=2)):
            with pytest.raises(ValueError, match="two discounts"):
                call(4)
    assert first.stats()["sampled"] == 0
    second.gamma = 0.25
    assert set(listed(mix.sample(64).discount)) == {0, 0.25}


def with_work_for_the_host(backends, output):
    """A Hindsight, a sampler of the user's, and a part without either, on these backends."""
    buffers = [
        walk(make_replay(backend, obs=GOALS, output=output, seed=seed), 0, 5)
        for seed, backend in enumerate(backends)
    ]
    return Mix(
        [
            (
                Hindsight(buffers[0], reached, terminated_fn="stored", ratio=0.5),
                2,
            ),
            (buffers[1], 1, lambda _, shape, random: (random.integers(5, size=shape), random.random(shape))),
            (buffers[2], 1),
        ]
    )


@pytest.mark.parametrize("backends", list(product(("numba", "cupy"), repeat=3)), ids="-".join)
def test_a_mix_is_the_same_wherever_each_part_is(cupy, backends):
    ours, theirs = with_work_for_the_host(backends, "cupy"), with_work_for_the_host(["numba"] * 3, "numpy")
    batch = None
    for _ in range(3):
        batch, expected = ours.sample((3, 16), n_step=2, out=batch), theirs.sample((3, 16), n_step=2)
        assert_same_batch(batch, expected)
    assert expected.relabeled.any()
    assert not expected.relabeled[expected.source > 0].any()


@pytest.mark.parametrize("output", ["numpy", pytest.param("cupy", marks=pytest.mark.cuda)])
def test_a_late_refusal_leaves_out_and_every_part_as_they_were(backend, output, request):
    if output == "cupy":
        request.getfixturevalue("cupy")
    first, ids = part(backend, 0, priority=proportional(beta_increment=0.125), output=output), [3]
    mix = Mix(
        [(first, 1), (part(backend, 100, output=output), 1, lambda _, shape, __: np.full(shape, ids[0]))]
    )
    out = mix.sample(8)
    before, stats, ids[0] = copy.deepcopy(host(out)), first.stats(), 5
    with pytest.raises(IndexError, match="id 5"):
        mix.sample(8, out=out)
    assert_same(host(out), before)
    assert first.stats() == stats


@pytest.mark.parametrize("backends", [("numba", "cupy"), ("cupy", "numba")])
def test_keys_come_in_the_order_of_the_first_part(cupy, backends):
    parts = []
    for backend, keys in zip(backends, ("ab", "ba"), strict=True):
        parts.append(make_replay(backend, obs={key: Field() for key in keys}, output="cupy"))
        parts[-1].add({"a": 1, "b": 2}, 0, 0, {"a": 3, "b": 4}, False)
    batch = Mix([(buffer, 1) for buffer in parts]).sample(4)
    assert [(key, listed(value)) for key, value in batch.obs.items()] == [("a", [1] * 4), ("b", [2] * 4)]
