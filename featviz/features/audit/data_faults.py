"""What is amiss in the photos themselves, whatever the model does with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from featviz.features.audit.candidates import Candidate
from featviz.features.audit.copies import near_copies
from featviz.features.audit.doubtful import doubtful_labels
from featviz.features.audit.likeness import LikenessTally, blocks_in
from featviz.features.audit.properties import PROPERTIES, Property
from featviz.features.audit.record import Difference
from featviz.features.audit.scope import Scope
from featviz.features.audit.trials import Court, Presence
from featviz.scan.photo_scan import Tally
from featviz.scan.reducers import State


@dataclass(frozen=True)
class DataFaults:
    differences: list[Difference]  # the clearest first
    copies: list[tuple[int, int]]  # the indices of a validation photo and of the one that it copies
    doubtful: list[tuple[int, int]]  # a training photo's index and likelier class, the surest first

    @staticmethod
    def tallies(scope: Scope) -> list[Tally]:
        """What the passes over the training and the validation photos must keep."""
        if not scope.is_audit:
            return []
        return [LikenessTally.of(scope.scan.net, has_thumbnails=scope.validation is not None)]

    @classmethod
    def of(
        cls, court: Court, numbers: Sequence[int], candidates: Sequence[Candidate], evaluated: State
    ) -> DataFaults:
        """`numbers` are the classes that were searched."""
        if not court.finder.scope.is_audit:
            return cls([], [], [])
        scope, division = court.finder.scope, court.finder.division
        doubtful = doubtful_labels(blocks_in(court.read), division.labels)
        return cls(
            _differences(court, numbers, candidates),
            near_copies(evaluated, court.read) if scope.validation else [],
            [(int(division.indices[row]), likelier) for row, likelier in doubtful],
        )


def _differences(
    court: Court, numbers: Sequence[int], candidates: Sequence[Candidate]
) -> list[Difference]:
    """Of two classes, one has what the other lacks, and only the one that stands out is told."""
    told: dict[object, tuple[float, Difference]] = {}
    for number in numbers:
        for row, presence in _properties_of(court, number, candidates):
            key = row.figure if court.finder.division.classes == 2 else (row.figure, number)
            if presence.clarity >= 1 and (key not in told or presence.separation > told[key][0]):
                difference = Difference(row.name, number, presence.own, presence.elsewhere)
                told[key] = presence.separation, difference
    clearest = sorted((x for _, x in told.values()), key=lambda x: 2 * x.elsewhere - x.own)
    by_name: dict[tuple[int, str], Difference] = {}
    for one in clearest:
        by_name.setdefault((one.target, one.name), one)
    return list(by_name.values())


def _properties_of(
    court: Court, number: int, candidates: Sequence[Candidate]
) -> Iterator[tuple[Property, Presence]]:
    """Where a figure has several explanations, it is named by the one that has fitted best."""
    ways = set()
    for one in candidates:
        if one.target == number and one.row:
            ways.add((one.row.figure, one.row.sign))
            yield one.row, court.presence(number, one)
    for row in (PROPERTIES[x] for x in court.finder.cuts(number)):
        if (row.figure, row.sign) not in ways:
            ways.add((row.figure, row.sign))
            yield row, court.presence(number, row)
