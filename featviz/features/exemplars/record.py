"""The record of a unit's real photos.

Its `activation` is the best photo's. `.sample.npy` has the indices of up to 2,048 photos, and the
unit's score on each.
"""

from __future__ import annotations

from pydantic import FiniteFloat

from featviz.records.evidence import FEWEST_FOR_A_VERDICT, Evidence
from featviz.records.photos import Exemplar
from featviz.records.record import Record, SearchText

_SEARCHED_PHOTOS = 8


class ExemplarsRecord(Record):
    task, has_cover = "exemplars", True
    role, has_own_picture = "photos", False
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
