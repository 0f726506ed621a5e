"""`.ci/gpu` reports what fails and goes on, and only a real device's figures reach the docs."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / ".ci" / "gpu"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the script ends stages by their process groups")


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """Run the script with a line of Python for each stage. Return its status, verdicts and report."""
    main = runpy.run_path(str(SCRIPT))["main"]
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(programs, *arguments):
        def commands_of(stage, *_):
            name = "pytest" if stage in ("tests", "capture") else "other"
            return [[sys.executable, "-c", programs[stage], name]] if programs[stage] else []

        main.__globals__.update(commands_of=commands_of, find_device=lambda _: "cuda:0 Some Card")
        status = main([*arguments, "--out", str(tmp_path)])
        report = (tmp_path / "report.txt").read_text()
        return status, [" ".join(line.split()[:-2]) for line in report.split("\n\n")[1].splitlines()], report

    return run


def test_the_limits_add_up_to_under_ten_minutes():
    script = runpy.run_path(str(SCRIPT))
    assert script["PROBE"] + sum(limit + script["GRACE"] for limit in script["LIMITS"].values()) < 600


def test_every_stage_runs_whatever_came_before(run_with, tmp_path):
    (tmp_path / "benchmark.json").write_text("an earlier run's")
    programs = {
        "check": "raise SystemExit('a wrong batch')",
        "tests": "print('3 passed')",
        "capture": "print('3 skipped')",
        "benchmark": "import time; time.sleep(600)",
        "sanitizer": None,
    }
    status, verdicts, report = run_with(programs, "--seconds", "3")
    assert status == 1
    assert verdicts == [
        "check FAILED",
        "tests ok",
        "capture NOTHING RAN",
        "benchmark OUT OF TIME",
        "sanitizer skipped",
    ]
    assert "Some Card" in report
    assert "a wrong batch" in report
    assert not (tmp_path / "benchmark.json").exists()
    assert run_with(programs, "tests")[:2] == (0, ["tests ok"])


def test_without_a_device_it_says_so(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT, "--out", tmp_path], env=hidden, capture_output=True)
    assert done.returncode == 1
    assert b"No usable GPU" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture
def publish(tmp_path):
    """Write made-up results into a page, and return the page."""
    main = runpy.run_path(str(ROOT / "benchmarks" / "gpu_table.py"))["main"]
    page, results = tmp_path / "gpu.md", tmp_path / "benchmark.json"
    page.write_text("above\n<!-- gpu-benchmarks:start -->\nold\n<!-- gpu-benchmarks:end -->\nbelow\n")

    def run(scale=1, real=True):
        info = {"title": "work", "goals": [2, 3], "copies": 1.3, "limit": 25e-6, "real": real}
        info |= {"device": "NVIDIA H100", "cupy": "14.2", "driver": 12080}
        times = {
            "fastbuf": 30,
            "fastbuf captured": 20,
            "torch": 90,
            "torch captured": 70,
            "torch compiled": 50,
        }
        benchmarks = [
            {
                "group": "a",
                "extra_info": info | {"nbytes": 4e6 if "torch" in name else 2e6},
                "params": {"contender": name},
                "stats": {"median": micros * 1e-6},
            }
            for name, micros in (times | {"copy": 10}).items()
        ]
        machine = {"scale": scale, "packages": {"torch": "2.11"}}
        results.write_text(json.dumps({"machine_info": machine, "benchmarks": benchmarks}))
        main([str(results), "--page", str(page)])
        return page.read_text("utf-8")

    return run


def test_the_table_replaces_what_is_between_the_markers(publish):
    text = publish()
    assert text == publish()
    assert text.startswith("above\n<!-- gpu-benchmarks:start -->\nMedian µs a call")
    assert text.endswith("\n<!-- gpu-benchmarks:end -->\nbelow\n")
    assert "| work | 30.0 | 90.0 | 20.0 | 70.0 | 50.0 | 10.0 |" in text
    row = "| work | 3.00x (2) | **2.50x** (3), 20.0 µs (25) | **2.00** (1.3) | 2 | 4 |"
    assert row.replace("x", "\N{MULTIPLICATION SIGN}") in text
    assert "NVIDIA H100, with a driver for CUDA 12.8" in text


@pytest.mark.parametrize(("options", "words"), [({"real": False}, "emulator"), ({"scale": 0.1}, "sizes")])
def test_emulated_and_scaled_results_are_refused(publish, tmp_path, options, words):
    with pytest.raises(SystemExit, match=words):
        publish(**options)
    assert "\nold\n" in (tmp_path / "gpu.md").read_text()
