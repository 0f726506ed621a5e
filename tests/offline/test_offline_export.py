"""`ReplayBuffer.to_dict`, and the way back through `load_dataset`."""

import numpy as np
import pytest
from support import add_step, assert_same, held, listed, make_replay

from fastbuf import Field
from fastbuf.nesting import map_leaves
from fastbuf.offline import columns, load_dataset

pytestmark = pytest.mark.filterwarnings("error::fastbuf.offline.DatasetWarning")


def test_single_steps_under_d4rl_names():
    buffer = make_replay("numba", capacity=3, n_step=3)
    for obs, reward in enumerate([9, -0.0, 2, 3]):
        add_step(buffer, obs, obs + 1, reward, terminated=obs == 2, truncated=obs == 3)
    expected = {
        "observations": np.float32([1, 2, 3]),
        "actions": np.int64([0, 0, 0]),
        "rewards": np.float32([-0.0, 2, 3]),
        "next_observations": np.float32([2, 3, 4]),
        "terminals": np.array([False, True, False]),
        "timeouts": np.array([False, False, True]),
    }
    assert_same(buffer.to_dict(), expected)


def test_a_vector_buffer_has_the_same_returns_after_a_round_trip(backend, monkeypatch, tmp_path):
    """Observations often repeat, so that the bytes alone do not show where episodes end."""
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1000)
    rng = np.random.default_rng(0)
    spec = {"pixels": Field((2,), "uint8"), "parts": (Field((1,), "float64"), {"a.b": Field((), "bool")})}
    extras = {"row": Field((), "int64"), "done": {"x": Field((), "float16")}}
    buffer = make_replay(backend, 50, spec, extras=extras, num_envs=3, n_step=4)

    def observe(values):
        return {"pixels": np.stack([values, values], 1), "parts": (values / 3, {"a.b": values})}

    now = np.zeros(3, int)
    for step in range(24):
        after, rows = rng.integers(0, 2, 3), 3 * step + np.arange(3)
        terminated, truncated = rng.random((2, 3)) < 0.08
        transition = (observe(now), rows, rng.random(3), observe(after), terminated, truncated)
        buffer.add(*transition, row=rows, done={"x": rows})
        now = np.where(rng.random(3) < 0.1, 1 - after, after)
        if step % 5 == 0:
            buffer.end_episode([step % 3])

    exported = buffer.to_dict()
    np.savez(tmp_path / "data.npz", **exported)
    loaded = load_dataset(tmp_path / "data.npz", backend=backend, output="numpy", n_step=4, gamma=0.5)
    assert_same(loaded.to_dict(), exported)
    got = held(loaded)
    assert listed(got["row"]) == sorted(range(22, 72), key=lambda row: row % 3)
    expected = map_leaves(lambda column: column[got["row"] - 22], held(buffer))
    assert_same(got, expected | {"ids": got["ids"]})


def test_one_env_does_not_continue_another():
    buffer = make_replay("numba", capacity=4, num_envs=2)
    for _ in range(3):
        buffer.add([0, 0], [0, 1], [1, 1], [0, 0], False)
    assert listed(buffer.to_dict()["episode_starts"]) == [True, False, True, False]
    assert listed(held(load_dataset(buffer.to_dict(), output="numpy", n_step=4))["steps"]) == [2, 1, 2, 1]


def test_keys_that_cannot_be_names_stay_in_a_dict():
    buffer = make_replay("numba", obs={"arm/left": Field(), 7: Field()})
    add_step(buffer, {"arm/left": 1, 7: 2}, {"arm/left": 3, 7: 4})
    got = held(load_dataset(buffer.to_dict(), output="numpy"))["next_obs"]
    assert map_leaves(listed, got) == {"arm/left": [3], 7: [4]}


def test_an_empty_buffer_keeps_its_fields():
    buffer = make_replay("numba", obs=Field((2, 3), "uint8"), extras={"cost": Field()})
    loaded = load_dataset(buffer.to_dict(), output="numpy")
    assert (len(loaded), loaded.fields) == (0, buffer.fields)


@pytest.mark.usefixtures("torch")
def test_a_torch_buffer_gives_numpy(backend):
    buffer = make_replay(backend, output="torch")
    add_step(buffer, 1, 2)
    assert {type(column) for column in buffer.to_dict().values()} == {np.ndarray}
    assert listed(buffer.to_dict()["next_observations"]) == [2]
