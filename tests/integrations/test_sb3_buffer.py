"""The buffer for Stable-Baselines3, called directly and compared with SB3's own."""

import copy
import importlib
import pickle
import sys
from itertools import islice

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, held, host, listed

import fastbuf

torch = pytest.importorskip("torch")
stock = pytest.importorskip("stable_baselines3.common.buffers")
ReplayBuffer = importlib.import_module("fastbuf.integrations.sb3").ReplayBuffer
pytestmark = pytest.mark.with_torch

VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(5)
SPACES = {
    "vector": (VECTOR, spaces.Box(-1, 1, (2,))),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(99, start=-9), CHOICE),
    "multi_discrete": (spaces.MultiDiscrete([9, 99]), spaces.MultiDiscrete([3, 4])),
    "multi_binary": (spaces.MultiBinary([4, 5]), spaces.MultiBinary(3)),
    "dict": (spaces.Dict(image=spaces.Box(0, 255, (3, 4, 4), np.uint8), cell=CHOICE, x=VECTOR), CHOICE),
}
ROWS = 12


def play(obs_space, action_space, envs):
    """Yield the arguments of `add` as an algorithm passes them. Episodes end both ways, out of step."""

    def draw(space):
        if isinstance(space, spaces.Dict):
            return {key: draw(part) for key, part in space.items()}
        return np.array([space.sample() for _ in range(envs)])

    def restarted(obs, fresh, done):
        if isinstance(obs, dict):
            return {key: restarted(obs[key], fresh[key], done) for key in obs}
        return np.where(done.reshape(-1, *[1] * (obs.ndim - 1)), fresh, obs)

    obs_space.seed(0), action_space.seed(1)
    rng, obs = np.random.default_rng(0), draw(obs_space)
    for step in range(10**6):
        phase = (step + 3 * np.arange(envs)) % 11
        next_obs, done = draw(obs_space), np.isin(phase, (4, 5, 9))
        infos = [{"TimeLimit.truncated": True} if at == 9 else {} for at in phase]
        yield obs, next_obs, draw(action_space), rng.normal(size=envs), done, infos
        obs = restarted(next_obs, draw(obs_space), done)


def filled(cls, steps, kind="vector", envs=2, **options):
    buffer = cls(ROWS * envs + envs - 1, *SPACES[kind], "cpu", envs, **options)
    for step in islice(play(*SPACES[kind], envs), steps):
        buffer.add(*copy.deepcopy(step))  # SB3's Dict buffer reshapes its arguments in place
    return buffer


def everything(buffer, env=None):
    """Each position many times, from the same envs in any buffer."""
    np.random.seed(0)  # noqa: NPY002 (SB3 draws from the global generator)
    return buffer._get_samples(np.arange(16 * buffer.size()) % buffer.size(), env)


def assert_same_samples(ours, theirs):
    assert type(ours) is type(theirs)
    assert_same(ours[:4], theirs[:4])
    if theirs.discounts is None:
        assert ours.discounts is None
        assert_same(ours.rewards, theirs.rewards)
    else:  # SB3 sums in float32
        torch.testing.assert_close(ours[4:], theirs[4:])


@pytest.mark.parametrize(("steps", "envs"), [(7, 1), (31, 3)])
@pytest.mark.parametrize("kind", SPACES)
def test_samples_equal_those_of_sb3(backend, kind, steps, envs):
    theirs = filled(stock.DictReplayBuffer if kind == "dict" else stock.ReplayBuffer, steps, kind, envs)
    ours = filled(ReplayBuffer, steps, kind, envs, backend=backend)
    assert_same_samples(everything(ours), everything(theirs))
    for name in ("pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim", "device"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.size() == theirs.size()


@pytest.mark.parametrize("handle", [True, False])
@pytest.mark.parametrize("n_steps", [1, 4])
def test_n_step_samples_equal_those_of_sb3(backend, n_steps, handle):
    options = {"n_steps": n_steps, "gamma": 0.9, "handle_timeout_termination": handle}
    ours = filled(ReplayBuffer, 31, backend=backend, **options)
    assert_same_samples(everything(ours), everything(filled(stock.NStepReplayBuffer, 31, **options)))


def test_n_step_returns_of_dict_observations_equal_those_of_a_key_alone():
    ours = filled(ReplayBuffer, 31, "dict", n_steps=3)
    theirs = stock.NStepReplayBuffer(2 * ROWS, VECTOR, CHOICE, "cpu", n_envs=2, n_steps=3)
    for obs, next_obs, *rest in islice(play(*SPACES["dict"], 2), 31):
        theirs.add(obs["x"], next_obs["x"], *rest)
    got, expected = everything(ours), everything(theirs)
    got = got._replace(observations=got.observations["x"], next_observations=got.next_observations["x"])
    assert_same_samples(type(expected)(*got), expected)


def normalizer(obs_space, **options):
    """A VecNormalize whose statistics are far from the data's, so that it clips."""
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = gymnasium.Env()
    env.observation_space, env.action_space = obs_space, CHOICE
    env = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.5, clip_reward=1.0, **options)
    env.ret_rms.var = np.float64(0.25)
    if env.norm_obs:
        statistics = env.obs_rms["x"] if isinstance(env.obs_rms, dict) else env.obs_rms
        statistics.mean, statistics.var = statistics.mean + 0.3, statistics.var / 3
    return env


@pytest.mark.parametrize(
    ("kind", "cls", "options", "normalizing"),
    [
        ("float64", stock.ReplayBuffer, {}, {}),
        ("dict", stock.DictReplayBuffer, {}, {"norm_obs_keys": ["x"]}),
        ("vector", stock.NStepReplayBuffer, {"n_steps": 4}, {}),
        ("vector", stock.NStepReplayBuffer, {"n_steps": 4}, {"norm_reward": False}),
        ("discrete", stock.NStepReplayBuffer, {"n_steps": 2}, {"norm_obs": False}),
    ],
)
def test_vec_normalize_clips_each_reward_as_in_sb3(backend, kind, cls, options, normalizing):
    env = normalizer(SPACES[kind][0], **normalizing)
    ours = filled(ReplayBuffer, 31, kind, backend=backend, **options)
    assert_same_samples(everything(ours, env), everything(filled(cls, 31, kind, **options), env))
    if env.norm_reward:  # one clipped reward is at most 1, and only a sum of them is more
        assert (ours.sample(200, env).rewards.abs().max() > 1) == bool(options)


def test_sample_draws_every_step_and_nothing_else():
    buffer = filled(ReplayBuffer, 31, seed=0)

    def rows(samples):
        return {tuple(row) for row in listed(torch.cat(samples[:5], 1))}

    drawn = rows(buffer.sample(1000))
    assert len(drawn) == 2 * ROWS
    assert drawn == rows(everything(filled(stock.ReplayBuffer, 31)))


def test_samples_are_the_callers_own():
    buffer = filled(ReplayBuffer, 31, n_steps=2)
    first = buffer.sample(8)
    kept = copy.deepcopy(first)
    for _ in range(10):
        buffer.sample(8).observations.zero_()
    assert_same(first, kept)
    assert buffer.sample(99).observations.all()


def test_the_seed_comes_from_numpy_unless_it_is_given():
    def drawn(global_seed, **options):
        np.random.seed(global_seed)  # noqa: NPY002
        return listed(filled(ReplayBuffer, 12, **options).sample(20).rewards)

    assert drawn(0) == drawn(0) != drawn(1)
    assert drawn(0, seed=5) == drawn(1, seed=5) != drawn(0, seed=6)


def test_nothing_is_allocated_before_the_first_step():
    huge = spaces.Box(0, 255, (4, 840, 840), np.uint8)
    buffer = pickle.loads(pickle.dumps(ReplayBuffer(10**9, huge, CHOICE, "cpu")))
    buffer.reset(), buffer.end_episodes()
    assert (buffer.size(), buffer.pos, buffer.full) == (0, 0, False)
    with pytest.raises(fastbuf.EmptyBufferError):
        buffer.sample(1)
    with pytest.raises(MemoryError, match="frame_stack"):
        buffer.add(*next(play(huge, CHOICE, 1)))


def test_reset_starts_the_ring_again():
    ours, theirs = (filled(cls, 17, n_steps=3) for cls in (ReplayBuffer, stock.NStepReplayBuffer))
    ours.reset(), theirs.reset()
    assert (ours.size(), ours.pos, ours.full) == (0, 0, False)
    with pytest.raises(fastbuf.EmptyBufferError):
        ours.sample(1)
    for step in islice(play(*SPACES["vector"], 2), 3, 8):
        ours.add(*step), theirs.add(*step)
    assert_same_samples(everything(ours), everything(theirs))
    for position in (5, ROWS):
        with pytest.raises(IndexError, match="below 5"):
            ours._get_samples(np.array([position]))


@pytest.mark.parametrize("kind", ["vector", "dict"])
def test_extend_adds_step_by_step(kind):
    obs, next_obs, *rest = zip(*islice(play(*SPACES[kind], 2), 15), strict=True)
    if kind == "dict":  # one as a dict of arrays, and the other as a list of dicts
        obs = {key: np.stack([step[key] for step in obs]) for key in obs[0]}
    buffer = filled(ReplayBuffer, 0, kind)
    with pytest.raises(ValueError, match=r"\[14, 15\] steps"):
        buffer.extend(obs, next_obs[1:], *rest)
    buffer.extend(obs, next_obs, *rest)
    assert buffer.pos == 3
    assert_same_samples(everything(buffer), everything(filled(ReplayBuffer, 15, kind)))


def test_flags_may_be_floats_or_lists_and_a_refused_step_is_not_counted():
    buffer = ReplayBuffer(8, CHOICE, CHOICE, "cpu", n_envs=2)
    infos = [{"TimeLimit.truncated": np.True_}, {"TimeLimit.truncated": False}]
    buffer.add([0, 1], [1, 2], [0, 0], [0, 0], np.ones((2, 1), np.float32), infos)
    buffer.add([0, 1], [1, 2], [0, 0], [0, 0], [True, False], infos)
    with pytest.raises(ValueError, match="obs has shape"):
        buffer.add([0, 1, 2], [1, 2], [0, 0], [0, 0], [True, False], infos)
    steps = held(buffer.storage)
    assert (listed(steps["terminated"]), listed(steps["truncated"])) == ([0, 1, 0, 0], [1, 0, 1, 0])
    assert buffer.size() == 2


@pytest.mark.parametrize(
    ("done", "infos", "words"),
    [
        ([True], [{"TimeLimit.truncated": True}, {}], r"done has shape \(1,\)"),
        ([True, False], [{"TimeLimit.truncated": True}], r"infos has shape \(1,\)"),
        ([True, False], {"lives": np.zeros(2)}, "a dict for each env"),
        ([True, False], None, "a dict for each env"),
    ],
)
def test_endings_that_do_not_match_the_envs_are_refused(done, infos, words):
    buffer = ReplayBuffer(8, CHOICE, CHOICE, "cpu", n_envs=2)
    with pytest.raises((TypeError, ValueError), match=words):
        buffer.add([0, 1], [1, 2], [0, 0], [0, 0], done, infos)
    assert buffer.size() == 0


def test_transposed_images_are_stored_as_given_even_if_their_memory_is_reused():
    buffer = ReplayBuffer(8, spaces.Dict(image=spaces.Box(0, 255, (2, 3, 3), np.uint8)), CHOICE, "cpu")
    memory, given = np.zeros((2, 1, 3, 3, 2), np.uint8), []
    obs, next_obs = memory.transpose(0, 1, 4, 2, 3)
    for step in range(6):
        memory[0] = memory[1]
        memory[0, 0, 2, 1, 0] += step % 2  # every other obs differs from the last next_obs in one byte
        memory[1] = step + np.arange(18).reshape(3, 3, 2)
        buffer.add({"image": obs}, {"image": next_obs}, [0], [0], [False], [{}])
        given.append(np.concatenate([obs, next_obs]))
    steps = held(buffer.storage)
    assert_same(np.stack([steps["obs"]["image"], steps["next_obs"]["image"]], 1), np.array(given))


def test_n_steps_and_gamma_can_be_assigned():
    buffer = filled(ReplayBuffer, 31)
    buffer.n_steps, buffer.gamma = 3, 0.5
    assert (buffer.n_steps, buffer.gamma) == (3, 0.5)
    theirs = filled(stock.NStepReplayBuffer, 31, n_steps=3, gamma=0.5)
    assert_same_samples(everything(buffer), everything(theirs))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_goes_on_as_the_original_does(backend, clone):
    buffer = filled(ReplayBuffer, 14, "dict", n_steps=3, backend=backend)
    twin = clone(buffer)
    for step in islice(play(*SPACES["dict"], 2), 14, 17):
        buffer.add(*step), twin.add(*step)
    assert (twin.pos, twin.storage.backend) == (5, backend)
    assert_same(twin.sample(50), buffer.sample(50))


def test_an_assigned_device_gets_the_next_samples():
    buffer = filled(ReplayBuffer, 5, "dict", n_steps=2, priority=fastbuf.Prioritized())
    buffer.device = torch.device("meta")
    (obs, action, next_obs, *columns), weights, _ = buffer.sample_weighted(4)
    tensors = [*obs.values(), *next_obs.values(), action, *columns, weights]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def test_a_cupy_buffer_of_a_gpu_model_serves_a_cpu_model(cupy):
    buffer = ReplayBuffer(24, *SPACES["vector"], "cuda", 2, n_steps=3, backend="cupy", seed=0)
    for step in islice(play(*SPACES["vector"], 2), 31):
        buffer.add(*step)
    assert (buffer.storage.device, buffer.storage.output) == ("cuda:0", "torch")
    buffer.device = torch.device("cpu")
    assert_same_samples(buffer.sample(32), filled(ReplayBuffer, 31, n_steps=3, seed=0).sample(32))


def test_weighted_samples_follow_their_priorities(backend):
    priority = fastbuf.Prioritized(alpha=1, beta=1, eps=0)
    buffer = filled(ReplayBuffer, 3, priority=priority, backend=backend, seed=0)
    buffer.update_priorities(np.arange(6), torch.tensor([[0.0], [-4], [0], [0], [1], [0]]))
    samples, weights, ids = buffer.sample_weighted(200)
    assert set(listed(ids)) == {1, 4}
    assert 140 < listed(ids).count(1) < 180
    assert_same(weights, np.where(host(ids) == 1, 0.25, 1).astype(np.float32)[:, None])
    assert_same(samples.observations, buffer.storage.get(ids).obs)
    assert buffer.sample_weighted(20, beta=0).weights.eq(1).all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"optimize_memory_usage": True}, ValueError, "stored once anyway"),
        ({"n_steps": 0}, ValueError, "n_steps"),
        ({"gamma": 1.5}, ValueError, "gamma"),
        ({"frame_stack": 2}, ValueError, "leading axis"),
        ({"backend": "cuda"}, ValueError, "'numba' or 'cupy'"),
        ({"priority": 0.6}, TypeError, "Prioritized"),
        ({"handle_timeout_termination": "no"}, TypeError, "True or False"),
        ({"n_sampled_goal": 4}, TypeError, "n_sampled_goal"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        ReplayBuffer(8, VECTOR, CHOICE, **options)


def test_nested_spaces_are_refused_as_by_sb3():
    with pytest.raises(NotImplementedError, match="Nested"):
        ReplayBuffer(8, spaces.Dict(outer=spaces.Dict(inner=CHOICE)), CHOICE)


def test_the_arrays_of_sb3_can_be_neither_read_nor_assigned():
    buffer = filled(ReplayBuffer, 3)
    with pytest.raises(AttributeError, match=r"storage\.to_dict"):
        buffer.observations[0]
    with pytest.raises(AttributeError, match=r"storage\.update"):
        buffer.rewards = np.zeros((ROWS, 2))
    with pytest.raises(AttributeError):
        buffer.pos = 0


def test_without_sb3_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.buffers", None)
    monkeypatch.delitem(sys.modules, "fastbuf.integrations.sb3")
    with pytest.raises(ImportError, match=r"Stable-Baselines3 2\.7"):
        importlib.import_module("fastbuf.integrations.sb3")


@pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")
@pytest.mark.parametrize(
    ("kind", "steps", "options", "capacity"),
    [
        ("dict", 31, {}, None),
        ("float64", 7, {"handle_timeout_termination": False}, None),
        ("discrete", 31, {}, 5),
        ("vector", 0, {}, None),
    ],
)
def test_load_dataset_reads_it_as_it_reads_sb3(backend, monkeypatch, kind, steps, options, capacity):
    monkeypatch.setattr("fastbuf.offline.columns.CHUNK_BYTES", 700)
    ours = filled(ReplayBuffer, steps, kind, n_steps=3, backend=backend, **options)
    theirs = filled(stock.DictReplayBuffer if kind == "dict" else stock.ReplayBuffer, steps, kind, **options)
    got, expected = (fastbuf.load_dataset(source, capacity=capacity, n_step=2) for source in (ours, theirs))
    assert_same(held(got), held(expected))
    assert str(got.dataset_report) == str(expected.dataset_report)


def test_load_dataset_keeps_a_reset_that_left_no_trace():
    buffer = ReplayBuffer(8, CHOICE, CHOICE, "cpu")
    for step in range(4):
        buffer.add([0], [0], [0], [1], [False], [{}])
        if step == 1:
            buffer.end_episodes()
    assert listed(held(fastbuf.load_dataset(buffer, n_step=9))["steps"]) == [2, 1, 2, 1]
