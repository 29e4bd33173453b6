"""A class, a unit or a layer as a few concepts. Each concept is a unit with records of its own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from featviz.errors import plural
from featviz.features.concepts.maps import PhotoMap, colour_of, concept_tint, evidence_tint
from featviz.formats.csv_files import without_rows
from featviz.images.encoding import data_url, encode
from featviz.records.photos import Exemplar
from featviz.records.record import Gone, Record


def without_it(share: float | None, photos: int | None, what: str = "the score") -> str:
    """A concept's figure as a sentence. Old results of an audit don't say on how many photos."""
    if share is None:
        return "Its removal could not be measured."
    percent = round(100 * share)
    change = f"{'falls' if percent > 0 else 'rises'} by {abs(percent)}%"
    where = f" on {plural(photos, 'photo')}" if photos else ""
    return f"Without it, {what} {change if percent else 'stays the same'}{where}."


@dataclass(frozen=True, kw_only=True)
class MeasuredConcept:
    """What was measured of one concept."""

    key: str  # of its own records
    text: str  # that names it on the command line
    number: int  # its place in its mixture
    share: float  # of the score, that goes when it is removed. Old results have an estimate here
    is_look: bool  # it belongs to whole photos, and to no place in them
    checked: int  # on how many photos it was removed
    expected: float | None  # what gradients predict for its share
    ablated: float | None  # its share as it was measured, in old results too
    having: int  # how many photos have it
    photos: list[tuple[str, float]] = field(repr=False)  # the first of those, with their codes
    strongest: list[Exemplar] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    source: str  # the layer that is split
    measure: Literal["margin", "score", "energy"] = "score"  # what the shares are shares of
    score: float | None = None  # the mean of that
    chosen: Literal["class", "strongest", "all"] = "all"  # which photos are the target's
    count: int = 0  # of those
    fitted: int = 0  # in how many of them the concepts were found
    unexplained: float | None = None  # what makes the shares add up to 1
    fit: float | None = None  # the share of the layer's energy that the concepts hold
    concepts: list[MeasuredConcept] = field(default_factory=list)  # the most important first
    maps: list[PhotoMap] = field(default_factory=list)

    def measured(self, concept: MeasuredConcept) -> tuple[float | None, int]:
        """The one figure that is shown of a concept, and on how many photos it was measured."""
        if self.measure == "energy":
            return concept.share, self.fitted
        return concept.ablated, concept.checked

    def in_words(self, concept: MeasuredConcept) -> str:
        what = "the layer's response" if self.measure == "energy" else "the score"
        return without_it(*self.measured(concept), what)

    @property
    def ranked(self) -> list[MeasuredConcept]:
        """Old results are stored in the order of an estimate."""
        return sorted(self.concepts, key=lambda x: -(self.measured(x)[0] or 0))

    @property
    def largest_share(self) -> float | None:
        return self.measured(self.ranked[0])[0] if self.concepts else None

    @property
    def measured_on(self) -> int | None:
        return self.measured(self.ranked[0])[1] if self.concepts else None


class ConceptsRecord(Record):
    """Its picture is a mosaic of its concepts', and `.N.csv` lists the photos of concept N."""

    task = "concepts"
    sortable = ("largest_share",)
    columns = ("source", "count", "score", "largest_share", "measured_on")
    heading, question = "Concepts", "What things does each class consist of?"
    example = "images=PHOTOS"
    note = "Each tile has drawn pictures of the things that one class or unit consists of."

    kind: str = "concepts"
    value: Breakdown
    photo: int = 0  # the index of the one on which it has its `activation`
    outdated: bool = False  # some of its photos have been deleted or replaced

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [*(x.strongest for x in self.value.concepts), self.value.maps]  # type: ignore[list-item]

    def for_scripts(self) -> dict[str, Any]:
        shown = super().for_scripts()
        stored = {x["key"]: x for x in shown["concepts"]}
        shown["concepts"] = [
            stored[x.key] | {"colour": colour_of(x.number), "words": self.value.in_words(x)}
            for x in self.value.ranked
        ]
        for photo in shown["maps"]:
            photo["where"] = data_url(".png", encode(concept_tint(photo["where"])))
            if photo.get("evidence"):
                photo["evidence"] = data_url(".png", encode(evidence_tint(photo["evidence"])))
        return shown

    def captioned_photos(self) -> list[tuple[str, list[Exemplar]]]:
        return [
            (f"Concept {x.number}. {self.value.in_words(x)}", x.strongest)
            for x in self.value.ranked
        ]

    def forget_photos(self, files: dict[str, bytes], gone: Gone, gone_evaluated: Gone) -> None:
        super().forget_photos(files, gone, gone_evaluated)
        for concept in self.value.concepts:
            concept.photos[:] = [pair for pair in concept.photos if not gone(pair[0])]
        files.update({k: without_rows(x, gone) for k, x in files.items() if k.endswith(".csv")})

    def mark_outdated(self) -> None:
        super().mark_outdated()
        self.outdated = True

    @property
    def has_lost_its_photos(self) -> bool:
        return not self.shown_photos
