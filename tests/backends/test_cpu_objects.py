"""The CPU backend refuses to load where its kernels would misread Python's or NumPy's objects."""

import ctypes
import subprocess
import sys

import pytest

from fastbuf.backends.cpu import objects


def swapped(body, a, b):
    """The struct of a NumPy in which two members have changed places."""
    other = {a: b, b: a}
    fields = [(other.get(name, name), kind) for name, kind in body._fields_]
    return type("Body", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize(
    ("name", "value", "what"),
    [
        ("HEADER", objects.HEADER + 8, "objects"),
        ("TUPLE_ITEMS", objects.TUPLE_ITEMS - 8, "tuples"),
        ("C_CONTIGUOUS", 2, "arrays"),
        ("ArrayBody", swapped(objects.ArrayBody, "shape", "strides"), "arrays"),
        ("ArrayBody", swapped(objects.ArrayBody, "shape", "ndim"), "arrays"),
        ("ArrayBody", swapped(objects.ArrayBody, "base", "dtype"), "arrays"),
        ("DtypeBody", swapped(objects.DtypeBody, "code", "byte_order"), "dtypes"),
    ],
)
def test_another_layout_is_refused(monkeypatch, name, value, what):
    objects.check_layouts()
    monkeypatch.setattr(objects, name, value)
    with pytest.raises(ImportError, match=f"but {what} are laid out differently.*Use a 64-bit CPython"):
        objects.check_layouts()


def test_the_check_comes_before_the_first_buffer():
    code = (
        "import sys, numba, fastbuf; sys.implementation.name = 'other'; "
        "fastbuf.Buffer(1, {'x': fastbuf.Field()}, output='numpy')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.stderr.splitlines()[-1].startswith("ImportError: fastbuf's kernels read Python's")
