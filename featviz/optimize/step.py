"""One step: from the leaf to a picture, through the network to a hooked layer, and Adam.

All that a step reads or writes stays on the device and in place, its own index too. So it
never waits for the host, and it can be replayed as a graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.images.resampling import resize
from featviz.methods.budget import Budget, FixedLengthSteps
from featviz.methods.canvas import Canvas
from featviz.methods.recipe import Recipe, Stage
from featviz.methods.views import Views
from featviz.network.backward.rules import Rule
from featviz.network.devices.choice import has_graphs
from featviz.objectives import Unit
from featviz.objectives.picture_priors import PICTURE_PRIORS
from featviz.objectives.priors import Prior
from featviz.objectives.scorer import Activations, Scorer
from featviz.optimize.backward_rules import StageRules
from featviz.optimize.gradient import Gradient, History, gradient_of, shaped
from featviz.optimize.plan import Plan

_COOLED = 0.1  # the share of the rate that is left at the end of a cooldown


@dataclass(frozen=True)
class Reading:
    """What one forward pass found."""

    activations: Activations
    terms: Tensor  # (units, terms)
    score: Tensor  # (units,)
    gain: Tensor  # what the step raises: the score, less the priors' penalties


class Step:
    """Each call takes the next step of one stage."""

    def __init__(
        self,
        plan: Plan,
        units: Sequence[Unit],
        stage: Stage,
        canvas: Canvas,
        field: Tensor,
        views: Views,
        priors: Sequence[Prior],
    ) -> None:
        self.plan, self.canvas, self.views, self.priors = plan, canvas, views, priors
        self.leaf = canvas.leaf(field).detach().contiguous().clone()  # what Adam changes
        self.optimizer = _optimizer(plan.recipe, canvas, self.leaf)
        cooldown = plan.recipe.cooldown if stage is plan.stages[-1] else 0
        self.rates = _rates(stage, cooldown).to(plan.device)
        self.rate = self.optimizer.param_groups[0]["lr"] = self.rates[0].clone()
        self.index = torch.zeros(1, dtype=torch.long, device=plan.device)
        self.scorer = Scorer(units, plan.recipe.views, plan.grids, plan.device, drawing=True)
        self.rules = StageRules(plan, views.progress)
        self.history = History(plan, stage.steps, len(units), canvas.space)
        photos, self.compared = plan.photos(units), plan.compared(units[0])
        self.photos = resize(photos, stage.space) if photos is not None and self.compared else None

    def __call__(self) -> None:
        leaf = self.leaf.detach().requires_grad_()  # no node of autograd's lasts to the next step
        field = self.canvas.field(leaf)
        picture = self.canvas.picture(field)

        descent = -self._ascent(picture.detach().requires_grad_())
        for setting, add_penalty in PICTURE_PRIORS.items():
            if weight := getattr(self.plan.recipe, setting):
                add_penalty(descent, picture.detach(), weight)

        self.leaf.grad = torch.autograd.grad(picture, leaf, descent)[0].contiguous()
        with torch.no_grad():
            self.rate.copy_(self.rates.index_select(0, self.index)[0])
            self.canvas.limit(self.leaf, field)
            self.optimizer.step()
            self.canvas.confine(self.leaf)
            self.index += 1
        self.leaf.grad = None

    def _ascent(self, picture: Tensor) -> Tensor:
        """The change of each pixel that raises the unit."""
        reading = self.forward(picture)
        gradient = self.backward(reading, picture)
        self.history.add(self.index, reading.score, gradient)
        return shaped(gradient.values, self.plan.recipe)

    def forward(self, picture: Tensor, more_rules: Sequence[Rule] = ()) -> Reading:
        views, on_photos = self.views(picture, self.index), {}
        with self.rules.at(self.index, more_rules):
            # A forward hook takes the layer's output, and ends the pass there.
            activations = self.plan.read_views(views)
        if self.photos is not None:
            with torch.no_grad():
                on_photos = self.plan.read_views(self.views(self.photos, self.index), self.compared)
        terms = self.scorer.terms(activations, on_photos)
        score = self.scorer.combine(terms)
        gain = self.plan.sign * score
        for prior in self.priors:
            penalty = prior.penalty(activations, on_photos, self.plan.recipe.views)
            gain = gain - prior.worth(score.detach()) * penalty
        return Reading(activations, terms, score, gain)

    def backward(self, reading: Reading, picture: Tensor) -> Gradient:
        return gradient_of(reading.gain, reading.score, picture, self.plan)

    def state(self) -> list[Tensor]:
        """All that a step changes, the leaf first."""
        moments = self.optimizer.state[self.leaf].values()
        return [self.leaf, self.index, *self.history.state(), *moments]


def _optimizer(recipe: Recipe, canvas: Canvas, leaf: Tensor) -> torch.optim.Optimizer:
    if isinstance(canvas, Budget):
        return FixedLengthSteps(leaf, recipe.betas[0], canvas.reach)
    betas, decay = (recipe.betas[0], recipe.betas[1]), recipe.weight_decay
    graphs = has_graphs(leaf.device)
    if recipe.optimizer == "nadam":
        return torch.optim.NAdam([leaf], betas=betas, weight_decay=decay, capturable=graphs)
    return torch.optim.Adam([leaf], betas=betas, weight_decay=decay, fused=True, capturable=graphs)


def _rates(stage: Stage, cooldown: float) -> Tensor:
    """The rate at each step. Over the last `cooldown` of the stage it falls in a line."""
    left = torch.arange(stage.steps - 1, -1, -1) / max(cooldown * (stage.steps - 1), 1e-9)
    cooled = _COOLED + (1 - _COOLED) * left.clamp(max=1)
    return stage.rate * (cooled if cooldown and stage.steps > 1 else torch.ones(stage.steps))
