"""The example that clones a behaviour learns, and does so because it sees a history."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "clone_chunks.py"


def test_the_puck_stops_only_with_history(torch, tmp_path, capsys, request):
    for module in ("h5py", "matplotlib"):
        pytest.importorskip(module)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    def rates(*arguments):
        runpy.run_path(str(EXAMPLE))["main"]([*arguments, "--plot", str(tmp_path / "curves.png")])
        output = capsys.readouterr().out
        assert "Loaded 14,400 of 14,400 rows" in output
        assert "held out: 30 demos of 1,440 steps" in output
        return [int(rate) for rate in re.findall(r"(\d+)% at rest", output)]

    first, *_, last = rates()
    assert first < 10
    assert last > 90
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert rates("--history", "1")[-1] < 30
