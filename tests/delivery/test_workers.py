"""`seed`, and what a buffer draws in a DataLoader's workers and in other child processes."""

import copy
import multiprocessing
import os

import pytest
from support import assert_same, listed, make_buffer, played

import fastbuf
from fastbuf import Goals, Mix
from fastbuf.samplers import Recent

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def draws(buffer):
    mix = Mix([(buffer, 1), (buffer, 1)])
    batches = buffer.sample(9), buffer.sample(9, sampler=Recent(50)), buffer.sample_episodes(3), mix.sample(9)
    return [listed(batch.ids) for batch in (*batches, next(buffer.epoch(9)))]


def test_seed_restarts_the_generator_as_a_new_buffer_has_it(backend):
    buffer, expected = played(backend, seed=None), draws(played(backend, seed=7))
    for _ in range(2):
        buffer.seed(7)
        assert draws(buffer) == expected
    buffer.seed()
    twin, unseeded = copy.deepcopy(buffer), draws(buffer)
    assert unseeded == draws(twin)
    assert all(ours != theirs for ours, theirs in zip(unseeded, expected, strict=True))


def in_a_child(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


@pytest.mark.parametrize("seed", [None, 3])
def test_a_forked_child_takes_fresh_entropy_unless_there_is_a_seed(seed):
    buffer = played("numba", seed=seed)
    draws(buffer)
    one, other = (in_a_child(lambda: (draws(copy.deepcopy(buffer)), draws(buffer))) for _ in range(2))
    assert one[0] == one[1]  # a copy goes on as the original does, even one made before the first draw
    for first, second, parent in zip(one[1], other[1], draws(buffer), strict=True):
        assert (first == second, first == parent) == (seed is not None, seed is not None)


def passes(torch, dataset, count=1, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork"} | options
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, **options)
    return [tuple(batch.ids.flatten().tolist()) for _ in range(count) for batch in loader]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
def test_workers_and_epochs_differ_and_torchs_seed_repeats_them(torch, seed, persistent):
    runs = []
    for torch_seed in (0, 0, 1):
        buffer = played("numba", seed=seed, output="torch")
        buffer.sample(1)
        torch.manual_seed(torch_seed)
        runs.append(
            passes(torch, fastbuf.torch_dataset(buffer, 8, batches=3), 2, persistent_workers=persistent)
        )
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 12


def test_spawned_workers_draw_what_forked_ones_do(torch):
    parts = [(played("numba", seed=seed, output="torch"), 1, Recent(90)) for seed in (None, 3)]
    dataset, runs = fastbuf.torch_dataset(Mix(parts), 8, batches=4, length=2), []
    for method in ("fork", "spawn"):
        torch.manual_seed(0)
        runs.append(passes(torch, dataset, multiprocessing_context=method))
    assert (runs[0] == runs[1], len(set(runs[0])), len(runs[0][0])) == (True, 4, 16)


def test_a_seed_given_in_a_worker_is_final(torch):
    buffer = played("numba", output="torch")
    dataset = fastbuf.torch_dataset(buffer, 8, batches=2)
    expected = [tuple(listed(played("numba", seed=seed).sample(8).ids)) for seed in range(2)]
    assert passes(torch, dataset, worker_init_fn=buffer.seed) == expected


def test_a_dataset_gives_the_batches_of_sample(backend, torch):
    buffer, twin = played(backend), played(backend)
    endless = fastbuf.torch_dataset(Goals(buffer), (2, 4), fields=["obs"])
    for _, batch in zip(range(3), torch.utils.data.DataLoader(endless, batch_size=None), strict=False):
        assert_same(batch, Goals(twin).sample((2, 4), fields=["obs"]))
    some = torch.utils.data.DataLoader(fastbuf.torch_dataset(buffer, 4, batches=5), batch_size=None)
    assert (hasattr(endless, "__len__"), len(some), len(list(some))) == (False, 5, 5)
    for source, options, error, words in [
        (Goals(buffer), {"length": 2}, TypeError, "sample_sequences"),
        (buffer, {"out": buffer.sample(4)}, ValueError, "Leave it out"),
        (make_buffer(backend), {"batches": -1}, ValueError, "batches"),
    ]:
        with pytest.raises(error, match=words):
            fastbuf.torch_dataset(source, 4, **options)
