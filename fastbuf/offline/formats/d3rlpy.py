"""d3rlpy. Version 2 has `observations_i`, `actions_i`, `rewards_i` and `terminated_i`. Version 1 is flat."""

import re
from collections import defaultdict

from fastbuf.offline import groups
from fastbuf.offline.columns import TUPLE_PART, Tree, tree_of
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_NAME = re.compile(r"(.*?\D)_(\d+)(?:_(\d+))?")  # a column, an episode, and a part of a tuple


def tables(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    if source.has("terminals", "episode_terminals", "rewards"):
        return [Table(source.tree, "d3rlpy")]
    count = source.column("num_episodes")
    if count is None or not source.has("actions_0"):
        return None
    if request.split is not None:
        raise ValueError(f"A d3rlpy file lists no splits. Leave out split={request.split!r}.")
    places: dict[str, dict[str, str]] = defaultdict(dict)  # by episode and name within it
    for match in filter(None, map(_NAME.fullmatch, source.keys)):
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
