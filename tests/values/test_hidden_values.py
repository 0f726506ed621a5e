"""Arrays whose memory does not hold what they stand for."""

import collections

import numpy as np
import pytest
from support import held, listed, make_buffer, make_replay

from fastbuf import Field

MASKED = np.ma.masked_array([1.0, 2.0], [False, True])


class ReadsAsMasked:
    shape = (2,)

    def __array__(self, dtype=None, copy=None):
        return MASKED


def assert_refused(backend, value, message):
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    buffer.add(x=[3, 4])
    for call in (
        lambda: buffer.add(x=value),
        lambda: buffer.extend(x=[value]),
        lambda: buffer.update(0, x=value),
    ):
        with pytest.raises(ValueError, match=f"^x cannot be read .*{message}"):
            call()
    assert listed(held(buffer)["x"]) == [[3, 4]]


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize(
    "value",
    [
        MASKED,
        [MASKED],
        [([MASKED],)],
        collections.deque([MASKED]),
        [collections.deque([MASKED])],
        [1.0, np.ma.masked],
        [[1.0, np.ma.masked]],
        [np.ones(1), MASKED[1:]],
        [[1.0], MASKED[1:]],
        ReadsAsMasked(),
    ],
)
def test_masked_entries_are_refused_at_any_depth(backend, value):
    assert_refused(backend, value, "masked entries")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_that_hide_nothing_are_stored(backend):
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    buffer.extend(x=[MASKED.filled(0), np.ma.masked_array([3, 4])])
    buffer.add(x=np.matrix([5, 6]))
    buffer.extend(x=np.matrix([[1, 2], [3, 4]]).T)
    assert listed(held(buffer)["x"]) == [[1, 0], [3, 4], [5, 6], [1, 3], [2, 4]]


def test_the_mask_of_a_skipped_row_does_not_matter(backend):
    buffer = make_replay(backend, obs=Field((2,)), num_envs=2)
    buffer.add([MASKED, np.ones(2)], [0, 0], [0, 0], np.ones((2, 2)), False, where=[False, True])
    assert listed(held(buffer)["obs"]) == [[1, 1]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_negation_that_torch_has_put_off_is_applied(backend, torch, dtype):
    values = torch.tensor([1, 2], dtype=getattr(torch, dtype))
    negated = torch.complex(values, values).conj().imag
    assert negated.is_neg()
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    buffer.add(x=negated)
    buffer.add(x=list(negated))
    buffer.extend(x=[torch._neg_view(values), torch._neg_view(values.bfloat16())])
    assert listed(held(buffer)["x"]) == [[-1, -2]] * 4
    with pytest.raises(TypeError, match="real numbers"):
        buffer.add(x=torch.complex(values, values).conj())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_negation_is_applied_to_a_contiguous_tensor(backend, torch, dtype):
    values = torch._neg_view(torch.tensor([[1, 2], [3, 4]], dtype=getattr(torch, dtype)))
    assert values.is_contiguous()
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    buffer.add(x=values[0])
    buffer.extend(x=values)
    assert listed(held(buffer)["x"]) == [[-1, -2], [-1, -2], [-3, -4]]
    buffer.update(torch._neg_view(torch.tensor([-2, 0])), x=values)
    assert listed(held(buffer)["x"]) == [[-3, -4], [-1, -2], [-1, -2]]


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message", "fix"),
    [
        (lambda torch, x: x.to_sparse(), "to_dense", lambda x: x.to_dense()),
        (
            lambda torch, x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8),
            "dequantize",
            lambda x: x.dequantize(),
        ),
        (lambda torch, x: torch.nested.nested_tensor([x]), "to_padded", lambda x: x.to_padded_tensor(0)),
        (
            lambda torch, x: torch.nested.nested_tensor([x], layout=torch.jagged),
            "to_padded",
            lambda x: x.to_padded_tensor(0),
        ),
        (lambda torch, x: x.to("meta"), "no data", None),
        (lambda torch, x: torch.masked.masked_tensor(x, x > 1), "subclasses", None),
    ],
    ids=["sparse", "quantized", "nested", "jagged", "meta", "masked"],
)
def test_tensors_that_are_not_plain_memory_are_refused(backend, torch, make, message, fix):
    value = make(torch, torch.tensor([1.0, 2.0]))
    assert_refused(backend, value, message)
    if fix:
        buffer = make_buffer(backend, fields={"x": Field((2,))})
        assert listed(buffer.get(buffer.add(x=fix(value))).x) == [1, 2]


@pytest.mark.with_torch  # the environment that has these libraries
@pytest.mark.parametrize(
    "make",
    [
        lambda pd, pa, values: pd.Series(values, dtype="Int64"),
        lambda pd, pa, values: pd.Series(values, dtype="int64[pyarrow]"),
        lambda pd, pa, values: pd.array(values, dtype="Float32"),
        lambda pd, pa, values: pd.Index(values, dtype="Int8"),
        lambda pd, pa, values: pd.DataFrame({"a": pd.array(values)}),
        lambda pd, pa, values: pa.array(values),
        lambda pd, pa, values: pa.chunked_array([values]),
        lambda pd, pa, values: pa.table({"a": values}),
    ],
)
def test_nullable_columns_are_refused_only_if_a_value_is_missing(backend, make):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    assert_refused(backend, make(pd, pa, [1, None]), "missing values")
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    buffer.add(x=make(pd, pa, [1, 2]))
    buffer.add(x=pd.Series([1, np.nan]))  # a number like any other
    np.testing.assert_array_equal(held(buffer)["x"], [[1, 2], [1, np.nan]])
