"""The actor-learner example, run as the manual runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastbuf

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"


@pytest.mark.soak
def test_the_agent_learns_at_the_replay_ratio_and_every_process_ends(torch):
    variables = {**os.environ, "PYTHONPATH": str(Path(fastbuf.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, EXAMPLE], env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    counts = re.search(r"([\d,]+) steps from 2 actors, and ([\d,]+) rows", done.stdout).groups()
    steps, sampled = (int(count.replace(",", "")) for count in counts)
    assert sampled / (steps - 1000) == pytest.approx(16, rel=0.02)
    # Random play gets about 22. The order of arrival differs from run to run, and so does the result.
    assert float(re.search(r"evaluation return: ([\d.]+)", done.stdout)[1]) > 100
