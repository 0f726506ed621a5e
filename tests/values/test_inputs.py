"""The forms in which values may arrive."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_same, held, listed, make_buffer, make_replay, proportional

from fastbuf import Field

VALUES = np.arange(12, dtype=np.float32).reshape(2, 2, 3)


def test_a_large_integer_is_rounded_once_on_its_way_to_float32(backend):
    values = np.array([2**60 + 2**36 + 1])  # through float64 it would become a tie, and then round down
    buffer = make_buffer(backend)
    buffer.extend(x=values)
    assert listed(held(buffer)["x"]) == [2**60 + 2**37]


class OnlyDLPack:
    """An array of some other library, which NumPy cannot read in any other way."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def torch_tensor(array):
    return pytest.importorskip("torch").tensor(array)


FORMS = {
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "unaligned": lambda array: np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(
        array.shape
    ),
    "big-endian": lambda array: array.astype(">f4"),
    "same width, other dtype": lambda array: array.astype(np.int32),
    "float64": lambda array: array.astype(np.float64),
    "extra axes": lambda array: array[:, None, ..., None],
    "list": np.ndarray.tolist,
    "list of arrays": list,
    "dlpack": lambda array: OnlyDLPack(array.copy()),
    "torch": torch_tensor,
    "torch with grad": lambda array: torch_tensor(array).requires_grad_() * 1,
    "torch transposed": lambda array: torch_tensor(array.swapaxes(0, 1).copy()).transpose(0, 1),
    "torch bfloat16": lambda array: torch_tensor(array).bfloat16(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.with_torch
def test_every_form_stores_the_same_values(backend, form):
    buffer = make_buffer(backend, fields={"x": Field((2, 3))})
    buffer.add(x=form(VALUES[1]))
    buffer.extend(x=form(VALUES))
    assert_same(held(buffer)["x"], VALUES[[1, 0, 1]])
    buffer.update([0, 1], x=form(VALUES))
    assert_same(held(buffer)["x"], VALUES[[0, 1, 1]])


@pytest.mark.parametrize(
    "form", [tuple, np.int32, np.uint8, np.uint64, torch_tensor, lambda ids: OnlyDLPack(np.array(ids))]
)
@pytest.mark.with_torch
def test_ids_may_come_in_any_integer_form(backend, form):
    buffer = make_buffer(backend, priority=proportional())
    buffer.extend(x=[10, 11, 12])
    buffer.update_priorities(form([2, 0]), form([5, 6]))
    assert listed(buffer.priorities(form([0, 1, 2]))) == [6, 1, 5]
    assert listed(buffer.get(form([2, 0])).x) == [12, 10]


@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        ("uint8", 255.0, 255),
        ("int8", np.int64(-128), -128),
        ("int64", True, 1),
        ("int64", 2**63 - 1, 2**63 - 1),
        ("int64", -(2.0**63), -(2**63)),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("uint64", [1, 2**63 + 1], [1, 2**63 + 1]),
        ("int64", [1.0, 2**53 + 1], [1, 2**53 + 1]),
        ("bool", 1.0, True),
        ("bool", np.uint8(0), False),
        ("float16", 0.1, 0.1),
        ("float32", 2**24 + 1, 2**24),
        ("float32", np.nan, np.nan),
    ],
)
def test_casts_that_keep_the_value_or_go_to_float_are_accepted(backend, dtype, given, stored):
    buffer = make_buffer(backend, fields={"x": Field(np.shape(given), dtype)})
    buffer.add(x=given)
    assert_same(buffer.get(0).x, np.array(stored, dtype))


def test_axes_of_length_one_may_be_missing(backend):
    buffer = make_replay(backend, obs=Field((1, 2)), action=Field((1,)), num_envs=1)
    buffer.add([1, 2], 3, 4, [5, 6], False)
    batch = held(buffer)
    assert (listed(batch["obs"]), listed(batch["action"]), listed(batch["reward"])) == (
        [[[1, 2]]],
        [[3]],
        [4],
    )


def test_inputs_are_copied_and_never_modified(backend):
    buffer = make_replay(backend, obs=Field((2, 3)), num_envs=2, priority=proportional())
    arguments = {
        "obs": VALUES.copy(),
        "action": np.array([1, 2]),
        "reward": np.array([3, 4], np.float32),
        "next_obs": VALUES + 1,
        "terminated": np.array([False, True]),
        "env_ids": np.array([1, 0]),
        "priority": np.array([-2.0, 3.0]),
    }
    update = np.array([1, -1, 1]), np.array([-4.0, -5.0, -6.0])
    originals = {name: array.copy() for name, array in arguments.items()}
    buffer.add(**arguments)
    buffer.update_priorities(*update)
    assert_same(arguments, originals)
    assert [array.tolist() for array in update] == [[1, -1, 1], [-4, -5, -6]]

    for array in [*arguments.values(), *update]:
        array[...] = 0
    batch = held(buffer)
    for name in ["obs", "action", "reward", "next_obs", "terminated"]:
        assert_same(batch[name], originals[name], name)
    assert listed(buffer.priorities([0, 1])) == [2, 6]


@pytest.mark.with_torch
def test_a_tensor_and_its_graph_are_not_kept_alive(backend):
    leaf = torch_tensor(VALUES[0]).requires_grad_()
    tensor, error = leaf * 2, leaf.sum()
    references = [weakref.ref(value) for value in [leaf, tensor, error]]
    buffer = make_buffer(backend, fields={"x": Field((2, 3))}, priority=proportional())
    buffer.update_priorities(buffer.add(x=tensor), error)
    del leaf, tensor, error
    gc.collect(0)
    assert [reference() for reference in references] == [None] * 3
    assert_same(buffer.get(0).x, 2 * VALUES[0])


def test_a_skipped_row_may_hold_anything(backend):
    buffer = make_replay(backend, obs=Field((2,)), num_envs=3)
    finals = np.array([None, np.array([5, 6]), None], dtype=object)  # as Gymnasium's final_obs
    ids = buffer.add(np.ones((3, 2)), ["?", 7, 0.5], (None, 8, [1]), finals, True, where=[0, 1, 0])
    rows = held(buffer)
    assert listed(ids) == [-1, 0, -1]
    assert [listed(rows[name]) for name in ("action", "reward", "next_obs")] == [[7], [8], [[5, 6]]]
    assert listed(buffer.add(*[[None] * 3] * 5, where=False)) == [-1] * 3
    with pytest.raises((TypeError, ValueError), match="next_obs"):
        buffer.add(np.ones((3, 2)), [0] * 3, [0] * 3, finals, True, where=[1, 1, 0])


def test_an_empty_list_is_no_rows_of_any_shape(backend):
    buffer = make_buffer(backend, fields={"x": Field((2, 3))})
    assert listed(buffer.extend(x=[])) == []
    buffer.update([], x=[])
    with pytest.raises(ValueError, match="x has shape"):
        buffer.add(x=[])
    assert buffer.stats()["added"] == 0


def test_many_rows_that_need_converting_in_the_shape_of_their_ids(backend):
    buffer = make_buffer(backend, 4200, priority=proportional())
    buffer.extend(x=range(4200), priority=2)
    ids = np.arange(4200).reshape(2100, 2)
    buffer.update(ids.tolist(), x=np.asfortranarray(-ids))
    assert listed(buffer.get([1, 4199]).x) == [-1, -4199]
