"""The CartPole example, run as the README runs it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
image = pytest.importorskip("matplotlib.image")
pytest.importorskip("tqdm")

EXAMPLE = Path(__file__).parents[2] / "examples" / "dqn_cartpole.py"


def test_the_agent_learns_and_its_curve_is_saved(tmp_path, monkeypatch, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--seed", "0", "--steps", "8100"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    out, err = capsys.readouterr()
    # Random play gets about 22. The bar leaves room for other machines' rounding, which changes the run.
    assert float(re.search(r"evaluation return: ([\d.]+)", out)[1]) > 100
    assert "100%" in err
    assert "dqn_cartpole.png" in out
    pixels = image.imread(tmp_path / "dqn_cartpole.png")
    curve = np.abs(pixels[..., :3] * 255 - (31, 119, 180)).max(-1) < 2  # Matplotlib's first colour
    assert curve.any(0).mean() > 0.6
