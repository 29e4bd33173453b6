"""The rescue: a step that finds the units which are silent, and lets a gradient reach them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from featviz.network.backward import blocked_gates
from featviz.network.backward.rules import Rule
from featviz.network.devices.choice import is_host
from featviz.objectives.terms import Channel
from featviz.optimize.gradient import Gradient
from featviz.optimize.step import Reading, Step

_UNCHANGED = 1e-30


class RescuedStep(Step):
    """A term is silent while it stays at its floor: 0, or where its gradient last vanished."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.signs = self.scorer.signs * self.plan.sign
        self.floors = torch.zeros_like(self.signs)
        self.batch_first = all(layer.batch_axis in (0, None) for layer in self.plan.layers)
        self.in_need = torch.ones(len(self.signs), dtype=torch.bool, device=self.plan.device)
        # A CPU can look for free whether any unit needs help. A GPU would have to wait for it, so
        # there the caller switches `helping`, and `needed` shows afterwards who has lacked it.
        self.looks = self.helping = is_host(self.plan.device)
        self.needed = torch.zeros_like(self.in_need)

    def forward(self, picture: Tensor, more_rules: Sequence[Rule] = ()) -> Reading:
        if self.in_need.any() if self.looks else self.helping:
            more_rules = [*more_rules, blocked_gates.RememberGateInputs()]
        return super().forward(picture, more_rules)

    def backward(self, reading: Reading, picture: Tensor) -> Gradient:
        gradient = super().backward(replace(reading, gain=self._steered(reading)), picture)
        values = reading.terms.detach().float()
        self.floors.copy_(torch.where(gradient.has_vanished[:, None], values, self.floors))
        return gradient

    def state(self) -> list[Tensor]:
        return [*super().state(), self.floors, self.in_need, self.needed]

    def _steered(self, reading: Reading) -> Tensor:
        """What to raise at this step. Its graph gets surrogate gradients for the silent units."""
        gain, terms, activations = reading.gain, reading.terms, reading.activations
        values, wants_more, informed = terms.detach().float(), self.signs > 0, self.in_need.clone()
        silent = ((values - self.floors).abs() <= _UNCHANGED) & (wants_more | (self.floors != 0))
        self.in_need.copy_(silent.any(1))
        for column, term in enumerate(self.scorer.form):
            if isinstance(term, Channel) and blocked_gates.own_dip(activations[term.layer]):
                below = (values[:, column] <= 0) & wants_more[:, column]
                self.in_need |= below
                if self.helping:
                    surrogate = blocked_gates.Surrogate(below, informed, self.batch_first)
                    blocked_gates.straighten_own_dip(activations[term.layer], surrogate)
        self.needed |= self.in_need
        if not self.helping or (self.looks and not silent.any()):
            return gain
        if len(self.scorer.form) > 1:
            # In a sum, the other terms' gradient would hold the gate open. The silent terms get
            # every second step to themselves, so that a dead one can't starve the rest.
            silent = silent & (self.index % 2 == 0)
            gain = torch.where(silent.any(1), (terms * self.signs * silent).sum(1), gain)
        blocked_gates.open_blocked_gates(
            gain, blocked_gates.Surrogate(silent.any(1), informed, self.batch_first)
        )
        return gain
