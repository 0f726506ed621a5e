"""The buffer's side of recording: check that it matches the env and the extras, and end its episodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastbuf.arrays import squeezed
from fastbuf.errors import add_note
from fastbuf.fields import Field, GraphField, Spec, read_spec
from fastbuf.integrations.gymnasium.masks import AnyMask, is_cuda_tensor
from fastbuf.integrations.gymnasium.values import SomeEnv, copy_of, layers_of
from fastbuf.integrations.recording import Writer
from fastbuf.nesting import leaves_of
from fastbuf.replay import RESERVED_EXTRAS


def check_buffer(
    buffer: Writer, env: SomeEnv, num_envs: int | None, observations: object, actions: object
) -> None:
    fix = "Build the buffer with ReplayBuffer.from_env(env, capacity), after applying every other wrapper"
    if not all(hasattr(buffer, name) for name in ("add", "end_episode", "num_envs", "fields")):
        raise TypeError(f"buffer: got {type(buffer).__name__}, expected a ReplayBuffer. {fix}")
    if hasattr(buffer, "env_ids"):  # an actor's writer, for which a list of one env serves a single env
        if (count := len(buffer.env_ids)) != (num_envs or 1):
            raise ValueError(
                f"num_envs: the writer feeds {count}, but the env has {num_envs or 1}. "
                "Ask for a writer with one env id for each env"
            )
    elif buffer.num_envs != num_envs:
        which = "a single env" if num_envs is None else "this vector env"
        raise ValueError(
            f"num_envs: the buffer has {buffer.num_envs}, expected {num_envs} for {which}. {fix}"
        )
    for name, space in (("obs", observations), ("action", actions)):
        for mismatch in _mismatches(name, buffer.fields[name], space):
            raise ValueError(f"{mismatch}. {fix}")
    for layer in layers_of(env):
        # Not through vars(), which makes CPython slower at every attribute of the env from then on.
        if getattr(layer, "buffer", None) is buffer:
            raise ValueError(
                "env already records into this buffer, so each step would be stored twice. Call record once"
            )


def _mismatches(path: str, field: Spec, space: Any) -> Iterator[str]:
    """Describe where a space or spec does not fit `field`. Dtypes may differ: the buffer checks each cast."""
    if isinstance(field, Mapping):
        if isinstance(space, spaces.Dict | dict) and set(field) == set(space.keys()):
            for key, part in field.items():
                yield from _mismatches(f"{path}[{key!r}]", part, space[key])
        else:
            yield f"{path}: the buffer has a dict of {list(field)}, but the env has {space}"
    elif isinstance(field, tuple):
        if isinstance(space, spaces.Tuple | tuple) and len(field) == len(space):
            for index, part in enumerate(field):
                yield from _mismatches(f"{path}[{index}]", part, space[index])
        else:
            yield f"{path}: the buffer has a tuple of {len(field)}, but the env has {space}"
    elif field.varies:
        own = read_spec(space, path)
        if not isinstance(own, Field) or _outline(own) != _outline(field):
            yield f"{path}: the buffer has {field}, but the env has {space}"
    elif getattr(space, "shape", None) is None or squeezed(space.shape) != squeezed(field.shape):
        yield f"{path}: the buffer has shape {field.shape}, but the env has {space}"


def _outline(field: Field) -> object:
    edges = field.edges if isinstance(field, GraphField) else None
    return type(field), field.is_text, squeezed(field.shape), edges and squeezed(edges.shape)


def end_episodes(buffer: Writer, envs: AnyMask | None) -> None:
    """End the episodes of the envs in a mask, or of all for None. Actors' writers take only ids."""
    if envs is None:
        buffer.end_episode()
    elif is_cuda_tensor(envs):
        buffer.end_episode(where=envs)
    elif envs.any():
        buffer.end_episode(np.flatnonzero(envs))


def lose_step(buffer: Writer, error: BaseException) -> None:
    """Keep n-step windows from bridging a step that the env took and the buffer refused."""
    buffer.end_episode()
    add_note(error, "The env has taken this step. Recording goes on from the next one, as a new episode.")


class Extras:
    """Catches the usual mistakes in extras before the env moves, while the call can still be repeated."""

    def __init__(self, buffer: Writer) -> None:
        own = RESERVED_EXTRAS | {"has_next"}  # which is among the fields after keep_last=True
        specs = {name: spec for name, spec in buffer.fields.items() if name not in own}
        rows = () if buffer.num_envs is None else (buffer.num_envs,)
        self._names = list(specs)
        self._required = [
            name for name, spec in specs.items() if any(leaf.default is None for leaf in leaves_of(spec))
        ]
        self._shapes = {
            name: (*rows, *spec.shape)
            for name, spec in specs.items()
            if isinstance(spec, Field) and not spec.varies
        }

    def snapshot(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Return a checked copy, since an extra may be a view of memory that the step overwrites."""
        if not extras and not self._required:
            return extras
        for name, value in extras.items():
            if name not in self._names and name != "priority":
                raise ValueError(
                    f"{name}: unknown extra, expected one of {self._names}. "
                    f"Declare it with extras={{{name!r}: Field(...)}} when you build the buffer"
                )
            expected = self._shapes.get(name)
            if expected is not None and value is not None:  # None asks for the default
                shape = tuple(np.shape(value))
                if shape != expected and squeezed(shape) != squeezed(expected):
                    raise ValueError(
                        f"{name}: got shape {shape}, expected {expected}: one value for each env"
                    )
        for name in self._required:
            if extras.get(name) is None:
                raise ValueError(
                    f"{name}: this extra is missing. Call step(action, {name}=...) with record as the "
                    "outermost wrapper, or give its Field a default"
                )
        return {name: copy_of(value) for name, value in extras.items()}
