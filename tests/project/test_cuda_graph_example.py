"""The examples with a captured update learn on the CPU and on a GPU, and run on the emulator."""

import re
import runpy
from pathlib import Path

import pytest

import fastbuf

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_GPU = pytest.param("--device cuda", marks=[pytest.mark.device_only, pytest.mark.cuda, pytest.mark.capture])


@pytest.fixture
def load(torch):
    threads = torch.get_num_threads()
    yield lambda name: runpy.run_path(str(EXAMPLES / f"{name}_cuda_graph.py"))
    torch.set_num_threads(threads)


@pytest.fixture
def sampled(monkeypatch):
    """The buffer of each call of `sample`."""
    calls, sample = [], fastbuf.ReplayBuffer.sample

    def noted_sample(buffer, size, **options):
        calls.append(buffer)
        return sample(buffer, size, **options)

    monkeypatch.setattr(fastbuf.ReplayBuffer, "sample", noted_sample)
    return calls


@pytest.mark.parametrize("arguments", ["--device cpu --envs 256 --steps 120", ON_GPU])
def test_the_puck_is_pushed_to_the_middle(load, capsys, arguments):
    load("dqn")["main"](arguments.split())
    # Random play gets about 9. The bar leaves room for other machines' rounding, which changes the run.
    assert float(re.search(r"evaluation return: ([\d.]+)", capsys.readouterr().out)[1]) > 30


@pytest.mark.capture
@pytest.mark.cuda_smoke
def test_each_update_after_the_first_three_is_a_replay(cupy, load, sampled):
    """Too short to learn, since the emulator is slow."""
    example, calls = load("dqn"), sampled
    q = example["train"](steps=3, num_envs=16, device="cuda", seed=0)
    assert len(calls) == 3 + 1  # the last is the capture
    stats = calls[0].stats()
    assert stats["added"] == 3 * 16
    assert stats["sampled"] == (3 + 3 * example["UPDATES_A_STEP"]) * example["BATCH_SIZE"]
    assert stats["beta"] == 1
    assert len(set(calls[0].priorities(calls[0].ids()).get().tolist())) > 40  # each row has its own error
    assert all(parameter.isfinite().all() for parameter in q.parameters())


@pytest.mark.parametrize("arguments", ["--device cpu", ON_GPU])
def test_the_arm_reaches_its_target(load, capsys, arguments):
    load("fasttd3")["main"](arguments.split())
    assert float(re.search(r"final distance: ([\d.]+)", capsys.readouterr().out)[1]) < 0.2  # from about 0.9


@pytest.mark.capture
def test_fasttd3s_draws_are_replayed_with_its_update(cupy, load, sampled):
    example = load("fasttd3")
    agent = example["train"](steps=6, num_envs=8, device="cuda", seed=0)
    assert len(sampled) == (3 + 1) * example["CRITIC_STEPS"]  # three updates, and the capture
    stats = sampled[0].stats()
    assert (stats["added"], stats["sampled"]) == (
        6 * 8,
        6 * example["CRITIC_STEPS"] * example["DRAWS_AN_ENV"] * 8,
    )
    assert all(parameter.isfinite().all() for parameter in agent.actor.parameters())
