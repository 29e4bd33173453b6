"""The pixels that can reach one position of a layer, measured by a gradient that nothing blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featviz.errors import BACKWARD, running
from featviz.kinds.exemplars import Box
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.backward.rules import BackwardRules, Gate, Rule
from featviz.network.layer import Layer
from featviz.network.layout import at_position
from featviz.network.network import Network
from featviz.network.probing.probe import probe_pictures

_CORE = 4  # deviations of the gradient, which hold nearly all of it


@dataclass(frozen=True)
class ReceptiveField:
    """In pixels of an input of the size `space`. It ends where the input does."""

    space: tuple[int, ...]
    rows: range
    columns: range
    core: float  # the side of its middle part, which matters most (Luo et al. 2016)

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def box(self) -> Box:
        rows, columns, (high, wide) = self.rows, self.columns, self.space
        return Box(rows.start / high, columns.start / wide, rows.stop / high, columns.stop / wide)


def receptive_field(
    net: Network, layer: Layer, at: Sequence[int] | None, space: tuple[int, ...]
) -> ReceptiveField | None:
    """Of all channels at one position, by default the centre. None without a finite gradient."""

    def measure() -> Tensor | None:
        inputs = net.normalize(probe_pictures((net.shape[0], *space))).requires_grad_()
        with torch.random.fork_rng([]), _PoolCorners(), BackwardRules(_OpenGates()):
            values = at_position(net.reader.activations(inputs, [layer])[layer.name], at)
        if not values.requires_grad:
            return None
        mix = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values)
        with running(BACKWARD):
            return torch.autograd.grad(values, inputs, mix, allow_unused=True)[0]

    with torch.enable_grad():
        gradient = differentiating(net, measure)
    if gradient is None or not (gradient.isfinite().all() and gradient.any()):
        return None
    weights, spans, spreads = gradient.cpu().double().abs(), [], []
    for along in (weights.sum((0, 1, 3)), weights.sum((0, 1, 2))):
        reached, places, shares = (
            along.nonzero()[:, 0],
            torch.arange(len(along)),
            along / along.sum(),
        )
        spans.append(range(int(reached[0]), int(reached[-1]) + 1))
        spreads.append(float((shares * (places - (shares * places).sum()) ** 2).sum().sqrt()))
    core = min(max(_CORE * max(spreads), 1), max(map(len, spans)))
    return ReceptiveField(space, spans[0], spans[1], core)


class _OpenGates(Rule):
    def at_gate(self, gate: Gate) -> Tensor:
        return gate.run_with(lambda arrived: arrived)


class _PoolCorners(TorchFunctionMode):
    """A max pool also passes its gradient to the first and the last place of each window."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if "max_pool" not in getattr(func, "__name__", "") or not isinstance(result, Tensor):
            return result
        zeros = (args[0] - args[0].detach()).float()
        ramp = torch.arange(zeros.shape[2:].numel(), device=zeros.device).view(zeros.shape[2:])
        for slope in (ramp, -ramp):
            corner = func(zeros + slope, *args[1:], **(kwargs or {}))
            result = result + (corner - corner.detach()).to(result.dtype)
        return result
