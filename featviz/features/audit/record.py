"""A classifier's evaluation, and its audit. Each is one record, and has a page of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from featviz.errors import plural
from featviz.features.concepts.record import without_it
from featviz.formats.csv_files import without_rows
from featviz.records.facts import DEPTH, MEASURED, Fact
from featviz.records.photos import Exemplar
from featviz.records.record import Gone, Record

_WORTH_IT = 0.1  # of the photos: the least gain, or loss, that counts as one


@dataclass(frozen=True)
class Signs:
    """What the trial of a suspect has measured."""

    is_look: bool  # it is a property of whole photos, and no part of them
    effect: float = 0  # of giving it, as a share of the way from other classes' photos to its own
    flips: float = 0  # `turned`, as a share of the `hosts`
    own: float = 0  # the share of its class's photos that have it
    elsewhere: float = 0  # and of other classes' photos
    area: float = 1  # the share of a photo that is cut out with it
    turned: int = 0  # into its class, by being given it
    hosts: int = 0  # unseen photos of other classes that the model didn't take for its class
    # Only stored results have these: how alike its crops and its maps are, and where it lies.
    repeats: float | None = None
    chance: float | None = None
    fixed: float | None = None
    centre: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Fix:
    """How many photos the model gets right, before and after a suspect is removed."""

    tested: int = 0  # the evaluated photos, as they are
    before: int = 0
    after: int = 0
    own: int = 0  # those of the suspect's class
    own_before: int = 0
    own_after: int = 0
    hosts: int = 0  # unseen photos of the other classes
    unpasted: int = 0  # before, and without the suspect
    pasted_before: int = 0
    pasted_after: int = 0

    @property
    def gain(self) -> float:
        """As a share of the hosts, when they have the suspect."""
        return (self.pasted_after - self.pasted_before) / max(self.hosts, 1)

    @property
    def cost(self) -> float:
        """As a share of the suspect's own class, or of all photos if that is more."""
        own = (self.own_before - self.own_after) / max(self.own, 1)
        return max(own, (self.before - self.after) / max(self.tested, 1))

    @property
    def verdict(self) -> Literal["helps", "too costly", "too weak"]:
        if self.gain - max(self.cost, 0) >= _WORTH_IT:
            return "helps"
        return "too costly" if self.cost >= _WORTH_IT else "too weak"


@dataclass(frozen=True)
class Difference:
    """A plain property that tells one class's photos from the others'."""

    name: str
    target: int  # the number of that class
    own: float  # the share of its photos that have it
    elsewhere: float  # and of the others


@dataclass(frozen=True, kw_only=True)
class ShownFaults:
    """Of the photos themselves."""

    differences: list[Difference]
    copies: int  # validation photos that nearly copy a training photo
    right_of_rest: int  # how many of the others the model gets right
    pairs: list[tuple[list[Exemplar], list[Exemplar]]]  # some copies, each with its original
    doubtful: int  # training labels
    doubted: list[Exemplar]  # the first of those photos, with the likelier class as their `label`


@dataclass(frozen=True)
class ErrorLink:
    """A concept that goes with errors. The counts are from the photos that confirmed it."""

    target: int  # the number of the concept's class
    concept: int
    # "lures": other classes' photos that have it are taken for its class.
    # "having" and "lacking": its own class's photos are missed when they have it, or lack it.
    kind: str
    errors: int
    photos: int
    other_errors: int
    others: int


@dataclass(frozen=True)
class Confusion:
    label: int
    predicted: int
    count: int
    photos: list[Exemplar]  # the most confident


@dataclass(frozen=True)
class Mistake:
    label: int
    predicted: int
    probabilities: list[tuple[int, float]]  # of the likeliest classes, and of the true one
    photos: list[Exemplar]  # itself, and with its evidence for the wrong class over the right one
    concepts: list[tuple[int, int, float]]  # each one's class and number, and what it adds to that


@dataclass(frozen=True)
class ClassConcept:
    number: int
    key: str
    text: str
    share: float  # old results have an estimate here
    ablated: float | None  # the share of its class's score that goes when it is removed
    having: int
    is_look: bool
    crops: list[Exemplar]
    checked: int | None = None  # on how many photos that was measured

    @property
    def words(self) -> str:
        return without_it(self.ablated, self.checked)


@dataclass(frozen=True)
class ClassConcepts:
    number: int
    count: int  # of its photos
    unexplained: float
    concepts: list[ClassConcept]

    @property
    def ranked(self) -> list[ClassConcept]:
        """Old results are stored in the order of an estimate."""
        return sorted(self.concepts, key=lambda x: -(x.ablated or 0))


@dataclass(frozen=True, kw_only=True)
class ShownSuspect:
    target: int
    name: str | None = None  # of a property
    concepts: list[int]  # those of its class that it stands for
    key: str
    text: str
    flags: list[str]
    signs: Signs
    having: int
    crops: list[Exemplar]
    wholes: list[Exemplar]  # the photos of the first crops
    pasted: list[Exemplar]  # hosts with it. Each `label` is the model's answer
    plain: list[Exemplar] = field(default_factory=list)  # the same without it
    fix: Fix  # empty unless it is flagged
    command: str | None  # that applies the fix, if that helps


@dataclass(frozen=True, kw_only=True)
class Findings:
    count: int
    accuracy: float
    interval: tuple[float, float]
    photos: str  # what pages call those that were evaluated
    found_in: str | None  # and those in which concepts were found, if they are others
    names: list[str]  # of the classes
    recalls: list[tuple[int, int, int]]  # a class, its right photos and all; the weakest first
    matrix: list[int]  # the classes that the confusion matrix shows
    cells: list[Confusion]  # those of the matrix, and the largest outside it
    mistakes: list[Mistake]  # the most confident
    source: str | None  # the layer that is split
    classes: list[ClassConcepts]
    links: list[ErrorLink]
    notes: list[str]
    tried: int | None = None  # how many parts and properties were, in an audit
    searched: int | None = None  # in how many classes
    faults: ShownFaults | None = None
    unedited: list[tuple[int, int]] | None = None  # each class's right photos before a removal
    suspects: list[ShownSuspect] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # how many photos aren't counted, and why
    scale: str | None = None  # on which the deep images of both sets were read

    def units(self, *, with_properties: bool) -> list[tuple[str, int]]:
        """The mixture and the number of each suspect, and then of each concept."""
        suspects = (x.text for x in self.suspects if with_properties or not x.name)
        concepts = (x.text for own in self.classes for x in own.concepts)
        texts = " ".join([*suspects, *concepts])
        return [(name, int(number)) for name, number in re.findall(r"\((\w+),(\d+)\)", texts)]

    @property
    def facts(self) -> dict[str, Fact]:
        return {DEPTH: Fact(self.scale, MEASURED)} if self.scale else {}

    @property
    def unedited_accuracy(self) -> float:
        return sum(right for _, right in self.unedited or ()) / self.count

    @property
    def flagged(self) -> int:
        return sum(bool(x.flags) for x in self.suspects)


class EvaluationRecord(Record):
    """`.csv` has each photo's prediction, and `.N.csv` the photos that have suspect N.

    An audit also has `.copies.csv` and `.doubtful.csv`.
    """

    task = "evaluate"
    sortable = ("accuracy",)
    columns: ClassVar[tuple[str, ...]] = ("count", "accuracy")
    heading, question = "Evaluation", "Where is my classifier wrong?"
    example = "images=PHOTOS"
    needs_picture, has_own_page, page_template = False, True, "audit/findings.html"

    kind: str = "evaluation"
    value: Findings
    photo: int  # the index of the one on which the first class has the `activation`

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        found = self.value
        return [
            *(photos for x in found.suspects for photos in (x.crops, x.wholes)),
            *self.evaluated_lists,
            *(x.crops for own in found.classes for x in own.concepts),
            *([found.faults.doubted, *(x for _, x in found.faults.pairs)] if found.faults else []),
        ]

    @property
    def evaluated_lists(self) -> list[list[Exemplar]]:
        """Those of its `photo_lists` that come from the validation photos, if it has any."""
        found = self.value
        return [
            *(photos for x in found.suspects for photos in (x.pasted, x.plain)),
            *(x.photos for x in found.mistakes),
            *(x.photos for x in found.cells),
            *(x for x, _ in (found.faults.pairs if found.faults else [])),
        ]

    def forget_photos(self, files: dict[str, bytes], gone: Gone, gone_evaluated: Gone) -> None:
        found, shown = self.value, len(self.shown_photos)
        for suspect in found.suspects:
            if any(gone(x.name, x.thumbnail) for x in suspect.crops):
                suspect.pasted.clear()  # they hold pieces of those photos
        for listed in self.photo_lists:
            is_gone = gone_evaluated if any(listed is x for x in self.evaluated_lists) else gone
            listed[:] = [x for x in listed if not is_gone(x.name, x.thumbnail)]
        found.mistakes[:] = [x for x in found.mistakes if x.photos]
        for suffix in [x for x in files if x.endswith(".csv")]:
            is_evaluated = suffix in (".csv", ".copies.csv")
            files[suffix] = without_rows(files[suffix], gone_evaluated if is_evaluated else gone)
            if suffix == ".copies.csv":
                files[suffix] = without_rows(files[suffix], gone, column=1)
        if len(self.shown_photos) < shown:
            files.pop(".png", None)

    def linked_units(self) -> list[tuple[str, str]]:
        found = self.value
        keys = [x.key for own in found.classes for x in own.concepts]
        keys += [x.key for x in found.suspects]
        return [(found.source, key) for key in keys if found.source]

    def removed_in(self, other: Record) -> list[ShownSuspect]:
        """Those of its suspects without which the other evaluates the model."""
        is_edited = isinstance(other, EvaluationRecord) and other.value.unedited
        return [x for x in self.value.suspects if is_edited and x.text in (other.command or "")]

    def is_related(self, other: Record) -> bool:
        is_its_audit = isinstance(other, EvaluationRecord) and other.removed_in(self)
        return bool(is_its_audit or self.removed_in(other))

    def mark_outdated(self) -> None:
        super().mark_outdated()
        note = "Some photos have been deleted or replaced since these figures were measured."
        self.value.notes[:] = dict.fromkeys([note, *self.value.notes])

    @classmethod
    def headline(cls, records: Sequence[EvaluationRecord]) -> str:
        found = records[0].value if records else None
        if found is None:
            return ""
        said = f"The model gets {found.accuracy:.1%} of {found.count:,} photos right"
        if found.unedited:
            said += f", against {found.unedited_accuracy:.1%} before the removal"
        if found.flagged:
            said += f", with {plural(found.flagged, 'suspect')} to look at"
        if found.left_out:
            said += f". That leaves out {' and '.join(found.left_out)}"
        return said


class AuditRecord(EvaluationRecord):
    task = "audit"
    columns = ("count", "accuracy", "flagged")
    heading, question = "Audit", "Does it rely on a shortcut, and can I switch that off?"

    kind: str = "audit"
