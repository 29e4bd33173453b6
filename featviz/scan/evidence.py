"""What a pass over photos finds out about one unit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from featviz.images.figures import as_html, captioned
from featviz.images.pictures import cropped, to_image

NEAR_DUPLICATE = 0.95  # the correlation from which two channels count as one
_FEWEST_FOR_DUPLICATES = 30  # photos; on fewer, chance alone gives such correlations


@dataclass(frozen=True)
class Exemplar:
    """One photo. Places on it are shares of the model's input, counted from the top left."""

    name: str
    index: int
    activation: float
    at: tuple[float, ...] | None  # where the unit fires most
    box: tuple[float, ...] | None = None  # (top, left, bottom, right) of the region that drives it
    heat: tuple[str, ...] | None = field(default=None, repr=False)  # rows of hex digits, 0 to f


@dataclass(frozen=True)
class Histogram:
    """Bin `i` counts the photos from `start + i * width` up to, but without, the next."""

    start: float
    width: float
    counts: list[int]


@dataclass(frozen=True)
class Band:
    """Some of the `count` photos whose activation lies in one range, drawn at random."""

    low: float
    high: float
    count: int
    photos: list[Exemplar]


@dataclass(frozen=True)
class Exemplars:
    """A unit's strongest and weakest photos, and how it responds to all of them."""

    layer: str
    channel: int | None
    strongest: list[Exemplar]
    weakest: list[Exemplar]
    count: int
    mean: float | None
    std: float | None
    firing_rate: float | None = None  # the share of photos on which it is above zero somewhere
    similar: list[tuple[int, float]] = field(default_factory=list)  # channels, with correlations
    classes: list[tuple[str, float]] = field(default_factory=list)  # subfolders, with their means
    histogram: Histogram | None = field(default=None, repr=False)
    bands: list[Band] = field(default_factory=list, repr=False)  # the highest first
    title: str = field(default="", repr=False)
    # Gives the photos of these indices, as the model saw them.
    load: Callable[[Sequence[int]], Tensor] | None = field(default=None, repr=False, compare=False)

    @property
    def duplicate(self) -> bool:
        """Whether another channel of the layer responds almost alike."""
        alike = bool(self.similar) and self.similar[0][1] >= NEAR_DUPLICATE
        return alike and self.count >= _FEWEST_FOR_DUPLICATES

    def _repr_html_(self) -> str:
        note = f"The strongest of {self.count:,} photos. It fires on {self.firing_rate or 0:.0%}."
        if self.load is None or not self.strongest:
            return as_html(f"{self.layer}, {self.title}", note)
        pairs = zip(self.load([x.index for x in self.strongest]), self.strongest, strict=True)
        crops = (to_image(cropped(picture, photo.box)) for picture, photo in pairs)
        captions = [f"{photo.activation:.3g}\n{photo.name}" for photo in self.strongest]
        return as_html(f"{self.layer}, {self.title}", note, captioned(crops, captions, 8, 112))

    @property
    def photos(self) -> list[Exemplar]:
        return self.strongest + self.weakest + [x for band in self.bands for x in band.photos]
