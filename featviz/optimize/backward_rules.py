"""The backward rules that a recipe asks for, step by step through one stage.

The default method gives early layers the true gradient. Middle ones get only the rules for ReLUs
and branches, since the rest would weaken their textures. A model that starts from large patches
gets only the rule for branches: with the others, its pictures lose their detail. Only `classic`
needs `no_grid`, since the default's warps leave no grid. What a custom `autograd.Function` does
inside keeps its own gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from featviz.network import Layer
from featviz.network.backward.held_factors import HeldFactors
from featviz.network.backward.rules import BackwardRules, Rule, StraightThrough
from featviz.network.backward.soft_bends import SoftBends
from featviz.network.backward.soft_gradient import Anatomy, QuietBranches, SoftGates
from featviz.network.backward.soft_sampling import NoGrid, SoftPooling
from featviz.network.borrow import frozen
from featviz.optimize.plan import Plan

_HARDEST = 1e-4
# A recipe's `branches` holds for up to this many blocks in a row. With more, each is quieted more,
# since there are so many more long paths, up to the third power of the setting.
_FEW_BLOCKS, _MOST_POWER = 8, 3


class StageRules:
    """`progress` is `(steps,)`: how far through the whole run each step lies, in 0..1."""

    def __init__(self, plan: Plan, progress: Tensor) -> None:
        self.plan, recipe = plan, plan.recipe
        holds = {
            "gate": recipe.hold_gates,
            "norm": recipe.hold_norm,
            "attention": recipe.hold_attention,
        }
        self._stopped = dict.fromkeys(kind for kind, ends in holds.items() if set(ends) == {1})
        ramps = {
            kind: 1 - _ramp(ends, progress)
            for kind, ends in holds.items()
            if any(ends) and kind not in self._stopped
        }
        if any(recipe.soft_gates):
            ramps["softness"] = _ramp(recipe.soft_gates, progress).clamp(min=_HARDEST)
        if set(recipe.branches) != {1}:
            power = min(max(plan.anatomy.depth / _FEW_BLOCKS, 1), _MOST_POWER)
            ramps["branch"] = _ramp(recipe.branches, progress) ** power
        self._names = list(ramps)
        self._table = torch.stack([*ramps.values()], 1).to(plan.device) if ramps else None
        is_soft = ramps or self._stopped or recipe.soft_bends
        self._anatomy = plan.anatomy if is_soft else Anatomy()
        self._spreads = torch.tensor(self._anatomy.spreads).to(plan.device)
        self._centred = plan.last_map if recipe.centre and not plan.net.members else None
        self._learning = [x for x in plan.net.module.parameters() if x.requires_grad]
        self._bells: dict[torch.Size, Tensor] = {}

    @contextlib.contextmanager
    def at(self, step: Tensor, others: Sequence[Rule]) -> Iterator[None]:
        """Wrap the forward pass of the step whose index is in `step`. `others` apply as well."""
        row = () if self._table is None else self._table.index_select(0, step)[0].unbind()
        rules = [*self._rules(dict(zip(self._names, row, strict=True))), *others]
        with contextlib.ExitStack() as stack:
            if self._centred:
                stack.enter_context(self.plan.net.reader.tapping(self._centred, self._centre))
            if rules:
                stack.enter_context(frozen(self._learning))
                stack.enter_context(BackwardRules(*rules))
            yield

    def _rules(self, now: dict[str, Tensor]) -> Iterator[Rule]:
        """`now` has this step's value of each ramp that is on."""
        recipe, anatomy = self.plan.recipe, self._anatomy
        if any(response.straight_through for response in self.plan.responses):
            yield StraightThrough()
        if "softness" in now and anatomy.spreads:
            yield SoftGates(anatomy, now["softness"], self._spreads)
        if "branch" in now and anatomy.branches:
            yield QuietBranches(anatomy, now["branch"])
        if recipe.soft_bends and anatomy.bends:
            yield SoftBends(anatomy.bends, recipe.soft_bends)
        if any(anatomy.factors):
            yield HeldFactors(anatomy.factors, {**now, **self._stopped}, recipe.soft_bends)
        if recipe.soft_pools:
            yield SoftPooling()
        if recipe.no_grid:
            yield NoGrid()

    def _centre(self, layer: Layer, output: Tensor) -> Tensor:
        """Weigh the gradient at each position by a Gaussian."""
        assert layer.layout is not None
        if output.shape not in self._bells:
            bell = torch.ones([1] * output.ndim, device=output.device)
            for axis in layer.layout.positions:
                length = output.shape[axis]
                places = (torch.arange(length, device=output.device) + 0.5) / length
                away = (places - 0.5) / self.plan.recipe.centre
                along = (-away.square() / 2).softmax(0) * length
                bell = bell * along.view(-1, *[1] * (output.ndim - 1 - axis))
            self._bells[output.shape] = bell.to(output)
        if output.requires_grad:
            output.register_hook(self._bells[output.shape].mul)
        return output


def _ramp(ends: Sequence[float], progress: Tensor) -> Tensor:
    return ends[0] + (ends[-1] - ends[0]) * progress
