"""Stable-Baselines3's algorithms, and `PrioritizedDQN`, train on the buffer."""

import importlib
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, held, host, listed

import fastbuf
from fastbuf import Prioritized

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")
stock, vec_env = sb3.common.buffers, sb3.common.vec_env
integration = importlib.import_module("fastbuf.integrations.sb3")
ReplayBuffer, PrioritizedDQN = integration.ReplayBuffer, integration.PrioritizedDQN
pytestmark = pytest.mark.with_torch

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Noise(gym.Env):
    """Observes at random, and terminates now and then."""

    def __init__(self, obs_space, action_space):
        self.observation_space, self.action_space = obs_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = self.np_random.normal() * 3 + np.sum(action)
        return self.observation_space.sample(), reward, self.np_random.random() < 0.1, False, {}


def noise(obs_space=VECTOR, action_space=CHOICE, envs=2):
    return vec_env.DummyVecEnv([lambda: gym.wrappers.TimeLimit(Noise(obs_space, action_space), 7)] * envs)


def model_of(cls, env=None, buffer=None, policy="MlpPolicy", **options):
    small = {"buffer_size": 40, "learning_starts": 40, "batch_size": 16, "train_freq": 2}
    small |= {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    if cls is not PrioritizedDQN:
        small["replay_buffer_class"] = ReplayBuffer
    return cls(policy, env or noise(), **small | {"replay_buffer_kwargs": buffer} | options)


def weights_of(model):
    return {name: host(value).copy() for name, value in model.policy.state_dict().items()}


class DrawsAsSB3(ReplayBuffer):
    """Uses NumPy's generator as SB3's buffers do, so that two whole runs can be compared."""

    sample = stock.BaseBuffer.sample


def stacked(obs_space):
    return vec_env.VecFrameStack(noise(obs_space), 4)


MIXED = spaces.Dict(image=IMAGE, cell=CHOICE, bits=spaces.MultiBinary(2), x=spaces.Box(-1, 1, (2,), float))
TORQUE = spaces.Box(-2, 2, (2,))
RUNS = {
    "sac_normalized": (sb3.SAC, "MlpPolicy", lambda: vec_env.VecNormalize(noise(VECTOR, TORQUE)), {}),
    "td3_one_env": (sb3.TD3, "MlpPolicy", lambda: noise(spaces.MultiDiscrete([3, 4]), TORQUE, 1), {}),
    "dqn_discrete": (sb3.DQN, "MlpPolicy", lambda: noise(CHOICE), {}),
    "dqn_dict": (sb3.DQN, "MultiInputPolicy", lambda: noise(MIXED), {}),
    "dqn_stacked_images": (sb3.DQN, "CnnPolicy", lambda: stacked(IMAGE), {"frame_stack": 4}),
    "dqn_stacked_dict": (
        sb3.DQN,
        "MultiInputPolicy",
        lambda: stacked(spaces.Dict(image=IMAGE, x=VECTOR)),
        {"frame_stack": 4},
    ),
}


@pytest.mark.parametrize("run", RUNS)
def test_training_ends_with_the_same_bits_as_on_sb3s_buffer(run):
    cls, policy, make_env, options = RUNS[run]
    theirs = model_of(cls, make_env(), None, policy, replay_buffer_class=None, gamma=0.8).learn(56)
    ours = model_of(cls, make_env(), options | {"seed": 0}, policy, replay_buffer_class=DrawsAsSB3, gamma=0.8)
    untrained = weights_of(ours)
    assert_same(weights_of(ours.learn(56)), weights_of(theirs))
    assert any((untrained[name] != value).any() for name, value in weights_of(ours).items())
    stats = ours.replay_buffer.storage.stats()
    assert (stats["unshifted"], stats["breaks"]) == (0, 0)
    if "frame_stack" in options:
        assert ours.replay_buffer.storage._core.layout.row_size < 1.1 * IMAGE.sample().nbytes


def test_n_step_training_under_vec_normalize_matches_sb3():
    def env():
        return vec_env.VecNormalize(noise(VECTOR, TORQUE), clip_reward=0.3)

    theirs = model_of(sb3.SAC, env(), replay_buffer_class=None, n_steps=3, gamma=0.8).learn(56)
    ours = model_of(sb3.SAC, env(), {"n_steps": 3, "seed": 0}, replay_buffer_class=DrawsAsSB3, gamma=0.8)
    torch.testing.assert_close(ours.learn(56).policy.state_dict(), theirs.policy.state_dict())


@pytest.mark.parametrize("cls", [sb3.DQN, PrioritizedDQN])
def test_the_models_seed_fixes_the_run_on_either_backend(backend, cls):
    first, second = (model_of(cls, buffer={"backend": name}).learn(52) for name in ("numba", backend))
    assert second.replay_buffer.storage.backend == backend
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict())


@pytest.mark.parametrize("cls", [sb3.DQN, PrioritizedDQN])
def test_model_and_buffer_are_saved_and_loaded(tmp_path, cls):
    model = model_of(cls, buffer={"n_steps": 3}, gamma=0.5).learn(52)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = cls.load(tmp_path / "model", noise(), device="cpu")
    assert loaded.replay_buffer._storage is None
    assert (loaded.replay_buffer.n_steps, loaded.replay_buffer.gamma) == (3, 0.5)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same(loaded.replay_buffer.sample(64), model.replay_buffer.sample(64))
    loaded.learn(8, reset_num_timesteps=False)
    assert (loaded.replay_buffer.pos, loaded._n_updates) == (30 % 20, model._n_updates + 2)


@pytest.mark.filterwarnings("ignore:.*n_steps.*is ignored")  # SB3 says so although the kwargs have it too
def test_a_model_that_used_sb3s_buffer_can_switch(tmp_path):
    model_of(sb3.DQN, replay_buffer_class=None, n_steps=2, gamma=0.5).save(tmp_path / "model")
    plain = sb3.DQN.load(tmp_path / "model", noise(), replay_buffer_class=ReplayBuffer)
    for model in (plain, PrioritizedDQN.load(tmp_path / "model", noise())):
        storage = model.learn(44).replay_buffer.storage
        assert (storage.n_step, storage.gamma, storage.stats()["sampled"]) == (2, 0.5, 16)


class Still(Noise):
    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.mark.parametrize("cls", [sb3.DQN, PrioritizedDQN])
@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(1)])
def test_returns_stop_at_the_reset_of_a_second_learn(cls, space):
    model = model_of(cls, Still(space, CHOICE), {"n_steps": 3}).learn(4).learn(2)
    model.learn(2, reset_num_timesteps=False)
    assert listed(held(model.replay_buffer.storage)["steps"]) == [3, 3, 2, 1] * 2


class OwnAdd(ReplayBuffer):
    def add(self, *step):
        super().add(*step)


@pytest.mark.parametrize("kind", [ReplayBuffer, OwnAdd])
def test_returns_stop_where_another_env_or_model_takes_over(tmp_path, kind):
    def still():
        return Still(spaces.Discrete(1), CHOICE)

    model, other = (model_of(sb3.DQN, still(), {"n_steps": 3}, replay_buffer_class=kind) for _ in range(2))
    model.learn(2).set_env(still())
    other.replay_buffer = model.learn(2, reset_num_timesteps=False).replay_buffer
    other.learn(2).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    model.learn(2, reset_num_timesteps=False)
    assert listed(held(model.replay_buffer.storage)["steps"]) == [2, 1] * 4


def test_a_loaded_buffer_is_drawn_as_the_model_says(tmp_path):
    model_of(sb3.DQN, buffer={"n_steps": 2}, gamma=0.5).learn(40).save_replay_buffer(tmp_path / "buffer")
    for options, assigned, expected in [({"n_steps": 3}, None, 3), ({"n_steps": 3}, 4, 4), (None, None, 2)]:
        model = model_of(sb3.DQN, buffer=options, gamma=0.25).learn(2)
        model.load_replay_buffer(tmp_path / "buffer")
        if assigned:
            model.replay_buffer.n_steps = assigned
        model.train(1, 16)
        assert (model.replay_buffer.storage.n_step, model.replay_buffer.storage.gamma) == (expected, 0.25)
    model.gamma = 0.75
    model.train(1, 16)
    assert model.replay_buffer.storage.gamma == 0.75


def test_a_model_does_not_train_with_two_gammas():
    model = model_of(sb3.DQN, buffer={"gamma": 0.5}, gamma=0.5).learn(44)
    model.gamma = 0.25
    with pytest.raises(ValueError, match=r"model\.replay_buffer\.gamma = 0\.25"):
        model.train(1, 16)
    model.replay_buffer.gamma = 0.25
    model.train(1, 16)


def test_a_saved_model_whose_gamma_was_only_its_buffers_opens(tmp_path):
    model = model_of(sb3.DQN, buffer={"gamma": 0.5}, gamma=0.5).learn(44)
    model.gamma = 0.99
    model.save(tmp_path / "model")
    loaded = sb3.DQN.load(tmp_path / "model", noise()).learn(44)
    assert (loaded.gamma, loaded.replay_buffer.gamma) == (0.5, 0.5)


@pytest.mark.parametrize("change", ["extend", "clear"])
def test_positions_are_refused_once_the_storage_was_changed_directly(change):
    model = model_of(sb3.DQN, vec_env.VecNormalize(noise()), {"n_steps": 3}).learn(44)
    buffer, env = model.replay_buffer, model.get_vec_normalize_env()
    obs, zeros = np.zeros((2, 3)), np.zeros(2)
    buffer.storage.clear() if change == "clear" else buffer.storage.extend(obs, zeros, zeros, obs + 1, False)
    for read in (buffer.size, lambda: buffer.sample(4, env), lambda: buffer._get_samples([0])):
        with pytest.raises(RuntimeError, match=r"replay_buffer\.reset\(\)"):
            read()
    buffer.reset()
    assert model.learn(44).replay_buffer.pos == 2


def test_a_step_that_was_stored_before_ctrl_c_is_counted(monkeypatch):
    model, add = model_of(sb3.DQN).learn(4), fastbuf.ReplayBuffer.add

    def interrupted(*step):
        add(*step)
        raise KeyboardInterrupt

    monkeypatch.setattr(fastbuf.ReplayBuffer, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.learn(2)
    assert model.replay_buffer.size() == 3


@pytest.mark.filterwarnings("ignore:.*n_steps.*is ignored")
@pytest.mark.parametrize(
    ("cls", "options", "words"),
    [
        (sb3.DQN, {"n_steps": 3}, r"replay_buffer_kwargs=\{'n_steps': 3\}"),
        (sb3.DQN, {"n_steps": 3, "replay_buffer_class": DrawsAsSB3, "buffer": {"n_steps": 2}}, "n_steps=2"),
        (sb3.DQN, {"gamma": 0.9, "buffer": {"gamma": 0.8}}, "takes the algorithm's"),
        (sb3.DQN, {"gamma": 0.99, "buffer": {"gamma": 0.8}}, r"DQN\(\.\.\., gamma=0\.8\)"),
        (sb3.DQN, {"buffer": {"priority": Prioritized()}}, "PrioritizedDQN"),
        (sb3.DQN, {"optimize_memory_usage": True}, "Leave it out"),
        (PrioritizedDQN, {"optimize_memory_usage": True}, "Leave it out"),
        (PrioritizedDQN, {"n_steps": 3, "buffer": {"n_steps": 2}}, "Leave one of them out"),
        (PrioritizedDQN, {"gamma": 0.9, "buffer": {"gamma": 0.8}}, "takes the algorithm's"),
        (PrioritizedDQN, {"priority": Prioritized(), "buffer": {"priority": Prioritized(1)}}, "differs"),
        (PrioritizedDQN, {"priority": Prioritized(beta_increment=0.1)}, "final_beta=None"),
        (PrioritizedDQN, {"final_beta": 2}, "final_beta"),
        (PrioritizedDQN, {"replay_buffer_class": stock.ReplayBuffer}, "fastbuf's ReplayBuffer"),
        (PrioritizedDQN, {"replay_buffer_class": "ReplayBuffer"}, "fastbuf's ReplayBuffer"),
    ],
)
def test_options_that_would_be_ignored_are_refused(cls, options, words):
    with pytest.raises(ValueError, match=words):
        model_of(cls, **options)


def test_buffers_are_refused_by_an_algorithm_that_would_misuse_them(tmp_path):
    plain, prioritized = model_of(sb3.DQN).learn(4), model_of(PrioritizedDQN).learn(4)
    plain.save_replay_buffer(tmp_path / "plain")
    prioritized.save_replay_buffer(tmp_path / "prioritized")

    plain.load_replay_buffer(tmp_path / "prioritized")
    with pytest.raises(ValueError, match="DQN neither updates priorities"):
        plain.learn(44)
    model = model_of(PrioritizedDQN, priority=Prioritized(alpha=1))
    own = model.replay_buffer
    for name, words in (("plain", "has no priorities"), ("prioritized", r"alpha=1\.0.*alpha=0\.6")):
        with pytest.raises(ValueError, match=words):
            model.load_replay_buffer(tmp_path / name)
        assert model.replay_buffer is own


def one_update(model):
    """Train for one step, and return the draw that was used."""
    draws, draw = [], model.replay_buffer.sample_weighted
    model.replay_buffer.sample_weighted = lambda *args: draws.append(draw(*args)) or draws[-1]
    model.train(1, 16)
    del model.replay_buffer.sample_weighted
    return draws[0]


@pytest.mark.filterwarnings("error:.*n_steps.*is ignored")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_at_alpha_0_the_update_is_that_of_dqn(n_steps):
    options = {"gamma": 0.8, "n_steps": n_steps, "learning_rate": 0.05, "max_grad_norm": 0.3}
    theirs = model_of(sb3.DQN, replay_buffer_class=None, **options).learn(40)
    ours = model_of(PrioritizedDQN, priority=Prioritized(alpha=0), **options).learn(40)
    for _ in range(5):
        samples = one_update(ours).samples
        if n_steps == 1:
            samples = samples._replace(discounts=None)  # as SB3's buffer leaves them
        theirs.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        theirs.train(1, 16)
        assert_same(weights_of(ours), weights_of(theirs))
        assert ours.logger.name_to_value["train/loss"] == theirs.logger.name_to_value["train/loss"]
    assert (ours.replay_buffer.storage.n_step, ours._n_updates) == (n_steps, 5)


def test_td_errors_become_priorities_and_weights_scale_the_loss():
    model = model_of(PrioritizedDQN, n_steps=2, gamma=0.5, learning_rate=0.0).learn(40)
    storage = model.replay_buffer.storage
    storage.update_priorities(storage.ids(), storage.ids() + 1.0)
    _, weights, ids = one_update(model)

    steps = storage.get(ids)
    value = host(model.q_net(torch.as_tensor(steps.obs)))[np.arange(16), steps.action[:, 0]]
    best = host(model.q_net_target(torch.as_tensor(steps.next_obs))).max(1)
    error = np.abs(steps.reward + steps.discount * best - value)
    np.testing.assert_allclose(storage.priorities(ids), error, atol=1e-5)
    expected = ((ids.min() + 1) / (ids + 1)) ** 0.6  # beta has reached 1
    np.testing.assert_allclose(host(weights)[:, 0], expected, rtol=1e-4)
    huber = np.where(error < 1, error**2 / 2, error - 0.5)
    assert model.logger.name_to_value["train/loss"] == pytest.approx((expected * huber).mean(), 1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4 + 0.6 * step / 14 for step in (4, 8, 12, 14)]),
        ({"priority": Prioritized(beta=0, floor=1), "final_beta": None}, [0, 0, 0, 0]),
        ({"priority": Prioritized(beta_increment=0.1), "final_beta": None}, [0.4, 0.5, 0.6, 0.7]),
    ],
)
def test_beta_follows_its_schedule(options, expected):
    model, betas = model_of(PrioritizedDQN, learning_starts=0, **options), []
    train = model.train
    model.train = lambda **sizes: (train(**sizes), betas.append(model.logger.name_to_value["train/beta"]))
    model.learn(14)
    assert betas == pytest.approx(expected)


class Chain(gym.Env):
    """Only four right moves in a row pay. The right move alternates, and a wrong one ends the episode."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        right = bool(action == self.at % 2)
        self.at += right
        return self.at, float(self.at == 4), not right or self.at == 4, False, {}


def test_prioritized_dqn_learns_the_true_values():
    options = {"buffer_size": 300, "learning_starts": 300, "learning_rate": 0.05, "gamma": 0.8}
    model = model_of(PrioritizedDQN, Chain(), policy_kwargs={"net_arch": []}, **options).learn(300)
    for _ in range(12):
        model.train(20, 32)
        model.q_net_target.load_state_dict(model.q_net.state_dict())
    expected = [[0.512, 0], [0, 0.64], [0.8, 0], [0, 1]]
    np.testing.assert_allclose(host(model.q_net(torch.arange(4))), expected, atol=0.05)


def test_the_snippets_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "sb3.md").read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert isinstance(names["model"].replay_buffer.storage, fastbuf.ReplayBuffer)
