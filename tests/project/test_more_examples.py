"""The examples beside CartPole run, and learn because of what they show."""

import re
import runpy
from pathlib import Path

import pytest

import fastbuf

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def score_of(capsys):
    """Run an example's command line, and return the figure in its last line."""

    def run(name, arguments):
        runpy.run_path(str(EXAMPLES / name))["main"](arguments.split())
        return float(
            re.search(r": (-?[\d.,]+)", capsys.readouterr().out.splitlines()[-1])[1].replace(",", "")
        )

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


# The bars leave room for other machines' rounding, which changes a run.


def test_bits_are_flipped_right_only_with_hindsight(score_of):
    assert score_of("hindsight_bits.py", "--bits 12 --updates 600") > 0.7
    assert score_of("hindsight_bits.py", "--bits 12 --updates 600 --no-hindsight") < 0.2


def test_the_right_door_is_opened_only_with_memory(score_of):
    assert score_of("recurrent_memory.py", "--updates 300") > 0.7
    assert score_of("recurrent_memory.py", "--updates 300 --no-memory") < 0.35


def test_sac_updates_change_the_policy(score_of):
    untrained, trained = (score_of("sac_pendulum.py", f"--steps {steps}") for steps in (0, 1_040))
    assert untrained < -900
    assert -2_000 < trained != untrained


@pytest.mark.soak
def test_sac_swings_the_pendulum_up(score_of):
    assert score_of("sac_pendulum.py", "") > -300


def test_atari_trains_on_frames_that_are_stored_once(score_of, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setattr("gymnasium.vector.VectorEnv.metadata", {})  # ALE writes its mode into it
    buffers, make = [], fastbuf.ReplayBuffer.from_env
    monkeypatch.setattr(
        fastbuf.ReplayBuffer,
        "from_env",
        lambda *args, **kwargs: buffers.append(make(*args, **kwargs)) or buffers[0],
    )
    bytes_a_step = score_of("dqn_atari.py", "--steps 208 --warmup 200 --capacity 5000 --device cpu")
    assert 84 * 84 < bytes_a_step < 1.1 * 84 * 84
    (buffer,) = buffers
    stats = buffer.stats()
    assert (stats["added"], stats["unshifted"], stats["sampled"]) == (208, 0, 64)
    assert len(set(buffer.priorities(buffer.ids()))) > 10
