"""Open whatever `load_dataset` is given: a path, an object of some library, or several of those."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf._util.options import check_path
from fastbuf.errors import add_note
from fastbuf.nesting import map_leaves
from fastbuf.offline import formats, progress, records
from fastbuf.offline.columns import Tree
from fastbuf.offline.containers import arrow, files, folders, frames, npz, zarr
from fastbuf.offline.formats import minari, rlds, sb3
from fastbuf.offline.report import note
from fastbuf.offline.scratch import ScratchFile
from fastbuf.offline.steps import DatasetSteps, LoadOptions, ReportMerger, StepChunk, Table, merged
from fastbuf.offline.table import read_table

_NOTHING = object()
_EPISODE_FILE = re.compile(r"(ep|episode|traj|trajectory|demo)[\W_]?\d+", re.IGNORECASE)


def open_source(source: Any, request: LoadOptions, stack: ExitStack) -> DatasetSteps:
    """`stack` closes what is opened."""
    if isinstance(source, str | os.PathLike):
        check_path("source", os.fsdecode(source))
        path = os.path.expanduser(os.fsdecode(source))
        if rlds.is_shard(Path(path)):
            return _rlds(Path(path).parent, request, Path(path))
        if os.path.isdir(path):
            return _folder(Path(path), request, stack)
        request = replace(request, is_episode=bool(_EPISODE_FILE.fullmatch(Path(path).stem)))
        return _read(files.open_file(path, path, stack), path, request)
    if isinstance(source, Table):
        return read_table(source, f"a {source.format} dataset", request)
    if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
        return _read(npz.members(source.zip), "an .npz file", request)
    described = f"a {type(source).__name__}"
    if hasattr(source, "read") and hasattr(source, "seek"):
        name = str(getattr(source, "name", "a file object"))
        return _read(files.open_file(source, name, stack), name, request)
    if isinstance(source, np.ndarray) and source.dtype.names:
        return _read({name: source[name] for name in source.dtype.names}, "a structured array", request)
    if zarr.is_group(source):
        return _read(zarr.tree(source), "a zarr group", request)
    if frames.is_frame(source):
        return _read(frames.tree(source, stack), described, request)
    if minari.is_dataset(source):
        return _minari(source, request, stack)
    if sb3.is_buffer(source):
        return sb3.read_sb3(source, request)
    if (mapping := records.as_mapping(source)) is not None:
        return _read(records.unzipped(source if isinstance(source, Mapping) else mapping), described, request)
    if arrow.is_table(source):
        return _read(arrow.tree(source), described, request)
    # Replay buffers iterate too, but over random batches.
    is_buffer, is_array = hasattr(source, "sample"), isinstance(source, bytes) or hasattr(source, "dtype")
    if isinstance(source, Iterable) and not is_buffer and not is_array:
        return _several(source, request, stack)
    raise TypeError(
        "source must be a path, an open file, a dict of arrays, a TensorDict, a DataFrame, an Arrow table, a "
        "Minari dataset, an SB3 replay buffer, or an iterable of those or of single transitions, but got "
        f"{described}.{' Of another replay buffer, pass the steps: buffer[:].' * is_buffer}"
    )


def _read(tree: Tree, name: str, request: LoadOptions) -> DatasetSteps:
    return merged(name, (read_table(table, name, request) for table in formats.tables(tree, request)))


def _folder(folder: Path, request: LoadOptions, stack: ExitStack) -> DatasetSteps:
    if (found := rlds.folder_in(folder)) is not None:
        return _rlds(found, request)
    if table := formats.folder_table(folder, request):
        if request.episodes is not None:
            raise ValueError(f"{folder} has no group for each episode. Leave out episodes=.")
        return merged(str(folder), [read_table(table, str(folder), request)])
    if (tree := folders.as_tree(folder)) is not None:
        return _read(tree, str(folder), request)
    paths, others, notes = folders.data_files(folder)
    steps = open_source(paths[0], request, stack) if len(paths) == 1 else _list(paths, str(folder), request)
    steps.report.ignored += others
    steps.report.inferred += notes
    return steps


def _rlds(folder: Path, request: LoadOptions, shard: Path | None = None) -> DatasetSteps:
    episodes = rlds.RldsEpisodes(folder, request, shard)
    steps = _list(episodes, str(shard or folder), request)
    note(steps.report, episodes.notes)
    return steps


def _minari(dataset: Any, request: LoadOptions, stack: ExitStack) -> DatasetSteps:
    """Minari knows its number of steps, so they need no counting, unless an alignment may drop some."""
    name, request = f"the Minari dataset {dataset.id}", minari.with_spaces(dataset, request)
    tables = (minari.episode_table(episode, request) for episode in dataset.iterate_episodes())
    if request.alignment:
        return _stream(tables, name, replace(request, alignment=None), stack)
    steps = _stream(tables, name, request, stack, lazily=True)
    report = replace(steps.report, rows=int(dataset.total_steps))

    def chunks() -> Iterator[StepChunk]:
        yield from steps.chunks
        note(report, steps.report.inferred)

    return DatasetSteps(steps.specs, report, chunks())


def _several(source: Iterable[object], request: LoadOptions, stack: ExitStack) -> DatasetSteps:
    name = f"a list of {len(source):,}" if isinstance(source, list | tuple) else f"a {type(source).__name__}"
    if request.listed and iter(source) is source:
        raise TypeError(f"{name} among several sources could not be read twice. Turn it into a list.")
    items = iter(source)
    first = next(items, _NOTHING)
    if first is not _NOTHING and records.is_transition(first, request):
        tree = records.as_columns(chain([first], items), stack)
        return _read(tree, name, replace(request, is_episode=request.listed))
    if request.listed or (isinstance(first, list | tuple) and not _is_nested_source(first, request)):
        raise TypeError(
            "A source in the list is itself a list. Pass one flat list. If each is a transition, name its "
            "values: dict(zip(['obs', 'action', 'reward', 'next_obs', 'terminated'], transition))."
        )
    rest = items if first is _NOTHING else chain([first], items)
    if isinstance(source, list | tuple):
        return _list(source, name, request)
    return _stream(rest, name, request, stack, lazily=request.capacity is not None)


def _is_nested_source(item: Sequence[object], request: LoadOptions) -> bool:
    """Whether a list or tuple is one source: a named tuple of columns, or an episode of transitions."""
    return hasattr(item, "_asdict") or not item or records.is_transition(item[0], request)


@contextmanager
def _part(source: object, number: int, request: LoadOptions) -> Iterator[DatasetSteps | None]:
    """One of several sources, or None for an episode that holds nothing at all."""
    try:
        with ExitStack() as stack:
            is_empty = isinstance(source, list | tuple | dict) and not source
            yield None if is_empty else open_source(source, replace(request, listed=True), stack)
    except (TypeError, ValueError) as error:
        path = f" ({source})" if isinstance(source, str | os.PathLike) else ""
        add_note(error, f"In source {number} of the list{path}.")
        raise


def _chunks(
    sources: Iterable[object], request: LoadOptions, merger: ReportMerger, count: bool
) -> Iterator[StepChunk]:
    """One source's chunks after another's. With `count`, each is first added to the report."""
    for number, source in enumerate(sources):
        with _part(source, number, request) as part:
            if part:
                yield from (merger.add(part) if count else part).chunks
                note(merger.report, part.report.inferred)
    if count:
        merger.note_single_rows()


def _list(sources: Sequence[object] | rlds.RldsEpisodes, name: str, request: LoadOptions) -> DatasetSteps:
    """Each source is opened twice, to count and to read, because there may be too many to keep open."""
    merger = ReportMerger(name)
    with progress.bar("Counting steps", len(sources), " sources", request) as advance:
        for number, source in enumerate(sources):
            with _part(source, number, request) as part:
                if part:
                    merger.add(part)
            advance(1)
    merger.note_single_rows()
    return merger.steps(_chunks(sources, request, merger, count=False))


def _stream(
    sources: Iterable[object], name: str, request: LoadOptions, stack: ExitStack, lazily: bool = False
) -> DatasetSteps:
    """Sources that come only once. Unless they are read `lazily`, they wait on disk until all are counted."""
    merger = ReportMerger(name)
    stream = _chunks(sources, request, merger, count=True)
    if lazily:
        first = list(islice(stream, 1))  # which settles the specs
        return merger.steps(chain(first, stream), counted=False)
    scratch, kept = ScratchFile(stack), []
    with progress.bar("Counting steps", None, " steps", request) as advance:
        for values, starts in stream:
            kept.append(map_leaves(scratch.put, (values, starts)))
            advance(len(starts))
    return merger.steps(StepChunk(*map_leaves(lambda get: get(), one)) for one in kept)
