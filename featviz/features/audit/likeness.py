"""What is kept of each photo to tell which photos are alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network import Network
from featviz.network.naming.blocks import levels_under
from featviz.objectives.terms import as_rows
from featviz.scan.census import Census
from featviz.scan.photo_scan import Batch
from featviz.scan.reducers import State

SIDE = 64  # of a thumbnail
_BLOCKS, _WIDEST = 5, 512  # how many are read, and the most features that are kept of each
_POOLED = "pooled "
_FARTHEST = 4  # deviations. A channel that seldom fires must not outweigh the others


@dataclass(frozen=True)
class LikenessTally(Census):
    """A census with the pooled features of some blocks, and perhaps a gray thumbnail."""

    blocks: Sequence[str]  # in the model's order
    has_thumbnails: bool

    @classmethod
    def of(cls, net: Network, *, has_thumbnails: bool) -> LikenessTally:
        """The blocks are spread evenly over the later part of the model, and end with its last."""
        logits = net.catalog.logits()
        levels = levels_under(net.names, [logits], len(net.probe.layers))
        names = [x[0].name for x in levels if x[0].spatial]
        chosen = {x * len(names) * 3 // (4 * _BLOCKS) for x in range(_BLOCKS)}
        return cls(
            (),
            [names[x] for x in sorted(chosen, reverse=True) if names] or [logits.name],
            has_thumbnails,
        )

    @property
    def layers(self) -> list[str]:
        return list(self.blocks)

    def read(self, batch: Batch) -> State:
        found = super().read(batch)
        for depth, name in enumerate(self.blocks):
            found[f"{_POOLED}{depth}"] = _pooled(batch.activations[name])
        if self.has_thumbnails:
            gray = batch.pictures.mean(1, keepdim=True)
            small = F.interpolate(gray, (SIDE, SIDE), mode="bilinear", antialias=True)
            found["thumbnails"] = (255 * small[:, 0]).round().clamp(0, 255).byte()
        return found


def _pooled(activations: Tensor) -> Tensor:
    """Each channel's mean, and its deviation too where there is room."""
    values = as_rows(activations).float()
    pooled = values.mean(1)
    if 2 * pooled.shape[1] <= _WIDEST:
        deviations = (values - pooled[:, None]).square().mean(1).sqrt()
        pooled = torch.cat([pooled, deviations], 1)
    kept = torch.linspace(0, pooled.shape[1] - 1, min(pooled.shape[1], _WIDEST)).round().long()
    return pooled.cpu()[:, kept].nan_to_num(0, 0, 0)


def blocks_in(state: State) -> list[Tensor]:
    """`(photos, features)` for each block, the earliest first."""
    return [x for name, x in state.items() if name.startswith(_POOLED)]


def standardized(features: Tensor, reference: Tensor) -> Tensor:
    """In deviations of the reference from its mean. A constant feature becomes zero."""
    deviation, mean = torch.std_mean(reference.float(), 0, correction=0)
    return ((features - mean) / deviation).nan_to_num_(0, 0, 0).clamp_(-_FARTHEST, _FARTHEST)
