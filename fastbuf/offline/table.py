"""Read steps from a table of named columns. Every format ends up here.

Names, shapes, dtypes, metadata and the caller's arguments choose how. Values may only cause a refusal.
"""

from dataclasses import replace

import numpy as np

from fastbuf._util import options
from fastbuf._util.host_memory import check_fits, memory_limit
from fastbuf.arrays import Array
from fastbuf.fields import Field, Spec
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import (
    alignment,
    axes,
    boundaries,
    endings,
    episodes,
    flags,
    names,
    rings,
    roles,
    vectors,
    views,
)
from fastbuf.offline.chunks import HAS_NEXT, read_chunks
from fastbuf.offline.columns import Column, RoleColumns, tree_of
from fastbuf.offline.containers import hdf5
from fastbuf.offline.questions import Questions, asking
from fastbuf.offline.roles import EXTRA
from fastbuf.offline.steps import DatasetSteps, LoadOptions, Specs, Table
from fastbuf.report import DatasetReport

_FLAG_BYTES = 16  # the flags and boundaries of a row, which are held for all rows at once


def read_table(table: Table, description: str, request: LoadOptions) -> DatasetSteps:
    """Check the columns and read their flags. The rest is left for the chunks."""
    if request.split != table.split:
        raise ValueError(
            f"{description} lists no splits, as robomimic does under 'mask'. Leave out "
            f"split={request.split!r}."
        )
    if request.format and names.plain(table.format or "d4rl") != request.format:
        raise ValueError(
            f"{description} is in the format {table.format}. Leave out format={request.format!r}."
        )
    if table.format and len(request.axes) > 1:
        raise ValueError(f"The format {table.format} says what the axes are. Leave out axes=.")
    counters = {role: name for role, name in request.keys.items() if role in names.RING}
    request = roles.with_format(request, table)
    attributes, table = hdf5.attributes(table.tree), replace(table, tree=dict(tree_of(table.tree).items()))
    table = roles.as_one_episode(table if table.format else vectors.merged(table), request)
    report = DatasetReport(description, inferred=list(table.notes), format=table.format)

    with asking(description, table.tree) as questions:
        found = roles.resolve_names(table, request, questions)
        chosen = alignment.choose(table, found, request, questions, report.inferred)
        if not {"obs", "action"} <= found.keys():
            raise ValueError  # which the questions replace
        columns = roles.columns_of(table, found, request)
        if not table.format and table.ends is None:
            axes.check(columns, request, questions)
        roles.check_shapes(columns, table, request)
        specs = _specs(columns, request)
        _check_size(columns, specs, request)
        if not table.format and table.ends is None:
            columns, note = rings.written(columns, {**attributes, **table.tree}, counters, questions)
            report.inferred += [note] if note else []
        columns, ended, ends = _read_endings(table, columns, chosen, request, questions, report.inferred)
        alignment.check(chosen, columns, len(ends), request, questions)

    used = {name.strip("/") for name in leaves_of(found)}
    tops = {name.partition("/")[0] for name in used} | used | {*(() if table.format else table.known)}
    report.rows, report.keys = columns.rows, roles.as_keys(found, request)
    report.ignored = [str(name) for name in table.tree if name not in tops]
    report.inferred += [column.doubt for column in leaves_of(columns.nested) if column.doubt]
    if table.format and not {*names.FLAGS} & {*found, *request.keys}:
        report.inferred.append("There are no flags, so no step is terminated or truncated.")
    if "reward" not in {*found, *request.keys}:
        report.inferred.append("There are no rewards, so they are 0.")
    plan = alignment.plan(chosen, ended, ends, columns["obs"].rows, request.keep_last, report)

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
    table: Table,
    columns: RoleColumns,
    chosen: str | None,
    request: LoadOptions,
    questions: Questions,
    inferred: list[str],
) -> tuple[RoleColumns, endings.Endings, Array]:
    """The columns with each episode's rows together, the endings, and the episodes' cumulative steps."""
    declared, spare = boundaries.declared_ends(columns), columns["obs"].rows - columns.rows
    declared = table.ends if declared is None else declared
    dummies = alignment.dummies(chosen, columns, request, questions)
    read = flags.read_flags(columns, declared, dummies, request, questions, inferred)
    by_ids = declared is None and columns.rows and columns.keys() & {"episode", "env"}
    if by_ids:
        marks = episodes.from_ids(columns, read.any & (request.flags is None), questions)
    else:
        marks = episodes.from_marks(columns, declared, table.seams)
    if (order := marks.order) is not None:
        if spare:
            raise ValueError(
                "Episodes take turns, so further observations have no place. Sort the rows by id."
            )
        columns = RoleColumns(map_leaves(lambda column: views.gathered(column, order), columns.nested))
        read, dummies = flags.Flags(*(flag[order] for flag in read)), dummies[order]
        name = columns.get("episode", columns.get("env", columns["action"])).name
        inferred.append(f"Episodes are interleaved, so rows are grouped by {name!r}, in their order.")
    if by_ids and "episode" in columns and not (table.format or request.flags):
        marks = episodes.check_ids(columns, read.any, marks, questions)
    if not marks.complete:
        is_one = chosen == "extra_obs" and spare == 1
        if is_one and not request.alignment and request.flags != "last":
            alignment.check_one_episode(columns, read.any, questions)
        marks = marks._replace(last=marks.last | np.roll(dummies, -1), complete=is_one)
    ended = endings.settle(columns, read, marks, request, inferred)
    ended = endings.with_time_limit(columns, ended, replace(request, alignment=chosen))
    has_empty_ones = declared is not None and spare == len(declared)
    return (
        columns,
        ended,
        declared if declared is not None and has_empty_ones else np.flatnonzero(ended.last) + 1,
    )
