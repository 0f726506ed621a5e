"""What only a real GPU can show. These run with --gpu."""

from itertools import islice

import numpy as np
import pytest
from support import (
    assert_same,
    assert_same_batch,
    assert_same_state,
    held,
    listed,
    make_buffer,
    make_replay,
    proportional,
    stacked_steps,
)

from fastbuf import Field, Goals, Mix
from fastbuf.backends.cuda.graphs import TorchGraphs
from fastbuf.samplers import Distinct, PerEnv, Recent

pytestmark = [
    pytest.mark.device_only,
    pytest.mark.usefixtures("cupy"),
    pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning"),
]


def occupy(torch):
    """Queue about a second of work on the current stream, and return an event that follows it."""
    torch.cuda._sleep(2_000_000_000)
    event = torch.cuda.Event()
    event.record()
    return event


def test_storage_beyond_4_gib(torch):
    rows, size = 5000, 1 << 20
    if torch.cuda.mem_get_info()[0] < 7 << 30:
        pytest.skip("needs 7 GiB of free GPU memory")
    buffer = make_buffer("cupy", rows, {"x": Field((size // 4,), "int32")}, output="torch")
    for first in range(0, rows, 500):
        buffer.extend(
            x=torch.arange(first, first + 500, device="cuda", dtype=torch.int32)[:, None].repeat(1, size // 4)
        )
    batch = buffer.get([0, 4095, 4096, rows - 1])
    assert bool((batch.x == batch.ids[:, None]).all())


def test_a_batch_freed_early_on_a_side_stream_is_not_overwritten(torch):
    buffer = make_buffer("cupy", 1000, output="torch")
    buffer.extend(x=np.arange(1000))
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = buffer.sample(4096)
        occupy(torch)
        x, ids = batch.x.clone(), batch.ids.clone()
        del batch
    for _ in range(10):
        buffer.sample(4096)
    torch.cuda.synchronize()
    assert listed(x) == listed(ids) == listed(twin_draw())


def twin_draw():
    twin = make_buffer("numba", 1000)
    twin.extend(x=np.arange(1000))
    return twin.sample(4096).ids


def test_pinned_slots_are_not_reused_before_their_copy(torch):
    buffer, value = make_buffer("cupy", 200, output="torch"), torch.zeros(1).pin_memory()
    occupy(torch)
    for number in range(200):
        buffer.extend(x=value.fill_(number))
    assert listed(held(buffer)["x"]) == list(range(200))


def test_nothing_waits_for_a_long_kernel_and_errors_come_late(torch):
    buffer = make_replay("cupy", 100_000, Field((17,)), num_envs=256, priority=proportional(), output="torch")
    obs, zeros = torch.zeros(256, 17, device="cuda"), torch.zeros(256, device="cuda")
    next_obs, not_a_number = obs.clone(), zeros / 0

    def iterate(priorities):
        buffer.add(obs, zeros, zeros, next_obs, zeros)
        buffer.update_priorities(buffer.sample(256).ids, priorities)

    for _ in range(20):
        iterate(zeros + 1)
    buffer.check()
    finished = occupy(torch)
    for _ in range(3):
        iterate(not_a_number)
    assert not finished.query()
    with pytest.raises(ValueError, match="priority"):
        buffer.check()
    assert buffer.stats()["total_mass"] == len(buffer) == 23 * 256


def test_a_host_buffer_delivers_without_waiting(torch):
    buffer, twin = (make_buffer("numba", 99, output="torch", device=device) for device in ("cuda", None))
    for each in (twin, buffer):
        each.extend(x=np.arange(99))
        warm = [each.sample(32) for _ in range(8)]  # so that torch has cached enough blocks
    del warm
    torch.cuda.synchronize()
    finished = occupy(torch)
    batches = [buffer.sample(32) for _ in range(4)]
    assert not finished.query()
    for batch in batches:
        assert batch.x.is_cuda
        assert_same(batch, twin.sample(32))


def test_a_second_gpu(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    buffer = make_buffer("cupy", output="torch", device="cuda:1")
    buffer.extend(x=torch.arange(3.0, device="cuda:1"))
    assert (buffer.get([2]).x.device, listed(buffer.get([2]).x)) == (torch.device("cuda:1"), [2])


def twins(capacity, envs, shape=(2, 3), output="torch", **options):
    options = {"num_envs": envs, "n_step": 3, "frame_stack": 2, **options}
    return (
        make_replay("cupy", capacity, Field(shape), output=output, **options),
        make_replay("numba", capacity, Field(shape), **options),
    )


def on_gpu(torch, arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


@pytest.mark.parametrize("priority", [None, proportional()], ids=["uniform", "priority"])
def test_many_blocks_at_once_give_what_the_cpu_gives(torch, priority):
    envs, size, rng = 70_000, 100_000, np.random.default_rng(1)
    (buffer, twin), source = twins(1_000_003, envs, priority=priority), stacked_steps(envs)
    for turn in range(20):  # round the ring
        step, options = next(source), {}
        if turn % 4 == 1:
            options["where"] = rng.random(envs) < 0.9
        if turn % 4 == 2:
            options["env_ids"] = rng.permutation(envs)
            step = [part[options["env_ids"]] for part in step]
        if priority and turn % 3 == 0:
            options["priority"] = rng.random(envs) * turn
        moved = dict(zip(options, on_gpu(torch, options.values()), strict=True))
        assert_same(buffer.add(*on_gpu(torch, step), **moved), twin.add(*step, **options))

    def reads(each):
        mix = Mix([(each, 1), (each, 2, Recent(5000, ignore_priorities=True))])
        samplers = [
            (size, None),
            (size, Recent(1000, ignore_priorities=True)),
            (size, Distinct(ignore_priorities=True)),
            (2 * envs, PerEnv(ignore_priorities=True)),
        ]
        batches = [each.sample(count, sampler=sampler) for count, sampler in samplers]
        batches += [each.sample_sequences(size // 4, 4, before=1), Goals(each).sample(size)]
        return [*batches, mix.sample(size), mix.sample_sequences((50, 500), 2, time_major=True)]

    for _ in range(2):
        for actual, expected in zip(reads(buffer), reads(twin), strict=True):
            assert_same_batch(actual, expected)
        if priority:
            ids, errors = rng.choice(twin.ids(), size), rng.random(size)
            buffer.update_priorities(*on_gpu(torch, [ids, errors])), twin.update_priorities(ids, errors)
    step = next(stacked_steps(300_000))
    assert_same(buffer.extend(*on_gpu(torch, step), env_id=7), twin.extend(*step, env_id=7))
    assert_same_state(buffer, twin)


@pytest.mark.parametrize("shape", [(2, 1 << 18), (2, 100_001)])
def test_large_rows_that_several_blocks_share_give_what_the_cpu_gives(torch, shape):
    (buffer, twin), source = twins(20, 3, shape), stacked_steps(3, shape, resets=0.4)
    for step in [next(source) for _ in range(15)]:
        buffer.add(*on_gpu(torch, step)), twin.add(*step)
        assert_same(buffer.sample(2), twin.sample(2))
    assert_same_state(buffer, twin)


@pytest.mark.capture
def test_a_thousand_replays_equal_the_calls_on_the_cpu(torch):
    envs, rng = 600, np.random.default_rng(1)
    buffer, twin = twins(50_000, envs, priority=proportional(beta_increment=1e-4))
    steps = [[*step, rng.random(512)] for step in islice(stacked_steps(envs), 1001)]
    mixes = {
        each: Mix([(each, 1), (each, 1, Recent(900, ignore_priorities=True))]) for each in (buffer, twin)
    }

    def train(each, *arguments):
        each.add(*arguments[:-1])
        batch = mixes[each].sample(512)
        mixes[each].update_priorities(batch.ids, arguments[-1])
        return batch.ids, each.sample(envs, sampler=PerEnv(ignore_priorities=True)).next_obs

    inputs = on_gpu(torch, steps[0])
    train(buffer, *inputs), train(twin, *steps[0])
    buffer.prepare_capture(pool="worst")
    replay, results = TorchGraphs().capture(lambda: train(buffer, *inputs))
    kept = []
    for step in [on_gpu(torch, step) for step in steps[1:]]:  # with no wait between replays
        torch._foreach_copy_(inputs, step)
        replay()
        kept.append(tuple(result.clone() for result in results))
    for step, actual in zip(steps[1:], kept, strict=True):
        assert_same(actual, train(twin, *step))
    assert_same_state(buffer, twin)


def test_the_steady_state_waits_neither_in_torch_nor_in_cupy(torch):
    buffer, _ = twins(100_000, 64, priority=proportional())
    mix, step = (
        Mix([(buffer, 1), (buffer, 1, Distinct(ignore_priorities=True))]),
        on_gpu(torch, next(stacked_steps(64))),
    )

    def iterate():
        buffer.add(*step)
        (
            buffer.sample(64, sampler=PerEnv(ignore_priorities=True)),
            buffer.sample_sequences(8, 1),
            buffer.sample(8, sampler=Recent(9, ignore_priorities=True)),
        )
        batch = mix.sample((2, 32))
        mix.update_priorities(batch.ids, batch.reward)

    for _ in range(20):
        iterate()
    buffer.check()
    finished = occupy(torch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        iterate(), iterate(), iterate()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not finished.query()
    buffer.check()


@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_a_slow_producer_on_a_side_stream_is_waited_for(torch, output):
    buffer, values = make_buffer("cupy", output=output), torch.zeros(3, device="cuda")
    buffer.extend(x=values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy(torch)
        buffer.extend(x=values.add_(5))
        values.zero_()
    assert listed(held(buffer)["x"]) == [0, 0, 0, 5, 5, 5]


def test_a_host_buffer_delivers_more_batches_to_a_busy_gpu_than_it_keeps_memory_for(torch):
    buffer, twin = (make_buffer("numba", 999, output="torch", device=device) for device in ("cuda", None))
    buffer.extend(x=np.arange(999)), twin.extend(x=np.arange(999))
    occupy(torch)
    for batch in [buffer.sample(4096) for _ in range(100)]:
        assert_same(batch, twin.sample(4096))


@pytest.mark.parametrize("inside", [False, True], ids=["given the batch", "drawing inside"])
def test_a_function_compiled_to_reduce_overhead_sees_each_new_batch(torch, inside):
    buffer, twin = twins(1000, 8)

    def loss(batch):
        batch = buffer.sample(32) if inside else batch
        return (2 * batch.reward + batch.next_obs[:, 0, 0]).clone()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for step in islice(stacked_steps(8), 8):
        buffer.add(*on_gpu(torch, step)), twin.add(*step)
        actual, expected = compiled(None if inside else buffer.sample(32)), twin.sample(32)
        assert_same(actual, 2 * expected.reward + expected.next_obs[:, 0, 0])


def test_jax_arrays_go_in_and_come_out_on_the_gpu(jax):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")
    buffer, twin = twins(1000, 64, output="jax")
    for step in islice(stacked_steps(64), 20):
        buffer.add(*jax.jit(lambda *parts: parts)(*step)), twin.add(*step)
    batch, expected = buffer.sample(256), twin.sample(256)
    assert {device.platform for device in batch.obs.devices()} == {"gpu"}
    for name in ("ids", "obs", "reward", "next_obs", "discount"):
        assert_same(batch[name], expected[name])


@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_a_buffer_goes_on_after_running_out_of_memory(torch, output):
    (buffer, twin), source = twins(100, 4, (2, 1 << 14), output), stacked_steps(4, (2, 1 << 14))
    for refused in (
        lambda: buffer.sample(10_000_000),
        lambda: make_buffer("cupy", 10_000_000, {"x": Field((1 << 16,))}),
    ):
        buffer.add(*on_gpu(torch, step := next(source))), twin.add(*step)
        with pytest.raises(MemoryError, match="GPU"):
            refused()
        assert_same(buffer.sample(8), twin.sample(8))
        assert torch.ones(3, device="cuda").sum().item() == 3
    assert_same_state(buffer, twin)
