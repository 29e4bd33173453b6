"""The gradient at the pixels: brought to one size for every unit, evened out and capped."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import BACKWARD, running
from featviz.images.resampling import resize
from featviz.methods.recipe import Recipe
from featviz.optimize.plan import Plan

_VANISHED = 1e-36
_REGIONS = 14  # along each side, for evening out the gradient
_FP16_LOSS_SCALE = 256.0


@dataclass(frozen=True)
class Gradient:
    values: Tensor  # zero for a unit that broke, so that its neighbours go on
    is_finite: Tensor  # (units,), with the score
    has_vanished: Tensor
    is_usable: Tensor


def gradient_of(gain: Tensor, score: Tensor, picture: Tensor, plan: Plan) -> Gradient:
    """Of each unit's gain. Gains are summed, so that no picture depends on its neighbours."""
    loss_scale = _FP16_LOSS_SCALE if plan.net.weight.dtype == torch.float16 else 1.0
    with running(BACKWARD):
        (values,) = torch.autograd.grad(gain.sum() * loss_scale, picture)
    size = _size(values)
    is_finite = size.isfinite() & score.isfinite()
    is_usable = is_finite & (size > _VANISHED)
    divisor = size if plan.recipe.normalize else torch.full_like(size, loss_scale)
    values = _scaled(values, divisor.reciprocal().where(is_usable, 0))
    return Gradient(values, is_finite, size <= _VANISHED, is_usable)


def shaped(gradient: Tensor, recipe: Recipe) -> Tensor:
    """Strengthen the regions that the unit passes over, at the same mean magnitude. Cap spikes."""
    if recipe.spread:
        sizes, space = gradient.abs().mean(1, keepdim=True), gradient.shape[2:]
        local = resize(resize(sizes, [min(length, _REGIONS) for length in space]), space)
        evened = gradient * local.pow(-recipe.spread).nan_to_num_(0, 0, 0)
        gradient = _scaled(evened, _size(gradient) / _size(evened))
    return gradient.clamp_(-recipe.spike_cap, recipe.spike_cap) if recipe.spike_cap else gradient


class History:
    """What a stage's scores and gradients were. It is kept on the device."""

    def __init__(self, plan: Plan, steps: int, units: int, space: tuple[int, ...]) -> None:
        self._recipe = plan.recipe
        self.curve = torch.zeros(steps, units, device=plan.device)  # NaN where a unit broke
        self.had_gradient = torch.zeros(units, dtype=torch.bool, device=plan.device)
        self.effects = torch.zeros(units, *space, device=plan.device)  # for the transparency

    def add(self, index: Tensor, score: Tensor, gradient: Gradient) -> None:
        point = score.detach().where(gradient.is_finite, math.nan)
        self.curve.index_add_(0, index, point.float()[None])
        self.had_gradient |= gradient.is_usable
        if self._recipe.transparency:
            self.effects += gradient.values.abs().clamp_(0, self._recipe.spike_cap or None).sum(1)

    def state(self) -> list[Tensor]:
        return [self.curve, self.had_gradient, self.effects]


def _size(gradient: Tensor) -> Tensor:
    """Each picture's mean magnitude."""
    return torch.linalg.vector_norm(gradient.flatten(1), 1, 1) / math.prod(gradient.shape[1:])


def _scaled(gradient: Tensor, factors: Tensor) -> Tensor:
    return gradient.mul(factors.view(-1, *[1] * (gradient.ndim - 1))).nan_to_num_(0, 0, 0)
