"""The ways in which a layer's output is changed so that some of its units read zero."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from featviz.network.layout import Layout, at_position
from featviz.network.places import Places
from featviz.objectives.mixture import Mixture

_CLEARINGS = 4


@dataclass(frozen=True, eq=False)
class Switch:
    """Call it with a layer's output, as its module returns it, to change that in place."""

    layout: Layout
    _placed: dict[object, Tensor] = field(default_factory=dict, kw_only=True)

    def __call__(self, output: Tensor) -> None:
        raise NotImplementedError

    def _channels_last(self, output: Tensor) -> Tensor:
        """A view. Special tokens are part of it, since they carry each channel too."""
        axis = self.layout.channel
        return output[..., None] if axis is None else output.movedim(axis, -1)

    def _once(self, key: object, output: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """A constant on the output's device. It is made once, so that no step waits for a copy."""
        if (key, output.device) in self._placed:
            return self._placed[key, output.device]
        made = make().to(output.device)
        if not torch.compiler.is_compiling():
            self._placed[key, output.device] = made
        return made


@dataclass(frozen=True, eq=False)
class ZeroChannels(Switch):
    chosen: Tensor  # a flag for each channel

    def __call__(self, output: Tensor) -> None:
        self._channels_last(output).masked_fill_(self._once("", output, lambda: self.chosen), 0)


@dataclass(frozen=True, eq=False)
class ZeroPlaces(Switch):
    """Single positions, found by arranging the output's own indices as a reading would."""

    neurons: list[tuple[int, tuple[int, ...] | None]]  # a channel, and where; None is the centre
    grid: tuple[int, ...]  # the layer's positions at the size for which the neurons are given
    places: Places | None  # of its tokens at that size
    windows: int  # how many rows of the batch one image takes

    def __call__(self, output: Tensor) -> None:
        batch = None if self.layout.rows else self.layout.batch
        shape = tuple(self.windows if axis == batch else n for axis, n in enumerate(output.shape))
        mask = self._once(shape, output, lambda: self._mask(shape))
        if batch is not None and self.windows > 1:
            output, mask = output.unflatten(batch, (-1, self.windows)), mask.unsqueeze(batch)
        output.masked_fill_(mask, 0)

    def _mask(self, shape: tuple[int, ...]) -> Tensor:
        mask = torch.zeros(shape, dtype=torch.bool)
        count = mask.numel() // (1 if self.layout.channel is None else shape[self.layout.channel])
        places = self.places and self.places.resized(count)
        indices = self.layout.arrange(torch.arange(mask.numel()).view(shape), 1, places)
        for channel, at in self.neurons:
            here = at and scaled_place(at, self.grid, indices.shape[2:])
            mask.view(-1)[at_position(indices, here)[:, channel]] = True
        return mask


@dataclass(frozen=True, eq=False)
class ProjectOut(Switch):
    vectors: Tensor  # (count, channels); they needn't be orthogonal

    def __call__(self, output: Tensor) -> None:
        values, basis = self._channels_last(output), self._once("", output, self._basis)
        values -= (values.to(basis.dtype, copy=True) @ basis.T @ basis).to(values.dtype)

    def _basis(self) -> Tensor:
        units = torch.nn.functional.normalize(self.vectors.double())
        _, sizes, rows = torch.linalg.svd(units, full_matrices=False)
        return rows[sizes > 1e-6].float()


@dataclass(frozen=True, eq=False)
class SilenceFeatures(Switch):
    """Where a dictionary's features fire, move back along their decoder rows until they don't."""

    dictionary: Any
    features: list[int]

    def __call__(self, output: Tensor) -> None:
        values = self._channels_last(output)
        if self.layout.token is not None:
            (axis,) = self.layout.positions
            values = values.select(axis - (axis > (self.layout.channel or 0)), self.layout.token)
        features = self._once("features", output, lambda: torch.tensor(self.features))
        ways = self._once("ways", output, lambda: self.dictionary.ways_to_lower(self.features))
        own = self.dictionary.to(output.device)
        values.copy_(own.without(values.to(torch.float32, copy=True), features, ways))


@dataclass(frozen=True, eq=False)
class ReplaceConcepts(Switch):
    """A neutral vector takes the place of concepts, as far as they take up each position."""

    windows: int
    mixtures: list[tuple[Mixture, Tensor]]  # each with a 1 for the concepts that go

    def __call__(self, output: Tensor) -> None:
        values = picture_positions(self.layout, self.windows, output)
        rows = values.to(torch.float32, copy=True).flatten(1, -2)
        placed = [
            (mixture.to(output.device), self._once(number, output, chosen.clone))
            for number, (mixture, chosen) in enumerate(self.mixtures)
        ]
        for mixture, chosen in placed:
            rows = mixture.replaced(rows, chosen)
        # The neutral vector has a little of every concept. Clearing one may raise another, unless
        # they are parts of one mixture.
        is_simple = len(placed) == 1 and not len(placed[0][0].detectors)
        for mixture, chosen in placed * (1 if is_simple else _CLEARINGS):
            rows = mixture.cleared(rows, chosen)
        values.copy_(rows.view_as(values))


def picture_positions(layout: Layout, windows: int, output: Tensor) -> Tensor:
    """A view `(images, *positions, channels)` of an output, without its special tokens."""
    count = 1 if layout.batch is None or layout.rows else output.shape[layout.batch] // windows
    return replace(layout, amid=0).arrange(output, count).movedim(1, -1)


def scaled_place(at: tuple[int, ...], grid: tuple[int, ...], lengths: Any) -> list[int]:
    """On a smaller or larger map, a position keeps its share of the way across."""
    return [int((x + 0.5) * n / full) for x, n, full in zip(at, lengths, grid, strict=True)]
