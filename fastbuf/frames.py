"""Read the `frame_stack` option."""

from collections.abc import Mapping
from typing import Any

from fastbuf._util import options
from fastbuf.fields import Field, Spec, parts


def stack_depths(spec: Spec, frame_stack: Any, path: str = "obs") -> list[int]:
    """The number of frames in each leaf of an observation. A number applies to every leaf below it."""
    if isinstance(spec, Field):
        frames = 1 if frame_stack is None else options.whole(f"frame_stack for {path}", frame_stack, 1)
        if frames > 1 and (not spec.shape or spec.shape[0] % frames):
            raise ValueError(
                f"frame_stack={frames} needs a leading axis of {frames} frames, or a multiple of that, but "
                f"{path} has shape {spec.shape}. Put the frames first, or name the stacked leaves, as in "
                f"frame_stack={{'pixels': {frames}}}."
            )
        return [frames]
    specs = dict(parts(spec))
    if isinstance(frame_stack, tuple | list) and isinstance(spec, tuple):
        frame_stack = dict(enumerate(frame_stack))
    if not isinstance(frame_stack, Mapping):
        frame_stack = dict.fromkeys(specs, frame_stack)
    for key in frame_stack:
        if key not in specs:
            raise ValueError(f"frame_stack names {options.brief(key)}, but {path} has only {list(specs)}")
    return [
        k for key, part in specs.items() for k in stack_depths(part, frame_stack.get(key), f"{path}[{key!r}]")
    ]
