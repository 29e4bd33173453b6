"""What a pass over photos finds out about one unit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import FiniteFloat

from featviz.kinds.record import Record, SearchText

NEAR_DUPLICATE = 0.95  # the correlation from which two channels count as one
# On fewer photos, chance alone makes a unit look silent, dead, or a duplicate of another.
FEWEST_FOR_A_VERDICT = 30
_SEARCHED_PHOTOS = 8


class Box(NamedTuple):
    """A part of a picture as the model sees it, in shares of its height and width.

    This is not Pillow's order, which starts with the left edge.
    """

    top: float
    left: float
    bottom: float
    right: float


@dataclass(frozen=True)
class Exemplar:
    """One photo. Places on it are shares of the model's input, counted from the top left."""

    name: str
    index: int
    activation: float
    at: tuple[float, ...] | None  # where the unit fires most
    box: Box | None = None  # the region that drives it
    heat: tuple[str, ...] | None = field(default=None, repr=False)  # rows of hex digits, 0 to f
    label: str | None = None  # the photo's class
    thumbnail: str = field(default="", repr=False, compare=False)  # its file, once it is stored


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


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A unit's strongest and weakest photos, and how it responds to all `count` of them."""

    strongest: list[Exemplar]
    weakest: list[Exemplar]
    count: int
    mean: float | None
    std: float | None
    firing_rate: float | None = None  # the share of photos on which it is above zero somewhere
    similar: list[tuple[int, float]] = field(default_factory=list)  # channels, with correlations
    channels: list[tuple[int, float]] = field(default_factory=list)  # the main ones of a direction
    chance: float | None = None  # the correlation that some unrelated channel may reach
    classes: list[tuple[str, float]] = field(default_factory=list)  # with the unit's mean on each
    class_sizes: list[int] = field(default_factory=list, repr=False)  # the photos behind those
    histogram: Histogram | None = field(default=None, repr=False)
    bands: list[Band] = field(default_factory=list, repr=False)  # the highest first

    @property
    def duplicate(self) -> bool:
        """Whether another channel of the layer responds almost alike."""
        return (self.similarity or 0) >= NEAR_DUPLICATE and self.count >= FEWEST_FOR_A_VERDICT

    @property
    def most_similar(self) -> int | None:
        return self.similar[0][0] if self.similar else None

    @property
    def similarity(self) -> float | None:
        return self.similar[0][1] if self.similar else None

    @property
    def top_class(self) -> str | None:
        return self.classes[0][0] if self.classes else None

    @property
    def photos(self) -> list[Exemplar]:
        return self.strongest + self.weakest + [x for band in self.bands for x in band.photos]


class ExemplarsRecord(Record):
    task = "exemplars"
    sortable = ("activation", "mean", "firing_rate", "similarity")
    columns = ("count", "mean", "std", "firing_rate", "most_similar", "similarity", "top_class")
    heading, question = "Real photos", "Which of my photos drive each unit?"
    example = "images=PHOTOS layer=LAYER"
    note = "Each tile is the crop of a real photo that drives one unit most."

    kind: str = "exemplars"
    value: Evidence
    minimum: FiniteFloat | None
    duplicate: bool = False
    source: str  # what pages call the photos
    listing: str | None = None  # a digest of their files, by which they are known again

    @classmethod
    def of(cls, found: Evidence, source: str) -> ExemplarsRecord:
        best, worst = (x[0].activation if x else None for x in (found.strongest, found.weakest))
        record = cls(
            value=found, activation=best, minimum=worst, duplicate=found.duplicate, source=source
        )
        if not found.count:
            record.status, record.reason = "failed", "it is never finite"
        elif found.count >= FEWEST_FOR_A_VERDICT and best == worst:
            record.status, record.reason = "dead", f"none of {found.count:,} photos changes it"
        return record

    @property
    def doubt(self) -> str | None:
        is_silent = self.value.firing_rate == 0 and self.value.count >= FEWEST_FOR_A_VERDICT
        return "silent" if is_silent else "duplicate" if self.duplicate else None

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [self.value.strongest, self.value.weakest, *(x.photos for x in self.value.bands)]

    def captioned_photos(self) -> list[tuple[str, list[Exemplar]]]:
        return [
            (f"The crops that drive it most, of {self.value.count:,} photos", self.value.strongest)
        ]

    def search_texts(self) -> list[SearchText]:
        ranked = enumerate(self.value.strongest[:_SEARCHED_PHOTOS])
        return [SearchText(x.name, 0.1 / 2**rank, "photo", x.thumbnail) for rank, x in ranked]
