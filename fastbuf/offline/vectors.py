"""Vectors that a table spreads over several columns, such as `obs_0`, `obs_1` and `obs_2`."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial

from fastbuf.offline import views
from fastbuf.offline.columns import Column, Deferred, Tree, children, column_of, has_rows, readable
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import Table
from fastbuf.report import listing

_NUMBERED = re.compile(r"(.*?[^\W_])[\W_]*(\d{1,6})\]?")


def merged(table: Table) -> Table:
    """The table with a further column for each set of numbered ones, which then play no role of their own."""
    tree, families = table.tree, defaultdict(list)
    for name, node in tree.items():
        match = _NUMBERED.fullmatch(name) if isinstance(name, str) else None
        if match and match[1] not in tree and children(node) is None and has_rows(node):
            families[match[1]].append((int(match[2]), name))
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


def _joined(tree: Tree, stem: str, family: list[tuple[int, str]]) -> Column:
    numbers, names = zip(*family, strict=True)
    if numbers[0] > 1 or numbers != tuple(range(numbers[0], numbers[0] + len(numbers))):
        raise ValueError(
            f"The numbers of {listing(list(names))} have a gap or a repeat. If these are all parts of "
            f"{stem!r}, list them in order, as in keys={{{role_of(stem) or stem!r}: {list(names[:2])}}}."
        )
    return views.side_by_side([column_of(tree[name], name) for name in names], stem)
