"""Check the `fields` of a read, and have the source prepare a plan for its spec, once."""

import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any

from fastbuf._read import requests
from fastbuf._read.protocol import ReadPlan
from fastbuf._storage.batches import BatchLayout, ReadSpec, Target, Wanted, Window
from fastbuf._storage.derived import DERIVED
from fastbuf._storage.layout import Layout
from fastbuf._storage.schema import Schema
from fastbuf._util.caches import BoundedCache

_HASHABLE = {int, range, type(None)}  # and equal to no value that would be refused, as True is to 1
_SHORT_LIST = 1024


def _is_short_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) <= _SHORT_LIST and set(map(type, value)) == {int}


def check_added(names: Collection[str], adds: tuple[str, ...]) -> None:
    """Refuse a read that adds a name which a stored field has, since a batch could hold only one of them."""
    for name in adds:
        if name in names:
            raise ValueError(
                f"This read adds {name!r} to its batch, but the buffer has an extra of that name. Declare it "
                f"under another, as in extras={{'my_{name}': ...}}. To rename it in stored steps: "
                f"fastbuf.load_dataset(buffer.to_dict(), extras=['my_{name}'], keys={{'my_{name}': "
                f"'extras/{name}'}})."
            )


class Planner:
    """The plans of one source. It takes the source's lock only to make a new one.

    Attributes:
        known: All that `fields=` may name, with the nesting below each name.
    """

    def __init__(
        self,
        layout: Layout,
        schema: Schema,
        narrow: bool,
        prepare: Callable[[BatchLayout], ReadPlan],
        lock: "threading.RLock",
    ) -> None:
        self._layout, self._names, self._narrow = layout, schema.names, narrow
        self._prepare, self._lock = prepare, lock
        derived = [
            name for name in DERIVED if layout.has_next or (layout.envs and not DERIVED[name].needs_steps)
        ]
        names = dict.fromkeys([*schema.names, *derived, *["has_next"] * bool(layout.has_next)])
        self.known = {name: schema.names.get(name) for name in names if name not in ("ids", "weight")}
        self._plans: BoundedCache[ReadPlan] = BoundedCache()

    def get(
        self, fields: object, window: Window | None, adds: tuple[str, ...], pad: bool, target: Target
    ) -> ReadPlan:
        # Checking names takes as long as a small gather, so a plan is also kept under the fields as given.
        given = None if fields is None else self._as_key(fields)
        key = (given, window, adds, pad, target) if fields is None or given else None
        if (plan := self._plans.get(key)) is not None:
            return plan
        spec = ReadSpec(self._read_fields(fields, window, adds), window, adds, pad, target)
        with self._lock:
            plan = self._plans.get(spec) or self._plans.keep(spec, self._new_plan(spec))
            return self._plans.keep(key, plan) if key else plan

    def _as_key(self, fields: Any) -> Hashable:
        """A plain list or dict of names as a tuple, and None for anything else."""
        if (
            type(fields) not in (list, dict)
            or len(fields) > requests.MAX_NAMES
            or set(map(type, fields)) != {str}
        ):
            return None
        if type(fields) is list:
            return tuple(fields)
        if set(map(type, fields.values())) <= _HASHABLE:
            return tuple(fields.items())
        if all(type(v) in _HASHABLE or _is_short_list(v) for v in fields.values()):
            return tuple([(name, tuple(v) if type(v) is list else v) for name, v in fields.items()])
        return None

    def _read_fields(self, fields: object, window: Window | None, adds: tuple[str, ...]) -> Wanted | None:
        if fields is None:
            return None
        always = ("ids", "weight", *adds, *(("valid", "is_first") if window else ()))
        wanted = requests.read_fields(fields, self.known, always, window)
        if "relabeled" in adds and ("return_to_go", None) in wanted and "return_to_go" not in self._names:
            raise ValueError(
                "return_to_go sums the stored rewards, which do not hold for a new goal. Leave it out of "
                "fields, or read it with buffer.get(batch.ids)."
            )
        if self._layout.has_next and "has_next" in self._names and requests.lacks_has_next(dict(wanted)):
            return (*wanted, ("has_next", dict(wanted)["terminated"]))
        return wanted

    def _new_plan(self, spec: ReadSpec) -> ReadPlan:
        if spec.target == "caller":
            check_added(self._names, spec.adds)
        batch = BatchLayout(
            self._layout, self._names, spec, self._narrow and spec.target in ("caller", "mix")
        )
        if (
            spec.window
            and spec.window.boundary == "edge"
            and "valid" in self._names
            and "valid" in batch.names
        ):
            raise ValueError(
                "boundary='edge' would repeat this buffer's own field 'valid' into the padding, which "
                "would then look valid. Pass boundary='pad', or give the field another name."
            )
        return self._prepare(batch)
