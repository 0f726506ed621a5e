"""NVRTC builds the shipped source for every supported GPU. That needs no GPU and no driver.

The source goes through CuPy's compiler, which adds options of its own. The tox environment `nvrtc12` runs
this with the older NVRTCs that torch's wheels pin.
"""

import importlib
import io
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from fastbuf.backends.cuda.launches import kernel_names
from fastbuf.backends.cuda.source import OPTIONS, source

real_cupy = pytest.importorskip("cupy")
compiler = importlib.import_module("cupy.cuda.compiler")

ARCHITECTURES = ["75", "80", "90", "100", "120"]
COPYING = ["gather", "plan_rows", "write_rows", "update_fields", "choose_goals", "relabel"]


class Unloaded(real_cupy.cuda.function.Module):
    """In place of the module that CuPy would load the code into, on a device."""

    def load(self, code):
        self.code = code

    def _set_mapping(self, mapping):
        pass


@pytest.fixture
def build(monkeypatch):
    """A function that compiles as `cupy.RawModule` does, and returns the compiler's log and the code."""
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(compiler, "function", mock.Mock(Module=Unloaded))
    # Its cache asks for the current device.
    uncached = compiler._get_arch_for_options_for_nvrtc.__wrapped__
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", uncached)

    def compile_for(architecture, code=None, options=OPTIONS):
        log = io.StringIO()
        module = real_cupy._core.core.compile_with_cache(
            code or source(), options, architecture, prepend_cupy_headers=False, log_stream=log
        )
        return log.getvalue().strip(), module.code

    return compile_for


def test_every_kernel_compiles_without_a_warning(build):
    assert len(kernel_names()) == source().count("__global__")
    known = ARCHITECTURES if compiler._get_nvrtc_version() >= (12, 8) else ARCHITECTURES[:3]
    with ThreadPoolExecutor(2) as pool:
        for architecture, (log, code) in zip(known, pool.map(build, known), strict=True):
            assert log == "", architecture
            assert all(f".text.{name}\0".encode() in code for name in kernel_names()), architecture


def test_the_kernels_that_copy_rows_keep_to_64_registers_and_use_no_local_memory(build, capsys):
    report = build("90", options=(*OPTIONS, "--ptxas-options=-v"))[0]
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    used = {
        name: (int(registers), int(stack)) for name, stack, registers in re.findall(pattern, report, re.S)
    }
    assert set(used) == set(kernel_names())
    with capsys.disabled():
        print("\nsm_90, registers and bytes of local memory:", {name: used[name] for name in COPYING})
    assert [name for name in COPYING if used[name][0] > 64 or used[name][1]] == []


def test_no_cast_flushes_small_floats_to_zero(build, monkeypatch):
    monkeypatch.setattr(compiler, "_use_ptx", True)
    casts = set(re.findall(r"cvt\.\S+", build("75")[1].decode()))
    assert {"cvt.f64.f32", "cvt.rn.f32.f64"} <= casts
    assert not [cast for cast in casts if "ftz" in cast]


def test_these_builds_see_cupys_options_and_the_compilers_warnings(build, request):
    version = compiler._get_nvrtc_version()
    assert "{}.{}".format(*version).startswith(request.config.getoption("--nvrtc"))
    assert "never referenced" in build("75", 'extern "C" __global__ void f() { int unused; }')[0]
    if version < (12, 9):
        with pytest.raises(compiler.CompileException, match="more than once"):
            build("75", options=(*OPTIONS, "--device-as-default-execution-space"))
