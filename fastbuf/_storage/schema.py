"""The one description of a row: its fields, the order of their columns, and their names in a batch."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

from fastbuf import nesting
from fastbuf._storage.layout import DISCOUNT, FIRST_FIELD, FIRST_OBS, HAS_NEXT, IDS, STEPS, WEIGHT, ColumnSpec
from fastbuf._storage.protocol import Columns
from fastbuf._util import options
from fastbuf.fields import RESERVED, Field, Spec, as_column, dtype_name, leaves, read_named_specs, read_spec
from fastbuf.frames import Framing, read_compressed, read_framings

MAX_ENVS = 2**24
STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RESERVED_EXTRAS = RESERVED | {*STEP_FIELDS, "discount", "env_id", "env_ids", "where"}
# Records with an env axis carry their own flags, as DreamerV3's do.
RESERVED_WITH_ENVS = RESERVED - {"is_first", "valid"} | {"env_id", "env_ids", "where"}

# What a call's values start with if it names no ids, envs, mask or priority.
ONLY_FIELDS = (None,) * FIRST_FIELD

# Records with an env axis are stored as steps whose observations are empty, and so always continue.
_NO_STEP: dict[str, Spec] = {
    "_reward": Field(default=0),
    "_terminated": Field((), "bool", default=False),
    "_truncated": Field((), "bool", default=False),
    "_obs": Field((0,), default=0),
    "_next_obs": Field((0,), default=0),
}


class Records:
    """Rows of named fields.

    Attributes:
        fields: Each name's spec, in the order of the columns.
        columns: Those of a call, from `FIRST_FIELD` on.
        names: The column, or nested columns, behind each name in a batch.
        framings: One for each leaf of obs. Empty if rows are not linked.
    """

    def __init__(self, fields: Mapping[str, Any], linked: bool = False, compress: object = False) -> None:
        self.fields = read_named_specs("fields", fields, RESERVED_WITH_ENVS if linked else RESERVED)
        if not self.fields:
            raise ValueError("fields is empty. Declare at least one, such as {'x': fastbuf.Field((3,))}.")
        hidden = _NO_STEP if linked else {}
        self.compress = compress
        own = zip(_columns(self.fields), read_compressed(self.fields, compress), strict=True)
        self.columns = _columns(hidden) + [replace(column, compressed=packed) for column, packed in own]
        self.names = _numbered(self.fields, FIRST_FIELD + len(hidden)) | {"ids": IDS, "weight": WEIGHT}
        self.framings = [Framing()] if linked else []
        self._hidden = (None,) * len(hidden)
        self._flatten = nesting.flattener(self.fields, "")
        self.first_given = FIRST_FIELD + len(hidden)

    def values(self, fields: Any, priority: Any = None, env_ids: Any = None, where: Any = None) -> Columns:
        """The arguments of an add, as one value for each column."""
        return (None, env_ids, where, priority, *self._hidden, *self._flatten(fields))

    def changes(self, fields: Mapping[str, object]) -> list[object]:
        """The arguments of an update, as a value or None for each column from `FIRST_FIELD` on."""
        return [*self._hidden, *_changes(self.fields, fields)]


class Steps:
    """Transitions. The attributes are those of `Records`, and `extras`.

    Every step has `has_next`. Declaring it as an extra only puts it in the default batch.
    """

    first_given = FIRST_OBS

    def __init__(
        self,
        obs: Any,
        action: Any,
        extras: Any = None,
        frame_stack: Any = None,
        frame_axis: Any = None,
        compress: Any = False,
        reward: Any = None,
        store_as: Any = None,
    ) -> None:
        obs, action = read_spec(obs, "obs"), read_spec(action, "action")
        self.extras = read_named_specs("extras", {} if extras is None else extras, RESERVED_EXTRAS)
        if "has_next" in self.extras:
            self.extras["has_next"] = _read_has_next(self.extras.pop("has_next"))  # which comes last
        stored = {name: spec for name, spec in self.extras.items() if name != "has_next"}
        self.frame_options = {
            "frame_stack": frame_stack,
            "frame_axis": frame_axis,
            "compress": compress,
            "store_as": store_as,
        }
        self.framings = read_framings(obs, **self.frame_options)
        self.fields: dict[str, Spec] = {
            "reward": Field() if reward is None else read_reward(reward),
            "terminated": Field((), "bool"),
            "truncated": Field((), "bool", default=False),
            "obs": obs,
            "next_obs": obs,
            "action": action,
            **self.extras,
        }
        flags = ("terminated", "truncated")
        self.columns = [replace(c, broadcast=c.name in flags) for c in _columns(self.fields)]
        self.columns[len(self.columns) - ("has_next" in self.extras) :] = [HAS_NEXT]
        for k, framing in enumerate(self.framings * 2, FIRST_OBS - FIRST_FIELD):  # obs, and then next_obs
            self.columns[k] = replace(self.columns[k], field=framing.column(self.columns[k].field))
        numbers = _numbered(self.fields, FIRST_FIELD)
        self.names = {name: numbers[name] for name in STEP_FIELDS} | {"discount": DISCOUNT, "steps": STEPS}
        self.names |= numbers | {"ids": IDS, "weight": WEIGHT}
        # Whether `values` would only put its arguments in order.
        self.flat = isinstance(obs, Field) and isinstance(action, Field) and not stored
        self._of_obs, self._of_next_obs = nesting.flattener(obs, "obs"), nesting.flattener(obs, "next_obs")
        self._of_action = nesting.flattener(action, "action")
        self._of_extras, self._has_extras = nesting.flattener(stored, ""), bool(stored)

    @classmethod
    def of(cls, fields: dict[str, Any], **frame_options: Any) -> "Steps":
        """From the `fields` of a buffer."""
        extras = {name: spec for name, spec in fields.items() if name not in STEP_FIELDS}
        return cls(fields["obs"], fields["action"], extras, reward=fields.get("reward"), **frame_options)

    def values(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: dict[str, Any],
        priority: Any = None,
        env_ids: Any = None,
        where: Any = None,
        has_next: Any = None,
    ) -> Columns:
        """The arguments of an add, as one value for each column."""
        if self.flat and not extras:
            return (None, env_ids, where, priority, reward, terminated, truncated, obs, next_obs, action,
                    has_next)  # fmt: skip
        return (
            None,
            env_ids,
            where,
            priority,
            reward,
            terminated,
            truncated,
            *self._of_obs(obs),
            *self._of_next_obs(next_obs),
            *self._of_action(action),
            *(self._of_extras(extras) if extras or self._has_extras else ()),
            has_next,
        )

    def changes(self, fields: Mapping[str, object]) -> list[object]:
        """As `Records.changes`."""
        for name in ("obs", "next_obs", "terminated", "truncated", "has_next"):
            if name in fields:
                raise ValueError(
                    f"{name} cannot be updated, because neighbouring steps depend on it. Update action, "
                    "reward or an extra, or add the changed transition as a new one."
                )
        return _changes(self.fields, fields)


Schema: TypeAlias = Records | Steps


def _read_has_next(spec: Spec) -> Field:
    if not isinstance(spec, Field) or spec.shape or spec.dtype != bool:
        raise ValueError(
            "has_next is the buffer's own field, which is False where next_obs is a placeholder. Give your "
            "extra another name, or to have that field in every batch declare it as Field((), 'bool')."
        )
    return HAS_NEXT.field


def read_reward(space: Any) -> Field:
    spec = read_spec(space, "reward_space")
    if not isinstance(spec, Field) or dtype_name(spec) != "float32" or not spec.nbytes:
        raise ValueError(
            f"reward_space must be one float32 array that is not empty, but got {options.brief(spec)}. Pass "
            "a Box, or a Field such as Field((3,))."
        )
    return Field(spec.shape)


def _columns(specs: dict[str, Spec]) -> list[ColumnSpec]:
    return [ColumnSpec(path, as_column(field)) for name in specs for path, field in leaves(specs[name], name)]


def _numbered(specs: dict[str, Spec], first: int) -> dict[str, Any]:
    numbers = count(first)
    return {name: nesting.map_leaves(lambda _: next(numbers), spec) for name, spec in specs.items()}


def _changes(specs: dict[str, Spec], fields: Mapping[str, object]) -> list[object]:
    if "priority" in fields:
        raise ValueError("priority is not a field. Call update_priorities(ids, priorities).")
    for name, value in fields.items():
        if value is None:
            raise ValueError(f"{name} is None. Pass its new values, or leave it out to keep the old ones.")
    return nesting.flatten(specs, fields, "", partial=True)
