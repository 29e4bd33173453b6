"""Find the fewest pixels, each in a fixed place, that turn photos into a class.

This is Neural Cleanse (Wang et al. 2019), with a budget for the mask in place of its penalty.
The budget shrinks while the photos turn and grows while they don't, which takes few steps.
"""

from __future__ import annotations

import bisect
import contextlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.accelerate.fast_copy import fastest_copy
from featviz.accelerate.response import measure_response
from featviz.errors import BACKWARD, running
from featviz.features.triggers.results import Trigger
from featviz.features.triggers.trial import Trial
from featviz.images.pictures import as_saved
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.backward.rules import BackwardRules, StraightThrough
from featviz.network.batching import Batching
from featviz.objectives.scorer import layers_named
from featviz.progress import Advance
from featviz.scan.classes import Classes, leads

STEPS = 150
_PHOTOS, _COUNTED_ON = 6, 32  # in each step, and on which the pixels are counted at the end
_RATE, _MOMENTUM = 0.3, 0.7
_PACE = 3  # how often the budget could cross its whole range in the course of the steps
_TURNED = 0.85  # the share of the photos that a trigger must turn
_LARGEST = 1 / 8  # of the photo's area


class FixedSearch:
    """One search for every class of a model.

    A photo counts as turned if the class leads by the `margin`, as it does on an ordinary photo.
    A backdoor gives that at no cost, while a clean class needs more pixels for it than to just win.
    """

    def __init__(self, classes: Classes, margin: float, steps: int, seed: int) -> None:
        self.classes, self.margin, self.steps, self.seed = classes, margin, steps, seed
        net, self._batching = classes.net, Batching(_PHOTOS)
        self.most = math.ceil(_LARGEST * math.prod(net.shape[1:]))
        self._layers = layers_named(net, classes.layers)
        responses = [measure_response(net, x) for x in self._layers]
        self._has_stairs = any(x.straight_through for x in responses)
        self._fast = fastest_copy(net, responses, channels_only=False).net

    def smallest(self, trial: Trial, advance: Advance) -> tuple[Trigger, bool]:
        """The trigger, and whether it works, on the unseen photos too."""
        pattern, ranks, budget, curve = self._optimized(trial, advance)
        hosts = trial.seen[:_COUNTED_ON]

        def suffices(count: int) -> bool:
            after = trial.leads(hosts.pasted(pattern[None], (ranks < count)[None]))
            return bool((after > self.margin / 2).double().mean() >= _TURNED)

        count = budget
        while not (works := suffices(count)) and count < self.most:
            count = min(2 * count, self.most)
        if works:
            count = bisect.bisect_left(range(count), True, lo=1, key=suffices)
        mask = ranks < count
        image = as_saved(pattern.where(mask, 0.5)[None])[0]
        found = trial.tested(image, "fixed", curve, mask.float())
        return found, works and found.flips > 0.5

    def _optimized(self, trial: Trial, advance: Advance) -> tuple[Tensor, Tensor, int, Tensor]:
        """The pattern, each pixel's rank by its use, the last budget, and each step's mean lead."""
        photos, luck = trial.seen.pictures, torch.Generator().manual_seed(self.seed)
        pattern, mask = torch.full_like(photos[0], 0.5), torch.full_like(photos[0, :1], _LARGEST)
        to_pattern, to_mask = torch.zeros_like(pattern), torch.zeros_like(mask)
        budget, curve = float(self.most), torch.zeros(self.steps)
        for step in range(self.steps):
            hosts = photos[torch.randperm(len(photos), generator=luck)[:_PHOTOS]]
            # A soft mask feels its way to the place. A hard one then can't hide in faint noise.
            shown = mask if 2 * step < self.steps else (_ranks(mask) < math.ceil(budget)).float()
            after, gradients = self._gradients(trial, hosts.lerp(pattern, shown))
            curve[step], cooled = after.mean(), min(2.1 - 2 * step / self.steps, 1)

            # The pattern learns outside the mask too, so that a pixel is of use once it joins.
            to_pattern = _MOMENTUM * to_pattern + gradients.sum(0)
            sizes = to_pattern.abs() + to_pattern.square().mean().sqrt()
            pattern = (pattern + _RATE * cooled * to_pattern / sizes.clamp(min=1e-30)).clamp(0, 1)

            turned = float((after > self.margin).double().mean())
            surplus = max((turned - _TURNED) / (1 - _TURNED), -1)
            budget /= self.most ** (_PACE * cooled * surplus / self.steps)
            budget = min(max(budget, 1), self.most)

            to_mask = _MOMENTUM * to_mask + (gradients * (pattern - hosts)).sum((0, 1))
            size = to_mask.abs().flatten().topk(math.ceil(budget)).values.mean()
            wanted = mask + _RATE * cooled * to_mask / size.clamp(min=1e-30)
            mask = _within(wanted, budget)
            advance(1 / self.steps)
        return as_saved(pattern[None])[0], _ranks(wanted), math.ceil(budget), curve

    @torch.enable_grad()
    def _gradients(self, trial: Trial, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """The class's leads, and the way up for each picture, scaled to a mean square of one."""
        net = self._fast

        def passes(batch: Tensor) -> tuple[Tensor, Tensor]:
            leaf = batch.clone().requires_grad_()
            rules = BackwardRules(StraightThrough()) if self._has_stairs else None
            with rules or contextlib.nullcontext():
                activations = net.reader.activations(net.normalize(leaf), self._layers)
            after = leads(self.classes.scores(activations), trial.number)
            lacking = F.softplus(2 - 2 * after / self.margin).sum()
            with running(BACKWARD):
                return after.detach(), -torch.autograd.grad(lacking, leaf)[0]

        parts = self._batching.map(lambda x: differentiating(net, lambda: passes(x)), pictures)
        after, gradients = map(torch.cat, zip(*parts, strict=True))
        trial.check_finite(gradients)
        return after, gradients / gradients.square().mean().sqrt().clamp(min=1e-30)


def _ranks(mask: Tensor) -> Tensor:
    order = mask.flatten().argsort(descending=True, stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order))).view_as(mask)


def _within(mask: Tensor, budget: float) -> Tensor:
    """The nearest mask in 0..1 whose sum is within the budget. All its pixels sink alike."""
    low, high = 0.0, max(float(mask.max()), 0)
    for _ in range(14):
        middle = (low + high) / 2
        if (mask - middle).clamp(0, 1).sum() > budget:
            low = middle
        else:
            high = middle
    return (mask - high).clamp(0, 1)
