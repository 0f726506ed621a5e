"""What a release pickled still opens. `fixtures` holds its own record."""

import json
import pickle
import subprocess
import sys
import zipfile
from operator import itemgetter
from pathlib import Path

import fixtures
import numpy as np
import pytest
from fixtures import pickles, pickles_0_2

from fastbuf._old_paths import MOVED

FOLDER = Path(fixtures.__file__).parent
PICKLES = {version: zipfile.Path(FOLDER / f"pickles_{version}.zip") for version in ("0.1.0", "0.2.0")}
CASES = pickles.CASES | pickles_0_2.CASES


def assert_kept(now, then, path="result"):
    """Dicts may have gained keys. The last digits of a weight depend on the machine's `pow`."""
    assert type(now) is type(then), path
    if isinstance(then, dict):
        assert set(now) >= set(then), path
        for key in then:
            assert_kept(now[key], then[key], f"{path}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), path
        for index, part in enumerate(then):
            assert_kept(now[index], part, f"{path}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-6) if isinstance(then, float) else then), path


class InReleasedOrder:
    """A mix that gives the release's rows, but need not shuffle them as that did. This puts them back."""

    def __init__(self, mix, batches):
        self.mix, self.batches, self.update_priorities = mix, iter(batches), mix.update_priorities

    def sample(self, size):
        batch = self.mix.sample(size)
        now, then = (
            list(zip(*columns_of({**each, "weight": {}}), strict=True))
            for each in (pickles.plain(batch), next(self.batches))
        )
        return (
            batch.map(itemgetter([now.index(row) for row in then])) if sorted(now) == sorted(then) else batch
        )


class WithReleasedDraws:
    """A `ReplayMem` that has the release's steps, but need not draw those that it did. This finds them."""

    def __init__(self, memory, results):
        self.memory, self.batches = memory, iter(results[2:4])

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def __len__(self):
        return len(self.memory)

    def get_batch(self, size):
        batches = [self.memory.get_batch(size) for _ in range(30)]
        drawn = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        rows = [drawn[2].tolist().index(reward) for reward in next(self.batches)[2][1]]
        return [column[rows] for column in drawn]


def columns_of(plain):
    if isinstance(plain, list) and isinstance(plain[0], str):
        return [plain[1]]
    parts = [plain[key] for key in sorted(plain)] if isinstance(plain, dict) else plain
    return [column for part in parts for column in columns_of(part)]


def pickled():
    for version, file in [(name, file) for name, folder in PICKLES.items() for file in folder.iterdir()]:
        if file.name.endswith(".pickle"):
            name = file.name.removesuffix(".pickle")
            needs = set(CASES[name].needs)
            marks = [pytest.mark.cuda] if "cupy" in needs else []
            marks += [pytest.mark.with_torch] if needs & {"torch", "jax"} else []
            yield pytest.param(version, name, marks=marks)


@pytest.mark.parametrize(("release", "name"), list(pickled()))
def test_a_released_pickle_goes_on_as_it_did_in_the_release(release, name, request):
    case = CASES[name]
    for need in case.needs:
        module, _, version = need.partition(">=")
        request.getfixturevalue(need) if need == "cupy" else pytest.importorskip(module, version or None)
    opened = pickle.loads((PICKLES[release] / f"{name}.pickle").read_bytes())
    then = json.loads((PICKLES[release] / f"{name}.json").read_text())
    if name.startswith("Mix"):
        opened = InReleasedOrder(opened, then)
    if name == "classic.ReplayMem":
        opened = WithReleasedDraws(opened, then)
    assert_kept(pickles.plain(case.use(opened)), then)


FIND_OLD_PATH = """
import pickle, pkgutil, sys

def find(old):
    return pickle.loads(b"c%s\\n." % old.replace(":", "\\n").encode())
"""


def run_fresh(program):
    subprocess.run([sys.executable, "-c", FIND_OLD_PATH + program], check=True)


@pytest.mark.with_torch
def test_every_old_path_leads_to_its_new_one_in_a_fresh_process():
    for word, library in {"gymnasium": "gymnasium", "sb3": "stable_baselines3", "ray": "ray"}.items():
        if any(f".integrations.{word}" in new for new in MOVED.values()):
            pytest.importorskip(library)
    run_fresh(f"for old, new in {MOVED}.items(): assert find(old) is pkgutil.resolve_name(new), old")


def test_a_row_serves_a_module_that_exists_and_a_package_that_is_gone():
    run_fresh("""
import inspect, fastbuf
rows = ["fastbuf.samplers.fresh:Left", "fastbuf.gone.too:Left"]
fastbuf._old_paths.MOVED |= dict.fromkeys(rows, "fastbuf:Field")
assert [find(old) for old in rows] == [fastbuf.Field] * 2
assert "class Fresh" in inspect.getsource(fastbuf.samplers.fresh.Fresh)
assert not hasattr(fastbuf.samplers.fresh, "Other") and not hasattr(fastbuf.gone.too, "Other")
assert not {"torch", "jax", "gymnasium"} & set(sys.modules)
""")
