"""Terms: the smallest objectives. Each reads one number an image from one layer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from featviz.errors import FeatvizError, running
from featviz.network.devices.placement import StraysMoved
from featviz.network.layer import base_name
from featviz.network.layout import Layout, at_position
from featviz.network.places import Places
from featviz.objectives.switches import ProjectOut, Switch, ZeroChannels, ZeroPlaces, scaled_place

# Activations `(batch, channels, *positions)` -> `(batch,)`.
Reader = Callable[[Tensor], Tensor]
_MAIN_CHANNELS = 8
_SMALLEST_COSINE = 0.1  # lucid's floor, which keeps the sign of the dot product


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def channel_means(activations: Tensor) -> Tensor:
    """`(batch, channels)`. A sum, unlike a mean, has a gradient that costs no memory."""
    if activations.ndim == 2:
        return widened(activations)
    axes = tuple(range(2, activations.ndim))
    return widened(activations).sum(axes) / math.prod(activations.shape[2:])


def as_rows(activations: Tensor) -> Tensor:
    """`(batch, positions, channels)`."""
    return widened(activations).reshape(*activations.shape[:2], -1).mT


def mismatch(activations: Tensor, reference: Tensor) -> Tensor:
    """The squared distance from the reference, as a share of the reference's own square."""
    values, wanted = widened(activations).flatten(1), widened(reference).flatten(1)
    return (values - wanted).square().sum(1) / wanted.square().sum(1).clamp(min=1e-30)


@dataclass(frozen=True)
class Site:
    """A layer in which units are switched off, for inputs of one size."""

    layout: Layout
    channels: int
    grid: tuple[int, ...]
    places: Places | None  # of its tokens
    windows: int

    def zeroing(self, channels: Iterable[int]) -> Switch:
        chosen = torch.zeros(self.channels, dtype=torch.bool)
        chosen[list(channels)] = True
        return ZeroChannels(self.layout, chosen)

    def zeroing_at(self, neurons: list[tuple[int, tuple[int, ...] | None]]) -> Switch:
        return ZeroPlaces(self.layout, neurons, self.channels, self.grid, self.places, self.windows)


@dataclass(frozen=True)
class Term(ABC):
    kind: ClassVar[str]
    is_peak: ClassVar[bool] = False  # its strongest position gives its score, and not the mean
    layer: str

    @property
    def shared(self) -> object:
        """What terms of this kind and layer must have in common to be read in one batch."""
        return None

    @classmethod
    @abstractmethod
    def reader(cls, terms: Sequence[Any], grid: tuple[int, ...], device: torch.device) -> Reader:
        """Read `terms[i]` from image `i`. `grid` is the layer's size on the finished picture."""

    @classmethod
    def guide(cls, terms: Sequence[Any], grid: tuple[int, ...], device: torch.device) -> Reader:
        """What the steps raise. It differs from the `reader` where that has no gradient."""
        return cls.reader(terms, grid, device)

    @classmethod
    def pooled(cls, maps: Tensor) -> Tensor:
        """The scores, from the `maps`."""
        if cls.is_peak:
            return widened(maps).reshape(*maps.shape[:2], -1).amax(2)
        return channel_means(maps)

    @classmethod
    def maps(cls, terms: Sequence[Any], activations: Tensor) -> Tensor | None:
        """`(batch, terms, *positions)`, before pooling. None if it has no such map."""
        return None

    @classmethod
    def switch(cls, terms: Sequence[Any], site: Site) -> Switch | None:
        """How these terms of one layer are made to read zero, or None if there is no way."""
        return None

    def __str__(self) -> str:
        return f"{self.kind}({self.layer})"


@dataclass(frozen=True)
class Channel(Term):
    kind = "channel"
    index: int

    def rivals(self, activations: Tensor, grid: tuple[int, ...]) -> Tensor:
        """This reading for every channel of the layer, `(batch, channels)`."""
        return self.pooled(activations)

    @classmethod
    def reader(
        cls, terms: Sequence[Channel], grid: tuple[int, ...], device: torch.device
    ) -> Reader:
        indices = torch.tensor([[term.index] for term in terms]).to(device)
        return lambda values: terms[0].rivals(values, grid).gather(1, indices)[:, 0]

    @classmethod
    def maps(cls, terms: Sequence[Channel], activations: Tensor) -> Tensor | None:
        indices = [term.index for term in terms]
        is_all = indices == list(range(activations.shape[1]))
        return activations if is_all else activations[:, indices]

    @classmethod
    def switch(cls, terms: Sequence[Any], site: Site) -> Switch:
        return site.zeroing(term.index for term in terms)

    def __str__(self) -> str:
        return f"{self.kind}({self.layer}, {self.index})"


@dataclass(frozen=True)
class Peak(Channel):
    """A channel at its strongest position."""

    kind = "peak"
    is_peak = True


@dataclass(frozen=True)
class Token(Channel):
    """A channel of the class token. Its layer is that view."""

    kind = "token"

    @classmethod
    def switch(cls, terms: Sequence[Token], site: Site) -> Switch:
        return site.zeroing_at([(term.index, None) for term in terms])

    def __str__(self) -> str:
        return f"token({base_name(self.layer)}, {self.index})"


@dataclass(frozen=True)
class Neuron(Channel):
    kind = "neuron"
    at: tuple[int, ...] | None

    @property
    def shared(self) -> object:
        return self.at

    def rivals(self, activations: Tensor, grid: tuple[int, ...]) -> Tensor:
        lengths = activations.shape[2:]
        if self.at is None:
            return widened(at_position(activations))
        if len(self.at) != len(grid) or any(x >= n for x, n in zip(self.at, grid, strict=True)):
            raise FeatvizError(
                f"at={list(self.at)} is outside '{self.layer}'.",
                f"At this size its positions are {list(grid)}, each counted from 0.",
            )
        return widened(at_position(activations, scaled_place(self.at, grid, lengths)))

    @classmethod
    def switch(cls, terms: Sequence[Neuron], site: Site) -> Switch:
        for term in terms:  # which refuses a place outside the layer
            term.rivals(torch.empty(0, 0, *site.grid), site.grid)
        return site.zeroing_at([(term.index, term.at) for term in terms])

    @classmethod
    def maps(cls, terms: Sequence[Channel], activations: Tensor) -> None:
        return None

    def __str__(self) -> str:
        place = "".join(f", {x}" for x in self.at or ())
        return f"neuron({self.layer}, {self.index}{place})"


@dataclass(frozen=True)
class WholeLayer(Term):
    """The mean square of all activations, as in DeepDream."""

    kind = "layer"

    @classmethod
    def reader(cls, terms: Sequence[Term], grid: tuple[int, ...], device: torch.device) -> Reader:
        return lambda values: channel_means(widened(values).square()).mean(1)

    @classmethod
    def maps(cls, terms: Sequence[Term], activations: Tensor) -> Tensor:
        return widened(activations).square().mean(1, keepdim=True).repeat_interleave(len(terms), 1)

    @classmethod
    def switch(cls, terms: Sequence[Term], site: Site) -> Switch:
        return site.zeroing(range(site.channels))


@dataclass(frozen=True)
class Direction(Term):
    """The mean over positions of `dot * cosine ** power`."""

    kind = "direction"
    vector: Tensor
    power: float
    row: int = field(compare=False)
    file: str = field(default="", compare=False)

    @property
    def shared(self) -> object:
        return self.power

    @classmethod
    def reader(
        cls, terms: Sequence[Direction], grid: tuple[int, ...], device: torch.device
    ) -> Reader:
        vectors = torch.stack([term.vector for term in terms]).to(device)[..., None]
        power = terms[0].power

        def read(values: Tensor) -> Tensor:
            values = widened(values).reshape(*values.shape[:2], -1)
            dots = (values * vectors).sum(1)
            if power:
                dots = _sharpened(dots, values.norm(dim=1) * vectors.norm(dim=1), power)
            return cls.pooled(dots[:, None])[:, 0]

        return read

    @classmethod
    def maps(cls, terms: Sequence[Direction], activations: Tensor) -> Tensor:
        values = widened(activations).reshape(*activations.shape[:2], -1)
        vectors = torch.stack([term.vector for term in terms]).to(values)
        dots, power = vectors @ values, terms[0].power
        if power:
            lengths = values.norm(dim=1, keepdim=True) * vectors.norm(dim=1, keepdim=True)
            dots = _sharpened(dots, lengths, power)
        return dots.view(len(dots), len(terms), *activations.shape[2:])

    @classmethod
    def switch(cls, terms: Sequence[Direction], site: Site) -> Switch:
        return ProjectOut(site.layout, torch.stack([term.vector for term in terms]))

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(filter(None, [self.layer, self.file, str(self.row)]))})"


@dataclass(frozen=True)
class PeakDirection(Direction):
    """A direction at its strongest position."""

    kind = "peak_direction"
    is_peak = True


def main_channels(term: Term | None) -> list[tuple[int, float]]:
    """The channels that weigh most in a term's vector, if it has one."""
    vector = getattr(term, "vector", torch.zeros(0))
    best = vector.topk(min(_MAIN_CHANNELS, len(vector)))
    return [x for x in zip(best.indices.tolist(), best.values.tolist(), strict=True) if x[1] > 0]


def _sharpened(dots: Tensor, lengths: Tensor, power: float) -> Tensor:
    return dots * (dots / lengths.clamp(min=1e-18)).clamp(min=_SMALLEST_COSINE) ** power


@dataclass(frozen=True)
class Custom(Term):
    kind = "custom"
    function: Callable[[Tensor], Tensor]

    @property
    def shared(self) -> object:
        return id(self.function)

    @classmethod
    def reader(cls, terms: Sequence[Custom], grid: tuple[int, ...], device: torch.device) -> Reader:
        def read_one(values: Tensor) -> Tensor:
            with running(str(terms[0])), StraysMoved(device):
                score = terms[0].function(widened(values).clone())
            if not isinstance(score, Tensor) or score.numel() != 1:
                got = f"shape {list(score.shape)}" if isinstance(score, Tensor) else repr(score)
                raise FeatvizError(
                    f"{terms[0]} must return a tensor with one score for each image, not {got}.",
                    f"It was given one image's activations, of the shape {list(values.shape)}.",
                )
            if values.requires_grad and not score.requires_grad:
                raise FeatvizError(f"{terms[0]} has no gradient.", "Compute it with torch alone.")
            return score.reshape(1).to(values.device)

        # One at a time, so that a function that averages the batch can't couple its images.
        return lambda values: torch.cat([read_one(one) for one in values.split(1)])

    def __str__(self) -> str:
        return f"custom({self.layer}, {getattr(self.function, '__name__', 'function')})"


@dataclass(frozen=True)
class Match(Term):
    """Minus the mismatch with a photo, whose activations follow the picture's in the batch."""

    kind = "match"

    @classmethod
    def reader(cls, terms: Sequence[Term], grid: tuple[int, ...], device: torch.device) -> Reader:
        return lambda values: -mismatch(*values.chunk(2))

    @classmethod
    def guide(cls, terms: Sequence[Term], grid: tuple[int, ...], device: torch.device) -> Reader:
        """The angle and the length apart, which near a match sum to the mismatch.

        In a sparse layer the mismatch itself falls fastest by silencing every unit for good.
        """

        def read(values: Tensor) -> Tensor:
            own, photo = widened(values).flatten(1).chunk(2)
            lengths = [x.norm(dim=1).clamp(min=1e-18) for x in (own, photo)]
            cosine = (own * photo).sum(1) / lengths[0] / lengths[1]
            return 2 * (cosine - 1) - (lengths[0] / lengths[1] - 1).square()

        return read


@dataclass(frozen=True)
class Caricature(Match):
    """How far the activations reach along a photo's, times their cosine. The photo gets 1."""

    kind = "caricature"

    @classmethod
    def reader(cls, terms: Sequence[Term], grid: tuple[int, ...], device: torch.device) -> Reader:
        def read(values: Tensor) -> Tensor:
            own, photo = widened(values).flatten(1).chunk(2)
            length = photo.norm(dim=1).clamp(min=1e-18)
            dots = (own * photo).sum(1)
            return _sharpened(dots, own.norm(dim=1) * length, 1) / length.square()

        return read

    @classmethod
    def guide(cls, terms: Sequence[Term], grid: tuple[int, ...], device: torch.device) -> Reader:
        return cls.reader(terms, grid, device)
