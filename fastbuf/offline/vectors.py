"""Vectors that a table spreads over several columns, such as `obs_0`, `obs_1` and `obs_2`."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from itertools import count, takewhile

from fastbuf.offline import views
from fastbuf.offline.columns import Column, Deferred, Tree, children, column_of, has_rows, readable
from fastbuf.offline.names import PRIME, role_of
from fastbuf.offline.steps import Table
from fastbuf.report import listing

_NUMBERED = re.compile(rf"(.*?[^\W_]{PRIME}?)[\W_]*(\d{{1,6}})\]?")


def merged(table: Table, keys: Collection[str]) -> Table:
    """The table with a further column for each set of numbered ones, which then play no role of their own."""
    tree, families = table.tree, defaultdict(list)
    for name, node in tree.items():
        match = _NUMBERED.fullmatch(name) if isinstance(name, str) else None
        if not match or children(node) is not None or not has_rows(node):
            continue
        if match[1] not in tree:
            families[match[1]].append((int(match[2]), name))
        elif name in (f"{match[1]}.1", f"{match[1]}_1") and role_of(match[1]) not in keys:
            _check_not_first(tree, match[1], name)
    parts = {stem: [name for _, name in sorted(family)] for stem, family in families.items()}
    numbered = {name for family in parts.values() for name in family}
    taken = {role_of(name) for name in tree if isinstance(name, str) and name not in numbered}
    has_next = "next_obs" in {*taken, *map(role_of, parts)}

    def is_vector(stem: str) -> bool:
        if (role := role_of(stem)) is None:
            return True
        if role in taken or role not in ("obs", "next_obs", "action", "reward"):
            return False
        if role == "obs" and len(parts[stem]) == 2 and not has_next and parts[stem][0][:-1] == stem:
            return False  # `s1` and `s2` may be an observation and the next
        first = readable(tree[parts[stem][0]], stem)
        return first is None or first.is_one_for_each_of(first.rows)

    stems = [stem for stem in parts if is_vector(stem)]
    added = {stem: Deferred(cache(partial(_joined, tree, stem, sorted(families[stem])))) for stem in stems}
    return replace(table, tree={**tree, **added}, known=[*table.known, *(n for s in stems for n in parts[s])])


def stem_of(name: str) -> str | None:
    """The vector that a numbered column would be a part of."""
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


def _check_not_first(tree: Tree, stem: str, second: str) -> None:
    """pandas names the columns under one heading `obs`, `obs.1` and `obs.2`, which looks like a next one."""
    role, first = role_of(stem), readable(tree[stem], stem)
    parts = [stem, *takewhile(tree.__contains__, (f"{second[:-1]}{number}" for number in count(1)))]
    if role in ("obs", "action") and first and first.shape and first.is_one_for_each_of(first.rows):
        raise ValueError(
            f"{stem!r} and {second!r} may be parts of one vector. If so, list them all, as in "
            f"keys={{{role!r}: {parts}}}. If not, pass keys={{{role!r}: {stem!r}}}."
        )


def _joined(tree: Tree, stem: str, family: list[tuple[int, str]]) -> Column:
    numbers, names = zip(*family, strict=True)
    if numbers[0] > 1 or numbers != tuple(range(numbers[0], numbers[0] + len(numbers))):
        raise ValueError(
            f"The numbers of {listing(list(names))} have a gap or a repeat. If these are all parts of "
            f"{stem!r}, list them in order, as in keys={{{role_of(stem) or stem!r}: {list(names[:2])}}}."
        )
    return views.side_by_side([column_of(tree[name], name) for name in names], stem)
