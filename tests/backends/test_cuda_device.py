"""What only a real GPU can show. These run with --gpu."""

import numpy as np
import pytest
from support import assert_same, held, listed, make_buffer, make_replay, proportional

from fastbuf import Field

pytestmark = [pytest.mark.device_only, pytest.mark.usefixtures("cupy")]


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
