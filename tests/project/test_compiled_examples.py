"""With --compile, the CartPole and SAC examples pass each `Batch` whole to losses that are compiled once."""

import re
import runpy
from pathlib import Path

import pytest

import fastbuf

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run an example, and return its score and the last argument's type in each compiled call."""
    compile_, calls = torch.compile, []

    def traced(function, **options):
        # All of torch.compile but Inductor, which takes a minute and changes the random numbers.
        compiled = compile_(function, **options | {"backend": "aot_eager", "fullgraph": True})
        return lambda *arguments: calls.append(type(arguments[-1])) or compiled(*arguments)

    def run(name, arguments):
        calls.clear()
        runpy.run_path(str(EXAMPLES / name))["main"](arguments.split())
        return float(re.search(r"evaluation return: (-?[\d.]+)", capsys.readouterr().out)[1]), list(calls)

    monkeypatch.setattr(torch, "compile", traced)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "steps", "losses"), [("dqn_cartpole.py", 2_200, 150), ("sac_pendulum.py", 1_060, 2 * 30)]
)
def test_a_compiled_loss_trains_as_the_plain_one_does(run, name, steps, losses):
    if name == "dqn_cartpole.py":
        pytest.importorskip("matplotlib")
        pytest.importorskip("tqdm")
    plain, calls = run(name, f"--steps {steps}")
    assert calls == []
    assert plain != pytest.approx(run(name, "--steps 8")[0], rel=0.02)
    score, calls = run(name, f"--steps {steps} --compile")
    assert score == pytest.approx(plain, rel=0.01)
    assert [issubclass(kind, fastbuf.Batch) for kind in calls] == [True] * losses
