"""`load_dataset`: pick the reader for a source, and fill a buffer from it."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fastbuf._util import options
from fastbuf.fields import Spec, read_named_specs, read_spec
from fastbuf.offline import files, minari, names, npz, sb3
from fastbuf.offline.alignment import ALIGNMENTS
from fastbuf.offline.fill import fill
from fastbuf.offline.report import OVER_CAPACITY, DatasetWarning
from fastbuf.offline.steps import Request, Steps, merged
from fastbuf.offline.table import read_table
from fastbuf.replay import RESERVED_EXTRAS, ReplayBuffer


def load_dataset(
    source: Any,
    *,
    capacity: float | None = None,
    keys: Mapping[str, Any] | None = None,
    alignment: str | None = None,
    max_episode_steps: int | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    extras: Mapping[str, Any] | Sequence[str] | None = None,
    **buffer_options: Any,
) -> ReplayBuffer:
    """Read an offline dataset into a new `ReplayBuffer`.

    No next observation is ever invented: a row without one is dropped, unless it is terminated. If rows are
    dropped or anything is inferred, a `DatasetWarning` says so. `buffer.dataset_report` always does.

    Args:
        source: A D4RL-style HDF5 file or an .npz file (a path, or an open file), a dict of arrays, a Minari
            dataset, a Stable-Baselines3 replay buffer, or a list of any of these.
        capacity: By default, the number of steps. A smaller one keeps the newest.
        keys: The columns whose names are not recognised, as `{role: name}`. The roles are `obs`, `action`,
            `reward`, `next_obs`, `terminated`, `truncated`, `done` (either), `mask` (0 if terminated),
            `start` and `episode` (an id). None says that there is no such column. The names in `extras`
            may be mapped too.
        alignment: Where next observations are if they have no column: `"next_row"`, `"extra_obs"`,
            `"final_row"` or `"dummy_row"`.
        max_episode_steps: The time limit, for data that does not mark it.
        observation_space: The spec to store observations as. By default the source's space, or else the
            column's shape and dtype.
        action_space: The same for actions.
        extras: Further columns to load: their names, or a dict of specs.
        **buffer_options: For `ReplayBuffer`, such as `n_step`, `frame_stack`, `priority` or `backend`.

    Raises:
        ValueError: The data is damaged or ambiguous. The message names the option that settles it.
    """
    if unknown := sorted(buffer_options.keys() - inspect.signature(ReplayBuffer).parameters.keys()):
        raise TypeError(f"{unknown[0]!r} is an option of neither load_dataset nor ReplayBuffer")
    wanted = None if extras is None else _read_extras(extras)
    request = Request(
        keys=names.read_keys({} if keys is None else keys, wanted or ()),
        extras=wanted,
        obs=None if observation_space is None else read_spec(observation_space, "obs"),
        action=None if action_space is None else read_spec(action_space, "action"),
        alignment=None if alignment is None else options.choice("alignment", alignment, ALIGNMENTS),
        max_episode_steps=_count("max_episode_steps", max_episode_steps),
        capacity=_count("capacity", capacity),
    )
    with _opened(source, request) as (specs, report, chunks):
        size = request.capacity or max(report.loaded, 1)
        buffer = ReplayBuffer(size, specs.obs, specs.action, extras=specs.extras, **buffer_options)
        fill(buffer, chunks)
    report._drop(OVER_CAPACITY, report.loaded - size)
    buffer.dataset_report = report
    if report.dropped or report.inferred:
        warnings.warn(str(report), DatasetWarning, stacklevel=2)
    return buffer


def _count(name: str, value: Any) -> int | None:
    return None if value is None else options.whole(name, value, 1)


def _read_extras(extras: Any) -> "dict[str, Spec | None]":
    extras = getattr(extras, "spaces", extras)
    if isinstance(extras, Mapping):
        return dict(read_named_specs("extras", extras, RESERVED_EXTRAS))
    if isinstance(extras, list | tuple) and all(isinstance(name, str) for name in extras):
        return dict.fromkeys(extras)
    raise TypeError(f"extras must be a list of names or a dict of specs, but got {options.brief(extras)}")


@contextmanager
def _opened(source: Any, request: Request) -> Iterator[Steps]:
    with ExitStack() as stack:
        if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
            yield read_table(npz.members(source.zip, stack), "an .npz file", request)
        elif isinstance(source, Mapping):
            yield read_table(source, f"a {type(source).__name__}", request)
        elif isinstance(source, str | os.PathLike) or (hasattr(source, "read") and hasattr(source, "seek")):
            name, arrays = files.open_file(source, stack)
            yield read_table(arrays, name, request)
        elif isinstance(source, list | tuple):
            yield _joined(source, request)
        elif minari.is_dataset(source):
            yield minari.read_minari(source, request)
        elif sb3.is_buffer(source):
            yield sb3.read_sb3(source, request)
        else:
            raise TypeError(
                "source must be an HDF5 or .npz file, a dict of arrays, a Minari dataset, an SB3 replay "
                f"buffer or a list of those, but got a {type(source).__name__}"
            )


def _joined(sources: Sequence[Any], request: Request) -> Steps:
    """Each source is opened twice, to count and to read, because there may be too many to keep open."""

    def parts() -> Iterator[Steps]:
        for number, source in enumerate(sources):
            if isinstance(source, list | tuple):
                raise TypeError(f"Source {number} of the list is itself a list. Pass one flat list.")
            with ExitStack() as stack:
                try:
                    part = stack.enter_context(_opened(source, request))
                except (TypeError, ValueError) as error:
                    path = f" ({source})" if isinstance(source, str | os.PathLike) else ""
                    error.add_note(f"In source {number} of the list{path}.")
                    raise
                yield part

    specs, report = merged(f"a list of {len(sources):,}", parts())
    return Steps(specs, report, (chunk for part in parts() for chunk in part.chunks))
