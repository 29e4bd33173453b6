"""Why a unit broke or didn't move, found by running it again: the operation, and a way round it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featviz.network.backward.blocked_gates import nodes_under
from featviz.network.batch_statistics import why_erased
from featviz.network.modes import GATES
from featviz.network.outputs import tensors_in
from featviz.network.probing.products import name_of
from featviz.objectives import Unit
from featviz.objectives.terms import Channel, Direction, WholeLayer
from featviz.optimize.plan import Plan

_NORMS = re.compile(r"(instance|group|layer|rms|batch)_norm|normalize|(log_)?softmax")
_STILL = 1e-3  # a score that moves by less than this share of its map's spread is constant
_NEEDS_MARGIN = {"sqrt", "rsqrt", "log", "log2", "log10", "pow", "div", "truediv", "reciprocal"}
_ENDS = {"relu": (0,), "relu6": (0, 6), "sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}


def why_broken(plan: Plan, unit: Unit, pictures: Tensor) -> str:
    """The first operation whose result or gradient isn't finite on these pictures, or nothing."""
    leaf, faults = pictures.detach().clone().requires_grad_(), list[str]()

    def check(name: str, results: Any, arrivals: Any) -> None:
        if _are_finite(arrivals) and not _are_finite(results):
            faults.append(name)

    with torch.enable_grad():
        with _Calls() as calls:
            score = _score(plan, unit, leaf)
        if score.isfinite().all() and score.requires_grad:
            for node in nodes_under(score):
                name = re.sub(r"Backward\d*", "", node.name()).lower()
                node.register_hook(lambda *pair, name=name: check(name, *pair))
            torch.autograd.grad(score.sum(), leaf, allow_unused=True)
    what, name = ("gradient", faults[0]) if faults else ("result", calls.broken)
    if not name or (score.isfinite().all() and not faults):
        return ""
    way = (
        "Keep its argument above zero, as by adding 1e-12" if name in _NEEDS_MARGIN else "Mend that"
    )
    return f", starting with the {what} of {name}(). {way}, or choose a layer before it"


@torch.no_grad()
def why_still(plan: Plan, unit: Unit, pictures: Tensor) -> str:
    """What holds the score at one value on these pictures, the drawn one first, or nothing."""
    term = unit.only
    if erased := why_erased(plan.net, plan.layers):
        return erased
    if not isinstance(term, Channel | Direction | WholeLayer):
        return ""
    with _Calls() as calls:
        values = plan.read(pictures)[term.layer].float()
    maps = term.maps([term], values)  # type: ignore[list-item]
    scores = _score(plan, unit, pictures)
    gate = next((x for x in calls.names[::-1] if x in GATES), "")
    end = _ENDS.get(gate, (0,) if gate else ())[:: plan.sign]
    at_end = end[-1:] if plan.sign < 0 or len(end) > 1 else ()
    if at_end and scores[0] == at_end[0]:
        feeder = plan.net.names.feeder(plan.target)
        way = f"layer={feeder.name}" if feeder else "the layer before it"
        limit = "floor" if plan.sign < 0 else "ceiling"
        return f"it is already at {at_end[0]}, the {limit} of {gate}(). Draw what goes in: {way}"
    spread = values.std() if isinstance(term, WholeLayer) or maps is None else maps.std()
    is_mean = maps is not None and not term.is_peak
    if not is_mean or not scores.max() - scores.min() <= _STILL * spread > 0:
        return ""
    norm = next((x for x in calls.names[::-1] if _NORMS.fullmatch(x)), None)
    way = "one channel" if isinstance(term, WholeLayer) else "its strongest place, with pool=max"
    held = f"{norm}() holds its mean constant" if norm else "its mean is constant"
    return f"{held}, though it is alive. Draw {way}"


def _score(plan: Plan, unit: Unit, pictures: Tensor) -> Tensor:
    activations = plan.read(pictures)
    return plan.scores([unit] * len(pictures), activations, activations)


def _are_finite(values: Any) -> bool:
    return all(x.isfinite().all() for _, x in tensors_in(values) if x.is_floating_point())


class _Calls(TorchFunctionMode):
    """Notes the functions that a pass calls, and the one that first made NaN or infinity."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.broken = ""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [x for _, x in tensors_in((args, kwargs)) if x.grad_fn is not None]
        was_finite = _are_finite(given)
        result = func(*args, **(kwargs or {}))
        self.names.append(name_of(func))
        if given and isinstance(result, Tensor) and result.is_floating_point():
            is_finite = _are_finite(result)
            if was_finite != is_finite:  # a softmax mends the infinities of a mask
                self.broken = "" if is_finite else self.broken or self.names[-1]
        return result
