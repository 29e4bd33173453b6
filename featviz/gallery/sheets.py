"""A layer as one labelled picture, for a paper."""

from __future__ import annotations

import fnmatch
import io
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from featviz.errors import FeatvizError, closest
from featviz.gallery.layers import page_file
from featviz.store import Run, runs_in
from featviz.store.files import write_all

_TILE, _SMALLEST_TILE, _WIDEST_SHEET, _GAP = 224, 32, 8192, 6


def export_sheets(out: Path, patterns: Sequence[str]) -> list[Path]:
    """A sheet for each stored layer that a name, a glob or `all` selects, in every run."""
    sheets, stored = [], []
    for run in runs_in(out):
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns]
        stored += run.filled_layers()
        for layer in run.filled_layers():
            if any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                sheets.append(page_file(run, layer, ".sheet.png"))
                write_all({sheets[-1]: _sheet(run, layer)}, run.scratch)
    if not sheets:
        raise FeatvizError(
            f"'{out}' has no pictures of {', '.join(patterns)}.", closest(patterns[0], stored)
        )
    return sheets


def _sheet(run: Run, layer: str) -> bytes:
    records = [record for record in run.records(layer) if run.intact(record)]
    columns = max(min(len(records), 8), math.ceil(math.sqrt(len(records))), 1)
    tile = max(min(_TILE, _WIDEST_SHEET // columns - _GAP), _SMALLEST_TILE)
    font, heading = ImageFont.load_default(max(tile // 15, 9)), 40
    wide, high = tile + _GAP, tile + max(tile // 15, 9) + 2 * _GAP
    size = columns * wide + _GAP, heading + math.ceil(len(records) / columns) * high
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    title = f"{run.info.model}  /  {layer}  /  {run.info.method}"
    pen.text((_GAP, 10), title, "black", ImageFont.load_default(min(20, 2 * size[0] // len(title))))
    for index, record in enumerate(records):
        left, top = _GAP + index % columns * wide, heading + index // columns * high
        if record.status != "failed":
            with Image.open(run.file(record, ".png")) as file:
                picture = ImageOps.pad(file.convert("RGB"), (tile, tile), color="white")
            sheet.paste(picture, (left, top))
        name = record.channel if record.key.isdigit() else record.title
        status = "" if record.status == "ok" else f"({record.status})"
        caption = " ".join(f"{name} {status} {record.label or ''}".split())
        while pen.textlength(caption, font) > tile:
            caption = caption[:-1]
        pen.text((left, top + tile + 2), caption, "black", font)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
