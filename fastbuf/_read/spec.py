"""Make the kinds of batch that a buffer is asked for, and keep the recent ones."""

import threading
from collections.abc import Collection
from typing import Any

from fastbuf._read import requests
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Store

KEPT_KINDS = 64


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


class Kinds:
    """`names` are the schema's, and `known` all that `fields=` may name."""

    def __init__(self, store: Store, layout: Layout, names: Any, known: list[str], narrow: bool) -> None:
        self._store, self._layout, self._narrow = store, layout, narrow
        self._names, self._known = names, known
        self._made: dict[Any, Any] = {}
        self._checked: dict[Any, Any] = {}

    def get(
        self,
        lock: "threading.RLock",
        fields: Any,
        window: Window | None,
        adds: tuple[str, ...],
        pad: bool,
        raw: bool | str,
    ) -> Any:
        """As `Core.kind`. It takes the core's lock only for a request that it does not remember."""
        # Checking names takes as long as a small gather, so those that have passed are remembered.
        given: Any = None
        if (
            type(fields) in (list, dict)
            and len(fields) <= len(self._known)
            and set(map(type, fields)) == {str}
        ):
            if type(fields) is list:
                given = tuple(fields)
            elif set(map(type, fields.values())) == {int}:
                given = tuple(fields.items())
        remembered, key = fields is None or given, (given, window, adds, pad, raw)
        if remembered and (kind := self._checked.get(key)) is not None:
            return kind
        fields = None if fields is None else self._read_fields(fields, window, adds)
        with lock:
            kind = self._make(fields, window, adds, pad, raw)
            if remembered:
                if len(self._checked) >= KEPT_KINDS:
                    self._checked.clear()
                self._checked[key] = kind
        return kind

    def _read_fields(self, fields: Any, window: Window | None, adds: tuple[str, ...]) -> Any:
        always = ("ids", "weight", *adds, *(("valid", "is_first") if window else ()))
        fields = requests.read_fields(fields, self._known, always, window)
        if "relabeled" in adds and ("return_to_go", None) in fields and "return_to_go" not in self._names:
            raise ValueError(
                "return_to_go sums the stored rewards, which do not hold for a new goal. Leave it out of "
                "fields, or read it with buffer.get(batch.ids)."
            )
        if self._layout.has_next and "has_next" in self._names and requests.lacks_has_next(dict(fields)):
            return (*fields, ("has_next", dict(fields)["terminated"]))
        return fields

    def _make(
        self, fields: Any, window: Window | None, adds: tuple[str, ...], pad: bool, raw: bool | str
    ) -> Any:
        key = (fields, window, adds, pad, raw)
        if (kind := self._made.pop(key, None)) is None:
            if raw:  # no call before the capture would help
                self._store.refuse_capture("Reading whole columns or episodes")
            else:
                check_added(self._names, adds)
            wanted, narrow = None if fields is None else dict(fields), self._narrow and raw is not True
            batch = BatchLayout(self._layout, self._names, wanted, window, adds, pad, narrow)
            if window and window.boundary == "edge" and "valid" in self._names and "valid" in batch.names:
                raise ValueError(
                    "boundary='edge' would repeat this buffer's own field 'valid' into the padding, which "
                    "would then look valid. Pass boundary='pad', or give the field another name."
                )
            kind = self._store.reader.kind(batch, bool(raw))
            if len(self._made) >= KEPT_KINDS:
                del self._made[next(iter(self._made))]
                self._checked.clear()
        self._made[key] = kind
        return kind
