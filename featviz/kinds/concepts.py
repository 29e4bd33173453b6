"""A class, a unit or a layer as a few concepts. Each concept is a unit with records of its own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from featviz.csv_files import as_cell, decode_table, encode_table
from featviz.kinds.exemplars import Exemplar
from featviz.kinds.record import Record

if TYPE_CHECKING:
    from featviz.store import Run


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was measured of one concept."""

    key: str  # of its own records
    text: str  # that names it on the command line
    number: int  # its place in its mixture
    share: float
    is_look: bool  # it belongs to whole photos, and to no place in them
    checked: int  # on how many photos it was really removed
    expected: float | None  # its share on those
    ablated: float | None  # the share of the score that went there
    having: int  # how many photos have it
    photos: list[tuple[str, float]] = field(repr=False)  # the first of those, with their codes
    strongest: list[Exemplar] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class PhotoMap(Exemplar):
    """One photo as concepts, on a coarse grid. Its `activation` is the score that is mapped."""

    where: tuple[str, ...]  # the number of each cell's main concept in base 36, or "." for none
    evidence: list[list[float]] | None  # what each cell adds to that score, from -1 to 1
    towards: str | None  # whose score it is
    against: str | None  # the class whose score is taken off it


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    source: str  # the layer that is split
    measure: Literal["margin", "score", "energy"] = "score"  # what the shares are shares of
    score: float | None = None  # the mean of that
    chosen: Literal["class", "strongest", "all"] = "all"  # which photos are the target's
    count: int = 0  # of those
    fitted: int = 0  # on how many of them the shares were measured
    unexplained: float | None = None
    fit: float | None = None  # the share of the layer's energy that the concepts hold
    concepts: list[Finding] = field(default_factory=list)  # the most important first
    maps: list[PhotoMap] = field(default_factory=list)


class ConceptsRecord(Record):
    """Its picture is a mosaic of its concepts', and `.N.csv` lists the photos of concept N."""

    task = "concepts"
    sortable = ("unexplained",)
    columns = ("source", "count", "score", "unexplained", "fit")
    heading, question = "Concepts", "What things does each class consist of?"
    example = "images=PHOTOS"
    note = "Each tile has drawn pictures of the things that one class or unit consists of."

    kind: str = "concepts"
    value: Breakdown
    photo: int = 0  # the index of the one on which it has its `activation`

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [*(x.strongest for x in self.value.concepts), self.value.maps]  # type: ignore[list-item]

    def captioned_photos(self) -> list[tuple[str, list[Exemplar]]]:
        return [
            (f"Concept {x.number}, with a share of {x.share:.0%}", x.strongest)
            for x in self.value.concepts
        ]

    def names_other_photos(self, run: Run, present: Collection[str]) -> bool:
        cells = {as_cell(name) for name in present}
        listed = (row[0] for table in self._tables(run).values() for row in table[1:])
        return super().names_other_photos(run, present) or not cells.issuperset(listed)

    def keep_photos(self, run: Run, present: Collection[str]) -> dict[str, bytes]:
        super().keep_photos(run, present)
        for concept in self.value.concepts:
            concept.photos[:] = [pair for pair in concept.photos if pair[0] in present]
        cells, picture = {as_cell(name) for name in present}, run.file(self, ".png")
        tables = {
            suffix: encode_table(table[:1] + [row for row in table[1:] if row[0] in cells])
            for suffix, table in self._tables(run).items()
        }
        return tables | ({".png": picture.read_bytes()} if picture.is_file() else {})

    def _tables(self, run: Run) -> dict[str, list[list[str]]]:
        suffixes = [x for x in self.files if x.endswith(".csv") and run.intact(self)]
        return {suffix: decode_table(run.file(self, suffix).read_bytes()) for suffix in suffixes}
