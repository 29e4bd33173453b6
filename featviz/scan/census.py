"""A tally that keeps a few numbers of every photo."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from featviz.objectives import Unit
from featviz.objectives.scorer import scores_of
from featviz.scan.photo_scan import Batch
from featviz.scan.reducers import State, States


@dataclass(frozen=True)
class Census:
    """Each photo's index, a checksum of its pixels, and these units' scores, `(photos, units)`."""

    units: Sequence[Unit]

    @property
    def layers(self) -> list[str]:
        return [term.layer for unit in self.units for term in unit.terms]

    def read(self, batch: Batch) -> State:
        prints = [zlib.crc32(x.contiguous().numpy().data) for x in batch.pictures]
        scores = [scores_of(unit, batch.activations).float() for unit in self.units]
        return {
            "indices": torch.tensor(batch.indices),
            "prints": torch.tensor(prints),
            "scores": torch.stack(scores, 1).cpu() if scores else torch.zeros(len(prints), 0),
        }

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        parts = [*old.values(), *batches]
        return {"photos": {name: torch.cat([x[name] for x in parts]) for name in batches[0]}}
