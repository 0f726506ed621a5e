"""Finite values that are too large for their float field."""

import numpy as np
import pytest
from support import held, listed, make_buffer, make_replay

from fastbuf import BufferWarning, Field

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", 1e5),
        ("float16", 65520),
        ("float16", np.float32(1e5)),
        ("float16", np.array(100_000, np.int32)),
        ("float16", np.array(100_000, np.uint64)),
        ("float16", 2**70),
        ("float32", 10**40),
        ("float32", 1e300),
        ("float32", np.float64(2.0**128 - 2.0**103)),
        ("float32", np.array(1e39)),
        ("float32", np.array(1e300, ">f8")),
    ],
)
def test_each_field_of_each_buffer_warns_once(backend, dtype, value):
    for _ in range(2):
        buffer = make_buffer(backend, fields={"x": Field((), dtype), "y": Field((), dtype)})
        for name in ("x", "y"):
            with pytest.warns(BufferWarning, match=f"^{name} .* beyond {dtype}'s largest") as caught:
                buffer.add(**{"x": 0, "y": 0, name: value})
            assert [warning.filename for warning in caught] == [__file__]
        buffer.extend(x=[value], y=[value])
        assert listed(held(buffer)["x"]) == [np.inf, 0, np.inf]


@pytest.mark.parametrize("call", ["extend", "update"])
@pytest.mark.parametrize(("dtype", "large"), [("float16", 1e5), ("float32", 1e39)])
def test_other_calls_warn_whatever_numpy_is_told(backend, call, dtype, large):
    buffer = make_buffer(backend, 64, {"x": Field((), dtype)})
    buffer.extend(x=np.zeros(64))
    values = np.array([1e-300] * 63 + [-large])
    with np.errstate(all="raise"), pytest.warns(BufferWarning, match="stores it as inf"):
        buffer.extend(x=values) if call == "extend" else buffer.update(np.arange(64), x=values)
    assert listed(held(buffer)["x"]) == [0] * 63 + [-np.inf]


def test_infinities_values_that_round_down_and_skipped_rows_do_not_warn(backend):
    buffer = make_replay(backend, obs=Field((), "float16"), num_envs=4)
    obs = np.array([np.inf, -np.inf, 65519.0, 1e5])
    buffer.add(obs, [0] * 4, [0] * 4, np.full(4, np.nan), False, where=[1, 1, 1, 0])
    assert listed(held(buffer)["obs"]) == [np.inf, -np.inf, 65504]


def test_float32_warns_only_for_what_overflows_in_a_row_that_counts(backend):
    buffer = make_replay(backend, num_envs=4)
    zeros, values = np.zeros(4), np.array([np.inf, np.nan, np.nextafter(2.0**128 - 2.0**103, 0), 1e39])
    buffer.add(zeros, zeros, values, zeros + 1, False, where=np.arange(4) < 3)
    np.testing.assert_equal(held(buffer)["reward"], [np.inf, np.nan, np.finfo("float32").max])
    with pytest.warns(BufferWarning, match="^reward .* beyond float32's largest"):
        buffer.add(zeros, zeros, values, zeros + 1, False)


def test_a_float64_tensor_warns(backend, torch):
    buffer = make_buffer(backend, fields={"x": Field((2,))})
    with pytest.warns(BufferWarning, match="^x .* beyond float32's largest"):
        buffer.add(x=torch.tensor([1, -1e39], dtype=torch.float64))
    assert listed(held(buffer)["x"]) == [[1, -np.inf]]


def test_a_default_warns():
    with pytest.warns(BufferWarning, match="^default .* 65504"):
        assert Field((), "float16", default=1e5).default == np.inf
