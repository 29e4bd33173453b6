"""Photos together with what the model makes of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.features.audit.scope import Scope
from featviz.objectives.scorer import layers_named
from featviz.objectives.terms import as_rows
from featviz.scan.hosts import Hosts


@dataclass(frozen=True, eq=False)
class Seen:
    photos: Hosts
    values: Tensor  # (photos, positions, channels), in the layer that is split
    scores: Tensor  # (photos, classes)
    grid: tuple[int, ...]  # the shape of the positions

    @classmethod
    @torch.no_grad()
    def of(cls, scope: Scope, photos: Hosts) -> Seen:
        net, layer, classes = scope.scan.net, scope.layer.name, scope.classes
        layers = layers_named(net, {layer, *classes.layers})

        def read(batch: Tensor) -> tuple[Tensor, Tensor]:
            found = net.reader.activations(net.normalize(batch), layers)
            return found[layer].float().cpu(), classes.scores(found)

        parts = zip(*scope.scan.batching.map(read, photos.pictures), strict=True)
        maps, scores = map(torch.cat, parts)
        return cls(photos, as_rows(maps).contiguous(), scores, tuple(maps.shape[2:]))

    def __getitem__(self, rows: Tensor | slice) -> Seen:
        return Seen(self.photos[rows], self.values[rows], self.scores[rows], self.grid)

    def showing(self, scope: Scope, pictures: Tensor) -> Seen:
        """The same photos after an edit."""
        return Seen.of(scope, Hosts(self.photos.indices, pictures))

    @property
    def finite(self) -> Tensor:
        return self.values.sum((1, 2)).isfinite() & self.scores.isfinite().all(1)

    def margin(self, number: int) -> float:
        """By how much a class's score beats the mean of the others', on average."""
        own = self.scores[:, number]
        return float((own - (self.scores.sum(1) - own) / (self.scores.shape[1] - 1)).mean())
