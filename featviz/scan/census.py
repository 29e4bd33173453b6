"""A tally that keeps a few numbers of every photo."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.objectives import Unit
from featviz.objectives.scorer import scores_of
from featviz.scan.photo_scan import Batch
from featviz.scan.reducers import State, States


@dataclass(frozen=True)
class Census:
    """Each photo's index and class, a checksum of its pixels, and these units' scores."""

    units: Sequence[Unit]

    @property
    def layers(self) -> list[str]:
        return [term.layer for unit in self.units for term in unit.terms]

    def read(self, batch: Batch) -> State:
        prints = [zlib.crc32(x.contiguous().numpy().data) for x in batch.pictures]
        scores = [scores_of(unit, batch.activations).float() for unit in self.units]
        return {
            "indices": torch.tensor(batch.indices),
            "classes": torch.tensor(batch.classes),
            "prints": torch.tensor(prints),
            "scores": torch.stack(scores, 1).cpu() if scores else torch.zeros(len(prints), 0),
        }

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        parts = [*old.values(), *batches]
        return {"photos": {name: torch.cat([x[name] for x in parts]) for name in batches[0]}}


def shuffled_rows(prints: Tensor, chosen: Tensor) -> Tensor:
    """The chosen rows in an order that follows their pixels alone, and without exact copies."""
    rows = chosen.nonzero()[:, 0]
    rows = rows[prints[rows].argsort(stable=True)]
    return rows[prints[rows].diff(prepend=torch.tensor([-1])) != 0]
