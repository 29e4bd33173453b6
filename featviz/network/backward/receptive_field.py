"""The pixels that can reach a position or a unit, measured by a gradient that nothing blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featviz.errors import BACKWARD, running
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.backward.rules import BackwardRules, Gate, Rule
from featviz.network.layer import Layer
from featviz.network.layout import at_position
from featviz.network.network import Network
from featviz.network.probing.probe import probe_pictures
from featviz.records.photos import Box

_CORE = 4  # deviations of the gradient, which hold nearly all of it
_REACH = 3  # deviations to each side, beyond which a unit's own field ends
_AROUND = 5  # pixels over which a unit's squared gradient is averaged, which evens out its bars
_FLOOR = 0.15  # of the peak of that. Fitted weights have noise under it, all over the picture


@dataclass(frozen=True)
class ReceptiveField:
    """In pixels of an input of the size `space`. It ends where the input does."""

    space: tuple[int, ...]
    rows: range
    columns: range
    core: float  # the side of its middle part, which matters most (Luo et al. 2016)
    centre: tuple[float, float]  # its row and column, where the first pixel's middle is at 0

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
    weights = _weights(net, layer, space, lambda values: at_position(values, at))
    if weights is None:
        return None
    rows, columns = _reached(weights)
    spread = max(deviation for _, deviation in moments(weights.sum((0, 1))))
    core = min(max(_CORE * spread, 1), max(len(rows), len(columns)))
    centre = (rows[0] + rows[-1]) / 2, (columns[0] + columns[-1]) / 2
    return ReceptiveField(space, rows, columns, core, centre)


def field_of_score(
    net: Network, layer: Layer, score: Callable[[Tensor], Tensor], space: tuple[int, ...]
) -> ReceptiveField | None:
    """Of one `score` of a layer's activations. None without a finite gradient.

    Every pixel may reach a unit of a linear layer, so its field is where its gradient is strong.
    """
    weights = _weights(net, layer, space, score)
    if weights is None:
        return None
    # Each picture counts alike, however hard it drives the unit.
    energy = F.normalize(weights.flatten(1), eps=1e-300).view_as(weights).square().sum((0, 1))
    energy = F.avg_pool2d(F.pad(energy[None], [_AROUND // 2] * 4), _AROUND, 1)[0]
    (row, high), (column, wide) = moments((energy - _FLOOR * energy.max()).relu())
    # Squared and cut at the floor, a Gaussian keeps half of its deviation.
    deviation = 2 * max(high, wide)
    rows, columns = (
        _within(span, middle, _REACH * deviation)
        for span, middle in zip(_reached(weights), (row, column), strict=True)
    )
    core = min(max(_CORE * deviation, 1), max(len(rows), len(columns)))
    return ReceptiveField(space, rows, columns, core, (row, column))


def _weights(
    net: Network, layer: Layer, space: tuple[int, ...], read: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """The size of the gradient of what is `read`, on each of the probe pictures."""

    def measure() -> Tensor | None:
        inputs = net.normalize(probe_pictures((net.shape[0], *space))).requires_grad_()
        with torch.random.fork_rng([]), _PoolCorners(), BackwardRules(_OpenGates()):
            values = read(net.reader.activations(inputs, [layer])[layer.name])
        if not values.requires_grad:
            return None
        mix = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values)
        with running(BACKWARD):
            return torch.autograd.grad(values, inputs, mix, allow_unused=True)[0]

    with torch.enable_grad():
        gradient = differentiating(net, measure)
    if gradient is None or not (gradient.isfinite().all() and gradient.any()):
        return None
    return gradient.cpu().double().abs()


def _reached(weights: Tensor) -> list[range]:
    """The rows and the columns from the first that has any weight to the last."""
    lines = (weights.sum(others).nonzero()[:, 0] for others in ((0, 1, 3), (0, 1, 2)))
    return [range(int(line[0]), int(line[-1]) + 1) for line in lines]


def _within(span: range, middle: float, reach: float) -> range:
    first, last = math.floor(middle - reach), math.ceil(middle + reach)
    return range(max(span.start, first), min(span.stop, last + 1))


def moments(weights: Tensor) -> list[tuple[float, float]]:
    """The mean and the deviation of the places along each axis of a map."""
    found = []
    for axis, length in enumerate(weights.shape):
        along = weights.movedim(axis, 0).reshape(length, -1).sum(1)
        places, shares = torch.arange(length), along / along.sum()
        mean = (shares * places).sum()
        found.append((float(mean), float((shares * (places - mean) ** 2).sum().sqrt())))
    return found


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
