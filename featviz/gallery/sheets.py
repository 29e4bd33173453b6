"""Many units on one sheet: their pictures for a paper, or their scores for a spreadsheet."""

import math
import re
from collections.abc import Sequence

from PIL import Image

from featviz.formats.csv_files import encode_table
from featviz.images.encoding import encode
from featviz.images.figures import captioned
from featviz.records.record import Record
from featviz.store import Run

_TILE, _SMALLEST_TILE, _WIDEST_SHEET, _TALLEST_SHEET = 224, 32, 8000, 50_000
_COLUMNS = ("layer", "channel", "key", "title", "label", "status", "activation", "baseline")
_SCORES = ("robustness", "selectivity", "fragile", "reason", "image", "fires")


def contact_sheet(run: Run, layer: str, records: Sequence[Record]) -> bytes:
    records = [record for record in records if run.intact(record)]
    columns = max(8, math.ceil(math.sqrt(len(records))))
    side = max(min(_TILE, _WIDEST_SHEET // columns), _SMALLEST_TILE)
    blank = Image.new("RGB", (1, 1), "white")
    pictures = (Image.open(run.file(x, ".png")) if ".png" in x.files else blank for x in records)
    title = f"{run.info.model_title}  /  {layer}  /  {run.info.title}"
    return encode(captioned(pictures, [_caption(x) for x in records], columns, side, title))


def table_sheet(title: str, columns: Sequence[tuple[Run, list[str], list[Record]]]) -> bytes:
    """Units down and runs across. Each column is a run, its heads, and its records of one layer."""
    own = [{x.key: x for x in records} for *_, records in columns]
    drawn = [{x.key: run.file(x, ".png") for x in y if ".png" in x.files} for run, _, y in columns]
    rows = sorted({x.key: x for *_, y in columns for x in y}.values(), key=lambda x: x.order)
    side = max(min(_TILE, _TALLEST_SHEET // len(rows), _WIDEST_SHEET // len(drawn)), _SMALLEST_TILE)
    blank = Image.new("RGB", (1, 1), "white")
    pictures = (Image.open(x[row.key]) if row.key in x else blank for row in rows for x in drawn)
    captions = [
        "\n".join([_caption(own[n].get(row.key, row)), *heads])
        for row in rows
        for n, (_, heads, _) in enumerate(columns)
    ]
    return encode(captioned(pictures, captions, len(columns), side, title))


def _caption(record: Record) -> str:
    # What sets the members of a series apart stands at the end of their titles.
    title = re.sub(r"(.*), ((frame|variant) \d+ of \d+)", r"\2: \1", record.title)
    name = record.channel if record.key.isdigit() else title
    status = "" if record.status == "ok" else f"({record.status})"
    return " ".join(f"{name} {status} {record.label or ''}".split())


def score_table(stored: Sequence[tuple[Run, Record]], columns: Sequence[str]) -> bytes:
    """A CSV file with a row for each record, and these columns beside those of every kind."""
    names = *_COLUMNS, *_SCORES, *columns

    def row(run: Run, record: Record) -> tuple[object, ...]:
        info = run.info
        origin = info.model_title, info.title, run.path.name, info.method, info.settings.get("seed")
        return *map(record.figure, names), record.flag, *origin

    heading = *names, "flag", "model", "run", "folder", "method", "seed"
    return encode_table([heading, *(row(run, record) for run, record in stored)])
