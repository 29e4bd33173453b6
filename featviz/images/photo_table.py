"""A table of photos and their labels, as a spreadsheet or pandas saves it."""

from __future__ import annotations

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from featviz import limits
from featviz.errors import FeatvizError, brief
from featviz.formats.text_files import read_text
from featviz.images.folders import File, Skip, walk
from featviz.images.photos import looks_like_photo

_LABEL_HEADINGS = [  # the best first
    re.compile(r"(label|class|category)[ _]?name"),
    re.compile(r"(true[ _]?)?(labels?|class(es)?|category|target|y)"),
    re.compile(r"species|breed|diagnosis|dx|grade|(label|class|category)[ _]?(id|idx|index)"),
]
_TRIED_ROWS = 20
_FORM = "Give it a column of file names, relative to its own folder, and one headed 'label'."


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and path.is_file()


def read_table(path: Path, skip: Skip) -> list[File]:
    text, finder = read_text(path, limits.MAX_TABLE_BYTES), _Finder(path.parent, skip)
    try:
        tables = [_rows(text, delimiter) for delimiter in "\t;,"]
    except csv.Error as error:
        raise FeatvizError(f"'{path}' can't be read ({brief(error)}).", _FORM) from error
    for find in (finder.as_written, finder.anywhere):
        for rows in sorted(tables, key=lambda rows: -len(rows[-1]) if rows else 0):
            if (column := _file_column(rows, find)) is not None:
                return _files(path, rows, column, finder)
    raise FeatvizError(
        f"no column of '{path}' names photos that lie in or under its folder.", _FORM
    )


class _Finder:
    def __init__(self, folder: Path, skip: Skip) -> None:
        self.folder, self._skip = folder, skip

    def as_written(self, cell: str) -> list[str]:
        path = os.path.join(self.folder, os.path.expanduser(cell.replace("\\", "/")))
        return [path] if os.path.isfile(path) else []

    def anywhere(self, cell: str) -> list[str]:
        """In a subfolder, or without its suffix, as many tables have it."""
        ending = unicodedata.normalize("NFC", cell).replace("\\", "/").removeprefix("./")
        return self.as_written(cell) or self._endings.get(ending, [])

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in walk(self.folder, self._skip):
            name = unicodedata.normalize("NFC", file.name)  # macOS decomposes accents
            parts = name.split("/") if looks_like_photo(name) and not file.fault else []
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                found[ending].append(file.path)
                found[os.path.splitext(ending.removesuffix(".gz"))[0]].append(file.path)
        return dict(found)


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows if any(map(str.strip, row))]


def _file_column(rows: list[list[str]], find: Callable[[str], list[str]]) -> int | None:
    """The column that names the most different files. A row number may name some by chance."""
    tried = rows[:: len(rows) // _TRIED_ROWS or 1]
    found = [
        {path for row in tried for cell in row[column : column + 1] for path in find(cell)}
        for column in range(max(map(len, tried), default=0))
    ]
    best = max(
        range(len(found)),
        key=lambda column: (len(found[column]), rows[0][:1] != [""] or column),
        default=None,
    )
    return best if best is not None and found[best] else None


def _files(path: Path, rows: list[list[str]], column: int, finder: _Finder) -> list[File]:
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    cells = (row[column] for row in rows)
    first = next(n for n, x in enumerate(cells) if looks_like_photo(x) or finder.anywhere(x))
    titled = [row for row in rows[:first] if sum(map(bool, row)) > 1 or width == 1]
    headings = _headings(titled) if titled else [""] * width
    rows = [row for row in rows[rows.index(headings) + 1 if titled else first :] if row[column]]
    files: dict[str, File] = {}
    for row, label in zip(rows, _labels(path, headings, rows, column), strict=True):
        found = finder.anywhere(row[column]) or [os.path.join(finder.folder, row[column])]
        if found[1:]:
            raise FeatvizError(
                f"'{row[column]}' in '{path}' could be {found[0]} or {found[1]}.",
                "Write each photo's folder before its name.",
            )
        whole = os.path.abspath(found[0])
        if (other := files.setdefault(whole, File("", whole, label)).label) != label:
            raise FeatvizError(
                f"'{path}' labels '{row[column]}' both '{other}' and '{label}'.", "Keep one row."
            )
    # Names are published, so they start where the photos' own folders do.
    there = [name for name in files if os.path.exists(name)]
    root = os.path.commonpath([os.path.dirname(name) for name in there])
    if all(Path(name).is_relative_to(os.path.abspath(finder.folder)) for name in there):
        root = os.path.abspath(finder.folder)
    elif Path(root) in Path.home().parents:
        return [x._replace(name=os.path.basename(x.path)) for x in files.values()]
    return [x._replace(name=Path(os.path.relpath(x.path, root)).as_posix()) for x in files.values()]


def _headings(rows: list[list[str]]) -> list[str]:
    """The row that names the columns. Titles and names of groups may stand above it, with gaps."""
    for row in reversed(rows):
        if any(form.fullmatch(cell.lower()) for form in _LABEL_HEADINGS for cell in row):
            return row
    return max(rows, key=lambda row: sum(map(bool, row[1:])))  # pandas leaves the first empty


def _labels(path: Path, headings: list[str], rows: list[list[str]], files: int) -> list[str | None]:
    others = [x for x in range(len(headings)) if x != files and any(row[x] for row in rows)]
    if headings[files]:  # pandas writes its row numbers under no heading
        others = [x for x in others if headings[x] and not headings[x].startswith("Unnamed")]
    cells = [{x: re.sub(r"^(\d+)\.0$", r"\1", row[x]) for x in others} for row in rows]
    titled = (
        [x for x in others if form.fullmatch(headings[x].lower())] for form in _LABEL_HEADINGS
    )
    chosen = next(filter(None, titled), others)
    if len(chosen) <= 1:
        return [row[chosen[0]] or None if chosen else None for row in cells]
    is_one_hot = all(sorted(row.values()) == ["0"] * (len(row) - 1) + ["1"] for row in cells)
    if is_one_hot and headings[files]:
        return [headings[max(row, key=row.__getitem__)] for row in cells]  # a column for each class
    raise FeatvizError(
        f"can't tell which column of '{path}' holds the labels.",
        f"It has: {', '.join(headings[x] or rows[0][x] for x in chosen)}",
        "Head that one 'label'.",
    )
