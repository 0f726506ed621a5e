"""Turn the cells of a CSV column into an array: numbers, True and False, or lists of those in brackets."""

import math
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from fastbuf._util.extras import require
from fastbuf._util.options import brief
from fastbuf.arrays import Array, Shape

_PROBE = 16  # cells on which a type is tried first, since a cast that fails is slow


def values(cells: Any, first_row: int, decimal_comma: bool) -> tuple[Array, str]:
    """The numbers in an Arrow array of text. Or else the text, and where it first holds no number."""
    shape = _shape(cells[0].as_py())
    if (numbers := _numbers(cells, shape, decimal_comma)) is not None:
        return numbers, ""
    good, bad = 0, len(cells)  # so many cells from the first on are numbers, and are not
    while bad - good > 1:
        middle = (good + bad) // 2 if good else 1
        good, bad = (
            (good, middle) if _numbers(cells[:middle], shape, decimal_comma) is None else (middle, bad)
        )
    cell = cells[good].as_py()
    problem = f"holds {brief(cell)}" if cell else "is empty"
    problem += f" in row {first_row + good:,} of the data"
    if not decimal_comma and re.fullmatch(r"-?\d+,\d+", cell):
        problem += " (decimal commas need ';' between the cells)"
    return cells.to_numpy(zero_copy_only=False), problem


def _numbers(cells: Any, shape: Shape, decimal_comma: bool) -> Array | None:
    pa, compute = require("pyarrow", "CSV"), require("pyarrow.compute", "CSV")
    rows = len(cells)
    if shape:
        if compute.any(compute.match_substring_regex(cells, r"^\([^\s()]*[^\s,()]\)$")).as_py():
            return None  # no tuple: spreadsheets write negative numbers so
        if compute.any(compute.match_substring_regex(cells, r"\d,\d+\s+-?\d")).as_py():
            return None  # the commas of "[0,5 1,5]" do not separate
        outlines = compute.replace_substring_regex(cells, r"[^\[\]()]+", "")
        lists = compute.utf8_split_whitespace(
            compute.utf8_trim_whitespace(compute.replace_substring_regex(cells, r"[\[\](),]", " "))
        )
        if len(outlines.unique()) > 1 or (lists.value_lengths().to_numpy() != math.prod(shape)).any():
            return None
        cells = lists.flatten()
    elif decimal_comma:
        if compute.any(compute.match_substring(cells, ".")).as_py():
            return None  # it may separate thousands
        cells = compute.replace_substring(cells, ",", ".")
    for dtype in ("int64", "uint64", "float64", "bool", "mixed"):
        if dtype == "mixed":  # such as Blackjack's (14, 10, False)
            for number, word in enumerate(("false", "true")):
                cells = compute.replace_substring_regex(cells, f"(?i)^{word}$", str(number))
            dtype = "float64"
        with suppress(pa.ArrowInvalid):
            cells[:_PROBE].cast(dtype)
            return np.reshape(cells.cast(dtype).to_numpy(zero_copy_only=False), (rows, *shape))
    return None


def _shape(cell: str) -> Shape:
    """Of a cell such as "[[1, 2], [3, 4]]", or as NumPy prints an array."""
    depth = len(re.sub(r"\s", "", cell)) - len(re.sub(r"\s", "", cell).lstrip("[("))
    opened, level = [0] * depth, 0  # the lists at each depth
    for bracket in re.findall(r"[\[\]()]", cell):
        if bracket in "[(" and 0 <= level < depth:
            opened[level] += 1
        level += 1 if bracket in "[(" else -1
    counts = [*opened, len(re.findall(r"[^\s\[\](),]+", cell))]
    return tuple(after // before for before, after in pairwise(counts))
