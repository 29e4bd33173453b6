"""One photo as a map of its concepts. Figures and pages lay the same tints over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor, ImageOps

from featviz.images.figures import captioned
from featviz.records.photos import Exemplar

_COLOURS = (
    *("#e6194b", "#3cb44b", "#4363d8", "#ffe119", "#911eb4", "#42d4f4"),
    *("#f58231", "#f032e6", "#bfef45", "#9a6324", "#000075", "#ffffff"),
)
_FOR, _AGAINST = (230, 40, 30), (30, 100, 240)


@dataclass(frozen=True, kw_only=True)
class PhotoMap(Exemplar):
    """One photo as concepts, on a coarse grid. Its `activation` is the score that is mapped."""

    where: tuple[str, ...]  # the number of each cell's main concept in base 36, or "." for none
    evidence: list[list[float]] | None  # what each cell adds to that score, from -1 to 1
    towards: str | None  # whose score it is
    against: str | None  # the class whose score is taken off it


def colour_of(number: int) -> str:
    """A concept's. After twelve, they repeat."""
    return _COLOURS[number % len(_COLOURS)]


def concept_tint(where: Sequence[str]) -> Image.Image:
    """A pixel for each cell, in the colour of its concept."""
    pixels = np.zeros((len(where), len(where[0]), 4), np.uint8)
    for cell, digit in np.ndenumerate([list(row) for row in where]):
        if digit != ".":
            pixels[cell] = *ImageColor.getrgb(colour_of(int(digit, 36))), 150
    return Image.fromarray(pixels)


def evidence_tint(cells: Sequence[Sequence[float]]) -> Image.Image:
    """A pixel for each cell: red if it is above zero, and blue if it is below."""
    heat = [[(*(_FOR if x > 0 else _AGAINST), 220 * abs(x)) for x in row] for row in cells]
    return Image.fromarray(np.array(heat, np.uint8))


def with_evidence(photo: Image.Image, cells: Sequence[Sequence[float]]) -> Image.Image:
    return _tinted(photo, evidence_tint(cells).resize(photo.size, Image.Resampling.BICUBIC))


def map_figure(
    photo: Image.Image, found: PhotoMap, legend: Sequence[tuple[int, Image.Image]]
) -> Image.Image:
    """The photo, its concepts and its evidence, and then each concept's picture in its colour."""
    photo = ImageOps.contain(photo.convert("RGB"), (224, 224))
    where = concept_tint(found.where).resize(photo.size, Image.Resampling.NEAREST)
    pictures = [photo, _tinted(photo, where)]
    captions = [found.name, "its concepts"]
    if found.evidence:
        pictures.append(with_evidence(photo, found.evidence))
        captions.append(f"red: {found.towards}\nblue: {found.against or 'against it'}")
    pictures.append(Image.new("RGB", (1, 1), "white"))
    for number, picture in legend:
        framed = picture.convert("RGB").resize((144, 144))
        pictures.append(ImageOps.expand(framed, 8, colour_of(number)))
    return captioned(pictures, [*captions, "", *(f"concept {x}" for x, _ in legend)], 4, 224)


def _tinted(photo: Image.Image, tint: Image.Image) -> Image.Image:
    return Image.alpha_composite(ImageOps.grayscale(photo).convert("RGBA"), tint)
