"""The contract as a list of transitions: slow, plain, and sharing no logic with the package.

Every record is stored whole and nothing is ever deleted, so an id is an index into the list. Inputs must be
valid and already of their field's shape and dtype.
"""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from fastbuf import Field


def map_leaves(function, tree, *others):
    """Apply a function to the matching leaves of nested dicts and tuples."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves_of(tree):
    found = []
    map_leaves(found.append, tree)
    return found


def overwritten(old, new):
    """Return `old` with the leaves that `new` has replaced."""
    if isinstance(old, dict):
        return {key: overwritten(old[key], new[key]) if key in new else old[key] for key in old}
    if isinstance(old, tuple):
        return tuple(overwritten(*parts) for parts in zip(old, new, strict=True))
    return new


def same_bytes(first, second):
    return map_leaves(np.ndarray.tobytes, first) == map_leaves(np.ndarray.tobytes, second)


def to_bfloat16(values):
    """The nearest number with 8 significant bits and float32's exponents. `round` breaks ties to even."""

    def nearest(value):
        unit = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        return math.copysign(round(value / unit) * unit, value) if math.isfinite(value) else value

    with np.errstate(over="ignore"):
        return np.array([nearest(value) for value in values.ravel().tolist()], np.float32).reshape(
            values.shape
        )


def default_of(field):
    return None if field.default is None else np.full(field.shape, field.default, field.dtype)


@dataclass(eq=False, repr=False)
class Record:
    values: dict
    priority: float
    id: int
    env: int = 0
    timestep: int = 0
    has_next: bool = True
    preceded_by: "Record | None" = None  # the env's previous step, whatever its episode
    continued_by: "Record | None" = None
    followed_by: "Record | None" = None  # the env's next step, whatever its episode


class Model:
    """What `Buffer` does."""

    def __init__(self, capacity, fields, priority=None):
        self.capacity = capacity
        self.fields = fields
        self.batch_fields = fields
        self.priority = priority
        self.beta = priority.beta if priority else None
        self.records = []
        self.first_after_clear = 0
        self.largest_seen = 1.0
        self.stale_updates = 0

    def ids(self):
        return list(range(self.first_after_clear, len(self.records)))[-self.capacity :]

    def extend(self, rows, priorities=None):
        if priorities is None:
            priorities = [self.initial_priority()] * len(rows)
        else:
            self.largest_seen = max([self.largest_seen, *map(abs, priorities)])
        first = len(self.records)
        for values, priority in zip(rows, priorities, strict=True):
            defaults = map_leaves(default_of, self.fields)
            self.records.append(
                Record(self.rounded(overwritten(defaults, values)), abs(priority), len(self.records))
            )
        return list(range(first, len(self.records)))

    def rounded(self, values):
        return map_leaves(
            lambda field, value: to_bfloat16(value) if field.bfloat16 else value, self.fields, values
        )

    def clear(self):
        self.first_after_clear = len(self.records)

    def update(self, ids, rows):
        for index, values in self.last_writes(ids, rows).items():
            self.records[index].values = self.rounded(overwritten(self.records[index].values, values))

    def update_priorities(self, ids, priorities):
        for index, priority in self.last_writes(ids, priorities).items():
            self.records[index].priority = abs(priority)
            self.largest_seen = max(self.largest_seen, abs(priority))

    def last_writes(self, ids, values):
        """Pair held ids with their last value, and count the evicted ones."""
        held = self.ids()
        self.stale_updates += sum(index != -1 and index not in held for index in ids)
        return {index: value for index, value in zip(ids, values, strict=True) if index in held}

    def read(self, index):
        return self.records[index].values

    def get(self, ids, **options):
        """The id -1 gives zeros."""
        zeros = map_leaves(lambda field: np.zeros(field.shape, field.dtype), self.batch_fields)
        return self.batch(
            ids, [self.read(index, **options) if index >= 0 else zeros for index in np.ravel(ids)]
        )

    def batch(self, ids, rows):
        shape = np.shape(ids)

        def column(field, *values):
            return np.array(values, field.dtype).reshape(shape + field.shape)

        return {
            **map_leaves(column, self.batch_fields, *rows),
            "ids": np.array(ids, np.int64),
            "weight": np.ones(shape, np.float32),
        }

    def priorities(self):
        return [self.records[index].priority for index in self.ids()]

    def initial_priority(self):
        if self.priority and self.priority.initial == "held":
            return max(self.priorities(), default=0.0) or 1.0
        return self.largest_seen

    def masses(self):
        """Return the mass of every record that can be drawn, by id."""
        if not self.priority:
            return dict.fromkeys(self.ids(), 1.0)
        bases = [max(priority, self.priority.floor) + self.priority.eps for priority in self.priorities()]
        return {
            index: base**self.priority.alpha for index, base in zip(self.ids(), bases, strict=True) if base
        }

    def drawn(self, ids, beta=None, masses=None):
        """Return the weights of a batch that was just sampled, and move beta on."""
        if not self.priority:
            return [1.0] * len(ids)
        beta = self.beta if beta is None else beta
        self.beta = min(self.beta + self.priority.beta_increment, 1.0)
        masses = masses or self.masses()
        total = sum(masses.values())
        weights = {index: (len(self.ids()) * mass / total) ** -beta for index, mass in masses.items()}
        largest = max(weights[index] for index in (ids if self.priority.normalize == "batch" else weights))
        return [weights[index] / largest for index in ids]

    def stats(self):
        stats = {
            "size": len(self.ids()),
            "capacity": self.capacity,
            "added": len(self.records),
            "stale_updates": self.stale_updates,
        }
        if self.priority:
            total_mass = sum(self.masses().values())
            stats.update(beta=self.beta, max_priority=self.largest_seen, total_mass=total_mass)
        return stats


class ReplayModel(Model):
    """What `ReplayBuffer` does. Frame stacks do not appear, because they must not change any result."""

    def __init__(self, capacity, obs, action, extras, n_step, gamma, priority=None, reward_space=None):
        flag = Field((), "bool")
        step = {"obs": obs, "action": action, "reward": reward_space or Field(), "next_obs": obs}
        super().__init__(capacity, {**step, "terminated": flag, "truncated": flag, **extras}, priority)
        self.batch_fields = {**self.fields, "discount": Field(), "steps": Field((), "int64")}
        self.n_step = n_step
        self.gamma = gamma
        self.open_steps = {}  # by env: its last step, unless the episode has ended
        self.last_steps = {}
        self.episodes = 0
        self.breaks = 0

    def add_steps(self, envs, rows, priorities=None):
        ids = self.extend(rows, priorities)
        for env, index, row in zip(envs, ids, rows, strict=True):
            step = self.records[index]
            step.has_next = bool(row.get("has_next", True))
            step.env, step.preceded_by = env, self.last_steps.get(env)
            if env in self.last_steps:
                self.last_steps[env].followed_by = step
            self.last_steps[env] = step
            previous = self.open_steps.pop(env, None)
            if previous and same_bytes(previous.values["next_obs"], step.values["obs"]):
                previous.continued_by, step.timestep = step, previous.timestep + 1
            else:
                self.episodes += 1
                self.breaks += previous is not None
            if step.has_next and not (step.values["terminated"] or step.values["truncated"]):
                self.open_steps[env] = step
        return ids

    def end_episode(self, envs=None):
        for env in list(self.open_steps) if envs is None else envs:
            self.open_steps.pop(env, None)

    def clear(self):
        super().clear()
        self.end_episode()

    def window(self, index, length):
        """Return the values of up to `length` steps that continue each other, from the given one."""
        steps = [self.records[index]]
        while len(steps) < length and steps[-1].continued_by:
            steps.append(steps[-1].continued_by)
        return [{**step.values, "has_next": step.has_next} for step in steps]

    def returned(self, index, n_step):
        """Return the steps of an n-step return, which never bootstraps from a later placeholder."""
        first, *later = self.window(index, n_step)
        return [first, *(step for step in later if step["has_next"] or step["terminated"])]

    def read(self, index, n_step=None):
        return self.summed(self.returned(index, n_step or self.n_step))

    def summed(self, steps):
        last = steps[-1]
        return {
            **steps[0],
            "reward": sum(self.gamma**i * step["reward"].astype(float) for i, step in enumerate(steps)),
            "next_obs": last["next_obs"],
            "terminated": last["terminated"],
            "truncated": last["truncated"],
            "discount": 0.0 if last["terminated"] or not last["has_next"] else self.gamma ** len(steps),
            "steps": len(steps),
        }

    def sequence(self, index, length, boundary):
        """Return the ids of up to `length` steps from the given one."""
        link = "followed_by" if boundary == "cross" else "continued_by"
        steps = [self.records[index]]
        while len(steps) < length and getattr(steps[-1], link):
            steps.append(getattr(steps[-1], link))
        return [step.id for step in steps]

    def is_start(self, index, length, boundary, stride=1):
        ids = self.sequence(index, length, boundary)
        absorbed = boundary == "absorb" and self.records[ids[-1]].values["terminated"]
        fits = boundary in ("pad", "edge") or len(ids) == length or absorbed
        return fits and self.records[index].timestep % stride == 0

    def starts(self, *rule):
        """Return the mass of every start that can be drawn, by id."""
        return {index: mass for index, mass in self.masses().items() if self.is_start(index, *rule)}

    def derived(self, ids, n_step=None):
        """Return the derived fields. The id -1 gives zeros."""

        def column(dtype, function, shape=()):
            values = [function(self.records[i]) if i >= 0 else np.zeros(shape) for i in np.ravel(ids)]
            return np.array(values, dtype).reshape(np.shape(ids) + shape)

        def return_to_go(step):
            return sum(values["reward"].astype(float) for values in self.window(step.id, len(self.records)))

        return {
            "env_id": column(np.int64, lambda step: step.env),
            "timestep": column(np.int64, lambda step: step.timestep),
            "has_next": column(
                bool, lambda step: self.returned(step.id, n_step or self.n_step)[-1]["has_next"]
            ),
            "return_to_go": column(np.float32, return_to_go, self.fields["reward"].shape),
        }

    def history(self, index, length, boundary):
        """Return the ids of up to `length` held steps before the given one."""
        step, ids = self.records[index], []
        while len(ids) < length and (step.timestep or boundary == "cross"):
            if (step := step.preceded_by) is None or step.id not in self.ids():
                break
            ids.insert(0, step.id)
        return ids

    def sequences(self, starts, length, boundary, before=0, last_obs=False, n_step=1):
        """Return the batch of sequences from these starts, with the derived fields and without weights."""
        ids, shown, observations = [], [], []
        for start in starts:
            earlier, later = self.history(start, before, boundary), self.sequence(start, length, boundary)
            own, front, back = earlier + later, before - len(earlier), length - len(later)
            ids.append([-1] * front + own + [-1] * back)
            shown.append([own[0]] * front + own + [own[-1]] * back if boundary == "edge" else ids[-1])
            seen = [*(self.records[i].values["obs"] for i in own), self.records[own[-1]].values["next_obs"]]
            first, last = (
                (seen[0], seen[-1]) if boundary == "edge" else [map_leaves(np.zeros_like, seen[0])] * 2
            )
            observations.append(
                map_leaves(lambda *parts: np.stack(parts), *[first] * front, *seen, *[last] * back)
            )
        ids, batch = np.array(ids), {**self.get(shown, n_step=n_step), **self.derived(shown, n_step)}
        del batch["weight"]
        if last_obs:
            batch["obs"] = map_leaves(lambda *parts: np.stack(parts), *observations)
            del batch["next_obs"]
        return {**batch, "ids": ids, "valid": ids >= 0, "is_first": (ids >= 0) & (batch["timestep"] == 0)}

    def episode_table(self):
        """Return the columns of `episodes()`, as a dict for each episode."""
        held, table = self.ids(), []
        for index in held:
            first = self.records[index]
            if first.timestep and first.preceded_by.id in held:
                continue
            steps = [self.records[i] for i in self.sequence(index, len(held), "pad")]
            table.append(
                {
                    "first_id": index,
                    "env_id": first.env,
                    "length": len(steps),
                    "reward": pytest.approx(self.derived(index)["return_to_go"].tolist()),
                    "terminated": bool(steps[-1].values["terminated"]),
                    "truncated": bool(steps[-1].values["truncated"]),
                    "complete": first.timestep == 0 and self.open_steps.get(first.env) is not steps[-1],
                }
            )
        return table

    def goals(self, index, strategy):
        """Return every goal that hindsight may give a step."""
        later = [step for step in self.window(index, len(self.records)) if step["has_next"]]
        return [step["next_obs"]["achieved_goal"] for step in (later if strategy == "future" else later[-1:])]

    def relabeled(self, index, goal, reward_fn, terminated_fn):
        """Return what a step becomes under a new goal."""
        steps = []
        for step in [step for step in self.window(index, self.n_step) if step["has_next"]]:
            pair = step["next_obs"]["achieved_goal"][None], goal[None]
            steps.append(
                {
                    **step,
                    "obs": {**step["obs"], "desired_goal": goal},
                    "next_obs": {**step["next_obs"], "desired_goal": goal},
                    "reward": np.float32(reward_fn(*pair)[0]),
                    "terminated": terminated_fn(*pair)[0] if terminated_fn else step["terminated"],
                }
            )
            if steps[-1]["terminated"]:
                break
        return self.summed(steps)

    def stats(self):
        return {**super().stats(), "episodes": self.episodes, "breaks": self.breaks}
