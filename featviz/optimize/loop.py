"""The loop: start from noise, take a stage's steps, upsample and blur, and go on.

The picture passes from stage to stage as a `field`, which a canvas turns into colours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from featviz.accelerate.graphs import Graphs
from featviz.methods.recipe import Stage
from featviz.methods.views import Views
from featviz.objectives import Unit
from featviz.objectives.priors import Prior, Rivals
from featviz.optimize.canvases import Canvases
from featviz.optimize.lifelike import LifelikeGoals
from featviz.optimize.outcome import Outcome, Recorder
from featviz.optimize.pace import take_steps
from featviz.optimize.plan import Plan
from featviz.optimize.rescue import RescuedStep
from featviz.optimize.upsample_and_blur import upsample_and_blur
from featviz.progress import Advance


def optimize(
    plan: Plan, units: Sequence[Unit], advance: Advance, graphs: Graphs | None = None
) -> Outcome:
    """Draw a batch of units. `advance` is told each step's share of the whole work."""
    stages = [stage for stage in plan.stages[:-1] if stage.steps] + plan.stages[-1:]
    canvases, generators = Canvases(plan, units), plan.generators(units, "optimize")
    field = canvases.start(stages[0].space, generators)
    recorder = Recorder(plan, canvases, field, advance)
    priors_for = _priors(plan, units, recorder.starts)

    for stage in stages:
        if stage is not stages[0]:
            field = upsample_and_blur(field, stage.space, canvases)
        if not stage.steps:
            continue
        views = _views(plan, stage, recorder.taken, generators)
        canvas = canvases.for_steps(stage.space)
        step = RescuedStep(plan, units, stage, canvas, field, views, priors_for(views))
        for count in take_steps(step, stage.steps, graphs):  # in effect, `stage.steps` × `step()`
            recorder.add_steps(step, count)
        recorder.end_stage(step)
        field = canvas.field(step.leaf)

    return recorder.outcome(field)


def _views(plan: Plan, stage: Stage, taken: int, generators: Sequence[torch.Generator]) -> Views:
    """The random warps of a stage that begins after `taken` steps."""
    recipe = plan.recipe
    if stage is plan.stages[-1]:
        recipe = recipe.model_copy(update={"zoom": recipe.zoom * plan.closeup})
    progress = torch.arange(taken, taken + stage.steps) / max(plan.steps - 1, 1)
    shape = (plan.channels, *plan.view_space(stage.space))
    return Views(recipe, generators, progress, shape, plan.device, plan.backgrounds)


def _priors(plan: Plan, units: Sequence[Unit], starts: Tensor) -> Callable[[Views], list[Prior]]:
    """The penalties beside this batch's objective, as a function of a stage's views."""
    priors, photos, lifelike = list(plan.priors), plan.request.lifelike_photos, None
    if photos and plan.recipe.lifelike and plan.steps:
        lifelike = LifelikeGoals(plan, photos, units, starts)
    if plan.has_rivals:
        # Rivals are left alone where photos guide: one that wins shows the guard whose they are.
        shares = 1 - lifelike.trust if lifelike else torch.ones(len(units), device=plan.device)
        channels = torch.tensor([unit.channel for unit in units])
        own = channels[:, None] == torch.arange(plan.target.channels or 0)
        priors.append(Rivals((plan.target.name,), plan.recipe.rivals, own.to(plan.device), shares))
    return lambda views: [*priors, lifelike.prior(views.space)] if lifelike else priors
