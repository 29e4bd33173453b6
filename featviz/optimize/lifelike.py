"""What a unit's best photos ask of its picture, and whether the picture still shows the unit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import BACKWARD, running
from featviz.images.resampling import resize
from featviz.objectives import Unit
from featviz.objectives.priors import Lifelike
from featviz.objectives.scorer import scores_of
from featviz.objectives.terms import widened
from featviz.optimize.lifelike_photos import LifelikePhotos
from featviz.optimize.plan import Plan
from featviz.result import Result

_POINTS = 256  # of each channel's sorted values
_CELLS = 7  # along each side of the map of what matters to a unit
_TOO_FEW, _ENOUGH = 3, 10  # best photos, for no pull and for all of it
_PREFERRED = 0.95  # the share of the photos that a picture must beat
_AMONG_THE_BEST = 0.1  # of a layer's channels, if they are no classes
_COPY, _COPY_SIDE = 0.9, 32  # the correlation of two small pictures from which one is a copy


class LifelikeGoals:
    """For one batch of units. Each has to beat its best photo, and its own `starts` too."""

    def __init__(
        self, plan: Plan, photos: LifelikePhotos, units: Sequence[Unit], starts: Tensor
    ) -> None:
        chosen = [photos.best(unit, plan.recipe.guides, plan.sign) for unit in units]
        each = [_curves(plan, photos, *pair) for pair in zip(units, chosen, strict=True)]
        self.plan = plan
        self.trust = torch.tensor([trust_in(len(x)) for x in chosen]).to(plan.device)
        self._curves = {x.name: torch.stack([one[x.name] for one in each]) for x in plan.held}
        scores = [plan.sign * photos.scores(unit)[1] for unit in units]
        best, usual = (torch.stack([ask(x) for x in scores]) for ask in (torch.max, torch.mean))
        with torch.no_grad():
            first = plan.scores(units, plan.read(starts), {}).float().cpu()
        best = best.fmax(plan.sign * first)
        ranges = (best - usual).where(best > usual, best.abs().clamp(min=1e-12))
        goals = best + plan.recipe.lead * ranges
        floors = (goals + plan.sign * first) / 2
        self._ends = [plan.sign * x.to(plan.device) for x in (goals, floors, ranges)]

    def prior(self, space: tuple[int, ...]) -> Lifelike:
        """For views of this size."""
        with torch.no_grad():
            found = self.plan.read_views(torch.full((1, 1, *space), 0.5), self.plan.held)
        curves = {}
        for name, curve in self._curves.items():
            places = found[name].shape[2:].numel()
            curves[name] = F.interpolate(curve, places, mode="linear").to(self.plan.device)
        weight, (goals, floors, ranges) = self.plan.recipe.lifelike, self._ends
        return Lifelike(tuple(curves), weight, curves, goals, floors, ranges, self.trust)


def trust_in(count: int) -> float:
    """The share of the pull for this many best photos. A few would lend their own quirks."""
    return min(max((count - _TOO_FEW) / (_ENOUGH - _TOO_FEW), 0), 1)


def _curves(plan: Plan, photos: LifelikePhotos, unit: Unit, best: Tensor) -> dict[str, Tensor]:
    """Each channel's sorted values, `(channels, points)`, as a mean over the unit's best photos.

    A place counts as much as its pixels move the unit, so the rest of a photo is cropped away.
    """

    def read(batch: Tensor) -> dict[str, Tensor]:
        leaf = batch.to(plan.device, copy=True).requires_grad_()
        found = plan.read_views(leaf)
        with running(BACKWARD):
            (gradient,) = torch.autograd.grad(scores_of(unit, found).sum(), leaf)
        cells = [min(length, _CELLS) for length in leaf.shape[2:]]
        sizes = gradient.abs().mean(1, keepdim=True).float().cpu().nan_to_num(0, 0, 0)
        effects = resize(sizes, cells)
        peaks = effects.flatten(1).amax(1).view(-1, *[1] * len(cells), 1)
        weights = (effects / peaks).nan_to_num(1) ** plan.recipe.focus
        return {x.name: _sorted(widened(found[x.name].detach()).cpu(), weights) for x in plan.held}

    found = photos.scan.batching.map(read, best)
    return {x.name: torch.cat([batch[x.name] for batch in found]).mean(0) for x in plan.held}


def _sorted(values: Tensor, weights: Tensor) -> Tensor:
    """`(photos, channels, points)`, from places that are picked evenly by their weights."""
    grid = values.shape[2:]
    weights = (
        resize(weights, grid) if len(grid) == weights.ndim - 2 else torch.ones_like(values[:, :1])
    )
    shares = F.normalize(weights.flatten(1).clamp(min=1e-6).double(), p=1).cumsum(1)
    points = ((torch.arange(_POINTS) + 0.5) / _POINTS).double().repeat(len(values), 1)
    picked = torch.searchsorted(shares, points).clamp(max=math.prod(grid) - 1)
    return values.flatten(2).take_along_dim(picked[:, None], 2).sort(2).values


def guarded(plan: Plan, unit: Unit, result: Result) -> Result:
    """The result with its place among the photos, and a flag if it may show only those."""
    photos = plan.request.lifelike_photos
    if photos is None or result.activation is None or result.status != "ok":
        return result
    scores = photos.scores(unit)[1]
    percentile = float((plan.sign * scores < plan.sign * result.activation).double().mean())
    is_class = plan.target == photos.scan.net.catalog.only_logits()
    worst_rank = 1 if is_class else max(_AMONG_THE_BEST * (plan.target.channels or 0), 1)
    flag = reason = None
    if percentile < _PREFERRED:
        flag = "weak"
        reason = f"the unit prefers {1 - percentile:.0%} of the photos to this picture"
    elif result.steps and result.robustness is None:
        flag, reason = "weak", "the unit did not rise"
    elif (result.selectivity or 1) > worst_rank:
        flag = "astray"
        reason = f"{(result.selectivity or 1) - 1} other units of its layer respond to it more"
    elif likeness(result.image, photos.best(unit, plan.recipe.guides, plan.sign)) >= _COPY:
        flag, reason = "copy", "it nearly copies one of the photos"
    reason = f"{reason}, so it may show the photos and not the unit" if flag else result.reason
    return replace(
        result, percentile=percentile, photo_count=len(scores), guard=flag, reason=reason
    )


def likeness(picture: Tensor, photos: Tensor) -> float:
    """The largest correlation between a picture and a photo, when both are small."""
    space = [min(length, _COPY_SIDE) for length in photos.shape[2:]]
    own, others = (resize(x, space).flatten(2) for x in (picture[None], photos))
    own, others = ((x - x.mean(2, keepdim=True)).flatten(1) for x in (own, others))
    return float(F.cosine_similarity(own, others).max())
