"""Ask about unread columns whose names suggest that the steps would be wrong without them."""

import re
from collections.abc import Mapping
from itertools import takewhile

from fastbuf.nesting import leaves_of
from fastbuf.offline import roles, vectors
from fastbuf.offline.columns import NestedNames, readable
from fastbuf.offline.names import EPISODE_MARKS, plain, role_of
from fastbuf.offline.questions import Questions, key
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_NUMBER = "s?(id|idx|index|no|nr|num|number)?"
_IDS = {
    "env": re.compile(f"(env|environment|worker|actor|agent){_NUMBER}"),
    "episode": re.compile(f"(ep|episode|traj|trajectory|demo|rollout|trial|game){_NUMBER}"),
}
# What agents log about an action or an observation, as in `action_log_prob`.
_ABOUT = re.compile(
    "(mask|valid|(log)?(p|prob)|logit|entropy|mean|(log)?std|noise|value|name|time.*|next|prev)s?"
)
_UNTITLED = re.compile(r"Unnamed: \d+")  # as pandas names a column without a heading


def check(table: Table, found: Mapping[str, NestedNames], request: LoadOptions, questions: Questions) -> None:
    """For plain columns. A role that `keys=` gives is settled."""
    taken, rows = {*leaves_of(found), *table.known}, roles.rows_of(table.tree, found["action"])

    def is_number(name: str) -> bool:
        return (column := readable(table.tree[name], name)) is not None and column.is_one_for_each_of(rows)

    free = [name for name in table.tree if isinstance(name, str) and name not in taken]
    marked = {*found, *request.keys}
    for role, pattern in _IDS.items() if "next_obs" not in found else ():
        if role in marked or (role == "episode" and marked & EPISODE_MARKS):
            continue
        if ids := [name for name in free if pattern.fullmatch(plain(name)) and is_number(name)]:
            questions.ask(
                f"{ids[0]!r} may number {role}s, and then a next observation is not always the next row's.",
                key(role, ids[0], "if it does"),
                key(role, None, "if not"),
            )
    for role in ("obs", "action"):
        stem = found[role]
        if role in request.keys or not isinstance(stem, str):
            continue
        own = [name for name in table.known if vectors.stem_of(name) == stem]
        more = [name for name in free if _is_part(name, stem) and is_number(name)]
        more += [name for name in _untitled_after(table, stem) if is_number(name)]
        if more and (own or is_number(stem)):
            questions.ask(
                f"{listing(more)} may belong to {stem!r}.",
                key(role, [*(own or [stem]), *more], "if so, in the order that you want"),
                key(role, stem, "if not"),
            )


def _is_part(name: str, stem: str) -> bool:
    rest = re.fullmatch(rf"{re.escape(stem)}[\W_]+(.+)", name, re.IGNORECASE)
    return rest is not None and not (role_of(name) or _ABOUT.fullmatch(plain(rest[1])))


def _untitled_after(table: Table, stem: str) -> list[str]:
    """A heading that a spreadsheet has merged over several columns names only the first."""
    later = [*map(str, table.tree)][[*table.tree].index(stem) + 1 :]
    return list(takewhile(_UNTITLED.fullmatch, later))
