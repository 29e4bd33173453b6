"""Decide at each step which units are silent, and help them."""

from __future__ import annotations

import torch
from torch import Tensor

from featviz.network.backward import blocked_gates
from featviz.network.backward.rules import Rule
from featviz.network.devices.choice import is_host
from featviz.objectives.scorer import Activations, Scorer
from featviz.objectives.terms import Channel
from featviz.optimize.plan import Plan

_UNCHANGED = 1e-30


class Rescue:
    """A term is silent while it stays at its floor: 0, or where its gradient last vanished."""

    def __init__(self, plan: Plan, scorer: Scorer) -> None:
        self.form, self.signs = scorer.form, scorer.signs * plan.sign
        self.floors = torch.zeros_like(self.signs)
        self.batch_first = all(layer.batch_axis in (0, None) for layer in plan.layers)
        self.in_need = torch.ones(len(self.signs), dtype=torch.bool, device=plan.device)
        # A CPU can look for free whether any unit needs help. A GPU would have to wait for it, so
        # there the caller switches `helping`, and `needed` shows afterwards who has lacked it.
        self.looks = self.helping = is_host(plan.device)
        self.needed = torch.zeros_like(self.in_need)

    def rules(self) -> list[Rule]:
        """What the forward pass must run under: nothing, once every unit fires."""
        idle = not self.in_need.any() if self.looks else not self.helping
        return [] if idle else [blocked_gates.RememberGateInputs()]

    def steer(self, gain: Tensor, terms: Tensor, activations: Activations, step: Tensor) -> Tensor:
        """What to raise at this step. Its graph gets surrogate gradients for the silent units."""
        values, wants_more, informed = terms.detach().float(), self.signs > 0, self.in_need.clone()
        silent = ((values - self.floors).abs() <= _UNCHANGED) & (wants_more | (self.floors != 0))
        self.in_need.copy_(silent.any(1))
        for column, term in enumerate(self.form):
            if isinstance(term, Channel) and blocked_gates.own_dip(activations[term.layer]):
                below = (values[:, column] <= 0) & wants_more[:, column]
                self.in_need |= below
                if self.helping:
                    surrogate = blocked_gates.Surrogate(below, informed, self.batch_first)
                    blocked_gates.straighten_own_dip(activations[term.layer], surrogate)
        self.needed |= self.in_need
        if not self.helping or (self.looks and not silent.any()):
            return gain
        if len(self.form) > 1:
            # In a sum, the other terms' gradient would hold the gate open. The silent terms get
            # every second step to themselves, so that a dead one can't starve the rest.
            silent = silent & (step % 2 == 0)
            gain = torch.where(silent.any(1), (terms * self.signs * silent).sum(1), gain)
        blocked_gates.open_blocked_gates(
            gain, blocked_gates.Surrogate(silent.any(1), informed, self.batch_first)
        )
        return gain

    def learn(self, terms: Tensor, vanished: Tensor) -> None:
        self.floors.copy_(torch.where(vanished[:, None], terms.detach().float(), self.floors))
