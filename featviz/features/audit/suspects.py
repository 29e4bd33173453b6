"""A suspect as Python programs get it: a concept, together with its trial."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from featviz.features.audit.record import Fix, Signs
from featviz.features.audit.trials import Trial
from featviz.features.concepts.analysis import Concept, concepts_of
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.splitting import FittedPhotos, split_sample
from featviz.network.provenance import Provenance

_MEASURED_ON = 8  # of its donors, for the figures that it has as a concept


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Suspect(Concept):
    """A part or a property, as the unit that tells it from all that other classes' photos have."""

    target: int  # type: ignore[assignment]  # the number of its class
    flags: list[str]  # the reasons to look at it. Without any, nothing about it is odd
    affected: list[tuple[str, float]]  # the photos of any class that have it, and how much
    trial: Trial = field(repr=False)

    def __repr__(self) -> str:
        what = f"{self.name} in {self.explanation.target.name}"
        return f"Suspect({what}, flips={self.flips:.0%}, flags={self.flags})"

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def name(self) -> str:
        """A property's plain name, or which concept a part was cut from."""
        return self.trial.candidate.words or f"concept {self.trial.candidate.number}"

    @property
    def signs(self) -> Signs:
        return self.trial.signs

    @property
    def flips(self) -> float:
        """The share of other classes' unseen photos that it turns into its class."""
        return self.signs.flips

    @property
    def fix(self) -> Fix:
        """What removing it gains and costs. It is measured when it is first asked for."""
        return self.trial.fix


def suspect_of(trial: Trial, provenance: Provenance) -> Suspect:
    """The network must be borrowed."""
    finder, number = trial.court.finder, trial.candidate.target
    scan, target, division = finder.scope.scan, finder.scope.target(number), finder.division
    donors = FittedPhotos.of(scan, target, trial.donors.indices[:_MEASURED_ON].tolist())
    split = split_sample(scan, target, donors, trial.term.mixture)
    explanation = Explanation(scan, target, split, trial.term.name, f"in {target.name}")
    (concept,) = concepts_of(explanation, provenance)

    def named(rows: list[int]) -> list[tuple[str, float]]:
        names = map(scan.photos.name, division.indices[rows].tolist())
        return list(zip(names, trial.presence.values[rows].tolist(), strict=True))

    order = trial.presence.values.argsort(descending=True, stable=True)
    own, affected = order[division.labels[order] == number], named(trial.presence.rows().tolist())
    concept = replace(concept, presence=dict(named(own.tolist())), having=len(affected))
    shared: dict[str, Any] = vars(concept) | {"target": number}
    return Suspect(**shared, flags=trial.flags, affected=affected, trial=trial)
