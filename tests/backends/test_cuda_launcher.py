"""How the CuPy backend drives the GPU: launches, syncs, streams, devices and failures. On the emulator."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, held, listed, make_buffer, make_replay, proportional

from fastbuf import Field, Mix, selfcheck
from fastbuf.__main__ import main
from fastbuf._delivery import derived
from fastbuf.backends.cuda import launches, source

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


@pytest.fixture
def emulator(cupy, request):
    if request.config.getoption("--gpu"):
        pytest.skip("needs the emulator's counters; test_cuda_device.py has the real device's checks")
    return sys.modules["emulator"]


def step(envs, number):
    obs = np.full((envs, 17), number, np.float32)
    return [obs, np.zeros((envs, 6)), np.full(envs, float(number)), obs + 1, np.arange(envs) == number % 50]


@pytest.mark.cuda_smoke
@pytest.mark.parametrize("inputs", ["host", "device"])
def test_the_steady_state_takes_few_launches_and_no_sync(emulator, cupy, inputs):
    options = {"num_envs": 256, "n_step": 3, "priority": proportional(), "output": "cupy"}
    buffer = make_replay("cupy", 20_000, Field((17,)), Field((6,)), **options)
    move = cupy.asarray if inputs == "device" else np.asarray
    errors, where = move(np.ones(256, np.float32)), move(np.arange(256) != 3)

    def iterate(arguments):
        with emulator.counts.during() as add:
            buffer.add(*arguments, where=where)
        with emulator.counts.during() as sample:
            batch = buffer.sample(256)
        with emulator.counts.during() as update:
            buffer.update_priorities(batch.ids, errors)
        return add, sample, update

    steps = [list(map(move, step(256, number))) for number in range(30)]
    counted = [iterate(arguments) for arguments in steps[:26]][3:]
    with emulator.busy():  # as behind a long kernel
        counted += [iterate(arguments) for arguments in steps[26:]]
    for add, sample, update in counted:
        assert (add.launches, sample.launches, update.launches) == (3, 2, 1)  # `where` costs one
        assert (add.syncs, sample.syncs, update.syncs) == (0, 0, 0)
        assert (add.to_device, sample.to_device) == (inputs == "host", 0)
    assert len(buffer) == 30 * 255


@pytest.mark.parametrize("size", [1, 256, (3, 1000)])
def test_a_uniform_sample_is_one_launch(emulator, size):
    buffer = make_replay("cupy", 999, Field((17,)), Field((6,)), num_envs=8, n_step=3, output="cupy")
    buffer.add(*step(8, 0))
    for fields in (None, ["obs", "timestep"]):
        buffer.sample(size, fields=fields)
        with emulator.counts.during() as added:
            buffer.sample(size, fields=fields)
        assert (added.launches, added.syncs) == (1, 0)


def test_a_mix_on_one_gpu_is_a_shuffle_and_a_launch_for_each_part(emulator, cupy):
    parts = [make_replay("cupy", 99, Field((17,)), Field((6,)), num_envs=8, output="cupy") for _ in range(2)]
    mix, where = Mix([(part, 1) for part in parts]), cupy.asarray(np.arange(8) > 2)
    for part in parts:
        part.prepare_capture(pool="worst")
        part.add(*step(8, 0), where=where)  # only the device now knows how many rows there are
    mix.sample((4, 64))
    with emulator.counts.during() as added:
        mix.sample((4, 64))
    assert (added.launches, added.syncs, added.to_device) == (3, 0, 0)


def test_a_value_of_2_gib_is_refused(emulator):
    with pytest.raises(ValueError, match=r"x takes 2\.0 GiB.*Split it"):
        make_buffer("cupy", 1, {"x": Field((1 << 29,))})


def test_len_and_single_adds_need_no_sync_while_the_host_knows_the_count(emulator):
    buffer = make_buffer("cupy")
    with emulator.counts.during() as added, emulator.busy():
        assert [(buffer.add(x=number), len(buffer)) for number in range(10)] == [
            (n, min(n + 1, 8)) for n in range(10)
        ]
    assert added.syncs == 0
    assert listed(held(buffer)["x"]) == list(range(2, 10))


def test_host_inputs_may_change_while_their_copies_wait(emulator):
    buffer, value = make_buffer("cupy", 200), np.zeros(1, np.float32)
    with emulator.busy():
        for number in range(200):  # more than there are pinned slots
            value[0] = number
            buffer.extend(x=value)
    assert listed(held(buffer)["x"]) == list(range(200))


def test_inputs_too_large_to_pin_are_copied_before_the_call_returns(emulator, monkeypatch):
    monkeypatch.setattr("fastbuf.backends.cuda.staging._MAX_SLOT_BYTES", 64)
    buffer, values = make_buffer("cupy", 200), np.arange(200, dtype=np.float32)
    with emulator.busy():
        buffer.extend(x=values)
        values[:] = 0
    assert listed(held(buffer)["x"]) == list(range(200))


def test_the_pool_keeps_up_when_the_host_runs_far_ahead(emulator):
    buffers = [
        make_replay(backend, 300, Field((2,)), num_envs=4, frame_stack=2) for backend in ("cupy", "numba")
    ]
    rng = np.random.default_rng(0)
    with emulator.busy():
        for obs, next_obs in rng.random((120, 2, 4, 2)):  # nothing continues, and nothing shifts
            for buffer in buffers:
                buffer.add(obs, [0] * 4, [0] * 4, next_obs, False)
    assert_same(*map(held, buffers))


def test_work_stays_in_order_when_the_stream_changes(emulator, cupy):
    buffer = make_buffer("cupy", output="cupy")
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    with emulator.busy():
        for number, stream in enumerate(streams):
            with stream:
                buffer.add(x=number)
        with streams[-1]:
            assert listed(buffer.get([0, 1, 2]).x) == [0, 1, 2]


@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_tensors_are_read_in_the_order_of_torchs_current_stream(emulator, torch, output):
    buffer = make_buffer("cupy", output=output)
    values = emulator.cuda_tensor(torch.zeros(3))
    with emulator.busy(), torch.cuda.stream(torch.cuda.Stream()):
        values.add_(5)
        with emulator.counts.during() as added:
            ids = buffer.extend(x=values)
        values.zero_()
        if output == "cupy":
            torch.cuda.current_stream().synchronize()
        assert listed(ids) == [0, 1, 2]  # read on CuPy's stream
    assert added.syncs == 0
    assert listed(held(buffer)["x"]) == [5, 5, 5]


def test_torch_cupy_and_host_inputs_mix(emulator, cupy, torch):
    buffer = make_replay("cupy", 8, Field((2, 3)), num_envs=2, priority=proportional(), output="torch")
    obs = torch.arange(12.0).reshape(2, 3, 2)
    given = {
        "obs": emulator.cuda_tensor(obs.clone().requires_grad_()).transpose(1, 2),
        "action": cupy.asarray(np.array([[3], [4]], np.uint8)),
        "reward": emulator.cuda_tensor(torch.tensor([0.5, -3], dtype=torch.bfloat16)),
        "next_obs": np.ones((2, 2, 3)),
        "terminated": emulator.cuda_tensor(torch.tensor([0, 1])),
        "priority": torch.tensor([2.0, 3.0]),
    }
    buffer.add(**given)
    batch = buffer.get(emulator.cuda_tensor(torch.tensor([[0, 9], [1, 9]]))[:, 0])
    assert torch.equal(batch.obs.cpu(), obs.transpose(1, 2))
    assert [listed(batch[name]) for name in ("action", "reward", "terminated")] == [
        [3, 4],
        [0.5, -3],
        [False, True],
    ]
    assert listed(buffer.priorities([0, 1])) == [2, 3]


def test_any_dlpack_producer_on_the_device_is_read_there(emulator, cupy):
    class Producer:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__, self.shape = (
                array.__dlpack__,
                array.__dlpack_device__,
                array.shape,
            )

    buffer, values = make_buffer("cupy"), Producer(cupy.asarray(np.array([4.0, 5.0])))
    with emulator.counts.during() as added:
        buffer.extend(x=values)
    assert added.to_device == 0
    assert listed(held(buffer)["x"]) == [4, 5]


def test_a_chosen_device_holds_the_data_and_the_batches(emulator, cupy):
    buffer = make_buffer("cupy", output="cupy", device="cuda:1")
    buffer.extend(x=cupy.asarray(np.array([1.0, 2.0])))  # from the other GPU
    assert cupy.cuda.runtime.getDevice() == 0
    batch = buffer.get([0, 1])
    assert (batch.x.device.id, buffer.ids().device.id, listed(batch.x)) == (1, 1, [1, 2])
    assert list(selfcheck.differences("uniform, 3 envs", "cupy", "cupy", "cuda:1")) == []
    with pytest.raises(ValueError, match="'cuda:0' to 'cuda:1'"):
        make_buffer("cupy", device="cuda:2")


def test_large_images_and_extends_use_many_blocks(emulator, monkeypatch):
    images, numbers = make_buffer("cupy", 2, {"x": Field((1 << 20,), "uint8")}), make_buffer("cupy", 20_000)
    grids, run = [], launches.run

    def note_grids(steps):
        grids.append([step[1][0] for step in steps if type(step[1]) is tuple])
        run(steps)

    monkeypatch.setattr(launches, "run", note_grids)
    images.add(x=np.ones(1 << 20, np.uint8))
    assert images.sample(1).x.all()
    numbers.extend(x=np.zeros(20_000))
    assert min(grids[0][-1], grids[1][-1], *grids[2]) >= 128


@pytest.mark.parametrize("prioritized", [False, True])
def test_an_add_of_many_envs_is_two_launches_with_a_thread_for_each(emulator, cupy, monkeypatch, prioritized):
    options = {"num_envs": 4096, "priority": proportional() if prioritized else None}
    buffer, twin = (
        make_replay(each, 6000, Field((17,)), Field((6,)), **options) for each in ("cupy", "numba")
    )
    threads, run = [], launches.run

    def note_threads(steps):
        threads[:] = [step[1][0] * step[2][0] for step in steps if type(step[1]) is tuple]
        run(steps)

    monkeypatch.setattr(launches, "run", note_threads)
    for number in (0, 1, 7):
        arguments = [np.float32(part) if part.dtype == float else part for part in step(4096, number)]
        assert_same(buffer.add(*map(cupy.asarray, arguments)), twin.add(*arguments))
    assert len(threads) == 2
    assert min(threads) >= 4096
    assert_same(held(buffer), held(twin))
    assert_same(buffer.sample(99).ids, twin.sample(99).ids)


def test_construction_says_what_is_missing(emulator, cupy, monkeypatch, capsys):
    with (
        emulator.device_memory(1 << 20),
        pytest.raises(MemoryError, match=r"needs 12\.0 MiB.*backend='numba'"),
    ):
        make_buffer("cupy", 1 << 20)

    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"no usable NVIDIA driver.*backend='numba'"):
        make_buffer("cupy")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(ImportError, match=r"cuda12.* or .*cuda13.*backend='numba'"):
            make_buffer("cupy")
        assert main(["check", "--backend", "cupy"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_pool_that_cannot_grow_refuses_the_add_whole(emulator, cupy, monkeypatch):
    buffer, obs = (
        make_replay("cupy", 400, Field((1000,))),
        np.arange(400_000, dtype=np.float32).reshape(400, 1000),
    )
    buffer.extend(obs[:3], [0] * 3, [0] * 3, obs[1:4], False)
    before = held(buffer)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (500_000, 1 << 30))
    with pytest.raises(MemoryError, match="cannot share"):
        buffer.extend(obs, [0] * 400, [0] * 400, -obs, False)
    assert_same(held(buffer), before)
    assert buffer.add(obs[3], 0, 0, obs[4], False) == 3
    assert buffer.stats()["episodes"] == 1


PLANTED = {
    "no barrier between phases": ("if (phase > first) __syncthreads();", "", "race"),
    "a plain store of a shared node": (
        "atomicExch((u64*)&node, u64(__double_as_longlong(value)));",
        "node = value;",
        "race",
    ),
    "no wrap at the end of the ring": ("row += distance;", "return row + distance;", "out of bounds"),
    "a block counts the draws before all have read them": (
        "&& arrives_last(shared->arrived))\n",
        "&& !blockIdx.x)\n",
        "race",
    ),
    "the tree is refreshed without a fence": ("__threadfence();\n        last =", "last =", "race"),
    "wide moves at any address": ("if (bits % 16 == 0)", "if (true)", "misaligned"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_emulator_catches_a_planted_bug(emulator, monkeypatch, bug):
    right, wrong, fault = PLANTED[bug]
    assert source.source().count(right) == 1
    monkeypatch.setattr(launches, "source", lambda: source.source().replace(right, wrong))
    monkeypatch.setattr(launches, "_modules", {})
    with pytest.raises(emulator.Fault, match=fault):
        list(selfcheck.differences("frame stacks, 3-step, held priorities", "cupy", "numpy", None))


def test_a_stream_that_was_chosen_with_use_stays_current(emulator, cupy):
    buffer, stream = make_buffer("cupy"), cupy.cuda.Stream(non_blocking=True).use()
    try:
        buffer.add(x=1)
        assert cupy.cuda.get_current_stream() == stream
    finally:
        cupy.cuda.Stream.null.use()


def test_a_call_that_does_not_fit_the_gpu_says_so_and_changes_nothing(emulator):
    with emulator.device_memory(1 << 22):
        buffer = make_buffer("cupy", fields={"x": Field((1000,))})
        with pytest.raises(MemoryError, match="Pass fewer rows"):
            buffer.extend(x=np.zeros((2000, 1000), np.float32))
        assert buffer.add(x=np.ones(1000)) == 0


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_pool_grows_into_memory_that_a_library_has_cached(emulator, cupy, torch, library):
    obs = np.arange(400_000, dtype=np.float32).reshape(400, 1000)
    with emulator.device_memory(12 << 20):
        buffer = make_replay("cupy", 400, Field((1000,)))
        given = [cupy.asarray(part) for part in (obs, np.zeros(400), np.zeros(400), -obs)]
        size = cupy.cuda.runtime.memGetInfo()[0] - (200 << 10)
        torch.empty(size, dtype=torch.uint8, device="cuda") if library == "torch" else cupy.cuda.alloc(size)
        assert cupy.cuda.runtime.memGetInfo()[0] < obs.nbytes
        buffer.extend(*given, False)
        assert buffer.stats()["pooled"] == 399


@pytest.mark.parametrize("output", ["torch", "cupy", "numpy"])
def test_a_new_thread_makes_no_context_on_another_gpu(emulator, torch, output):
    buffer = make_replay("cupy", num_envs=2, priority=proportional(), output=output, device="cuda:1")

    def use():
        buffer.add([0, 1], [0, 0], [0, 0], [1, 2], False)
        batch = buffer.sample(4)
        buffer.update_priorities(batch.ids, 2.0)
        return batch.obs.shape, buffer.sample_sequences(4, 1).obs.shape, buffer.stats()["size"]

    with emulator.contexts_made() as made, ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == ((4,), (4, 1), 2)
    assert made <= {1}


def test_an_add_on_a_side_stream_does_not_wait_for_the_default_stream(emulator, cupy, torch):
    buffer, values = make_buffer("cupy", output="torch"), emulator.cuda_tensor(torch.ones(3))
    with emulator.busy(), torch.cuda.stream(side := torch.cuda.Stream()):
        buffer.extend(x=values)  # the first there follows the buffer's construction
        default_done = cupy.cuda.Stream.null.record()
        ids = [buffer.extend(x=values) for _ in range(10)]
        side.synchronize()
        assert not default_done.done
        assert listed(ids[-1]) == [30, 31, 32]


def test_a_dropped_buffer_frees_its_memory_at_once(emulator, cupy):
    """Left to the collector, that could fall in a capture, and spoil it."""
    gc.collect()
    with emulator.device_memory(1 << 24), emulator.counts.during():
        buffer = make_replay("cupy", 1 << 16, priority=proportional(), output="cupy")
        buffer.add(0, 0, 0, 1, False)
        buffer.sample_sequences(1, 1)
        del buffer
        cupy.get_default_memory_pool().free_all_blocks()
        assert cupy.cuda.runtime.memGetInfo() == (1 << 24, 1 << 24)


def test_a_cupy_batch_is_refilled_while_another_batchs_done_is_watched(cupy):
    flags = np.zeros(2, bool)
    done = derived.kept_up(flags, lambda: flags | flags)  # as `to_tensordict` makes it
    buffer = make_replay("cupy", 1, output="cupy")
    buffer.add(0, 0, 0, 1, False)
    batch = buffer.sample(2)
    buffer.add(1, 0, 0, 2, True)
    assert listed(buffer.sample(2, out=batch).terminated) == [True, True]
    assert not done.any()
