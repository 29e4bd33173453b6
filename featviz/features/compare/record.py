"""How one channel differs between two networks."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from featviz.records.photos import Exemplar
from featviz.records.record import Record


@dataclass(frozen=True)
class Change:
    change: float | None  # 1 - its correlation with the same channel there
    match: int | None  # the channel there that responds most alike, if this one varies
    similarity: float | None  # the correlation with that one
    paired: int | None  # the channel there whose picture stands before this one's
    count: int | None = None  # the pictures that it rests on
    chance: float | None = None  # the correlation that some unrelated channel may reach

    @property
    def difference(self) -> float:
        """From the paired channel. Units are ranked by it, for drawing and on pages alike."""
        is_matched = self.similarity is not None and self.paired == self.match
        return 1 - (self.similarity or 0) if is_matched else self.change or 0


class ChangeRecord(Record):
    task = "compare"
    sortable = ("difference", "change", "similarity")
    columns = ("change", "match", "similarity", "paired", "count")
    ranked_by, needs_picture, is_paired = "difference", False, True
    heading, question = "Changes", "What did training change?"
    example = "against=OTHER.pt images=PHOTOS"
    note = "The most changed units come first. Each tile has two drawn pictures: before, and after."
    without_photos = "This was measured on synthetic pictures. Add images= to measure on photos."

    kind: str = "change"
    value: Change
    against: str | None = None  # what pages call the other network
    before: list[Exemplar] = []  # the best photos of the paired channel there
    after: list[Exemplar] = []  # and this channel's

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [self.before, self.after]

    @property
    def remark(self) -> str:
        difference = self.value.difference
        return f"differs by {difference:.2f} (0 is the same, 1 unrelated)" if difference else ""

    @classmethod
    def run_heading(cls, model: str, about: str) -> str:
        against = about.partition("against=")[2].partition(", ")[0]
        return f"Changes from {against} to {model}" if against else f"Changes of {model}"

    def captioned_photos(self) -> list[tuple[str, list[Exemplar]]]:
        return [(f"Its best crops in {self.against}", self.before), ("And here", self.after)]

    @classmethod
    def of(cls, change: Change | None, activation: float, basis: str) -> ChangeRecord:
        """`activation` is the channel's mean on the first picture, by which it is known again."""
        if change is None:
            empty = Change(None, None, None, None)
            reason = "it is NaN or infinite in one of the models"
            return cls(value=empty, activation=None, status="failed", reason=reason, basis=basis)
        return cls(value=change, activation=activation, basis=basis)

    @classmethod
    def headline(cls, records: Sequence[ChangeRecord]) -> str:
        found = [record.value for record in records if record.status != "failed"]
        changes = [x.change for x in found if x.change is not None]
        if changes and not any(changes):
            return "nothing changed" if len(found) == len(records) else "the finite ones unchanged"
        is_apart = any(x.value.paired not in (None, x.channel) for x in records)
        parts = [f"mean change {statistics.mean(changes):.3f}"] if changes and not is_apart else []
        matches = [x.similarity for x in found if x.similarity is not None]
        if matches and (is_apart or not changes):
            parts.append(f"trained apart, with a mean best match of {statistics.mean(matches):.2f}")
        return ", ".join(parts)
