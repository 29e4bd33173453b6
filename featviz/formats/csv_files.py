"""Tables that people open in a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def encode_table(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def decode_table(content: bytes) -> list[list[str]]:
    """The cells of a table that `encode_table` wrote, as they stand in the file."""
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


def without_rows(content: bytes, is_unwanted: Callable[[str], bool], column: int = 0) -> bytes:
    """A table that `encode_table` wrote, without the rows whose cell in this column is unwanted."""
    heading, *rows = decode_table(content)
    return encode_table([heading, *(row for row in rows if not is_unwanted(_as_text(row[column])))])


def _as_text(cell: str) -> str:
    """What `as_cell` was given."""
    return cell[1:] if as_cell(cell[1:]) == cell else cell
