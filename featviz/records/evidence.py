"""What a pass over photos finds out about one unit."""

from __future__ import annotations

from dataclasses import dataclass, field

from featviz.records.photos import Exemplar

NEAR_DUPLICATE = 0.95  # the correlation from which two channels count as one
# On fewer photos, chance alone makes a unit look silent, dead, or a duplicate of another.
FEWEST_FOR_A_VERDICT = 30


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
