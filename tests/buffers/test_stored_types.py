"""bfloat16, vectors of rewards and blocks of steps, on their way through all that surrounds a buffer."""

import pickle

import numpy as np
import pytest
from model import to_bfloat16
from ray_support import LocalBuffer
from support import assert_same, held, host, listed, make_buffer, make_replay
from videos import frames_of

import fastbuf
from fastbuf import Field, Goals, Hindsight, Mix
from fastbuf.parallel import Inbox

HALF = Field((3,), "bfloat16")


def awkward_floats():
    """Ties to both sides, their neighbours, subnormals and the ends of the range."""
    upper = np.array([0, 1, 2, 0x7F, 0x80, 0x3F80, 0x3F81, 0x7F7E, 0x7F7F], np.uint32) << 16
    bits = upper[:, None] + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = bits[bits < 0x7F7F8000]  # the rest would overflow, and are refused
    values = np.append(bits.view(np.float32), np.float32([np.inf, np.nan, 0.1]))
    return np.append(values, -values).reshape(-1, 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ">f4"])
def test_bfloat16_rounds_to_nearest_even(backend, dtype):
    values = awkward_floats()
    buffer = make_buffer(backend, len(values), {"x": HALF})
    buffer.extend(x=values.astype(dtype))
    assert_same(held(buffer)["x"], to_bfloat16(values))
    assert_same(buffer.column("x"), to_bfloat16(values))
    assert_same(Field(values.shape, "bfloat16", values).default, to_bfloat16(values))


def test_bfloat16_takes_two_bytes_in_calls_of_any_size(tmp_path):
    values = np.random.default_rng(0).integers(-256, 256, (700, 1024)).astype(np.float32)
    buffer = make_buffer("numba", 700, {"x": Field((1024,), "bfloat16")})
    ids = buffer.extend(x=values)
    assert_same(held(buffer)["x"], values)
    buffer.update(ids, x=values[::-1])
    buffer.save(tmp_path / "buffer.npz")
    loaded = fastbuf.load(tmp_path / "buffer.npz")
    assert_same(held(loaded)["x"], values[::-1])
    assert loaded.nbytes == 700 * 2048 > (tmp_path / "buffer.npz").stat().st_size - 5000
    assert "x=bfloat16[1024]" in repr(loaded)
    assert loaded.fields["x"] == Field((1024,), "bfloat16") != Field((1024,))


def of_halves(backend="numba", **options):
    buffer, obs = make_replay(backend, 8, HALF, HALF, **options), np.arange(27).reshape(9, 3) / 7
    buffer.extend(obs[:-1], -obs[:-1], np.zeros(8), obs[1:], np.arange(8) % 4 == 3)
    return buffer


READS = [
    lambda b: b.sample(5),
    lambda b: b.sample(5, out=b.sample(5)),
    lambda b: b.sample_sequences(5, 3, boundary="pad", time_major=True),
    lambda b: Goals(b).sample(5),
    lambda b: Mix([(b, 1), (b, 2)]).sample(5),
    lambda b: Mix([(b, 1), (b, 2)]).sample_sequences(5, 2),
    lambda b: b.split(0.5)[0].get([1, 2]),
]


@pytest.mark.parametrize("device", [None, "meta"])
def test_torch_gets_bfloat16(torch, device):
    ours, plain = of_halves(output="torch", device=device), of_halves()
    for read in READS:
        batch, expected = read(ours), read(plain)
        for name in {"obs", "action", "goal"} & set(batch.keys()):
            assert (batch[name].dtype, batch[name].shape) == (torch.bfloat16, expected[name].shape)
            assert device or batch[name].tolist() == expected[name].tolist()
    values = torch.from_numpy(awkward_floats()).nan_to_num(0, np.inf, -np.inf)
    buffer = make_buffer("numba", 99, {"x": Field((3,), torch.bfloat16)}, output="torch")
    for given in (values, values.bfloat16()):
        assert torch.equal(buffer.get(buffer.extend(x=given)).x, values.bfloat16())


def test_torch_gets_bfloat16_from_the_gpu(torch, cupy):
    batch = of_halves("cupy", output="torch", device="cpu").get([1, 2])
    assert (batch.obs.dtype, batch.obs.tolist()) == (torch.bfloat16, listed(of_halves().get([1, 2]).obs))
    assert of_halves("cupy", output="torch").get([1, 2]).obs.dtype == torch.bfloat16


def test_jax_gets_bfloat16(jax):
    ours, plain = of_halves(output="jax"), of_halves()
    for read in READS[:1] + READS[2:]:
        obs = read(ours).obs
        assert (obs.dtype, obs.tolist()) == (jax.numpy.bfloat16, read(plain).obs.tolist())
    assert Field((3,), jax.numpy.bfloat16) == Field((3,), obs.dtype) == HALF


def test_what_cannot_be_stored_is_refused():
    for space in (Field((2,), "int64"), Field((0,)), HALF, {"a": Field()}):
        with pytest.raises(ValueError, match="one float32 array"):
            make_replay("numba", reward_space=space)
    goals = dict.fromkeys(["achieved_goal", "desired_goal"], Field((3,)))
    with pytest.raises(ValueError, match="keep the vector as an extra"):
        Hindsight(make_replay("numba", obs=goals, reward_space=Field((2,))), np.subtract)
    with pytest.raises(ValueError, match="Declare them as float32"):
        Hindsight(make_replay("numba", obs=dict.fromkeys(goals, HALF)), np.subtract)
    with pytest.raises(ValueError, match=r"bfloat16\[3\] in part 0"):
        Mix([(make_buffer("numba", 2, {"x": spec}), 1) for spec in (HALF, Field((3,)))]).sample(2)


OPTIONS = {"frame_stack": 2, "frame_axis": -1, "reward_space": Field((2,)), "n_step": 2, "gamma": 0.5}
PIXELS = Field((32, 40, 2), "uint8")


def block(steps=5, envs=3):
    frames = frames_of((steps + 2) * envs).reshape(steps + 2, envs, 32, 40)
    stacks, t = np.stack([frames[:-1], frames[1:]], -1), np.arange(steps * envs).reshape(steps, envs)
    return stacks[:-1], t[..., None] / [1, 3, 7], t[..., None] * [1, -2], stacks[1:], t % 7 == 6


def by_steps(backend="numba", **options):
    buffer = make_replay(backend, 15, PIXELS, HALF, num_envs=3, **OPTIONS, **options)
    for step in zip(*block(), strict=True):
        buffer.add(*step)
    return buffer


def by_action(batch):
    batch = host(batch)
    return {
        name: batch[name][batch["action"][:, 0].argsort()] for name in ("obs", "action", "reward", "next_obs")
    }


def test_each_reward_is_summed(backend):
    buffer = pickle.loads(pickle.dumps(by_steps(backend)))
    assert listed(buffer.get([1, 13]).reward) == [[1 + 4 / 2, -2 - 8 / 2], [13, -26]]
    assert listed(buffer.get([0], fields=["return_to_go"]).return_to_go) == [[9, -18]]
    assert buffer.episodes().reward[0].tolist() == [9, -18]
    assert "reward=float32[2]" in repr(buffer)


def test_a_dataset_has_them_too():
    source = by_steps()
    with pytest.raises(ValueError, match="pass reward_space"):
        fastbuf.load_dataset(source.to_dict())
    loaded = fastbuf.load_dataset(source.to_dict(), action_space=HALF, output="numpy", **OPTIONS)
    assert_same(by_action(held(loaded)), by_action(held(source)))


def test_an_inbox_takes_a_block_of_them():
    buffer = make_replay("numba", 15, PIXELS, HALF, num_envs=3, **OPTIONS)
    with Inbox(buffer) as inbox, inbox.writer([0, 1, 2]) as writer:
        writer.extend(*block(), env_id=None)
        inbox.drain()
    assert_same(by_action(held(buffer)), by_action(held(by_steps())))


@pytest.mark.parametrize("output", ["numpy", pytest.param("torch", marks=pytest.mark.with_torch)])
def test_shards_take_a_block_of_them(output, tmp_path):
    pytest.importorskip(output)
    pytest.importorskip("lz4")
    options = {"num_envs": 3, "shards": 2, "compress": True, "output": output, "checkpoint_dir": tmp_path}
    with LocalBuffer(3000, PIXELS, HALF, **options, **OPTIONS) as buffer:
        writer = buffer.writer([0, 1, 2])
        writer.extend(*block(), env_id=None)
        writer.flush()
        assert buffer.stats()["nbytes"] < 3000 * 32 * 40 / 4
        buffer.save()
    with LocalBuffer.load(tmp_path, output=output) as buffer:
        batch = buffer.get(buffer.ids())
    if output == "torch":
        assert str(batch.action.dtype) == "torch.bfloat16"
        batch = batch.map(lambda x: x.float() if x.is_floating_point() else x)
    assert_same(by_action(batch), by_action(held(by_steps())))


def test_record_stores_a_vector_envs_reward_vectors():
    gym = pytest.importorskip("gymnasium")
    env = gym.wrappers.vector.TransformReward(gym.make_vec("CartPole-v1", 3), lambda r: r[:, None] * [1, -2])
    buffer = fastbuf.ReplayBuffer.from_env(env, 200, reward_space=Field((2,)), output="numpy")
    env = fastbuf.record(env, buffer)
    env.reset(seed=0)
    for _ in range(30):
        env.step(np.zeros(3, np.int64))
    assert buffer.column("terminated").any()
    assert set(map(tuple, buffer.column("reward"))) == {(1, -2)}


def test_a_block_of_records_is_linked_by_env(backend):
    buffer = make_buffer(backend, 12, {"x": Field(), "y": Field(default=7)}, num_envs=3)
    assert (
        listed(buffer.extend(x=np.arange(12).reshape(4, 3), env_id=None))
        == np.arange(12).reshape(4, 3).tolist()
    )
    assert listed(buffer.get_sequences([1], 4).x) == [[1, 4, 7, 10]]
    assert buffer.extend(x=np.zeros((0, 3)), env_id=None).shape == (0, 3)


def test_a_block_is_refused_whole(backend):
    buffer, zeros = make_replay(backend, num_envs=3), np.zeros((4, 3))
    with pytest.raises(ValueError, match=r"cannot hold 0\.5"):
        buffer.extend(zeros, np.append(zeros[1:], [[0, 0, 0.5]], 0), zeros, zeros + 1, False, env_id=None)
    with pytest.raises(ValueError, match=r"shape \(4, 2\), but \(4, 3\)"):
        buffer.extend(zeros[:, :2], zeros, zeros, zeros + 1, False, env_id=None)
    with pytest.raises(ValueError, match="num_envs="):
        make_replay(backend).extend(zeros, zeros, zeros, zeros + 1, False, env_id=None)
    assert len(buffer) == 0


@pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")
def test_a_datasets_episodes_stay_apart_when_their_observations_round_alike():
    columns = {"observations": [0.0, 1.001], "next_observations": [1.0, 2.0], "episode_starts": [True, True]}
    columns |= dict.fromkeys(["actions", "rewards", "terminals"], (0, 0))
    columns = {name: np.array(column) for name, column in columns.items()}
    buffer = fastbuf.load_dataset(columns, observation_space=Field((), "bfloat16"), output="numpy")
    assert listed(buffer.column("timestep")) == [0, 0]


def test_a_block_on_the_gpu_is_read_there(torch, to_cuda):
    buffer = make_replay("cupy", 15, PIXELS, HALF, num_envs=3, **OPTIONS)
    buffer.extend(*(to_cuda(torch.from_numpy(array)) for array in block()), env_id=None)
    assert_same(held(buffer), held(by_steps()))
