"""Measure finished pictures on the user's own model, and say how far to trust each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from featviz.images.pictures import as_saved
from featviz.methods.recipe import REFERENCE_SIZE, Distortions
from featviz.methods.views import Views
from featviz.network import Network
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations, Scorer
from featviz.objectives.terms import Channel, Direction
from featviz.optimize.loop import Outcome
from featviz.optimize.plan import Plan
from featviz.result import Result

UNSEEN_WARPS = Distortions(rotate=8, scale=0.08, jitter=0.08 * REFERENCE_SIZE)
_WARP_COUNT = 4
_CURVE_POINTS = 64
_ROUNDING = 16 * torch.finfo(torch.float32).eps


@torch.no_grad()
def judge(
    original: Network, plan: Plan, units: Sequence[Unit], outcome: Outcome, precision: str
) -> list[Result]:
    own = replace(plan, net=original)
    pictures, scores = as_saved(outcome.pictures), _scoring(own, units)
    baselines = scores(own.read(as_saved(outcome.starts)))
    activations = own.read(pictures)
    values, warped = scores(activations), _under_warps(plan, units, pictures)
    # Rounding error grows with the numbers that were summed, even where their sum is 0.
    is_sum = isinstance(units[0].only, Channel | Direction)
    sizes = scores({name: x.abs() for name, x in activations.items()}) if is_sum else values
    rounding = max(_ROUNDING, torch.finfo(original.weight.dtype).eps)
    inputs = original.reader.inputs_for(plan.layers, pictures).to(original.weight.dtype)
    pictures, inputs, curves = pictures.cpu(), inputs.cpu(), outcome.curves.cpu()
    ranks = _ranks(plan, units, activations)

    results = []
    for row, unit in enumerate(units):
        value, baseline = values[row], baselines[row]
        noise = rounding * max(abs(value), abs(baseline), abs(sizes[row]))
        rose = plan.sign * (value - baseline) > noise
        status, reason = _status(curves[row], value, baseline, rose)
        measured = status == "ok" and rose
        results.append(
            Result(
                layer=unit.layer,
                channel=unit.channel,
                activation=_finite(value),
                baseline=_finite(baseline),
                status=status,
                reason=reason,
                robustness=_finite((warped[row] - baseline) / (value - baseline))
                if measured
                else None,
                selectivity=ranks[row] if status == "ok" else None,
                key=unit.key,
                title=unit.title,
                label=unit.label,
                precision=precision,
                curve=_thinned(curves[row]),
                steps=plan.steps,
                image=pictures[row].clone(),
                input=inputs[row].clone(),
                transparency=None if outcome.transparency is None else outcome.transparency[row],
                frames=None if outcome.frames is None else as_saved(outcome.frames[row]),
            )
        )
    return results


@torch.no_grad()
def score_pictures(plan: Plan, units: Sequence[Unit], pictures: Tensor) -> list[float]:
    """Each unit's score on its own finished picture."""
    return _scoring(plan, units)(plan.read(pictures))


def failure(plan: Plan, unit: Unit, reason: str, precision: str) -> Result:
    """The result of a unit that has no picture."""
    blank = torch.zeros(1, plan.net.shape[0], *plan.stages[-1].space)
    return Result(
        layer=unit.layer,
        channel=unit.channel,
        activation=None,
        baseline=None,
        status="failed",
        reason=reason,
        key=unit.key,
        title=unit.title,
        label=unit.label,
        precision=precision,
        curve=[],
        steps=plan.steps,
        image=blank[0],
        input=plan.net.reader.inputs_for(plan.layers, blank)[0],
    )


def _scoring(plan: Plan, units: Sequence[Unit]) -> Callable[[Activations], list[float]]:
    scorer, photos = Scorer(units, 1, plan.grids, plan.device), plan.photos(units)
    compared = plan.compared(units[0])
    wanted = plan.read(photos, compared) if photos is not None and compared else {}
    return lambda activations: scorer.combine(scorer.terms(activations, wanted)).tolist()


def _status(curve: Tensor, value: float, baseline: float, rose: bool) -> tuple[str, str | None]:
    broken = curve.isnan().nonzero()
    if len(broken):
        return (
            "failed",
            f"the activation or its gradient was NaN or infinite at step {int(broken[0]) + 1}",
        )
    if not math.isfinite(value) or not math.isfinite(baseline):
        return "failed", f"the activation was NaN or infinite after step {len(curve)}"
    if len(curve) and not rose:
        return "dead", "it got no further than its baseline, even with the rescue"
    return "ok", None


def _under_warps(plan: Plan, units: Sequence[Unit], pictures: Tensor) -> list[float]:
    """The mean score over warps that the optimizer never saw."""
    scorer, photos = Scorer(units, 1, plan.grids, plan.device), plan.photos(units)
    generators, compared = plan.generators(units, "verdict"), plan.compared(units[0])
    views = Views(
        UNSEEN_WARPS, generators, torch.zeros(_WARP_COUNT), pictures.shape[1:], plan.device
    )
    pictures, scores = pictures.to(plan.device), []
    for index in torch.arange(_WARP_COUNT, device=plan.device).split(1):
        wanted = (
            plan.read(views(photos, index), compared) if photos is not None and compared else {}
        )
        scores.append(scorer.combine(scorer.terms(plan.read(views(pictures, index)), wanted)))
    return torch.stack(scores).mean(0).tolist()


def _ranks(plan: Plan, units: Sequence[Unit], activations: Activations) -> list[int | None]:
    """For each unit, 1 if no other channel of the layer responds more to its picture."""
    first = units[0].terms[0]
    if not isinstance(first, Channel):
        return [None] * len(units)
    rivals = plan.sign * first.rivals(activations[first.layer], plan.grids[first.layer]).cpu()
    return [
        None if unit.channel is None else 1 + int((row > row[unit.channel]).sum())
        for unit, row in zip(units, rivals, strict=True)
    ]


def _thinned(curve: Tensor) -> list[float | None]:
    points = torch.linspace(0, len(curve) - 1, min(len(curve), _CURVE_POINTS)).round().long()
    return [_finite(float(f"{value:.5g}")) for value in curve[points].tolist()]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
