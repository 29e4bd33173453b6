"""A canvas that is a small network from a place to its colour (Stanley 2007).

Its size and its activation are those of Mordvintsev et al. 2018.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.methods.canvas import Canvas

_LAYERS, _WIDTH = 8, 24
_REACH = math.sqrt(3)  # of the coordinates, which then have a variance of 1
# For a standard normal input: the deviation of atan, and the mean and the deviation of its square.
_DEVIATION, _SQUARE_MEAN, _SQUARE_DEVIATION = 0.67, 0.45, 0.4
_FAINT = 0.5  # the gain of the last layer, if the picture starts with a pattern
_MOST_PLACES = 1 << 17  # at once, so that a large picture takes little memory


@dataclass(frozen=True, eq=False)
class Cppn(Canvas):
    """The field is the network's weights, `(batch, weights)`. They hold at every size."""

    starts_gray: bool = True

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        """Each layer's outputs, and its inputs with one more for the bias."""
        hidden = [(_WIDTH, 2 * _WIDTH + 1)] * (_LAYERS - 1)
        return [(_WIDTH, len(self.space) + 1), *hidden, (self.channels, 2 * _WIDTH + 1)]

    @cached_property
    def _places(self) -> Tensor:
        """`(axes, places)`. The longest axis has the full reach, so that circles stay round."""
        lines = [(2 * torch.arange(n) + 1 - n) * (_REACH / max(self.space)) for n in self.space]
        return torch.stack(torch.meshgrid(*lines, indexing="ij")).flatten(1).to(self.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        layers = [torch.randn(x, generator=generator) / math.sqrt(x[1] - 1) for x in self._shapes]
        layers[-1] *= 0 if self.starts_gray else _FAINT
        return torch.cat([layer.flatten() for layer in layers])[None].to(self.device)

    def picture(self, field: Tensor) -> Tensor:
        parts = field.split([math.prod(shape) for shape in self._shapes], 1)
        layers = [x.unflatten(1, shape) for x, shape in zip(parts, self._shapes, strict=True)]
        colours = [_colours(layers, x) for x in self._places.split(_MOST_PLACES, 1)]
        return torch.cat(colours, 2).sigmoid().unflatten(2, self.space)

    def from_picture(self, picture: Tensor) -> Tensor:
        raise FeatvizError("a CPPN can't start from a photo.", "Choose another method.canvas.")


def at_most(space: Sequence[int], side: int | None, of: Sequence[int] = ()) -> tuple[int, ...]:
    """The lengths, shrunk as much as it takes for those `of` a picture to fit this side."""
    scale = min(side / max(of or space), 1) if side else 1
    return tuple(max(round(length * scale), 1) for length in space)


def _colours(layers: list[Tensor], places: Tensor) -> Tensor:
    first, *others = layers
    values = torch.baddbmm(first[..., -1:], first[..., :-1], places.expand(len(first), -1, -1))
    for layer in others:  # the weights are standardized in place of the values, which is cheaper
        bent, (plain, squared, bias) = values.atan(), layer.split(_WIDTH, 2)
        plain, squared = plain / _DEVIATION, squared / _SQUARE_DEVIATION
        values = torch.baddbmm(bias - _SQUARE_MEAN * squared.sum(2, keepdim=True), plain, bent)
        values = torch.baddbmm(values, squared, bent.square())
    return values
