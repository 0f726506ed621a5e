"""Any other file with a group for each episode: those of `episodes=`, or numbered ones."""

import re

from fastbuf.offline import groups
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import LoadOptions, Table


def tables(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    paths = source.chosen or _numbered(source)
    if not paths:
        return None
    return groups.tables(groups.in_groups(source.tree, paths, request.split), Table({}), request)


def _numbered(source: DatasetTree) -> list[str]:
    """At the top, or in a group with a usual name. Groups such as "agent_0" are no episodes."""
    if any(role_of(key) == "action" for key in source.keys):
        return []
    for folder in ("", "data", "episodes", "trajectories", "demos"):
        inner = source.group(folder) if folder else source
        for key in inner.keys if inner else ():
            if match := re.fullmatch(
                r"(ep|episode|traj|trajectory|demo|rollout|)[\W_]?\d+", key, re.IGNORECASE
            ):
                return source.episodes(f"{folder}/{match[1]}".lstrip("/"))
    return []
