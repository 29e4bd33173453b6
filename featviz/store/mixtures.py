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
from featviz.store.own_results import Tensors, results_named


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
    def find(cls, gallery: Path, name: str) -> StoredMixture:
        for tensors in results_named(gallery, ("concepts", "evaluate", "audit"), name):
            own, layer, label, weights = json.loads(bytes(tensors["words"].tolist()))
            return cls(own, layer, label, weights, Mixture.from_tensors(tensors))
        raise FeatvizError(
            f"the gallery '{gallery}' has no concepts named {name}, or their file is damaged.",
            "Copy the text from the concept's page, or run its task again.",
            f"If they are in another gallery, add its folder: concept({name},0,FOLDER)",
        )

    def objective(self, numbers: Channels) -> Objective:
        chosen = select(
            numbers, len(self.mixture.vectors), f"the set of concepts {self.name}", None
        )
        return found_in(self.weights, [self.unit(number) for number in chosen])

    def unit(self, number: int) -> Unit:
        return Unit.of(ConceptCode(self.layer, self.name, number, self.mixture), self.label)
