"""What a release offered still works, and what it pickled still opens. `fixtures` holds its own record."""

import json
import pickle
import zipfile
from importlib import import_module
from operator import itemgetter
from pathlib import Path

import fixtures
import pytest
from fixtures import interface, pickles, pickles_0_2

FOLDER = Path(fixtures.__file__).parent
INTERFACE = json.loads((FOLDER / "interface_0.1.0.json").read_text())
FLAGS = INTERFACE.pop("command line")
PICKLES = {version: zipfile.Path(FOLDER / f"pickles_{version}.zip") for version in ("0.1.0", "0.2.0")}
CASES = pickles.CASES | pickles_0_2.CASES

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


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
    assert_kept(pickles.plain(case.use(opened)), then)


def broken_calls(now, then):
    """The parameters through which a call that fitted `then` would fail now, or mean something else."""
    named = {name: default for name, kind, default in now if kind in BY_NAME}
    positions = [(name, default) for name, kind, default in now if kind in BY_POSITION]
    kept = set()
    for index, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR"):
            if kind not in [kind for _, kind, _ in now] or (kind == "VAR_POSITIONAL" and positions[index:]):
                yield name
            continue
        if kind in BY_POSITION:
            found, new_default = positions[index] if index < len(positions) else (None, None)
        else:
            found, new_default = name, named.get(name)
        kept.add(found)
        renamed = kind in BY_NAME and (found != name or name not in named)
        if found is None or renamed or default not in (None, new_default):
            yield name
    for name, kind, default in now:
        if name not in kept and default is None and not kind.startswith("VAR"):
            yield name


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, []),
        (lambda a=0, b=1, c=2, *, new=None, **others: 0, []),
        (lambda b, a=1, *, c=2, **rest: 0, ["a", "b"]),
        (lambda a, *, b=1, c=2, **rest: 0, ["b"]),
        (lambda a, /, b=1, *, c=2, **rest: 0, ["a"]),
        (lambda a, b=1, *, c=3, **rest: 0, ["c"]),
        (lambda a, b=1, **rest: 0, ["c"]),
        (lambda a, b=1, *, c=2: 0, ["rest"]),
        (lambda a, b=1, *, c=2, new, **rest: 0, ["new"]),
    ],
)
def test_only_additions_to_a_signature_pass(now, broken):
    then = interface.parameters(lambda a, b=1, *, c=2, **rest: 0)
    assert list(broken_calls(interface.parameters(now), then)) == broken


@pytest.mark.parametrize("module", interface.MODULES)
def test_released_names_keep_their_place_members_and_signatures(module):
    if module.endswith("sb3"):
        pytest.importorskip("stable_baselines3")
    entries = {path: entry for path, entry in INTERFACE.items() if path.startswith(f"{module}:")}
    assert entries
    for path, then in entries.items():
        name, _, member = path.partition(":")[2].partition(".")
        owner = import_module(module)
        assert name in owner.__all__
        now = interface.describe(getattr(owner, name), member) if member else interface.describe(owner, name)
        assert set(now) == set(then), path
        assert not list(broken_calls(now.get("parameters", []), then.get("parameters", []))), path
        assert set(now.get("bases", [])) >= set(then.get("bases", [])), path
        assert now.get("fields") == then.get("fields"), path
        assert now.get("assignable") or not then.get("assignable"), path


def test_released_commands_keep_their_flags():
    flags = interface.flags()
    for name, then in FLAGS.items():
        now = flags.pop(name)
        assert (now["takes"], now["default"]) == (then["takes"], then["default"]), name
        assert then["required"] or not now["required"], name
        assert now["choices"] is None or set(now["choices"]) >= set(then["choices"]), name
    commands = {name.split()[0] for name in FLAGS}
    assert not [name for name, flag in flags.items() if flag["required"] and name.split()[0] in commands]
