"""Columns of text, which become text fields."""

import re
from dataclasses import replace

import numpy as np

from fastbuf._util.options import brief
from fastbuf.arrays import Array
from fastbuf.fields import Field, Spec
from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import Column, of_numbers

_PRINTED = re.compile(r"[\s\[(+-.]*\d[\s\[\]().,\deE+-]*")  # a number or an array
_REPR = re.compile(r"[\s\[(]*(array|Array|tensor|np\.\w+)\(")
_EXPORTED = ("observations", "next_observations", "actions")  # by `to_dict`, as NumPy's strings


def is_text(column: Column) -> bool:
    if not column.shape or not column.is_one_for_each_of(column.rows):
        return False
    if column.dtype != object or not column.rows:
        return column.dtype.kind in "OSUT"
    return isinstance(column.read(0, 1).flat[0], str | bytes)


def numbers_or_text(spec: "Spec | None", is_extra: bool, is_typed: bool, column: Column) -> Column:
    """`spec` is what the caller has declared for the whole field. An `is_typed` format means its text."""
    if column.from_csv and column.dtype != object and isinstance(spec, Field) and spec.is_text:
        raise ValueError(
            f"{column.name!r} is declared as text, but every cell of it reads as a number or a bool. Declare "
            "it so, or save the log as JSON Lines or Parquet, which keep text apart."
        )
    if not is_text(column) or (spec is not None and not any(field.is_text for field in leaves_of(spec))):
        return of_numbers(column)
    text = as_text(column)
    if spec is None and not (is_typed or (column.dtype.kind == "U" and column.name in _EXPORTED)):
        # Text may be numbers that were damaged in a CSV file, or printed into a DataFrame's cells.
        is_suspect = column.no_number or (not is_extra and "/" not in column.name)
        cells = text.read(0, min(2, text.rows)) if is_suspect else ()
        printed = any(_PRINTED.fullmatch(cell) or _REPR.match(cell) for cell in cells)
        if printed or (column.no_number and not is_extra):
            problem = column.no_number or f"holds text such as {brief(text.read(0, 1)[0])}"
            raise ValueError(
                f"{column.name!r} {problem}. Make it numbers, or if it is text, declare Field((), 'str') "
                f"for it in {'extras=' if is_extra else 'observation_space= or action_space='}."
            )
    return text


def as_text(column: Column) -> Column:
    """With a `str` object in each row."""

    def read(start: int, stop: int) -> Array:
        cells = column.read(start, stop).reshape(-1).tolist()
        try:
            return np.array([cell if isinstance(cell, str) else cell.decode() for cell in cells], object)
        except (AttributeError, UnicodeError):
            raise ValueError(
                f"Not every row of {column.name!r} is text, or bytes in UTF-8. Repair it, or name another "
                "column with keys=."
            ) from None

    return replace(column, shape=(column.rows,), dtype=np.dtype(object), read=read, array=None)
