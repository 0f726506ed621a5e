"""Decide which column plays which role, from `keys=` and from the names that datasets commonly use."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from fastbuf._core.export import EXTRAS_GROUP as EXTRAS_GROUP
from fastbuf._util.options import brief
from fastbuf.fields import MAX_DEPTH, MAX_LEAVES, parts
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline.columns import NestedNames, Tree, children, find, has_rows
from fastbuf.offline.steps import LoadOptions
from fastbuf.report import listing

INFO_GROUPS = ("infos", "info")
FLAGS = ("terminated", "truncated", "done", "mask")

_OBS_FAMILIES = ("obs obses observation", "state s")
_NEXT_PATTERNS = ("next{}", "{}next", "new{}", "{}2", "{}tp1", "{}prime")


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A name without letter case or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _spellings(words: str) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", "s"))


def _next_spellings(stems: Collection[str]) -> frozenset[str]:
    return frozenset(pattern.format(stem) for pattern in _NEXT_PATTERNS for stem in stems)


# For each role, sets of spellings. A later set counts only if no column matches an earlier one.
_ROLES: dict[str, list[Collection[str]]] = {
    "obs": [_spellings(family) for family in _OBS_FAMILIES],
    "next_obs": [_next_spellings(_spellings(family)) for family in _OBS_FAMILIES],
    "action": [_spellings("action act ac"), {"a"}],
    "reward": [_spellings("reward rew"), {"r", "nextreward"}],
    "terminated": [_spellings("terminal terminated termination term isterminal"), {"isterminated"}],
    "truncated": [_spellings("timeout truncated truncation trunc timelimittruncated"), {"istruncated"}],
    "done": [_spellings("done donesfloat islast"), {"d", "nextdone"}, {"episodeterminals"}],
    "mask": [{"masks"}, _spellings("discount"), {"notdonesnomax"}, _spellings("notdone")],
    "start": [_spellings("episodestart isfirst")],
    "episode": [_spellings("episodeid episodeindex episodeidx trajid trajectoryid"), {"episode"}],
    "ends": [_spellings("episodeend")],
    "lengths": [_spellings("episodelength trajlength")],
    "step": [],
    "has_next": [{"hasnext"}],
}


@lru_cache(maxsize=1024)
def role_of(name: str) -> str | None:
    if name in _ROLES:
        return name
    return next((role for role, sets in _ROLES.items() if any(plain(name) in s for s in sets)), None)


def read_keys(keys: object, extras: Collection[str]) -> "dict[str, NestedNames | None]":
    """`keys=` with each role under its own name, and each of the `extras` as "extras/name"."""
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys must be a dict such as {{'obs': 'my_column'}}, but got {brief(keys)}")
    read = {}
    for key, names in keys.items():
        if not isinstance(key, str) or not (names is None or _are_names(names)):
            raise TypeError(
                "keys must map a role to a column's name, to a dict or tuple of names, or to None, but got "
                f"{brief(key)}: {brief(names)}"
            )
        role = f"{EXTRAS_GROUP}/{key}" if key in extras else role_of(key)
        if role is None:
            swap = isinstance(names, str) and role_of(names)
            fix = f"Write {names!r}: {key!r}" if swap else f"For an extra, also pass extras=[{key!r}]"
            raise ValueError(
                f"keys maps a role to a column, but {key!r} is none of {listing(list(_ROLES))}. {fix}."
            )
        if role in read:
            raise ValueError(f"keys names {role} twice, the second time as {key!r}. Keep one.")
        read[role] = names
    return read


def _are_names(names: object) -> bool:
    """Whether this is a name, or dicts and tuples of names within the limits of a spec."""
    level, count = [names], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [node for node in level if isinstance(node, dict | tuple) and node]
        strings = [node for node in level if isinstance(node, str)]
        if len(groups) + len(strings) < len(level):
            return False
        count += len(strings)
        if count + sum(map(len, groups)) > MAX_LEAVES:
            return False
        level = [part for node in groups for _, part in parts(node)]
    return not level


def assign(tree: Tree, request: LoadOptions, known: Collection[str] = ()) -> dict[str, NestedNames]:
    """The names of the columns for each role that has any, and for each extra, as "extras/name"."""
    names = {role: given for role, given in request.keys.items() if given is not None}
    for role, given in names.items():
        for name in leaves_of(given):
            if find(tree, name) is None:
                raise ValueError(
                    f"keys gives {name!r} for {role}, but there is no such column. Write each entry as "
                    f"{{role: column}}. {contents(tree)}"
                )
    taken = {*known, *leaves_of(names)}
    free = [
        name for name, node in tree.items() if isinstance(name, str) and name not in taken and has_rows(node)
    ]
    for role, sets in _ROLES.items():
        if role in request.keys:
            continue
        if role == "next_obs":
            found = _successors(tree, names.get("obs"), free)
        else:
            found = _only(role, next(filter(None, (_among(free, s) for s in sets)), []))
        if found is not None:
            names[role] = found
    if "truncated" not in {*names, *request.keys}:  # where old Gym reports a time limit
        tops = [_as_spelled(tree, group) for group in INFO_GROUPS]
        inner = (f"{top}/{key}" for top in tops for key in children(tree.get(top)) or ())
        if found := next(
            (n for n in inner if plain(n).endswith("timelimittruncated") and n not in taken), None
        ):
            names["truncated"] = found
    return names | _extras(tree, request)


def _as_spelled(tree: Tree, group: str) -> str:
    """The name of a group, in the letter case that the data has."""
    return group if group in tree else next((top for top in map(str, tree) if top.lower() == group), group)


def _among(names: list[str], spellings: Collection[str]) -> list[str]:
    return [name for name in names if plain(name) in spellings]


def _only(role: str, candidates: list[str]) -> str | None:
    if len(candidates) > 1:
        raise ValueError(
            f"{listing(candidates)} could each be {role}. Choose one, as in "
            f"keys={{{role!r}: {candidates[0]!r}}}."
        )
    return candidates[0] if candidates else None


def _successors(tree: Tree, obs: "NestedNames | None", free: list[str]) -> "NestedNames | None":
    """The columns that follow these very observations: `next_state` does not follow `obs` beside `state`."""
    if obs is None:
        return None

    def successor(name: str) -> str | None:
        if find(tree, nested := f"{_as_spelled(tree, 'next')}/{name}") is not None:
            return nested
        top, slash, rest = name.partition("/")
        stems = next((s for s in _ROLES["obs"] if plain(top) in s), {plain(top)})
        found = _only("next_obs", _among(free, _next_spellings(stems)))
        return found + slash + rest if found and find(tree, found + slash + rest) is not None else None

    found: NestedNames = map_leaves(successor, obs)
    if all(leaves_of(found)):
        return found
    if any(leaves_of(found)):
        raise ValueError(
            f"Only some parts of the observation have a next observation: {found}. Name them all with "
            "keys={'next_obs': ...}, or use none with keys={'next_obs': None}."
        )
    others = [name for name in free if role_of(name) == "obs" and name not in leaves_of(obs)]
    return None if others else _only("next_obs", [name for name in free if role_of(name) == "next_obs"])


def _extras(tree: Tree, request: LoadOptions) -> dict[str, str]:
    """The columns of the extras that `keys=` does not name."""
    wanted = request.extras
    own, *others = (_as_spelled(tree, group) for group in (EXTRAS_GROUP, *INFO_GROUPS))
    if wanted is None:
        wanted = dict.fromkeys(children(tree.get(own)) or ())
    names = {}
    for extra, spec in wanted.items():
        role = f"{EXTRAS_GROUP}/{extra}"
        if role in request.keys:
            continue
        places = [f"{own}/{extra}", extra, *(f"{group}/{extra}" for group in others)]
        if found := next((name for name in places if find(tree, name) is not None), None):
            names[role] = found
        elif spec is None or any(field.default is None for field in leaves_of(spec)):
            raise ValueError(
                f"The extra {extra!r} is in none of {listing(places)}. Name its column with "
                f"keys={{{extra!r}: ...}}, or give its Field a default. {contents(tree)}"
            )
    return names


def contents(tree: Tree) -> str:
    """A sentence that lists the names in a tree, down to those in its groups."""
    names = [
        name
        for top, node in tree.items()
        for name in ([f"{top}/{key}" for key in children(node) or ()] or [top])
    ]
    return f"The data has {listing(names, 40)}." if names else "The data has no columns."
