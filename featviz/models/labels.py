"""Class labels from a folder of classes, or from a text, CSV, JSON or YAML file."""

from __future__ import annotations

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from featviz import limits
from featviz.errors import FeatvizError, brief
from featviz.formats.text_files import read_text
from featviz.formats.yaml_files import read_yaml
from featviz.images.folders import is_hidden
from featviz.network import questions

Numbered = dict[int, str]  # in the order of the file
ORDERS = {
    "numbers": "2 before 10",
    "text": "10 before 2, as ImageFolder sorts folders",
    "lines": "as they stand in the file",
}
_NUMBER_HEADING = re.compile(r"((class|label|category|target)[ _]?)?(index|idx|id|number|no)", re.I)
_NAME_HEADING = re.compile(r"((class|label|category|display)[ _]?)?names?|labels?|class(es)?", re.I)
_NUMBER_FIRST = re.compile(r"(?s)(\d+(?:\.0)?)(?:\s*[,;:]\s*|\s+)(.+)")
_NUMBER_LAST = re.compile(r"(?s)(.*[^\s,;:])(?:\s*[,;:]\s*|\s+)(\d+(?:\.0)?)")
_TABLE_NUMBER_FIRST = re.compile(r"(?s)(\d+) *[,;\t]\s*(\D.*)")
_TABLE_NUMBER_LAST = re.compile(r"(?s)(.*[^\d\s]) *[,;\t]\s*(\d+)")
_BLANK = re.compile(r"\s*(```\w*)?")  # or the fence around text that was pasted from Markdown
# A line, or several where a quoted cell has line breaks in it.
_RECORD = re.compile(r'(?:(?<![^\n,;\t])"(?:[^"]|""){0,1000}"(?![^\n,;\t])|[^\n])+')
_PLURAL = re.compile(r"(ies|es|s|y|e|ren)\b")
_SYNSET = re.compile(r"n\d{8}[\s,;:]+(?=\S)")
_LISTS = ("id2label", "labels", "classes", "names", "categories", "class_to_idx")
_FORMS = (
    "Give one label a line, a table of numbers and names, a JSON list or object, "
    "or the folder that has a subfolder for each class."
)


def read_numbered(source: str | os.PathLike[str]) -> Numbered:
    path = Path(source).expanduser()
    try:
        labels = _from_folder(path) if path.is_dir() else _from_file(path)
    except (RecursionError, MemoryError) as error:  # the second is Python's own parser's
        raise limits.too_deep(f"'{source}'") from error
    except (OSError, ValueError, TypeError, SyntaxError, csv.Error) as error:
        raise FeatvizError(
            f"the labels in '{source}' can't be read ({brief(error)}).", _FORMS
        ) from error
    if not labels:
        raise FeatvizError(f"'{source}' holds no labels.", _FORMS)
    return labels


def in_order(labels: Numbered, classes: int | None, order: str | None = None) -> list[int]:
    """The number in `labels` of each of the model's `classes`.

    Numbers from 0 are the classes' own, as are those that leave gaps, such as COCO's. Any others
    may be the names of folders, which ImageFolder sorts as text, so the `order` must be clear.
    """
    orders = dict(zip(ORDERS, (sorted(labels), sorted(labels, key=str), list(labels)), strict=True))
    numbers = orders["numbers"]
    if order is not None and classes in (None, len(numbers)):
        return orders[order]
    if numbers == list(range(len(numbers))):
        return numbers
    if classes == len(numbers):
        _ask_for_the_order(labels, orders)
        return numbers
    if classes is not None and 0 <= numbers[0] <= numbers[-1] < classes:
        return list(range(classes))
    raise FeatvizError(
        f"the {len(numbers)} labels are numbered {numbers[0]} to {numbers[-1]}"
        + (f", but the model has {classes} classes." if classes else "."),
        f"Number them 0 to {(classes or len(numbers)) - 1}, as the model's outputs are.",
    )


def _ask_for_the_order(labels: Numbered, orders: dict[str, list[int]]) -> None:
    columns = enumerate(zip(*orders.values(), strict=True))
    if differing := [(index, numbers) for index, numbers in columns if len(set(numbers)) > 1]:
        index, numbers = differing[0]
        questions.ask(
            "the labels aren't numbered from 0, so their order is in doubt. Choose one:",
            *(
                f"label_order={order}  ({meaning}: class {index} is '{labels[number]}')"
                for (order, meaning), number in zip(ORDERS.items(), numbers, strict=True)
            ),
        )


def _from_folder(path: Path) -> Numbered:
    """In the order of torchvision's ImageFolder."""
    names = (x for x in os.listdir(path) if os.path.isdir(path / x) and not is_hidden(x))
    return dict(enumerate(sorted(names)))


def _from_file(path: Path) -> Numbered:
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_data(read_yaml(path, all_text=True))
    if path.suffix.lower() == ".json":
        return _from_data(json.loads(read_text(path, limits.MAX_TABLE_BYTES)))
    text = read_text(path)
    _check_count(max(text.count("\n") // 2, text.count(",") // 10))
    if re.match(r"""[{\[]\s*(['"\[{]|\d+\s*:)""", text):  # printed from Python
        return _from_data(ast.literal_eval(text))
    lines = [line.strip(" ") for line in _RECORD.findall(text) if not _BLANK.fullmatch(line)]
    return _from_lines(lines)


def _from_data(content: Any) -> Numbered:
    if isinstance(content, dict):
        for key in _LISTS:
            if isinstance(content.get(key), dict | list):
                return _from_data(content[key])
        names_first = all(isinstance(value, int) for value in content.values())
        names_first |= sum(map(_is_number, content)) <= sum(map(_is_number, content.values()))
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


def _from_lines(lines: list[str]) -> Numbered:
    for delimiter in "\t;,":
        rows = list(
            csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
        )
        if table := _from_table(_without_surroundings(rows)):
            return table
    if max(map(len, lines), default=0) > limits.MAX_LABEL_LENGTH:
        raise ValueError(f"a line is past the limit of {limits.MAX_LABEL_LENGTH:,} letters")
    for pattern, place in ((_NUMBER_FIRST, 1), (_NUMBER_LAST, 2)):
        has_heading = lines and _NUMBER_HEADING.match(lines[0]) and not pattern.match(lines[0])
        matches = [pattern.fullmatch(line) for line in (lines[1:] if has_heading else lines)]
        pairs = [(match[place], match[3 - place]) for match in matches if match]
        # "stage 1, stage 2" and "1 bedroom, 2 bedrooms" are names, and their numbers part of them.
        is_table = all(re.search("[,;:\t]", line) for line in lines)
        names = {name if is_table else _PLURAL.sub("", name) for _, name in pairs}
        if len(names) == len(matches) > 1 and _counts([number for number, _ in pairs]):
            return _numbered((number, _unquoted(name)) for number, name in pairs)
    for pattern, place in ((_TABLE_NUMBER_FIRST, 1), (_TABLE_NUMBER_LAST, 2)):
        rows = [[x[place], _unquoted(x[3 - place])] for x in map(pattern.fullmatch, lines) if x]
        if len(rows) == len(lines) > 1:  # numbers that repeat are counts, and name no class
            repeat = len({number for number, _ in rows}) < len(rows)
            return _numbered(enumerate(name for _, name in rows) if repeat else rows)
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
    has_numbers = any(map(_is_number, headings[:1] + headings[2:]))
    has_heading = (titled or len(rows) > 2) and not has_numbers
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
    return next(csv.reader([text]))[0] if re.fullmatch(r'(?s)".+"', text) else text


def _check_count(count: int) -> None:
    if count > limits.MAX_CLASSES:
        raise ValueError(f"they are past the limit of {limits.MAX_CLASSES:,} classes")


def _numbered(pairs: Iterable[Any]) -> Numbered:
    labels: Numbered = {}
    for cell, name in pairs:
        if not re.fullmatch(r"\s*-?\d+(\.0+)?\s*", str(cell)):
            raise ValueError(f"'{cell}' is no class number, in the entry with '{name}'")
        number = int(float(cell))
        if name is None or isinstance(name, dict):
            raise ValueError(f"class {number} has {'an object for its' if name else 'no'} name")
        _check_count(len(labels) + 1)
        if number in labels:
            raise ValueError(f"two classes have the number {number}")
        text = (", ".join(map(str, name)) if isinstance(name, list) else str(name)).strip()
        labels[number] = text if isinstance(name, list) else _SYNSET.sub("", text, 1)
    return labels
