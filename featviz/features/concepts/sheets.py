"""Concepts as figures: each one's picture beside its crops, and one photo as a map."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageOps

from featviz.features.concepts.record import PhotoMap
from featviz.images.figures import captioned

_SIDE, _COLUMNS = 144, 7
# As in gallery/static/concepts.js. After these twelve, they repeat.
_COLOURS = (
    *("#e6194b", "#3cb44b", "#4363d8", "#ffe119", "#911eb4", "#42d4f4"),
    *("#f58231", "#f032e6", "#bfef45", "#9a6324", "#000075", "#ffffff"),
)
_FOR, _AGAINST = (230, 40, 30), (30, 100, 240)
_BLANK = Image.new("RGB", (1, 1), "white")


def rows_of(rows: Sequence[tuple[str, Sequence[Image.Image]]], title: str = "") -> Image.Image:
    """A row for each concept: its caption, under the first of its pictures."""
    padded = [[*pictures, *[_BLANK] * _COLUMNS][:_COLUMNS] for _, pictures in rows]
    captions = [x for caption, _ in rows for x in (caption, *[""] * (_COLUMNS - 1))]
    return captioned([x for row in padded for x in row], captions, _COLUMNS, _SIDE, title)


def map_figure(
    photo: Image.Image, found: PhotoMap, legend: Sequence[tuple[int, Image.Image]]
) -> Image.Image:
    """The photo, its concepts and its evidence, and then each concept's picture in its colour."""
    photo = ImageOps.contain(photo.convert("RGB"), (224, 224))
    where = [
        [(0, 0, 0, 0) if x == "." else _colour(int(x, 36), 150) for x in y] for y in found.where
    ]
    pictures = [photo, _tinted(photo, where, Image.Resampling.NEAREST)]
    captions = [found.name, "its concepts"]
    if found.evidence:
        pictures.append(with_evidence(photo, found.evidence))
        captions.append(f"red: {found.towards}\nblue: {found.against or 'against it'}")
    pictures.append(_BLANK)
    for number, picture in legend:
        framed = picture.convert("RGB").resize((_SIDE, _SIDE))
        pictures.append(ImageOps.expand(framed, 8, _colour(number)))
    return captioned(pictures, [*captions, "", *(f"concept {x}" for x, _ in legend)], 4, 224)


def with_evidence(photo: Image.Image, cells: Sequence[Sequence[float]]) -> Image.Image:
    """The photo in gray, red where its cells are above zero, and blue where they are below."""
    heat = [[(*(_FOR if x > 0 else _AGAINST), 220 * abs(x)) for x in row] for row in cells]
    return _tinted(photo, heat, Image.Resampling.BICUBIC)


def _colour(number: int, *alpha: int) -> tuple[int, ...]:
    return (*ImageColor.getrgb(_COLOURS[number % len(_COLOURS)]), *alpha)


def _tinted(photo: Image.Image, cells: object, resampling: Image.Resampling) -> Image.Image:
    tint = Image.fromarray(np.array(cells, dtype=np.uint8)).resize(photo.size, resampling)
    return Image.alpha_composite(ImageOps.grayscale(photo).convert("RGBA"), tint)
