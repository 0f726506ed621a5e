"""The state machines, with values of varying length.

To the model, such a value is its number in a short list whose first is the empty one. So the model's zeros
for padding are empty values, and it needs no other change. Numbers become values on their way to the buffer,
and `support.host` turns a `Ragged` or `Graphs` back into numbers.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import support
import test_state_machine as machines
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule, run_state_machine_as_test
from model import leaves_of, map_leaves
from support import GRAPH, graph, graph_space, make_buffer, make_replay
from test_state_machine import (
    FEWER,
    BufferMachine,
    LinkedMachine,
    ReplayMachine,
    capacities,
    n_steps,
    pick,
    prioritized,
    seeds,
)

from fastbuf import Field, Graphs, Ragged, load

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


class Numbered(Field):
    """What the model has in place of a field of varying length."""

    def __init__(self, spec, values):
        super().__init__((), "int64")
        vars(self).update(spec=spec, values=values)


def rows(count, start=0):
    return np.arange(start, start + 3 * count, dtype=np.float32).reshape(count, 3)


# Some begin as others do, some differ only at their end, and some are longer than a page.
POINTS = Numbered(Field((None, 3)), [rows(0), rows(1), rows(2), -rows(1), rows(2, 1), rows(7), rows(50)])
TOKENS = Numbered(Field((None,), "uint16"), [np.arange(n, dtype="u2") for n in (0, 1, 2, 33, 400)])
TEXT = Numbered(Field((), "str"), ["", "a", "ab", "\0", "größe 🙂", "long " * 60])
WEB = Numbered(GRAPH, [graph(*size) for size in ((0, 0), (1, 0), (1, 1), (3, 2), (3, 3), (12, 30))])
BARE = Numbered(graph_space(edges=None), [x._replace(edges=None) for x in WEB.values])
KINDS = (POINTS, TOKENS, TEXT, WEB, BARE)

OBSERVATIONS = [
    (POINTS, None),
    (WEB, None),
    ({"task": TEXT, "state": Field((2,)), "parts": (BARE, TOKENS)}, None),
    ({"points": POINTS, "pixels": Field((4, 9, 4), "uint8")}, {"pixels": 4}),
    (machines.GOALS | {"task": TEXT}, {"frames": 2}),
    (Field((3,), "int8"), None),
]
RECORDS = [
    {"x": TEXT},
    {"x": Field((9,), "uint8"), "y": {"a": WEB, "b": POINTS}},
    {"x": Field((40,), "int16")},
]


def content(value):
    if isinstance(value, tuple):
        return [None if part is None else content(part) for part in value[:2]], value[2].tolist()
    array = np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else value
    return array.dtype, array.shape, array.tobytes()


def numbers_of(packed):
    """Read from the arrays that a network would take, and not through indexing."""
    if isinstance(packed, Ragged):
        assert (packed.offsets[0], packed.offsets[-1]) == (0, len(packed.values))
        values = np.split(packed.values, packed.offsets[1:])[:-1]
    else:
        owners = packed.batch[packed.edge_index[0]]
        assert packed.batch.tolist() == np.arange(len(packed.ptr) - 1).repeat(np.diff(packed.ptr)).tolist()
        values = [
            (
                packed.nodes[packed.batch == i],
                None if packed.edges is None else packed.edges[owners == i],
                packed.edge_index[:, owners == i].T - packed.ptr[i],
            )
            for i in range(len(packed.ptr) - 1)
        ]
    numbers = [
        next(n for kind in KINDS for n, known in enumerate(kind.values) if content(known) == content(value))
        for value in values
    ]
    return np.array(numbers, np.int64).reshape(packed.shape)


def declared(spec):
    return map_leaves(lambda field: getattr(field, "spec", field), spec)


@pytest.fixture(autouse=True)
def in_numbers(monkeypatch):
    random_values = machines.random_values

    def some_values(rng, spec, leading=()):
        def leaf(field):
            if isinstance(field, Numbered):
                return np.asarray(rng.integers(len(field.values), size=leading))
            return random_values(rng, field, leading)

        return map_leaves(leaf, spec)

    def some_replay(backend, capacity, obs, action, extras, **options):
        return make_replay(backend, capacity, *declared((obs, action)), extras=declared(extras), **options)

    def some_buffer(backend, capacity, fields, **options):
        return make_buffer(backend, capacity, declared(fields), compress=options["seed"] % 2 == 0, **options)

    pytest.importorskip("lz4")
    monkeypatch.setattr("fastbuf.frames.LEAST_COMPRESSED_BYTES", 8)
    monkeypatch.setattr(support, "host_packed", numbers_of)
    monkeypatch.setattr(machines, "random_values", some_values)
    monkeypatch.setattr(machines, "make_replay", some_replay)
    monkeypatch.setattr(machines, "make_buffer", some_buffer)


class VaryingRules:
    def disguised(self, tree, spec=None):
        spec = self.model.fields if spec is None else spec
        if isinstance(spec, Numbered):
            return self.as_given(spec, tree)
        if isinstance(tree, dict):
            return {key: self.disguised(part, spec.get(key, Field())) for key, part in tree.items()}
        if isinstance(tree, tuple):
            return tuple(map(self.disguised, tree, spec))
        return super().disguised(tree)

    def as_given(self, field, numbers):
        if not numbers.ndim:
            value = copy.deepcopy(field.values[numbers])
            return pick(self.rng, [value, value.tolist(), tuple(value)]) if field is POINTS else value
        if numbers.size and self.rng.random() < 0.3:  # as a batch has them
            other = make_buffer("numba", numbers.size, {"x": field.spec})
            packed = other.get(
                other.extend(x=[field.values[n] for n in numbers.flat]).reshape(numbers.shape)
            ).x
            assert isinstance(packed, Ragged | Graphs)
            return packed
        return pick(self.rng, [list, tuple])(self.as_given(field, np.asarray(part)) for part in numbers)

    def nudged(self, array, field):
        if isinstance(field, Numbered):
            return machines.random_values(self.rng, field)
        return super().nudged(array, field)

    @rule(shape=machines.id_shapes)
    def update(self, shape):
        """A value may be replaced only by one of its size, and a compressed one not at all."""
        ids, fields = self.issued_ids(shape), machines.some_leaves(self.rng, self.updatable)
        columns = self.values(fields, shape)
        new, held = machines.rows_of(columns, shape), self.model.ids()

        def size(value):
            return [len(part) for part in value[::2]] if isinstance(value, tuple) else len(content(value)[2])

        def fits(field, value, old):
            return not isinstance(field, Numbered) or size(field.values[value]) == size(field.values[old])

        fitting = all(
            all(leaves_of(map_leaves(fits, fields, row, self.model.records[index].values)))
            for index, row in zip(ids.flat, new, strict=True)
            if index in held
        )
        compressed = "compress=" in repr(self.buffer) and "obs" not in self.model.fields
        if fitting and not (compressed and any(x.nbytes > 8 for x in leaves_of(fields))):
            self.buffer.update(ids, **self.disguised(columns))
            self.model.update(ids.ravel().tolist(), new)
        else:
            with pytest.raises(ValueError, match=r"cannot change a length|is compressed"):
                self.buffer.update(ids, **self.disguised(columns))

    @rule(last=st.booleans())
    def refused_call(self, last):
        """One value of a call is bad."""
        shape = () if self.buffer.num_envs is None else (self.buffer.num_envs,)
        call = self.disguised(self.values(self.model.fields, shape))
        name = list(call)[-last]
        with pytest.raises((TypeError, ValueError), match=name):
            self.buffer.add(**call | {name: {"surplus": np.zeros((7, 11))}})

    @rule(on_disk=st.booleans())
    def go_on_with_a_copy(self, on_disk):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(path := Path(folder, "buffer.npz"))
            self.buffer = load(path, storage_dir=tempfile.gettempdir() if on_disk else None)


class VaryingSteps(VaryingRules, ReplayMachine):
    @initialize(
        capacity=capacities,
        observation=st.sampled_from(OBSERVATIONS),
        action=st.sampled_from([Field((), "int64"), TOKENS]),
        extras=st.sampled_from([{"note": TEXT}, {}, {"plan": {"web": WEB, "cost": Field()}}]),
        num_envs=st.sampled_from([None, 1, 2, 3, 14]),
        n_step=n_steps,
        priority=prioritized | st.none(),
        upset=st.sampled_from([0.1, 0.02, 0.3]),
        seed=seeds,
    )
    def build(self, capacity, observation, action, extras, num_envs, n_step, priority, upset, seed):
        self.compress = seed % 3 == 0
        super().build(capacity, observation, action, extras, num_envs, n_step, 0.5, priority, upset, seed)


class VaryingRecords(VaryingRules, BufferMachine):
    @initialize(
        capacity=capacities, fields=st.sampled_from(RECORDS), priority=prioritized | st.none(), seed=seeds
    )
    def build(self, capacity, fields, priority, seed):
        super().build(capacity, fields, priority, seed)


class VaryingLinkedRecords(VaryingRules, LinkedMachine):
    @initialize(
        capacity=capacities, fields=st.sampled_from(RECORDS), envs=st.sampled_from([3, 1]), seed=seeds
    )
    def build(self, capacity, fields, envs, seed):
        super().build(capacity, fields, envs, None, seed)


@pytest.mark.parametrize("machine", [VaryingSteps, VaryingRecords, VaryingLinkedRecords])
def test_random_programs_with_values_of_varying_length_match_the_model(machine):
    run_state_machine_as_test(lambda: machine("numba"), settings=FEWER)
