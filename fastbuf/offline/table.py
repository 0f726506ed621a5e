"""Read steps from a table of named columns. Every format ends up here.

Names, shapes, dtypes, metadata and the caller's arguments choose how. Values may only cause a refusal.
"""

from dataclasses import replace

from fastbuf._util import options
from fastbuf._util.host_memory import check_fits, memory_limit
from fastbuf.fields import Field, Spec
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import alignment, axes, endings, leftovers, names, rings, roles, vectors
from fastbuf.offline.chunks import HAS_NEXT, read_chunks
from fastbuf.offline.columns import Column, RoleColumns, tree_of
from fastbuf.offline.questions import asking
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
    request = roles.with_format(request, table)
    table = replace(table, tree=rings.with_attributes(tree_of(table.tree)))
    table = roles.as_one_episode(table if table.format else vectors.merged(table, request.keys), request)
    is_plain, inferred = not table.format and table.ends is None, list[str]()

    with asking(description, table.tree) as questions:
        found = roles.resolve_names(table, request, questions)
        chosen = alignment.choose(table, found, request, questions, inferred)
        if not {"obs", "action"} <= found.keys():
            raise ValueError(questions.message(description, table.tree))
        if is_plain:
            leftovers.check(table, found, request, questions)
        if is_plain and chosen != "extra_obs":
            table = rings.written(table, found, request, questions)
        columns = roles.columns_of(table, found, request)
        if is_plain:
            axes.check(columns, request, questions)
        roles.check_shapes(columns, table, request)
        specs = _specs(columns, request)
        _check_size(columns, specs, request)
        columns, ended = endings.read(table, columns, chosen, request, questions, inferred)
        alignment.check(chosen, columns, len(ended.ends), request, questions)
        alignment.check_rewards(table, chosen, columns, ended, request, questions)

    report = DatasetReport(description, columns.rows, inferred=[*table.notes, *inferred], format=table.format)
    used = {name.strip("/") for name in leaves_of(found)}
    tops = {name.partition("/")[0] for name in used} | used | {*(() if table.format else table.known)}
    report.keys = roles.as_keys(found, request)
    report.ignored = [str(name) for name in table.tree if name not in tops]
    report.inferred += [column.doubt for column in leaves_of(columns.nested) if column.doubt]
    if table.format and not {*names.FLAGS} & {*found, *request.keys}:
        report.inferred.append("There are no flags, so no step is terminated or truncated.")
    if "reward" not in {*found, *request.keys}:
        report.inferred.append("There are no rewards, so they are 0.")
    plan = alignment.plan(chosen, ended, columns["obs"].rows, request.keep_last, report)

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
