"""Captioned grids of pictures, and how a list of results shows itself in a notebook."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from PIL import Image, ImageDraw, ImageOps

from featviz.images.encoding import data_url, encode
from featviz.images.fonts import legible

T = TypeVar("T")
_GAP, _TITLE_HEIGHT, _MOST_SHOWN = 6, 40, 16


class Shown(list[T]):
    """A list whose first items show themselves in a notebook."""

    def _repr_html_(self) -> str:
        first: list[Any] = self[:_MOST_SHOWN]
        more = f"<p>and {len(self) - len(first):,} more</p>" if len(self) > len(first) else ""
        return "".join(item._repr_html_() for item in first) + more


def captioned(
    pictures: Iterable[Image.Image],
    captions: Sequence[str],
    columns: int,
    side: int,
    title: str = "",
) -> Image.Image:
    """The pictures in a grid, each at most `side` pixels wide and high, above its caption."""
    columns, size = min(columns, len(captions)) or 1, max(side // 15, 10)
    lines = max((caption.count("\n") + 1 for caption in captions), default=0)
    wide, high = side + _GAP, side + lines * (size + 3) + 2 * _GAP
    start, rows = _TITLE_HEIGHT if title else _GAP, math.ceil(len(captions) / columns)
    sheet = Image.new("RGB", (columns * wide + _GAP, start + rows * high), "white")
    pen = ImageDraw.Draw(sheet)
    if title:
        title, font = legible(title, min(20, max(int(1.6 * sheet.width) // len(title), 1)))
        pen.text((_GAP, 10), title, "black", font)
    for index, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left, top = _GAP + index % columns * wide, start + index // columns * high
        blurs = 2 * max(picture.size) > side  # a tiny picture keeps its pixels as squares
        method = Image.Resampling.BICUBIC if blurs else Image.Resampling.NEAREST
        sheet.paste(
            ImageOps.pad(picture.convert("RGB"), (side, side), method, "white"), (left, top)
        )
        for row, line in enumerate(caption.splitlines()):
            line, font = legible(line, size)
            while pen.textlength(line, font) > side:
                line = line[:-1]
            pen.text((left, top + side + 2 + row * (size + 3)), line, "black", font)
    return sheet


def as_html(heading: str, note: str, picture: Image.Image | None = None) -> str:
    url = picture and data_url(".png", encode(picture))
    image = f'<img src="{url}" alt="{html.escape(heading)}">' if url else ""
    return f"<div><b>{html.escape(heading)}</b><p>{html.escape(note)}</p>{image}</div>"


def bars(values: Sequence[tuple[str, float]]) -> Image.Image:
    """A bar for each named value, to the right if it is above zero."""
    chart = Image.new("RGB", (520, 18 * len(values) + 6), "white")
    most = max(abs(x) for _, x in values) or 1
    pen, middle = ImageDraw.Draw(chart), 370
    for row, (name, value) in enumerate(values):
        top, end = 4 + 18 * row, middle + 140 * (value / most if math.isfinite(value / most) else 0)
        line, font = legible(f"{name}: {value:.3g}", 12)
        pen.text((4, top), line, "black", font)
        pen.rectangle(
            (min(middle, end), top, max(middle, end), top + 13),
            "#4b3fd1" if value > 0 else "#a11a1a",
        )
    return chart
