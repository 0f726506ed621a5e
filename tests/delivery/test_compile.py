"""A batch is a pytree, and goes into `torch.compile` whole."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay

import fastbuf
from fastbuf import Batch, Field

GOALS = {"achieved_goal": Field((2,)), "desired_goal": Field((2,)), "more": (Field(),)}


def walked(obs=GOALS, backend="numba", output="torch", **options):
    buffer = make_replay(backend, 32, obs, output=output, device="cpu", **options)
    for t in range(40):
        here, there = (
            {"achieved_goal": [i, i], "desired_goal": [0, 9], "more": (i,)} if obs else i for i in (t, t + 1)
        )
        buffer.add(here, t, t / 4, there, t % 7 == 6)
    return buffer


def hindsight(buffer):
    return fastbuf.Hindsight(
        buffer, lambda achieved, desired: host(achieved)[:, 0] - host(desired)[:, 0], terminated_fn="stored"
    )


def refilling(buffer):
    batch = buffer.sample(8)
    return lambda: buffer.sample(8, out=batch)


def sampling(source):
    return lambda: source.sample(8)


KINDS = {
    "plain": lambda: sampling(walked(None)),
    "dict": lambda: sampling(walked()),
    "mix": lambda: sampling(fastbuf.Mix([(walked(), 1), (hindsight(walked(seed=1)), 1)])),
    "hindsight": lambda: sampling(hindsight(walked())),
    "sequences": lambda: lambda buffer=walked(): buffer.sample_sequences(4, 3, boundary="pad"),  # noqa: B008
    "out": lambda: refilling(walked()),
}


@pytest.fixture
def compile_once(torch):
    """`torch.compile` that raises at a graph break or a second compilation."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function, backend="eager": torch.compile(function, backend=backend, fullgraph=True)


def total(batch):
    obs = batch.obs["achieved_goal"][..., 0] + batch.obs["more"][0] if type(batch.obs) is dict else batch.obs
    return (obs * batch["discount"] + batch.reward + batch.ids).sum() + batch.weight.sum() / len(batch)


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_batch(compile_once, kind):
    draw, twin, compiled = KINDS[kind](), KINDS[kind](), compile_once(total)
    for number in range(300):  # past the point where a buffer forgets which fields are read
        batch = draw()
        if number == 5:
            batch.items()
        assert compiled(batch) == total(twin())


def test_one_graph_serves_other_buffers_slices_and_copies(backend, compile_once):
    compiled, buffer = compile_once(total), walked(backend=backend)
    copied = pickle.loads(pickle.dumps(buffer.sample(8)))
    for batch in (buffer.sample(8), walked().sample(8), buffer.sample(16)[:8], copied, copied.to("cpu")):
        assert compiled(batch) == total(batch)


def assigned(batch):
    batch.reward = batch.reward * 2
    batch["extra"] = batch.reward + 1
    return batch.keys(), batch


INSIDE = {
    "map": lambda batch: batch.map(lambda x: x * 2),
    "to": lambda batch: batch.to("cpu"),
    "slice": lambda batch: batch[2:5],
    "items": lambda batch: dict(batch.items()),
    "keywords": lambda batch: dict(**batch),
    "build": lambda batch: Batch(ids=batch.ids + 1, weight=batch.weight),
    "tree_map": lambda batch: sys.modules["torch.utils._pytree"].tree_map(lambda x: x + 1, batch),
    "absent": lambda batch: getattr(batch, "valid", batch.reward) + ("valid" in batch) + ("obs" in batch),
    "assign": assigned,
}


@pytest.mark.parametrize("use", INSIDE)
def test_what_a_batch_offers_works_inside_a_compiled_function(compile_once, use):
    compiled, buffer, twin = compile_once(lambda batch: INSIDE[use](batch)), walked(), walked()
    for _ in range(3):
        actual, expected = compiled(buffer.sample(8)), INSIDE[use](twin.sample(8))
        assert type(actual) is type(expected)
        assert_same(actual, expected)


def test_a_later_import_recompiles_nothing(compile_once, monkeypatch):
    monkeypatch.setattr(fastbuf.batch._pytrees, "waiting", ["jax.tree_util"])  # as in a program without JAX
    monkeypatch.delitem(sys.modules, "jax.tree_util", raising=False)
    compiled, buffer = compile_once(lambda batch: batch.to("cpu")), walked()
    compiled(batch := buffer.sample(8))
    monkeypatch.setitem(sys.modules, "imported_later", sys)
    assert_same(compiled(batch), batch)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_compiled_function_loops_over_minibatches(compile_once, time_major):
    def loss(batch):
        return sum(total(batch[i]) * i for i in range(len(batch)))

    compiled, buffer = compile_once(loss), walked()
    for _ in range(3):
        batch = buffer.sample_sequences((3, 4), 2, time_major=time_major)
        assert compiled(batch) == loss(batch)


def test_a_batch_with_another_field_gets_another_graph(torch):
    doubled, buffer = torch.compile(lambda batch: batch.map(lambda x: x * 2), backend="eager"), walked()
    doubled(buffer.sample(8))
    batch = buffer.sample(8)
    batch.extra = torch.ones(8)
    assert listed(doubled(batch).extra) == [2] * 8


@pytest.mark.parametrize("kind", ["plain", "mix"])
def test_a_field_may_first_be_read_by_code_that_the_compiler_skips(torch, kind):
    @torch.compiler.disable(recursive=False)
    def skipped(batch):
        return batch.action

    batch = KINDS[kind]()()
    assert_same(torch.compile(lambda batch: skipped(batch) + 1, backend="eager")(batch), batch.action + 1)


def test_inductor_gives_the_eager_loss_and_gradients(torch, compile_once):
    buffer, scale = walked(None), torch.ones((), requires_grad=True)

    def loss(batch):
        return (
            batch.weight * (batch.reward + batch.discount * batch.next_obs - scale * batch.obs) ** 2
        ).sum()

    compiled, out = compile_once(loss, "inductor"), buffer.sample(8)
    for number in range(6):
        batch = buffer.sample(8, out=out if number % 2 else None)
        results = [function(batch) for function in (compiled, loss)]
        torch.testing.assert_close(*[(value, torch.autograd.grad(value, scale)) for value in results])


def test_vmap_and_tree_map_take_a_batch(torch):
    trees, buffer = torch.utils._pytree, walked()
    batch = buffer.sample(8)
    rows = torch.vmap(lambda row: Batch(ids=row.ids, weight=row.obs["achieved_goal"].sum()))(batch)
    assert listed(rows.weight) == listed(2 * rows.ids) == listed(2 * batch.ids)
    parts = [buffer.sample(2), walked().sample(5)[:3], pickle.loads(pickle.dumps(batch))]
    joined = trees.tree_map(lambda *tensors: torch.cat(tensors), *parts)
    assert (len(joined), joined.keys()) == (13, batch.keys())
    assert listed(joined.obs["more"][0]) == [i for part in parts for i in listed(part.ids)]
    paths = [trees.keystr(path) for path, _ in trees.tree_leaves_with_path(batch)]
    assert ".obs['more'][0]" in paths
    structure = trees.tree_structure(batch)
    assert trees.treespec_loads(trees.treespec_dumps(structure)) == structure


def test_jit_traces_once_for_numpy_batches_too(jax):
    traces = []
    function = jax.jit(lambda batch: traces.append(1) or batch.reward + batch.obs["more"][0])
    for buffer in (walked(output="numpy"), walked(output="numpy", seed=1)):
        batch = buffer.sample(8)
        assert listed(function(batch)) == listed(batch.reward + batch.ids)
    assert len(traces) == 1


def test_a_field_first_read_under_jit_is_no_tracer(jax):
    buffer = make_buffer("numba", fields={"x": Field(), "y": Field((), "float64")}, output="jax")
    buffer.add(x=1, y=2)
    for batch in (buffer.sample(2), fastbuf.Mix([(buffer, 1)]).sample(2)):
        jax.jit(lambda batch=batch: len(batch.items()))()
        assert (listed(batch.x), listed(batch.y)) == ([1, 1], [2, 2])


def test_a_mixed_field_first_read_under_autocast_or_vmap_is_plain(torch):
    buffer = make_buffer("numba", fields={"x": Field((), "float16"), "y": Field()}, output="torch")
    buffer.add(x=1, y=2)
    batch = fastbuf.Mix([(buffer, 1), (buffer, 1)]).sample(2)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert (batch.x.dtype, batch.x.is_inference()) == (torch.float16, False)
    torch.vmap(torch.func.grad(lambda w: (w * batch.y).sum()))(torch.ones(3))
    assert (listed(batch.y), batch.y.data_ptr() > 0) == ([2, 2], True)


def test_neither_library_is_imported_until_the_program_does_it(jax):
    program = """
import sys, fastbuf
buffer = fastbuf.Buffer(4, {"x": fastbuf.Field()}, output="numpy")
buffer.add(x=3)
buffer.sample(2).map(abs)[:1].pin_memory()
assert not {"torch", "jax"} & set(sys.modules)
import jax
assert jax.tree.map(lambda x: x + 1, buffer.sample(1)).x == [4]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_to_gives_tensors_on_the_device(backend, torch, output):
    batch = walked(backend=backend, output=output).sample(4)
    batch.note = "text"
    moved, shared = batch.to(torch.device("meta"), non_blocking=True), batch.to("cpu")
    assert (moved.obs["more"][0].is_meta, moved.ids.dtype, moved.note) == (True, torch.int64, "text")
    assert isinstance(shared.reward, torch.Tensor)
    assert np.shares_memory(host(shared.reward), host(batch.reward))
    assert_same(shared, batch)
    with pytest.raises(TypeError, match=r"batch\.map"):
        batch.to(torch.float16)


def test_to_keeps_jax_arrays_and_their_ids(jax):
    buffer = make_buffer("numba", fields={"x": Field((), "float64")}, output="jax")
    buffer.add(x=0.1)
    moved = buffer.sample(1).to(jax.devices("cpu")[0])
    assert (isinstance(moved.x, jax.Array), listed(moved.x), type(moved.ids)) == (True, [0.1], np.ndarray)


def test_a_data_loader_passes_batches_on(torch, monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (buffer.get([i, i + 1]) for i in range(10, 30))

    buffer = walked()
    loaded = list(torch.utils.data.DataLoader(Batches(), None, num_workers=1, multiprocessing_context="fork"))
    assert len(loaded) == 20
    for batch, expected in zip(loaded, Batches(), strict=True):
        assert type(batch) is Batch
        assert_same(batch, expected)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)  # the real one needs a GPU
    assert listed(pin_memory(buffer.get([10])).obs["more"][0]) == [11]


def filled(cls, method, *values):
    memory = cls(1, 1, 8, seed=0)
    for t in range(8):
        getattr(memory, method)(t, *values)
    return memory


def newest_but_one(buffer, shape, random):
    return buffer.choices().draw(shape, random, newest=5) - 1


def added(buffer, x):
    buffer.add(x, 1, x, x + 1, False)
    buffer.update_priorities(buffer.ids()[-1:], x)
    buffer.beta = 0.5
    return buffer.sample(4).weight * len(buffer) * buffer.beta


# How to make something, and a call on it that gives a tensor.
CALLED = {
    "sample": (walked, lambda buffer, _: buffer.sample(4).obs["more"][0]),
    "add": (lambda: walked(None, priority=fastbuf.Prioritized()), added),
    "sampler": (walked, lambda buffer, _: buffer.sample((2, 2), sampler=newest_but_one)[1].reward),
    "choices": (
        lambda: (buffer := walked(), buffer.choices(), np.random.default_rng(0)),
        lambda made, _: made[0].get(made[1].draw((4,), made[2], distinct=True)).reward,
    ),
    "sequences": (walked, lambda buffer, _: buffer.sample_sequences(4, 2, before=1).reward),
    "episodes": (walked, lambda buffer, _: buffer.sample_episodes(2).lengths),
    "epoch": (walked, lambda buffer, _: sum(batch.reward[0] for batch in buffer.epoch(16))),
    "mix": (lambda: fastbuf.Mix([(walked(), 1), (walked(), 1)]), lambda mix, _: mix.sample(4).reward),
    "hindsight": (lambda: hindsight(walked()), lambda source, _: source.sample(4).reward),
    "goals": (lambda: fastbuf.Goals(walked()), lambda goals, _: goals.sample(4).goal_ids),
    "dataset": (lambda: iter(fastbuf.torch_dataset(walked(), 4)), lambda batches, _: next(batches).reward),
    "prefetch": (lambda: fastbuf.parallel.prefetch(walked(), 4), lambda batches, _: next(batches).reward),
    "classic": (
        lambda: filled(fastbuf.classic.ReplayMemory, "append", 0, 0, 0, 1),
        lambda memory, x: (memory.append(x, x, x, x, 1), memory.sample(4)[0])[1],
    ),
    "classic transitions": (
        lambda: filled(fastbuf.classic.TransitionMemory, "add_transition", 0, 0, 0, 0),
        lambda memory, x: (
            (memory.add_transition(x, x, x, x, 0), memory.sample(4)[0][0])[1][0] * 0 + len(memory)
        ),
    ),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize("name", CALLED)
def test_any_call_works_inside_a_compiled_function_that_may_break(torch, name):
    torch.compiler.reset()
    (make, call), graphs = CALLED[name], []

    def step(source, x):
        return call(source, x + 1).sum() * x

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    ours, theirs = make(), make()
    for x in torch.arange(1.0, 5.0):
        assert compiled(ours, x) == step(theirs, x)
    assert 0 < len(graphs) <= 6  # the caller's, and none of the buffer's own code


@pytest.mark.with_torch
def test_torch_may_be_imported_after_the_buffer_is_made():
    program = """
import fastbuf
from fastbuf.samplers import Recent
buffer = fastbuf.Buffer(4, {"x": fastbuf.Field()}, output="numpy")
import torch
graphs = []
def step(x):
    buffer.add(x=x + 1)
    return torch.from_numpy(buffer.sample(2, sampler=Recent(1)).x) * x
step = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
assert [step(x).tolist() for x in torch.arange(3.0)] == [[0, 0], [2, 2], [6, 6]]
assert len(graphs) == 2, graphs
"""
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True, timeout=300)
