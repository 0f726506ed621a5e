"""Run the same seeded calls on a backend and on the CPU, and compare every result."""

import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module, metadata
from itertools import islice
from typing import Any

import numpy as np

import fastbuf
from fastbuf import Batch, Field, Goals, Mix, Prioritized, ReplayBuffer
from fastbuf._delivery.handoff import is_host
from fastbuf.arrays import Array, as_array
from fastbuf.backends.cuda.graphs import CupyGraphs, TorchGraphs
from fastbuf.nesting import map_leaves
from fastbuf.readable import Boundary
from fastbuf.samplers import Decay, Distinct, PerEnv, Recent
from fastbuf.terms import Terms

# Arrays or batches, each with its description.
Results = Iterable[tuple[str, object]]

_STEPS = 40
_REPLAYS = 30
_BOUNDARIES: tuple[Boundary, ...] = ("inside", "pad", "cross")
# At alpha 1 no draw depends on `pow`, which a GPU may round differently.
_BY_PRIORITY = Prioritized(alpha=1.0, beta_increment=0.01)
_BY_HELD = Prioritized(alpha=1.0, normalize="buffer", initial="held")

CASES: dict[str, dict[str, Any]] = {
    "uniform, 3 envs": {"capacity": 50, "num_envs": 3, "obs": Field((17,))},
    "prioritized, 5-step, 70 envs": {
        "capacity": 999,
        "num_envs": 70,
        "obs": Field((3,), "float16"),
        "n_step": 5,
        "priority": _BY_PRIORITY,
    },
    "prioritized, 1,100 envs": {  # more than one block plans their adds
        "capacity": 10_000,
        "num_envs": 1100,
        "obs": Field((2,)),
        "priority": _BY_PRIORITY,
    },
    "frame stacks, 3-step, held priorities": {
        "capacity": 100,
        "num_envs": 4,
        "obs": Field((4, 20, 21), "uint8"),
        "frame_stack": 4,
        "n_step": 3,
        "priority": _BY_HELD,
    },
    "terms as float16": {
        "capacity": 100,
        "num_envs": 4,
        "obs": Field((9,)),
        "frame_stack": Terms([1, 1, 1], [5, 1, 3]),
        "store_as": "float16",
    },
}


def versions(backend: str) -> list[str]:
    """Lines for a bug report."""
    lines = [f"fastbuf {fastbuf.__version__}", f"Python {platform.python_version()} on {platform.platform()}"]
    for name in ("numpy", "numba", "torch"):
        try:
            lines.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            lines.append(f"{name} is not installed")
    if backend == "cupy":
        try:
            cupy = import_module("cupy")
            lines.append(f"cupy {cupy.__version__}")
            runtime = cupy.cuda.runtime
            lines.append(f"CUDA driver {runtime.driverGetVersion()}, runtime {runtime.runtimeGetVersion()}")
            for index in range(runtime.getDeviceCount()):
                gpu = runtime.getDeviceProperties(index)
                lines.append(f"cuda:{index} {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}")
        except (ImportError, RuntimeError) as error:
            lines.append(f"no GPU: {error}")
    return lines


def differences(case: str, backend: str, output: str, device: str | None) -> Iterator[str]:
    """Describe each result of a case that is not the CPU's. Half of the inputs are the backend's arrays.

    If `replays` says so, the calls are followed by replays of a CUDA graph.
    """
    options = {**CASES[case], "seed": 7}
    shared = (options.pop("capacity"), options.pop("obs"), Field((2,), "int64"))
    reference = ReplayBuffer(*shared, **options, output="numpy")
    buffer = ReplayBuffer(*shared, **options, backend=backend, output=output, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastbuf.BufferWarning)
        yield from _compare(_results(reference, np.asarray), _results(buffer, _mover(buffer)))
        if replays(backend, output, device):
            with import_module("cupy").cuda.Device(buffer.ids().device.id):
                graphs = TorchGraphs() if output == "torch" else CupyGraphs()
                yield from _compare(_replayed(reference, None), _replayed(buffer, graphs))
    buffer.check()


def replays(backend: str, output: str, device: str | None) -> bool:
    """Whether a graph can capture the calls of such a buffer."""
    return backend == "cupy" and output in ("torch", "cupy") and not is_host(device)


def _compare(references: Results, results: Results) -> Iterator[str]:
    for (name, expected), (_, actual) in zip(_by_field(references), _by_field(results), strict=True):
        if not _agree(name, as_array(name, expected), as_array(name, actual)):
            yield f"{name} differs from the CPU's"


def _by_field(results: Results) -> Results:
    for what, result in results:
        if isinstance(result, Batch):
            yield from ((f"{name} in {what}", values) for name, values in result.items())
        else:
            yield what, result


def _mover(buffer: ReplayBuffer) -> Callable[[Array], object]:
    if buffer.backend != "cupy":
        return np.asarray
    cupy = import_module("cupy")

    def move(array: Array) -> object:
        with cupy.cuda.Device(buffer.ids().device.id):
            return cupy.asarray(array)

    return move


def _agree(name: str, expected: Array, actual: Array) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if name.startswith("weight"):
        return bool(np.allclose(expected, actual, rtol=1e-6, atol=0))
    if name.startswith("return_to_go"):  # which may be summed in any order
        return bool(np.allclose(expected, actual, rtol=1e-6, atol=1e-9))
    return expected.tobytes() == actual.tobytes()


def _steps(buffer: ReplayBuffer, rng: np.random.Generator) -> Iterator[tuple[Array, ...]]:
    """Endless arguments of `add`, and last a `where`."""
    envs, field = buffer.num_envs or 1, buffer.fields["obs"]

    def noise() -> Array:
        return rng.integers(0, 200, (envs, *field.shape)).astype(field.dtype)

    obs = noise()
    while True:
        next_obs = np.concatenate([obs[:, 1:], noise()[:, :1]], axis=1)
        ended, where = rng.random((2, envs)) < 0.08, rng.random(envs) < 0.9
        yield obs, rng.integers(-9, 9, (envs, 2)), rng.normal(size=envs), next_obs, *ended, where
        obs = np.where(ended.any(axis=0).reshape(-1, *[1] * len(field.shape)), noise(), next_obs)


def _results(buffer: ReplayBuffer, move: Callable[[Array], object]) -> Results:
    rng = np.random.default_rng(0)
    for step, given in enumerate(islice(_steps(buffer, rng), _STEPS)):
        *arguments, mask = map_leaves(move, given) if step % 2 else given
        yield f"the ids of add {step}", buffer.add(*arguments, where=mask)
        batch = buffer.sample(64)
        yield f"batch {step}", batch
        if buffer.priority:
            buffer.update_priorities(batch.ids, move(rng.normal(size=64).astype(np.float32)))
            yield f"the priorities after update {step}", buffer.priorities(buffer.ids())
        if step % 3 == 2:
            boundary = _BOUNDARIES[step // 3 % 3]
            yield f"{boundary} sequences {step}", buffer.sample_sequences(16, 2, boundary=boundary)
        if step % 13 == 12:
            yield from _other_reads(buffer, step)
        if step % 8 == 0:
            buffer.update(batch.ids, reward=move(rng.normal(size=64)))


def _other_reads(buffer: ReplayBuffer, step: int) -> Results:
    """Every other way to choose and to gather. They need a few steps of each env."""

    def own_sampler(*given: Any) -> object:
        return Recent(20, ignore_priorities=True)(*given)

    for what, batch in _capturable_reads(buffer, _mix_of(buffer)).items():
        yield f"{what} {step}", batch
    yield f"a sampler of one's own {step}", buffer.sample(16, sampler=own_sampler, fields=["action"])
    yield f"episodes {step}", buffer.sample_episodes(2, replace=True)
    yield f"the starts after step {step}", buffer.starts(3)
    yield f"the timesteps after step {step}", buffer.column("timestep")


def _mix_of(buffer: ReplayBuffer) -> Mix:
    return Mix([(buffer, 1), (buffer, 2, Recent(9, ignore_priorities=True))])


def _capturable_reads(buffer: ReplayBuffer, mix: Mix) -> dict[str, Batch]:
    rows = buffer.sample((2, 8), fields=["reward", "timestep", "return_to_go"], n_step=2)
    options: dict[str, Any] = {"boundary": "edge", "before": 2, "last_obs": True, "time_major": True}
    distinct, per_env = Distinct(ignore_priorities=True), PerEnv(ignore_priorities=True)
    return {
        "minibatches": rows,
        "history": buffer.get_sequences(rows.ids, 3, fields={"obs": 2, "action": None}, **options),
        "goals": Goals(buffer, current=0.2, future=0.5, random=0.3).sample(16, fields=[]),
        "Recent": buffer.sample(16, sampler=Recent(20, ignore_priorities=True), fields=["action"]),
        "Decay": buffer.sample_sequences(
            16, 2, before=1, sampler=Decay(30, ignore_priorities=True), fields={"obs": [1, -1]}
        ),
        "Distinct": buffer.sample((2, 8), sampler=distinct, fields=["action"]),
        "distinct starts": buffer.sample_sequences(4, 2, sampler=distinct, fields=["action"]),
        "absorbed starts": buffer.sample_sequences(16, 3, boundary="absorb", stride=2, fields=["action"]),
        "PerEnv": buffer.sample(buffer.num_envs or 1, sampler=per_env, fields=["env_id"]),
        "mix": mix.sample((2, 6)),
    }


def _replayed(buffer: ReplayBuffer, graphs: CupyGraphs | TorchGraphs | None) -> Results:
    """The results of a training step: replayed by `graphs`, or without them called."""

    def train(*inputs: Any) -> dict[str, object]:
        *arguments, mask, errors = inputs
        ids = buffer.add(*arguments, where=mask)
        batch = buffer.sample(len(errors))
        if buffer.priority:
            buffer.update_priorities(batch.ids, errors)
        results = {"the ids of the add": ids, "the batch": batch, "sequences": buffer.sample_sequences(16, 2)}
        return dict(_by_field((results | _capturable_reads(buffer, mix)).items()))

    rng, mix = np.random.default_rng(1), _mix_of(buffer)
    turns = ((*step, rng.normal(size=64)) for step in _steps(buffer, rng))
    train(*(first := next(turns)))
    if graphs:
        buffer.prepare_capture(pool="worst")
        arrays = [graphs.put(values) for values in first]
        replay, results = graphs.capture(lambda: train(*arrays))
    for turn, given in enumerate(islice(turns, _REPLAYS)):
        if graphs:
            for array, values in zip(arrays, given, strict=True):
                graphs.refill(array, values)
            replay()
        else:
            results = train(*given)
        yield from ((f"{name} of replay {turn}", values) for name, values in results.items())
    yield "the length after the replays", np.array(len(buffer))
    yield "the rows held after the replays", buffer.get(buffer.ids())
    if buffer.priority:
        yield "beta after the replays", np.array(buffer.beta)
        yield "the priorities after the replays", buffer.priorities(buffer.ids())
