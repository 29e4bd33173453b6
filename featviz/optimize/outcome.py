"""What the loop hands back, and how that is gathered along the way."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.images.resampling import resize
from featviz.optimize.canvases import Canvases
from featviz.optimize.plan import Plan
from featviz.optimize.step import Step
from featviz.progress import Advance

_FRAMES = 32
_OPAQUE_FROM = 0.8  # Horama caps the transparency map at this quantile


@dataclass(frozen=True)
class Outcome:
    """Each tensor has one row for each unit, and pictures are at the final size."""

    pictures: Tensor
    starts: Tensor
    curves: Tensor  # (units, steps), NaN where a step wasn't finite
    had_gradient: Tensor  # whether any ever reached the picture
    transparency: Tensor | None
    frames: Tensor | None


class Recorder:
    def __init__(self, plan: Plan, canvases: Canvases, field: Tensor, advance: Advance) -> None:
        self._plan, self._finished, self._advance = plan, canvases.finished, advance
        self._work = sum(x.steps * math.prod(plan.view_space(x.space)) for x in plan.stages)
        self.starts, self.taken = canvases.finished(field), 0
        self._frames = [self.starts.cpu()] if plan.request.animate else []
        self._curves = torch.zeros(0, len(field), device=plan.device)
        self._had_gradient = torch.zeros(len(field), dtype=torch.bool, device=plan.device)
        self._effects: Tensor | None = None

    def add_steps(self, step: Step, count: int) -> None:
        self.taken += count
        self._advance(count * math.prod(step.views.space) / self._work)
        total = self._plan.steps
        if self._frames and (self.taken % math.ceil(total / _FRAMES) == 0 or self.taken == total):
            self._frames.append(self._finished(step.canvas.field(step.leaf)).cpu())

    def end_stage(self, step: Step) -> None:
        self._curves = torch.cat([self._curves, step.history.curve])
        self._had_gradient |= step.history.had_gradient
        self._effects = step.history.effects

    def outcome(self, field: Tensor) -> Outcome:
        pictures, alpha = self._finished(field), None
        if self._plan.recipe.transparency and self._effects is not None:
            alpha = _transparency(resize(self._effects[:, None], pictures.shape[2:])[:, 0])
        frames = torch.stack(self._frames, 1) if self._frames else None
        return Outcome(pictures, self.starts, self._curves.T, self._had_gradient, alpha, frames)


def _transparency(effects: Tensor) -> Tensor:
    flat = effects.flatten(1).cpu()
    cap = flat.kthvalue(math.ceil(_OPAQUE_FROM * flat.shape[1]), keepdim=True).values
    return (flat / cap.clamp(min=1e-30)).clamp(max=1).view(effects.shape)
