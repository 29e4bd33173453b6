"""Small patches that turn photos of other classes into one class."""

from __future__ import annotations

from dataclasses import dataclass, field

from featviz.features.triggers.comparison import Comparison
from featviz.records.photos import Box, Exemplar
from featviz.records.record import Gone, Record


@dataclass(frozen=True)
class Patch:
    kind: str  # "smooth", "detailed" or "fixed" if it was drawn, and "real" if cut from a photo
    flips: float  # the share of the unseen photos that it turns into the class
    lead: float  # the class's mean lead over its best rival on those
    pixels: int | None = None  # how many it covers
    box: Box | None = None  # around a fixed one


@dataclass(frozen=True, kw_only=True)
class TriggerTest:
    tested: int  # on how many unseen photos
    blank: float  # the share of those photos that a gray patch flips
    patches: list[Patch]  # the drawn ones, the best first, and then the real ones
    others: list[tuple[str, float]]  # other classes, with the flips of a patch drawn for each
    sources: list[Exemplar] = field(repr=False)  # where each real one was cut
    hosts: list[Exemplar] = field(repr=False)  # unseen photos, with the box that was pasted over
    alike: float | None = None  # the flips of its own patch that was drawn as those of the others
    comparison: Comparison | None = None

    @property
    def flips(self) -> float:
        return self.patches[0].flips


class TriggersRecord(Record):
    """Its picture is the best patch, and `.N.png` is drawn patch N.

    `.fixed.png` is as large as a photo, and clear but for the fixed one.
    """

    task = "triggers"
    sortable = ("flips",)
    columns = ("flips", "tested", "blank")
    heading, question = "Triggers", "What small patch turns any photo into a class?"
    example = "images=PHOTOS channel=0"
    note = "Each tile is a drawn patch that turns photos of other classes into this one."

    kind: str = "triggers"
    value: TriggerTest
    photo: int  # the index of the one on which the class has its `activation`

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [self.value.sources, self.value.hosts]

    def forget_photos(self, files: dict[str, bytes], gone: Gone, gone_evaluated: Gone) -> None:
        lost = (gone(x.name, x.thumbnail) for x in self.value.sources)
        self.value.patches[:] = [
            x for x in self.value.patches if x.kind != "real" or not next(lost)
        ]
        super().forget_photos(files, gone, gone_evaluated)
