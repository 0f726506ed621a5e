"""`seed`, and what a buffer draws in a DataLoader's workers and in other child processes."""

import copy
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from itertools import islice

import pytest
from support import assert_same, listed, make_buffer, played

import fastbuf
import fastbuf.classic
from fastbuf import Goals, Mix
from fastbuf.samplers import Fresh, Recent

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def draws(buffer):
    mix = Mix([(buffer, 1), (buffer, 1)])
    recent = buffer.sample(9, sampler=Recent(50, ignore_priorities=True))
    batches = buffer.sample(9), recent, buffer.sample_episodes(3), mix.sample(9)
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


def put_draws(buffer, results):
    results.put(listed(buffer.sample(20).ids))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_that_get_an_unseeded_buffer_by_pickle_differ(method):
    context, buffer = multiprocessing.get_context(method), played("numba", seed=None)
    results = context.SimpleQueue()
    for _ in range(2):
        (child := context.Process(target=put_draws, args=(buffer, results))).start()
        child.join()
        assert child.exitcode == 0
    assert results.get() != results.get()


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("route", ["load, fork", "fork, load", "fork, unpickle"])
def test_a_saved_buffer_resumes_exactly_in_other_processes_only_with_a_seed(seed, route, tmp_path):
    buffer, path = played("numba", seed=seed), tmp_path / "buffer.npz"
    draws(buffer)
    buffer.save(path)
    loaded, pickled = fastbuf.load(path), pickle.dumps(buffer)
    get = {
        "load, fork": lambda: loaded,
        "fork, load": lambda: fastbuf.load(path),
        "fork, unpickle": lambda: pickle.loads(pickled),
    }[route]
    one, other, parent = *(in_a_child(lambda: draws(get())) for _ in range(2)), draws(buffer)
    for first, second, third in zip(one, other, parent, strict=True):
        assert (first == second, first == third) == (seed is not None, seed is not None)
    assert draws(get()) == parent


RANK = """
import json, sys, torch, fastbuf
from torch.utils.data import DataLoader

def made(seed):
    buffer = fastbuf.Buffer(1000, {"x": fastbuf.Field()}, seed=seed)
    buffer.extend(x=range(1000))
    return buffer

def drawn(source, batches=2, **options):
    torch.manual_seed(0)
    loader = DataLoader(fastbuf.torch_dataset(source, 8, batches=batches), batch_size=None, **options)
    return [batch.ids.tolist() for batch in loader]

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    results = {"mix": drawn(fastbuf.Mix([(made(1), 1), (made(2), 1)])), "seeded": drawn(made(0))}
    for method, seed in [("fork", None), ("fork", 0), ("spawn", None)]:
        results[f"{method}, {seed}"] = drawn(made(seed), num_workers=1, multiprocessing_context=method)
    assert results["fork, None"] == results["spawn, None"]
    first = drawn(buffer := made(0), 1)
    buffer.save(path := sys.argv[2] + sys.argv[1])
    assert first + drawn(fastbuf.load(path), 1) == results["seeded"]
    print(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_ranks_with_one_seed_draw_different_batches(torch, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = [[sys.executable, script, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        one, other = (json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [name for name in one if any(batch in other[name] for batch in one[name])] == []


def loader_of(torch, source, batches=None, method="fork", persistent=False, **options):
    return torch.utils.data.DataLoader(
        fastbuf.torch_dataset(source, 16, batches=batches, **options),
        batch_size=None,
        num_workers=1,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )


def add_row(buffer):
    buffer.add([[0] * 3], [0], [0], [[0] * 3], [False], env_ids=[0])


CHANGES = {
    "add": add_row,
    "extend": lambda buffer: buffer.extend([[1] * 3], [0], [0], [[2] * 3], [False]),
    "update": lambda buffer: buffer.update([100], reward=[1]),
    "priorities": lambda buffer: buffer.update_priorities([100], 5),
    "clear": lambda buffer: buffer.clear(),
    **{
        name: lambda buffer, name=name: setattr(buffer, name, 1)
        for name in ("alpha", "beta", "gamma", "n_step")
    },
}


@pytest.mark.parametrize(("change", "method"), [*((name, "fork") for name in CHANGES), ("add", "spawn")])
def test_a_worker_refuses_once_its_copy_is_stale(torch, change, method):
    buffer = played("numba", output="torch", priority=fastbuf.Prioritized())
    batches = iter(loader_of(torch, buffer, method=method))
    draws(buffer), buffer.stats(), copy.deepcopy(buffer), in_a_child(lambda: add_row(buffer))
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([100], float("nan"))
    assert len(list(islice(batches, 9))) == 9  # none of that has changed it
    CHANGES[change](buffer)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(islice(batches, 4))  # some were drawn ahead
    assert buffer._core.watchers is None  # so later calls cost what they did


def test_a_change_of_shares_makes_a_worker_stale(torch):
    mix = Mix([(played("numba", output="torch"), 1) for _ in range(2)])
    batches = iter(loader_of(torch, mix))
    mix.shares = [1, 0]
    with pytest.raises(RuntimeError, match="has changed"):
        list(islice(batches, 4))


def test_any_dataset_is_refused_and_any_class_of_buffer(torch):
    memory = fastbuf.classic.TransitionMemory(1, 1)
    memory.add_transition([0], [0], [0], 0, 0)

    class Rewards(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield memory.sample(2).rewards

    batches = iter(torch.utils.data.DataLoader(Rewards(), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    memory.add_transition([0], [0], [0], 1, 0)
    with pytest.raises(RuntimeError, match="has changed"):
        list(islice(batches, 4))


@pytest.mark.parametrize("persistent", [False, True])
def test_adding_between_epochs_needs_new_workers(torch, persistent):
    buffer = make_buffer("numba", 1, output="torch")
    loader = loader_of(torch, buffer, 2, persistent=persistent)
    for epoch in range(3):
        buffer.add(x=epoch)
        if epoch and persistent:
            with pytest.raises(RuntimeError, match="persistent_workers=False"):
                list(loader)
        else:
            assert [set(listed(batch.x)) for batch in loader] == [{epoch}] * 2


def test_fresh_is_refused_in_workers(torch):
    buffer = played("numba", output="torch")
    for source, options in [(buffer, {"sampler": Fresh()}), (Mix([(buffer, 1, Fresh())]), {})]:
        with pytest.raises(RuntimeError, match="own copy of this Fresh"):
            list(loader_of(torch, source, 1, length=2, **options))
