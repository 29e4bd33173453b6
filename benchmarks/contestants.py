"""The rows of the comparison. Each draws the same units, and reports its seconds a picture."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import yaml
from torch import Tensor

import featviz as fv
from benchmarks import peers
from benchmarks.measuring import in_turns, timed
from benchmarks.subjects import SIZE, Cut, Subject, subject
from featviz import methods
from featviz.accelerate.machine import keeping_memory
from featviz.optimize.batches import Batches
from featviz.optimize.plan import Plan, make_plan
from featviz.optimize.request import Request


@dataclass(frozen=True)
class Contest:
    model: str
    units: dict[str, list[int]]
    device: str
    precision: str
    full: bool  # time all of lucent's steps, not a sample of them


@dataclass
class Entry:
    seconds: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, Tensor] = field(default_factory=dict)
    floors: dict[str, list[float]] = field(default_factory=dict)


def enter(row: str, contest: Contest, budgets: dict[str, float]) -> Entry:
    """`budgets` are featviz's seconds a picture, for the row that is cut to them."""
    on, entry = subject(contest.model, contest.device), Entry()
    net = fv.Network(
        on.model,
        (3, SIZE, SIZE),
        mean=on.mean,
        std=on.std,
        device=contest.device,
        precision=contest.precision,
    )
    for layer, channels in contest.units.items():
        if row in ("lucent", "expert") and not contest.full:
            entry.seconds[layer] = peers.LUCENT_STEPS * peers.lucent_step(
                on, layer, row == "expert"
            )
            continue
        if row in ("lucent", "expert", "lucent-cut"):
            steps = peers.LUCENT_STEPS
            if row == "lucent-cut":
                steps = max(round(budgets[layer] / peers.lucent_step(on, layer, True)), 1)
            draw = functools.partial(
                peers.lucent, on, layer, channels, steps=steps, expert=row != "lucent"
            )
        elif row == "dreamlens":
            draw = functools.partial(peers.dreamlens, on, layer, channels)
        else:
            options = _options(row, net, layer)
            _featviz(net, layer, channels[:1], options | {"steps": 1})  # as lucent is warmed
            draw = functools.partial(_featviz, net, layer, channels, options)
        seconds, entry.pictures[layer] = timed(draw)
        entry.seconds[layer] = seconds / len(channels)
        if row == "pyramid":
            entry.floors[layer] = _floors(on, net, layer, channels)
    return entry


def _options(row: str, net: fv.Network, layer: str) -> dict[str, Any]:
    """From `METHOD`, `METHOD:SHARE` (of its steps) or `METHOD:KEY=VALUE`."""
    method, _, change = row.partition(":")
    key, is_setting, value = change.partition("=")
    if is_setting:
        return {"method": method, key: yaml.safe_load(value)}
    steps = round(float(change) * _plan(net, layer, method).steps) if change else None
    return {"method": method, "steps": steps}


def _featviz(net: fv.Network, layer: str, channels: list[int], options: dict[str, Any]) -> Tensor:
    results = fv.render(net, fv.channel(layer, channels), **options)
    return torch.stack([result.image for result in results])


def _plan(net: fv.Network, layer: str, method: str) -> Plan:
    with net.borrow():
        return make_plan(Request.of(net, methods.load(method)), next(fv.channel(layer).units(net)))


def _floors(on: Subject, net: fv.Network, layer: str, channels: list[int]) -> list[float]:
    """Seconds a picture for the bare passes at featviz's sizes, steps, batch and precision.

    First on the cut model, frozen and channels-last; then on featviz's own faster copy.
    """
    with net.borrow(), keeping_memory():
        batches = Batches(
            Request.of(net, methods.load("pyramid")), next(fv.channel(layer).units(net))
        )
        plan, tuned, batch = batches.plan, batches.fast, channels[: batches.size]
        tuned.choose(batch)
        weight = tuned.net.weight
        plain = copy.deepcopy(on.model).requires_grad_(False)
        models = [
            Cut(model, layer)
            for model in (
                plain.to(weight.dtype, memory_format=torch.channels_last),
                tuned.net.module,
            )
        ]

        def passes(model: Cut, space: tuple[int, ...]) -> None:
            inputs = weight.new_ones(len(batch), 3, *space).normal_().requires_grad_()
            torch.autograd.grad(model(inputs)[range(len(batch)), batch].sum(), inputs)

        totals = torch.zeros(2)
        for stage in (stage for stage in plan.stages if stage.steps):
            actions = [functools.partial(passes, x, plan.view_space(stage.space)) for x in models]
            totals += stage.steps * torch.tensor(in_turns(actions, 5)) / len(batch)
    return totals.tolist()
