"""Plant plausible bugs in a copy of the CPU kernels, one at a time. The other tests must notice each."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fastbuf

PACKAGE, TESTS = Path(fastbuf.__file__).parent, Path(__file__).parents[1]
KERNELS = Path("backends", "cpu")
SUITE = ["replay", "priorities", "frames", "sequences", "hindsight", "inputs", "refusals", "frequencies"]
SUITE += ["cpu_kernels", "samplers", "episodes", "compress", "state_machine", "endurance"]

# The file, the right code, and the wrong code.
BUGS = {
    "a link from an evicted row": ("writing", "head.started and head.newest >= s.oldest", "head.started"),
    "an evicted row gets a link among many envs": ("writing", " or head.newest < oldest", ""),
    "a run links to another env's step": ("writing", "<= head.newest == id_ - 1", "<= head.newest"),
    "a run's last step keeps its link": ("writing", ".next = done + some < count", ".next = 1"),
    "many envs go on past a time limit": (
        "writing",
        " | limits[i * limit_stride] or as_ints(run)[j] != USUAL + env + j",
        " or as_ints(run)[j] != USUAL + env + j",
    ),
    "a window spans two short episodes": (
        "placing",
        "while header_of(s, row_of(s, last))",
        "if header_of(s, row_of(s, last))",
    ),
    "an open episode is drawn": ("episodes", "skips[middle] - middle <=", "skips[middle] - middle <"),
    "a time limit does not end an episode": (
        "writing",
        "or not (terminated or truncated)",
        "or not terminated",
    ),
    "only the last leaf is compared": ("ring", "differ |= differing(", "differ = differing("),
    "a wrapped add refreshes half the tree": (
        "writing",
        "refresh_range(s.tree, first, s.capacity - 1)",
        "refresh_range(s.tree, first, first)",
    ),
    "the pool is a page short": ("ring", "start // s.pool.page_entries + 1", "start // s.pool.page_entries"),
    "a row past the end of the ring": ("rows", "if id_ < s.oldest else", "if id_ <= s.oldest else"),
    "returns run into the next episode": ("rows", "later.step != 0", "not later.broke"),
    "a return takes a placeholder": ("rows", "and (later.terminated or has_next(later))", ""),
    "a time limit zeroes the discount": (
        "gather",
        "0.0 if header.terminated or not has_next(header) else",
        "0.0 if header.terminated or header.marks else",
    ),
    "the wrong one of two pool entries": ("gather", "header.pool + header.broke", "header.pool"),
    "the newest row is never drawn": (
        "sampling",
        "number + i), size)",
        "number + i), max(size - 1, 1))",
    ),
    "a large batch repeats its draws": ("sampling", "number + first + i", "number + i"),
    "a descent ends on no mass": (
        "tree",
        "node[child] == 0.0 and child > 0",
        "node[child] < 0.0 and child > 0",
    ),
    "eps comes before the floor": (
        "tree",
        "max(priority, s.floor) + s.eps",
        "max(priority + s.eps, s.floor)",
    ),
    "a stale id reaches a new row": ("update", "        if ids[i] < s.oldest:", "        if ids[i] < 0:"),
    "clear leaves episodes open": ("update", "s.heads[env].open = False", "pass"),
    "a window starts a step early": ("indexes", "min(seen, header.step)", "min(seen, header.step + 1)"),
    "a time limit absorbs": (
        "indexes",
        "and header.terminated and",
        "and header.terminated | header.marks and",
    ),
    "the last goal is never chosen": ("hindsight", "later + 1)", "max(later, 0))"),
    "an evicted step stays on its track": (
        "tracks",
        "= track.key >> index.env_bits",
        "= (track.key >> index.env_bits) - 1",
    ),
    "envs count as in step too soon": ("tracks", "index.stray <= s.oldest", "index.stray <= s.oldest + 1"),
    "a run goes on past a time limit": ("writing", " | limits[(first + count) * limit_stride]", ""),
    "helpers take the wrong last chunk": (
        "jobs",
        "(entries - 1) // chunk",
        "max(entries - 1 - chunk, 0) // chunk",
    ),
    "a shared add counts too few pool entries": (
        "sharing",
        "make_room(s, words[_ENTRIES],",
        "make_room(s, 1,",
    ),
    "streamed rows repeat a reward": ("writing", "(first + done + j) *", "(first + j) *"),
    "a window skips the pool": ("uneven", "if not s.stacked:", "if leaf.frame == leaf.size:"),
    "history runs into the episode before": ("placing", "header_of(s, row).step > 0", "True"),
    "a shuffle forgets what it has moved": ("picking", "own & 0xFFFFFFFF if own else i", "i"),
    "a page is reused with a frame held": ("paged/queues", ".last < oldest", ".last <= oldest"),
    "a time limit zeroes one step's discount": (
        "gather",
        "header.terminated | header.marks & IS_PLACEHOLDER",
        "header.terminated | header.marks",
    ),
    "large integers are rounded": ("intake", "if abs(number) >= EXACT_INTEGERS:", "if False:"),
}


def test_every_bug_has_its_place():
    for name, (file, right, _) in BUGS.items():
        assert (PACKAGE / KERNELS / f"{file}.py").read_text().count(right) == 1, name


def run_suite(folder, bug=None, seconds=0):
    """Run the other tests on a copy of the package, with this bug in it, and so long for each test."""
    shutil.copytree(PACKAGE, folder / "fastbuf", ignore=shutil.ignore_patterns("__pycache__"))
    if bug:
        file, right, wrong = bug
        kernels = folder / "fastbuf" / KERNELS / f"{file}.py"
        kernels.write_text(kernels.read_text().replace(right, wrong))
    variables = {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": str(folder / "cache"), "PYTEST_ADDOPTS": ""}
    variables["HYPOTHESIS_PROFILE"] = "unshrunk"
    files = [next(TESTS.rglob(f"test_{topic}.py")) for topic in SUITE]
    command = [sys.executable, "-m", "pytest", "-xq", "-rf", "-m", "not cuda", "-pno:cacheprovider", *files]
    command += ["-o", f"faulthandler_timeout={seconds}", "-o", "faulthandler_exit_on_timeout=true"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    start = time.monotonic()
    result = run_suite(tmp_path_factory.mktemp("control"))
    result.seconds = time.monotonic() - start
    return result


@pytest.mark.soak
def test_a_copy_without_a_bug_passes(control):
    assert control.returncode == 0, control.stdout + control.stderr


@pytest.mark.soak
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_fails_a_test(control, tmp_path, name):
    assert control.returncode == 0, "the tests fail without any bug, so a failure would show nothing"
    result = run_suite(tmp_path, BUGS[name], control.seconds)
    hung = "Timeout (" in result.stderr
    assert "FAILED" in result.stdout or hung or result.returncode < 0, result.stdout  # or it crashed
    assert "numba.core.errors" not in result.stdout  # the bug must compile
    print(result.stdout.splitlines()[-3:])
