"""NVRTC builds the shipped source for every supported GPU. That needs no GPU and no driver."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastbuf.backends.cuda.launches import kernel_names
from fastbuf.backends.cuda.source import OPTIONS, source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]
CUPY_OPTION = "-ftz=true"  # CuPy adds this to the options of every module


def build(architecture, result="CUBIN"):
    """Return the compiler's log, and the machine code or the PTX."""
    _, program = nvrtc.nvrtcCreateProgram(source().encode(), b"fastbuf.cu", 0, [], [])
    options = [option.encode() for option in (*OPTIONS, CUPY_OPTION, f"-arch={architecture}")]
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    code = bytearray(getattr(nvrtc, f"nvrtcGet{result}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{result}")(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().strip("\0\n"), code


def test_every_kernel_compiles_without_a_warning():
    assert len(kernel_names()) == source().count("__global__")
    with ThreadPoolExecutor(2) as pool:
        for architecture, (log, code) in zip(ARCHITECTURES, pool.map(build, ARCHITECTURES), strict=True):
            assert log == "", architecture
            assert all(f".text.{name}\0".encode() in code for name in kernel_names()), architecture


def test_no_cast_flushes_small_floats_to_zero():
    casts = set(re.findall(r"cvt\.\S+", build("compute_75", "PTX")[1].decode()))
    assert {"cvt.f64.f32", "cvt.rn.f32.f64"} <= casts
    assert not [cast for cast in casts if "ftz" in cast]
