"""The example with a captured update learns on the CPU and on a GPU, and runs on the emulator."""

import re
import runpy
from pathlib import Path

import pytest

import fastbuf

EXAMPLE = Path(__file__).parents[2] / "examples" / "dqn_cuda_graph.py"


@pytest.fixture
def example(torch):
    threads = torch.get_num_threads()
    yield runpy.run_path(str(EXAMPLE))
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "arguments",
    [
        "--device cpu --envs 256 --steps 120",
        pytest.param("--device cuda", marks=[pytest.mark.device_only, pytest.mark.cuda, pytest.mark.capture]),
    ],
)
def test_the_puck_is_pushed_to_the_middle(example, capsys, arguments):
    example["main"](arguments.split())
    # Random play gets about 9. The bar leaves room for other machines' rounding, which changes the run.
    assert float(re.search(r"evaluation return: ([\d.]+)", capsys.readouterr().out)[1]) > 30


@pytest.mark.capture
@pytest.mark.cuda_smoke
def test_each_update_after_the_first_three_is_a_replay(cupy, example, monkeypatch):
    """Too short to learn, since the emulator is slow."""
    calls, sample = [], fastbuf.ReplayBuffer.sample

    def noted_sample(buffer, size):
        calls.append(buffer)
        return sample(buffer, size)

    monkeypatch.setattr(fastbuf.ReplayBuffer, "sample", noted_sample)
    q = example["train"](steps=3, num_envs=16, device="cuda", seed=0)
    assert len(calls) == 3 + 1  # the last is the capture
    stats = calls[0].stats()
    assert stats["added"] == 3 * 16
    assert stats["sampled"] == (3 + 3 * example["UPDATES_A_STEP"]) * example["BATCH_SIZE"]
    assert stats["beta"] == 1
    assert len(set(calls[0].priorities(calls[0].ids()).get().tolist())) > 40  # each row has its own error
    assert all(parameter.isfinite().all() for parameter in q.parameters())
