"""Every public call, as a function whose defaults are valid arguments. `test_fuzz.py` replaces those."""

import importlib.util
from functools import cached_property

import gymnasium
import numpy as np
from support import held, host, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import Field, classic, samplers

GOALS = {"achieved_goal": Field((2,)), "desired_goal": Field((2,)), "more": (Field((2,), "uint8"),)}
BOX, CHOICE = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(3)
PRIORITY = proportional(beta_increment=0.001)
ONE, TWO, SQUARE, FLAGS = Field(), np.ones(2), np.ones((2, 2)), np.zeros(2, bool)
IDS = (4, 5)


def goals(achieved=SQUARE, more=(SQUARE,)):
    return {"achieved_goal": achieved, "desired_goal": SQUARE, "more": more}


def distance(achieved, desired):
    return host(achieved)[:, 0] - host(desired)[:, 0]


class World:
    """The buffers that calls work on. Each is made when it is first used."""

    def __init__(self, backend):
        self.backend, self.buffers = backend, []
        self.place = {"backend": backend, "output": "numpy"}

    def filled(self, buffer):
        self.buffers.append(buffer)
        for _ in range(4):
            self.advance(buffer)
        return buffer

    @staticmethod
    def advance(buffer):
        if isinstance(buffer, fastbuf.ReplayBuffer) and buffer.num_envs:
            buffer.add(goals(), [1, 2], [len(buffer), 1], goals(), False)
        elif "count" in buffer.fields:
            buffer.extend(x=SQUARE * len(buffer), count=[1, 2])

    def replay_like(self):
        options = {"num_envs": 2, "n_step": 2, "frame_stack": {"more": 2}, "priority": PRIORITY}
        return make_replay(self.backend, 7, GOALS, extras={"cost": Field(default=0)}, **options)

    @cached_property
    def replay(self):
        return self.filled(self.replay_like())

    @cached_property
    def ended(self):
        buffer = self.filled(self.replay_like())
        buffer.end_episode()
        self.advance(buffer)
        buffer.end_episode()
        return buffer

    @cached_property
    def records(self):
        return self.filled(make_buffer(self.backend, 7, {"x": Field((2,)), "count": Field((), "uint8")}))

    @cached_property
    def hindsight(self):
        return fastbuf.Hindsight(self.replay, distance)

    @cached_property
    def mix(self):
        return fastbuf.Mix([(self.hindsight, 1), (self.filled(self.replay_like()), 2)])

    def classic(self, cls, arguments, method, values):
        if cls.__name__ not in vars(self):
            made = vars(self)[cls.__name__] = cls(*arguments, backend=self.backend, seed=0)
            self.buffers.append(made.buffer)
            for _ in range(8):
                getattr(made, method)(*values)
        return vars(self)[cls.__name__]

    def present_and_future(self):
        """All that can be seen of the buffers, now and after a step. An index in `nbytes` is only a cache."""
        seen = {}
        for number, buffer in enumerate(self.buffers):
            now = {name: value for name, value in buffer.stats().items() if name != "nbytes"}
            now["held"] = held(buffer)
            if buffer.priority:
                now["priorities"] = buffer.priorities(buffer.ids())
            self.advance(buffer)
            seen[number] = now | {"draw": host(buffer.sample(8)), "held later": held(buffer)}
        return seen


def dataset(**changes):
    columns = {"obs": SQUARE, "action": TWO, "reward": TWO, "next_obs": SQUARE, "terminated": FLAGS}
    return columns | changes


def saved(w):
    if "file" not in vars(w):
        w.replay.save("saved")  # prioritized, so that no storage_dir can make a huge capacity fit
        w.file = "saved"
    return w.file


def step(method):
    def call(w, obs=None, goal=SQUARE, more=(SQUARE,), action=(1, 2), reward=TWO, terminated=FLAGS,
             truncated=None, priority=None, cost=None):  # fmt: skip
        obs = goals() if obs is None else obs
        return getattr(w.replay, method)(
            obs, action, reward, goals(goal, more), terminated, truncated, priority=priority, cost=cost
        )

    return call


def with_rows(w, rows=TWO):
    """Every column has as many rows, so that only their number can be wrong."""
    return fastbuf.load_dataset(dict.fromkeys(dataset(), rows), **w.place)


# fmt: off
CALLS = {
    "Field": lambda w, shape=(2,), dtype="int8", default=None: Field(shape, dtype, default),
    "Field of any size": lambda w, default=0: Field((10**6, 10**6), default=default),
    "Prioritized": lambda w, alpha=1, beta=1, beta_increment=0, eps=0, floor=0, normalize="batch",
        initial="seen": fastbuf.Prioritized(alpha, beta, beta_increment, eps, floor, normalize, initial),
    "Buffer": lambda w, capacity=4, fields=None, spec=ONE, priority=PRIORITY, output="numpy", device=None,
        seed=0, storage_dir=None: fastbuf.Buffer(capacity, {"x": spec} if fields is None else fields,
        priority=priority, backend=w.backend, output=output, device=device, seed=seed,
        storage_dir=storage_dir),
    "Buffer elsewhere": lambda w, backend="numba": make_buffer(backend),
    "ReplayBuffer": lambda w, capacity=4, obs=BOX, action=CHOICE, extras=None, num_envs=2, frame_stack=2,
        n_step=1, gamma=1: fastbuf.ReplayBuffer(capacity, obs, action, extras=extras, num_envs=num_envs,
        frame_stack=frame_stack, n_step=n_step, gamma=gamma, **w.place),
    "nested stacks": lambda w, stacks=None, more=2:
        make_replay(w.backend, obs=GOALS, frame_stack={"more": more} if stacks is None else stacks),
    "from_env": lambda w, env=None, capacity=4:
        fastbuf.ReplayBuffer.from_env(Room() if env is None else env, capacity, **w.place),
    "record": lambda w, env=None, buffer=None: fastbuf.record(Room() if env is None else env,
        make_replay("numba", obs=BOX) if buffer is None else buffer),
    "Buffer.add": lambda w, x=TWO, count=1, priority=None: w.records.add(x=x, count=count, priority=priority),
    "Buffer.extend": lambda w, x=SQUARE, count=(1, 2): w.records.extend(x=x, count=count),
    "Buffer.update": lambda w, ids=IDS, x=SQUARE, count=(1, 2): w.records.update(ids, x=x, count=count),
    "Buffer.get": lambda w, ids=IDS: w.records.get(ids),
    "Buffer.sample": lambda w, batch_size=2, beta=None: w.records.sample(batch_size, beta=beta),
    "add": step("add"),
    "add to some": lambda w, env_ids=(1, 0), where=None:
        w.replay.add(goals(), (1, 2), TWO, goals(), False, env_ids=env_ids, where=where),
    "extend": step("extend"),
    "extend an env": lambda w, env_id=1: w.replay.extend(goals(), (1, 2), TWO, goals(), False, env_id=env_id),
    "end_episode": lambda w, env_ids=(1,): w.replay.end_episode(env_ids),
    "get": lambda w, ids=IDS, n_step=None: w.replay.get(ids, n_step=n_step),
    "update": lambda w, ids=IDS, reward=TWO, cost=TWO: w.replay.update(ids, reward=reward, cost=cost),
    "update_priorities": lambda w, ids=IDS, priorities=2.0: w.replay.update_priorities(ids, priorities),
    "priorities": lambda w, ids=IDS: w.replay.priorities(ids),
    "sample": lambda w, batch_size=2, beta=None, out=None: w.replay.sample(batch_size, beta=beta, out=out),
    "epoch": lambda w, batch_size=7, shuffle=True, drop_last=False:
        list(w.replay.epoch(batch_size, shuffle=shuffle, drop_last=drop_last)),
    "sample_sequences": lambda w, batch_size=2, length=2, boundary="cross", fields=None, beta=None:
        w.replay.sample_sequences(batch_size, length, boundary=boundary, fields=fields, beta=beta),
    "sample's options": lambda w, batch_size=(2, 2), fields=("obs",), n_step=2, sampler=None:
        w.replay.sample(batch_size, fields=fields, n_step=n_step, sampler=sampler),
    "a sampler's results": lambda w, ids=IDS, weights=TWO:
        w.replay.sample(2, sampler=lambda *_: (ids, weights)),
    "Recent": lambda w, newest=3: w.replay.sample(2, sampler=samplers.Recent(newest, ignore_priorities=True)),
    "Choices.draw": lambda w, shape=(2,), random=None, env_ids=None, distinct=False: w.replay.choices().draw(
        shape, np.random.default_rng(0) if random is None else random, env_ids=env_ids, distinct=distinct),
    "get's options": lambda w, ids=(4, -1), fields=None, pad=True, out=None:
        w.replay.get(ids, fields=fields, pad=pad, out=out),
    "column": lambda w, name="timestep": w.replay.column(name),
    "get_sequences": lambda w, ids=IDS, before=1, last_obs=True, time_major=False, steps=2, n_step=1:
        w.replay.get_sequences(ids, 2, before=before, last_obs=last_obs, time_major=time_major,
        fields={"obs": steps}, n_step=n_step),
    "starts": lambda w, length=2, boundary="cross", stride=2:
        w.replay.starts(length, boundary=boundary, stride=stride),
    "sample_episodes": lambda w, n=1, max_length=None, replace=True, fields=None, out=None:
        w.ended.sample_episodes(n, max_length=max_length, replace=replace, fields=fields, out=out),
    "subset": lambda w, first_ids=(), capacity=None: w.ended.subset(first_ids, capacity=capacity),
    "split": lambda w, fraction=0.5, seed=None: w.ended.split(fraction, seed),
    "Goals": lambda w, buffer=None, current=0, future=1, discount=0.5: fastbuf.Goals(
        w.replay if buffer is None else buffer, current=current, future=future, discount=discount).sample(2),
    "seed": lambda w, n=0: w.replay.seed(0 if n is None else n),
    "set alpha": lambda w, value=1: setattr(w.replay, "alpha", value),
    "set max_priority": lambda w, value=1: setattr(w.replay, "max_priority", value),
    "Mix.shares": lambda w, value=(1, 1): setattr(w.mix, "shares", value),
    "Mix.sample's options": lambda w, fields=None, n_step=None, out=None:
        w.mix.sample((2, 3), fields=fields, n_step=n_step, out=out),
    "set n_step": lambda w, value=1: setattr(w.replay, "n_step", value),
    "set gamma": lambda w, value=1: setattr(w.replay, "gamma", value),
    "set beta": lambda w, value=1: setattr(w.replay, "beta", value),
    "save": lambda w, path="file", compress=False, progress=False:
        w.records.save(path, compress=compress, progress=progress),
    "load": lambda w, path=None, output=None, device=None, capacity=None, storage_dir=None: fastbuf.load(
        saved(w) if path is None else path, backend=w.backend, output=output, device=device,
        capacity=capacity, storage_dir=storage_dir),
    "load_dataset": lambda w, source=None, capacity=None, keys=None, alignment=None, max_episode_steps=None,
        obs=None, action=None, extras=None: fastbuf.load_dataset(dataset() if source is None else source,
        capacity=capacity, keys=keys, alignment=alignment, max_episode_steps=max_episode_steps,
        observation_space=obs, action_space=action, extras=extras, **w.place),
    "dataset columns": lambda w, obs=SQUARE, action=TWO, reward=TWO, terminated=FLAGS, name="obs":
        fastbuf.load_dataset(dataset(obs=obs, action=action, reward=reward, terminated=terminated),
        keys={"obs": name}, **w.place),
    "dataset rows": with_rows,
    "Hindsight": lambda w, buffer=None, reward_fn=distance, terminated_fn=None, strategy="final", ratio=1:
        fastbuf.Hindsight(w.replay if buffer is None else buffer, reward_fn, terminated_fn=terminated_fn,
        strategy=strategy, ratio=ratio),
    "Hindsight.sample": lambda w, batch_size=2, beta=None: w.hindsight.sample(batch_size, beta=beta),
    "Hindsight.ratio": lambda w, value=1: setattr(w.hindsight, "ratio", value),
    "Hindsight's results": lambda w, rewards=TWO, endings=FLAGS:
        fastbuf.Hindsight(w.replay, lambda *_: rewards, terminated_fn=lambda *_: endings).sample(1),
    "Mix": lambda w, parts=None, share=1: fastbuf.Mix([(w.records, share)] if parts is None else parts),
    "Mix.sample": lambda w, batch_size=3, beta=None: w.mix.sample(batch_size, beta=beta),
    "Mix with a late refusal": lambda w, rewards=TWO:
        fastbuf.Mix([(w.hindsight, 2), (w.replay, 1), (fastbuf.Hindsight(w.replay, lambda *_: rewards), 1)])
        .sample(4),
    "Mix.update_priorities": lambda w, ids=(8, 9), priorities=2.0: w.mix.update_priorities(ids, priorities),
    "Batch": lambda w, key="x": w.records.get(IDS)[key],
    "Batch assignment": lambda w, key="x": w.records.get(IDS).__setitem__(key, TWO),
    "ReplayMem": lambda w, obs_dim=2, act_dim=1, size=4:
        classic.ReplayMem(obs_dim, act_dim, size, backend=w.backend),
    "ReplayMem.add_sample": lambda w, obs=TWO, act=1, rwd=1, end=0: mem(w).add_sample(obs, act, rwd, end),
    "ReplayMem.get_batch": lambda w, batch_size=2: mem(w).get_batch(batch_size),
    "Transitions": lambda w, key=0: classic.Transitions(*range(5))[key],
}

WITH_TORCH = {
    "Buffer for torch": lambda w, device=None: make_buffer("numba", output="torch", device=device),
    "Batch of tensors": lambda w, key="state": transitions(w).buffer.get(IDS)[key],
    "ReplayMemory": lambda w, state_dim=2, action_dim=1, capacity=4, device="cpu":
        classic.ReplayMemory(state_dim, action_dim, capacity, device, backend=w.backend),
    "ReplayMemory.append": lambda w, state=TWO, action=1, reward=1, mask=1:
        w.classic(classic.ReplayMemory, (2, 1, 7), "append", (TWO, 1, 1, TWO, 1))
        .append(state, action, reward, TWO, mask),
    "DiffusionMemory.sample": lambda w, batch_size=2: diffusion(w).sample(batch_size),
    "DiffusionMemory.replace": lambda w, idxs=IDS, actions=TWO: diffusion(w).replace(idxs, actions),
    "PrioritizedReplayBuffer": lambda w, state=BOX, action=CHOICE, size=4, alpha=1, beta=1, step=0, seed=0:
        classic.PrioritizedReplayBuffer(state, action, size, alpha, beta, step, seed, backend=w.backend),
    "PrioritizedReplayBuffer.add": lambda w, state=TWO, action=1, done=0:
        prioritized(w).add(state, action, 1, done, TWO),
    "PrioritizedReplayBuffer.update_priorities": lambda w, indices=IDS, priorities=0.5:
        prioritized(w).update_priorities(indices, priorities),
    "TransitionMemory.add_transition": lambda w, state=TWO, done=0:
        transitions(w).add_transition(state, 1, TWO, 1, done),
    "SequentialMemory.add_transition": lambda w, state=TWO, done=0:
        transitions(w, classic.SequentialMemory).add_transition(state, 1, TWO, 1, done),
    "SequentialMemory.sample": lambda w, batch_size=2, length=2:
        transitions(w, classic.SequentialMemory).sample(batch_size, length),
}

WITH_JAX = {
    "Buffer for jax": lambda w, device="cpu": make_buffer("numba", output="jax", device=device),
    "JaxReplayMemory.sample": lambda w, batch_size=2, key=np.ones(2, "u4"):  # noqa: B008
        transitions(w, classic.JaxReplayMemory).sample(batch_size, key),
}
# fmt: on

OPTIONAL = {
    name: call
    for library, calls in (("torch", WITH_TORCH), ("jax", WITH_JAX))
    if importlib.util.find_spec(library)
    for name, call in calls.items()
}


class Room(gymnasium.Env):
    observation_space, action_space = BOX, CHOICE


def mem(w):
    return w.classic(classic.ReplayMem, (2, 1, 7), "add_sample", (TWO, 1, 1, 0))


def diffusion(w):
    return w.classic(classic.DiffusionMemory, (2, 1, 7), "append", (TWO, 1))


def prioritized(w):
    return w.classic(classic.PrioritizedReplayBuffer, (BOX, CHOICE, 7, 1, 1, 0), "add", (TWO, 1, 1, 0, TWO))


def transitions(w, cls=classic.TransitionMemory):
    return w.classic(cls, (2, 1, 7), "add_transition", (TWO, 1, TWO, 1, 0))
