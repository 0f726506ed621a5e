"""The examples beside CartPole run, and learn because of what they show."""

import re
import runpy
from pathlib import Path

import pytest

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


def test_a_graph_network_learns_to_walk(score_of):
    assert score_of("graph_walk.py", "--steps 0") < 0.3
    assert score_of("graph_walk.py", "--steps 1500") > 0.8


def test_sac_learns_to_swing_up(score_of):
    assert score_of("sac_pendulum.py", "--steps 0") < -1_000
    assert score_of("sac_pendulum.py", "--steps 3600") > -600


@pytest.mark.soak
def test_sac_masters_the_pendulum(score_of):
    assert score_of("sac_pendulum.py", "") > -300


def test_ddpg_learns_with_its_draws_inside_one_graph(score_of):
    torch.compiler.reset()
    assert score_of("ddpg_fullgraph.py", "--steps 0") < -1_000
    assert score_of("ddpg_fullgraph.py", "--steps 8000") > -500


def test_dqn_learns_inside_one_scan(score_of, jax):
    assert score_of("dqn_jax_scan.py", "--steps 10") < 100
    assert score_of("dqn_jax_scan.py", "--steps 6000") > 150


def test_atari_fits_its_targets_on_frames_that_are_stored_once(monkeypatch, capsys):
    pytest.importorskip("ale_py")
    monkeypatch.setattr("gymnasium.vector.VectorEnv.metadata", {})  # ALE writes its mode into it
    example = runpy.run_path(str(EXAMPLES / "dqn_atari.py"))["main"].__globals__
    results, train = [], example["train"]
    example["train"] = lambda *arguments: results.append(train(*arguments)) or results[0]
    example["main"](["--steps=200", "--warmup=100", "--capacity=5000", "--device=cpu"])
    bytes_a_step = int(re.search(r"bytes a step: ([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))
    assert 84 * 84 < bytes_a_step < 1.1 * 84 * 84
    ((q, buffer),) = results
    stats = buffer.stats()
    assert (stats["added"], stats["unshifted"], stats["sampled"]) == (200, 0, 25 * 32)
    assert len(set(buffer.priorities(buffer.ids()))) > 10

    # Better play takes a million steps. What 25 updates can show is that the TD error falls.
    torch.manual_seed(0)
    start, batch = example["QNetwork"](q[-1].out_features), buffer.get(buffer.ids()[:64])

    @torch.no_grad()
    def error(network):  # the target network is still the one from the start
        best = network(batch.next_obs).argmax(1, keepdim=True)
        goal = batch.reward + batch.discount * start(batch.next_obs).gather(1, best).squeeze(1)
        return (goal - network(batch.obs).gather(1, batch.action[:, None]).squeeze(1)).square().mean()

    assert error(q) < 0.7 * error(start)
