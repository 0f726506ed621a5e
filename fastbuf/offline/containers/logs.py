"""Text logs with a row in each line: CSV and JSON Lines. They are parsed once, into a scratch file."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO

import numpy as np

from fastbuf._util.extras import require
from fastbuf.offline import columns, names
from fastbuf.offline.columns import Tree, column_of, leaves_in, refused
from fastbuf.offline.containers import arrow, cells
from fastbuf.offline.scratch import ScratchColumn, ScratchFile

_ALIGNED = "  "  # stands for runs of spaces. With single ones, a run would hold empty cells.
_SEPARATORS = (*",;\t| ", _ALIGNED)
_PADDING = re.compile(r'("[^"]*")|^ +| +(?=[ \r]|$)', re.MULTILINE)
_TOP_BYTES, _TOP_LINES = 1 << 16, 100  # within which the header must start
_DECIMAL_COMMA = re.compile(rb'(?:^|;)[ "]*-?\d+,\d+(?:[eE][-+]?\d+)?[ "\r]*(?:;|$)', re.MULTILINE)
_NOT_JSON = re.compile(rb'("(?:[^"\\\n]|\\.)*")|NaN|-?Infinity')
_KEY = re.compile(rb'"[^"]*"\s*:')
_NUMBER = re.compile(r'[\s"\[(]*([-+]?\.?\d[-+\d.,e\s]*|true|false|nan)[\s"\])]*', re.IGNORECASE)
_NAME = re.compile(r"[\W_]*(?!(true|false|nan|inf)$)[^\W\d]", re.IGNORECASE)


def tree(file: IO[bytes], name: str, stack: ExitStack) -> Tree:
    """Lines above the header, or above the first JSON object, are a title."""
    file.seek(0)
    top = file.read(_TOP_BYTES) + file.readline() + file.readline()
    start = len(codecs.BOM_UTF8) * top.startswith(codecs.BOM_UTF8)
    lines = top[start:].splitlines(keepends=True)[:_TOP_LINES]
    objects = [number for number, line in enumerate(lines) if line.lstrip().startswith(b"{")]
    # Settings may stand in one object above a CSV file's header.
    is_title = len(objects) == 1 and lines[objects[0]].strip().endswith(b"}")
    if objects and not (is_title and sum(bool(line.strip()) for line in lines[objects[0] :]) > 2):
        title, keys = lines[: objects[0]], _KEY.findall(lines[objects[0]])
        _check_title(name, [key in line for line in title for key in keys[-1:]], "the first whole object")
        file.seek(start + sum(map(len, title)))
        return _json_lines(file, name, ScratchFile(stack))
    texts = [line.decode(errors="replace") for line in lines]
    skipped, separator, header = _header(texts, name)
    _check_title(name, [_is_row(line, separator[0]) for line in texts[: skipped - 1]], "the header")
    file.seek(start + sum(map(len, lines[:skipped])))
    return _csv(file, name, separator, header, ScratchFile(stack))


def _is_row(line: str, separator: str) -> bool:
    """A step has three values or more, and most are numbers."""
    values = [cell for cell in line.split(separator) if cell.strip()]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in values)
    return len(values) > 2 and 2 * numbers > len(values) and not line.startswith("#")


def _check_title(name: str, is_data: list[bool], start: str) -> None:
    if any(is_data):
        raise ValueError(
            f"Line {is_data.index(True) + 1} of {name} holds data, but lies above {start}. Repair or remove "
            "it. If files were joined, pass them as a list."
        )


def _header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """The line and the separator that give most known names: its number, that separator, and all names."""
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader((_unpadded(line, separator) for line in lines), delimiter=separator[0])
        try:
            rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        except csv.Error:
            continue
        for number, (line, row) in enumerate(rows):
            row = row[1:] if row[0] == "#" and separator[0] == " " else row  # as numpy.savetxt writes it
            row = [cell.strip().removeprefix("# ") for cell in row]
            known = sum(
                bool(names.role_of(cell) or names.role_of(cell.rstrip("]0123456789"))) for cell in row
            )
            fits = all(len(after) == len(row) for _, after in islice(rows, number + 1, number + 2))
            if len(row) > 1 and (separator[0] != " " or (known and fits)):
                score = known, fits, sum(bool(_NAME.match(cell)) for cell in row), all(row)
                candidates.append((score, (line, separator, row)))
    score, found = max(candidates, key=lambda candidate: candidate[0], default=((0, False, 0, False), None))
    if found is None or not score[2]:
        raise ValueError(
            f"{name} is text, but neither JSON Lines nor CSV with a header in its first {_TOP_LINES} lines. "
            "Add a line that names the columns, as in 'obs_0,obs_1,action,reward,terminated,truncated'."
        )
    return found


def _unpadded(text: str, separator: str) -> str:
    return _PADDING.sub(r"\1", text) if separator == _ALIGNED else text


def _blocks(file: IO[bytes], quoted: bool) -> Iterator[bytes]:
    """Whole lines. If `quoted`, a line break between quotes does not count."""
    while block := file.read(columns.CHUNK_BYTES // 2 + 1):
        parts = [block, file.readline()]
        is_open = quoted and sum(part.count(b'"') for part in parts) % 2
        while is_open and (line := file.readline()):
            parts.append(line)
            is_open ^= line.count(b'"') % 2
        if (block := b"".join(parts)).strip():
            yield block


def _check_quotes(block: bytes, name: str, separator: str) -> None:
    """A quote that is never closed would turn the rows after it into one cell."""
    mark = re.escape(separator).encode()
    for cell in re.finditer(rb'(?<![^%b\r\n])"([^"]*(?:""[^"]*)*)(" *(?![^%b\r\n]))?' % (mark, mark), block):
        if not cell[2] and len(lines := cell[1].splitlines()) > 1:
            raise ValueError(
                f"In {name}, the quote before {lines[0][:40]!r} is not closed where a cell ends. Close it, "
                "and double each quote inside a cell."
            )


def _csv(file: IO[bytes], name: str, separator: str, header: list[str], scratch: ScratchFile) -> Tree:
    pa, reader, compute = (
        require(f"pyarrow{m}", f"The CSV file {name}", "parquet") for m in ("", ".csv", ".compute")
    )
    labels = [str(number) for number in range(len(header))]
    found = {
        label: ScratchColumn(title, scratch, from_csv=True)
        for label, title in zip(labels, header, strict=True)
        if title
    }
    # Columns before the first heading are an index. Any other without one may lie under a merged heading.
    untitled, heading = {}, None
    for label in labels:
        if label in found:
            heading = label
        elif heading:
            untitled[label] = heading
    options = {
        "parse_options": reader.ParseOptions(
            delimiter=separator[0],
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(f"{separator} \t") else "skip",
        ),
        # As text, since pyarrow would take each block's types from its values.
        "convert_options": reader.ConvertOptions(column_types=dict.fromkeys(labels, pa.string())),
    }
    decimal_comma = False
    for block in _blocks(file, quoted=True):
        whole = reader.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=labels)
        decoded = block.decode(errors="replace")  # other bytes matter only in a column that is read
        is_damaged = decoded.encode() != block
        valid = _unpadded(decoded, separator).encode()
        try:
            table = reader.read_csv(pa.py_buffer(valid), whole, **options)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"A row of {name} does not fit its header, which has {len(header)} names between "
                f"{separator!r} ({re.sub(r'Row #[0-9]+: ', '', str(error))}). Repair or remove that row."
            ) from None
        if b'"' in block and len(block.splitlines()) > len(table):
            _check_quotes(valid, name, separator[0])
        decimal_comma = decimal_comma or (separator == ";" and bool(_DECIMAL_COMMA.search(block)))
        texts = {label: compute.utf8_trim_whitespace(table[label].combine_chunks()) for label in found}
        for label, titled in untitled.items():
            if compute.any(compute.match_substring_regex(table[label], r"\S")).as_py():
                found[titled].refuse("is followed by values without a heading, which may belong to it")
        filled = np.any([compute.binary_length(text).to_numpy() for text in texts.values()], axis=0)
        for label, text in texts.items() if filled.any() else ():
            column = found[label]
            if is_damaged and compute.any(compute.match_substring(text, "\ufffd")).as_py():
                column.refuse("is not in UTF-8")
            column.append(*cells.values(text.filter(filled), column.rows, decimal_comma))
    twice = [title for title, count in Counter(header).items() if title and count > 1]
    return {column.name: column.column() for column in found.values()} | {
        title: refused(f"{title!r} names more than one column of {name}. Rename the others.")
        for title in twice
    }


def _json_lines(file: IO[bytes], name: str, scratch: ScratchFile) -> Tree:
    pa, reader = (require(f"pyarrow{m}", f"The JSON Lines file {name}", "parquet") for m in ("", ".json"))
    found: dict[str, ScratchColumn] = {}
    rows = 0
    for block in _blocks(file, quoted=False):
        if b"NaN" in block or b"Infinity" in block:  # which Python writes, and JSON lacks
            block = _NOT_JSON.sub(lambda match: match[1] or b"null", block)
        try:
            table = reader.read_json(pa.py_buffer(block), reader.ReadOptions(False, len(block) + 1))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{name} is not JSON Lines with one type for each name ({error}, counting from row "
                f"{rows:,}). Repair that row, or pass map(json.loads, open(path))."
            ) from None
        filled = np.any([column.is_valid().to_numpy() for column in table.columns], axis=0)
        if not filled.any():
            continue
        table = table.filter(filled)
        leaves = dict(leaf for key, node in arrow.tree(table, rows).items() for leaf in leaves_in(node, key))
        for key in [key for key in leaves if key not in found]:
            found[key] = ScratchColumn(key, scratch)
            found[key].skip(rows)
        for key, column in found.items():
            try:
                if key in leaves:
                    column.append(column_of(leaves[key], key).read(0, len(table)))
                else:
                    column.skip(len(table))
            except ValueError as error:
                column.problem = column.problem or str(error)
        rows += len(table)
    return {key: column.column() for key, column in found.items()}
