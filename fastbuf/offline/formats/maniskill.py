"""ManiSkill: `traj_i/{obs, actions, terminated, truncated, env_states}`, with one more observation."""

from fastbuf.offline import groups
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table


def tables(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    if not (paths := source.episodes("traj")):
        return None
    episodes = groups.in_groups(source.tree, paths, request.split)
    first = DatasetTree(episodes.tree(episodes.labels[0]))
    if not first.has("actions") or not first.name("env_states", "success", "terminated"):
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
