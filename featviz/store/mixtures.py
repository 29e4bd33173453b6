"""Stored concepts, which a later command names as `concept(NAME,N)`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from featviz.errors import FeatvizError
from featviz.objectives import Objective, Unit
from featviz.objectives.channels import Channels, select
from featviz.objectives.concepts import ConceptCode, found_in
from featviz.objectives.mixture import Mixture
from featviz.store.model_folder import provenance_of
from featviz.store.own_results import Tensors, read_result
from featviz.store.run import runs_in


@dataclass(frozen=True)
class StoredMixture:
    """All that it takes to use one target's concepts again, without the photos."""

    name: str
    layer: str
    label: str | None
    weights: str  # a digest of those of its model
    mixture: Mixture

    def tensors(self) -> Tensors:
        words = json.dumps([self.name, self.layer, self.label, self.weights]).encode()
        return self.mixture.tensors() | {"words": torch.tensor(list(words), dtype=torch.uint8)}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> StoredMixture:
        name, layer, label, weights = json.loads(bytes(tensors["words"].tolist()))
        return cls(name, layer, label, weights, Mixture.from_tensors(tensors))

    def unit(self, number: int) -> Unit:
        return Unit.of(ConceptCode(self.layer, self.name, number, self.mixture), self.label)


def stored_concepts(gallery: Path, name: str, numbers: Channels) -> Objective:
    """These concepts, which only the model of the run that found them accepts."""
    # A run that was given the concepts keeps a copy, which says less of where they come from.
    for run in sorted(runs_in(gallery), key=lambda x: bool(x.info.settings.get("given"))):
        if "words" in (tensors := read_result(run, name) or {}):
            stored = StoredMixture.from_tensors(tensors)
            count = len(stored.mixture.vectors)
            chosen = select(numbers, count, f"the set of concepts {name}", None)
            return found_in(provenance_of(run), [stored.unit(number) for number in chosen])
    raise FeatvizError(
        f"the gallery '{gallery}' has no concepts named {name}, or their file is damaged.",
        "Copy the text from the concept's page, or run its task again.",
        f"If they are in another gallery, add its folder: concept({name},0,FOLDER)",
    )
