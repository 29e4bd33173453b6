"""What is amiss in the photos themselves, whatever the model does with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from featviz.features.audit.candidates import Candidate
from featviz.features.audit.properties import PROPERTIES, Property
from featviz.features.audit.record import Difference
from featviz.features.audit.scope import Scope
from featviz.features.audit.trials import Court
from featviz.scan.photo_scan import Tally
from featviz.scan.reducers import State

_TELLS_APART = 1 / 3  # of a class's photos, beyond twice the share of the others


@dataclass(frozen=True)
class DataFaults:
    differences: list[Difference]  # the clearest first
    copies: list[tuple[int, int]]  # the indices of a validation photo and of the one that it copies
    doubtful: list[tuple[int, int]]  # a training photo's index and likelier class, the surest first

    @staticmethod
    def tallies(scope: Scope) -> list[Tally]:
        return []

    @classmethod
    def of(
        cls, court: Court, numbers: Sequence[int], candidates: Sequence[Candidate], evaluated: State
    ) -> DataFaults:
        """`numbers` are the classes that were searched."""
        if not court.finder.scope.is_audit:
            return cls([], [], [])
        found = [x for number in numbers for x in _differences(court, number, candidates)]
        return cls(sorted(found, key=lambda x: 2 * x.elsewhere - x.own), [], [])


def _differences(
    court: Court, number: int, candidates: Sequence[Candidate]
) -> Iterator[Difference]:
    """Where a figure has several explanations, it is named by the one that has fitted best."""
    cuts, names = court.finder.cuts(number), set()
    own = [x for x in candidates if x.target == number and x.row]
    ways = {x.row[:2] for x in own if x.row}
    others = {PROPERTIES[x][:2]: PROPERTIES[x] for x in sorted(cuts, reverse=True)}
    listed: list[Candidate | Property] = [
        *own,
        *(x for way, x in others.items() if way not in ways),
    ]
    for one in listed:
        name, presence = (
            one.name if isinstance(one, Property) else one.words,
            court.presence(number, one),
        )
        if name and name not in names and presence.own - 2 * presence.elsewhere >= _TELLS_APART:
            names.add(name)
            yield Difference(name, number, presence.own, presence.elsewhere)
