"""Describe a checkpoint without loading it: `python -m fastbuf info`."""

import math
from collections.abc import Iterator
from os import PathLike

import numpy as np

from fastbuf._util.options import size_text
from fastbuf.arrays import Array
from fastbuf.checkpoint.files import opened
from fastbuf.checkpoint.links import LinkChecker, by_env
from fastbuf.checkpoint.loading import FileReader
from fastbuf.checkpoint.manifest import HEADER_ARRAYS, Chunk, Manifest
from fastbuf.checkpoint.specs import STREAM_TABLES
from fastbuf.fields import GraphField, dtype_name
from fastbuf.frames import Framing
from fastbuf.nesting import leaves_of

_TABLES = [
    "defaults",
    *(table + part for table in STREAM_TABLES for part in ("", "/_lz4", "/_values", "/_sizes")),
]


def describe(path: str | PathLike[str], verify: bool = False) -> str:
    """Only the arrays that the statistics need are read, unless all checksums are to be verified."""
    with opened(path) as reader:
        m = reader.manifest
        kind = "ReplayBuffer" if m.has_steps else "Buffer"
        ids = f", ids {m.held[0]:,} to {m.held[-1]:,}" if m.held else ""
        compressed = f", compressed from {size_text(sum(m.array_bytes.values()))}"
        facts = {
            kind: f"{len(m.held):,} of {m.capacity:,} rows{ids}",
            "file": size_text(reader.size) + (compressed if reader.compressed else ""),
            "output": m.output,
        }
        if p := m.priorities:
            facts["priority"] = f"{p.options}, beta now {p.beta:g}, largest seen {p.max_priority:g}"
        if t := m.transitions:
            facts["options"] = f"num_envs={t.num_envs}, n_step={t.n_step}, gamma={t.gamma}"
            facts |= _episode_facts(reader)
        if verify:
            for name, table in m.tables.items():
                unread = table.arrays.keys() - m.header_arrays
                for _ in reader.chunks(name, unread) if name != "defaults" else ():
                    pass
            facts["checksums"] = "all correct"
    return "\n".join([*_aligned(list(facts.items())), "", *_aligned(list(_field_lines(m)))])


def _field_lines(m: Manifest) -> Iterator[tuple[str, ...]]:
    sizes = m.array_bytes
    fields = [(leaf.name, leaf.field, leaf.framing) for leaf in leaves_of(m.fields)]
    if m.transitions:
        fields += [
            (name, HEADER_ARRAYS[f"rows/{name}"], Framing()) for name in ("reward", "terminated", "truncated")
        ]
    yield "field", "dtype", "shape", "size"
    for name, field, (frames, last, compressed, terms, store_as) in fields:
        size = sum(sizes.pop(f"{table}/{name}", 0) for table in _TABLES)
        shape = f"{field.shape} in {frames} frames" if frames > 1 else str(field.shape)
        shape += (
            " on the last axis" * last
            + ", LZ4" * compressed
            + " nodes of a graph" * isinstance(field, GraphField)
        )
        shape += f" of {len(terms.widths)} terms" if terms else ""
        yield name, dtype_name(field) + f" as {store_as}" * bool(store_as), shape, size_text(size)
    if sizes:
        yield "(bookkeeping)", "", "", size_text(sum(sizes.values()))


def _aligned(lines: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _episode_facts(reader: FileReader) -> dict[str, str]:
    links, episodes = LinkChecker(reader.manifest), _EpisodeCounter(reader.manifest.envs)
    for chunk in reader.chunks("rows", reader.manifest.header_arrays):
        links.check_rows(chunk)
        with np.errstate(all="ignore"):  # rewards may be NaN or infinite
            episodes.add(chunk)
    links.check_end_of_rows()
    facts = {
        "episodes": f"{episodes.started:,} started, {episodes.terminated:,} terminated, "
        f"{episodes.truncated:,} truncated, {episodes.lengths.count:,} held from start to end"
    }
    if episodes.lengths.count:
        facts |= {
            "length": str(episodes.lengths),
            "return[0]" if reader.manifest.vector_reward else "return": str(episodes.returns),
        }
    return facts


class _Summary:
    def __init__(self) -> None:
        self.count, self._sum, self._least, self._most = 0, 0.0, math.inf, -math.inf

    def add(self, values: Array) -> None:
        self.count += len(values)
        self._sum += float(values.sum(dtype=np.float64))
        self._least, self._most = values.min(initial=self._least), values.max(initial=self._most)

    def __str__(self) -> str:
        return f"mean {self._sum / self.count:g}, min {self._least:g}, max {self._most:g}"


class _EpisodeCounter:
    """Counts over the held rows, and summaries of the episodes that are held from step 0 to a flag."""

    def __init__(self, envs: int) -> None:
        self.started = self.terminated = self.truncated = 0
        self.lengths, self.returns = _Summary(), _Summary()
        # Each env's episode at the end of the last chunk.
        self._return, self._length = np.zeros(envs), np.zeros(envs, np.int64)

    def add(self, chunk: Chunk) -> None:
        order, firsts, lasts = by_env(chunk.arrays["rows/_env"], len(self._return))
        env, step, reward, terminated, truncated = (
            chunk.arrays[f"rows/{name}"][order]
            for name in ("_env", "_step", "reward", "terminated", "truncated")
        )
        self.started += int(np.count_nonzero(step == 0))
        self.terminated += int(np.count_nonzero(terminated))
        self.truncated += int(np.count_nonzero(truncated & ~terminated))

        # A run is the part of one episode that lies in this chunk.
        starts = np.union1d(firsts, np.flatnonzero(step == 0))
        ends = np.append(starts[1:], len(env)) - 1
        goes_on = step[starts] > 0
        returns = np.add.reduceat(reward, starts, dtype=np.float64)
        returns += np.where(goes_on, self._return[env[starts]], 0.0)
        lengths = ends - starts + 1 + goes_on * self._length[env[starts]]
        newest = np.searchsorted(ends, lasts)
        self._return[env[lasts]], self._length[env[lasts]] = returns[newest], lengths[newest]

        whole = (terminated | truncated)[ends] & (lengths == step[ends] + 1)
        self.lengths.add(lengths[whole].astype(np.float64))
        self.returns.add(returns[whole])
