"""Each block of docs/recipes.md, against its agent's sampling rule with the differences that the page states.

A rule is written from the envs' own log. It maps each draw that can happen to a mass and to its values.
"""

import re
from collections import Counter
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from support import host

import fastbuf

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
BLOCKS = {
    section.partition("\n")[0]: blocks
    for section in PAGE.read_text("utf-8").split("\n## ")
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
# A length, and whether the last step is terminated and truncated.
MIXED = [(9, True, False), (12, False, True), (2, True, False), (4, False, True), (7, True, True)]
EQUAL = [(10, False, True)]
TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")


class Walk(gym.Env):
    """No observation comes twice, so the newest frame of `obs` is a step's name."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, number, endings, frames, log, names):
        self.observation_space = gym.spaces.Box(0, np.inf, (frames,))
        self._number, self._endings, self._log, self._names = number, endings, log, names
        self._episodes = count(number)

    def reset(self, *, seed=None, options=None):
        self._episode, self._ending = [], self._endings[next(self._episodes) % len(self._endings)]
        self._obs = np.full(self.observation_space.shape, next(self._names), np.float32)
        return self._obs, {}

    def step(self, action):
        obs, self._obs = self._obs, np.float32([*self._obs[1:], next(self._names)])
        length, *flags = self._ending
        step = SimpleNamespace(name=int(obs[-1]), env=self._number, episode=self._episode, obs=obs)
        step.t, step.action, step.next_obs = len(self._episode), action.copy(), self._obs
        step.reward = step.name * 37 % 11 / 4 - 1
        step.terminated, step.truncated = (flag and step.t + 1 == length for flag in flags)
        self._episode.append(step)
        self._log.append(step)
        return self._obs, step.reward, step.terminated, step.truncated, {}


class World:
    """Three envs, and the log of their steps."""

    def __init__(self, endings=MIXED, frames=1, wrap=lambda env: env, first_name=1):
        self.log, names = [], count(first_name)
        walks = [wrap(Walk(number, endings, frames, self.log, names)) for number in range(3)]
        self.envs = gym.vector.SyncVectorEnv([lambda walk=walk: walk for walk in walks])
        self.envs.action_space.seed(0)

    def play(self, envs, calls, reset=True):
        if reset:
            envs.reset()
        for _ in range(calls):
            envs.step(envs.action_space.sample())

    def finished_episodes(self, calls):
        self.play(self.envs, calls)
        return [step.episode for step in self.log if step.terminated or step.truncated]


class Recipe:
    """Runs a block up to its first "# each ..." comment, and the part under such a comment when called."""

    def __init__(self, heading, torch, **given):
        (block,) = BLOCKS[heading]
        start, *parts = re.split(r"^# each (.*)\n", block, flags=re.MULTILINE)
        self._parts = {
            name: compile(code, heading, "exec") for name, code in zip(parts[::2], parts[1::2], strict=True)
        }
        self._names = {"fastbuf": fastbuf, "np": np, "torch": torch, **given}
        exec(compile(start, heading, "exec"), self._names)
        for seed, buffer in enumerate(self._names.values()):
            if isinstance(buffer, fastbuf.Buffer | fastbuf.ReplayBuffer):
                buffer.seed(seed)

    def __call__(self, part="update", **given):
        self._names |= given
        exec(self._parts[part], self._names)
        return self

    def __getattr__(self, name):
        return self._names[name]

    def collect(self, name, updates):
        """What a variable holds after each of many updates, joined."""
        return joined([copied(getattr(self(), name)) for _ in range(updates)])


@pytest.fixture
def recipe(request, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(Recipe, request.function.heading, torch)


def of(heading):
    def mark(test):
        test.heading = heading
        return test

    return mark


def online(recipe, world, calls=45, capacity=100, **given):
    """The recipe after its buffer has wrapped around, and the steps that it should hold."""
    run = recipe(envs=world.envs, capacity=capacity, **given)
    world.play(run.envs, calls)
    assert len(world.log) > capacity
    return run, world.log[-capacity:]


def copied(batch):
    return {name: np.array(values) for name, values in host(batch).items()}


def joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def names_in(obs):
    """Of each draw's first step."""
    return (obs[:, -1] if obs.ndim == 2 else obs[:, 0, -1]).astype(int).tolist()


def assert_values(rule, drawn, batch):
    places = {key: place for place, key in enumerate(rule)}
    assert set(drawn) <= set(places)
    rows = [places[key] for key in drawn]
    for name in next(iter(rule.values()))[1]:
        expected = np.array([values[name] for _, values in rule.values()], float)[rows]
        assert batch[name].shape == expected.shape, name
        assert np.allclose(batch[name], expected, rtol=1e-6, atol=1e-5), name


def assert_follows(rule, batch, drawn=None):
    """Every draw that the rule allows comes, at its frequency and with its values, and no other does."""
    drawn = names_in(batch["obs"]) if drawn is None else drawn
    assert set(drawn) == set(rule)
    assert_values(rule, drawn, batch)
    counts, masses = Counter(drawn), np.array([mass for mass, _ in rule.values()], float)
    expected = len(drawn) * masses / masses.sum()
    chi_square = (([counts[key] for key in rule] - expected) ** 2 / expected).sum()
    assert chi_square < len(rule) + 5 * (2 * len(rule)) ** 0.5


def ahead(step, length):
    return step.episode[step.t : step.t + length]


def transition(step, n_step=1, gamma=0.99):
    steps = ahead(step, n_step)
    values = {"obs": step.obs, "action": step.action, "next_obs": steps[-1].next_obs, "steps": len(steps)}
    values["reward"] = sum(gamma**i * later.reward for i, later in enumerate(steps))
    values["terminated"] = steps[-1].terminated
    return values | {"discount": 0 if steps[-1].terminated else gamma ** len(steps)}


def padded(values, length, before=0):
    values = np.array(values, float)
    return np.pad(values, [(before, length - before - len(values))] + [(0, 0)] * (values.ndim - 1))


def window(steps, length, names, *, before=0, last_obs=False, **returns):
    rows = [transition(step, **returns) for step in steps]
    values = {name: padded([row[name] for row in rows], length, before) for name in names}
    if last_obs:
        values["obs"] = padded([*(step.obs for step in steps), steps[-1].next_obs], length + 1, before)
    return values | {"valid": padded([1] * len(steps), length, before)}


def uniform(steps, **returns):
    return {step.name: (1, transition(step, **returns)) for step in steps}


def error_of(name):
    """Some are below LAP's floor of 1."""
    return name % 7 * (name % 5) / 2 + 0.25


def two_critics(batch):
    return error_of(batch.obs) * batch.obs.new_tensor([0.5, -1])


def d4rl(path, episodes):
    steps = [step for episode in episodes for step in episode]
    names = {"observations": "obs", "actions": "action", "rewards": "reward", "next_observations": "next_obs"}
    with pytest.importorskip("h5py").File(path, "w") as file:
        for column, name in (names | {"terminals": "terminated", "timeouts": "truncated"}).items():
            file[column] = [getattr(step, name) for step in steps]
    return steps


def test_every_block_has_a_test():
    assert set(BLOCKS) == {test.heading for test in globals().values() if hasattr(test, "heading")}


def assert_targets(run, held):
    rule = uniform(held)
    for step in held:
        rule[step.name][1]["target"] = step.reward + 0.99 * (1 - step.terminated) * step.next_obs[0] / 8
    assert_follows(rule, joined([copied(run().batch) | {"target": host(run.target)} for _ in range(20)]))


@of("CleanRL's DQN and SAC")
def test_cleanrl(recipe):
    assert_targets(*online(recipe, World(), value=lambda obs: obs[:, 0] / 8))


@of("LeanRL")
def test_leanrl(recipe, torch, monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda f, _: graphs.append(f) or f))
    run, held = online(recipe, World(), value=lambda obs: obs[:, 0] / 8)
    first = run().batch.obs
    assert_targets(run, held)
    assert (len(graphs), run.batch.obs.data_ptr()) == (1, first.data_ptr())


@of("FastTD3")
def test_fasttd3(recipe):
    run, held = online(recipe, World())
    batch = run.collect("batch", 8)
    for env in range(3):
        block = np.arange(len(batch["obs"])) // 256 % 3 == env
        rule = uniform([step for step in held if step.env == env], n_step=3)
        assert_follows(rule, {name: values[block] for name, values in batch.items()})


@of("FlashSAC")
@pytest.mark.filterwarnings("ignore:.*final observation:fastbuf.BufferWarning")
def test_flashsac(recipe, torch):
    terms = {"policy": fastbuf.Terms([2, 1], [3, 2]), "critic": fastbuf.Terms([1, 3], 4)}
    env, log = import_module("simulators").WithHistory(torch.as_tensor, terms), []
    run = recipe(envs=env, capacity=90, terms=terms)
    obs, _ = run.envs.reset()
    for call in range(40):
        if call == 20:
            obs = run("evaluation", evaluate=lambda envs: envs.step(torch.full((3, 1), -1.0))).obs
        log.append(obs)
        obs = run.envs.step(torch.full((3, 1), float(call)))[0]
    batch = run().batch
    rows = run.buffer.get(batch.ids, fields=["env_id"]).env_id.tolist()
    calls = batch.action[:, 0].int().tolist()
    assert min(calls) > 0
    given = [
        torch.cat([log[call][group][env] for group in terms]) for call, env in zip(calls, rows, strict=True)
    ]
    assert torch.equal(run.critic_obs, torch.stack(given).half().float())
    assert torch.equal(run.actor_obs, run.critic_obs[:, :8])
    assert run.buffer.stats()["pooled"] <= 2 * len(run.buffer.episodes().length) < 45


@of("RLPD")
def test_rlpd(recipe):
    offline = d4rl("halfcheetah-expert.hdf5", World(first_name=1000).finished_episodes(20))
    run, held = online(recipe, World())
    batches = host(run().batches)
    is_offline = batches["obs"][..., 0] >= 1000
    assert (is_offline.shape, is_offline.sum(1).tolist()) == ((20, 256), [128] * 20)
    for steps, rows in [(offline, is_offline), (held, ~is_offline)]:
        assert_follows(uniform(steps), {name: values[rows] for name, values in batches.items()})


@of("BRO")
def test_bro(recipe):
    run, held = online(recipe, World())
    batches = host(run().batches)
    assert batches["action"].shape == (3, 10, 128, 2)
    for seed in range(3):
        batch = {name: np.concatenate(values[seed]) for name, values in batches.items()}
        assert_follows(uniform([step for step in held if step.env == seed]), batch)


@of("TD7")
def test_td7(recipe):
    run, held = online(recipe, world := World(), td_error=two_critics)
    run.collect("batch", 10)  # gives every row its priority
    rule = {step.name: (max(error_of(step.name), 1) ** 0.4, transition(step)) for step in held}
    batch = run.collect("batch", 40)
    assert_follows(rule, batch)
    assert (batch["weight"] == 1).all()

    # New rows get the largest priority seen, which a target update lowers to the largest held.
    run.buffer.update_priorities(run.buffer.ids()[-1], 1000)
    run.collect("batch", 1)
    for largest in (1000, max(error_of(step.name) for step in held)):
        world.play(run.envs, 1, reset=False)
        assert run.buffer.priorities(run.buffer.ids()[-1]) == largest
        run.buffer.update_priorities(run.buffer.ids()[-3:], 1)
        run("target update")


@of("MR.Q")
def test_mrq(recipe):
    run, held = online(recipe, World(), td_error=two_critics)
    # A step opens once the fifth after it is stored, and so does every step of an episode that terminates.
    ended = [step.episode[-1] for step in held]
    starts = [
        step
        for step, last in zip(held, ended, strict=True)
        if step.t + 5 <= last.t or (last.terminated and not last.truncated)
    ]
    assert 20 < len(starts) < len(held) - 20
    run.collect("batch", 5)
    masses = {step.name: max(error_of(step.name), 1) ** 0.4 for step in starts}
    rule = {step.name: (masses[step.name], window(ahead(step, 5), 5, TRANSITION)) for step in starts}
    assert_follows(rule, run.collect("windows", 20))
    rule = {step.name: (masses[step.name], transition(step, 3)) for step in starts}
    assert_follows(rule, run.collect("batch", 20))

    run.buffer.clear()
    run.envs.reset()
    run.envs.step(run.envs.action_space.sample())
    with pytest.raises(fastbuf.EmptyBufferError, match="Too few windows"):
        run()


def assert_weights(batch, masses, drawn, beta, batch_size):
    inverse = np.array([masses[name] for name in drawn]).reshape(-1, batch_size) ** -beta
    assert np.allclose(batch["weight"].reshape(inverse.shape), inverse / inverse.max(1, keepdims=True))


@of("BBF")
@pytest.mark.parametrize(("n_step", "gamma"), [(10, 0.97), (3, 0.997)])
def test_bbf(recipe, n_step, gamma):
    given = {"n_step": n_step, "gamma": gamma, "dqn_loss": lambda batch: error_of(batch.obs[:, 0, -1])}
    run, held = online(recipe, World(frames=4), capacity=60, **given)
    run.collect("batch", 50)
    masses = {step.name: (error_of(step.name) + 1e-10) ** 0.5 for step in held}
    names, batch = (*TRANSITION, "discount"), run.collect("batch", 120)
    windows = {step.name: window(ahead(step, 6), 6, names, n_step=n_step, gamma=gamma) for step in held}
    assert_follows({name: (mass, windows[name]) for name, mass in masses.items()}, batch)
    assert_weights(batch, masses, names_in(batch["obs"]), 0.5, 32)


def whole_windows(recipe, endings, frames):
    """The recipe, and the starts of three whole steps with their masses."""
    run, held = online(recipe, World(endings, frames), calls=44, capacity=90)
    starts = [step for step in held if len(ahead(step, 3)) == 3]
    if endings is not EQUAL:
        return run, [(step, 1) for step in starts]
    # The agents' own rule: a finished episode, and then a start in it.
    episodes = [step.episode for step in held if step.t == 0 and step.episode[-1].truncated]
    return run, [(step, 1 / (len(episode) - 2)) for episode in episodes for step in episode[:-2]]


@of("DrQ-v2")
@pytest.mark.parametrize("endings", [EQUAL, MIXED], ids=["equal", "mixed"])
def test_drq_v2(recipe, endings):
    run, starts = whole_windows(recipe, endings, frames=3)
    assert_follows(
        {step.name: (mass, transition(step, 3)) for step, mass in starts}, run.collect("batch", 16)
    )


@of("TD-MPC2")
@pytest.mark.parametrize("endings", [EQUAL, MIXED], ids=["equal", "mixed"])
def test_td_mpc2(recipe, endings):
    run, starts = whole_windows(recipe, endings, frames=1)
    rule = {}
    for step, mass in starts:
        values = window(ahead(step, 3), 3, ["action", "reward"], last_obs=True)
        rule[step.name] = mass, {"obs": values["obs"], "action": values["action"]}
        rule[step.name][1]["reward"] = values["reward"][:, None]
    batches = [
        {name: np.array(host(getattr(run, name))).swapaxes(0, 1) for name in ("obs", "action", "reward")}
        for _ in range(16)
        if run()
    ]
    assert_follows(rule, joined(batches))


@of("DreamerV3")
def test_dreamer_v3(recipe):
    def posterior(batch):
        return -batch.image[:, 1:].expand(-1, -1, 512)

    def add(calls):
        for t in range(len(streams[0]), len(streams[0]) + calls):
            for env, stream in enumerate(streams):
                name, phase = 1 + 3 * t + env, t % (20 + env)
                is_last = phase == 19 + env and env > 0  # env 0 abandons its episodes
                row = {"image": [name], "action": [name / 1024, -1], "reward": t % 3, "is_last": is_last}
                stream.append(row | {"is_first": phase == 0, "is_terminal": is_last and env == 1})
            step = {name: np.array([stream[-1][name] for stream in streams]) for name in streams[0][0]}
            run("step", step=step | {"deter": np.zeros((3, 512))})

    def rule_for(starts):
        rule = {}
        for t in starts:
            for stream in streams:
                rows = stream[t : t + 65]
                values = {name: [row[name] for row in rows] for name in rows[0]}
                for i in range(64):
                    values["is_last"][i] |= rows[i + 1]["is_first"]
                values["is_first"][0] = True
                rule[rows[0]["image"][0]] = 1, values
        return rule

    run, streams = recipe(envs=World().envs, capacity=3 * 140, posterior=posterior), [[], [], []]
    for calls, queued, held in [(135, [0, 65], range(135 - 64)), (65, [130], range(200 - 140, 200 - 64))]:
        add(calls)
        batch, fresh = host(run().batch), list(rule_for(queued))
        assert names_in(batch["image"])[: len(fresh)] == fresh
        assert_values(rule_for(held), names_in(batch["image"]), batch)
        written = run.buffer.get(batch["ids"][:, 1:])
        assert (written.deter == -written.image).all()
    batch = joined(
        [{k: v.numpy().copy() for k, v in run().batch.items() if k != "deter"} for _ in range(200)]
    )
    assert_follows(rule_for(held), batch, names_in(batch["image"]))


@of("R2D2")
def test_r2d2(recipe):
    def td_error(batch):
        return -error_of(batch.obs[:, 40:120, 0]) - batch.obs[:, 40:41, 0] % 3

    world = World([(170, True, False), (30, False, True), (95, False, True)])
    run = recipe(envs=world.envs, capacity=800, td_error=td_error)
    (obs, _), t, done = run.envs.reset(), np.zeros(3, int), np.zeros(3, bool)
    for _ in range(330):
        run("step", action=run.envs.action_space.sample(), state=np.tile(obs[..., None], (2, 512)), t=t)
        obs, _, terminated, truncated, _ = run.results
        t, done = np.where(done, 0, t + 1), terminated | truncated

    held, rule = {step.name: step for step in world.log[-800:]}, {}
    for step in held.values():
        if step.t % 40 == 0:
            past = [earlier for earlier in step.episode[: step.t][-40:] if earlier.name in held]
            names, before = ["action", "reward", "discount"], 40 - len(past)
            values = window(past + ahead(step, 80), 120, names, before=before, last_obs=True)
            errors = padded([error_of(later.name) + step.name % 3 for later in ahead(step, 80)], 80)
            values["state"] = np.full((1, 2, 512), 0 if before else past[0].name)
            rule[step.name] = (0.9 * errors.max() + 0.1 * errors.mean()) ** 0.9, values
    run.collect("batch", 20)
    batch = run.collect("batch", 40)
    drawn = names_in(batch["obs"][:, 40])
    assert_follows(rule, batch, drawn)
    assert_weights(batch, {name: mass for name, (mass, _) in rule.items()}, drawn, 0.6, 64)


@of("QMIX")
def test_qmix(recipe):
    def parts(state):
        return {"state": state, "obs": np.float32([state, 2 * state]), "avail_actions": state % [2, 3] > 0}

    def wrap(env):
        spaces = {"state": env.observation_space, "obs": gym.spaces.Box(0, np.inf, (2, 1))}
        space = gym.spaces.Dict(spaces | {"avail_actions": gym.spaces.MultiBinary(2)})
        env.action_space = gym.spaces.MultiDiscrete([2, 2])
        return gym.wrappers.TransformObservation(env, parts, space)

    run, held = online(recipe, World(wrap=wrap), calls=130, capacity=300)
    lasts = [step.episode[-1] for step in held if step.t == 0]
    episodes = {last.episode[0].name: last.episode for last in lasts if last.terminated or last.truncated}
    rule = {}
    for name, episode in episodes.items():
        values = window(episode, 12, ["action", "reward", "terminated"], last_obs=True)
        observations = [parts(obs) for obs in values["obs"][: len(episode) + 1]]
        values |= {part: padded([obs[part] for obs in observations], 13) for part in observations[0]}
        rule[name] = 1, values | {"lengths": len(episode)}
    batches = [host(run().batch) for _ in range(30)]
    assert {len(set(names_in(batch["obs"]["state"]))) for batch in batches} == {32}
    batch = joined([batch | batch["obs"] for batch in batches])
    assert_follows(rule, batch, names_in(batch["state"]))


@of("Diffusion Policy")
def test_diffusion_policy(recipe):
    episodes = World([(length, False, True) for length in (30, 7, 8, 17, 12)]).finished_episodes(80)
    steps, root = [step for episode in episodes for step in episode], pytest.importorskip("zarr")
    root = root.open_group("pusht.zarr", mode="w")
    root["data/state"] = np.array([step.obs for step in steps])
    root["data/action"] = np.array([step.action for step in steps])
    root["meta/episode_ends"] = np.cumsum([len(episode) for episode in episodes])
    batches = []
    run = recipe(learn=lambda batch: batches.append(copied(batch)))("epoch")

    (left_out,) = [e for e in episodes if e[0].name in run.validation.column("obs")]
    rule = {}
    for episode in (episode for episode in episodes if episode is not left_out):
        for first in range(-1, len(episode) - 16 + 7 + 1):  # up to 1 step of padding before, and 7 after
            rows = [episode[min(max(t, 0), len(episode) - 1)] for t in range(first, first + 16)]
            rule[rows[1].name] = 1, {"obs": [s.obs for s in rows[:2]], "action": [s.action for s in rows]}
    batch = joined(batches)
    drawn = names_in(batch["obs"][:, 1])
    assert sorted(drawn) == sorted(rule)
    assert_values(rule, drawn, batch)


@of("Decision Transformer")
def test_decision_transformer(recipe):
    episodes = World([(25, False, True), *MIXED]).finished_episodes(35)
    steps, run, rule = d4rl("hopper-medium.hdf5", episodes), recipe(), {}
    for episode in episodes:
        for step in episode:
            values = window(rows := ahead(step, 20), 20, ["obs", "action"])
            values["timestep"] = padded([row.t for row in rows], 20)
            values["return_to_go"] = padded([sum(s.reward for s in episode[row.t :]) for row in rows], 20)
            rule[step.name] = len(episode) / len(steps) * (1 / len(episode)), values
    assert_follows(rule, run.collect("batch", 60))
    names = [step.name for step in steps]
    assert np.allclose([run.mean[0], run.std[0]], [np.mean(names), np.std(names)])


@of("OGBench")
def test_ogbench(recipe):
    episodes = World([(4, False, True)]).finished_episodes(5)
    steps = [step for episode in episodes for step in episode]
    np.savez(
        "antmaze-large-navigate-v0.npz",
        observations=[obs for e in episodes for obs in (*(step.obs for step in e), e[-1].next_obs)],
        actions=[step.action for episode in episodes for step in (*episode, episode[-1])],
        terminals=np.tile([False] * 4 + [True], len(episodes)),
    )
    value_rule, actor_rule = {}, {}
    for step in steps:
        future = [int(later.next_obs[0]) for later in ahead(step, 4)]
        chances = Counter({other.name: 0.3 / len(steps) for other in steps})
        chances[step.name] += 0.2
        for k in range(1, 2000):
            chances[future[min(k, len(future)) - 1]] += 0.5 * 0.01 * 0.99 ** (k - 1)
        for goal, chance in chances.items():
            values = {"reward": (goal == step.name) - 1, "mask": goal != step.name}
            values |= {"action": step.action, "next_obs": step.next_obs}
            value_rule[step.name, goal] = chance, values
        actor_rule |= {(step.name, goal): (1 / len(future), {}) for goal in future}

    run, names = recipe(), ("reward", "mask", "actor_goal")
    batch = joined(
        [copied(run().batch) | {n: np.array(host(getattr(run, n))) for n in names} for _ in range(40)]
    )
    for rule, goals in [(value_rule, batch["goal"]), (actor_rule, batch["actor_goal"])]:
        assert_follows(rule, batch, list(zip(names_in(batch["obs"]), names_in(goals), strict=True)))
