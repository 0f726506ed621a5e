"""The shapes of a call's results, which are known before it is made."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastbuf._core.core import Core
from fastbuf._core.tracing import Handle
from fastbuf._read import requests
from fastbuf._storage.batches import WINDOW_OPTIONS, BatchLayout
from fastbuf._storage.layout import IDS
from fastbuf._storage.schema import Schema
from fastbuf._util.options import MAX_CAPACITY, flag
from fastbuf.arrays import Shape
from fastbuf.fields import Field
from fastbuf.nesting import leaves_of


class Result(NamedTuple):
    shape: Shape
    field: Field  # for its dtype
    column: int


class Results(NamedTuple):
    """A read gives each column of its batch, an add its ids, and an update nothing.

    Attributes:
        shape: That of the draws or of the added ids, unless the argument `rows_from` decides it.
    """

    batch: BatchLayout | None = None
    shape: Shape | None = None
    rows_from: str | None = None

    def each(self, given: Shape) -> list[Result]:
        """`given` is the shape of the argument `rows_from`."""
        if batch := self.batch:
            shape = given if self.shape is None else self.shape
            return [Result(batch.shape_of(shape, c), batch.fields[c], c) for c in leaves_of(batch.names)]
        if self.rows_from:
            return [Result((math.prod(given),), Field((), "int64"), IDS)]
        return [] if self.shape is None else [Result(self.shape, Field((), "int64"), IDS)]


def cores_of(handle: Handle) -> Sequence[Core[Schema]]:
    sources = [part.source for part in handle.mixer.parts] if handle.mixer else [handle.owner()]
    return [source for source in sources if isinstance(source, Core)]


def describe(handle: Handle, method: str, options: Mapping[str, Any], has_env_ids: bool) -> Results:
    """It checks only what the shapes need. The rest is checked when the call is made."""
    core = cores_of(handle)[0]
    if method == "add":
        if core.num_envs is not None and has_env_ids:
            return Results(rows_from="env_ids")
        return Results(shape=() if core.num_envs is None else (core.num_envs,))
    if not options:
        return Results()
    window = None
    if "length" in options:  # whose limit may differ among the buffers that share the compiled code
        given = [options[name] for name in WINDOW_OPTIONS if name in options]
        window = core.read_window(*given, most=MAX_CAPACITY)
    if handle.mixer:
        batch = handle.mixer.plan(options["fields"], window).batch
    else:
        batch = core.plan(options["fields"], window, pad=flag("pad", options.get("pad", False))).batch
    if "batch_size" in options:
        return Results(batch, requests.read_shape(options["batch_size"]))
    return Results(batch, rows_from="ids")
