"""The backends that the contract is tested on, the markers, and how long the state machine runs."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import cases
import pytest
from hypothesis import HealthCheck, Phase, settings

import fastbuf

pytest.register_assert_rewrite("support", "read_rules")

# Derandomized and without a database, so that every machine runs the same programs.
settings.register_profile(
    "quick",
    max_examples=60,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, stateful_step_count=60)
# For planted bugs, where shrinking a failure would take minutes and tell nothing.
settings.register_profile(
    "unshrunk", settings.get_profile("thorough"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the cupy tests on a real GPU, not on the emulator"
    )
    parser.addoption("--nvrtc", default="", help="fail unless the kernels are compiled by this version")
    parser.addoption("--soak", action="store_true", help="also run the long tests")
    parser.addoption("--minutes", type=float, default=60, help="the length of the longest of those")
    parser.addoption("--cases", type=Path, help="write what was collected and run to this file, for cases.py")
    parser.addoption("--ran", default="", help="leave out the cases that such a file says have run")


def pytest_configure(config):
    if path := config.getoption("--cases"):
        config.pluginmanager.register(cases.Record(path.absolute()))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU's memory


def pytest_sessionstart(session):
    if session.config.getoption("--gpu"):
        try:
            fastbuf.Buffer(1, {"x": fastbuf.Field()}, backend="cupy", output="cupy")
        except (ImportError, RuntimeError) as error:
            raise pytest.UsageError(f"--gpu needs a working GPU. {error}") from None


def pytest_ignore_collect(collection_path, config):
    # The emulator's own tests would put its stand-ins in place of the real CuPy and torch.cuda.
    return (config.getoption("--gpu") and collection_path.match("test_emulator*.py")) or None


class Module(pytest.Module):
    """Skipped if it imports Gymnasium and there is none, as on a machine that only runs `.ci/gpu`."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and str(cause.name).split(".")[0] == "gymnasium":
                pytest.skip(f"{self.name} needs Gymnasium")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--ran"):
        ran = set(cases.read(Path(path))["ran"])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in ran])
        items[:] = [item for item in items if item.nodeid not in ran]
    for item in items:
        if item.get_closest_marker("device_only") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU, and --gpu"))
        if item.get_closest_marker("soak") and not config.getoption("--soak"):
            item.add_marker(pytest.mark.skip(reason="takes long, and needs --soak"))
        if "cupy" in item.fixturenames:
            item.add_marker("cuda")
        if {"torch", "jax"} & set(item.fixturenames):
            item.add_marker("with_torch")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def cupy(request):
    """CuPy itself with --gpu, and otherwise the emulator's stand-in."""
    if request.config.getoption("--gpu"):
        yield importlib.import_module("cupy")
        return
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs Linux and g++")
    with importlib.import_module("emulator").installed() as stand_in:
        yield stand_in


@pytest.fixture
def to_cuda(request, cupy, torch):
    """Copy a CPU tensor to the GPU, real or emulated, with the same strides, offset and `requires_grad`."""
    if not request.config.getoption("--gpu"):
        return importlib.import_module("emulator").cuda_tensor

    def copy(tensor, device=None):
        source = tensor.detach().resolve_neg()
        storage = source.untyped_storage().cuda(device)  # Tensor.cuda() would close the gaps
        target = torch.empty(0, dtype=source.dtype, device=storage.device)
        target.set_(storage, source.storage_offset(), source.shape, source.stride())
        return target.requires_grad_(tensor.requires_grad)

    return copy


@pytest.fixture(params=["numba", pytest.param("cupy", marks=pytest.mark.cuda)])
def backend(request):
    if request.param == "cupy":
        request.getfixturevalue("cupy")
    return request.param
