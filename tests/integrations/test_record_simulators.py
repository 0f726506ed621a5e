"""`fastbuf.record` on batched simulators, with NumPy arrays and with tensors on the host and on a GPU."""

import copy
import pickle
from types import SimpleNamespace as Config

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from gymnasium.wrappers.vector import TransformReward
from support import held, listed

import fastbuf
from fastbuf import BufferWarning, Field
from fastbuf.integrations.gymnasium.masks import select
from fastbuf.parallel import Inbox

torch = pytest.importorskip("torch")
from simulators import Eager, Isaac, Late, ManiSkillVector, N, OldPool, Pool, Resetting, Task, Vector  # noqa: E402

pytestmark = pytest.mark.with_torch
N_STEP = 3


def from_numpy(array):
    return torch.from_numpy(np.array(array))


class Setting:
    """A backend, and `send`, which makes an env's kind of array from NumPy's."""

    def __init__(self, backend, send, on_gpu):
        self.backend, self.send, self.on_gpu = backend, send, on_gpu
        self.stays_on_gpu = on_gpu and backend == "cupy"

    def record(self, env, mode=None, **options):
        buffer = fastbuf.ReplayBuffer.from_env(
            env, 200, n_step=N_STEP, backend=self.backend, output="numpy", **options
        )
        env = fastbuf.record(env, buffer, autoreset_mode=mode)
        env.reset()
        return env

    def play(self, env, steps):
        for _ in range(steps):
            result = env.step(self.send(np.full((len(env.unwrapped.log), 1), 7, np.float32)))
        return result


@pytest.fixture(
    params=[
        "numba-numpy",
        "numba-torch",
        *(pytest.param(name, marks=pytest.mark.cuda) for name in ("numba-cuda", "cupy-torch", "cupy-cuda")),
    ]
)
def on(request):
    backend, arrays = request.param.split("-")
    if arrays == "cuda":
        to_cuda = request.getfixturevalue("to_cuda")
        return Setting(backend, lambda array: to_cuda(from_numpy(array)), True)
    if backend == "cupy":
        request.getfixturevalue("cupy")
    return Setting(backend, np.array if arrays == "numpy" else from_numpy, False)


def stored(env):
    """Each env's stored steps, as its log has them."""
    rows = held(env.buffer, n_step=1)
    for name in ("obs", "next_obs"):
        assert listed(rows[name]["policy"]) == [[state, -state] for state in listed(rows[name]["critic"])]
    assert set(listed(rows["action"][:, 0])) == {7}
    assert listed(rows["reward"]) == listed(rows["obs"]["critic"] % 10 + 1)
    columns = rows["obs"]["critic"], rows["next_obs"]["critic"], rows["terminated"], rows["truncated"]
    steps = list(zip(*map(listed, columns), strict=True))
    return [[step for step in steps if step[0] // 1000 == i] for i in range(len(env.unwrapped.log))]


def assert_holds(env, log=None):
    """The buffer has the logged steps and no others, and its windows span exactly their episodes."""
    log = env.unwrapped.log if log is None else log
    assert stored(env) == log
    marks = held(env.buffer, n_step=1, fields=["obs", "next_obs", "has_next"])
    assert listed(marks["has_next"]) == listed(marks["next_obs"]["critic"] == marks["obs"]["critic"] + 1)
    rows, starts = held(env.buffer), {step[0] for steps in log for step in steps}
    for state, steps in zip(listed(rows["obs"]["critic"]), listed(rows["steps"]), strict=True):
        assert steps == sum(state + k in starts for k in range(N_STEP))


def without_finals(log):
    """What can be stored of an env that gives no final observation."""
    return [
        [(a, (a // 10 + 1) * 10 if fell else b, fell, False) for a, b, fell, cut in steps if not cut]
        for steps in log
    ]


# Envs that reset inside step


def test_a_vector_env_of_one_with_final_observation(on):
    env = on.record(Resetting(Task(on.send, count=1)))
    on.play(env, 4)
    assert [step[:2] for step in stored(env)[0]] == [(0, 1), (1, 2), (10, 11), (11, 12)]


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (Isaac, None),
        (Eager, "SameStep"),
        (lambda send: OrderEnforcing(Isaac(send)), None),
        (lambda send: OrderEnforcing(Isaac(send, count=1)), None),
        (lambda send: Vector(Isaac(send)), "SameStep"),
        (lambda send: Resetting(Task(send)), None),
        (lambda send: ManiSkillVector(Task(send)), None),
        (lambda send: VectorWrapper(ManiSkillVector(Task(send))), None),
    ],
)
def test_final_observations_are_stored(on, make, mode):
    env = on.record(make(on.send), mode)
    on.play(env, 7)
    env.reset()
    on.play(env, 12)
    assert_holds(env)


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (lambda send: Isaac(send, None), None),
        (lambda send: Isaac(send, "overwritten"), None),
        (lambda send: Changed(Isaac(send, "overwritten"), 0, finals_too=True), None),
        (lambda send: Eager(send, None), "SameStep"),
        (lambda send: Vector(Isaac(send, None)), "SameStep"),
        (lambda send: Isaac(send, None, falls=(2, 0, 4)), None),  # both flags
    ],
)
def test_without_final_observations_truncated_steps_are_dropped(on, make, mode):
    env = on.record(make(on.send), mode)
    with pytest.warns(BufferWarning, match="gives no final observation.*compute_final_obs") as caught:
        on.play(env, 14)
    assert [warning.filename for warning in caught] == [__file__]
    assert_holds(env, without_finals(env.unwrapped.log))


def test_no_goal_is_the_next_episodes_first_observation(on):
    env = on.record(Isaac(on.send, None, limits=(9, 9, 9), falls=(2, 3, 4)))
    with pytest.warns(BufferWarning, match="has_next=False"):
        on.play(env, 12)
    batch = fastbuf.Goals(env.buffer, future=1.0).sample(400)
    assert listed(batch.goal["critic"] // 10) == listed(batch.obs["critic"] // 10)
    assert (batch.goal["critic"] > batch.obs["critic"]).any()


def test_has_next_is_not_the_callers_to_give(on):
    env = on.record(Isaac(on.send), extras={"has_next": Field((), "bool")})
    with pytest.raises(ValueError, match="has_next: unknown extra"):
        env.step(on.send(np.zeros((N, 1), np.float32)), has_next=np.zeros(N, bool))
    on.play(env, 6)
    assert_holds(env)


def with_observations(env, group_history=None, **term):
    """Give an env the settings that Isaac Lab's observation manager keeps."""
    term = Config(**{"history_length": 0, "delay_max_lag": 0} | term)
    policy = Config(history_length=group_history, enable_corruption=True, unused=None, joints=term)
    env.observation_manager = Config(cfg=Config(critic=None, policy=policy))
    return env


@pytest.mark.parametrize("settings", [{"history_length": 1}, {"group_history": 3}, {"delay_max_lag": 2}])
def test_isaac_labs_final_observations_with_history_are_not_stored(on, settings):
    class Behind(Isaac):
        def step(self, action):
            before = self.observe(reuse=False)
            *results, info = super().step(action)
            return *results, info and {"final_obs": before}

    env = on.record(OrderEnforcing(with_observations(Behind(on.send), **settings)))
    with pytest.warns(BufferWarning, match="history is a step old"):
        on.play(env, 14)
    assert_holds(env, without_finals(env.unwrapped.log))


@pytest.mark.parametrize("settings", [{}, {"group_history": 0, "history_length": 3}])
def test_isaac_labs_final_observations_without_history_are_stored(on, settings):
    env = on.record(with_observations(Isaac(on.send), **settings))
    on.play(env, 8)
    assert_holds(env)


def test_masks_go_to_a_device_that_is_not_cuda(monkeypatch):
    devices, where = [], torch.where
    monkeypatch.setattr(
        torch, "where", lambda *parts: devices.extend(p.device for p in parts) or where(*parts)
    )
    other = torch.zeros(2, 3, device="meta")  # stands in for MPS
    select(np.array([True, False]), np.ones((2, 3)), other)
    assert devices == [other.device] * 3


class Frozen(Isaac):
    def state(self):  # so that only end_episode can part two episodes
        return 1000 * np.arange(self.num_envs)


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
def test_a_dropped_step_ends_its_episode(on):
    env = on.record(Frozen(on.send, None, count=2, limits=(3, 9)))
    on.play(env, 5)
    rows = held(env.buffer)
    assert listed(rows["steps"][rows["obs"]["critic"] == 0]) == [2, 1, 2, 1]
    assert listed(rows["steps"][rows["obs"]["critic"] > 0]) == [3, 3, 3, 2, 1]


def test_a_mask_that_outlives_its_step_is_not_believed(on):
    class Masked(Isaac):
        def restart(self, envs):
            if isinstance(envs, np.ndarray) and envs.any():
                self.extras["_final_obs"] = self.send(envs)
            super().restart(envs)

    env = on.record(Masked(on.send, limits=(3, 7, 7)))
    on.play(env, 9)
    assert_holds(env)


def test_one_env_fits_a_buffer_without_an_env_axis(on):
    env = on.record(Isaac(on.send, count=1), num_envs=None)
    on.play(env, 5)
    assert_holds(env)


def test_final_observations_of_only_the_ended_envs_are_refused(on):
    class Compact(Resetting):
        def step(self, actions):
            *results, info = super().step(actions)
            finals = info.get("final_observation")
            return *results, (finals and {"final_observation": {k: v[:1] for k, v in finals.items()}}) or {}

    env = on.record(Compact(Task(on.send)))
    with pytest.raises(
        ValueError, match=r"info\['final_observation'\] is not nested and shaped.*each of the 3"
    ):
        on.play(env, 2)
    assert len(env.buffer) == N


def test_a_copy_goes_on_by_itself(on):
    env = on.record(Isaac(on.send, None))
    on.play(env, 1)
    twin = copy.deepcopy(env)
    with pytest.warns(BufferWarning, match="no final observation"):
        on.play(twin, 6)
    assert_holds(twin, without_finals(twin.unwrapped.log))
    assert len(env.buffer) == N


# Wrappers


class Changed(gym.Wrapper):
    """Returns new observations, moved by `shift`."""

    def __init__(self, env, shift, finals_too=False, in_place=False):
        super().__init__(env)
        self.shift, self.finals_too, self.in_place = shift, finals_too, in_place

    def change(self, obs):
        moved = {key: part + self.shift for key, part in obs.items()}
        for key in obs if self.in_place else ():
            obs[key][...] = moved[key]
        return obs if self.in_place else moved

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.change(obs), info

    def step(self, action):
        obs, *results, info = self.env.step(action)
        if self.finals_too and "final_obs" in info:
            info = {"final_obs": self.change(info["final_obs"])}
        return self.change(obs), *results, info


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("shift", "finals_too"), [(0, False), (0.5, True)])
def test_wrappers_that_mind_final_observations(on, shift, finals_too, in_place):
    env = on.record(Changed(Isaac(on.send), shift, finals_too, in_place))
    on.play(env, 8)
    rows = held(env.buffer, n_step=1)
    assert len(env.buffer) == 8 * N
    assert listed(rows["next_obs"]["critic"] - rows["obs"]["critic"]) == [1] * 8 * N


@pytest.mark.parametrize("in_place", [False, True])
def test_a_wrapper_that_forgets_final_observations_is_refused(on, in_place):
    env = on.record(Changed(Isaac(on.send), 0.5, in_place=in_place))
    with pytest.raises(ValueError, match="Changed changes observations but not"):
        on.play(env, 8)
    assert len(env.buffer) == N


def test_a_wrapper_that_picks_one_group_is_refused(on):
    base = Isaac(on.send)
    env = gym.wrappers.TransformObservation(base, lambda obs: obs["policy"], base.observation_space)
    env.single_observation_space = base.single_observation_space["policy"]
    env = on.record(env)
    with pytest.raises(ValueError, match="TransformObservation changes observations but not"):
        on.play(env, 2)
    assert len(env.buffer) == N


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize("kind", [Isaac, Eager])
def test_a_time_limit_around_the_simulator_does_not_get_an_old_final_observation(on, kind):
    env = on.record(TimeLimit(kind(on.send, limits=(2, 9, 9)), 3), "SameStep")
    on.play(env, 3)
    assert_holds(env, [steps[:2] for steps in env.unwrapped.log])


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize("kind", ["isaac", "isaac without finals", "other without finals", "maniskill"])
def test_a_reset_whose_flag_a_wrapper_hides_is_not_stored_as_a_step(on, kind):
    class Hiding(VectorWrapper if kind == "maniskill" else gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, reward, terminated & False, truncated, info

    options, finals = {"limits": (9, 9, 9), "falls": (2, 0, 3)}, "copied" if kind == "isaac" else None
    if kind == "maniskill":
        base = Resetting(Task(on.send, **options))
    else:
        base = (Isaac if "isaac" in kind else Eager)(on.send, finals, **options)
    env = on.record(Hiding(base), "SameStep")
    on.play(env, 6)
    kept = [[step for step in steps if "without" not in kind or not step[2]] for steps in base.log]
    assert_holds(env, [[(a, b, False, False) for a, b, _, _ in steps] for steps in kept])


def test_a_wrapper_may_do_the_resetting(on):
    class Restarting(gym.Wrapper):
        def step(self, action):
            _, *results, _ = self.env.step(action)
            final = self.env.observe(reuse=False)
            self.env.restart(self.env.ended)
            return self.env.observe(), *results, {"final_obs": final}

    env = on.record(Restarting(Task(on.send)), "SameStep")
    on.play(env, 8)
    assert_holds(env)


class Unbatched(gym.ObservationWrapper):
    """As ManiSkill's wrapper for one env on the CPU."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.unwrapped.single_observation_space

    def observation(self, obs):
        return {key: part[0] for key, part in obs.items()}


def widened(env):
    space = gym.spaces.Dict({**env.observation_space, "more": gym.spaces.Box(0, 1, (1, 1))})
    return gym.wrappers.TransformObservation(env, lambda obs: obs | {"more": np.ones((1, 1))}, space)


@pytest.mark.parametrize(
    ("wrap", "more"),
    [
        (lambda env: env, None),
        (OrderEnforcing, None),
        (lambda env: OrderEnforcing(widened(env)), (1,)),
        (Unbatched, None),
    ],
)
def test_one_maniskill_env_has_no_env_axis_in_its_batches(on, wrap, more):
    base = Task(on.send, count=1)
    base.action_space = base.single_action_space  # ManiSkill batches only the observations of one env
    env = on.record(wrap(base))
    for _ in range(2):
        env.step(on.send(np.float32([7])))
    batch = env.buffer.sample(5)
    assert (batch.obs["policy"].shape, batch.obs["critic"].shape, batch.action.shape) == (
        (5, 2),
        (5,),
        (5, 1),
    )
    assert more is None or batch.obs["more"].shape[1:] == more
    assert_holds(env)


# EnvPool


@pytest.fixture
def on_host(backend):
    return Setting(backend, np.array, False)


@pytest.mark.parametrize("make", [OldPool, Pool, lambda: VectorWrapper(Pool())])
def test_envpool_is_known_by_its_class(on_host, make):
    env = on_host.record(make())
    on_host.play(env, 13)
    assert_holds(env)


@pytest.mark.parametrize("mask", [[True, False, False], [False, True, False], [True, False, True]])
def test_envpool_answers_a_reset_mask_with_only_those_rows(on_host, mask):
    env = on_host.record(Pool())
    for steps in (2, 1, 3):
        on_host.play(env, steps)
        obs, _ = env.reset(options={"reset_mask": np.array(mask)})
        assert len(obs["critic"]) == sum(mask)
    on_host.play(env, 3)
    assert_holds(env)


def test_rows_of_unnamed_envs_are_refused(on_host):
    class NoInfo(VectorWrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {}

    with pytest.raises(ValueError, match=r"fewer rows than it has envs, and no info\['env_id'\]"):
        on_host.record(NoInfo(Pool())).reset(options={"reset_mask": np.array([True, False, False])})


@pytest.mark.parametrize("kind", [OldPool, Pool])
@pytest.mark.parametrize("options", [{"batch_size": 2}, {"max_num_players": 2}])
def test_envpools_async_mode_is_refused(on_host, kind, options):
    with pytest.raises(ValueError, match=r"async mode.*buffer.add\(..., env_ids=info\['env_id'\]\)"):
        on_host.record(kind(**options))


# Envs that the caller resets


def manual_vector(send):
    env = ManiSkillVector(Task(send))
    env.auto_reset, env.metadata = False, {"autoreset_mode": AutoresetMode.SAME_STEP}
    return env


@pytest.mark.parametrize("make", [Task, lambda send: OrderEnforcing(Task(send)), manual_vector])
@pytest.mark.parametrize("as_list", [False, True])
def test_partial_resets_by_env_idx(on, make, as_list):
    env = on.record(make(on.send))
    for step in range(12):
        on.play(env, 1)
        indices = np.flatnonzero(env.unwrapped.ended | (np.arange(N) == step - 4))
        env.reset(options={"env_idx": indices.tolist() if as_list else on.send(indices)})
    assert_holds(env)


@pytest.mark.parametrize("how", ["env_ids", "env_idx", "reset_mask"])
def test_a_partial_reset_ends_only_its_own_episodes(on, how):
    class Partial(Frozen):
        def reset(self, seed=None, env_ids=None, options=None):
            return super().reset(env_ids=[1] if options else env_ids)

    env = on.record(Partial(on.send, count=2, limits=(9, 9)))
    on.play(env, 2)
    chosen = {how: on.send(np.array([False, True] if how == "reset_mask" else [1]))}
    env.reset(**chosen) if how == "env_ids" else env.reset(options=chosen)
    on.play(env, 1)
    assert listed(held(env.buffer)["steps"]) == [3, 2, 2, 1, 1, 1]


class Forwarding(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)


@pytest.mark.parametrize("wrap", [lambda env: env, Forwarding])
def test_env_ids_pass_the_wrappers_of_gym_make(on, wrap):
    env = on.record(wrap(gym.make(EnvSpec("Lab-v0", lambda: Isaac(on.send), disable_env_checker=True))))
    for ids in ([1], [0, 2], [0, 1, 2]):
        on.play(env, 2)
        env.reset(env_ids=on.send(np.array(ids)))
    on.play(env, 2)
    assert listed(env.unwrapped.episode) == [6, 3, 3]
    assert_holds(env)


def test_env_ids_that_a_wrapper_cannot_take_change_nothing(on):
    env = on.record(TimeLimit(Isaac(on.send), 99))
    on.play(env, 1)
    with pytest.raises(ValueError, match=r"env_ids: TimeLimit.reset does not take it"):
        env.reset(env_ids=[1])
    on.play(env, 2)
    assert_holds(env)


def test_bad_indices_change_nothing(on):
    env = on.record(Task(on.send, limits=(9, 9, 9)))
    on.play(env, 1)
    with pytest.raises(ValueError, match=r"env_idx: .*integers from 0 to 2"):
        env.reset(options={"env_idx": [3]})
    on.play(env, 1)
    assert_holds(env)


def test_a_step_after_the_end_is_refused_and_not_stored(on):
    env = on.record(Task(on.send))
    with pytest.raises(ResetNeeded, match=r"after its episode ended.*env_idx"):
        on.play(env, 8)
    log = env.unwrapped.log
    assert on.stays_on_gpu or len(log[0]) == 2
    log[:] = [steps[:2] for steps in log]
    env.reset()
    on.play(env, 2)
    assert_holds(env)


@pytest.mark.parametrize("options", [{"reset_mask": [True, False, False]}, {"env_idx": [0]}])
def test_a_simulator_that_ignores_a_partial_reset_is_refused(on, options):
    env = on.record(Isaac(on.send))
    on.play(env, 1)
    with pytest.raises(ValueError, match="which the mask leaves out"):  # noqa: PT012
        env.reset(options={key: on.send(np.array(value)) for key, value in options.items()})
        on.play(env, 6)
    assert len(env.buffer) == N


# Modes that are unknown, and modes that are wrong


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (lambda send: Vector(Late(send)), "NextStep"),
        (lambda send: TransformReward(Vector(Late(send)), lambda r: r + (r == 0)), "NextStep"),
        (Late, "NextStep"),
    ],
)
@pytest.mark.parametrize("steps", [2, 13])
def test_next_step_simulators(on, make, mode, steps):
    env = on.record(make(on.send), mode)
    on.play(env, steps)
    env.reset()
    on.play(env, 2)
    assert_holds(env)


class Marked(Late):
    is_vector_env = True  # as programs mark EnvPool for older wrappers


@pytest.mark.parametrize(
    "make",
    [
        lambda send: Vector(Eager(send, None)),
        lambda send: Vector(Eager(send)),
        lambda send: VectorWrapper(Vector(Late(send))),
        Eager,
        Late,
        lambda send: OrderEnforcing(Marked(send)),
    ],
)
def test_an_env_that_declares_no_mode_is_refused(on, make):
    with pytest.raises(ValueError, match=r"no autoreset mode.*record\(env, buffer, autoreset_mode='Same"):
        on.record(make(on.send))


def test_a_pickle_whose_mode_was_assumed_opens_and_asks_for_it():
    on = Setting("numba", np.array, False)
    env = on.record(Vector(Late(on.send)), "NextStep")
    on.play(env, 4)
    env._recorder._assumed = True  # as 0.2.0 left it
    env = pickle.loads(pickle.dumps(env))
    for call in (env.reset, lambda: on.play(env, 1)):
        with pytest.raises(ValueError, match=r"only assumed.*record\(env.env, env.buffer, autoreset_mode="):
            call()
    env = fastbuf.record(env.env, env.buffer, autoreset_mode="NextStep")
    env.reset()
    on.play(env, 4)
    assert_holds(env)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("make", [Isaac, lambda send: Resetting(Task(send))])
def test_a_mode_that_final_observations_contradict_is_refused(on, make, mode):
    env = on.record(make(on.send), mode)
    with pytest.raises(ValueError, match=r"ended with info.*autoreset_mode='SameStep'"):
        on.play(env, 8)
    assert len(env.buffer) == N


def test_a_mode_that_another_env_left_in_shared_metadata_is_ignored(on, monkeypatch):
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    env = on.record(Isaac(on.send))
    on.play(env, 5)
    assert_holds(env)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper, Vector])
def test_a_simulator_with_a_four_value_step_is_refused(on_host, wrap):
    class Old(Eager):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, terminated | truncated, info

    env = on_host.record(wrap(Old(np.array)), "SameStep")
    with pytest.raises(ValueError, match=r"five values.*got 4.*buffer.add\(obs, action, reward, next_obs,"):
        on_host.play(env, 1)


def test_a_buffer_for_one_env_is_refused_with_the_cause(on):
    env = Isaac(on.send)
    with pytest.raises(ValueError, match="num_envs: the buffer has None, expected 3"):
        on.record(env, num_envs=None)
    del env.num_envs
    env.observation_space, env.action_space = env.single_observation_space, env.single_action_space
    env.step = lambda action: (env.observation_space.sample(), 0, on.send(np.zeros(3)), False, {})
    env.reset = lambda **options: (env.observation_space.sample(), {})
    with pytest.raises(ValueError, match=r"several flags.*Give the env a num_envs"):
        on.record(env).step(np.zeros(1))


def test_an_actors_writer_takes_a_simulator(on):
    base = Isaac(on.send, None)
    buffer = fastbuf.ReplayBuffer.from_env(base, 200, n_step=N_STEP, backend=on.backend, output="numpy")
    with Inbox(buffer) as inbox:
        env = fastbuf.record(base, inbox.writer(range(N)))
        env.reset()
        with pytest.warns(BufferWarning, match="no final observation"):
            on.play(env, 8)
        inbox.drain()
    env.buffer = buffer
    assert_holds(env, without_finals(base.log))


# Waiting


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (Isaac, None),
        (lambda send: Isaac(send, None), None),
        (lambda send: Eager(send, None), "SameStep"),
        (lambda send: Changed(Isaac(send), 0.5, finals_too=True), None),
        (lambda send: Resetting(Task(send)), None),
        (lambda send: Vector(Late(send)), "NextStep"),
        (Late, "NextStep"),
        (Task, None),
    ],
)
def test_nothing_waits_for_the_gpu(request, to_cuda, make, mode):
    if request.config.getoption("--gpu"):
        pytest.skip("only the emulator counts waits")
    from emulator import counts

    def uncounted(function):
        def call(*args, **options):
            before = counts.syncs
            result = function(*args, **options)
            counts.syncs = before
            return result

        return call

    on = Setting("cupy", uncounted(lambda array: to_cuda(from_numpy(array))), True)
    base = make(on.send)
    base.reset = uncounted(base.reset)
    buffer = fastbuf.ReplayBuffer.from_env(base, 4000, backend="cupy", extras={"log_prob": Field()})
    env = fastbuf.record(base, buffer, autoreset_mode=mode)
    env.reset()

    def play(steps):
        for _ in range(steps):
            env.step(on.send(np.zeros((N, 1), np.float32)), log_prob=on.send(np.zeros(N, np.float32)))
            if make is Task:
                env.reset(options={"env_idx": on.send(np.flatnonzero(base.ended))})

    play(90)  # a new buffer waits for its first reviews
    with counts.during() as added:
        play(15)
        env.reset()
    assert added.syncs == 0
    assert added.launches > 15


def test_observations_may_have_an_empty_part(on):
    class Sparse(Isaac):
        single_observation_space = gym.spaces.Dict(
            {**Isaac.single_observation_space, "extra": gym.spaces.Dict()}
        )

        def observe(self, reuse=True):
            return super().observe(reuse) | {"extra": {}}

    env = on.record(Sparse(on.send))
    on.play(env, 8)
    assert_holds(env)
    assert env.buffer.sample(1).obs["extra"] == {}
