"""Decide which column plays which role, from `keys=` and from the names that datasets commonly use."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import chain

from fastbuf._core.export import EXTRAS_GROUP as EXTRAS_GROUP
from fastbuf._util.options import brief
from fastbuf.fields import MAX_DEPTH, MAX_LEAVES, parts
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline.columns import NestedNames, Tree, children, contents, find, has_rows
from fastbuf.offline.questions import Questions, key
from fastbuf.offline.steps import LoadOptions
from fastbuf.report import listing

INFO_GROUPS = ("infos", "info")
RING = ("size", "cursor")
FLAGS = ("terminated", "truncated", "done", "mask")
EPISODE_MARKS = frozenset({"episode", "segment", "start", "step", "ends", "lengths"})

PRIME = "['\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}]"
_PRIMED = re.compile(rf"^([a-z]+){PRIME}(?![a-z])")
_OBS_FAMILIES = ("obs obses observation", "state s")
_NEXT_PATTERNS = ("next{}", "{}next", "new{}", "{}2", "{}tp1", "{}prime")


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A name without letter case or punctuation, but for the prime of `s'`."""
    return re.sub(r"[\W_]", "", _PRIMED.sub(r"\1prime", name.lower()))


def _spellings(words: str) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", "s"))


def _next_spellings(stems: Collection[str]) -> frozenset[str]:
    return frozenset(
        pattern.format(stem)
        for pattern in _NEXT_PATTERNS
        for stem in stems
        if pattern != "{}2" or stem.isalpha()
    )


# For each role, sets of spellings. A later set counts only if no column matches an earlier one.
_ROLES: dict[str, list[Collection[str]]] = {
    "obs": [_spellings(family) for family in _OBS_FAMILIES],
    "next_obs": [_next_spellings(_spellings(family)) for family in _OBS_FAMILIES],
    "action": [_spellings("action act ac"), {"a"}],
    "reward": [_spellings("reward rew"), {"r", "nextreward"}],
    "terminated": [_spellings("terminal terminated termination term isterminal"), {"isterminated"}],
    "truncated": [
        _spellings("timeout truncated truncation trunc timelimittruncated"),
        {"istruncated", "infotimelimittruncated", "infostimelimittruncated"},
    ],
    "done": [_spellings("done donesfloat islast"), {"d", "nextdone"}, {"episodeterminals"}],
    "mask": [{"masks"}, _spellings("discount"), {"notdonesnomax"}, _spellings("notdone")],
    "start": [_spellings("episodestart isfirst")],
    "episode": [
        _spellings("episodeid episodeindex episodeidx trajid trajectoryid"),
        {"episode"},
        {"episodenum", "episodenumber", "epid", "epidx", "trajidx", "trajindex", "demoid", "rolloutid"},
    ],
    "env": [_spellings("envid envindex envidx")],
    "ends": [_spellings("episodeend")],
    "lengths": [_spellings("episodelength trajlength")],
    "step": [],
    "has_next": [{"hasnext"}],
}
_KEYS = (*_ROLES, "segment", *RING)


@lru_cache(maxsize=1024)
def role_of(name: str) -> str | None:
    if name in _ROLES and name != "env":
        return name
    return next((role for role, sets in _ROLES.items() if any(plain(name) in s for s in sets)), None)


def is_sparse(name: str) -> bool:
    """Envs put flags such as "TimeLimit.truncated" into the info only where they are set."""
    top, _, rest = name.partition("/")
    return plain(top) in INFO_GROUPS and role_of(rest) in ("truncated", "terminated", "done")


def read_keys(keys: object, extras: Collection[str]) -> dict[str, object]:
    """`keys=` with each role under its own name, and each of the `extras` as "extras/name"."""
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys must be a dict such as {{'obs': 'my_column'}}, but got {brief(keys)}")
    read = {}
    for given, names in keys.items():
        if not isinstance(given, str) or not (names is None or _are_names(names)):
            raise TypeError(
                "keys must map a role to a column's name, to a dict, tuple or list of names, or to None, but "
                f"got {brief(given)}: {brief(names)}"
            )
        role = f"{EXTRAS_GROUP}/{given}" if given in extras else given if given in _KEYS else role_of(given)
        if role is None:
            swap = isinstance(names, str) and role_of(names)
            fix = f"Write {names!r}: {given!r}" if swap else f"For an extra, also pass extras=[{given!r}]"
            raise ValueError(
                f"keys maps a role to a column, but {given!r} is none of {listing(list(_KEYS))}. {fix}."
            )
        if role in read:
            raise ValueError(f"keys names {role} twice, the second time as {given!r}. Keep one.")
        read[role] = names
    return read


def _is_list_of_names(node: object) -> bool:
    return isinstance(node, list) and bool(node) and all(isinstance(name, str) for name in node)


def _are_names(names: object) -> bool:
    """Whether this is a name, or dicts and tuples of names within the limits of a spec."""
    level, count = [names], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [node for node in level if isinstance(node, dict | tuple) and node]
        level = [str(node) if _is_list_of_names(node) else node for node in level]
        strings = [node for node in level if isinstance(node, str)]
        if len(groups) + len(strings) < len(level):
            return False
        count += len(strings)
        if count + sum(map(len, groups)) > MAX_LEAVES:
            return False
        level = [part for node in groups for _, part in parts(node)]
    return not level


def assign(
    tree: Tree, request: LoadOptions, questions: Questions, known: Collection[str] = ()
) -> dict[str, NestedNames]:
    """The names of the columns for each role that has any, and for each extra, as "extras/name"."""
    names = {role: given for role, given in request.keys.items() if given is not None and role not in RING}
    for role, given in names.items():
        for name in leaves_of(given):
            if find(tree, name) is None:
                raise ValueError(
                    f"keys gives {name!r} for {role}, but there is no such column. Write each entry as "
                    f"{{role: column}}. {contents(tree)}"
                )
    taken = {*leaves_of(names)}
    unused = [n for n, node in tree.items() if isinstance(n, str) and n not in taken and has_rows(node)]
    taken |= {*known}
    free = [name for name in unused if name not in taken]
    for role, sets in _ROLES.items():
        if role in request.keys:
            continue
        if role == "next_obs":
            found = _successors(tree, names.get("obs"), unused, free, questions)
        else:
            found = _only(role, next(filter(None, (_among(free, s) for s in sets)), []), questions)
        if found is not None:
            names[role] = found
    if "truncated" not in {*names, *request.keys}:  # where old Gym reports a time limit
        tops = [_as_spelled(tree, group) for group in INFO_GROUPS]
        inner = (f"{top}/{name}" for top in tops for name in children(tree.get(top)) or ())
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


def _only(role: str, candidates: list[str], questions: Questions) -> str | None:
    if len(candidates) > 1:
        answers = (key(role, name, "for that one") for name in candidates)
        questions.ask(f"{listing(candidates)} could each be {role}.", *answers)
    return candidates[0] if candidates else None


def _successors(
    tree: Tree, obs: "NestedNames | None", unused: list[str], free: list[str], questions: Questions
) -> "NestedNames | None":
    """The columns that follow these very observations: `next_state` does not follow `obs` beside `state`."""
    if obs is None:
        return None
    # `obs.2` is a part, and no next observation, beside an `obs.1` that is not the observation.
    whole = [n for n in free if not (n.endswith("2") and (first := f"{n[:-1]}1") in tree and first != obs)]

    def successor(name: str) -> str | None:
        if find(tree, nested := f"{_as_spelled(tree, 'next')}/{name}") is not None:
            return nested
        top, slash, rest = name.partition("/")
        stems = next((s for s in _ROLES["obs"] if plain(top) in s), {plain(top)})
        others = unused if re.search(r"\d", top) else whole  # a numbered column follows a numbered one
        found = _only("next_obs", _among(others, _next_spellings(stems)), questions)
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
    candidates = [] if others else [name for name in whole if role_of(name) == "next_obs"]
    return _only("next_obs", candidates, questions)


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
        spelled = (top for top in tree if isinstance(top, str) and top.lower() == extra.lower())
        if found := next((name for name in chain(places, spelled) if find(tree, name) is not None), None):
            names[role] = found
        elif spec is None or any(field.default is None for field in leaves_of(spec)):
            raise ValueError(
                f"The extra {extra!r} is in none of {listing(places)}. Name its column with "
                f"keys={{{extra!r}: ...}}, or give its Field a default. {contents(tree)}"
            )
    return names
