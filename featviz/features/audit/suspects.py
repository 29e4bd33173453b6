"""Suspects: the concepts of all classes by how odd they are, and what removing each does."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from featviz.features.audit.flags import flags, oddness
from featviz.features.audit.record import Fix, Signs
from featviz.features.audit.study import NamedTrial, Study
from featviz.features.concepts.analysis import Concept, concepts_of
from featviz.features.concepts.explanation import least_code
from featviz.network.provenance import Provenance
from featviz.objectives import Unit
from featviz.objectives.concepts import ConceptCode, found_in
from featviz.objectives.removal import without
from featviz.records.photos import Exemplar
from featviz.scan.census import shuffled_rows
from featviz.scan.hosts import Hosts
from featviz.scan.predictions import class_scores

_AS_THEY_ARE, _PASTED = 128, 48  # unseen photos on which a fix is tested
_CROPS = 6
_USUAL = 0.95  # an affected photo has more of a suspect than this share of other classes' photos


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Suspect(Concept):
    """A concept, as a unit that tells it from all that the other classes' photos have."""

    target: int  # type: ignore[assignment]  # the number of its class
    flags: list[str]  # the reasons to look at it. Without any, nothing about it is odd
    signs: Signs
    affected: list[tuple[str, float]]  # the class's photos that have it, with their codes
    concepts: list[int]  # the numbers of the class's concepts that it stands for
    tried: NamedTrial = field(repr=False)
    study: Study = field(repr=False)

    def __repr__(self) -> str:
        name = self.explanation.target.name
        return (
            f"Suspect(concept {self.number} of {name}, flips={self.flips:.0%}, flags={self.flags})"
        )

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def flips(self) -> float:
        """The share of other classes' photos that pasting it turns into its class."""
        return self.signs.flips

    @functools.cached_property
    def fix(self) -> Fix:
        """What removing it does, on photos that took no part in finding it."""
        study, labels = self.study, self.study.evaluation.found.labels
        with study.net.borrow():
            term = ConceptCode(self.layer, self.tried.name, self.tried.column, self.tried.mixture)
            edited = without(study.net, [term], study.net.shape[1:])

            def right(pictures: Tensor, rows: Tensor, *, is_edited: bool) -> int:
                net = edited if is_edited else None
                scores = class_scores(study.scan, study.classes, pictures, net)
                return int((scores.argmax(1) == labels[rows]).sum())

            rows = self._unseen(study.unseen, _AS_THEY_ARE)
            hosts, pasted = self.pasted(_PASTED)
            if not len(hosts):
                return Fix()
            return Fix(
                tested=len(rows),
                before=int((~study.evaluation.wrong[rows]).sum()),
                after=right(self._hosts(rows).pictures, rows, is_edited=True),
                hosts=len(hosts),
                unpasted=int((~study.evaluation.wrong[hosts]).sum()),
                pasted_before=right(pasted, hosts, is_edited=False),
                pasted_after=right(pasted, hosts, is_edited=True),
            )

    def pasted(self, most: int) -> tuple[Tensor, Tensor]:
        """Some unseen photos of other classes: their rows, and their pictures with it pasted on."""
        study, trial = self.study, self.tried.trial
        rows = self._unseen(study.unseen & (study.evaluation.found.labels != self.target), most)
        if not len(rows):
            return rows, torch.zeros(0)
        return rows, trial.pasted(
            study.scan.photos.pictures(trial.donors.tolist()), self._hosts(rows)
        )

    def _unseen(self, chosen: Tensor, most: int) -> Tensor:
        return shuffled_rows(self.study.evaluation.found.prints, chosen)[:most]

    def _hosts(self, rows: Tensor) -> Hosts:
        evaluation = self.study.evaluation
        return Hosts.of(evaluation.scan.photos, evaluation.found.indices[rows])


def suspects_in(study: Study, provenance: Provenance) -> list[Suspect]:
    """The oddest first. A concept that lies where a flagged one does counts as part of that."""
    found = []
    for own in study.studied:
        concepts, taken = (
            {x.number: x for x in concepts_of(own.explanation, provenance)},
            set[int](),
        )
        for tried in sorted(own.tried, key=lambda x: -oddness(x.trial.signs)):
            trial = tried.trial
            if trial.number not in taken:
                reasons = flags(trial.signs, own.explanation.target.name)
                numbers = [trial.number, *(x for x in trial.covers if reasons and x not in taken)]
                taken.update(numbers)
                found.append(
                    _suspect(study, provenance, concepts[trial.number], tried, reasons, numbers)
                )
    return sorted(found, key=lambda x: -oddness(x.signs))


def _suspect(
    study: Study,
    provenance: Provenance,
    concept: Concept,
    tried: NamedTrial,
    reasons: list[str],
    numbers: list[int],
) -> Suspect:
    explanation, trial, photos = concept.explanation, tried.trial, study.scan.photos
    unit = Unit.of(
        ConceptCode(concept.layer, tried.name, tried.column, tried.mixture), explanation.label
    )
    codes = dict(zip(explanation.split.indices.tolist(), tried.presence.tolist(), strict=True))
    presence = {photos.name(x): codes[x] for x in sorted(codes, key=lambda x: -codes[x])}
    # A mere trace never counts, and a photo among its best does, though other classes have it too.
    strong, crops = least_code(tried.presence), []
    least = float(tried.elsewhere.nan_to_num().quantile(_USUAL).clamp(strong / 2, 1.5 * strong))
    affected = [(name, code) for name, code in presence.items() if code > least]
    for index, place in zip(trial.donors[:_CROPS].tolist(), trial.places.tolist(), strict=False):
        at = tuple(place) if trial.detector else None
        box = study.regions.box_around(at) if study.regions and at else None
        crops.append(Exemplar(photos.name(index), index, codes[index], at, box))
    own: dict[str, Any] = {
        "units": found_in(provenance, [unit]).units,
        "key": unit.key,
        "text": f"concept({tried.name},{tried.column})",
        "target": explanation.target.number,
        "vector": tried.mixture.vectors[tried.column].clone(),
        "presence": presence,
        "having": len(affected),
        "photos": affected[: len(concept.photos)],
        "strongest": crops,
    }
    own |= {"flags": reasons, "signs": trial.signs, "affected": affected, "concepts": numbers}
    return Suspect(**vars(concept) | own, tried=tried, study=study)
