"""Episodes whose values say where they belong, to be written in any layout.

In episode e, observation t is 100 * e + t. The action taken from it is that plus 0.5, and earns that plus 1.
"""

import math
import re

import numpy as np
import pytest
from support import held

from fastbuf import load_dataset


def load(source, **options):
    return load_dataset(source, **{"output": "numpy", "gamma": 0.5, **options})


def episode(number, steps, ending=""):
    """With one more observation than steps. `ending` is "T" for terminated, or "t" for truncated."""
    obs, last = np.float32(100 * number + np.arange(steps + 1)), np.arange(steps) == steps - 1
    return {
        "obs": np.stack([obs, -obs], 1),
        "actions": obs[:-1, None] + 0.5,
        "rewards": obs[:-1] + 1,
        "terminated": last & (ending == "T"),
        "truncated": last & (ending == "t"),
    }


def episodes(*plan):
    """From pairs of steps and ending."""
    return [episode(number, *one) for number, one in enumerate(plan)]


def with_next(one):
    return one | {"obs": one["obs"][:-1], "next_obs": one["obs"][1:]}


def without_final(one):
    return one | {"obs": one["obs"][:-1]}


def only(data, *names, **renamed):
    return {name: data[name] for name in names} | {name: data[old] for name, old in renamed.items()}


def flat(parts):
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def transitions(parts):
    columns = flat(map(with_next, parts))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def steps(buffer, part=None, rewards=True):
    """Each step as (obs, next_obs, ending), having checked that its action and reward belong to it."""
    got = held(buffer, n_step=1)
    obs, after = ((got[name] if part is None else got[name][part])[:, 0] for name in ("obs", "next_obs"))
    assert got["action"].reshape(-1).tolist() == (obs + 0.5).tolist()
    assert got["reward"].tolist() == ((obs + 1) * rewards).tolist()
    endings = ["T" * int(a) + "t" * int(b) for a, b in zip(got["terminated"], got["truncated"], strict=True)]
    return list(zip(obs.tolist(), after.tolist(), endings, strict=True))


def expected(*plan, final=True):
    """What `steps` should give. Without `final` observations, only a terminated last step stays."""
    result = []
    for number, (count, ending) in enumerate(plan):
        for obs in range(100 * number, 100 * number + count):
            if obs < 100 * number + count - 1:
                result.append((obs, obs + 1, ""))
            elif final or ending == "T":
                result.append((obs, obs + final, ending))
    return result


def unflagged(plan):
    return [(count, "") for count, _ in plan]


def notes(buffer):
    return " ".join(buffer.dataset_report.inferred)


NO_LIMIT = {"max_episode_steps": math.inf}
PLAN = ((3, "T"), (4, "t"), (1, "T"), (2, ""))


def answers(source, **options):
    """For each question in the refusal of a source, the arguments that it offers without a blank to fill."""
    with pytest.raises(ValueError, match="more than one way") as refusal:
        load(source, **options)
    line = re.compile(r"^    (\w+=.*?) (?:if|for|to|with|alone)\b", re.MULTILINE)
    questions = (line.findall(text) for text in str(refusal.value).split(" Pass\n")[1:])
    return [
        [eval(f"dict({call})", {"math": math}) for call in calls if not re.search(r"\b(N|NAME)\b", call)]
        for calls in questions
    ]
