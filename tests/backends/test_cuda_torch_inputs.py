"""Torch CUDA tensors as inputs. The same tests run on the emulator and, with --gpu, on a device."""

import contextlib
import importlib

import pytest
from support import assert_same, held, listed, make_buffer, make_replay, proportional

from fastbuf import Field

pytestmark = pytest.mark.cuda_smoke

VIEWS = {
    "dense": lambda tensor: tensor[:4, :3, :2].contiguous(),
    "offset": lambda tensor: tensor[:, :3, :2].contiguous()[2:6],
    "every other row": lambda tensor: tensor[:, :3, :2].contiguous()[::2],
    "gaps in a row": lambda tensor: tensor[:4, ::2, 1::3],
    "transposed": lambda tensor: tensor[:4, :2, :3].transpose(1, 2),
    "expanded": lambda tensor: tensor[:1, :3, :1].expand(4, 3, 2),
}


@pytest.fixture
def delayed(request, torch):
    """Within this block, work on the current stream has not run yet."""

    @contextlib.contextmanager
    def behind_a_long_kernel():
        torch.cuda._sleep(500_000_000)
        yield

    return (
        behind_a_long_kernel
        if request.config.getoption("--gpu")
        else importlib.import_module("emulator").busy
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int64", "uint8"])
def test_any_strides_and_dtype_are_read(torch, to_cuda, dtype):
    values = (torch.arange(8 * 6 * 6).reshape(8, 6, 6) * 0.75).to(getattr(torch, dtype))
    for name, view in VIEWS.items():
        buffer = make_buffer("cupy", 8, {"x": Field((3, 2))})
        buffer.extend(x=to_cuda(view(values)))
        assert_same(held(buffer)["x"], view(values).float(), name)


def test_ids_flags_and_priorities_may_be_strided_or_need_gradients(torch, to_cuda):
    buffer = make_replay("cupy", num_envs=2, priority=proportional(), output="torch")
    pairs = to_cuda(torch.tensor([[1, 0], [0, 1]]))
    reward = to_cuda(torch.tensor([0.5, -3], dtype=torch.bfloat16, requires_grad=True))
    buffer.add(pairs[:, 0], pairs[:, 1], reward, pairs[:, 1], pairs[:, 0])
    buffer.update_priorities(pairs[:, 0], reward)
    batch = buffer.get(pairs[:, 0])
    assert [listed(batch[name]) for name in ("obs", "action", "reward", "terminated")] == [
        [0, 1],
        [1, 0],
        [-3, 0.5],
        [False, True],
    ]
    assert listed(buffer.priorities([0, 1])) == [3, 0.5]


@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_a_tensor_is_read_between_the_work_before_and_after_on_its_side_stream(
    torch, to_cuda, delayed, output
):
    buffer, values = make_buffer("cupy", output=output), to_cuda(torch.ones(3))
    buffer.extend(x=values.add_(1))  # loading a kernel may wait for the device, and so hide a missing order
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), delayed():
        buffer.extend(x=values.add_(3))
        values.add_(4)
    assert listed(held(buffer)["x"]) == [2, 2, 2, 5, 5, 5]
