"""Class labels from a folder of classes, or from a text, CSV, JSON or YAML file."""

from __future__ import annotations

import ast
import csv
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from featviz.errors import FeatvizError, brief, warn

Numbered = dict[int, str]
_NUMBER_HEADING = re.compile(r"((class|label|category|target)[ _]?)?(index|idx|id|number|no)", re.I)
_NAME_HEADING = re.compile(r"((class|label|category|display)[ _]?)?names?|labels?|class(es)?", re.I)
_NUMBER_FIRST = re.compile(r"(\d+(?:\.0)?)\s*[\s,;:]\s*(.+)")
_NUMBER_LAST = re.compile(r"(.+?)\s*[\s,;:]\s*(\d+(?:\.0)?)")
_BLANK = re.compile(r"\s*(```\w*)?")  # or the fence around text that was pasted from Markdown
_SYNSET = re.compile(r"n\d{8}[\s,;:]+(?=\S)")
_LISTS = ("id2label", "labels", "classes", "names", "categories", "class_to_idx")
_FORMS = (
    "Give one label a line, a table of numbers and names, a JSON list or object, "
    "or the folder that has a subfolder for each class."
)


def read_labels(source: str | os.PathLike[str]) -> list[str]:
    """The labels of a source that numbers its classes from 0, or not at all."""
    return in_order(read_numbered(source), None)


def read_numbered(source: str | os.PathLike[str]) -> Numbered:
    path = Path(source).expanduser()
    try:
        labels = _from_folder(path) if path.is_dir() else _from_file(path)
    except (OSError, ValueError, TypeError, SyntaxError, csv.Error, yaml.YAMLError) as error:
        raise FeatvizError(
            f"the labels in '{source}' can't be read ({brief(error)}).", _FORMS
        ) from error
    if not labels:
        raise FeatvizError(f"'{source}' holds no labels.", _FORMS)
    return labels


def in_order(labels: Numbered, classes: int | None) -> list[str]:
    """A label for each class. Numbers with gaps, as COCO's, need the model's count of `classes`."""
    numbers = sorted(labels)
    if numbers == list(range(len(numbers))):
        return [labels[number] for number in numbers]
    if classes == len(numbers):
        first = labels[numbers[0]]
        warn(f"the labels aren't numbered from 0, so they count in order: '{first}' is class 0.")
        return [labels[number] for number in numbers]
    if classes is not None and 0 <= numbers[0] <= numbers[-1] < classes:
        return [labels.get(number, f"class {number}") for number in range(classes)]
    raise FeatvizError(
        f"the {len(numbers)} labels are numbered {numbers[0]} to {numbers[-1]}"
        + (f", but the model has {classes} classes." if classes else "."),
        f"Number them 0 to {(classes or len(numbers)) - 1}, as the model's outputs are.",
    )


def read_text(path: Path) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = (decoded.unicode_markup or "").rstrip("\x1a").strip()
    if "\0" in text:
        raise ValueError("it isn't text")
    return text


def _from_folder(path: Path) -> Numbered:
    """In the order of torchvision's ImageFolder."""
    names = (entry.name for entry in os.scandir(path) if entry.is_dir() and entry.name[0] != ".")
    return dict(enumerate(sorted(names)))


def _from_file(path: Path) -> Numbered:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json":
        return _from_data(json.loads(text))
    if suffix in (".yaml", ".yml"):
        return _from_data(yaml.load(text, yaml.BaseLoader))  # which keeps a class `no` as text
    if re.match(r"""[{\[]\s*(['"\[{]|\d+\s*:)""", text):  # printed from Python
        return _from_data(ast.literal_eval(text))
    lines = [line.strip(" ") for line in text.splitlines() if not _BLANK.fullmatch(line)]
    return _from_lines(lines, path)


def _from_data(content: Any) -> Numbered:
    if isinstance(content, dict):
        for key in _LISTS:
            if isinstance(content.get(key), dict | list):
                return _from_data(content[key])
        names_first = all(isinstance(value, int) for value in content.values())
        names_first |= not all(map(_is_number, content))
        return _numbered(pair[::-1] if names_first else pair for pair in content.items())
    if not isinstance(content, list):
        raise ValueError("it is neither a list nor an object")
    if content and all(isinstance(item, dict) for item in content):
        table = _from_table([list(content[0]), *([x.get(k) for k in content[0]] for x in content)])
        if table is None:
            raise ValueError("its objects have no id and name")
        return table
    is_table = content and all(isinstance(item, list) for item in content)
    return (is_table and _from_table(content)) or _numbered(enumerate(content))


def _from_lines(lines: list[str], path: Path) -> Numbered:
    for delimiter in "\t;,":
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if table := _from_table(_without_surroundings(rows)):
            return table
    for pattern, place in ((_NUMBER_FIRST, 1), (_NUMBER_LAST, 2)):
        has_heading = (
            bool(lines) and _NUMBER_HEADING.match(lines[0]) and not pattern.match(lines[0])
        )
        matches = [pattern.fullmatch(line) for line in lines[bool(has_heading) :]]
        pairs = [(match[place], match[3 - place]) for match in matches if match]
        names = {name for _, name in pairs}  # "stage 1, stage 2" are names, not numbers
        if len(names) == len(matches) > 1 and _counts([number for number, _ in pairs]):
            return _numbered((number, _unquoted(name)) for number, name in pairs)
    if len(lines) > 1 and all(re.search(r"^\d+[,;\t]|[,;\t]\s*\d+$", line) for line in lines):
        warn(f"the numbers in '{path}' aren't 0, 1, 2 and so on, so its lines count in order.")
    return _numbered(enumerate(map(_unquoted, lines)))


def _without_surroundings(rows: list[list[str]]) -> list[list[str]]:
    """A table without the titles and notes above its headings, and without empty rows."""
    filled = [row for row in rows if any(cell.strip() for cell in row)]
    for start, row in enumerate(filled):
        if all(
            any(x.fullmatch(cell.strip()) for cell in row) for x in (_NUMBER_HEADING, _NAME_HEADING)
        ):
            return filled[start:]
    return filled


def _from_table(rows: list[list[Any]]) -> Numbered | None:
    """The labels, if the rows have a heading for the names or a column that counts the classes."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 2:
        return None
    headings = [str(cell).strip() for cell in rows[0]]
    titled = any(_NUMBER_HEADING.fullmatch(x) or _NAME_HEADING.fullmatch(x) for x in headings)
    has_heading = (titled or len(rows) > 2) and not any(
        map(_is_number, headings[:1] + headings[2:])
    )
    has_heading &= headings[0] == "" or not _is_number(headings[1])
    columns = list(zip(headings, zip(*rows[has_heading:], strict=True), strict=False))
    numbers = [(title, cells) for title, cells in columns if all(map(_is_number, cells))]
    texts = [(title, cells) for title, cells in columns if (title, cells) not in numbers]
    for title, cells in texts:
        if has_heading and _NUMBER_HEADING.fullmatch(title) and any(map(_is_number, cells)):
            other = next(cell for cell in cells if not _is_number(cell))
            raise ValueError(f"the column '{title}' has '{other}' among its class numbers")
    texts = [x for x in texts if not re.fullmatch(r"n\d{8}", str(x[1][0]))] or texts
    named = [cells for title, cells in texts if has_heading and _NAME_HEADING.fullmatch(title)]
    ids = [cells for title, cells in numbers if has_heading and _NUMBER_HEADING.fullmatch(title)]
    # pandas writes its own row numbers first, so a later column that counts is the real one.
    ids = ids[::-1] or [cells for _, cells in numbers[::-1] if _counts(cells)]
    if not texts or not (ids or named):
        return None
    names = named[0] if named else texts[0][1]
    return _numbered(zip(ids[0] if ids else range(len(names)), names, strict=True))


def _is_number(cell: object) -> bool:
    return bool(re.fullmatch(r"\s*\d+(\.0+)?\s*", str(cell)))  # pandas may write 2 as 2.0


def _counts(cells: Iterable[Any]) -> bool:
    """Whether these are all the numbers from 0, or from 1, in any order."""
    numbers = sorted(int(float(cell)) for cell in cells)
    return numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _unquoted(text: str) -> str:
    """Spreadsheets quote a label that has a comma in it."""
    return next(csv.reader([text]))[0] if re.fullmatch(r'".+"', text) else text


def _numbered(pairs: Iterable[Any]) -> Numbered:
    labels: Numbered = {}
    for cell, name in pairs:
        number = int(float(cell)) if _is_number(cell) else int(cell)
        if number in labels:
            raise ValueError(f"two classes have the number {number}")
        text = (", ".join(map(str, name)) if isinstance(name, list) else str(name)).strip()
        labels[number] = text if isinstance(name, list) else _SYNSET.sub("", text, 1)
    return labels
