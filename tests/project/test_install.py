"""Install fastbuf as a new user would, in a fresh environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest brings

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SET_UP = r"""
import io, fastbuf
from contextlib import suppress
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
def buffer(**options):
    buffer = fastbuf.Buffer(4, {"x": fastbuf.Field()}, **{"output": "numpy", **options})
    buffer.add(x=1)
    return buffer
"""
# Neither this nor a broken guard can start Ray: asking whether it runs is all that is left of it.
NOT_RUNNING = """
import sys, types
with suppress(ImportError):
    import ray
    sys.modules["ray"] = types.SimpleNamespace(is_initialized=ray.is_initialized)
with suppress(RuntimeError):
    S(4, fastbuf.Field(), fastbuf.Field(), num_envs=1, shards=1, output="numpy")
"""
VIDEO = """
from pathlib import Path
from fastbuf.offline.containers import video
with suppress(ValueError): video.frames("camera", [Path("absent.mp4")], [], [], 30)
"""
TFRECORD = """
from pathlib import Path
from fastbuf.offline.containers import tfrecord
with suppress(ValueError): next(tfrecord.examples(Path("absent.tfrecord")))
"""
# For each extra: the module that it brings, and code that needs it.
EXTRAS = {
    "compress": (
        "lz4",
        "fastbuf.ReplayBuffer(1, fastbuf.Field((1024,)), fastbuf.Field(), compress=True, output='numpy')",
    ),
    "gymnasium": ("gymnasium", "with suppress(TypeError): fastbuf.record(None, None)"),
    "hdf5": ("h5py", "with suppress(ValueError): fastbuf.load_dataset(io.BytesIO(HDF5_MAGIC))"),
    "jax": ("jax", "buffer(output='jax').sample(1).x"),
    "parquet": ("pyarrow", "with suppress(ValueError): fastbuf.load_dataset(io.BytesIO(b'PAR1'))"),
    "progress": ("tqdm", "buffer().save('x', progress=True)"),
    "ray": ("ray", "from fastbuf.integrations.ray import ShardedReplayBuffer as S\n" + NOT_RUNNING),
    "rlds": (
        "google_crc32c",
        TFRECORD,
    ),
    "sb3": ("stable_baselines3", "from fastbuf.integrations.sb3 import PrioritizedDQN"),
    "tensordict": ("tensordict", "buffer().sample(1).to_tensordict()"),
    "video": ("av", VIDEO),
    "zarr": ("zarr", "open('.zgroup', 'w').close()\nwith suppress(ValueError): fastbuf.load_dataset('.')"),
    **dict.fromkeys(
        ["cuda12", "cuda13"], ("cupy", "fastbuf.Buffer(1, {'x': fastbuf.Field()}, backend='cupy')")
    ),
}
# With no GPU, all that can be shown is that CuPy loads, and that its NVRTC builds the kernels.
COMPILE = """
from cupy.cuda import compiler
from fastbuf.backends.cuda.source import OPTIONS, source
compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__  # asks no GPU
assert compiler.compile_using_nvrtc(source(), OPTIONS, "80")[0]
"""


def run(folder, *command, check=True, **variables):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(
        list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result.stdout if check else result.stderr


def test_the_package_holds_its_cuda_source_and_type_marker():
    files = resources.files("fastbuf")
    assert (files / "py.typed").is_file()
    shipped = {file.name for file in (files / "backends" / "cuda").iterdir() if file.name.endswith(".cu")}
    assert shipped == {file.name for file in ROOT.glob("fastbuf/backends/cuda/*.cu")} > {"ring.cu"}


def test_a_missing_extra_is_named(tmp_path):
    assert set(EXTRAS) == set(PROJECT["project"]["optional-dependencies"])
    script = f"""
import sys
sys.modules.update(dict.fromkeys(module for module, _ in {EXTRAS}.values()))
{SET_UP}
for extra, (_, code) in {EXTRAS}.items():
    try:
        exec(code)
    except ImportError as error:
        print(extra, f"fastbuf[{{extra}}]" in str(error) or error)
"""
    output = run(tmp_path, sys.executable, "-c", script, PYTHONPATH=str(resources.files("fastbuf").parent))
    assert output.splitlines() == [f"{extra} True" for extra in EXTRAS]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(folder, sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl")), "git": None}


@pytest.fixture
def install(tmp_path, sources):
    """A function that installs into a new environment, and returns its Python."""
    run(tmp_path, sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"

    def install(source, extra, *others):
        git = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # older pip wants a host
        url = sources[source].as_uri() if sources[source] else git
        packages = [f"fastbuf[{extra}] @ {url}", *PROJECT["dependency-groups"]["torch"], *others]
        run(tmp_path, python, "-m", "pip", "install", "--no-compile", *packages)
        return python

    yield install
    shutil.rmtree(tmp_path / "env")


@pytest.mark.soak
@pytest.mark.parametrize("source", ["sdist", "wheel", "git"])
def test_the_main_job_runs_after_an_install(install, tmp_path, source):
    python = install(source, "gymnasium,progress", "matplotlib")
    output = run(tmp_path, python, shutil.copy(ROOT / "examples" / "dqn_cartpole.py", tmp_path))
    assert float(re.search(r"evaluation return: ([\d.]+)", output)[1]) > 195
    (package,) = tmp_path.glob("env/**/site-packages/fastbuf")
    assert (package / "py.typed").exists()
    assert len(list(package.rglob("*.cu"))) == len(list(ROOT.glob("fastbuf/**/*.cu")))


@pytest.mark.soak
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_installs_what_it_needs(install, tmp_path, extra):
    module, code = EXTRAS[extra]
    code = COMPILE if module == "cupy" else code
    script = f"{SET_UP}\n{code}\nimport sys; print({module!r} in sys.modules)"
    assert run(tmp_path, install("wheel", extra), "-c", script).strip() == "True"


@pytest.mark.soak
def test_a_typed_script_passes_mypy_and_gets_completions(install, tmp_path):
    python = install("wheel", "gymnasium", "mypy", "jedi")
    script = shutil.copy(Path(__file__).parents[1] / "typed_script.py", tmp_path)
    run(tmp_path, python, script)
    assert "Success" in run(tmp_path, python, "-m", "mypy", "--strict", script)
    for name, wanted in [("fastbuf", "load"), ("buffer", "sample_sequences"), ("batch", "next_obs")]:
        text = Path(script).read_text() + f"{name}."
        code = f"import jedi; print(*(choice.name for choice in jedi.Script({text!r}).complete()))"
        assert wanted in run(tmp_path, python, "-c", code).split()
