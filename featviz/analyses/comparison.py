"""`compare`: how a layer's channels differ between two networks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.images.figures import as_html, bars
from featviz.images.photo_set import Photos, PhotoSet
from featviz.images.photos import report_skipped
from featviz.images.resampling import resize
from featviz.images.synthetic import dead_leaves
from featviz.network import Layer, Network, check_network
from featviz.objectives.terms import channel_means
from featviz.progress import Advance
from featviz.store import is_own

SYNTHETIC_PICTURES = 256
_BATCH = 8
_SIDE = 7  # maps are compared at this many places along each axis, at most
_MOST_PAIRS = 1 << 27
_POOLS: dict[int, Callable[..., Tensor]] = {
    3: F.adaptive_avg_pool1d,
    4: F.adaptive_avg_pool2d,
    5: F.adaptive_avg_pool3d,
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each tensor has a value for each channel of the first network's layer."""

    layer: str
    match: Tensor = field(repr=False)  # the other's channel that responds most alike
    similarity: Tensor = field(repr=False)  # the correlation with that one
    change: Tensor | None = field(repr=False)  # 1 - the correlation with the same channel

    def _repr_html_(self) -> str:
        note, partners = "The most changed channels.", list(range(len(self.match)))
        values = self.change
        if values is None or self.trained_apart:
            note, partners = "The worst matched channels, by 1 - similarity.", self.match.tolist()
            values = 1 - self.similarity
        first = values.argsort(descending=True)[:12].tolist()
        chart = bars([(f"channel {x} against {partners[x]}", float(values[x])) for x in first])
        return as_html(self.layer, note, chart)

    @functools.cached_property
    def trained_apart(self) -> bool:
        """Whether most channels have no more to do with the same number than with another."""
        kept = (self.match == torch.arange(len(self.match))).float().mean()
        return self.change is None or bool(kept < 0.5 and self.change.median() > 0.5)


def compare(net: Network, other: Network, layer: str, images: Photos | None = None) -> Comparison:
    """Compare each channel of a layer with those of the same layer in another network.

    The result has a value for each channel of `net`. `match` is the channel of `other` whose
    responses correlate best with it, and `similarity` is that correlation. `change` is 1 minus the
    correlation with the same channel of `other`, or `None` if the two layers differ in width.

    Args:
        net: The model, from `load` or `Network`.
        other: The model to compare it with, such as an earlier checkpoint.
        layer: A layer that both have.
        images: Photos, as `exemplars` takes them. Without any, pictures of random shapes are used.
    """
    with check_network(net).borrow(), check_network(other).borrow():
        source = None if images is None else PhotoSet(images, net.shape, net.preparation, is_own)
        (found,) = compare_layers(net, other, [net.catalog.layer(layer).name], source)
        return found


def counterpart(net: Network, other: Network, name: str) -> Layer:
    """The other network's layer of this name, or of this stage if both are ResNets."""
    stages = (x for x in ("conv2", "conv3", "conv4", "conv5") if net.names.stage(x) == name)
    own, theirs = net.catalog.layer(name), other.catalog.layer(next(stages, name))
    if (own.channels or 0) * (theirs.channels or 0) > _MOST_PAIRS:
        raise FeatvizError(f"'{name}' is past the limit of {_MOST_PAIRS:,} pairs of channels.")
    return theirs


@torch.no_grad()
def compare_layers(
    net: Network,
    other: Network,
    names: Sequence[str],
    source: PhotoSet | None,
    advance: Advance = lambda _: None,
) -> list[Comparison]:
    """One pass over the pictures for all layers. Each network sees them at its own size."""
    if len(net.shape) != len(other.shape):
        raise FeatvizError(
            f"the models' inputs, {list(net.shape)} and {list(other.shape)}, differ in kind."
        )
    for one in (net, other):
        one.check_input(source if one.shape == net.shape else None)
    layers = (
        [net.catalog.layer(name) for name in names],
        [counterpart(net, other, x) for x in names],
    )
    sums = [_Sums() for _ in names]
    for pictures in _batches(net.shape, source, advance):
        own, theirs = (
            one.reader.activations(one.normalize(_fitted(pictures, one.shape)), read, _coarse)
            for one, read in zip((net, other), layers, strict=True)
        )
        for total, first, second in zip(sums, *layers, strict=True):
            total.add(own[first.name], theirs[second.name])
    return [total.comparison(name) for total, name in zip(sums, names, strict=True)]


class _Sums:
    """Running sums for the correlations, about the first sample so that no digits are lost."""

    def __init__(self) -> None:
        self.origins: list[Tensor] = []
        self.totals: list[Tensor] = []
        self.count = 0

    def add(self, *maps: Tensor) -> None:
        if maps[0].ndim != maps[1].ndim or maps[0].ndim not in _POOLS:
            maps = tuple(map(channel_means, maps))
        elif maps[0].shape[2:] != maps[1].shape[2:]:
            space = tuple(map(min, maps[0].shape[2:], maps[1].shape[2:]))
            maps = tuple(_POOLS[x.ndim](x, space) for x in maps)
        rows = [x.movedim(1, -1).flatten(0, -2).nan_to_num(0, 0, 0) for x in maps]
        self.origins = self.origins or [x[0] for x in rows]
        own, theirs = (x - origin for x, origin in zip(rows, self.origins, strict=True))
        new = [
            own.sum(0),
            theirs.sum(0),
            own.square().sum(0),
            theirs.square().sum(0),
            own.T @ theirs,
        ]
        self.totals = (
            [x.add_(y) for x, y in zip(self.totals, new, strict=True)] if self.totals else new
        )
        self.count += len(own)

    def comparison(self, layer: str) -> Comparison:
        if self.count < 2:
            raise FeatvizError(f"one photo is too few to compare '{layer}'.", "Give a folder.")
        own, theirs, *squares, products = self.totals
        first, second = (
            (x - y.square() / self.count).clamp(min=0).sqrt()
            for x, y in zip(squares, (own, theirs), strict=True)
        )
        table = (products - own[:, None] * theirs / self.count) / (first[:, None] * second)
        # Two channels that never vary are alike, and one such is like no other.
        table = torch.where(
            (first == 0)[:, None] & (second == 0), 1, table.nan_to_num(0, 0, 0)
        ).clamp(-1, 1)
        same_width = len(own) == len(theirs)
        favoured = 1e-9 * torch.eye(*table.shape) * same_width  # a tie is no change
        match = (table + favoured).argmax(1)
        similarity = table.gather(1, match[:, None])[:, 0].float()
        return Comparison(
            layer, match, similarity, (1 - table.diagonal()).float() if same_width else None
        )


def _coarse(values: Tensor) -> Tensor:
    if values.ndim in _POOLS and math.prod(values.shape[2:]) > 1:
        values = _POOLS[values.ndim](values, [min(n, _SIDE) for n in values.shape[2:]])
    return values.cpu().double()


def _fitted(pictures: Tensor, shape: tuple[int, ...]) -> Tensor:
    if pictures.shape[1] != shape[0]:
        pictures = pictures.mean(1, keepdim=True).expand(-1, shape[0], *pictures.shape[2:])
    return resize(pictures, shape[1:])


def _batches(shape: tuple[int, ...], source: PhotoSet | None, advance: Advance) -> Iterator[Tensor]:
    if source is None:
        for start in range(0, SYNTHETIC_PICTURES, _BATCH):
            yield torch.stack([dead_leaves(shape, start + x) for x in range(_BATCH)])
            advance(_BATCH)
        return
    skipped, position = [], 0
    for batch in source.batches(0, _BATCH, 2 if source.files else 0):
        skipped += [
            (source.name(i), x) for i, x in enumerate(batch, position) if isinstance(x, str)
        ]
        if pictures := [item for item in batch if isinstance(item, Tensor)]:
            yield torch.stack(pictures)
        position += len(batch)
        advance(len(batch))
    report_skipped(skipped, len(skipped), position - len(skipped))
