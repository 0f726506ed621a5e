"""Start Ray once, cut off from every network, run ray_cases.py on it, and report each case here."""

import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import ray_launcher

CASES = Path(__file__).parents[1] / "ray_cases.py"
NAMES = re.findall(r"^def (test_\w+)", CASES.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    if reason := ray_launcher.obstacle():
        pytest.skip(reason)
    folder, soak = tmp_path_factory.mktemp("ray"), ["--soak"] * request.config.getoption("--soak")
    options = [f"--junitxml={folder / 'results.xml'}", f"--basetemp={folder / 'tmp'}", "-pno:cacheprovider"]
    run = ray_launcher.run(
        ["-m", "pytest", CASES, *options, *soak], capture_output=True, text=True, timeout=900
    )
    assert run.returncode in (0, 1), run.stdout + run.stderr
    assert (folder / "results.xml").exists(), run.stdout + run.stderr
    return {case.get("name"): case for case in ElementTree.parse(folder / "results.xml").iter("testcase")}


@pytest.mark.may_skip(reason="Ray starts only in a network namespace, which a machine may forbid")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.soak] * name.startswith("test_soak")) for name in NAMES]
)
def test_on_ray(results, name):
    for outcome in results[name]:
        if outcome.tag == "skipped":
            pytest.skip(outcome.get("message"))
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)


@pytest.mark.parametrize(("interfaces", "words"), [(["lo", "eth0"], "interfaces"), (["lo"], "look-ups")])
def test_the_launcher_refuses_to_start_ray_elsewhere(monkeypatch, interfaces, words):
    # Should the guard fail, there is neither a Ray to import nor a way to run a command.
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(ray_launcher, "subprocess", None)
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces)))
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    with pytest.raises(RuntimeError, match=words):
        ray_launcher.run_inside(["script.py"])


@pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")
def test_the_launcher_says_why_no_namespace_can_be_made(monkeypatch):
    monkeypatch.setattr(ray_launcher, "find_spec", lambda name: name)
    monkeypatch.setattr(ray_launcher.shutil, "which", lambda name: name)
    refusal = subprocess.CompletedProcess([], 1, "", "unshare: Operation not permitted\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: refusal)
    assert ray_launcher.obstacle().endswith("none can be made: unshare: Operation not permitted")


def test_the_example_does_not_start_ray_unasked(torch, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))  # it has no init
    with pytest.raises(SystemExit):
        runpy.run_path(str(CASES.parents[1] / "examples" / "apex_ray.py"))["main"]([])
    assert "pass --address" in capsys.readouterr().err
