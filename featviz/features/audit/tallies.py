"""What an evaluation or an audit keeps of each photo."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from featviz.features.audit.candidates import Candidate
from featviz.features.audit.detectors import strongest_reading
from featviz.features.audit.measures import edges, measured
from featviz.features.audit.scope import Scope
from featviz.images.photo_set import PhotoSet
from featviz.objectives.mixture import Mixture
from featviz.objectives.terms import as_rows
from featviz.scan.census import Census
from featviz.scan.photo_scan import Batch
from featviz.scan.predictions import ClassTally
from featviz.scan.reducers import State

FIGURE = "figure "  # starts the names of the plain figures in a state


class FiguresTally(Census):
    """A census with each photo's plain figures. It needs no pass through the model."""

    def read(self, batch: Batch) -> State:
        figures = measured(batch.pictures)
        return super().read(batch) | {FIGURE + name: x for name, x in figures.items()}


@dataclass(frozen=True)
class PresenceTally(ClassTally):
    """It adds how much each photo has of some concepts and candidates.

    Each photo is read for the concepts of its `own` class alone, and for a bounded number of
    `others`, so the time doesn't grow with the number of classes.
    """

    scope: Scope
    photos: PhotoSet
    own: dict[int, Mixture]
    others: dict[int, Mixture]
    candidates: dict[str, Candidate]  # parts and marks

    @property
    def layers(self) -> list[str]:
        return [*super().layers, *([self.scope.source.name] if self.scope.source else [])]

    def read(self, batch: Batch) -> State:
        found = super().read(batch)
        if self.scope.source is None:
            return found
        values = as_rows(batch.activations[self.scope.source.name]).float().contiguous()
        labels = self.classes.labels_of(self.photos, found["classes"])
        presence = found["presence"] = torch.zeros(len(labels), self.scope.count)
        peaks = found["peaks"] = presence.long()
        for number in self.own.keys() & set(labels.tolist()):
            rows, mixture = (labels == number).nonzero()[:, 0], self.own[number].to(values.device)
            codes, places = mixture.codes(values[rows.to(values.device)]).max(1)
            presence[rows, : codes.shape[1]] = codes.cpu()
            peaks[rows, : codes.shape[1]] = places.cpu()
        for number, mixture in self.others.items():
            found[f"class {number}"] = mixture.to(values.device).codes(values).amax(1).cpu()
        steps = None
        for name, one in self.candidates.items():
            if one.is_part:
                found[name] = strongest_reading(one.mixture.to(values.device), values).cpu()
            else:
                steps = edges(batch.pictures).flatten(1) if steps is None else steps
                found[name] = steps @ one.mark.flatten()
        return found
