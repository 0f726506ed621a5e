"""`store_as`: rounding is the only change."""

from itertools import islice

import numpy as np
import pytest
from model import to_bfloat16
from support import assert_same, held, host, listed, make_replay, stacked_steps

import fastbuf
from fastbuf import Field, Hindsight, Mix

ROUNDED = {"float16": lambda values: values.astype(np.float16).astype(np.float32), "bfloat16": to_bfloat16}
# The largest float32 that stays finite.
LARGEST = {
    "float16": np.nextafter(np.float32(65520), np.float32(0)),
    "bfloat16": np.float32(2.0**128 - 2.0**119 - 2.0**104),
}

pytestmark = pytest.mark.parametrize("half", ROUNDED)


def placed(values, backend, request):
    return request.getfixturevalue("cupy").asarray(values) if backend == "cupy" else values


def stored(buffer, values):
    buffer.add(values, 0, 0, values.copy(), True)
    buffer.check()
    return held(buffer)["obs"][-1]


def test_every_value_and_every_tie_rounds_to_nearest_even(backend, half, request):
    bits = np.arange(2**16, dtype=np.uint32)
    exact = (
        bits.astype(np.uint16).view(np.float16).astype(np.float32)
        if half == "float16"
        else (bits << 16).view(np.float32)
    )
    exact = np.sort(exact[np.isfinite(exact)])
    ties = (exact[1:] / np.float64(2) + exact[:-1] / np.float64(2)).astype(np.float32)
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    odd = np.array([np.inf, -np.inf, np.nan, 1e-45, -1e-30, LARGEST[half], -LARGEST[half], 0.1], np.float32)
    values = np.concatenate([odd, exact, ties, *near, odd])
    buffer = make_replay(backend, 2, Field(values.shape), store_as=half)
    assert_same(stored(buffer, placed(values, backend, request)), ROUNDED[half](values))


@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "int64", "uint8", "bool"])
def test_other_inputs_become_float32_first(backend, half, dtype, request):
    # In one rounding, the first two would go up.
    values = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40, 0, 255, 2049]).astype(dtype)
    buffer = make_replay(backend, 2, Field((5,)), store_as=half)
    for given in (placed(values, backend, request), values.tolist()):
        assert_same(stored(buffer, given), ROUNDED[half](values.astype(np.float32)))


@pytest.mark.parametrize("size", [1, 40, 600_000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_that_would_become_infinite_is_refused(backend, half, size, dtype):
    buffer = make_replay(backend, 4, Field((size,)), store_as=half, num_envs=2)
    obs = np.ones((2, size), dtype)
    for bad in (np.nextafter(LARGEST[half], np.float32(np.inf)), -np.finfo(dtype).max):
        (next_obs := obs.copy())[1, size // 3] = bad
        with pytest.raises(ValueError, match=f"next_obs is stored as {half}, which cannot hold .* infinite"):
            buffer.add(obs, [0, 0], [0, 0], next_obs, False)
    assert len(buffer) == 0
    assert listed(buffer.add(obs, [0, 0], [0, 0], next_obs, False, where=[True, False])) == [0, -1]


@pytest.mark.cuda
def test_a_gpu_skips_such_a_row_and_reports_it(cupy, half):
    buffer = make_replay("cupy", 4, Field(), store_as=half, num_envs=2)
    obs = cupy.asarray(np.array([1, np.nextafter(LARGEST[half], np.float32(np.inf))], np.float32))
    with pytest.raises(ValueError, match=f"{half} cannot hold"):
        [buffer.add(obs, [0, 0], [0, 0], [2, 2], False), buffer.check()]
    assert listed(buffer.column("obs")) == [1]


def test_steps_continue_if_they_are_equal_after_rounding(backend, half):
    buffer = make_replay(backend, store_as=half, n_step=3)
    for obs, next_obs in [(0, 1), (1 + 2.0**-13, 2), (2.25, 3)]:
        buffer.add(obs, 0, 0, next_obs, False)
    assert listed(held(buffer)["steps"]) == [2, 1, 1]


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize(
    "options", [{}, {"frame_stack": 2}, {"frame_stack": 2, "frame_axis": -1}, {"compress": True}]
)
def test_batches_equal_those_of_rounded_inputs(backend, half, options, tmp_path):
    if options.get("compress"):
        pytest.importorskip("lz4")
        backend = "numba"
    shape = (2, 602) if options else (2, 3)
    obs = {"state": Field(shape), "count": Field(shape, "int16")}
    buffer, twin = (
        make_replay(backend, 21, obs, num_envs=3, store_as=each, **options) for each in (half, None)
    )
    for step in islice(stacked_steps(3, shape), 11):
        for each, change in ((buffer, np.asarray), (twin, ROUNDED[half])):
            both = [
                {"state": change(side), "count": (side * 9).astype(np.int16)} for side in (step[0], step[3])
            ]
            each.add(both[0], *step[1:3], both[1], step[4])
    buffer.save(tmp_path / "buffer.npz")
    assert buffer.fields == twin.fields
    assert_same(held(fastbuf.load(tmp_path / "buffer.npz", backend=backend)), held(twin))
    for read in (
        lambda each: each.sample(7, out=each.sample(7)),
        lambda each: each.sample_sequences(3, 3, boundary="pad", last_obs=True),
        lambda each: each.get([-1, 30], pad=True),
        lambda each: fastbuf.Goals(each).sample(5),
        lambda each: Mix([(each, 1), (each, 1)]).sample(5),
        lambda each: held(each.subset(each.episodes().first_id[:2]), n_step=3),
    ):
        assert_same(read(buffer), host(read(twin)))


def test_only_the_named_leaves_of_the_observation_are_rounded(backend, half, torch):
    obs = {"policy": Field((1000,)), "critic": Field((1000,), default=0.1)}
    buffer = make_replay(
        backend, 1000, obs, Field(), store_as={"critic": getattr(torch, half)}, output="torch"
    )
    buffer.add({"policy": np.full(1000, 0.1)}, 0.1, 0.1, {"policy": torch.full((1000,), 0.1)}, False)
    batch, tenth = host(buffer.sample(1)), np.full((1, 1000), 0.1, np.float32)
    assert_same(batch["next_obs"], {"policy": tenth, "critic": ROUNDED[half](tenth)})
    assert batch["action"] == batch["reward"] == tenth[0, 0]
    assert 6e6 < buffer.nbytes < 7e6  # and not 8e6
    assert "store_as" not in repr(make_replay(backend, 1, buffer.fields["obs"]))


def test_what_cannot_be_rounded_is_refused(half):
    with pytest.raises(ValueError, match="rounds float32 leaves, but obs is uint8"):
        make_replay("numba", obs=Field((), "uint8"), store_as=half)
    with pytest.raises(ValueError, match="must be 'float16' or 'bfloat16'"):
        make_replay("numba", store_as="int8")
    with pytest.raises(ValueError, match="the default of obs is stored as"):
        make_replay("numba", obs=Field(default=3.4e38), store_as=half)
    goals = dict.fromkeys(["observation", "achieved_goal", "desired_goal"], Field((2,)))
    with pytest.raises(ValueError, match="would judge rounded goals"):
        Hindsight(make_replay("numba", obs=goals, store_as=half), lambda a, b: a[:, 0])
