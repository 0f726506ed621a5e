"""robomimic, and LIBERO and Isaac Lab, which follow it: `data/demo_i/{obs, actions, rewards, dones}`."""

from fastbuf.offline import groups
from fastbuf.offline.containers import hdf5
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_LIBERO = (
    "LIBERO records each observation after its row's action. Rows are paired as LIBERO trains on them. For "
    "the action that was taken from each observation, pass alignment='dummy_row'."
)


def tables(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    if not (paths := source.episodes("data/demo")):
        return None
    episodes = groups.in_groups(source.tree, paths, request.split)
    # Isaac Lab may start with a demo that has no steps.
    first, last = (DatasetTree(episodes.tree(episodes.labels[i])) for i in (0, -1))
    dones = first.name("dones") or last.name("dones")
    explicit = first.name("terminated", "truncated", "terminals", "timeouts") or request.keys.get("truncated")
    name, notes = "Isaac Lab" if first.has("initial_state") else "robomimic", []
    if "bddl_file_name" in hdf5.attributes(source.tree[paths[0].partition("/")[0]]):
        name, notes = "LIBERO", [] if request.alignment or first.has("next_obs") else [_LIBERO]
    roles = {"terminated": dones} if dones and not explicit else {}
    return groups.tables(episodes, Table({}, name, roles, notes=notes), request)
