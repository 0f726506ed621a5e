"""Join episodes that each lie in a group into one table, which is far quicker than a table for each."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fastbuf.arrays import squeezed
from fastbuf.fields import MAX_DEPTH
from fastbuf.nesting import leaves_of
from fastbuf.offline import names, progress, roles, views
from fastbuf.offline.columns import (
    Column,
    Deferred,
    NestedNames,
    Tree,
    children,
    column_of,
    find,
    has_rows,
    is_hdf5,
    leaves_in,
)
from fastbuf.offline.containers import hdf5
from fastbuf.offline.questions import Questions
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_SPLIT_GROUPS = ("mask", "splits")
_SEARCHED_LEVELS = 3


@dataclass(frozen=True)
class EpisodeGroups:
    """How to reach each episode of a source, by its label."""

    labels: Sequence[str]
    tree: Callable[[str], Tree]
    keys: Callable[[str], Sequence[object]]  # the top-level names of its tree, without opening any
    column: Callable[[str, str], Column | None]  # one array of its tree, by name


class _Model(NamedTuple):
    """The first episode that has a set of names."""

    label: str
    found: dict[str, NestedNames]
    obs: str  # this and `action` are arrays whose rows are counted
    action: str
    groups: dict[str, set[object]]  # what each group in its observations and actions holds


class _Episode(NamedTuple):
    label: str
    keys: frozenset[object]
    steps: int
    spare: int | None  # observations beyond one for each step, unless next observations are given


def natural(name: str) -> list[int | str]:
    """A key that sorts "demo_2" before "demo_10"."""
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"(\d+)", name))]


def keys_at(root: Tree, path: str = "") -> Sequence[object]:
    """What the group at `path` holds."""
    if is_hdf5(root):
        return hdf5.names(root, path)
    return list(children(find(root, path) if path else root) or ())


def column_at(root: Tree, path: str, name: str) -> Column | None:
    if is_hdf5(root):
        return hdf5.column(root, path, name)
    node = find(root, path)
    return None if node is None or children(node) is not None else column_of(node, name)


def matching(root: Tree, pattern: str) -> list[str]:
    """The paths of the groups that match a pattern such as "data/demo_*", in numeric order."""
    paths = [""]
    for part in pattern.strip("/").split("/"):
        inside = (
            f"{path}{key}" for path in paths for key in keys_at(root, path) if fnmatchcase(str(key), part)
        )
        paths = [f"{path}/" for path in inside if is_group(root, path)]
    return sorted((path[:-1] for path in paths), key=natural)


def is_group(root: Tree, path: str) -> bool:
    return hdf5.has_group(root, path) if is_hdf5(root) else children(find(root, path)) is not None


def in_groups(root: Tree, paths: Sequence[str], request: LoadOptions) -> EpisodeGroups:
    """The episodes in these groups, or those that `root` lists under the name of the split."""
    if request.split is not None:
        paths = _of_split(root, paths, request.split)
    elif request.episodes is None and (other := next(_other_episodes(root, {*paths}, request), None)):
        own, both = re.sub(r"\d+$", "*", paths[0]), "/".join("*" * len(other.split("/")))
        raise ValueError(
            f"The group {other!r} holds steps too, but is not named like {paths[0]!r}. Pass "
            f"episodes={own!r} to leave it out, or a pattern for all that you want, such as {both!r}."
        )
    return EpisodeGroups(
        paths,
        lambda path: children(find(root, path)) or {},
        partial(keys_at, root),
        lambda path, name: column_at(root, f"{path}/{name}", name),
    )


def _other_episodes(root: Tree, chosen: set[str], request: LoadOptions) -> Iterator[str]:
    """The groups with actions that are not chosen, and are numbered or lie beside those that are."""
    homes, folders = {path.rpartition("/")[0] for path in chosen}, [""]
    named = {name.strip("/").partition("/")[0] for name in leaves_of(request.keys.get("action") or ())}
    for _ in range(_SEARCHED_LEVELS):
        inside = (f"{folder}/{key}".lstrip("/") for folder in folders for key in keys_at(root, folder))
        folders = [path for path in inside if path not in chosen and is_group(root, path)]
        for path in folders:
            has_actions = any(k in named or names.role_of(str(k)) == "action" for k in keys_at(root, path))
            if has_actions and (path[-1].isdigit() or path.rpartition("/")[0] in homes):
                yield path


def _of_split(root: Tree, paths: Sequence[str], split: str) -> list[str]:
    lists = next((inner for name in _SPLIT_GROUPS if (inner := children(root.get(name)))), {})
    if split not in lists:
        fix = (
            f"Pass one of {listing(list(lists))}" if lists else "There are none under 'mask', so leave it out"
        )
        raise ValueError(f"The data has no split {split!r}. {fix}.")
    listed = column_of(lists[split], split).whole().tolist()
    wanted = {(name.decode() if isinstance(name, bytes) else str(name)).rpartition("/")[2] for name in listed}
    chosen = [path for path in paths if path.rpartition("/")[2] in wanted]
    absent = wanted - {path.rpartition("/")[2] for path in chosen}
    if absent or not chosen:
        problem = f"lists {listing(sorted(absent))}, which the episodes lack" if absent else "is empty"
        raise ValueError(f"The split {split!r} {problem}. Write it again, or leave out split=.")
    return chosen


def tables(
    episodes: EpisodeGroups, like: Table, request: LoadOptions, final_obs: bool = False
) -> list[Table]:
    """A table like `like` for each run of episodes with the same columns.

    `final_obs` says that the format has one more observation than steps.
    """
    request = roles.with_format(request, like)
    with progress.bar("Counting steps", len(episodes.labels), " episodes", request) as advance:
        survey = list(_survey(episodes, like, request, advance))
    like = replace(like, split=request.split)
    if not survey:
        return [replace(like, tree=episodes.tree(episodes.labels[0]), ends=np.zeros(1, int))]
    short = [episode for episode in survey if episode.spare == 0]
    mixed = final_obs or any(episode.spare == 1 for episode in survey)
    if short and mixed and request.alignment != "next_row":
        raise ValueError(lacks_final_obs(short[0].label, short[0].steps))
    runs = (list(run) for _, run in groupby(survey, lambda episode: (episode.keys, episode.spare)))
    return [_table(episodes, run, like, request) for run in runs]


def lacks_final_obs(label: str, steps: int) -> str:
    return (
        f"The episode {label!r} has {steps:,} observations for {steps:,} actions, where one more is "
        "expected. If its final observation is the one that is missing, pass alignment='next_row': such "
        "episodes then lose their last step, unless it is terminated, and the others lose nothing."
    )


def _survey(
    episodes: EpisodeGroups, like: Table, request: LoadOptions, advance: Callable[[int], None]
) -> Iterator[_Episode]:
    """The episodes that have steps."""
    request = replace(request, extras={})
    models: dict[frozenset[object], _Model] = {}
    for label in episodes.labels:
        advance(1)
        keys = frozenset(episodes.keys(label))
        if keys not in models:
            tree = dict(episodes.tree(label).items())
            if _is_unused(tree, request):
                continue
            models[keys] = _model(episodes, label, replace(like, tree=tree, ends=np.zeros(0, int)), request)
            _check_roles(next(iter(models.values())), models[keys])
        model = models[keys]
        steps, has_next = _column(episodes, label, model.action, rows=True).rows, "next_obs" in model.found
        obs = steps if steps and has_next else _column(episodes, label, model.obs, rows=True).rows
        if obs - steps not in (0, 1):
            raise ValueError(
                f"The episode {label!r} has {obs:,} observations for {steps:,} actions: expected as many, "
                "or one more. Repair or remove it, or choose the others with episodes=."
            )
        for group, parts in model.groups.items() if steps else ():
            if more := [f"{group}/{key}" for key in episodes.keys(f"{label}/{group}") if key not in parts]:
                raise ValueError(_lacks(model.label, more[0]))
        if steps:
            yield _Episode(label, keys, steps, None if has_next else obs - steps)


def _model(episodes: EpisodeGroups, label: str, table: Table, request: LoadOptions) -> _Model:
    tree, questions = table.tree, Questions()
    for role in table.roles:
        for name in leaves_of(request.keys.get(role) or ()):
            if find(tree, name) is None:
                raise ValueError(_lacks(label, name))
    found = roles.resolve_names(table, request, questions)
    if not {"obs", "action"} <= found.keys():
        raise ValueError(questions.message(f"The episode {label!r}", tree))
    groups = {}
    for name in leaves_of((found["obs"], found["action"])):
        for path, _ in leaves_in(find(tree, name), name.strip("/")):
            while (path := path.rpartition("/")[0]) not in groups and len(path) >= len(name.strip("/")):
                groups[path] = {*episodes.keys(f"{label}/{path}")}
    return _Model(label, found, _first_leaf(tree, found["obs"]), _first_leaf(tree, found["action"]), groups)


def _check_roles(first: _Model, other: _Model) -> None:
    """Rewards or flags that only some episodes have would be zeros in the rest."""
    for role in ("reward", *names.FLAGS):
        if (role in first.found) != (role in other.found):
            has, lacks = (first, other) if role in first.found else (other, first)
            raise ValueError(_lacks(lacks.label, str(has.found[role])))


def _lacks(label: str, name: str) -> str:
    return (
        f"The episode {label!r} has no array {name!r}. Name columns that all episodes have with keys=, or "
        "choose the others with episodes=."
    )


def _is_unused(tree: Tree, request: LoadOptions) -> bool:
    """Whether a recorder made this group and then took no step, which leaves at most a first state."""
    named = request.keys.get("action")
    if any(find(tree, name) is not None for name in leaves_of(named or ())):
        return False
    if any(isinstance(name, str) and names.role_of(name) == "action" for name in tree):
        return False
    shapes = (getattr(node, "shape", None) for top in tree for _, node in leaves_in(tree[top], str(top)))
    return all(shape is not None and tuple(shape[:1]) <= (1,) for shape in shapes)


def _first_leaf(tree: Tree, given: NestedNames) -> str:
    name: str = next(leaves_of(given))
    return next((path for path, _ in leaves_in(find(tree, name), name)), name)


def _column(episodes: EpisodeGroups, label: str, name: str, rows: bool = False) -> Column:
    column = episodes.column(label, name)
    if column is None or (rows and not column.shape):
        raise ValueError(_lacks(label, name))
    return column


def _table(episodes: EpisodeGroups, run: list[_Episode], like: Table, request: LoadOptions) -> Table:
    first = dict(episodes.tree(run[0].label).items())
    found = names.assign(first, request, Questions(), like.known)
    extras = {role: given for role, given in found.items() if role.startswith(roles.EXTRA)}
    inside = (path for name in leaves_of(extras) for path, _ in leaves_in(find(first, name), name.strip("/")))
    scalars = {*roles.episode_flags(first, request), *inside}  # which differ from episode to episode

    def view(node: object, name: str) -> object:
        if (inner := children(node)) is not None and name.count("/") <= MAX_DEPTH:
            return {key: view(part, f"{name}/{key}") for key, part in inner.items()}
        if has_rows(node) or name in scalars:
            return Deferred(cache(partial(_joined, episodes, run, name)))
        return node

    tree = {key: view(node, str(key)) for key, node in first.items()}
    ends = np.cumsum([episode.steps for episode in run])
    return replace(like, tree=tree, ends=ends, alignment="extra_obs" if run[0].spare else None)


def _joined(episodes: EpisodeGroups, run: list[_Episode], name: str) -> Column:
    """One array of every episode. Each is checked as it is read, since to open them all twice is slow."""
    # In an episode of one step, a value for each step looks like one for each episode.
    model = next((episode for episode in run if episode.steps > 1), run[0])
    first = _column(episodes, model.label, name)
    rows, steps = first.shape[:1], model.steps
    if rows in ((steps,), (steps + 1,)):
        lengths = [episode.steps + rows[0] - steps for episode in run]
    elif not squeezed(first.shape):
        lengths = [1] * len(run)  # one value for each episode
    else:
        raise ValueError(_misfit(name, model, first, f"{steps:,} rows"))

    def part(number: int) -> Column:
        column = _column(episodes, run[number].label, name)
        expected = (lengths[number], *first.shape[1:])
        if column.shape == expected:
            return column
        if (column.shape or (1,))[0] != expected[0] or squeezed(column.shape) != squeezed(expected):
            raise ValueError(_misfit(name, run[number], column, str(expected)))
        return replace(column, read=lambda a, b: column.read(a, b).reshape(b - a, *expected[1:]))

    return views.joined(first, lengths, part)


def _misfit(name: str, episode: _Episode, column: Column, expected: str) -> str:
    return (
        f"In the episode {episode.label!r}, which has {episode.steps:,} actions, {name!r} has the shape "
        f"{column.shape}, and not {expected}. Repair or remove it, or name another column with keys=."
    )
