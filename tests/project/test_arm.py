"""The core on aarch64, under qemu-user: conda-forge's Python and C library, with PyPI's wheels."""

import os
import pickle
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_same

import fastbuf
from fastbuf import Field

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest brings

ROOT = Path(__file__).parents[2]
PYTHON, GLIBC = "3.12", "2.28"
FOLDERS = ["tests/buffers", "tests/values", "tests/checkpoint"]
# Emulation is ten times slower, so the long and the random programs are left out.
LEFT_OUT = ["endurance", "fuzz", "interrupts", "damage", "random_programs"]
LEFT_OUT.append("told_that_reads_are_random")  # qemu does not pass that madvise hint on
RESUME = """
import pickle, platform, sys
import fastbuf
from support import held, host

buffer = fastbuf.load(sys.argv[1])
stored = held(buffer)
batch = buffer.sample(64)
buffer.update_priorities(batch.ids, batch.reward)
buffer.add(batch.obs[:2], [0, 1], [0.1, 0.2], batch.next_obs[:2], [False, True])
results = stored, host(batch), host(buffer.sample(64)), host(buffer.sample_sequences(16, 4))
pickle.dump((platform.machine(), results), sys.stdout.buffer)
"""

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not (shutil.which("qemu-aarch64") and shutil.which("micromamba")),
        reason="needs x86-64, qemu-user and micromamba",
    ),
]


def run(*command, **variables):
    variables = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | variables
    result = subprocess.run(list(map(str, command)), cwd=ROOT, env=variables, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("arm") / "prefix"
    run(
        *("micromamba", "create", "-y", "-p", prefix, "--platform", "linux-aarch64", "--no-pyc"),
        *("--override-channels", "-c", "conda-forge", f"python={PYTHON}", f"sysroot_linux-aarch64={GLIBC}"),
        CONDA_OVERRIDE_GLIBC=GLIBC,
    )
    run(
        *(sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"),
        *(f"--target={prefix}/lib/python{PYTHON}/site-packages", f"--python-version={PYTHON}"),
        *(f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)),
        *tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["dependency-groups"]["test"],
    )
    # With -0 this script is sys.executable, so that child processes are emulated too.
    script, sysroot = prefix / "bin" / "emulated-python", prefix / "aarch64-conda-linux-gnu" / "sysroot"
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", sysroot, "-E", f"LD_LIBRARY_PATH={prefix}/lib"]
    command = shlex.join(map(str, [*qemu, "-0", script, prefix / "bin" / "python"]))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script


def test_an_x86_checkpoint_goes_on_alike(arm_python, tmp_path):
    options = {"num_envs": 2, "frame_stack": 3, "n_step": 3, "priority": fastbuf.Prioritized(), "seed": 0}
    buffer = fastbuf.ReplayBuffer(101, Field((3,)), Field((), "int64"), output="numpy", **options)
    for t in range(90):
        frames = [[t + i + 200 * (t // period) for i in range(4)] for period in (7, 11)]
        obs, next_obs = [env[:3] for env in frames], [env[1:] for env in frames]
        buffer.add(obs, [t, -t], [t / 7, 0.3], next_obs, [t % 7 == 6, False], [False, t % 11 == 10])
        batch = buffer.sample(4)
        buffer.update_priorities(batch.ids, batch.reward)
    buffer.save(path := tmp_path / "buffer.npz")

    here, there = (pickle.loads(run(python, "-c", RESUME, path)) for python in (sys.executable, arm_python))
    assert (here[0], there[0]) == ("x86_64", "aarch64")
    assert_same(there[1], here[1])


def test_the_core_and_checkpoint_tests_pass(arm_python):
    options = ["-q", "-p", "no:cacheprovider", "-m", "not cuda and not with_torch", "--durations=5"]
    options += ["-k", f"not ({' or '.join(LEFT_OUT)})"]
    print(run(arm_python, "-m", "pytest", *options, *FOLDERS, PYTEST_ADDOPTS="").decode())
