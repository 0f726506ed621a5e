"""Read steps from a table of named columns. Every format ends up here."""

from dataclasses import replace

import numpy as np

from fastbuf._util import options
from fastbuf._util.host_memory import check_fits, memory_limit
from fastbuf.arrays import Array
from fastbuf.fields import Field, Spec
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import alignment, boundaries, endings, flags, interleaving, roles, views
from fastbuf.offline.chunks import HAS_NEXT, read_chunks
from fastbuf.offline.columns import Column, RoleColumns, tree_of
from fastbuf.offline.names import FLAGS
from fastbuf.offline.roles import EXTRA
from fastbuf.offline.steps import DatasetSteps, LoadOptions, Specs, Table
from fastbuf.offline.suspects import suspects
from fastbuf.report import DatasetReport

_FLAG_BYTES = 16  # the flags and boundaries of a row, which are held for all rows at once


def read_table(table: Table, description: str, request: LoadOptions) -> DatasetSteps:
    """Check the columns and read their flags. The rest is left for the chunks."""
    if request.split != table.split:
        raise ValueError(
            f"{description} lists no splits, as robomimic does under 'mask'. Leave out "
            f"split={request.split!r}."
        )
    request = roles.with_format(request, table)
    table = roles.as_one_episode(replace(table, tree=dict(tree_of(table.tree).items())), request)
    found, columns = roles.resolve(table, request)
    specs = _specs(columns, request)
    _check_size(columns, specs, request)

    used = {name.strip("/") for name in leaves_of(found)}
    tops = {name.partition("/")[0] for name in used} | used
    report = DatasetReport(
        description,
        columns.rows,
        inferred=[*table.notes, *(column.doubt for column in leaves_of(columns.nested) if column.doubt)],
        keys={role.removeprefix(EXTRA): given for role, given in found.items()},
        ignored=[str(name) for name in table.tree if name not in tops],
        format=table.format,
    )
    if "reward" not in {*found, *request.keys}:
        report.inferred.append("There are no rewards, so they are 0.")
    if table.alignment == "extra_obs" and request.alignment == "next_row":
        request = replace(request, alignment=None)  # it was passed for other, shorter episodes
    if "next_obs" not in columns:
        request = replace(request, alignment=request.alignment or table.alignment)

    declared = boundaries.declared_ends(columns)
    declared = table.ends if declared is None else declared
    order = None
    if "episode" in columns and declared is None:
        order = interleaving.order_by_id(columns, request, report.inferred)
    if order is not None:
        columns = RoleColumns(map_leaves(lambda column: views.gathered(column, order), columns.nested))
        table = replace(table, seams=None)  # they counted the rows in their old order
    ends, request = _read_endings(table, columns, declared, request, report.inferred)
    chosen = alignment.choose(table, columns, ends, request, report.inferred)
    plan = alignment.plan(chosen, ends, columns["obs"].rows, request.keep_last, report)
    report.inferred[:0] = suspects(table, found, ends, order, request)

    fields = {
        role.removeprefix(EXTRA): part
        for role, part in columns.nested.items()
        if role in ("obs", "next_obs", "action", "reward", HAS_NEXT) or role.startswith(EXTRA)
    }
    given = {"obs": request.obs, "next_obs": request.obs, "action": request.action, **(request.extras or {})}
    cast = {"reward", *(name for name, spec in given.items() if spec is not None)}
    return DatasetSteps(specs, report, read_chunks(fields, plan, cast, request))


def _specs(columns: RoleColumns, request: LoadOptions) -> Specs:
    def of(role: str) -> Spec:
        spec: Spec = map_leaves(Column.field, columns.nested[role])
        return spec

    extras = {role.removeprefix(EXTRA): of(role) for role in columns if role.startswith(EXTRA)}
    extras |= {name: spec for name, spec in (request.extras or {}).items() if spec is not None}
    if request.keep_last or HAS_NEXT in extras:
        extras[HAS_NEXT] = Field((), "bool", default=True)
    return Specs(request.obs or of("obs"), request.action or of("action"), extras)


def _check_size(columns: RoleColumns, specs: Specs, request: LoadOptions) -> None:
    """A small file can declare any size, so this comes before anything is read."""
    rows = options.whole("the number of rows in a source", columns.rows, 0)
    check_fits(
        f"Finding the episodes in {rows:,} rows", rows * _FLAG_BYTES, "Pass a list of smaller sources."
    )
    row_bytes = sum(column.row_bytes for column in leaves_of(columns.nested))
    check_fits("One step", row_bytes, "Choose smaller columns with keys=.")
    if rows * row_bytes > memory_limit():
        request.make_buffer(specs, rows)  # only the buffer knows whether its options make that fit


def _read_endings(
    table: Table, columns: RoleColumns, declared: Array | None, request: LoadOptions, inferred: list[str]
) -> tuple[endings.Endings, LoadOptions]:
    """Where episodes end, and the request, which gains an alignment if NaN rewards have settled it."""
    marked, own = endings.marks(columns, table.seams), endings.delimited(columns, declared)
    dummies = _dummies(columns, marked, own, request)
    if dummies is not None:
        marked |= np.roll(dummies, -1)
        if not request.alignment:
            inferred.append(
                "Each episode's first row has NaN for a reward, so it is a dummy (alignment='dummy_row')."
            )
            request = replace(request, alignment="dummy_row")
    needs_no_flags = table.format or dummies is not None
    if not needs_no_flags or columns.keys() & {"terminated", "done", "mask"}:
        flags.check_meaning(columns, request)
    elif not (columns.keys() & {*FLAGS} or "terminated" in request.keys):
        inferred.append("There are no flags, so no step is terminated or truncated.")
    read = flags.read_flags(columns, declared, dummies, request, inferred)
    return endings.settle(columns, read, marked, own, declared, request, inferred), request


def _dummies(columns: RoleColumns, marked: Array, own: Array | None, request: LoadOptions) -> Array | None:
    """The rows with a NaN for a reward, if they are the first of every episode."""
    one_each = "next_obs" not in columns and columns["obs"].rows == columns.rows
    if not one_each or request.alignment not in (None, "dummy_row"):
        return None
    nans = boundaries.nan_starts(columns)
    if nans is None or (columns.rows > 1 and nans.all()):
        return None
    before_nan = np.roll(nans, -1)
    if own is not None:
        return nans if np.array_equal(before_nan, own | marked) else None
    last = marked | flags.read_flags(columns, None, nans, request, []).any
    return None if (last & ~before_nan).any() else nans
