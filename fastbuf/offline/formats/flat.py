"""The simpler formats whose columns hold all episodes, and so are one table."""

from typing import Any

import numpy as np

from fastbuf.offline import views
from fastbuf.offline.columns import Column, NestedNames
from fastbuf.offline.containers import arrow, hdf5
from fastbuf.offline.formats import torchrl
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.names import FLAGS, plain
from fastbuf.offline.steps import LoadOptions, Table

_IMITATION = (
    "imitation also sets 'terminal' at a time limit. These steps count as terminated, as they do there. If "
    "the episodes were cut short, pass keys={'truncated': 'terminal'}."
)
_LONGEST_EPISODE_BYTES = 1 << 24  # of TD-MPC2's rewards. A file may declare any size.


def tianshou(source: DatasetTree, request: LoadOptions) -> Table | None:
    """Tianshou's `save_hdf5`: a whole ring, or one for each env, under `_meta`, unwritten rows included."""
    root: Any = source.tree
    if getattr(root, "name", None) == "/_meta":  # only its parent says which rows are written
        source = DatasetTree(root := root.parent)
    attrs = hdf5.attributes(root)
    if "_meta" not in source.keys or "maxsize" not in attrs or not (newest := source.column("last_index")):
        return None
    size, lasts = int(attrs["maxsize"]), newest.whole()
    if (offsets := source.column("_offset")) and (lengths := source.column("_lengths")):
        rings = list(zip(offsets.whole().tolist(), lengths.whole().tolist(), lasts.tolist(), strict=True))
    else:
        rings = [(0, int(attrs["_size"]), int(lasts[0]))]
    if not any(length for _, length, _ in rings):
        raise ValueError("The Tianshou buffer is empty, and so has no fields. Save it after adding steps.")
    # The oldest row follows the newest, if the ring has wrapped.
    spans = [
        s for first, length, last in rings if length for s in ((last + 1, first + length), (first, last + 1))
    ]

    def written(column: Column) -> Column:
        if column.rows != size:
            raise ValueError(
                f"{column.name!r} holds pickled objects, and unpickling can run any code. Choose other "
                "columns with keys=."
            )
        return views.sliced(column, spans)

    seams = np.cumsum([length for _, length, _ in rings])
    return Table(views.mapped(root["_meta"], written), "Tianshou", seams=seams, home="_meta/")


def diffusion_policy(source: DatasetTree, request: LoadOptions) -> Table | None:
    """Diffusion Policy's replay buffer: columns under `data`, and `meta/episode_ends`."""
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


def imitation(source: DatasetTree, request: LoadOptions) -> Table | None:
    """imitation: `obs`, `acts`, `rews` and a `terminal` for each episode, as .npz or as Arrow files."""
    if not {"obs", "acts", "terminal"} <= {*source.keys}:
        return None
    tree, table = dict(source.tree), source.given.table if isinstance(source.given, arrow.ArrowTree) else None
    # Lists of infos show that a row is an episode.
    if table is not None and "infos" in tree and hasattr(table["infos"].type, "value_field"):
        for key in {"obs", "acts", "rews"} & tree.keys():
            tree[key], lengths = arrow.unnested(table, key)
            if key == "acts":
                ends = np.cumsum(lengths)
    elif (indices := source.column("indices")) and (acts := source.column("acts")):
        if indices.rows == acts.rows:
            return None
        ends = np.append(indices.whole(), acts.rows).astype(np.int64)  # it leaves out the last
        if (np.diff(ends, prepend=0) < 0).any():
            raise ValueError(
                "'indices' does not rise to the number of steps. Write it again, or pass format='d4rl'."
            )
        del tree["indices"]
    else:
        return None
    named = {"terminated", "truncated"} & request.keys.keys()
    return Table(tree, "imitation", ends=ends, notes=[] if named else [_IMITATION])


def tdmpc2(source: DatasetTree, request: LoadOptions) -> Table | None:
    """`obs`, `action` and `reward`, with NaN in each episode's first row. An axis may count episodes."""
    names, reward = {*map(plain, source.keys)} - {"task", "episode"}, source.column("reward", "rewards")
    has_flags = request.keys.keys() & {*FLAGS} or request.alignment not in (None, "dummy_row")
    if not reward or not (request.format or (names == {"obs", "action", "reward"} and not has_flags)):
        return None
    if reward.dtype.kind != "f" or not reward.shape or 0 in reward.shape:
        return None
    if reward.row_bytes > _LONGEST_EPISODE_BYTES or not np.isnan(reward.read(0, 1).flat[0]):
        return None  # which is then refused, for its format= or for having no flags
    table = Table(source.tree, "TD-MPC2", alignment="dummy_row")
    if len(reward.shape) > 1 + len(request.reward_shape) and reward.shape[1] > 1:
        return torchrl.folded(table, torchrl.lanes(reward.shape[:2], 1), 2)
    return table
