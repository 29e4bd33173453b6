"""Ascent under a budget of contrast: the canvas, and its optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from featviz.methods.canvas import Canvas

_START = 0.02  # the length of the starting noise, as a share of the first step's reach
_ROUNDS = 8  # each finds more of the values that the range holds back
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Budget(Canvas):
    """The leaf is the stimulus less mid-gray, in the model's units. Its length is at most `norm`.

    Without a `norm`, it is as long as it can be before any value would leave the input's range.
    """

    gain: Tensor  # (channels, *space): how far the model's input moves from black to white
    mask: Tensor  # (*space), in 0..1
    norm: float | None

    @cached_property
    def _limits(self) -> Tensor:
        return self.gain * self.mask / 2

    def reach(self, leaf: Tensor) -> Tensor:
        """The length of which each picture's step is a share."""
        if self.norm is None:
            return _lengths(leaf).maximum(self._limits.max())
        return self._limits.norm().clamp(max=self.norm)

    def noise(self, generator: torch.Generator) -> Tensor:
        noise = torch.randn(1, self.channels, *self.space, generator=generator)
        noise = noise.to(self.device) * self.mask
        return noise / noise.norm() * _START * self._limits.max().clamp(max=self.norm or torch.inf)

    def field(self, leaf: Tensor) -> Tensor:
        """The values stay, and their gradient is weighed by the mask."""
        return leaf.detach() + self.mask * (leaf - leaf.detach())

    def picture(self, field: Tensor) -> Tensor:
        return 0.5 + field / self.gain

    def from_picture(self, picture: Tensor) -> Tensor:
        return (picture - 0.5) * self.gain

    def confine(self, leaf: Tensor) -> None:
        """The nearest stimulus within both bounds is the leaf, scaled down and then clipped."""
        limits, sizes = self._limits, leaf.abs()
        if self.norm is None:
            excess = (sizes / limits.clamp(min=_TINY)).flatten(1).amax(1).clamp(min=1)
            scale = 1 / excess.view(-1, *[1] * (leaf.ndim - 1))
        else:
            scale = (self.norm / _lengths(leaf)).clamp(max=1)
            for _ in range(_ROUNDS):
                is_clipped = sizes * scale > limits
                left = (self.norm**2 - _lengths(limits * is_clipped).square()).clamp(min=0)
                scale = (left.sqrt() / _lengths(sizes * ~is_clipped)).clamp(scale, scale * 0 + 1)
        leaf.mul_(scale).clamp_(-limits, limits)


class FixedLengthSteps(torch.optim.Optimizer):
    """Steps of a set length along the gradient. Adam would rescale each pixel."""

    def __init__(self, leaf: Tensor, momentum: float, reach: Callable[[Tensor], Tensor]) -> None:
        super().__init__([leaf], {"lr": 0.0})
        self.leaf, self.momentum, self.reach = leaf, momentum, reach

    def step(self, closure: Any = None) -> Any:
        leaf, gradient = self.leaf, self.leaf.grad
        assert gradient is not None
        heading = self.state[leaf].setdefault("heading", torch.zeros_like(leaf))
        heading.mul_(self.momentum).add_(gradient / _lengths(gradient))
        leaf -= heading * (self.param_groups[0]["lr"] * self.reach(leaf) / _lengths(heading))


def _lengths(batch: Tensor) -> Tensor:
    axes = tuple(range(1, batch.ndim))
    return torch.linalg.vector_norm(batch, dim=axes, keepdim=True).clamp(min=_TINY)
