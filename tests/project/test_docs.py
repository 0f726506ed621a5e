"""The snippets in the docs run, and the links lead somewhere. A `py` fence marks code that is not run."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from offline.lerobot_files import lerobot

import fastbuf

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


RUN = [page for page in PAGES if snippets(page) and page.stem != "recipes"]  # which test_recipes.py runs


def played(envs, **options):
    buffer = fastbuf.ReplayBuffer.from_env(envs, 1000, **{"priority": fastbuf.Prioritized(), **options})
    envs = fastbuf.record(envs, buffer)
    envs.reset(seed=0)
    for _ in range(100):
        envs.step(envs.action_space.sample())
    return buffer


class Arm(gym.Env):
    """With the spaces of an env that LeRobot records."""

    pixels = gym.spaces.Dict(top=gym.spaces.Box(0, 255, (16, 32, 3), np.uint8))
    observation_space = gym.spaces.Dict(agent_pos=gym.spaces.Box(-999, 999, (2,)), pixels=pixels)
    action_space = gym.spaces.Box(-999, 999, (1,))

    def reset(self, **options):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def given(page, torch):
    """The names and files that a page takes for granted."""
    env, envs = gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    names = {"fastbuf": fastbuf, "env": env, "envs": envs, "buffer": played(envs), "td": torch.ones(256)}
    if page == "buffers":
        obs, _ = env.reset()
        step = dict(zip(["next_obs", "reward", "terminated", "truncated"], env.step(0), strict=False))
        return names | step | {"obs": obs, "action": 0}
    if page == "priorities":
        q = torch.nn.Linear(4, 1)
        return names | {"q": lambda obs, action: q(obs)[:, 0], "target": lambda obs: obs[:, 0]}
    if page == "torch":
        return names | {"torch": torch, "q": torch.nn.Linear(4, 1), "buffer": played(envs, n_step=3)}
    if page == "sequences":
        buffer = played(envs, extras={"state": fastbuf.Field((64,), default=0)})
        return names | {"buffer": buffer, "fresh_states": torch.ones(32, 20, 64), "errors": torch.ones(32)}
    if page == "goals":
        goals = dict.fromkeys(["achieved_goal", "desired_goal"], env.observation_space)
        env = gym.wrappers.TransformObservation(
            env, lambda obs: dict.fromkeys(goals, obs), gym.spaces.Dict(goals)
        )
        return names | {"buffer": played(gym.wrappers.Autoreset(env))}
    if page == "sampling":
        return names | {
            "buffer": played(envs, priority=None),
            "online": played(envs),
            "offline": played(envs),
        }
    if page == "offline":
        columns = names["buffer"].to_dict()
        with pytest.importorskip("h5py").File("halfcheetah-medium.hdf5", "w") as file:
            file.update(columns)
        obs, flags = columns["observations"], columns["terminals"]
        robot = {"observation.state": obs, "images/top": obs, "success": flags, "infos/action_log_probs": obs}
        with pytest.importorskip("h5py").File("lift.hdf5", "w") as file:
            file.update({"data/demo_0/obs": obs, "data/demo_0/actions": obs, "mask/train": ["demo_0"]})
        lerobot(Path("lerobot/pick_cube"), 3)
        names["envs"] = gym.vector.SyncVectorEnv([Arm] * 2)
        np.savez("robot.npz", **robot, actions=columns["actions"], rewards=columns["rewards"])
    return names if page in ("checkpoints", "offline", "scaling") else {}


@pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")
@pytest.mark.parametrize("page", RUN, ids=lambda page: page.stem)
def test_snippets_run(page, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = given(page.stem, torch)
    for code in snippets(page):
        exec(compile(code, str(page), "exec"), names)
    if page.stem == "README":
        assert names["batch"].obs.shape == (256, 4)
        assert names["buffer"].stats()["max_priority"] == pytest.approx(1 + 0.99 + 0.99**2)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    pattern = re.compile(r"\]\(([^):#]*)(?:#([^)]+))?\)")
    links = [
        (page.parent / (file or page.name), heading)
        for page in PAGES
        for file, heading in pattern.findall(page.read_text("utf-8"))
    ]
    assert len(links) > 10
    assert [
        link for link in links if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))
    ] == []


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index] == []


def test_the_reference_lists_no_internals():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert re.findall(r"=_[A-Z]\w*|\b(?:ticket|recipe|default_bytes)\b", text) == []
