"""Measure finished pictures on the user's own model, and say how far to trust each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from featviz.errors import plural
from featviz.images.pictures import as_saved
from featviz.methods.recipe import REFERENCE_SIZE, Distortions
from featviz.methods.views import Views
from featviz.network.modes import GATES
from featviz.network.probing.probe import probe_pictures
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations, field_of
from featviz.objectives.terms import Channel, Direction, Match
from featviz.optimize.failure_causes import why_broken, why_still
from featviz.optimize.lifelike import guarded
from featviz.optimize.outcome import Outcome
from featviz.optimize.plan import Plan
from featviz.result import Result

UNSEEN_WARPS = Distortions(rotate=8, scale=0.08, jitter=0.08 * REFERENCE_SIZE)
_WARP_COUNT = 4
_CURVE_POINTS = 64
_LAST_BITS = 1e-7
_CLEAR = 1000  # a rise this many times the difference of two readings needs no more of them
_MORE_READINGS = 6
_SPREADS_TO_BEAT = 3
_MOST_UNMATCHED = 0.5
_MATCH_BETTER = "Take more steps, or an earlier layer"
_ROUNDING = 16 * torch.finfo(torch.float32).eps


@torch.no_grad()
def judge(plan: Plan, units: Sequence[Unit], outcome: Outcome, precision: str) -> list[Result]:
    original = plan.request.net
    own = replace(plan, net=original)
    pictures, starts = (
        as_saved(x, rounded=not plan.is_stimulus) for x in (outcome.pictures, outcome.starts)
    )
    scores, activations = _scoring(own, units), own.read(pictures)
    values, baselines = scores(activations), scores(own.read(starts))
    spreads = _spreads(own, units, (pictures, starts), (values, baselines))
    warped = None if plan.is_stimulus else _under_warps(own, units, pictures)
    fires = _fires(own, units, pictures)
    members = [scores(replace(plan, net=x).read(pictures)) for x in original.members]
    seen = original.reader.space_for(plan.layers, tuple(pictures.shape[2:]))
    box = field_of(original, units[0], seen) if plan.steps and not plan.recipe.crop else None
    # Rounding error grows with the numbers that were summed, even where their sum is 0.
    is_sum = isinstance(units[0].only, Channel | Direction)
    sizes = scores({name: x.abs() for name, x in activations.items()}) if is_sum else values
    rounding = max(_ROUNDING, torch.finfo(original.weight.dtype).eps)
    inputs = own.inputs(pictures).to(original.weight.dtype)
    gray = own.inputs(torch.full_like(pictures[:1], 0.5))[0].cpu()
    pictures, inputs, curves = pictures.cpu(), inputs.cpu(), outcome.curves.cpu()
    ranks, reached = _ranks(plan, units, activations), outcome.had_gradient.tolist()

    results = []
    for row, unit in enumerate(units):
        value, baseline = values[row], baselines[row]
        noise = rounding * max(abs(value), abs(baseline), abs(sizes[row]))
        rose = plan.sign * (value - baseline) > max(noise, _SPREADS_TO_BEAT * spreads[row])
        is_held_down = plan.held and abs(value - baseline) > noise  # which the guard flags
        status, reason = "ok", _where_broken(curves[row], value, baseline)
        if reason:
            status = "failed"
            reason += why_broken(own, unit, torch.stack([starts[row].cpu(), pictures[row]]))
        elif plan.steps and not ((rose or is_held_down) and reached[row]):
            tried = torch.cat([pictures[row, None], probe_pictures(tuple(pictures.shape[1:]))])
            status = "dead"
            reason = why_still(own, unit, tried) or _why_dead(
                plan, reached[row], spreads[row] > noise
            )
        if status != "failed" and type(unit.only) is Match and -value > _MOST_UNMATCHED:
            status = "failed"
            reason = f"{-value:.0%} of the photo's activations stay unmatched. {_MATCH_BETTER}"
        measured = status == "ok" and rose
        survives = (
            (warped[row] - baseline) / (value - baseline) if measured and warped else math.nan
        )
        results.append(
            Result(
                layer=unit.layer,
                channel=unit.channel,
                activation=_finite(value),
                baseline=_finite(baseline),
                status=status,
                reason=reason,
                robustness=_finite(survives),
                norm=float((inputs[row].double() - gray).norm()) if plan.is_stimulus else None,
                members=[_finite(x[row]) for x in members],
                box=box,
                crop=plan.recipe.usual_crop,
                selectivity=ranks[row] if status == "ok" else None,
                fires=fires[row] if status != "failed" else None,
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
    return [guarded(own, unit, result) for unit, result in zip(units, results, strict=True)]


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
    photos, compared = plan.photos(units), plan.compared(units[0])
    on_photos = plan.read(photos, compared) if photos is not None and compared else {}
    return lambda activations: plan.scores(units, activations, on_photos).tolist()


def _where_broken(curve: Tensor, value: float, baseline: float) -> str | None:
    if len(broken := curve.isnan().nonzero()):
        return f"the activation or its gradient was NaN or infinite at step {int(broken[0]) + 1}"
    if not math.isfinite(value) or not math.isfinite(baseline):
        return f"the activation was NaN or infinite after step {len(curve)}"
    return None


def _why_dead(plan: Plan, reached: bool, noisy: bool) -> str:
    """What was tried, and no more than that."""
    steps = plural(plan.steps, "step")
    if not reached:
        return f"no gradient reached its picture in {steps}, even with the rescue"
    usual = sum(stage.steps for stage in plan.recipe.schedule(plan.stages[-1].space, None))
    advice = f". The method takes {usual}, so try more steps" if plan.steps < usual else ""
    past = "the noise of its own readings" if noisy else "its baseline"
    return f"it got no further than {past} in {steps}{advice}"


def _spreads(
    plan: Plan, units: Sequence[Unit], batches: Sequence[Tensor], first: Sequence[list[float]]
) -> list[float]:
    """How much each unit's readings of these batches vary, summed over the batches.

    They are read again in another order, changed in their last bits so that rounding falls
    otherwise. One reading is enough where the differences between batches dwarf it.
    """
    scores, generator = _scoring(plan, units[::-1]), torch.Generator().manual_seed(0)

    def read_again(pictures: Tensor) -> list[float]:
        bits = torch.randn(pictures.shape[1:], generator=generator).to(pictures) * _LAST_BITS
        return scores(plan.read(pictures.flip(0) + bits))[::-1]

    readings = [list(first), [read_again(batch) for batch in batches]]
    one, other = torch.tensor(readings).nan_to_num(0, 0, 0)
    if (
        plan.net.probe.samples
        or ((one - other).abs().sum(0) * _CLEAR > one.diff(dim=0).abs()).any()
    ):
        readings += [[read_again(batch) for batch in batches] for _ in range(_MORE_READINGS)]
    return torch.tensor(readings).nan_to_num(0, 0, 0).std(0).sum(0).tolist()


def _fires(plan: Plan, units: Sequence[Unit], pictures: Tensor) -> list[bool | None]:
    """Whether each channel gets through the gate that follows it, anywhere on its picture."""
    gate = plan.net.probe.gate_after.get(plan.target.name)
    if gate is None or gate.layout != plan.target.layout or plan.recipe.minimize:
        return [None] * len(units)
    passed = plan.read(pictures, [gate])[gate.name]
    peaks = passed.reshape(*passed.shape[:2], -1).amax(2).cpu()
    return [
        None if unit.channel is None else bool(row[unit.channel] > GATES[gate.type])
        for unit, row in zip(units, peaks, strict=True)
    ]


def _under_warps(plan: Plan, units: Sequence[Unit], pictures: Tensor) -> list[float]:
    """The mean score over warps that the optimizer never saw."""
    photos, compared = plan.photos(units), plan.compared(units[0])
    generators, shape = plan.generators(units, "verdict"), pictures.shape[1:]
    views = Views(UNSEEN_WARPS, generators, torch.zeros(_WARP_COUNT), shape, plan.device)
    pictures, scores = pictures.to(plan.device), []
    for index in torch.arange(_WARP_COUNT, device=plan.device).split(1):
        on_photos = {}
        if photos is not None and compared:
            on_photos = plan.read(views(photos, index), compared)
        scores.append(plan.scores(units, plan.read(views(pictures, index)), on_photos))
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
