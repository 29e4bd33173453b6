"""Whether a method's warps suit a unit, or move its pattern off the places that it reads.

A unit's gradient on a picture has a covariance between the places along each axis. Where the unit
looks for its pattern anywhere, that covariance is the same after a warp. Where it reads one spot,
or rows of electrodes, the covariance is the same for any picture, and a warp destroys it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from featviz.errors import BACKWARD, running
from featviz.methods.recipe import Distortions
from featviz.methods.views import Views
from featviz.network.probing.probe import probe_pictures
from featviz.objectives import Unit
from featviz.objectives.scorer import Scorer
from featviz.objectives.terms import Neuron
from featviz.optimize.plan import Plan

_WARPS = 8
# Of the cosine between two pictures' covariances. The classes and central neurons of ResNet-18,
# DINOv2 and glyphs lose 0.2 at most; readouts of one spot and of electrodes lose 0.45 or more.
_MOST_LOST = 0.3


def tied_to_places(plan: Plan, units: Sequence[Unit]) -> list[bool]:
    """For each unit. A mean over a whole map is never tied, and costs no pass."""
    space = plan.net.shape[1:]
    if all(
        _spans(plan.grids[x.layer], space) and not isinstance(x, Neuron) for x in units[0].terms
    ):
        return [False] * len(units)
    scorer, gradients = Scorer(units, 1, plan.grids, plan.device, drawing=True), []
    for picture in probe_pictures(plan.net.shape):
        leaf = picture.repeat(len(units), *[1] * picture.ndim).to(plan.device).requires_grad_()
        with running(BACKWARD):
            total = scorer.combine(scorer.terms(plan.read_views(leaf), {})).sum()
            gradients += [x.cpu().float() for x in torch.autograd.grad(total, leaf)]
    # Close-ups are left out: they change the size of any unit's pattern, tied or not.
    moves = ("jitter", "jitter_after", "scale", "rotate", "crop")
    warps = Distortions(views=_WARPS, border="gray", **{x: getattr(plan.recipe, x) for x in moves})
    generator = torch.Generator().manual_seed(0)
    views = Views(warps, [generator], torch.zeros(1), plan.net.shape, torch.device("cpu"))
    return [_likeness_lost(x, y, views) > _MOST_LOST for x, y in zip(*gradients, strict=True)]


def _spans(grid: tuple[int, ...], space: tuple[int, ...]) -> bool:
    """Whether a layer has positions along each axis of the picture, about as densely on all."""
    if len(grid) != len(space) or any(
        own == 1 < whole for own, whole in zip(grid, space, strict=True)
    ):
        return False
    densities = [own / whole for own, whole in zip(grid, space, strict=True) if whole > 1]
    return max(densities) <= 3 * min(densities)


def _likeness_lost(one: Tensor, other: Tensor, views: Views) -> float:
    """What the warps take of the likeness of two gradients, along the axis that loses most."""
    one, other = (x / x.abs().max() for x in (one, other))
    if not (one + other).isfinite().all():
        return 0.0
    both = torch.cat([one[None], views(one[None] + 0.5, torch.zeros(1).long()) - 0.5])
    losses = []
    for axis in range(1, one.ndim):
        cosines = _covariance_cosines(
            both.movedim(axis + 1, 1).flatten(2), other.movedim(axis, 0).flatten(1)
        )
        losses.append(float(cosines[0] - cosines[1:].mean()))
    return max(losses)


def _covariance_cosines(several: Tensor, other: Tensor) -> Tensor:
    """For matrices `(places, samples)`, by whichever way makes the smaller products."""
    if len(other) > other.shape[1]:
        own, theirs = several.mT @ several, other.T @ other
        products = (several.mT @ other).square().sum((1, 2))
    else:
        own, theirs = several @ several.mT, other @ other.T
        products = (own * theirs).sum((1, 2))
    return (products / own.norm(dim=(1, 2)) / theirs.norm()).nan_to_num(0)
