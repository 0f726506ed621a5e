"""A batch is the caller's own, reaches torch without a copy, and can be refilled."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay

from fastbuf import Batch, Field, Prioritized


def numbered(backend, **options):
    """A buffer in which every value of a record is its id."""
    buffer = make_buffer(backend, 64, {"x": Field((3,)), "tree": {"y": (Field(),)}}, **options)
    numbers = np.arange(64.0)
    buffer.extend(x=np.repeat(numbers, 3).reshape(64, 3), tree={"y": (numbers,)})
    return buffer


def churn(buffer, size=8):
    for _ in range(20):
        buffer.sample(size).items()


def test_a_batch_gives_fields_by_attribute_and_by_key(backend):
    batch = numbered(backend).sample(8)
    assert isinstance(batch, Batch)
    assert list(batch) == batch.keys() == ["x", "tree", "ids", "weight"]
    assert batch["x"] is batch.x is dict(batch)["x"]
    assert ("tree" in batch, "keys" in batch, len(batch)) == (True, False, 8)
    assert repr(batch) == "Batch(x=float32[8, 3], tree={'y': (float32[8])}, ids=int64[8], weight=float32[8])"
    with pytest.raises(KeyError, match=r"'z'.*'tree'"):
        batch["z"]
    assert not hasattr(batch, "z")


def test_a_batch_can_be_sliced_assigned_copied_and_pickled(backend):
    batch = numbered(backend).sample(8)
    batch.x, batch["extra"] = batch.x * 2, np.arange(8)
    part = batch[2:5]
    assert listed(part.tree["y"][0]) == listed(batch.ids)[2:5]
    assert listed(part.x[:, 0]) == [2 * i for i in listed(part.ids)]
    assert listed(part.extra) == [2, 3, 4]
    for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        assert_same(twin, batch)
        assert not np.shares_memory(twin.ids, batch.ids)


def test_fields_may_have_any_name_that_is_not_reserved(backend):
    buffer = make_buffer(backend, fields={"observation.state": Field(), "values": Field()})
    buffer.add(**{"observation.state": 1, "values": 2})
    batch = buffer.sample(1)
    assert (listed(batch["observation.state"]), listed(batch.values)) == ([1], [2])


KEEP = {
    "the batch, unread": lambda batch: lambda: batch.x[:, 0],
    "a field": lambda batch: lambda x=batch.x: x[:, 0],
    "a view": lambda batch: lambda view=batch.x[:, 0]: view,
    "a nested leaf": lambda batch: lambda leaf=batch.tree["y"][0]: leaf,
    "a slice": lambda batch: lambda part=batch[:]: part.x[:, 0],
}


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("keep", KEEP)
@pytest.mark.with_torch
def test_what_the_caller_keeps_stays_intact(backend, output, keep):
    pytest.importorskip(output)
    buffer = numbered(backend, output=output)
    batch = buffer.sample(8)
    ids, read = listed(batch.ids), KEEP[keep](batch)
    del batch
    churn(buffer)
    buffer.clear()
    del buffer
    gc.collect()
    assert listed(read()) == ids


def test_a_graph_keeps_the_batch_that_it_saved(backend, torch):
    buffer = numbered(backend, output="torch")
    batch = buffer.sample(8)
    weights = torch.ones(3, requires_grad=True, device=batch.x.device)
    loss, total = (batch.x * weights).sum(), sum(listed(batch.ids))
    batch.tree["y"][0].zero_()  # another field changes nothing for this one
    del batch
    churn(buffer)
    loss.backward()
    assert listed(weights.grad) == [total] * 3


def test_memory_that_nobody_holds_is_used_again():
    buffer, addresses = numbered("numba"), set()
    decoys = []
    buffer.sample(8)  # a size that is asked for once is not kept
    for _ in range(10):
        batch = buffer.sample(8)
        addresses.add(batch.x.ctypes.data)
        decoys.append(np.empty((8, 3), np.float32))  # takes any memory that was really freed
    assert len(addresses) == 2


def test_writing_to_a_batch_changes_neither_the_buffer_nor_later_batches(backend, torch):
    buffer = numbered(backend, output="torch")
    for _ in range(4):
        batch = buffer.sample(8)
        assert (batch.x.shape, batch.x.requires_grad, listed(batch.weight)) == ((8, 3), False, [1] * 8)
        assert listed(batch.x[:, 0]) == listed(batch.ids)
        batch.weight.zero_()
        batch.x.fill_(-1).t_().requires_grad_()


def test_tensors_share_the_memory_that_was_gathered_into(torch):
    batch = numbered("numba", output="torch").sample(8)
    assert batch.x.data_ptr() in [array.ctypes.data for array in batch._source[1][0]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_every_dtype_reaches_torch(backend, torch, device):
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names += ["bool", "float16", "float32", "float64"]
    fields = {name: Field((2,), name) for name in names} | {"nothing": Field((0, 2))}
    buffer = make_buffer(backend, fields=fields, output="torch", device=device)
    buffer.add(**{name: [0, 1] for name in names}, nothing=np.zeros((0, 2)))
    batch = buffer.sample(3)
    for name in names:
        assert (batch[name].dtype, batch[name].is_contiguous()) == (getattr(torch, name), True)
        assert listed(batch[name]) == [[0, 1]] * 3
    assert (batch.nothing.shape, buffer.get(0).ids.shape) == ((3, 0, 2), ())


def test_a_field_first_read_in_inference_mode_can_still_be_trained_on(backend, torch):
    batch = numbered(backend, output="torch").sample(8)
    with torch.inference_mode():
        x = batch.x
    assert not x.is_inference()


def test_an_added_tensor_does_not_keep_its_graph_alive(backend, torch):
    buffer = make_buffer(backend)
    leaf = torch.ones((), requires_grad=True)
    value = leaf * 2
    watched = weakref.ref(value)
    buffer.add(x=value)
    del value
    assert watched() is None
    assert listed(buffer.get(0).x) == 2


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.with_torch
def test_out_is_refilled_in_place_with_the_same_draws(backend, output):
    pytest.importorskip(output)
    buffer, twin = numbered(backend, output=output), numbered(backend)
    batch, _ = buffer.sample(8), twin.sample(8)
    x = batch.x
    for _ in range(3):
        batch.tree = "something else"
        assert buffer.sample(8, out=batch) is batch
        assert batch.x is x
        assert_same(batch, twin.sample(8))


def test_out_follows_a_tensor_that_moved_to_shared_memory(torch):
    buffer = numbered("numba", output="torch")
    batch = buffer.sample(8)
    batch.x.share_memory_()
    buffer.sample(8, out=batch)
    assert listed(batch.x[:, 0]) == listed(batch.ids)


def test_a_graph_notices_that_out_was_overwritten(backend, torch):
    buffer = numbered(backend, output="torch")
    batch = buffer.sample(8)
    loss = (batch.x * torch.ones(3, requires_grad=True, device=batch.x.device)).sum()
    buffer.sample(8, out=batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_must_fit(backend):
    buffer, twin = numbered(backend), numbered(backend)
    other = make_replay(backend)
    other.add(0, 0, 0, 1, False)
    good = twin.sample(8)
    before = copy.deepcopy(host(good))
    for out in (other.sample(8), twin.get(np.zeros((2, 4), int)), twin.get([0]), good[:], before):
        with pytest.raises(ValueError, match="out"):
            buffer.sample(8, out=out)
    assert_same(buffer.sample(8, out=good), before)  # of an equal buffer, and no draw was used up


def test_a_host_buffer_delivers_to_another_device_in_one_copy(torch, monkeypatch):
    """Without a second device, a second block on the host stands in for it."""
    monkeypatch.setattr("fastbuf._delivery.upload.is_host", lambda device: False)
    copies, copy_ = [], torch.Tensor.copy_
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda *args, **options: copies.append(1) or copy_(*args, **options)
    )
    buffer, twin = numbered("numba", output="torch", device="cpu"), numbered("numba")
    batch = buffer.sample(5)
    assert_same(batch, twin.sample(5))
    assert len(copies) == 1
    loss = (batch.x * torch.ones(3, requires_grad=True)).sum()
    batch.weight.zero_()
    loss.backward()
    assert_same(buffer.sample(5, out=batch), twin.sample(5))
    assert_same(buffer.get([[1, 2]]), twin.get([[1, 2]]))


def test_a_device_that_torch_lacks_is_refused_at_construction(torch):
    assert numbered("numba", output="torch", device="meta").sample(2).x.is_meta
    with pytest.raises(ValueError, match="device='cuda:99'"):
        make_buffer("numba", output="torch", device="cuda:99")
    with pytest.raises(ValueError, match="NumPy arrays cannot arrive"):
        make_buffer("numba", device="cuda")


def test_either_backend_delivers_cupy_arrays(backend, cupy):
    buffer, twin = numbered(backend, output="cupy"), numbered("numba")
    batch = buffer.sample(5)
    assert isinstance(batch.tree["y"][0], cupy.ndarray)
    assert_same(batch, twin.sample(5))
    assert_same(buffer.sample(5, out=batch), twin.sample(5))


def test_a_slice_keeps_what_the_caller_added_without_rows():
    buffer = make_buffer("numba")
    buffer.extend(x=[1, 2, 3])
    batch = buffer.get([0, 1, 2])
    batch["loss"], batch.note = np.float32(4), "text"
    assert (listed(batch[1:].x), batch[1:].loss, batch[1:].note) == ([2, 3], 4, "text")
    with pytest.raises(TypeError, match=r"buffer\.get\(batch\.ids\[rows\]\)"):
        batch[np.array([0, 1])]
    with pytest.raises(TypeError, match="no axis of rows"):
        len(buffer.get(0))


def test_a_dtype_that_the_device_lacks_is_refused_at_once(torch, monkeypatch):
    def empty_as_on_mps(*arguments, empty=torch.empty, **options):
        if options.get("dtype") is torch.float64:
            raise TypeError("no float64 here")
        return empty(*arguments, **options)

    monkeypatch.setattr(torch, "empty", empty_as_on_mps)
    fields = {"x": Field(), "y": {"z": Field((3,), "float64")}}
    with pytest.raises(ValueError, match=r"y has float64 values.*Field\(\(3,\), 'float32'\)"):
        make_buffer("numba", fields=fields, output="torch", device="meta")
    make_buffer("numba", output="torch", device="meta", priority=Prioritized())
