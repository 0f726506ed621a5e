"""Values that a caller should not pass, and what a refusal of one must look like.

Hypothesis draws recipes and not the values, some of which could never be printed.
"""

import collections
import contextlib
import dis
import importlib.util
import itertools
import math
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import fastbuf
from fastbuf import Field
from fastbuf._util import host_memory as memory

CLEAR_ERRORS = (TypeError, ValueError, IndexError, MemoryError, OSError)
MEMORY = 1 << 27
_HEADROOM = 2 << 30


def nested(depth, width=1, kind=list):
    """Lists or tuples that stand for `width ** depth` numbers, but take next to no memory."""
    value = 0
    for _ in range(depth):
        value = kind([value] * width)
    return value


def nested_dicts(depth, leaf):
    for _ in range(depth):
        leaf = {"a": leaf, "b": leaf}
    return leaf


def inside_itself(container, *keys):
    for key in keys:
        container[key] = container
    return container


def spread(shape, value=1, dtype=None):
    return np.broadcast_to(np.array(value, dtype), shape)


class Failing:
    def __array__(self, *args, **options):
        raise KeyError("no data")


# No argument of any call takes these.
NEVER_VALID = {
    "an object": object,
    "a complex number": lambda: 1j,
    "a failing array": Failing,
    "an endless iterator": itertools.count,
    "a number of 5,000 digits": lambda: -(10**5000),
    "a list of such": lambda: [10**5000] * 2,
    "a list in itself": lambda: inside_itself([0], 0),
    "a list twice in itself": lambda: inside_itself([0, 0], 0, 1),
    "a deque twice in itself": lambda: inside_itself(collections.deque([0, 0]), 0, 1),
    "a dict twice in itself": lambda: inside_itself({}, "a", "b"),
    "deep lists": lambda: nested(2000),
    "deep tuples": lambda: nested(2000, kind=tuple),
    "doubling lists": lambda: nested(30, 2),
    "doubling tuples": lambda: nested(30, 2, tuple),
    "doubling dicts of fields": lambda: nested_dicts(30, Field()),
    "doubling dicts of arrays": lambda: nested_dicts(30, np.zeros(3)),
    "doubling dicts of names": lambda: nested_dicts(30, "obs"),
    "10**12 in lists": lambda: nested(4, 1000),
    "10**12 empty lists": lambda: [[[[[]] * 1000] * 1000] * 1000] * 1000,
    "a list of huge views": lambda: [spread(10**12)] * 2,
    "a tuple of huge ranges": lambda: (range(10**12),) * 2,
    "a range of 10**8": lambda: range(10**8),
    "a range of 10**12": lambda: range(10**12),
    "a range without a length": lambda: range(10**30),
    "a view of 10**9": lambda: spread(10**9),
    "a view of 10**9 rows": lambda: spread((10**9, 2), dtype="f4"),
    "a view of 10**12": lambda: spread(10**12),
    "a view of 10**12 flags": lambda: spread((10**6, 10**6), True),
    "a view of 10**12 objects": lambda: spread(10**12, dtype=object),
    "a view with 30 axes": lambda: spread((2,) * 30),
    "a huge empty array": lambda: np.empty((0, 2**60), "i1"),
    "dates": lambda: np.zeros(2, "datetime64[s]"),
    "records": lambda: np.zeros(2, "i4,i4"),
    "masked entries": lambda: np.ma.masked_array([4, 5], [False, True]),
    "ragged lists": lambda: [[1, 2], [3]],
    "a set": lambda: {4, 5},
}

SOMETIMES_VALID = {
    "None": lambda: None,
    "True": lambda: True,
    "-1": lambda: -1,
    "0": lambda: 0,
    "a half": lambda: 0.5,
    "NaN": lambda: math.nan,
    "infinity": lambda: math.inf,
    "1e308": lambda: 1e308,
    "the largest int32": lambda: 2**31 - 1,
    "2**40": lambda: 2**40,
    "the largest uint64": lambda: np.uint64(2**64 - 1),
    "a fraction": lambda: Fraction(1, 3),
    "a decimal": lambda: Decimal(2),
    "a time": lambda: np.timedelta64(2, "s"),
    "text": lambda: "4",
    "no text": lambda: "",
    "a null character": lambda: "a\0b",
    "half a character": lambda: "\ud800",
    "bytes": lambda: b"ab",
    "a class": lambda: np.ndarray,
    "a field": Field,
    "a batch": lambda: fastbuf.Batch(ids=np.arange(2)),
    "an empty list": list,
    "an empty dict": dict,
    "a list with None": lambda: [4, None],
    "infinite ids": lambda: [4, math.inf],
    "NaN beside a long": lambda: [2**70, math.nan],
    "texts": lambda: np.array(["obs", "x"]),
    "32 axes": lambda: np.full((1,) * 32, 5),
    "a 0-d array": lambda: np.array(5),
    "a backward slice": lambda: slice(None, None, -1),
    "a slice of text": lambda: slice("a", 2.5),
}

if importlib.util.find_spec("torch"):
    import torch

    NEVER_VALID |= {
        "a tensor of 10**12": lambda: torch.ones(1, dtype=torch.int64).expand(10**12),
        "10**9 in bfloat16": lambda: torch.ones(1, dtype=torch.bfloat16).expand(10**9),
        "a tensor without data": lambda: torch.ones((), dtype=torch.int64, device="meta"),
        "a sparse tensor": lambda: torch.ones(2, 2).to_sparse(),
        "a tensor beside doubling lists": lambda: [torch.ones(2, requires_grad=True), nested(30, 2)],
    }

NAMED = NEVER_VALID | SOMETIMES_VALID

# Sizes are small or absurd: those in between would be accepted, and take long.
_numbers = st.integers(-3, 12) | st.integers(2**31 - 1, 2**70) | st.floats(-12, 12) | st.floats(2.0**31)
_shapes = st.lists(st.sampled_from([0, 1, 2, 2, 2, 3, 10**9]), max_size=4).filter(
    lambda shape: shape.count(10**9) < 2
)
_dtypes = st.sampled_from(["?", "i1", "u1", "i4", ">i8", "i8", "u8", "f2", "f4", "f8", "g", "c8", "U1", "O"])
recipes = st.recursive(
    st.one_of(
        st.tuples(st.just("named"), st.sampled_from(list(NAMED))),
        st.tuples(st.just("plain"), _numbers | st.text("abx01 \0é", max_size=3)),
        st.tuples(st.just("array"), _shapes, st.integers(0, 9), _dtypes),
    ),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["list", "tuple"]), st.lists(inner, max_size=3)),
        st.tuples(st.just("dict"), st.dictionaries(st.sampled_from(["x", "obs", "ids", "", 0]), inner)),
    ),
    max_leaves=4,
)


def made(recipe):
    match recipe:
        case "named", name:
            return NAMED[name]()
        case "array", shape, value, dtype:
            view = spread(shape, value, dtype)
            return view.copy() if view.size < 100 else view
        case "list", items:
            return [made(item) for item in items]
        case "tuple", items:
            return tuple(made(item) for item in items)
        case "dict", items:
            return {key: made(item) for key, item in items.items()}
    return recipe[1]


def in_own_words(error):
    """Whether a `raise` statement of fastbuf's made this error, and not NumPy or Python on its behalf."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    code, text = trace.tb_frame.f_code, str(error)
    return (
        Path(code.co_filename).is_relative_to(Path(fastbuf.__file__).parent)
        and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
        and 10 < len(text) < 1500
        and "Unable to allocate" not in text
        and not text.endswith("MemoryError")
    )


@contextlib.contextmanager
def little_memory():
    """Make fastbuf see a small machine and, on Linux, make a large allocation fail all the same."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, memory, "memory_limit", memory.memory_limit)
        memory.memory_limit = lambda: MEMORY
        # CUDA's driver reserves addresses far beyond the memory it uses, and may not survive a refusal.
        if sys.platform == "linux" and b"/libcuda.so" not in Path("/proc/self/maps").read_bytes():
            import resource

            limits = resource.getrlimit(resource.RLIMIT_AS)
            cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _HEADROOM
            if limits[0] == resource.RLIM_INFINITY or cap < limits[0]:
                stack.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
                resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
        yield
