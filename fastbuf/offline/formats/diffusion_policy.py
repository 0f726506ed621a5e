"""Diffusion Policy's replay buffer: columns under `data`, and `meta/episode_ends`."""

from fastbuf.offline.columns import NestedNames
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.names import plain
from fastbuf.offline.steps import LoadOptions, Table


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    data, meta = source.group("data"), source.group("meta")
    if data is None or meta is None or not meta.has("episode_ends"):
        return None
    roles: dict[str, NestedNames] = {"ends": f"{source.name('meta')}/{meta.name('episode_ends')}"}
    home = f"{source.name('data')}/"
    taken = {name.removeprefix(home) for name in request.keys.values() if isinstance(name, str)}
    others = {*taken, *(request.extras or ()), *(key for key in data.keys if plain(key).startswith("next"))}
    if parts := data.observations(others):
        roles["obs"] = one_or_dict(parts)
    tree = {**data.tree, **{key: node for key, node in source.tree.items() if key != home[:-1]}}
    return Table(tree, "Diffusion Policy", roles, home=home)
