"""What a format looks at to recognise itself."""

from collections.abc import Collection, Sequence

from fastbuf.offline import groups, names
from fastbuf.offline.columns import Column, NestedNames, Tree, children, contents, has_rows, readable, tree_of


class DatasetTree:
    """A tree, whose top-level names are looked up without letter case or punctuation."""

    def __init__(self, given: Tree, pattern: str | None = None) -> None:
        self.given, self.tree = given, tree_of(given)
        self.keys = [key for key in groups.keys_at(self.tree) if isinstance(key, str)]
        self._spelled = {names.plain(key): key for key in self.keys}
        self.chosen = None if pattern is None else groups.matching(self.tree, pattern)
        if self.chosen == []:
            raise ValueError(
                f"No group matches episodes={pattern!r}. Write a pattern such as 'data/demo_*'. "
                f"{contents(self.tree)}"
            )

    def name(self, *spellings: str) -> str | None:
        """The first of these that the tree has, as the tree spells it."""
        return next((self._spelled[key] for key in map(names.plain, spellings) if key in self._spelled), None)

    def has(self, *spellings: str) -> bool:
        return all(self.name(spelling) for spelling in spellings)

    def column(self, *spellings: str) -> Column | None:
        name = self.name(*spellings)
        return readable(self.tree[name], name) if name else None

    def group(self, *spellings: str) -> "DatasetTree | None":
        name = self.name(*spellings)
        inner = children(self.tree[name]) if name else None
        return None if inner is None else DatasetTree(inner)

    def episodes(self, stem: str) -> list[str]:
        """The paths of the groups such as "data/demo_0" for the stem "data/demo", or those of `episodes=`.

        The list is empty unless some are numbered like that.
        """
        folder, prefix = stem.rpartition("/")[0], names.plain(stem)
        paths = self.chosen
        if paths is None:
            inner = self.group(folder) if folder else self
            lead = f"{self.name(folder)}/" if folder else ""
            inside = [lead + key for key in inner.keys] if inner else []
            found = [path for path in inside if names.plain(path).startswith(prefix)]
            paths = sorted((path for path in found if groups.is_group(self.tree, path)), key=groups.natural)
        return paths if any(names.plain(path).removeprefix(prefix).isdigit() for path in paths) else []

    def observations(self, left_out: Collection[str] = ()) -> list[str]:
        """For formats in which every column that has no other role is a part of the observation."""
        steps = ((key, self.tree[key]) for key in self.keys if key not in left_out)
        return [key for key, node in steps if names.role_of(key) in (None, "obs") and has_rows(node)]


def one_or_dict(parts: Sequence[str], prefix: str = "") -> NestedNames:
    """As `keys=` names a single array, or a dict of several."""
    return prefix + parts[0] if len(parts) == 1 else {key: prefix + key for key in parts}
