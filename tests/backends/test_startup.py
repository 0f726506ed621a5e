"""What a fresh process loads, and how the cache of compiled kernels behaves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastbuf
from fastbuf.backends.cpu.lowering import jit


def start(code, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(fastbuf.__file__).parents[1],  # or a checkout in the working folder would hide the wheel
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def printed(process):
    return process.communicate(timeout=200)[0].strip()


def test_importing_fastbuf_loads_no_heavy_library():
    code = "import sys, fastbuf; print({'torch', 'cupy', 'jax', 'numba', 'gymnasium'} & set(sys.modules))"
    assert printed(start(code)) == "set()"


def test_numpy_output_works_without_torch_and_a_warm_start_compiles_nothing():
    fastbuf.Buffer(1, {"x": fastbuf.Field()}, output="numpy")  # fills the cache
    code = """
import sys
sys.modules["torch"] = None
import fastbuf
buffer = fastbuf.ReplayBuffer(4, fastbuf.Field(), fastbuf.Field(), output="numpy")
buffer.add(1, 2, 3, 4, False)
print(buffer.sample(1).next_obs, "numba.np.linalg" in sys.modules)
try:
    fastbuf.Buffer(4, {"x": fastbuf.Field()})
except ImportError as error:
    print(error)
"""
    assert printed(start(code)).splitlines() == [
        "[4.] False",  # the compiler would have imported that module
        "output='torch' needs torch, which does not load (import of torch halted; None in sys.modules). "
        "Install it. Or pass output='numpy'.",
    ]


@pytest.fixture
def use_kernel(tmp_path):
    """Code that prints the result of a tiny kernel, which goes through the same cache as the real ones."""
    (tmp_path / "tiny.py").write_text("def double(x: int) -> int:\n    return 2 * x\n")
    return (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.dont_write_bytecode = True; import tiny;"
        "from fastbuf.backends.cpu.lowering.jit import compiled; print(compiled(tiny.double)(21))"
    )


def test_processes_may_fill_the_cache_at_once_and_repair_it(use_kernel, tmp_path):
    cache = tmp_path / "cache"
    processes = [start(use_kernel, NUMBA_CACHE_DIR=str(cache)) for _ in range(3)]
    assert [printed(process) for process in processes] == ["42"] * 3
    (data,) = cache.rglob("*.nbc")
    assert jit._fingerprint() in data.name
    data.write_bytes(data.read_bytes()[:100])
    assert printed(start(use_kernel, NUMBA_CACHE_DIR=str(cache))) == "42"
    assert data.stat().st_size > 100


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep the user's cache elsewhere")
@pytest.mark.parametrize("home", ["writable", "blocked"])
def test_a_read_only_install_caches_in_the_home_folder_or_not_at_all(use_kernel, tmp_path, home):
    # Files in place of the folders, because root may write whatever the permissions say.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "blocked").touch()
    process = start(
        use_kernel, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path / home), HOME=str(tmp_path / home)
    )
    assert printed(process) == "42"
    assert len(list(tmp_path.rglob("*.nbc"))) == (home == "writable")
