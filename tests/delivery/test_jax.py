"""Batches of JAX arrays."""

import gc
import pickle
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay

import fastbuf
from fastbuf import Field
from fastbuf._delivery import to_jax
from fastbuf.classic import JaxReplayMemory
from fastbuf.parallel import prefetch

GOALS = {"achieved_goal": Field((2,)), "desired_goal": Field((2,), "float32"), "more": (Field((), "uint8"),)}


def walked(backend, output="jax", **options):
    buffer = make_replay(backend, 32, GOALS, output=output, device="cpu", n_step=2, **options)
    for t in range(40):
        obs, next_obs = ({"achieved_goal": [i, i], "desired_goal": [0, 9], "more": (i,)} for i in (t, t + 1))
        buffer.add(obs, t, t / 4, next_obs, t % 7 == 6)
    return buffer


def hindsight(buffer):
    return fastbuf.Hindsight(
        buffer, lambda achieved, desired: host(achieved)[:, 0] - host(desired)[:, 0], terminated_fn="stored"
    )


WAYS = {
    "sample": lambda buffer: buffer.sample(8),
    "get": lambda buffer: buffer.get([[10, 11], [12, 39]]),
    "one": lambda buffer: buffer.get(10),
    "none": lambda buffer: buffer.get([]),
    "epoch": lambda buffer: next(buffer.epoch(5)),
    "sequences": lambda buffer: buffer.sample_sequences(4, 3, boundary="pad"),
    "hindsight": lambda buffer: hindsight(buffer).sample(8),
    "mix": lambda buffer: fastbuf.Mix([(buffer, 1), (hindsight(buffer), 2)]).sample(9),
}


@pytest.mark.parametrize("way", WAYS)
def test_batches_hold_the_values_of_numpy_batches(backend, jax, way):
    batch, expected = (WAYS[way](walked(backend, output)) for output in ("jax", "numpy"))
    assert (type(batch.ids), batch.ids.dtype) == (np.ndarray, np.int64)
    arrays = jax.tree.leaves({name: value for name, value in batch.items() if name != "ids"})
    assert all(isinstance(array, jax.Array) for array in arrays)
    for name in {"action", "steps", "source"} & set(batch):
        expected[name] = expected[name].astype(np.int32)
    assert_same(batch, expected)


def test_a_jitted_function_takes_a_batch_and_its_result_updates_priorities(backend, jax):
    buffer = walked(backend, priority=fastbuf.Prioritized())
    loss = jax.jit(lambda batch: batch.reward + batch.obs["more"][0])
    for batch in (buffer.sample(8), buffer.sample(16)[:8]):
        buffer.update_priorities(batch.ids, loss(batch))
        assert listed(buffer.priorities(batch.ids)) == listed(host(batch.reward) + batch.ids)


def test_jax_arrays_are_inputs_too(backend, jax):
    buffer = make_buffer(backend, fields={"x": Field((2,)), "n": Field((), "int64")})
    buffer.extend(x=jax.numpy.full((3, 2), 1.5, "bfloat16"), n=jax.numpy.arange(3))
    batch = buffer.get(jax.numpy.array([2]))
    assert (listed(batch.x), listed(batch.n)) == ([[1.5, 1.5]], [2])


def test_arrays_are_not_copied_and_outlive_later_batches(jax):
    buffer = make_buffer("numba", 100, {"x": Field((3,))}, output="jax")
    buffer.extend(x=np.arange(300).reshape(100, 3))
    for _ in range(5):
        batch = buffer.sample(16)
        x, ids, expected = batch.x, batch.ids[2:], listed(batch.x)
        assert x.unsafe_buffer_pointer() == batch._source[1][0][4].ctypes.data
        del batch
        for _ in range(10):
            buffer.sample(16).items()
        assert listed(x) == expected
        del x
        gc.collect()
        for _ in range(10):
            buffer.sample(16).items()
        assert listed(3 * ids) == [row[0] for row in expected[2:]]


def test_wide_values_are_never_changed_silently(backend, jax):
    fields = {"x": Field((), "float64"), "n": Field((), "int64")}
    buffer = make_buffer(backend, fields=fields, output="jax", device="cpu")
    buffer.add(x=0.1, n=2**40)
    assert listed(buffer.sample(1).x) == listed(fastbuf.Mix([(buffer, 1)]).sample(1).x) == [0.1]
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        buffer.sample(1).items()
    with jax.enable_x64(True):
        assert listed(buffer.sample(1).n) == [2**40]


def test_what_jax_cannot_do_is_refused(backend, jax):
    buffer = walked(backend)
    with pytest.raises(ValueError, match="cannot be refilled"):
        buffer.sample(4, out=buffer.sample(4))
    assert buffer.stats()["sampled"] == 4
    with pytest.raises(ValueError, match="JAX cannot use device='cpu:7'"):
        make_buffer("numba", output="jax", device="cpu:7")


def test_a_jax_device_is_taken_and_pickled(backend, jax, tmp_path):
    buffer = make_buffer(backend, output="jax", device=jax.devices("cpu")[0])
    buffer.add(x=2)
    buffer.save(tmp_path / "file")
    for twin in (buffer, pickle.loads(pickle.dumps(buffer)), fastbuf.load(tmp_path / "file")):
        x = twin.sample(1).x
        assert (x.devices(), listed(x), twin.device) == ({jax.devices("cpu")[0]}, [2], "cpu")


def test_cupy_arrays_go_to_jax_where_they_are(cupy, jax, monkeypatch, request):
    if not request.config.getoption("--gpu"):
        with pytest.raises(ValueError, match="JAX cannot use device='cuda:0'"):
            make_buffer("cupy", output="jax")
        # The emulator's device memory is host memory, so JAX's CPU can stand in for its GPU.
        cpus = jax.local_devices()
        monkeypatch.setattr(jax, "local_devices", lambda backend: cpus)
        monkeypatch.setattr(cupy.ndarray, "__dlpack_device__", lambda self: (1, 0))
    buffer = make_buffer("cupy", fields={"x": Field(), "n": Field((), "int64")}, output="jax")
    buffer.extend(x=[0, 0.5, 1], n=[0, 1, 2])
    batch = buffer.sample(8)
    assert (isinstance(batch.x, jax.Array), type(batch.ids), buffer.device) == (True, np.ndarray, "cuda:0")
    assert listed(2 * batch.x) == listed(batch.n) == listed(batch.ids)
    if not request.config.getoption("--gpu"):
        # A field may be read while another stream is current, and then nothing waits for this one.
        with sys.modules["emulator"].busy():
            with cupy.cuda.Stream(non_blocking=True):
                batch = buffer.sample(8)
            assert set(listed(batch.ids)) <= {0, 1, 2}


def test_all_batches_are_trees_of_one_kind(jax):
    first, second = walked("numba"), walked("numba", seed=1)
    batches = [first.sample(2), second.sample(5)[:3], pickle.loads(pickle.dumps(first.sample(1)))]
    joined = jax.tree.map(lambda *arrays: jax.numpy.concatenate(arrays), *batches)
    assert listed(joined.reward) == [value for batch in batches for value in listed(batch.reward)]
    carried, _ = jax.lax.scan(lambda batch, _: (batch, None), batches[0], length=2)
    assert listed(carried.reward) == listed(batches[0].reward)
    assert ".reward" in [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(carried)]


READS = WAYS | {
    "sampler": lambda buffer: buffer.sample_sequences(2, 2, sampler=fastbuf.samplers.Fresh()),
    "get_sequences": lambda buffer: buffer.get_sequences([10], 2),
    "episodes": lambda buffer: buffer.sample_episodes(2),
    "goals": lambda buffer: fastbuf.Goals(buffer).sample(4),
    "plain mix": lambda buffer: fastbuf.Mix([(buffer, 1), (buffer, 1)]).sample(4),
    "column": lambda buffer: buffer.column("reward"),
    "ids": lambda buffer: buffer.ids(),
    "starts": lambda buffer: buffer.starts(2),
}


NEVER_TRACED = ["hindsight", "episodes", "goals", "column", "ids", "starts"]


@pytest.mark.parametrize(
    ("read", "output"), [*((read, "numpy") for read in READS), *((read, "jax") for read in NEVER_TRACED)]
)
def test_a_read_under_jit_is_refused_and_changes_nothing(backend, jax, read, output):
    buffer, twin = walked(backend, output), walked(backend, output)
    with pytest.raises(RuntimeError, match="pass the result in"):
        jax.jit(lambda: READS[read](buffer) is None)()
    assert_same(buffer.sample(8), twin.sample(8))


def test_every_way_of_tracing_is_refused_for_numpy_batches(jax):
    buffer, memory = walked("numba", "numpy", priority=fastbuf.Prioritized()), JaxReplayMemory(1, 1)
    memory.add_transition([0], [0], [0], 0, 0)
    key, epoch = jax.random.key(0), buffer.epoch(2)

    def step(x):
        return x * buffer.sample(1).reward[0]

    with prefetch(buffer, 2) as ahead:
        for trace in (
            lambda: jax.lax.scan(lambda x, _: (step(x), None), 1.0, length=2),
            lambda: jax.lax.fori_loop(0, 2, lambda _, x: step(x), 1.0),
            lambda: jax.lax.cond(True, step, step, 1.0),
            lambda: jax.jit(jax.grad(step))(1.0),
            lambda: jax.jit(jax.vmap(step))(np.ones(2)),
            jax.jit(lambda: memory.sample(2, key)),
            jax.jit(lambda: buffer.priorities([10])),
            jax.jit(lambda: next(epoch)),
            jax.jit(lambda: next(ahead)),
        ):
            with pytest.raises(RuntimeError, match="pass the result in"):
                trace()


def test_reads_work_wherever_python_runs_at_every_call(jax):
    buffer, twin = walked("numba"), walked("numba")
    slope = jax.grad(lambda x: x * buffer.sample(1).reward[0])
    result = jax.ShapeDtypeStruct((), "float32")
    io_callback = import_module("jax.experimental").io_callback
    called_back = jax.jit(lambda _: io_callback(lambda: host(buffer.sample(1).reward)[0], result))
    for function in (slope, called_back) * 3:
        assert function(1.0) == twin.sample(1).reward[0]
    rewards = jax.lax.scan(lambda _, batch: (None, batch.reward), None, buffer.sample((3, 4)))[1]
    assert_same(rewards, twin.sample((3, 4)).reward)


def test_numpy_batches_are_read_and_refused_beside_a_jax_too_old_for_the_extra(jax, monkeypatch):
    buffer, tracing = walked("numba", "numpy"), []
    old_core = SimpleNamespace(trace_state_clean=lambda: not tracing)
    monkeypatch.setitem(sys.modules, "jax.core", old_core)
    monkeypatch.setitem(sys.modules, "jax.extend.core", None)
    monkeypatch.setattr(to_jax, "_trace_states", to_jax._trace_states.__wrapped__)  # without its cache
    assert len(buffer.sample(2)) == 2
    with pytest.raises(RuntimeError, match="pass the result in"):
        jax.jit(lambda: tracing.append(True) or buffer.sample(2))()
