"""One step: canvas, views, network, objective, Adam.

All that a step reads or writes stays on the device and in place, its own index too. So it
never waits for the host, and it can be replayed as a graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from featviz.errors import running
from featviz.images.resampling import box_blur, resize
from featviz.methods import Recipe
from featviz.methods.canvas import Canvas
from featviz.methods.views import Views
from featviz.network.devices import has_fused_adam, has_graphs
from featviz.objectives import Unit
from featviz.objectives.scorer import Scorer
from featviz.optimize.plan import Plan
from featviz.optimize.rescue import Rescue

_VANISHED = 1e-36
_FP16_LOSS_SCALE = 256.0


class Step:
    def __init__(
        self,
        plan: Plan,
        units: Sequence[Unit],
        canvas: Canvas,
        field: Tensor,
        views: Views,
        rates: Tensor,
        photos: Tensor | None,
    ) -> None:
        device, recipe = plan.device, plan.recipe
        self.plan, self.canvas, self.views, self.photos = plan, canvas, views, photos
        self.compared, self.diverse = plan.compared(units[0]), units[0].together > 1
        self.scorer = Scorer(units, recipe.views, plan.grids, device)
        self.rescue = Rescue(plan, self.scorer)
        self.leaf = canvas.leaf(field).detach().contiguous().clone().requires_grad_()
        self.rates, self.rate = rates.to(device), rates[0].clone().to(device)
        self.optimizer = _optimizer(recipe, self.leaf)
        self.optimizer.param_groups[0]["lr"] = self.rate
        self.index = torch.zeros(1, dtype=torch.long, device=device)
        self.curve = torch.zeros(len(rates), len(units), device=device)  # NaN where a unit broke
        self.attention = torch.zeros(len(units), *canvas.space, device=device)
        self.loss_scale = _FP16_LOSS_SCALE if plan.net.weight.dtype == torch.float16 else 1.0

    def state(self) -> list[Tensor]:
        moments = self.optimizer.state[self.leaf].values()
        rescue = self.rescue.floors, self.rescue.in_need
        return [self.leaf, self.index, self.curve, self.attention, *rescue, *moments]

    def __call__(self) -> None:
        picture = self.canvas.picture(self.canvas.field(self.leaf))
        ascent = self._ascent(picture.detach().requires_grad_())
        descent = _regularized(-ascent, picture.detach(), self.plan.recipe)
        (gradient,) = torch.autograd.grad(picture, self.leaf, descent)
        self.leaf.grad = gradient.contiguous()
        with torch.no_grad():
            self.rate.copy_(self.rates.index_select(0, self.index)[0])
            self.optimizer.step()
            self.canvas.confine(self.leaf)
            self.index += 1

    def _ascent(self, picture: Tensor) -> Tensor:
        """The objective's gradient. It is zero for a unit that broke, so its neighbours go on."""
        plan, scorer = self.plan, self.scorer
        with self.rescue.watching():
            activations, wanted = plan.read(self._seen(picture)), {}
        if self.photos is not None and self.compared:
            with torch.no_grad():
                wanted = plan.read(self._seen(self.photos), self.compared)
        terms = scorer.terms(activations, wanted)
        score = scorer.combine(terms)
        gain, worth = plan.sign * score, score.detach().abs()
        # Penalties count in units of the score itself, so their weights suit any layer.
        if plan.preserved:
            drift = scorer.drift(activations[plan.preserved.name], wanted[plan.preserved.name])
            gain = gain - plan.recipe.preserve * worth * drift
        if self.diverse:
            gain = gain - worth * scorer.likeness(activations)
        gain = self.rescue.steer(gain, terms, activations, self.index)
        with running("the model's backward pass"):
            (gradient,) = torch.autograd.grad(gain.sum() * self.loss_scale, picture)

        size = torch.linalg.vector_norm(gradient.flatten(1), 1, 1) / math.prod(picture.shape[1:])
        sound = size.isfinite() & score.isfinite()
        self.curve.index_copy_(0, self.index, score.detach().where(sound, math.nan).float()[None])
        self.rescue.learn(terms, size <= _VANISHED)
        divisor = size if plan.recipe.normalize else torch.full_like(size, self.loss_scale)
        factor = divisor.reciprocal().where(sound & (size > _VANISHED), 0)
        gradient = gradient.mul(factor.view(-1, *[1] * (picture.ndim - 1))).nan_to_num_(0, 0, 0)
        if plan.recipe.spike_cap:
            gradient.clamp_(-plan.recipe.spike_cap, plan.recipe.spike_cap)
        if plan.recipe.transparency:
            self.attention += gradient.abs().sum(1)
        return gradient

    def _seen(self, pictures: Tensor) -> Tensor:
        larger = math.prod(pictures.shape[2:]) > math.prod(self.views.space)
        if larger and not self.plan.recipe.crop:  # shrink as the final measurement does
            pictures = resize(pictures, self.views.space)
        return self.views(pictures, self.index)


def _optimizer(recipe: Recipe, leaf: Tensor) -> torch.optim.Optimizer:
    betas, decay = (recipe.betas[0], recipe.betas[1]), recipe.weight_decay
    graphs = has_graphs(leaf.device)
    if recipe.optimizer == "nadam":
        return torch.optim.NAdam([leaf], betas=betas, weight_decay=decay, capturable=graphs)
    fused = has_fused_adam(leaf.device)
    return torch.optim.Adam([leaf], betas=betas, weight_decay=decay, fused=fused, capturable=graphs)


def _regularized(descent: Tensor, picture: Tensor, recipe: Recipe) -> Tensor:
    """Add the penalties' gradients, written out. Each is about 1 a pixel, as the objective's is."""
    if recipe.tv:
        for axis in range(2, picture.ndim):
            slopes = picture.diff(dim=axis).sign_().mul_(recipe.tv)
            descent.narrow(axis, 1, slopes.shape[axis]).add_(slopes)
            descent.narrow(axis, 0, slopes.shape[axis]).sub_(slopes)
    if recipe.l2:
        descent.add_(picture - 0.5, alpha=2 * recipe.l2)
    if recipe.blur:
        descent.add_(picture - box_blur(picture, 3), alpha=2 * recipe.blur)
    return descent
