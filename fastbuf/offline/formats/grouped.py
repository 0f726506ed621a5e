"""The simpler formats that keep each episode apart. Each gives a table for each run of like episodes."""

import re
from collections import defaultdict

from fastbuf.offline import groups
from fastbuf.offline.columns import TUPLE_PART, Tree, tree_of
from fastbuf.offline.containers import hdf5
from fastbuf.offline.formats import isaaclab
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import LoadOptions, Table

_LIBERO = (
    "LIBERO records each observation after its row's action. Rows are paired as LIBERO trains on them. For "
    "the action that was taken from each observation, pass alignment='dummy_row'."
)
_NUMBERED = re.compile(r"(ep|episode|traj|trajectory|demo|rollout|)[\W_]?\d+", re.IGNORECASE)
_D3RLPY_NAME = re.compile(r"(.*?\D)_(\d+)(?:_(\d+))?")  # a column, an episode, and a part of a tuple


def robomimic(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    """robomimic, and LIBERO and Isaac Lab, which follow it: `data/demo_i/{obs, actions, rewards, dones}`."""
    if not (paths := source.episodes("data/demo")):
        return None
    episodes = groups.in_groups(source.tree, paths, request)
    # Isaac Lab may start with a demo that has no steps.
    first, last = (DatasetTree(episodes.tree(episodes.labels[i])) for i in (0, -1))
    dones = first.name("dones") or last.name("dones")
    explicit = first.name("terminated", "truncated", "terminals", "timeouts") or request.keys.get("truncated")
    roles = {"terminated": dones} if dones and not explicit else {}
    is_libero = "bddl_file_name" in hdf5.attributes(source.tree[paths[0].partition("/")[0]])
    demo = last if last.has("actions") else first
    kind = request.format or ("libero" if is_libero else "isaaclab" if isaaclab.is_demo(demo) else "")
    if kind == "isaaclab":
        demos = (DatasetTree(episodes.tree(label)) for label in episodes.labels)
        demo = next((demo for demo in demos if demo.has("actions")), first)
        return isaaclab.tables(source.tree, episodes, demo, Table({}, "Isaac Lab", roles), request)
    notes = [_LIBERO] * (kind == "libero" and not (request.alignment or first.has("next_obs")))
    like = Table({}, "LIBERO" if kind == "libero" else "robomimic", roles, notes=notes)
    return groups.tables(episodes, like, request)


def maniskill(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    """ManiSkill: `traj_i/{obs, actions, terminated, truncated, env_states}`, with one more observation."""
    if not (paths := source.episodes("traj")):
        return None
    episodes = groups.in_groups(source.tree, paths, request)
    first = DatasetTree(episodes.tree(episodes.labels[0]))
    if not (request.format or (first.has("actions") and first.name("env_states", "success", "terminated"))):
        return None
    roles, notes, obs = {}, [], first.group("obs")
    # The published demonstrations are recorded with obs_mode="none".
    lacks_obs = not first.name("obs", "observations") or (obs is not None and not obs.keys)
    if lacks_obs and "obs" not in request.keys and (states := first.name("env_states")):
        roles["obs"] = states
        notes.append(
            f"No observations were recorded, so the simulator's states in {states!r} serve as those."
        )
    return groups.tables(episodes, Table({}, "ManiSkill", roles, notes=notes), request)


def d3rlpy(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    """Version 2 has `observations_i`, `actions_i`, `rewards_i` and `terminated_i`. Version 1 is flat."""
    if source.has("terminals", "episode_terminals", "rewards"):
        return [Table(source.tree, "d3rlpy")]
    count = source.column("num_episodes")
    if count is None or not source.has("actions_0"):
        return None
    if request.split is not None:
        raise ValueError(f"A d3rlpy file lists no splits. Leave out split={request.split!r}.")
    places: dict[str, dict[str, str]] = defaultdict(dict)  # by episode and name within it
    for match in filter(None, map(_D3RLPY_NAME.fullmatch, source.keys)):
        name, episode, part = match.groups()
        places[episode][name if part is None else f"{name}/{TUPLE_PART.format(part)}"] = match[0]
    if len(places) != (declared := int(count.whole()[0])):
        raise ValueError(
            f"The file declares {declared:,} episodes and has {len(places):,}, so it is cut short or "
            "damaged. Write it again."
        )

    def tree(label: str) -> Tree:
        return tree_of({name: source.tree[key] for name, key in places[label].items()})

    episodes = groups.EpisodeGroups(
        sorted(places, key=int),
        tree,
        lambda label: list(places[label]),
        lambda label, name: groups.column_at(source.tree, places[label].get(name, name), name),
    )
    return groups.tables(episodes, Table({}, "d3rlpy"), request)


def numbered(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    """Any other file with a group for each episode: those of `episodes=`, or numbered ones."""
    paths = source.chosen or _numbered_paths(source)
    if not paths:
        return None
    return groups.tables(groups.in_groups(source.tree, paths, request), Table({}), request)


def _numbered_paths(source: DatasetTree) -> list[str]:
    """At the top, or in a group with a usual name. Groups such as "agent_0" are no episodes."""
    if any(role_of(key) == "action" for key in source.keys):
        return []
    for folder in ("", "data", "episodes", "trajectories", "demos"):
        inner = source.group(folder) if folder else source
        for key in inner.keys if inner else ():
            if match := _NUMBERED.fullmatch(key):
                return source.episodes(f"{folder}/{match[1]}".lstrip("/"))
    return []
