"""Graphs, entity lists and text. `test_state_machine_varying.py` compares every read with the model."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import GRAPH, assert_same, assert_same_state, graph, graph_space, held, make_buffer, make_replay

import fastbuf
from fastbuf import Field, Graphs, Mix, Ragged
from fastbuf.checkpoint.info import describe
from fastbuf.ragged import GraphInstance
from fastbuf.samplers import Recent

POINTS, TEXT = Field((None, 2)), Field((), "str")
FIELDS = {"points": POINTS, "text": TEXT, "web": GRAPH}
LENGTHS = [2, 0, 3, 1]


def points(count, start=0):
    return np.arange(start, start + 2 * count, dtype=np.float32).reshape(count, 2)


def record(n):
    return {"points": points(n, 10 * n), "text": "é" * n, "web": graph(n, 2 * n)}


def filled(**options):
    buffer = make_buffer("numba", 8, FIELDS, **options)
    for n in LENGTHS:
        buffer.add(**record(n))
    return buffer


def test_a_batch_has_values_and_offsets():
    batch = filled().get([0, 1, 3, 0])
    assert batch.points.values.tolist() == [[20, 21], [22, 23], [10, 11], [20, 21], [22, 23]]
    assert_same(batch.points.offsets, np.array([0, 2, 2, 3, 5]))
    assert batch.points.lengths.tolist() == [2, 0, 1, 2]
    assert_same(batch.points[-2], points(1, 10))
    assert [len(value) for value in batch.points] == [2, 0, 1, 2]
    assert batch.text.strings() == ["éé", "", "é", "éé"]
    assert batch.text.lengths.tolist() == [4, 0, 2, 4]
    assert batch.web.ptr.tolist() == [0, 2, 2, 3, 5]
    assert batch.web.batch.tolist() == [0, 0, 2, 3, 3]
    assert batch.web.edge_index.T.tolist() == [
        *graph(2, 4)[2].tolist(),
        [2, 2],
        [2, 2],
        *(graph(2, 4)[2] + 3).tolist(),
    ]
    assert "points=Ragged(values=float32[5, 2], offsets=int64[5], shape=(4,))" in repr(batch)
    assert filled().get(2).text.strings() == "ééé"


@pytest.mark.parametrize(
    "output", ["numpy", *(pytest.param(x, marks=pytest.mark.with_torch) for x in ("torch", "jax"))]
)
def test_indexing_and_padding_agree_with_reading_those_ids(output):
    pytest.importorskip(output)
    buffer, ids = filled(output=output), np.array([[0, 1, 2], [3, 2, 0]])
    batch = buffer.get(ids)
    for key in (1, slice(1, None), slice(0), slice(None, None, 2)):
        assert_same(batch[key], buffer.get(ids[key]))
    for key in ((slice(None), 1), ([1, 0], [2, 2]), ids > 1):
        for name in FIELDS:
            assert_same(batch[name][key], buffer.get(ids[key])[name])
    assert [np.asarray(part).tolist() for part in batch.web[1, 1]] == [part.tolist() for part in graph(3, 6)]
    assert batch.text.strings() == [["éé", "", "ééé"], ["é", "ééé", "éé"]]
    array, mask = batch.points.padded(4, fill=-1)
    assert type(array) is type(mask) is type(batch.weight)
    expected = [[*points(n, 10 * n), *[[-1, -1]] * (4 - n)] for n in np.take(LENGTHS, ids).flat]
    assert_same(array, np.array(expected, np.float32).reshape(2, 3, 4, 2))
    assert_same(mask, np.arange(4) < np.take(LENGTHS, ids)[..., None])
    assert batch.points.padded()[0].shape == (2, 3, 3, 2)
    with pytest.raises(ValueError, match="must hold the longest value"):
        batch.points.padded(2)
    with pytest.raises(ValueError, match="changed the length of values"):
        batch.map(lambda array: array[:1])
    assert_same(pickle.loads(pickle.dumps(batch)), batch)


def test_torch_takes_them_as_pytrees_and_as_jagged_tensors(torch):
    from torch.utils._pytree import tree_map

    batch = filled(output="torch").get([2, 1, 0])
    assert_same(tree_map(torch.clone, batch), batch)
    assert_same(filled().get([2, 1, 0]).to("cpu"), batch)
    assert batch.to("meta").web.edge_index.is_meta
    for each in (batch, filled().get([2, 1, 0])):
        assert_same(tuple(each.points.nested().unbind()), tuple(batch.points))
        assert each.points.nested().to_padded_tensor(0.0).shape == (3, 3, 2)
    for join in (torch.cat, torch.stack):
        with pytest.raises(ValueError, match="offsets of a Ragged must stay 4 integers"):
            tree_map(lambda *arrays, join=join: join(arrays), batch, batch)
    with pytest.raises(ValueError, match="Cast only floats"):
        batch.web.map(torch.Tensor.float)
    tokens = Ragged(torch.tensor([65535, 2, 3], dtype=torch.uint16), [0, 1, 3])
    assert tokens.padded(fill=65534)[0].tolist() == [[65535, 65534], [2, 3]]
    assert tokens[torch.tensor(-1)].tolist() == [2, 3]
    with pytest.raises(ValueError, match="fill is stored as uint16, which cannot hold -inf"):
        tokens.padded(fill=-np.inf)
    weight = torch.ones(2, requires_grad=True)
    Ragged(batch.points.values * weight, batch.points.offsets).padded()[0].sum().backward()
    assert_same(weight.grad, batch.points.values.sum(0))
    total = torch.compile(
        lambda batch: batch.web.nodes[batch.web.edge_index[0]].sum(), backend="eager", fullgraph=True
    )
    assert total(batch) == batch.web.nodes[batch.web.edge_index[0]].sum()
    with pytest.raises(ValueError, match=r"points varies in length.*padded"):
        batch.to_tensordict()


def test_jax_takes_them_as_pytrees_and_refuses_to_trace_the_calls(jax):
    buffer = filled(output="jax")
    batch = buffer.get([2, 1, 0], fields=["web", "points"])
    del batch.ids
    assert_same(jax.jit(lambda batch: batch)(batch).web, batch.web)
    with pytest.raises(RuntimeError, match="needs fixed shapes"):
        jax.jit(lambda: buffer.sample(2).weight)()


def test_a_compiled_call_is_a_graph_break(torch):
    buffer, twin = filled(output="torch"), filled(output="torch")
    draw = torch.compile(lambda: buffer.sample(5).points.values * 2, backend="eager")
    for _ in range(3):
        assert_same(draw(), twin.sample(5).points.values * 2)
    with pytest.raises(Exception, match="needs fixed shapes"):
        torch.compile(lambda: buffer.sample(4).weight, backend="eager", fullgraph=True)()


def test_graphs_equal_those_of_pytorch_geometric(torch):
    data = pytest.importorskip("torch_geometric.data")
    graphs = [graph(n, 3 * (n // 2)) for n in (5, 1, 9, 2)]
    theirs = data.Batch.from_data_list(
        [data.Data(*map(torch.from_numpy, (x, links.T.astype("i8"), edges))) for x, edges, links in graphs]
    )
    buffer = make_buffer("numba", 4, {"web": GRAPH}, output="torch")
    ours = buffer.get(buffer.extend(web=graphs)).web
    assert_same(
        (ours.nodes, ours.edges, ours.edge_index, ours.batch, ours.ptr),
        (theirs.x, theirs.edge_attr, theirs.edge_index, theirs.batch, theirs.ptr),
    )


def test_a_data_loader_with_workers_gives_them(torch):
    buffer = filled(output="torch")
    dataset = fastbuf.torch_dataset(buffer, 6, batches=4)
    for batch in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2):
        assert_same(batch, buffer.get(batch.ids))


def test_they_arrive_on_a_gpu_as_cupy_arrays(cupy):
    batch = filled(output="cupy").get([2, 0])
    assert isinstance(batch.points.offsets, cupy.ndarray)
    assert isinstance(batch.web.edge_index, cupy.ndarray)
    assert_same(batch, filled().get([2, 0]))
    with pytest.raises(ValueError, match=r"points varies in length.*backend='numba'.*device='cuda'"):
        make_buffer("cupy", 8, FIELDS)


def test_they_arrive_on_a_gpu_as_tensors(to_cuda):
    batch = filled(output="torch", device="cuda").get([2, 0])
    assert all(array.is_cuda for name in FIELDS for _, array in batch[name].items())
    assert_same(batch, filled().get([2, 0]))


def test_a_mix_keeps_a_parts_values_while_a_later_parts_sampler_overwrites_them():
    first, second = filled(), filled()

    def sampler(buffer, shape, random):
        for _ in range(50):
            first.add(**record(7))
        return random.integers(4, size=shape)

    for parts in ([(first, 1), (second, 1, Recent(2))], [(first, 1), (second, 1, sampler)]):
        batch = Mix(parts).sample(10)
        assert_same(
            batch, dict(filled().get(batch.ids // 2).items()) | {"ids": batch.ids, "source": batch.source}
        )
    with pytest.raises(ValueError, match=r"points is Field\(\(None, 2\), 'float32'\) in part 0"):
        Mix([(first, 1), (make_buffer("numba", 8, FIELDS | {"points": Field((None, 3))}), 1)]).sample(2)


LINK = np.array([[0, 1]])
BAD = [
    ("points", np.zeros((3, 4)), r"points has shape \(3, 4\), but \(None, 2\)"),
    ("points", np.zeros(2), "also for a single row"),
    ("points", 1.0, r"has shape \(\)"),
    ("points", [[1, 2], [3]], "cannot be read as an array"),
    ("points", np.full((1, 2), 1e39), "would become infinite"),
    ("points", np.broadcast_to(np.float32(0), (2**27 + 1, 2)), "one value may take 1"),
    ("points", None, "points is missing"),
    ("text", b"bytes", "must be a str"),
    ("text", "\ud800", "cannot be encoded as UTF-8"),
    ("web", points(2), "must be a graph"),
    ("web", GraphInstance(points(1), [5], LINK), "names the node 1, but the graph has 1 nodes"),
    ("web", GraphInstance(points(2), [5], -LINK), "names the node -1"),
    ("web", GraphInstance(points(2), [5], LINK * 2**32), "cannot hold 4294967296"),
    ("web", GraphInstance(points(2), [5], LINK / 2), "cannot hold 0.5"),
    ("web", GraphInstance(points(2), None, LINK), "features for 0 edges, but 1 edge_links"),
    ("web", GraphInstance(points(2), [5, 5, 5], np.zeros((2, 3), int)), r"edge_links has shape \(2, 3\)"),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_value_is_refused_and_changes_nothing(name, value, message):
    buffer = filled()
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(**record(2) | {name: value})
    with pytest.raises((TypeError, ValueError), match=rf"{name}\[1\]"):
        buffer.extend(**{key: [good, value if key == name else good] for key, good in record(2).items()})
    assert_same_state(buffer, filled())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Ragged(points(3), [0, 4, 3]), "offsets of points decrease"),
        (Ragged(points(3), [1, 2, 3]), "run from 1 to 3"),
        (Ragged(points(3), [0, 2, 4]), "there are 3 rows"),
        (Ragged(points(3), [0, 1.5, 3]), "must be 3 integers"),
        (Ragged(points(3), [0, 3]), r"rows of shape \(1,\), but \(2,\)"),
        ([points(1)] * 3, "an item for each of 2 rows"),
    ],
)
def test_bad_rows_are_refused(value, message):
    buffer = make_buffer("numba", 8, {"x": Field(), "points": POINTS})
    with pytest.raises(ValueError, match=message):
        buffer.extend(x=[1, 2], points=value)
    assert not len(buffer)


def test_a_text_is_never_taken_for_a_list_of_its_letters():
    buffer = make_buffer("numba", 8, {"text": TEXT}, num_envs=2)
    with pytest.raises(ValueError, match="an item for each of 2 rows"):
        buffer.add(text="ab")
    with pytest.raises(ValueError, match="not UTF-8"):
        buffer.add(text=Ragged(np.array([255, 97], np.uint8), [0, 1, 2]))
    buffer.add(text=np.array(["a", "bc"]))
    buffer.add(text=[None, "d"], where=[False, True])
    assert buffer.column("text").strings() == ["a", "bc", "d"]


def test_graphs_without_edges_or_their_features_are_ordinary():
    buffer = make_buffer("numba", 4, {"web": GRAPH, "bare": graph_space(None)})
    buffer.add(web=GraphInstance(points(2), None, None), bare=GraphInstance(points(2), None, LINK))
    batch = buffer.get([0, 0])
    assert (batch.web.edges.shape, batch.web.edge_index.shape) == ((0,), (2, 0))
    assert (batch.bare.edges, batch.bare.edge_index.tolist()) == (None, [[0, 2], [1, 3]])
    assert isinstance(batch.bare, Graphs)
    with pytest.raises(ValueError, match="its space has none"):
        buffer.add(web=graph(2, 1), bare=graph(2, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Field((3, None)), "Only the first length may be None"),
        (lambda: Field((2,), "str"), r"A text field has shape \(\)"),
        (lambda: Field((None, 0)), "are empty"),
        (lambda: Field((None,), "bfloat16"), "Declare float16 or float32"),
        (lambda: Field((), "str", default=""), "has no default"),
        (lambda: make_replay("numba", obs=POINTS, frame_stack=2), "no frames of one size"),
        (lambda: make_replay("numba", obs=POINTS, store_as="float16"), "Declare it as float16"),
        (lambda: make_replay("numba", reward_space=Field((None,))), "reward_space must be one float32 array"),
        (lambda: make_replay("numba", obs=POINTS).to_dict(), r"obs varies in length.*column"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_update_replaces_a_value_by_one_of_its_size_only():
    buffer = filled()
    buffer.update([2, 0], points=[points(3, 7), points(2, 9)], web=[graph(3, 6, 1), graph(2, 4, 1)])
    before = held(buffer)
    assert_same(buffer.get(0).points[()], points(2, 9))
    assert_same(buffer.get(2).web.nodes, graph(3, 6, 1).nodes)
    with pytest.raises(ValueError, match="cannot change a length, but the new text of id 3"):
        buffer.update([0, 3], points=[points(2), points(1)], text=["abcd", "abc"])
    assert_same(held(buffer), before)


@pytest.mark.parametrize("value", [points(2), graph(2, 1)], ids=["array", "graph"])
def test_an_env_that_overwrites_its_observation_is_refused(value):
    value = pickle.loads(pickle.dumps(value))
    buffer = make_replay("numba", obs=GRAPH if isinstance(value, tuple) else POINTS)
    buffer.add(value, 0, 0, value, False)
    value[0][0] += 1
    with pytest.raises(ValueError, match="has overwritten obs"):
        buffer.add(value, 0, 0, value, False)


def test_an_observation_is_stored_once_and_memory_follows_the_lengths():
    rng, capacity = np.random.default_rng(0), 2000
    buffer, obs = make_replay("numba", capacity, Field((None, 16))), np.zeros((0, 16), np.float32)
    for longest in (100, 100, 400, 400, 400, 50, 50, 50, 200, 200):
        lengths = rng.integers(longest, size=capacity)
        for some in lengths.reshape(-1, 10):
            after = [np.full((n, 16), n, np.float32) for n in some]
            buffer.extend([obs, *after[:-1]], [0] * 10, [0] * 10, after, False)
            obs = after[-1]
        assert 64 * lengths[:-1].sum() < buffer.nbytes < 1.15 * 64 * lengths.sum() + 64 * capacity
    assert_same(buffer.column("next_obs").lengths, lengths)


def test_saving_and_loading_take_little_memory_however_skewed_the_lengths_are(tmp_path):
    buffer = make_buffer("numba", 5000, {"x": Field((None,), "uint8")})
    buffer.extend(x=[[]] * 4940 + [np.full(2**20, n, np.uint8) for n in range(60)])
    tracemalloc.start()
    buffer.save(tmp_path / "buffer.npz")
    loaded = fastbuf.load(tmp_path / "buffer.npz", storage_dir=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 2**20
    assert_same_state(loaded, buffer)


def test_a_buffer_compresses_its_large_leaves(tmp_path):
    pytest.importorskip("lz4")
    fields = {"image": Field((64, 64), "uint8"), "x": Field()}
    packed, plain = (make_buffer("numba", 300, fields, compress=flag) for flag in (True, False))
    for buffer in (packed, plain):
        buffer.extend(image=np.arange(500, dtype=np.uint8).repeat(4096).reshape(-1, 64, 64), x=range(500))
        buffer.update([400], x=[-1])
    assert packed.nbytes < plain.nbytes / 10
    with pytest.raises(ValueError, match="image is compressed"):
        packed.update([400], image=np.zeros((1, 64, 64)))
    for buffer in (packed, plain):
        buffer.save(tmp_path / "buffer.npz")
        for flag in (True, False):
            assert_same_state(loaded := fastbuf.load(tmp_path / "buffer.npz", compress=flag), plain)
            assert (loaded.nbytes < plain.nbytes / 10) == flag


def stored():
    """What tests/fixtures/checkpoint_v3_varying.npz was saved from."""
    buffer = make_replay("numba", 6, FIELDS, Field((None,), "int8"), extras={"note": TEXT})

    def obs(n):
        links = np.array([[k, (k + 1) % n] for k in range(n)], int).reshape(-1, 2)
        return record(n) | {"web": GraphInstance(points(n), np.arange(n), links)}

    for n, later in [(1, 2), (2, 0), (0, 3), (3, 4), (5, 6), (6, 1), (1, 2)]:
        buffer.add(obs(n), range(n), n, obs(later), later == 4, note=f"from {n}")
    return buffer


def test_the_stored_file_opens_whole():
    path = Path(__file__).parents[1] / "fixtures" / "checkpoint_v3_varying.npz"
    assert_same_state(fastbuf.load(path), stored())
    assert_same(held(fastbuf.load(path, capacity=2)), stored().get([5, 6]))
    assert "(None, 2) nodes of a graph" in describe(path, True)
