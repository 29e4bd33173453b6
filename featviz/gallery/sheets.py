"""A layer as one labelled picture, for a paper."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from featviz.images.fonts import legible
from featviz.store import Record, Run
from featviz.store.records import CellRecord

_TILE, _SMALLEST_TILE, _WIDEST_SHEET, _GAP = 224, 32, 8192, 6


def contact_sheet(run: Run, layer: str, records: Sequence[Record]) -> bytes:
    records = [record for record in records if run.intact(record)]
    columns = max(min(len(records), 8), math.ceil(math.sqrt(len(records))), 1)
    tile = max(min(_TILE, _WIDEST_SHEET // columns - _GAP), _SMALLEST_TILE)
    heading = 40
    wide, high = tile + _GAP, tile + max(tile // 15, 9) + 2 * _GAP
    size = columns * wide + _GAP, heading + math.ceil(len(records) / columns) * high
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    title = f"{run.info.model_title}  /  {layer}  /  {run.info.title}"
    title, font = legible(title, min(20, max(int(1.6 * size[0]) // len(title), 1)))
    pen.text((_GAP, 10), title, "black", font)
    for index, record in enumerate(records):
        left, top = _GAP + index % columns * wide, heading + index // columns * high
        if ".png" in record.files:
            with Image.open(run.file(record, ".png")) as file:
                picture = ImageOps.pad(file.convert("RGB"), (tile, tile), color="white")
            sheet.paste(picture, (left, top))
        # What sets the members of a series apart stands at the end of their titles.
        name = (
            record.channel
            if record.key.isdigit()
            else re.sub(r"(.*), ((frame|variant) \d+ of \d+)", r"\2: \1", record.title)
        )
        status = "" if record.status == "ok" else f"({record.status})"
        caption = " ".join(f"{name} {status} {record.label or ''}".split())
        caption, font = legible(caption, max(tile // 15, 9))
        while pen.textlength(caption, font) > tile:
            caption = caption[:-1]
        pen.text((left, top + tile + 2), caption, "black", font)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def atlas_sheet(run: Run, records: Sequence[Record]) -> bytes:
    """An atlas's cells side by side, without captions."""
    cells = [x for x in records if isinstance(x, CellRecord) and x.files and run.intact(x)]
    grid, sheet = int(run.info.settings["grid"]), Image.new("RGB", (1, 1))
    for cell in cells:
        with Image.open(run.file(cell, ".png")) as file:
            if cell is cells[0]:
                sheet = Image.new(
                    "RGB", (grid * (file.width + 1), grid * (file.height + 1)), "white"
                )
            sheet.paste(file, (cell.column * (file.width + 1), cell.row * (file.height + 1)))
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
