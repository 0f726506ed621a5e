"""`load_dataset`: check the options, and fill a buffer from a source."""

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np

from fastbuf._storage.schema import read_reward
from fastbuf._util import options
from fastbuf.errors import add_note
from fastbuf.fields import Spec, read_named_specs, read_spec
from fastbuf.nesting import map_leaves
from fastbuf.offline import formats, names
from fastbuf.offline.alignment import ALIGNMENTS
from fastbuf.offline.axes import AXES
from fastbuf.offline.endings import FLAG_MODES
from fastbuf.offline.fill import fill
from fastbuf.offline.progress import bar
from fastbuf.offline.report import count_dropped
from fastbuf.offline.sources import open_source
from fastbuf.offline.steps import DatasetSteps, LoadOptions, Specs, StepChunk
from fastbuf.replay import RESERVED_EXTRAS, ReplayBuffer
from fastbuf.report import OVER_CAPACITY, DatasetWarning


def load_dataset(
    source: object,
    *,
    format: str | None = None,
    capacity: float | None = None,
    keys: Mapping[str, object] | None = None,
    alignment: str | None = None,
    max_episode_steps: float | None = None,
    axes: Sequence[str] | None = None,
    observation_space: object = None,
    action_space: object = None,
    extras: Mapping[str, object] | Sequence[str] | None = None,
    episodes: str | None = None,
    split: str | None = None,
    flags: Literal["all", "last"] | None = None,
    keep_last: bool = False,
    progress: bool | None = None,
    **buffer_options: Any,
) -> ReplayBuffer:
    """Read an offline dataset into a new `ReplayBuffer`.

    No next observation is ever invented: a row without one is dropped, unless it is terminated. If rows are
    dropped or anything is inferred, a `DatasetWarning` says so. `buffer.dataset_report` always does.

    Args:
        source: A path or an open file (HDF5, .npz, zarr, Parquet, Arrow, CSV or JSON Lines), a folder, a
            dict of arrays, a TensorDict, a DataFrame, an Arrow table, a Minari dataset, a Stable-Baselines3
            replay buffer, or an iterable of any of these or of single transitions. The layouts of RLDS,
            LeRobot, robomimic and others are recognised.
        format: Read it as this format, such as `"ogbench"`, or with `"d4rl"` as plain columns. Without it,
            only names, shapes and metadata choose one.
        capacity: By default, the number of steps. A smaller one keeps the newest.
        keys: The columns whose names are not recognised, as `{role: name}`. The roles are `obs`, `action`,
            `reward`, `next_obs`, `terminated`, `truncated`, `done` (either), `mask` (0 if terminated),
            `has_next`, `start`, `episode` and `env` (ids), `segment` (an id that may be used again), `step`
            (a count or clock), with a row for each episode `ends` (cumulative) or `lengths`, and a saved
            ring's `size` and `cursor`. None says that there is no such column, and a list joins several into
            a vector. The names in `extras` may be mapped too.
        alignment: Where next observations are if they have no column: `"next_row"`, `"extra_obs"`,
            `"final_row"`, `"dummy_row"` or `"late_reward"`.
        max_episode_steps: The time limit, for data that does not mark it, or `math.inf` if there is none.
        axes: What the first axes of the arrays count: `("episode", "step")`, `("env", "step")`,
            `("step", "env")` or `("step",)`.
        observation_space: The spec to store observations as. By default the source's space, or else the
            column's shape and dtype.
        action_space: The same for actions.
        extras: Further columns to load: their names, or a dict of specs. They may be text, as `"task"` is.
        episodes: A pattern for the groups that each hold an episode, such as `"data/demo_*"`. `keys` then
            names columns within a group.
        split: Load only the episodes that the source lists under this name.
        flags: `"last"` counts a flag only on an episode's last step, for flags that stay set after a
            success. By default all count, with a warning where they lie inside one; `"all"` gives none.
        keep_last: Keep the rows without a next observation. Their `next_obs` repeats `obs`, their discount is
            0, and returns stop before them. Batches then have `has_next`, which is False for them.
        progress: Whether to show a bar. By default one appears after two seconds, if tqdm is installed.
        **buffer_options: For `ReplayBuffer`, such as `n_step`, `frame_stack`, `compress` or `backend`.

    Raises:
        ValueError: The data is damaged or ambiguous. One message gives the arguments for each reading.
    """
    if unknown := sorted(buffer_options.keys() - inspect.signature(ReplayBuffer).parameters.keys()):
        raise TypeError(f"{unknown[0]!r} is an option of neither load_dataset nor ReplayBuffer")
    wanted = None if extras is None else _read_extras(extras)
    size = _count("capacity", capacity)

    def make_buffer(specs: Specs, steps: int) -> ReplayBuffer:
        try:
            return ReplayBuffer(
                size or max(steps, 1), specs.obs, specs.action, extras=specs.extras, **buffer_options
            )
        except MemoryError as error:
            add_note(
                error,
                f"The source has {steps:,} steps. Pass storage_dir= to keep them on disk, capacity= to keep "
                "the newest, or keys= to choose fewer columns.",
            )
            raise

    given = names.read_keys({} if keys is None else keys, wanted or ())
    reward_space = buffer_options.get("reward_space")
    no_limit = isinstance(max_episode_steps, float) and max_episode_steps == math.inf
    request = LoadOptions(
        format=None if format is None else formats.read_name(format),
        keys=map_leaves(lambda name: tuple(name) if isinstance(name, list) else name, given),
        vectors=given,
        axes=() if axes is None else _read_axes(axes),
        extras=wanted,
        obs=None if observation_space is None else read_spec(observation_space, "obs"),
        action=None if action_space is None else read_spec(action_space, "action"),
        alignment=None if alignment is None else options.choice("alignment", alignment, ALIGNMENTS),
        max_episode_steps=math.inf if no_limit else _count("max_episode_steps", max_episode_steps),
        capacity=size,
        episodes=_text("episodes", episodes, "data/demo_*"),
        split=_text("split", split, "train"),
        flags=None if flags is None else options.choice("flags", flags, FLAG_MODES),
        keep_last=options.flag("keep_last", keep_last),
        progress=None if progress is None else options.flag("progress", progress),
        make_buffer=make_buffer,
        reward_shape=() if reward_space is None else read_reward(reward_space).shape,
    )
    with ExitStack() as stack:
        steps = open_source(source, request, stack)
        report = steps.report
        buffer = make_buffer(steps.specs, report.loaded)
        fill(buffer, _watched(steps, request))
    count_dropped(report, OVER_CAPACITY, report.loaded - buffer.capacity)
    buffer.dataset_report = report
    if report.dropped or report.inferred:
        warnings.warn(str(report), DatasetWarning, stacklevel=2)
    return buffer


def _count(name: str, value: object) -> int | None:
    return None if value is None else options.whole(name, value, 1)


def _text(name: str, value: object, example: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"{name} must be a string such as {example!r}, but got {options.brief(value)}")


def _read_axes(axes: object) -> tuple[str, ...]:
    if isinstance(axes, list | tuple) and tuple(map(str, axes)) in AXES:
        return tuple(axes)
    raise ValueError(f"axes must be {' or '.join(map(str, AXES))}, but got {options.brief(axes)}")


def _read_extras(extras: object) -> "dict[str, Spec | None]":
    extras = getattr(extras, "spaces", extras)
    if isinstance(extras, Mapping):
        return dict(read_named_specs("extras", extras, RESERVED_EXTRAS))
    if isinstance(extras, list | tuple) and all(isinstance(name, str) for name in extras):
        return dict.fromkeys(extras)
    raise TypeError(f"extras must be a list of names or a dict of specs, but got {options.brief(extras)}")


def _watched(steps: DatasetSteps, request: LoadOptions) -> Iterator[StepChunk]:
    """The chunks, with a progress bar, and a note on NaN rewards."""
    nans = 0
    with bar("Loading", steps.report.loaded if steps.counted else None, " steps", request) as advance:
        for chunk in steps.chunks:
            is_nan = chunk.values["reward"] != chunk.values["reward"]
            nans += int(np.count_nonzero(is_nan.any(axis=tuple(range(1, is_nan.ndim)))))
            yield chunk
            advance(len(chunk.starts))
    if nans:
        steps.report.inferred.append(
            f"{steps.report.keys['reward']!r} is NaN in {nans:,} of the steps, and is stored so. If those "
            "rows hold only an episode's first observation, pass alignment='dummy_row'."
        )
