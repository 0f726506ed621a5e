"""Markers follow from what a test asks for, and a case that runs nowhere is found."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import cases

TESTS = Path(__file__).parents[1]

SOME = """
import os
import pytest

def test_cupy_and_torch_only_in_the_name(): pass
def test_second_only(): os.environ.get("SECOND") or pytest.skip("not here")
def test_skipped(): pytest.importorskip("no_such_library")
def test_deselected(cupy): pass
def test_each_backend(backend): pass
@pytest.mark.soak
def test_long(): pass
@pytest.mark.may_skip(reason="needs a quantum computer")
def test_excused(): pytest.skip("none here")
"""
MODULES = {
    "test_some.py": SOME,
    "test_import.py": "import pytest\npytest.importorskip('no_such_library')\ndef test_it(): pass",
    "test_ignored.py": "def test_it(): pass",
}


def test_cases_that_run_nowhere_are_named(tmp_path, monkeypatch, capsys):
    tests = tmp_path / "tests"
    tests.mkdir()
    shutil.copy(TESTS.parent / "pyproject.toml", tmp_path)
    for name in ("conftest.py", "cases.py"):
        shutil.copy(TESTS / name, tests)
    for name, text in MODULES.items():
        (tests / name).write_text(text)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("first", "second"):
        options = ["-m", "not cuda and not with_torch", "--ignore=tests/test_ignored.py"]
        command = [sys.executable, "-m", "pytest", *options, f"--cases=records/{name}.json"]
        command += ["--ran=records/first.json"] * (name == "second")
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        monkeypatch.setenv("SECOND", "1")

    assert cases.audit(tmp_path / "records", tests) == 5
    text = capsys.readouterr().out
    assert re.findall(r"RUNS NOWHERE tests/(.*)\n +first: (\w+)", text) == [
        ("test_ignored.py", "ignored"),
        ("test_import.py", "Skipped"),
        ("test_some.py::test_deselected", "deselected"),
        ("test_some.py::test_each_backend[cupy]", "deselected"),
        ("test_some.py::test_skipped", "Skipped"),
    ]
    assert "1 ran in none: needs a quantum computer" in text

    assert cases.read(tmp_path / "records" / "second.json")["ran"] == ["tests/test_some.py::test_second_only"]
    cases.summarize(tmp_path / "records" / "first.json", tests)
    assert [line.strip() for line in capsys.readouterr().out.splitlines()][:4] == [
        "2 cases ran. .ci/run runs the whole matrix. Not run here:",
        "2 whole modules",
        "2 deselected cases",
        "2 skipped: could not import 'no_such_library'",
    ]
