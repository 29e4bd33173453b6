"""Priors: penalties that a method sets beside the objective. They never count in its score."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.objectives.scorer import Activations
from featviz.objectives.terms import mismatch, widened

# Real pictures vary most between each other, so one alone should vary less than all together.
_ALLOWED_DEVIATION = 0.7
_LAST_LAYER = 0.3  # its weight among the layers that are held to photos
_FIRMNESS, _GIVE = 8.0, (-6.0, 0.5)  # how that prior's logarithm follows the score, and its ends


@dataclass(frozen=True)
class Prior(ABC):
    """Its penalty counts in units of the score itself, so that its weight suits any layer."""

    compares_photo: ClassVar[bool] = False  # it reads its layers on the unit's photo too
    layers: tuple[str, ...]
    weight: float

    @abstractmethod
    def penalty(self, activations: Activations, photos: Activations, views: int) -> Tensor:
        """One number for each unit, whose `views` images lie in a row."""

    def worth(self, scores: Tensor) -> Tensor:
        """How much of each unit's score a penalty of 1 takes off."""
        return self.weight * scores.abs()


@dataclass(frozen=True)
class Preserve(Prior):
    """How far a layer has drifted from its activations on the photo."""

    compares_photo = True

    def penalty(self, activations: Activations, photos: Activations, views: int) -> Tensor:
        (layer,) = self.layers
        return _by_unit(mismatch(activations[layer], photos[layer]), views)


@dataclass(frozen=True)
class Diversity(Prior):
    """How alike each variant's Gram matrix is to its siblings' (Olah et al. 2017)."""

    variants: int

    def penalty(self, activations: Activations, photos: Activations, views: int) -> Tensor:
        values = widened(activations[self.layers[0]])
        values = values.reshape(*values.shape[:2], -1)
        values = values / values.detach().abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
        grams = _by_unit((values @ values.mT).flatten(1), views)
        grams = F.normalize(grams).unflatten(0, (-1, self.variants))
        siblings = (grams.sum(1, keepdim=True) - grams) / (self.variants - 1)
        return (grams * siblings).sum(2).flatten()


@dataclass(frozen=True)
class Lifelike(Prior):
    """How far each channel's values, sorted over its positions, are from those of photos.

    It gives way while a unit is under its goal, and takes over above it. So the unit stays in
    charge, whatever its scale, and the rest of the picture's freedom goes to looking real.
    """

    curves: Mapping[str, Tensor]  # for each layer, `(units, channels, positions)`
    goals: Tensor
    floors: Tensor  # under these scores it gives way altogether
    ranges: Tensor  # of each unit's scores, negative if it is lowered

    def penalty(self, activations: Activations, photos: Activations, views: int) -> Tensor:
        distances = []
        for layer, curves in self.curves.items():
            values = widened(activations[layer]).flatten(2).contiguous().sort(2).values
            errors = (values.unflatten(0, (-1, views)) - curves[:, None]).square().mean((1, 2, 3))
            distances.append(errors / curves.var(2).mean(1).clamp(min=1e-30))
        return torch.stack(distances).sum(0) - (1 - _LAST_LAYER) * distances[-1]

    def worth(self, scores: Tensor) -> Tensor:
        above = (_FIRMNESS * (scores - self.goals) / self.ranges).clamp(*_GIVE)
        is_held = (scores - self.floors) * self.ranges > 0
        return self.weight * self.ranges.abs() * above.exp() * is_held


@dataclass(frozen=True)
class Balanced(Prior):
    """A prior whose gradient is taken apart, and scaled to `weight` times the objective's.

    Its frequencies below `cutoff` are dropped, so it can't tint a picture or lay it out.
    """

    cutoff: float


@dataclass(frozen=True)
class Natural(Balanced):
    """How far each channel's mean is from that of real images, and its deviation above theirs.

    After DeepInversion (Yin et al. 2020), but for each image alone, and from one side only: a
    prior that also asked for more contrast would invent objects to supply it.
    """

    standards: Mapping[str, Tensor]  # for each layer, `(2, channels)`: the means and deviations

    def penalty(self, activations: Activations, photos: Activations, views: int) -> Tensor:
        distances = []
        for layer in self.layers:
            values = activations[layer]
            mean, square = _Moments.apply(values, self.standards[layer])
            deviation = (square - mean.square()).clamp(min=1e-8).sqrt()
            excess = (deviation - _ALLOWED_DEVIATION).clamp(min=0)
            distances.append(((mean.square() + excess.square()).mean(1) + 1e-8).sqrt())
        return _by_unit(torch.stack(distances).sum(0), views)


class _Moments(torch.autograd.Function):
    """Each standardized channel's mean and mean square, with a backward pass of one operation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, standard: Tensor) -> tuple[Tensor, Tensor]:
        axes = tuple(range(2, values.ndim))
        ctx.spread = (..., *[None] * len(axes))
        mean, deviation = standard.to(values.dtype)[ctx.spread]
        ctx.scores = (values - mean).div_(deviation)
        ctx.scale = 1 / (standard[1] * math.prod(values.shape[2:]))
        return widened(ctx.scores.mean(axes)), widened(ctx.scores.square().mean(axes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        offset, slope = ((x * ctx.scale).to(ctx.scores.dtype)[ctx.spread] for x in gradients)
        return torch.addcmul(offset, ctx.scores, 2 * slope).to(ctx.scores.dtype), None


def _by_unit(values: Tensor, views: int) -> Tensor:
    return values.unflatten(0, (-1, views)).mean(1)
