"""Batches from several buffers."""

import copy

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay, proportional
from test_hindsight import GOALS, reached, walk

from fastbuf import EmptyBufferError, Field, Hindsight, Mix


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
            Mix([(good, 1), (other, 1)])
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
