"""Each block of docs/recipes.md, against its agent's sampling rule with the differences that the page states.

The agents' variables are stand-ins. A rule is written from a log of the steps. It maps each draw that can
happen to a mass and to its values.
"""

import re
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace as Names

import gymnasium as gym
import numpy as np
import pytest
from support import host

import fastbuf

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
BLOCKS = {
    section.partition("\n")[0]: blocks[0].replace("cuda:0", "cpu")
    for section in PAGE.read_text("utf-8").split("\n## ")
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
# A length, and whether the last step is terminated and truncated.
MIXED = [(9, True, False), (12, False, True), (2, True, False), (4, False, True), (7, True, False)]
TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")
STEP = (*TRANSITION, "truncated")
FIVE = " ".join(TRANSITION)
D4RL = "obs=observations action=actions next_obs=next_observations"


class World:
    """Envs in which no observation comes twice, so that the newest frame of `obs` is a step's name."""

    def __init__(self, envs=1, endings=MIXED, frames=1, first_name=1):
        self.observation_space = gym.spaces.Box(0, np.inf, (frames,))
        self.action_space, self.num_envs = gym.spaces.Box(-1, 1, (2,), seed=0), envs if envs > 1 else None
        self.log, self._names = [], count(first_name)
        self.walks = [self._walk(env, endings, frames) for env in range(envs)]

    def _walk(self, env, endings, frames):
        for number in count(env):
            length, *flags = endings[number % len(endings)]
            obs, episode = np.full(frames, next(self._names), np.float32), []
            for t in range(length):
                step = Names(name=int(obs[-1]), env=env, episode=episode, t=t, obs=obs)
                step.action, step.reward = self.action_space.sample(), step.name * 37 % 11 / 4 - 1
                step.next_obs = obs = np.float32([*obs[1:], next(self._names)])
                step.terminated, step.truncated = (flag and t + 1 == length for flag in flags)
                step.done = t + 1 == length
                episode.append(step)
                self.log.append(step)
                yield step

    def steps(self, calls):
        """Each step of the only env, or the columns of a step of each env."""
        for _ in range(calls):
            steps = [next(walk) for walk in self.walks]
            yield columns(steps) if self.num_envs else steps[0]

    def episodes(self, calls):
        """Those that end within so many steps. The log forgets the rest."""
        episodes = [step.episode for step in self.steps(calls) if step.done]
        self.log = [step for episode in episodes for step in episode]
        return episodes


def columns(steps):
    return Names(**{name: np.array([getattr(s, name) for s in steps]) for name in (*STEP, "done", "name")})


def named(step, names):
    """The values of `STEP` under an agent's names. A dash leaves one out."""
    return {name: getattr(step, own) for name, own in zip(names.split(), STEP, strict=False) if name != "-"}


class Recipe:
    """Runs a block up to its first "# each ..." comment, and the part under such a comment when called."""

    def __init__(self, heading, torch, /, **given):
        start, *parts = re.split(r"^# each (\w+).*\n", BLOCKS[heading], flags=re.MULTILINE)
        self._parts = {
            name: compile(code, heading, "exec") for name, code in zip(parts[::2], parts[1::2], strict=True)
        }
        self._names = {name: getattr(fastbuf, name) for name in ("Field", "Prioritized", "ReplayBuffer")}
        self._names |= {"fastbuf": fastbuf, "np": np, "numpy": np, "torch": torch, **given}
        torch.manual_seed(0)
        exec(compile(start, heading, "exec"), self._names)

    def __call__(self, part="update", /, **given):
        self._names |= given
        exec(self._parts[part], self._names)
        return self

    def __getattr__(self, name):
        return self._names[name]

    def play(self, world, names, calls=45, capacity=100, **given):
        """Add steps until the buffer has wrapped around, and return those that it should hold."""
        for step in world.steps(calls):
            self("step", **named(step, names), **{name: value(step) for name, value in given.items()})
        assert len(world.log) > capacity
        return world.log[-capacity:]


@pytest.fixture
def recipe(request, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(Recipe, request.function.heading, torch)


def of(heading):
    def mark(test):
        test.heading = heading
        return test

    return mark


def collect(updates, draw, names=None):
    """Many batches, joined. `names` are those of a tuple's items, or of a dict's if each has an `=`."""
    batches = [draw() for _ in range(updates)]
    if names and "=" in names:
        pairs = [name.split("=") for name in names.split()]
        batches = [{own: batch[theirs] for own, theirs in pairs} for batch in batches]
    elif names:
        batches = [dict(zip(names.split(), batch, strict=True)) for batch in batches]
    return joined([copied(batch) for batch in batches])


def only(rule, names, **shapes):
    """The rule with only some values, which can be given an agent's shapes or meanings."""

    def kept(values):
        return {name: values[name] for name in names.split()} | {n: f(values) for n, f in shapes.items()}

    return {key: (mass, kept(values)) for key, (mass, values) in rule.items()}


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


def test_every_block_has_a_test():
    assert set(BLOCKS) == {test.heading for test in globals().values() if hasattr(test, "heading")}


def cleanrl(torch):
    world, args = World(3), Names(buffer_size=100, seed=0, batch_size=256)
    run = Recipe("CleanRL", torch, envs=world, args=args, device="cpu", ReplayBufferSamples=lambda *x: x)
    return run, only(
        uniform(run.play(world, "obs actions rewards real_next_obs terminations truncations")), FIVE
    )


@of("CleanRL")
def test_cleanrl(torch):
    run, rule = cleanrl(torch)
    assert_follows(rule, collect(20, lambda: run().data, "obs action next_obs terminated reward"))


@of("LeanRL")
def test_leanrl(recipe, torch):
    filled, rule = cleanrl(torch)
    run = recipe(rb=filled.rb, args=filled.args, TensorDict=pytest.importorskip("tensordict").TensorDict)
    assert_follows(rule, collect(20, lambda: run().data, D4RL + " reward=rewards terminated=dones"))


def lap(step):
    return max(error_of(step.name), 1) ** 0.4


def lap_of(obs):
    return error_of(obs).clamp(min=1) ** 0.4


COLUMNS = {"reward": lambda v: np.expand_dims(v["reward"], -1)}
COLUMNS["not_done"] = lambda v: 1 - np.expand_dims(v["terminated"], -1)


@of("TD7")
def test_td7(recipe):
    def update():
        run()("priority", priority=lap_of(run.state[:, 0]))
        return run.state, 2 * run.action, run.next_state, run.reward, run.not_done

    world, hp = World(), Names(buffer_size=100, batch_size=256)
    agent = Names(hp=hp, device="cpu", max_action=2.0)
    run = recipe(self=agent, RL_agent=agent, hp=hp, state_dim=1, action_dim=2)
    play = partial(run.play, world, "state action reward next_state done", ep_finished=lambda step: step.done)
    held = play(130)
    assert agent.buffer.column("truncated").tolist() == [step.truncated for step in held]
    collect(10, update, names := "obs action next_obs reward not_done")  # gives every row its priority
    rule = {step.name: (lap(step), transition(step)) for step in held}
    assert_follows(only(rule, "obs action next_obs", **COLUMNS), collect(40, update, names))

    # New rows get the largest priority seen, which a target update lowers to the largest held.
    agent.buffer.update_priorities(agent.buffer.ids()[-1], 1000)
    for largest in (1000, max(map(lap, held))):
        play(1)
        assert agent.buffer.priorities(agent.buffer.ids()[-1]) == pytest.approx(largest)
        agent.buffer.update_priorities(agent.buffer.ids()[-2:], 1)
        run("target")


@of("MR.Q")
@pytest.mark.parametrize("discrete", [False, True])
def test_mrq(recipe, discrete):
    def update(*given):
        batch = run.sample(agent, *given)
        run("priority", self=agent, priority=lap_of(batch[0].reshape(256, -1)[:, 1]))
        return batch

    world, agent = World(frames=2), Names(buffer_size=100, batch_size=256, enc_horizon=5)
    run = recipe(self=agent, obs_shape=(1,), history=2, pixel_obs=False, action_dim=2, device="cpu")()
    experiment = Names(agent=agent, env=Names(action_dim=2, discrete=discrete, max_action=2.0))
    for step in world.steps(130):
        action = step.name % 2 if discrete else 2 * step.action
        step.action = np.float32([1 - action, action]) if discrete else step.action
        run(
            "step",
            self=experiment,
            action=action,
            **named(step, "state - reward next_state terminated truncated"),
        )
    # A step opens once the fifth after it is stored, and so does every step of an episode that terminates.
    held = world.log[-100:]
    starts = [step for step in held if len(ahead(step, 6)) == 6 or step.episode[-1].terminated]
    assert 20 < len(starts) < len(held) - 20
    collect(5, partial(update, 3, False), names := "obs action next_obs reward not_done")
    for horizon, whole, at in [(5, True, slice(None)), (3, False, 0)]:
        rule = {
            s.name: (lap(s), window(ahead(s, horizon), horizon, TRANSITION, last_obs=True)) for s in starts
        }
        shaped = {"obs": lambda v, at=at: v["obs"][:-1][at], "action": lambda v, at=at: v["action"][at]}
        shaped["next_obs"] = lambda v, whole=whole: v["obs"][1:] if whole else v["obs"][-1]
        assert_follows(
            only(rule, "", **shaped, **COLUMNS), collect(20, partial(update, horizon, whole), names)
        )
    assert run("target").env_terminates
    assert agent.reward_scale == pytest.approx(np.mean([abs(step.reward) for step in held]))


@of("DrQ-v2")
def test_drq_v2(recipe):
    world = World(frames=3)
    cfg = Names(frame_stack=3, discount=0.99, seed=0, replay_buffer_size=100, batch_size=256, nstep=3)
    env = Names(observation_spec=lambda: world.observation_space, action_spec=lambda: world.action_space)
    run = recipe(self=Names(cfg=cfg, train_env=env))
    for step in world.steps(130):
        after = Names(observation=step.next_obs, reward=step.reward, discount=1.0 - step.terminated)
        after.last, env.step = partial(bool, step.done), lambda _, after=after: after
        run("step", time_step=Names(observation=step.obs), action=step.action)
    rule = uniform([step for step in world.log[-100:] if len(ahead(step, 3)) == 3], n_step=3)
    rule = only(rule, "obs action next_obs", reward=COLUMNS["reward"], discount=lambda v: [v["discount"]])
    assert_follows(rule, collect(16, run.self._replay_iter.__next__, "obs action reward discount next_obs"))


@of("TD-MPC2")
def test_td_mpc2(recipe, torch):
    def row(obs, action=(np.nan, np.nan), reward=np.nan, terminated=np.nan):
        values = {"obs": obs, "action": action, "reward": reward, "terminated": terminated}
        return pytest.importorskip("tensordict").TensorDict(
            {name: torch.tensor(np.float32([value])) for name, value in values.items()}, 1
        )

    def update():
        run()
        return [x.swapaxes(0, 1) for x in (run.obs, run.action, run.reward, 1 - run.terminated)]

    world, cfg = World(), Names(buffer_size=100, steps=500, seed=0, batch_size=256, horizon=3)
    run = recipe(cfg=cfg, make_env=lambda _: world)
    trainer = Names(buffer=run.buffer, cfg=cfg, _ep_idx=0)
    for episode in (episodes := world.episodes(130)):
        trainer._tds = [
            row(episode[0].obs),
            *(row(s.next_obs, s.action, s.reward, s.terminated) for s in episode),
        ]
        run("episode", self=trainer)
    starts = [step for step in world.log[-100:] if len(ahead(step, 3)) == 3]
    rule = {step.name: (1, window(ahead(step, 3), 3, TRANSITION, last_obs=True)) for step in starts}
    assert_follows(only(rule, "obs action", **COLUMNS), collect(16, update, "obs action reward not_done"))
    assert trainer._ep_idx == len(episodes)


@of("FastTD3")
def test_fasttd3(recipe, torch):
    def update():
        data = run().data.flatten_keys()
        assert torch.equal(data["next.critic_observations"], -data["next.observations"])
        return data

    world, tensordict = World(3), pytest.importorskip("tensordict").TensorDict
    args = Names(num_envs=3, num_steps=3, gamma=0.99, seed=0, buffer_size=33, batch_size=3 * 256)
    sizes = {"n_obs": 1, "n_critic_obs": 1, "n_act": 2, "envs": Names(asymmetric_obs=True)}
    run = recipe(args=args, device="cpu", TensorDict=tensordict, **sizes)
    for step in world.steps(45):
        now, after = ({"observations": x, "critic_observations": -x} for x in (step.obs, step.next_obs))
        flags = {"dones": torch.tensor(step.done).long(), "truncations": torch.tensor(step.truncated)}
        run("step", transition=now | {"next": after}, **flags, **named(step, "- actions rewards"))
    names = "obs=observations action=actions next_obs=next.observations reward=next.rewards done=next.dones"
    batch = collect(8, update, names + " truncated=next.truncations steps=next.effective_n_steps")
    batch["terminated"] = batch["done"] & ~batch["truncated"]
    for env in range(3):
        block = np.arange(len(batch["obs"])) // 256 % 3 == env
        rule = only(uniform([step for step in world.log[-99:] if step.env == env], n_step=3), FIVE + " steps")
        assert_follows(rule, {name: values[block] for name, values in batch.items()})


@of("FlashSAC")
def test_flashsac(recipe):
    world, cfg = World(3), Names(n_step=3, gamma=0.9, seed=0, buffer_max_length=100, sample_batch_size=256)
    run = recipe(self=Names(_cfg=cfg), observation_space=np.empty((3, 1)), action_space=np.empty((3, 2)))
    names = "observation action reward next_observation terminated truncated"
    held = run.play(world, "", transition=partial(named, names=names))
    names = "obs=observation action=action reward=reward next_obs=next_observation discount=terminated"
    batch = collect(20, lambda: run().batch, names)
    batch["discount"] = 0.9**3 * (1 - batch["discount"])  # as its target has it
    assert_follows(only(uniform(held, n_step=3, gamma=0.9), "obs action reward next_obs discount"), batch)


@of("BRO")
def test_bro(recipe):
    world = World(3)
    flags = Names(num_seeds=3, replay_buffer_size=33, seed=0, updates_per_step=10, batch_size=128)
    run = recipe(env=world, FLAGS=flags, Batch=lambda *values: values)
    names = "observations actions rewards next_observations - truns"
    held = run.play(world, names, capacity=99, masks=lambda step: 1.0 - step.terminated)
    batches = collect(1, lambda: run().batches, "obs action reward mask truncated next_obs")
    assert batches["action"].shape == (3, 10, 128, 2)
    for seed in range(3):
        batch = {name: np.concatenate(values[seed]) for name, values in batches.items()}
        rule = only(uniform([step for step in held if step.env == seed]), FIVE)
        assert_follows(rule, batch | {"terminated": 1 - batch["mask"]})


def dataset(steps, names):
    """A name that ends with a minus is of `1 - value`."""
    values = named(columns(steps), names)
    return {name.strip("-"): 1.0 - x if name.endswith("-") else x for name, x in values.items()}


@of("RLPD")
def test_rlpd(recipe):
    world, offline = World(), World(first_name=1000)
    offline.episodes(60)
    data = dataset(offline.log, "observations actions rewards next_observations masks-")
    flags = Names(seed=0, max_steps=100, offline_ratio=0.5, utd_ratio=20, batch_size=256)
    run = recipe(env=world, FLAGS=flags, ds=Names(dataset_dict=data | {"dones": columns(offline.log).done}))
    flags = {"mask": lambda step: 1.0 - step.terminated, "done": lambda step: step.done}
    held = run.play(world, "observation action reward next_observation", 130, **flags)
    batch = collect(1, lambda: run().batch, D4RL + " reward=rewards mask=masks")
    batch["terminated"], is_offline = 1 - batch["mask"], batch["obs"][:, 0] >= 1000
    assert is_offline.reshape(20, 256).sum(1).tolist() == [128] * 20
    for steps, rows in [(offline.log, is_offline), (held, ~is_offline)]:
        assert_follows(only(uniform(steps), FIVE), {name: values[rows] for name, values in batch.items()})


def assert_weights(batch, masses, drawn, beta, batch_size):
    inverse = np.array([masses[name] for name in drawn]).reshape(-1, batch_size) ** -beta
    assert np.allclose(batch["weight"].reshape(inverse.shape), inverse / inverse.max(1, keepdims=True))


@of("BBF")
@pytest.mark.parametrize(("n_step", "gamma"), [(10, 0.97), (3, 0.997)])
def test_bbf(recipe, n_step, gamma):
    given = {"n_step": n_step, "gamma": gamma, "dqn_loss": lambda batch: error_of(batch.obs[:, 0, -1])}
    run = recipe(envs=(world := World(3, frames=4)), capacity=60, seed=0, **given)
    held = run.play(world, " ".join(STEP), capacity=60)
    collect(50, lambda: run().batch)
    masses = {step.name: (error_of(step.name) + 1e-10) ** 0.5 for step in held}
    names, batch = (*TRANSITION, "discount"), collect(120, lambda: run().batch)
    windows = {step.name: window(ahead(step, 6), 6, names, n_step=n_step, gamma=gamma) for step in held}
    assert_follows({name: (mass, windows[name]) for name, mass in masses.items()}, batch)
    assert_weights(batch, masses, names_in(batch["obs"]), 0.5, 32)


@of("R2D2")
def test_r2d2(recipe):
    def td_error(batch):
        return -error_of(batch.obs[:, 40:120, 0]) - batch.obs[:, 40:41, 0] % 3

    world = World(3, [(170, True, False), (30, False, True), (95, False, True)])
    run = recipe(envs=world, capacity=800, seed=0, td_error=td_error)
    steps = run.play(
        world, " ".join(STEP), 330, 800, state=lambda step: np.tile(step.obs[..., None], (2, 512))
    )
    held, rule = {step.name: step for step in steps}, {}
    for step in held.values():
        if step.t % 40 == 0:
            past = [earlier for earlier in step.episode[: step.t][-40:] if earlier.name in held]
            names, before = ["action", "reward", "discount"], 40 - len(past)
            values = window(past + ahead(step, 80), 120, names, before=before, last_obs=True)
            errors = padded([error_of(later.name) + step.name % 3 for later in ahead(step, 80)], 80)
            values["state"] = np.full((1, 2, 512), 0 if before else past[0].name)
            rule[step.name] = (0.9 * errors.max() + 0.1 * errors.mean()) ** 0.9, values
    collect(20, lambda: run().batch)
    batch = collect(40, lambda: run().batch)
    drawn = names_in(batch["obs"][:, 40])
    assert_follows(rule, batch, drawn)
    assert_weights(batch, {name: mass for name, (mass, _) in rule.items()}, drawn, 0.6, 64)


@of("DreamerV3")
def test_dreamer_v3(recipe):
    def add(calls):
        for t in range(len(streams[0]), len(streams[0]) + calls):
            for env, stream in enumerate(streams):
                name, phase = 1 + 3 * t + env, t % (20 + env)
                is_last = phase == 19 + env and env > 0  # env 0 abandons its episodes
                stream.append({"image": [name], "is_first": phase == 0, "is_last": is_last})
                callbacks[0](stream[-1] | {"dyn/deter": 0, "log/steps": t}, env)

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

    spaces = dict.fromkeys(["is_first", "is_last"], fastbuf.Field((), "bool")) | {"image": fastbuf.Field(1)}
    spaces |= dict.fromkeys(["dyn/deter", "consec", "stepid"], fastbuf.Field())
    replay, callbacks, streams = Names(capacity=3 * 140, length=65), [], [[], [], []]
    given = {"embodied": Names(limiters=Names(wait=lambda ready, _: ready() or pytest.fail("it would wait")))}
    run = recipe(agent=Names(spaces=spaces), replay=replay, args=Names(envs=3, batch_size=3), **given)
    run("step", driver=Names(on_step=callbacks.append))
    assert not run.ready()
    for calls, queued, held in [(135, [0, 65], range(135 - 64)), (65, [130], range(200 - 140, 200 - 64))]:
        add(calls)
        replay.sample(16, "report")  # which leaves the queue alone
        batch, fresh = replay.sample(16, "train"), list(rule_for(queued))
        assert names_in(batch["image"])[: len(fresh)] == fresh
        assert_values(rule_for(held), names_in(batch["image"]), batch)
        assert (batch["stepid"].shape, batch["stepid"].dtype) == ((16, 65, 20), np.uint8)
        run(outs={"replay": {"stepid": batch["stepid"][:, 1:], "dyn/deter": -batch["image"][:, 1:, 0]}})
        written = run.rows.get(batch["image"][:, 1:, 0].astype(int) - 1)
        assert (written["dyn/deter"] == -written.image[..., 0]).all()
    batch = collect(200, partial(replay.sample, 16, "train"))
    assert_follows(rule_for(held), batch, names_in(batch["image"]))


@of("Q-chunking")
def test_q_chunking(recipe):
    world = World(endings=[(12, False, True)])
    for episode in world.episodes(48):
        episode[4].terminated = True  # a success, which does not end a dataset's episode
    data = dataset(world.log, "observations actions rewards next_observations masks- terminals")
    run = recipe(train_dataset=data, FLAGS=Names(buffer_size=100, seed=0, horizon_length=5), discount=0.9)
    online = World(first_name=1000)
    for step in online.steps(30):
        run("step", **named(step, "ob action int_reward next_ob terminated truncated"))
    rule = {}
    for step in world.log + online.log:
        values = window(ahead(step, 5), 5, TRANSITION)
        values["reward"] = [sum(0.9**i * r for i, r in enumerate(values["reward"][:k])) for k in range(1, 6)]
        values["mask"] = [not values["terminated"][:k].any() for k in range(1, 6)]
        rule[step.name] = 1, values | {"obs": step.obs}
    batch = collect(20, partial(run.chunks, 256), D4RL + " reward=rewards mask=masks valid=valid")
    assert_follows(only(rule, "obs action next_obs reward mask valid"), batch)


@of("QMIX")
def test_qmix(recipe, torch):
    class EpisodeBatch(dict):
        def __init__(self, scheme, groups, size, length, preprocess):
            super().__init__({name: torch.zeros(size, length, *shape) for name, shape in scheme.items()})
            self["filled"] = self["filled"].long()

        def update(self, values, ts=slice(None)):
            self["filled"][:, ts] = 1
            for name, value in values.items():
                self[name][:, ts] = value

    def laid_out(episode, length):
        state = np.array([*(step.obs for step in episode), episode[-1].next_obs])
        values = {"state": state, "obs": np.stack([state, 2 * state], 1), "filled": state > 0}
        values["avail_actions"] = values["obs"] % [2, 3] > 0
        values["actions"] = [[[step.name % 2], [step.name % 3]] for step in episode]
        values |= {name: [[getattr(step, name)] for step in episode] for name in ("reward", "terminated")}
        return {name: padded(value, length) for name, value in values.items()}

    episodes = World().episodes(330)
    scheme = {name: value.shape[1:] for name, value in laid_out(episodes[0], 13).items()}
    args, given = Names(seed=0, buffer_size=25, n_agents=2, batch_size=32), {"EpisodeBatch": EpisodeBatch}
    run = recipe(scheme=scheme, groups={}, preprocess={}, args=args, env_info={"episode_limit": 12}, **given)
    for pair in zip(episodes[::2], episodes[1::2], strict=False):
        batch = EpisodeBatch(scheme, {}, 2, 13, {})
        batch.update({k: torch.tensor(np.stack([laid_out(e, 13)[k] for e in pair])) for k in scheme})
        run("episode", episode_batch=batch)
    held = [step for episode in episodes[: len(episodes) // 2 * 2] for step in episode][-300:]
    rule = {step.name: (1, laid_out(step.episode, 13)) for step in held if step.t == 0}
    batch = collect(30, lambda: run().episode_sample)
    assert {len(set(names)) for names in np.reshape(names_in(batch["state"]), (30, 32))} == {32}
    assert_follows(rule, batch, names_in(batch["state"]))


@of("Agents that finish at different times")
def test_agents_that_finish_at_different_times(recipe):
    def step(action):
        names = "next_obs", "reward", "terminated", "truncated"
        return *({agent: getattr(steps[agent], name) for agent in action} for name in names), {}

    world, agents = World(3), ["a", "b", "c"]
    env = Names(possible_agents=agents, step=step)
    env.observation_space, env.action_space = lambda _: world.observation_space, lambda _: world.action_space
    run = recipe(env=env, capacity=100, seed=0)
    for _ in range(7):
        alive = agents[::-1]
        while alive:
            steps = {agent: next(world.walks[agents.index(agent)]) for agent in alive}
            run(
                "step",
                **{name: {a: getattr(s, name) for a, s in steps.items()} for name in ("obs", "action")},
            )
            alive = [agent for agent in alive if not steps[agent].done]
    assert_follows(uniform(world.log[-100:], n_step=3), collect(20, partial(run.buffer.sample, 256)))


@of("MuZero")
def test_muzero(recipe):
    def update():
        obs, *_ = batch = run().batch
        run("priority", index_info=run.index_batch, priorities=error_of(obs + np.arange(4)))
        return batch

    np.random.seed(0)  # noqa: NPY002 - as muzero-general does
    config = Names(action_space=range(4), seed=0, observation_shape=(1,), replay_buffer_size=5, max_moves=12)
    config.num_unroll_steps, config.batch_size, world = 3, 128, World()
    own = Names(config=config, compute_target_value=lambda game, t: -game.root_values[t])
    run, rule = recipe(self=own, config=config), {}
    for episode in world.episodes(80):
        steps = columns(episode)
        game = Names(observation_history=[*steps.obs, steps.next_obs[-1]], root_values=steps.name)
        game.action_history, game.reward_history = [0, *steps.name % 4], [0, *steps.reward]
        game.child_visits, game.priorities = np.eye(4)[steps.name % 3], error_of(steps.name)
        run("game", game_history=game)
    for step in (held := world.log[-60:]):
        later = ahead(step, 4)
        leading = [s for s in step.episode[max(step.t - 1, 0) : step.t + 3] if s.name >= held[0].name]
        values = {"value": padded([-s.name for s in later], 4)}
        values["reward"] = padded([s.reward for s in leading], 4, before=leading[0] is step)
        values["policy"] = [*(np.eye(4)[s.name % 3] for s in later), *[[0.25] * 4] * (4 - len(later))]
        values["scale"] = [min(3, len(step.episode) + 1 - step.t)] * 4
        rule[step.name] = error_of(step.name), values
    batch = collect(60, update, "obs action value reward policy weight scale")
    assert_follows(rule, batch)
    assert_weights(batch, {name: mass for name, (mass, _) in rule.items()}, names_in(batch["obs"]), 1, 128)
    action, played = batch["action"][:, 1:], batch["value"][:, :-1]
    assert (action == -played % 4)[played < 0].all()
    assert set(action[played == 0]) == {0, 1, 2, 3}


@of("Diffusion Policy")
def test_diffusion_policy(recipe, torch):
    world = World(endings=[(length, False, True) for length in (30, 7, 8, 17, 12)])
    episodes, root = world.episodes(150), pytest.importorskip("zarr").open_group("pusht.zarr", mode="w")
    steps = columns(world.log)
    root["data/state"], root["data/action"] = np.tile(steps.obs, 5), steps.action
    root["data/img"] = steps.obs[:, None, None] * np.ones((4, 4, 1), np.float32) * np.float32([1, 2, 3])
    root["meta/episode_ends"] = np.cumsum([len(episode) for episode in episodes])
    cfg = Names(task=Names(dataset=Names(zarr_path="pusht.zarr")), dataloader={"batch_size": 64})
    run = recipe(cfg=cfg, DataLoader=torch.utils.data.DataLoader)

    (left_out,) = [e for e in episodes if e[0].name in run.validation.column("obs/state")]
    rule = {}
    for episode in (episode for episode in episodes if episode is not left_out):
        for first in range(-1, len(episode) - 16 + 7 + 1):  # up to 1 step of padding before, and 7 after
            rows = [episode[min(max(t, 0), len(episode) - 1)] for t in range(first, first + 16)]
            values = {"agent_pos": [[s.name] * 2 for s in rows[:2]], "action": [s.action for s in rows]}
            values["image"] = [[np.full((4, 4), c * s.name / 255) for c in (1, 2, 3)] for s in rows[:2]]
            rule[rows[1].name] = 1, values
    batch = joined([copied(b["obs"] | {"action": b["action"]}) for b in run.train_dataloader])
    drawn = names_in(batch["agent_pos"][:, 1])
    assert sorted(drawn) == sorted(rule)
    assert_values(rule, drawn, batch)


@of("Decision Transformer")
def test_decision_transformer(recipe):
    episodes, rule = World(endings=[(25, False, True), *MIXED]).episodes(100), {}
    paths = [
        dataset(episode, "observations actions rewards next_observations terminals") for episode in episodes
    ]
    given = {"state_mean": np.ones(1), "state_std": np.full(1, 2), "K": 20, "scale": 10, "max_ep_len": 22}
    run = recipe(trajectories=paths, device="cpu", **given)
    for episode in episodes:  # an episode drawn by its length and a step within it is a step drawn uniformly
        for step in episode:
            values = window(rows := ahead(step, 20), 20, ["obs", "action", "terminated"])
            values["reward"] = padded([[row.reward] for row in rows], 20)
            values["timestep"] = padded([min(row.t, 21) for row in rows], 20)
            values["rtg"] = padded([[sum(s.reward for s in episode[row.t :]) / 10] for row in rows], 21)
            rule[step.name] = 1, values
    batch = collect(60, partial(run.get_batch, 64), "obs action reward terminated rtg timestep valid")
    assert_follows(rule, batch | {"obs": 2 * batch["obs"] + 1})


@of("OGBench")
def test_ogbench(recipe):
    world = World(endings=[(4, False, True)])
    episodes, steps = world.episodes(12), world.log
    data = {
        "observations": np.array([x for e in episodes for x in (*(step.obs for step in e), e[-1].next_obs)]),
        "actions": np.array([step.action for episode in episodes for step in (*episode, episode[-1])]),
        "terminals": np.tile([0.0, 0, 0, 1, 1], 3),
        "valids": np.tile([1.0, 1, 1, 1, 0], 3),
    }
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

    run = recipe(train_dataset=data, FLAGS=Names(seed=0), config={"discount": 0.99, "batch_size": 1024})
    batch = collect(
        40, lambda: run().batch, D4RL + " reward=rewards mask=masks value=value_goals actor=actor_goals"
    )
    for rule, goals in [(value_rule, batch["value"]), (actor_rule, batch["actor"])]:
        assert_follows(rule, batch, list(zip(names_in(batch["obs"]), names_in(goals), strict=True)))
