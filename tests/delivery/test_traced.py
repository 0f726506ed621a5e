"""Calls inside `torch.compile` and `jax.jit` give what eager ones give."""

import copy
import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay, proportional, term_steps

import fastbuf
from fastbuf import EmptyBufferError, Field, Mix, Terms
from fastbuf._core import core_of
from fastbuf.parallel import prefetch
from fastbuf.samplers import Decay, Distinct, PerEnv, Recent

OBS = {"a": Field((2,)), "b": (Field((), "uint8"), Field((3,), "bfloat16"))}
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


class Torch:
    output = "torch"

    def __init__(self, torch, backend="aot_eager"):
        self.torch, self.backend, self.array = torch, backend, torch.as_tensor

    def compile(self, function, *buffers):
        compiled = self.torch.compile(function, backend=self.backend, fullgraph=True)
        return lambda *arguments: compiled(*buffers, *arguments)


class Jax:
    output = "jax"

    def __init__(self, jax):
        self.jax, self.array = jax, jax.numpy.asarray

    def compile(self, function, *buffers):
        return self.jax.jit(lambda *arguments: function(*buffers, *arguments))


@pytest.fixture
def in_torch(torch):
    torch.compiler.reset()
    torch._dynamo.trace_rules.clear_lru_cache()  # it may list the emulator's stand-ins for torch's functions
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield Torch(torch)
    torch._dynamo.trace_rules.clear_lru_cache()  # likewise, for the tests that follow


@pytest.fixture
def in_jax(jax):
    return Jax(jax)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.with_torch) for name in ("in_torch", "in_jax")])
def library(request):
    return request.getfixturevalue(request.param)


def obs_at(t):
    return {"a": np.full((2, 2), t, "f4"), "b": (np.full(2, t % 256, "u1"), np.full((2, 3), t % 64, "f4"))}


def walked(library, backend="numba", capacity=32, seed=0):
    options = {"num_envs": 2, "n_step": 2, "priority": proportional(beta_increment=0.01), "seed": seed}
    buffer = make_replay(backend, capacity, OBS, output=library.output, device="cpu", **options)
    for t in range(12):
        buffer.add(obs_at(t), [t, -t], [t / 4, 1], obs_at(t + 1), [t % 5 == 4, False], priority=t + 1)
    return buffer


def plain(library, **options):
    buffer = make_buffer("numba", 8, output=library.output, **options)
    buffer.add(x=0)
    return buffer


def values_of(result):
    """JAX sorts a dict's keys, and has other integers for ids."""
    if isinstance(result, fastbuf.Batch | dict):
        return {name: values_of(value) for name, value in result.items()}
    if isinstance(result, tuple | list):
        return [values_of(part) for part in result]
    return result.tolist() if hasattr(result, "tolist") else listed(result)  # NumPy lacks bfloat16


def assert_alike(buffer, twin):
    assert buffer.stats() == twin.stats()
    assert values_of(buffer.get(buffer.ids())) == values_of(twin.get(twin.ids()))
    assert listed(buffer.priorities(buffer.ids())) == listed(twin.priorities(twin.ids()))


UNIFORM = {"ignore_priorities": True}
READS = {
    "sample": lambda buffer, _: buffer.sample(5),
    "twice": lambda buffer, _: (buffer.sample(5), buffer.sample(5)),
    "unused": lambda buffer, _: (buffer.sample(5), buffer.sample(5))[1],
    "options": lambda buffer, _: buffer.sample((2, 3), beta=0.25, n_step=3, fields=["reward", "timestep"]),
    "recent": lambda buffer, _: buffer.sample(4, sampler=Recent(3, **UNIFORM)),
    "distinct": lambda buffer, _: buffer.sample(4, sampler=Distinct(**UNIFORM)),
    "per env": lambda buffer, _: buffer.sample_sequences(4, 2, sampler=PerEnv(**UNIFORM)),
    "sequences": lambda buffer, _: buffer.sample_sequences(
        3, 4, boundary="pad", before=1, last_obs=True, time_major=True, fields={"obs": 2, "reward": None}
    ),
    "some starts": lambda buffer, _: buffer.sample_sequences(6, 3, boundary="absorb", stride=2),
    "get": lambda buffer, ids: buffer.get(ids, n_step=1),
    "one id": lambda buffer, ids: buffer.get(ids[0, 0]),
    "listed ids": lambda buffer, _: buffer.get([3, -1], pad=True),
    "listed arrays": lambda buffer, ids: buffer.get([[ids[0, 0], 3], (ids[1, 1], ids[1, 0])]),
    "get sequences": lambda buffer, ids: buffer.get_sequences(ids, 3),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_what_an_eager_one_gives(backend, library, name):
    buffer, twin = walked(library, backend), walked(library, backend)
    compiled = library.compile(READS[name], buffer)
    for t in range(3):
        ids = library.array([[t, 5], [7, 9]])
        assert values_of(compiled(ids)) == values_of(READS[name](twin, ids))
    assert_alike(buffer, twin)


def cycle(buffer, obs, next_obs, reward):
    added = buffer.add(obs, reward * 2, reward, next_obs, reward > 19, priority=reward + 1)
    batch = buffer.sample(6)
    buffer.update_priorities(batch.ids, batch.reward + 1)
    buffer.update(added, reward=reward + 0.5)
    some = buffer.add(
        next_obs, [1, 2.0], reward, obs, False, where=reward > 15, env_ids=(reward < reward[0]) * 1
    )
    return added, some, batch, buffer.get(added).reward


def run_cycles(library, backend):
    buffer, twin = walked(library, backend), walked(library, backend)
    compiled = library.compile(cycle, buffer)
    for t in range(12, 30):  # past the point where the buffer is full
        step = [fastbuf.nesting.map_leaves(library.array, obs_at(i)) for i in (t, t + 1)]
        step.append(library.array(np.float32([t, t - 9])))
        assert values_of(compiled(*step)) == values_of(cycle(twin, *step))
    assert_alike(buffer, twin)


def test_adds_and_updates_keep_their_order(backend, library):
    run_cycles(library, backend)


def test_so_they_do_under_inductor(in_torch):
    in_torch.backend = "inductor"
    run_cycles(in_torch, "numba")


def test_a_mix_keeps_its_order_among_the_calls_of_its_parts(backend, library):
    def step(mix, first, x):
        first.update(first.sample(9).ids, reward=x + library.array(np.zeros(9, "f4")))
        batch = mix.sample((2, 4))
        mix.update_priorities(batch.ids, batch.reward + 2)
        return batch, mix.sample_sequences(3, 2, fields=["reward"]), first.sample(2)

    ours, theirs = ([walked(library, backend), walked(library, seed=1)] for _ in range(2))
    mix, twin = (
        Mix([(parts[0], 1), (parts[1], 1, Recent(9, **UNIFORM)), (parts[0], 1)]) for parts in (ours, theirs)
    )
    compiled = library.compile(step, mix, ours[0])
    for x in library.array(np.float32([5, 6, 7])):
        assert values_of(compiled(x)) == values_of(step(twin, theirs[0], x))
        mix.shares = twin.shares = [1, 2, 0]
    for buffer, other in zip(ours, theirs, strict=True):
        assert_alike(buffer, other)


def test_a_record_may_have_fields_named_as_options_are(library):
    fields = {"length": Field((), "int64"), "out": Field(), "sampler": Field((), "bool")}
    buffer = make_buffer("numba", 4, fields=fields, output=library.output)
    compiled = library.compile(lambda b, x: b.get(b.add(length=2**30 + 1, out=x, sampler=x > 1)), buffer)
    for x in (1.0, 2.0):
        batch = compiled(library.array(x))
        assert values_of((batch.length, batch.out, batch.sampler, batch.ids)) == [2**30 + 1, x, x > 1, x - 1]


def test_assigned_options_are_not_frozen(library):
    buffer, twin = walked(library), walked(library)
    compiled = library.compile(lambda buffer: buffer.sample(8), buffer)
    for n_step, gamma, beta in [(1, 0.5, 0.0), (3, 0.25, 1.0)]:
        for each in (buffer, twin):
            each.n_step, each.gamma, each.beta = n_step, gamma, beta
        assert values_of(compiled()) == values_of(twin.sample(8))


def test_an_error_has_its_message_and_the_buffer_goes_on(library):
    buffer = plain(library, priority=proportional())
    update = library.compile(lambda b, p: (b.update_priorities([0], p), b.sample(1).x)[1], buffer)
    with pytest.raises(Exception, match="priority must be finite") as caught:
        listed(update(library.array(np.nan)))
    assert library.output == "jax" or caught.type is ValueError
    with pytest.raises((EmptyBufferError, RuntimeError), match="has priority 0"):
        listed(update(library.array(0.0)))
    assert (listed(update(library.array(3.0))), listed(buffer.priorities([0]))) == ([0], [3])


def test_bad_options_are_refused_while_tracing(library):
    with pytest.raises(Exception, match="fields names 'y'"):
        library.compile(lambda buffer: buffer.sample(2, fields=["y"]), plain(library))()


def test_compiled_code_does_not_keep_a_buffer_alive(library):
    buffer = plain(library)
    compiled, core = library.compile(lambda b, x: b.get(b.add(x=x)).x, buffer), weakref.ref(core_of(buffer))
    assert listed(compiled(library.array(2.0))) == 2
    del buffer, compiled
    gc.collect()
    assert core() is None


# torch


def test_one_graph_serves_buffers_of_any_capacity_and_their_copies(in_torch, torch):
    compiled = torch.compile(
        lambda buffer: buffer.sample_sequences(4, 3), backend="aot_eager", fullgraph=True
    )
    for buffer in (walked(in_torch), walked(in_torch, capacity=50, seed=1), copy.deepcopy(walked(in_torch))):
        twin = copy.deepcopy(buffer)
        assert values_of(compiled(buffer)) == values_of(twin.sample_sequences(4, 3))
    with pytest.raises(ValueError, match="holds at most 2 steps"):
        compiled(walked(in_torch, capacity=2))


def test_a_buffer_with_other_fields_gets_another_graph(torch):
    torch.compiler.reset()
    compiled = torch.compile(lambda buffer, size: buffer.sample(size).x, backend="aot_eager", fullgraph=True)
    for size, shape in [(2, (3,)), (2, (4,)), (5, (4,)), (6, (4,))]:
        buffer = make_buffer("numba", fields={"x": Field(shape)}, output="torch")
        buffer.add(x=np.ones(shape))
        assert listed(compiled(buffer, size)) == listed(np.ones((size, *shape)))


def test_numbers_that_change_cause_one_recompile_at_most(torch):
    def step(buffer, reward, ids):
        buffer.update(ids, reward=reward + 0 * ids)
        buffer.update_priorities(ids, reward)
        return (
            buffer.sample(4, beta=reward / 10, n_step=int_ + 1),
            buffer.sample(2, sampler=recent),
            buffer.get(ids),
        )

    torch.compiler.reset()
    buffer, twin, recent, graphs = walked(Torch(torch)), walked(Torch(torch)), Recent(1, **UNIFORM), []
    aot = torch._dynamo.lookup_backend("aot_eager")
    compiled = torch.compile(step, backend=lambda *graph: graphs.append(0) or aot(*graph), fullgraph=True)
    for int_ in range(2, 9):
        recent.newest, arguments = int_, (int_ + 0.1, torch.arange(int_))
        assert values_of(compiled(buffer, *arguments)) == values_of(step(twin, *arguments))
    assert len(graphs) <= 2


def test_gradients_flow_through_a_function_that_draws_and_updates(in_torch, torch):
    def loss(buffer, scale):
        batch = buffer.sample(8)
        errors = batch.reward - scale * batch.obs["a"][:, 0]
        buffer.update_priorities(batch.ids, errors)
        return (batch.weight * errors**2).sum()

    in_torch.backend = "inductor"
    buffer, twin, scale = walked(in_torch), walked(in_torch), torch.ones((), requires_grad=True)
    compiled = in_torch.compile(loss, buffer)
    for _ in range(3):
        results = compiled(scale), loss(twin, scale)
        torch.testing.assert_close(*[(value, torch.autograd.grad(value, scale)) for value in results])
    assert_alike(buffer, twin)


@pytest.mark.parametrize("how", ["checkpoint", "budget"])
def test_a_call_is_never_made_again_for_a_gradient(in_torch, torch, how):
    def loss(buffer, scale):
        return ((buffer.sample(3).reward * scale) ** 2).sum()

    def checkpointed(buffer, scale):
        return checkpoint(loss, buffer, scale, use_reentrant=False)

    buffer, scale = walked(in_torch), torch.ones(3, requires_grad=True)
    in_torch.backend, checkpoint = "inductor", import_module("torch.utils.checkpoint").checkpoint
    with torch._functorch.config.patch(activation_memory_budget=0.0 if how == "budget" else 1.0):
        result = in_torch.compile(loss if how == "budget" else checkpointed, buffer)(scale)
    with pytest.raises(RuntimeError, match="cannot run in a backward pass"):
        result.backward()
    assert buffer.stats()["sampled"] == 3


def test_a_copy_of_obs_stays_a_copy_under_inductor(in_torch, torch):
    def step(buffer, x):
        buffer.add(x, 0, 0, x.clone(), False, env_ids=[0])
        buffer.add(x[:, :], 0, 0, x.flip(0).flip(0)[:, :].clone(), False, env_ids=[1])
        buffer.add(x + 1, 0, 0, x + 1, False, env_ids=[2])

    in_torch.backend, buffer = "inductor", make_replay("numba", 9, Field((3,)), num_envs=3, output="torch")
    compiled = in_torch.compile(step, buffer)
    for t in range(3):
        compiled(torch.full((1, 3), 10.0 * t))
    assert listed(buffer.column("next_obs")[:, 0]) == [0, 0, 1, 10, 10, 11, 20, 20, 21]


@pytest.mark.parametrize("way", ["same", "views", "numpy", "from numpy"])
def test_an_overwritten_obs_is_still_refused(in_torch, torch, way):
    buffer, array = make_replay("numba", 9, Field((3,)), output="torch"), np.zeros(3, "f4")
    tensor = torch.from_numpy(array)
    pairs = {"same": (tensor, tensor), "views": (tensor[:], tensor[:]), "numpy": (array, array)}
    pair = pairs.get(way, (tensor, torch.from_numpy(array)))
    compiled = in_torch.compile(lambda b, obs, next_obs: b.add(obs, 0, 0, next_obs, False), buffer)
    compiled(*pair)
    array += 1
    with pytest.raises(ValueError, match="same array"):
        compiled(*pair)


def test_an_add_may_be_made_in_inference_mode(in_torch, torch):
    def step(buffer, x):
        with torch.inference_mode():
            buffer.add(x=x)
        return buffer.sample(1, sampler=Recent(1)).x

    compiled = in_torch.compile(step, plain(in_torch))
    assert [listed(compiled(torch.tensor(x))) for x in (1.0, 2.0)] == [[1], [2]]


def module_of(torch, function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()


RECORDERS = {
    "export": lambda torch, f: torch.export.export(module_of(torch, f), (torch.zeros(2),), strict=False),
    "jit.trace": lambda torch, f: torch.jit.trace(f, (torch.zeros(2),)),
}
ONCE = {
    "sample": lambda buffer: buffer.sample(2),
    "get": lambda buffer: buffer.get(3),
    "update": lambda buffer: buffer.update_priorities([3], 9),
    "mix": lambda buffer: Mix([(buffer, 1)]).sample(2),
    "column": lambda buffer: buffer.column("reward"),
    "ids": lambda buffer: buffer.ids(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*is deprecated")
@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_torchs_other_tracers_are_refused(torch, recorder, output):
    buffer, twin = (walked(SimpleNamespace(output=output)) for _ in range(2))
    for call in calls_of_any_output():
        with pytest.raises(RuntimeError, match=r"or use torch\.compile"):
            RECORDERS[recorder](torch, lambda x, call=call: (call(buffer), x + 1)[1])
    assert_alike(buffer, twin)

    def in_another_thread(x):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: listed(buffer.get(3).ids)).result() == 3
        return x + 1

    RECORDERS[recorder](torch, in_another_thread)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*is deprecated")
@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_torchs_other_tracers_cannot_add_their_values(torch, backend, recorder, output):
    steps = make_replay(backend, 999, Field((2,)), output=output)
    records = fastbuf.Buffer(9, {"x": Field((2,))}, backend=backend, output=output)
    cases = [
        (steps, lambda x: steps.add(x, 0, 0, x + 1, False)),
        (steps, lambda x: steps.add(np.zeros(2, "f4"), 0, x.sum(), np.ones(2, "f4"), False)),
        (records, lambda x: records.add(x=x)),
    ]
    if backend == "numba":
        lists = fastbuf.Buffer(9, {"x": fastbuf.Field((None,))}, output=output)
        cases.append((lists, lambda x: lists.add(x=x)))
    for buffer, add in cases:
        for _ in range(2):  # the first adds take another way than later ones
            added = buffer.stats()["added"]
            with pytest.raises(RuntimeError, match=r"or use torch\.compile"):
                RECORDERS[recorder](torch, lambda x, add=add: (add(x), x + 1)[1])
            assert buffer.stats()["added"] == added
            for _ in range(150):
                add(torch.zeros(2))


DRAWS = {
    "sample": lambda buffer: buffer.sample(3),
    "sampler": lambda buffer: buffer.sample(3, sampler=lambda *_: [3, 4, 5]),
    "sequences": lambda buffer: buffer.sample_sequences(3, 1),
    "episodes": lambda buffer: buffer.sample_episodes(3, replace=True, max_length=1),
    "goals": lambda buffer: fastbuf.Goals(buffer).sample(3),
    "mix": lambda buffer: Mix([(buffer, 1)]).sample(3),
    "epoch": lambda buffer: next(buffer.epoch(3)),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("draw", DRAWS)
def test_an_eager_draw_is_never_made_again_for_a_gradient(torch, draw, reentrant):
    def gradient(read):
        scale = torch.ones(3, requires_grad=True)
        loss = checkpoint(
            lambda s: ((read().reward.flatten() * s) ** 2).sum(), scale, use_reentrant=reentrant
        )
        loss.backward()
        return listed(scale.grad)

    checkpoint = import_module("torch.utils.checkpoint").checkpoint
    buffer, twin = (walked(SimpleNamespace(output="torch")) for _ in range(2))
    buffer.end_episode()
    twin.end_episode()
    with pytest.raises(RuntimeError, match="cannot draw in a backward pass"):
        gradient(lambda: DRAWS[draw](buffer))
    first = DRAWS[draw](twin)
    assert_alike(buffer, twin)
    assert gradient(lambda: buffer.get(first.ids, n_step=1)) == listed(
        2 * twin.get(first.ids, n_step=1).reward.flatten() ** 2
    )


ITERATORS = {
    "epoch": lambda buffer: buffer.epoch(2),
    "prefetch": lambda buffer: prefetch(buffer, 2),
    "dataset": lambda buffer: iter(fastbuf.torch_dataset(buffer, 2, batches=3)),
}


@pytest.mark.parametrize("source", ITERATORS)
def test_an_iterator_neither_moves_on_nor_ends_for_a_gradient(torch, source):
    batches, twins = (ITERATORS[source](walked(SimpleNamespace(output="torch"))) for _ in range(2))
    checkpoint, scale = import_module("torch.utils.checkpoint").checkpoint, torch.ones(2, requires_grad=True)
    loss = checkpoint(lambda s: ((next(batches).reward * s) ** 2).sum(), scale, use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot draw in a backward pass"):
        loss.backward()
    later = [listed(batch.ids) for batch in islice(batches, 2)]
    assert later == [listed(batch.ids) for batch in islice(twins, 1, 3)]
    assert len(later) == 2


def test_a_strict_export_draws_at_every_run(in_torch, torch):
    class Module(torch.nn.Module):
        def forward(self, x):
            return self.buffer.sample(2).reward + x

    module, twin = Module(), walked(in_torch)
    module.buffer = walked(in_torch)
    exported = torch.export.export(module, (torch.zeros(2),), strict=True).module()
    for _ in range(3):
        assert listed(exported(torch.zeros(2))) == listed(twin.sample(2).reward)


def test_a_batch_that_comes_out_is_the_callers_own(in_torch, torch):
    with torch.inference_mode():
        buffer = walked(in_torch)
    compiled = in_torch.compile(lambda b: b.sample_sequences(3, 3, time_major=True), buffer)
    first = compiled()
    kept = copy.deepcopy(first)
    for _ in range(5):
        compiled()
    assert values_of(first) == values_of(kept)
    with pytest.raises(ValueError, match="first axis"):
        first[:1]


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("numba", "cpu"),
        *[
            pytest.param(name, "cuda", marks=[pytest.mark.cuda, pytest.mark.device_only])
            for name in ("numba", "cupy")
        ],
    ],
)
def test_reduce_overhead_never_replays_a_batch(torch, backend, device):
    def step(buffer, x):
        buffer.add(x=x * 2)
        return buffer.sample(4, sampler=Recent(1)).x.exp2() + buffer.sample(64).ids.amax() * 0

    torch.compiler.reset()
    buffer = make_buffer(backend, num_envs=1, output="torch", device=device)
    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for t in range(6):
        assert listed(compiled(buffer, torch.full((1,), float(t), device=device))) == [4.0**t] * 4
    assert buffer.stats()["sampled"] == 6 * 68


def test_fields_on_a_device_do_not_share_memory(in_torch):
    buffer = plain(in_torch, device="meta")
    batch = in_torch.compile(lambda buffer: buffer.sample(3), buffer)()
    assert [(x.is_meta, x.storage_offset()) for _, x in batch.items()] == [(True, 0)] * 3


def test_every_operator_stays_out_of_cuda_graphs(torch):
    torch.compiler.reset()
    graphs, library = [], Torch(torch, lambda graph, _: graphs.append(graph.graph) or graph)
    library.compile(lambda b: b.update(b.sample(2).ids[0] * 0 + b.add(x=1), x=2), plain(library))()
    operators = [node.target.default for node in graphs[0].nodes if "fastbuf" in str(node.target)]
    assert [torch.Tag.cudagraph_unsafe in each.tags for each in operators] == [True] * 3


@pytest.mark.parametrize(
    ("output", "read", "words"),
    [
        ("numpy", lambda buffer, _: buffer.sample(2), "output='torch'"),
        ("torch", lambda buffer, out: buffer.sample(2, out=out), "out= cannot be traced"),
        ("torch", lambda buffer, _: buffer.sample(2, sampler=lambda *_: [0, 0]), "only Recent"),
    ],
)
def test_what_is_not_traced_says_why_or_breaks_the_graph(torch, output, read, words):
    torch.compiler.reset()
    buffer = make_buffer("numba", output=output)
    buffer.add(x=7)
    out = buffer.sample(2)
    with pytest.raises(Exception, match=words):
        torch.compile(read, backend="eager", fullgraph=True)(buffer, out)
    torch.compiler.reset()
    assert listed(torch.compile(read, backend="eager")(buffer, out).x) == [7, 7]


def test_an_older_torch_breaks_the_graph_and_says_why(torch):
    program = """
import torch, fastbuf
torch.__version__ = torch.torch_version.TorchVersion("2.7.1")
buffer = fastbuf.Buffer(4, {"x": fastbuf.Field()})
buffer.add(x=3)
assert torch.compile(lambda: buffer.sample(1).x, backend="eager")() == 3
torch.compile(lambda: buffer.sample(2).x, backend="eager", fullgraph=True)()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert "traced_from_torch_2_8_on" in result.stderr


# JAX


def test_order_holds_inside_and_across_loops_and_branches(in_jax, jax):
    buffer, lax = make_buffer("numba", 1, output="jax"), jax.lax

    def slowly(x):  # so that a read which did not wait for it would come first
        return x + 0 * jax.numpy.linalg.inv(jax.numpy.eye(200) * (x + 1)).sum()

    def add_and_read(x):
        buffer.add(x=slowly(x))
        return buffer.sample(1).x[0]

    def step(_, x):
        before = buffer.sample(1).x[0]
        lax.cond(x % 2 == 0, lambda: (buffer.add(x=slowly(x)), None)[1], lambda: None)
        return None, (before, buffer.sample(1).x[0])

    @jax.jit
    def program(x):
        first = add_and_read(x)
        _, seen = lax.scan(step, None, x + jax.numpy.arange(1.0, 5.0))
        after = buffer.sample(1).x[0]
        total = lax.fori_loop(0, 3, lambda i, total: total + add_and_read(i * 100.0), 0.0)
        return first, seen, after, total, buffer.sample(1).x[0]

    for x in (1.0, 11.0):
        seen = [[x, x + 1, x + 1, x + 3], [x + 1, x + 1, x + 3, x + 3]]
        assert values_of(program(x)) == [x, seen, x + 3, 300, 200]
    assert buffer.stats()["added"] == 12


def test_an_eager_call_waits_for_the_traced_ones(in_jax, jax, monkeypatch):
    """On the CPU, JAX runs them before it returns, so this only shows that the buffer asks."""
    buffer, waits = plain(in_jax), []
    monkeypatch.setattr(jax, "effects_barrier", lambda: waits.append(None))
    assert (len(buffer), waits) == (1, [])
    jax.jit(lambda: buffer.add(x=1))()
    for call in (buffer.stats, buffer.clear, lambda: Mix([(buffer, 1)]).update_priorities([0], 1)):
        waits.clear()
        call()
        assert waits


def test_a_gradient_may_be_taken_of_a_function_that_draws_and_updates(in_jax, jax):
    def loss(scale):
        batch = buffer.sample(8)
        errors = batch.reward - scale * batch.obs["a"][:, 0]
        buffer.update_priorities(batch.ids, errors)
        return (errors**2).sum()

    buffer, twin = walked(in_jax), walked(in_jax)
    batch = twin.sample(8)
    errors = batch.reward - batch.obs["a"][:, 0]
    twin.update_priorities(batch.ids, errors)
    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(-2 * (errors * batch.obs["a"][:, 0]).sum())
    assert_alike(buffer, twin)


LOOPS = {
    "scan": lambda jax, step, x: jax.lax.scan(lambda total, t: (total + step(t), None), x, np.arange(4.0))[0],
    "fori_loop": lambda jax, step, x: jax.lax.fori_loop(0, 4, lambda t, total: total + step(t * 1.0), x),
    "nested": lambda jax, step, x: LOOPS["scan"](jax, lambda t: LOOPS["fori_loop"](jax, step, t), x),
    "jit inside": lambda jax, step, x: LOOPS["scan"](jax, jax.jit(step), x),
    "cond inside": lambda jax, step, x: LOOPS["scan"](jax, lambda t: jax.lax.cond(x > 0, step, abs, t), x),
    "in a cond": lambda jax, step, x: jax.lax.cond(x > 0, lambda: LOOPS["scan"](jax, step, x), lambda: x),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_gradient_through_a_loop_makes_every_call(in_jax, jax, loop):
    def loss(buffer, scale):
        def step(t):
            buffer.add(x=100)
            buffer.add(x=t + 1)
            return scale**2 * buffer.sample(3).x.sum()

        return LOOPS[loop](jax, step, scale)

    for derive, slope in [
        (jax.grad, lambda value: 2 * value - 1),
        (lambda f: jax.jit(jax.grad(f)), lambda value: 2 * value - 1),
        (lambda f: jax.grad(jax.grad(jax.jit(f))), lambda value: 2 * value - 2),
    ]:
        buffer, twin = plain(in_jax), plain(in_jax)
        value = loss(twin, 1.0) - 6 * (loop == "nested")  # which adds up the outer steps
        assert derive(functools.partial(loss, buffer))(1.0) == slope(value)
        assert buffer.stats() == twin.stats()


def test_a_gradient_may_be_taken_in_each_step_of_a_loop(in_jax, jax):
    buffer, twin = walked(in_jax), walked(in_jax)
    slope = jax.grad(lambda scale: scale * buffer.sample(1).reward[0])
    slopes = jax.lax.scan(lambda *_: (None, slope(1.0)), None, length=5)[1]
    assert listed(slopes) == [twin.sample(1).reward[0] for _ in range(5)]


def test_options_that_decide_shapes_are_read_once(in_jax, jax):
    def read(buffer, size, names, lengths):
        return buffer.sample(size, fields=names), buffer.sample_sequences(2, 3, fields=lengths)

    for kind in (lambda names: names, iter):
        buffer, twin = walked(in_jax), walked(in_jax)
        size, names, lengths = [2, 3], ["reward"], {"reward": 2}
        compiled = jax.jit(functools.partial(read, buffer, size, kind(names), lengths))
        for _ in range(2):
            assert values_of(compiled()) == values_of(read(twin, (2, 3), ["reward"], {"reward": 2}))
            size[0], names[0], lengths["reward"] = 4, "action", 1


def test_large_values_and_a_sampler_of_ones_own_work_under_jit(in_jax, jax):
    buffer = make_buffer("numba", 64, fields={"x": Field((4, 84, 84))}, num_envs=32, output="jax")

    def step(_, t):
        buffer.add(x=jax.numpy.full((32, 4, 84, 84), t))
        return None, buffer.sample(2, sampler=lambda b, *_: b.ids()[-2:]).x.mean()

    assert listed(jax.lax.scan(step, None, jax.numpy.arange(20.0))[1]) == list(range(20))


def far_on(start, capacity=8):
    """A full buffer that has had so many rows."""
    buffer = make_buffer("numba", capacity, output="jax", priority=proportional())
    with core_of(buffer).lock:
        core_of(buffer).set_state(count=start, oldest=start, origin=start - start % capacity)
    buffer.extend(x=np.arange(capacity))
    return buffer


@pytest.mark.parametrize("start", [2**31 - 4, 2**32 - 9, 2**32 + 2**31 - 4, 2**40])
def test_ids_beyond_32_bits_reach_their_rows(jax, start):
    buffer = far_on(start)

    @jax.jit
    def step():
        batch = buffer.sample(200)
        buffer.update_priorities(batch.ids, batch.x + 1)
        return batch, buffer.get(batch.ids).x

    batch, again = step()
    assert listed(again) == listed(batch.x) == listed(buffer.get(batch.ids).x)
    assert listed(buffer.priorities(buffer.ids())) == list(range(1, 9))
    cut = jax.jit(lambda ids: buffer.get(ids).x)(buffer.ids())  # by JAX, to negative numbers too
    assert listed(cut) == list(range(8))
    buffer.add(x=8)  # which evicts the first, so that its id must be skipped
    buffer.update_priorities(batch.ids, 50)
    assert listed(buffer.priorities(buffer.ids())) == [50] * 7 + [8]
    with jax.enable_x64(True):
        assert listed(jax.jit(lambda: buffer.add(x=9))()) == start + 9


def test_so_do_lists_of_them(jax):
    buffer = far_on(2**31 + 80)

    def step():
        ids = [buffer.add(x=0), buffer.add(x=0)]
        buffer.update([ids], x=[[20, 30]])
        buffer.update_priorities((*ids, 2**31 + 87), [2, 3, 4])
        return ids

    assert listed(buffer.get(jax.jit(step)()).x) == [20, 30]
    assert listed(buffer.priorities(buffer.ids()[-3:])) == [4, 2, 3]


def test_so_do_those_of_a_mix_or_it_refuses(jax):
    parts = [far_on(2**31 + 5), far_on(3)]

    def step(mix):
        batch = mix.sample(400)
        mix.update_priorities(batch.ids, batch.x + 10 * batch.source + 1)

    mix = Mix([(part, 1) for part in parts])
    jax.jit(lambda: step(mix))()
    assert [listed(part.priorities(part.ids())) for part in parts] == [list(range(1, 9)), list(range(11, 19))]
    mix = Mix([(part, 1) for part in (*parts, parts[0])])
    with pytest.raises(RuntimeError, match="outgrown 32 bits"):
        jax.jit(lambda: step(mix))()
    assert parts[0].stats()["sampled"] == 200


def test_jit_neither_rounds_nor_wraps_a_value(in_jax, jax):
    buffer = make_buffer("numba", fields={"x": Field((), "float64"), "n": Field((), "int64")}, output="jax")
    jax.jit(lambda: buffer.add(x=0.1, n=2**40))()
    assert_same(host(buffer.column("x")), np.array([0.1]))
    with pytest.raises(ValueError, match="would round"):
        jax.jit(lambda: buffer.sample(1))()
    with pytest.raises(RuntimeError, match="beyond 32 bits"):
        jax.jit(lambda: buffer.sample(1, fields=["n"]))()
    with jax.enable_x64(True):
        assert values_of(jax.jit(lambda: buffer.sample(1))()) == {
            "x": [0.1],
            "n": [2**40],
            "ids": [0],
            "weight": [1],
        }


UNTRACEABLE = {
    "len": len,
    "stats": lambda buffer: buffer.stats(),
    "beta": lambda buffer: buffer.beta,
    "assigning": lambda buffer: setattr(buffer, "gamma", 0.125),
    "clear": lambda buffer: buffer.clear(),
    "seed": lambda buffer: buffer.seed(1),
    "end_episode": lambda buffer: buffer.end_episode(),
    "extend": lambda buffer: buffer.extend(obs_at(0), [0, 0], [0, 0], obs_at(1), False),
    "episodes": lambda buffer: buffer.episodes(),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_any_other_call_raises_while_it_is_traced(in_jax, jax, name):
    buffer, twin = walked(in_jax), walked(in_jax)
    with pytest.raises(RuntimeError, match=r"cannot be made inside jax\.jit"):
        jax.jit(lambda: UNTRACEABLE[name](buffer) is None)()
    assert_alike(buffer, twin)
    assert values_of(buffer.sample(9)) == values_of(twin.sample(9))


def calls_of_any_output():
    """Those that every tracer but a buffer's own must refuse."""
    others = [call for name, call in UNTRACEABLE.items() if name not in ("beta", "assigning", "copy")]
    return [*ONCE.values(), *others]


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_jit_is_refused_by_a_buffer_with_another_output(torch, jax, output):
    buffer, twin = (walked(SimpleNamespace(output=output)) for _ in range(2))
    for call in calls_of_any_output():
        with pytest.raises(RuntimeError, match=r"cannot be made inside jax\.jit"):
            jax.jit(lambda call=call: call(buffer) is None)()

    def add(buffer, t, reward):
        return buffer.add(obs_at(t), [0, 0], reward, obs_at(t + 1), [False] * 2)

    # Early adds ask JAX whether it is tracing. Later ones have no time to, and meet the tracer.
    with pytest.raises(RuntimeError, match=r"cannot be made inside jax\.jit"):
        jax.jit(lambda reward: add(buffer, 12, reward))(np.ones(2))
    assert_alike(buffer, twin)
    for t in range(12, 100):
        for each in (buffer, twin):
            add(each, t, np.ones(2))
    with pytest.raises(ValueError, match="reward cannot be read"):
        jax.jit(lambda reward: add(buffer, 100, reward))(np.ones(2))
    assert_alike(buffer, twin)


def test_terms_leaves_positions_and_decay_are_traced(library, backend):
    terms, steps = Terms([2, 1], [3, 2]), term_steps(Terms([2, 1], [3, 2]), 2, resets=0)
    options = {"num_envs": 2, "frame_stack": {"policy": terms}, "store_as": "float16", "device": "cpu"}
    obs = {"policy": Field((8,)), "critic": Field((8,))}
    buffer, twin = (make_replay(backend, 16, obs, output=library.output, **options) for _ in range(2))
    sampler = Decay(4)

    def step(buffer, obs, action, reward, next_obs, ended):
        buffer.add(
            {"policy": obs, "critic": obs}, action, reward, {"policy": next_obs, "critic": next_obs}, ended
        )
        fields = {"obs/policy": range(-1, 2), "next_obs/critic": [1, 0], "action": 1}
        return buffer.sample_sequences(5, 2, before=1, boundary="pad", fields=fields, sampler=sampler)

    compiled = library.compile(step, buffer)
    for _ in range(12):
        given = list(map(library.array, next(steps)))
        batch, expected = compiled(*given), step(twin, *given)
        for name in ("obs", "next_obs", "valid"):
            assert_same(batch[name], host(expected[name]))
    assert buffer.stats()["unshifted"] == 0
