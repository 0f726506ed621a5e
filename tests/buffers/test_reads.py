"""The options that all reads share: shapes, outputs, and parts of a batch."""

import copy
import itertools

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay, played, proportional
from test_hindsight import GOALS, reached, walk

import fastbuf
from fastbuf import Field, Goals, Hindsight, Mix
from fastbuf.samplers import Distinct, Fresh, PerEnv, Recent


def weighted(buffer):
    buffer.update_priorities(buffer.ids(), 1 + host(buffer.ids()) % 7)
    return buffer


def source(backend, **options):
    return weighted(played(backend, priority=proportional(beta_increment=0.05), **options))


def relabeled(backend, **options):
    buffer = make_replay(backend, 32, GOALS, priority=proportional(beta_increment=0.05), n_step=2, **options)
    return Hindsight(weighted(walk(buffer, 0, 20)), reached)


def mixed(backend, **options):
    return Mix([(source(backend, **options), 2), (played(backend, seed=1, **options), 1)])


# How to make a source, and how to read it.
READS = {
    "rows": (source, lambda s, shape, **more: s.sample(shape, n_step=2, **more)),
    "windows": (source, lambda s, shape, **more: s.sample_sequences(shape, 3, before=1, **more)),
    "time first": (
        source,
        lambda s, shape, **more: s.sample_sequences(
            shape,
            3,
            boundary="edge",
            time_major=True,
            last_obs=True,
            fields={"obs": 2, "timestep": 1},
            **more,
        ),
    ),
    "goals": (source, lambda s, shape, **more: Goals(s, future=0.5, random=0.5).sample(shape, **more)),
    "hindsight": (relabeled, lambda s, shape, **more: s.sample(shape, **more)),
    "mix": (mixed, lambda s, shape, **more: s.sample(shape, fields=["obs", "return_to_go"], **more)),
    "mix with hindsight": (
        lambda backend, **options: Mix(
            [(relabeled(backend, **options), 1), (relabeled(backend, **options).buffer, 1)]
        ),
        lambda s, shape, **more: s.sample(shape, **more),
    ),
    "mixed windows": (mixed, lambda s, shape, **more: s.sample_sequences(shape, 4, boundary="pad", **more)),
    "mixed, time first": (
        mixed,
        lambda s, shape, **more: s.sample_sequences(shape, 4, boundary="pad", time_major=True, **more),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_shaped_call_gives_what_that_many_calls_do(backend, name):
    make, read = READS[name]
    one, many = make(backend), make(backend)
    batch = read(one, (2, 3, 5))
    assert (len(batch), len(batch[1]), batch.weight.shape) == (2, 3, (2, 3, 5))
    for i, j in np.ndindex(2, 3):
        assert_same(batch[i][j], read(many, 5))
    assert np.shares_memory(batch[-1].ids, batch.ids)
    assert_same(read(one, 5), read(many, 5))


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize(
    "output", ["cupy", *(pytest.param(name, marks=pytest.mark.with_torch) for name in ("torch", "jax"))]
)
def test_every_output_holds_the_same_values(request, backend, cupy, output, name):
    request.getfixturevalue(output)
    make, read = READS[name]
    options = {"output": output} | ({"device": "cpu"} if output == "jax" else {})
    ours, theirs, batch = make(backend, **options), make("numba"), None
    for _ in range(2):
        batch = read(ours, (2, 5), out=None if output == "jax" else batch)
        actual, expected = host(batch[1]), host(read(theirs, (2, 5))[1])
        np.testing.assert_allclose(actual.pop("weight"), expected.pop("weight"), rtol=1e-6)  # through pow
        np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    "output", [pytest.param(name, marks=pytest.mark.with_torch) for name in ("torch", "jax")]
)
def test_reads_that_go_through_the_host_work_with_every_output(request, backend, output):
    request.getfixturevalue(output)

    def results(buffer):
        batches = [
            buffer.sample_sequences(6, 2, sampler=s) for s in (Fresh(), Recent(9), Distinct(), PerEnv())
        ]
        batches += [buffer.sample_episodes(3), buffer.split(0.5)[1].sample(4), *buffer.epoch((5, 9))]
        return (
            [host(batch) for batch in batches],
            host(buffer.column("return_to_go")),
            vars(buffer.episodes()),
        )

    device = "cpu" if output == "jax" else None
    np.testing.assert_equal(results(played(backend, output=output, device=device)), results(played("numba")))


def test_only_minibatches_are_taken_by_number(backend):
    buffer = played(backend)
    for batch in (buffer.sample(4), buffer.sample_sequences(4, 2), buffer.sample((2, 4))[0]):
        with pytest.raises(TypeError, match="minibatches"):
            batch[0]
    with pytest.raises(IndexError, match="2 minibatches"):
        buffer.sample((2, 4))[2]
    assert len(buffer.sample((5, 4))[np.int64(1)][1:]) == 3


@pytest.mark.parametrize("size", [3, 4])
def test_a_slice_never_cuts_time_in_place_of_draws(backend, size):
    batch = played(backend).sample_sequences(size, 3, time_major=True)
    for each in (batch, batch.map(lambda x: x), copy.deepcopy(batch)):
        with pytest.raises(ValueError, match="first axis"):
            each[:2]


@pytest.mark.parametrize(
    ("rows", "shape", "shapes"),
    [
        (23, (3, 4), [(3, 4), (2, 4), (1, 3)]),
        (24, (3, 4), [(3, 4), (3, 4)]),
        (23, (2, 2, 4), [(2, 2, 4), (1, 1, 4), (1, 1, 3)]),
        (2, (3, 4), [(1, 2)]),
    ],
)
def test_a_shaped_epoch_gives_every_row_once(backend, rows, shape, shapes):
    buffer = make_buffer(backend, rows, {"x": Field(), "y": Field()})
    buffer.extend(x=np.arange(rows), y=np.arange(rows))
    batches = list(buffer.epoch(shape, fields=["x"]))
    assert ([batch.x.shape for batch in batches], "y" in batches[0]) == (shapes, False)
    assert sorted(itertools.chain(*(batch.x.flat for batch in batches))) == list(range(rows))
    assert len(list(buffer.epoch(shape, drop_last=True))) == shapes.count(shape)


@pytest.mark.with_torch
def test_new_batches_become_tensordicts(backend, torch):
    pytest.importorskip("tensordict")
    buffer = played(backend, output="torch", device="cpu")
    for batch, size, key, name in [
        (buffer.sample((2, 5), fields=["obs", "env_id"]), (2, 5), "env_id", "env_id"),
        (Goals(buffer).sample(5), (5,), "goal", "goal"),
        (buffer.sample_sequences((2, 3), 2, before=1), (2, 3, 3), ("collector", "mask"), "valid"),
    ]:
        tensors = batch.to_tensordict()
        assert (tensors.batch_size, tensors[key].data_ptr()) == (size, batch[name].data_ptr())
    batch = buffer.sample_episodes(3)
    assert listed(batch.to_tensordict()["lengths"][:, -1]) == listed(batch.lengths)
    batch = Mix([(buffer, 1), (buffer, 1)]).sample_sequences(4, 2)
    assert listed(batch.to_tensordict()["source"]) == listed(batch.ids % 2)
    for size in (3, 4):
        batch = source(backend).sample_sequences(size, 3, time_major=True)
        assert listed(batch.to_tensordict()["priority_weight"]) == [listed(batch.weight)] * 3
    for options in ({"last_obs": True}, {"fields": {"obs": 1}}):
        for size in (3, 4):
            with pytest.raises(ValueError, match="one batch size"):
                buffer.sample_sequences(size, 3, **options).to_tensordict()


def test_records_with_an_env_axis_carry_their_own_flags(backend, tmp_path):
    """As DreamerV3 stores them."""
    fields = {"image": Field((2,), "uint8"), "is_first": Field((), "bool"), "state": Field(default=0)}
    buffer = make_buffer(backend, 12, fields, num_envs=2)
    for t in range(9):
        assert listed(buffer.add(image=[[0, t], [1, t]], is_first=[t % 3 == 0, False])) == [2 * t, 2 * t + 1]
    buffer.save(tmp_path / "file")
    for each in (buffer, fastbuf.load(tmp_path / "file", backend=backend)):
        each.extend(image=[[1, 9], [1, 10]], is_first=[True, False], env_id=1)
        batch = each.get_sequences([10, 15], 4, boundary="inside")
        assert listed(batch.image[..., 1]) == [[5, 6, 7, 8], [7, 8, 9, 10]]
        assert listed(batch.is_first) == [[False, True, False, False], [False, False, True, False]]
        each.update(batch.ids, state=batch.ids)
        assert (listed(each.get([18]).state), each.num_envs) == ([18], 2)
    with pytest.raises(ValueError, match="num_envs"):
        make_buffer(backend).sample_sequences(1, 2)


def test_a_field_wins_over_a_derived_one_and_misleads_no_read(backend):
    names = ("timestep", "return_to_go")
    buffer, twin = played(backend, extras=dict.fromkeys(names, Field(default=7))), played(backend)
    assert_same(vars(buffer.episodes()), vars(twin.episodes()))
    for read in (
        lambda each: each.sample_episodes(3),
        lambda each: Goals(each).sample(5),
        lambda each: each.split(0.5)[0].sample(4),
        lambda each: each.sample_sequences(4, 2, sampler=Fresh()),
        lambda each: Mix([(each, 1)]).sample_sequences(3, 2),
    ):
        batch = read(buffer)
        assert_same(batch.obs, read(twin).obs)
        assert {value for name in names for value in batch[name][batch.ids >= 0]} == {7}
    assert set(listed(buffer.column("timestep"))) == {7}
