"""Any call with any arguments either works, or raises a clear error and leaves every buffer as it was.

Accepted calls are repeated on a twin, which never sees a refused one. At the end, the two must be alike.
"""

import inspect

import pytest
from bad_values import CLEAR_ERRORS, NAMED, NEVER_VALID, in_own_words, little_memory, made, recipes
from fuzz_calls import CALLS, OPTIONAL, World
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import assert_same

import fastbuf

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning", "ignore::fastbuf.DatasetWarning")

THOROUGH = settings().max_examples > 100
ALL_CALLS = CALLS | OPTIONAL
# These check their arguments before any backend sees them, so the quick run tries them on one.
BEFORE_A_BACKEND = (
    "Field",
    "Prioritized",
    "Buffer elsewhere",
    "nested",
    "from_env",
    "record",
    "load",
    "data",
    "Recent",
    "column",
    "Goals",
    "split",
    "seed",
    "starts",
    "Mix.shares",
)
CUPY_CALLS = [name for name in CALLS if THOROUGH or not name.startswith(BEFORE_A_BACKEND)]


def arguments_of(name):
    return list(inspect.signature(ALL_CALLS[name]).parameters)[1:]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # any text may be taken for a path


class Twins:
    def __init__(self, backend, name):
        self._name, self._call, self._worlds = name, ALL_CALLS[name], (World(backend), World(backend))
        for world in self._worlds:  # the defaults are valid, so a refusal is due to what replaces them
            self._call(world)

    def accepts(self, changes):
        """Make the call with these recipes in place of some arguments."""
        for world in self._worlds:
            try:
                result = self._call(world, **{name: made(recipe) for name, recipe in changes.items()})
            except (*CLEAR_ERRORS, KeyError) as error:
                clear = in_own_words(error) or (isinstance(error, OSError) and error.filename is not None)
                is_lookup = "key" in changes or not isinstance(error, KeyError)
                if not (clear and is_lookup and world is self._worlds[0]):
                    pytest.fail(f"{self._name} with {changes}: {error!r:.2000}", pytrace=False)
                return False
            if isinstance(result, fastbuf.Batch):
                result.items()
            if not world.buffers:
                break
        return True

    def assert_alike(self):
        assert_same(*(world.present_and_future() for world in self._worlds))


def sweep(backend, name):
    twins, accepted = Twins(backend, name), []
    with little_memory():
        for argument in arguments_of(name):
            for value in NAMED:
                if twins.accepts({argument: ("named", value)}) and value in NEVER_VALID:
                    accepted.append((argument, value))
    assert accepted == []
    twins.assert_alike()


@pytest.mark.parametrize("name", CALLS)
def test_every_bad_value_as_every_argument(name):
    sweep("numba", name)


@pytest.mark.parametrize("name", CUPY_CALLS)
def test_every_bad_value_on_the_gpu(cupy, name):
    sweep("cupy", name)


NO_OPTIONAL = [
    pytest.mark.skip(reason="needs torch or JAX"),
    pytest.mark.may_skip(reason="stands for absent cases"),
]


@pytest.mark.with_torch
@pytest.mark.parametrize("name", OPTIONAL or [pytest.param(None, marks=NO_OPTIONAL)])
def test_every_bad_value_with_torch_or_jax(name):
    sweep("numba", name)


@st.composite
def programs(draw, names):
    name = draw(st.sampled_from(names))
    changes = st.dictionaries(st.sampled_from(arguments_of(name)), recipes, min_size=1, max_size=2)
    return name, draw(st.lists(changes, min_size=3, max_size=6))


def test_random_arguments(backend):
    quick = {"numba": 80, "cupy": 40}[backend]

    # A failure names its call, so there is nothing to gain from shrinking.
    @settings(max_examples=50 * quick if THOROUGH else quick, phases=[Phase.generate])
    @given(programs(list(ALL_CALLS if backend == "numba" else CUPY_CALLS)))
    def run(program):
        name, calls = program
        twins = Twins(backend, name)
        with little_memory():
            for changes in calls:
                twins.accepts(changes)
        twins.assert_alike()

    run()
