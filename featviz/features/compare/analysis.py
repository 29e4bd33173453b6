"""`compare`: how a layer's channels differ between two networks."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError, plural, warn
from featviz.features.compare.record import Change
from featviz.images.figures import as_html, bars
from featviz.images.photo_set import Photos
from featviz.images.resampling import resize
from featviz.images.synthetic import DeadLeaves
from featviz.network import Layer, Network, check_network
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations
from featviz.objectives.terms import channel_means
from featviz.scan import reducers
from featviz.scan.photo_scan import Batch, PhotoScan
from featviz.scan.reducers import State, States

_SYNTHETIC_PICTURES = 256
_SIDE = 7  # maps are compared at this many places along each axis, at most
_MOST_PAIRS, _PAIRS_IN_A_PASS = 1 << 27, 1 << 26
_FEWEST_SAMPLES, _FEW_PICTURES = 4, 8
_ROUNDING, _TIE = 1e-9, 1e-5  # of a change, and between two correlations
_POOLS: dict[int, Callable[..., Tensor]] = {
    3: F.adaptive_avg_pool1d,
    4: F.adaptive_avg_pool2d,
    5: F.adaptive_avg_pool3d,
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each of its tensors has a value for each channel of the first network's layer."""

    layer: str
    figures: State = field(repr=False)

    @property
    def match(self) -> Tensor:
        return self.figures["match"]

    @property
    def similarity(self) -> Tensor:
        return self.figures["similarity"]

    @property
    def change(self) -> Tensor | None:
        return self.figures.get("change")

    @property
    def count(self) -> int:
        return int(self.figures["count"])

    @property
    def chance(self) -> float:
        return float(self.figures["chance"])

    @functools.cached_property
    def trained_apart(self) -> bool:
        """Whether most channels have no more to do with the same number than with another."""
        if self.change is None:
            return True
        matched = (self.match >= 0).nonzero()[:, 0]
        kept = (self.match[matched] == matched).float().mean()
        same, best = 1 - self.change[matched], self.similarity[matched]
        return bool(kept < 0.5 and (same.median() < 0.5 or (best - same).median() > 0.2))

    def of_channel(self, index: int) -> Change | None:
        """None for a channel that is NaN or infinite in either network."""
        change = None if self.change is None else float(self.change[index])
        match, similarity = int(self.match[index]), float(self.similarity[index])
        if math.isnan(similarity + (change or 0)):
            return None
        if match < 0:
            paired = None if self.trained_apart else index
            return Change(change, None, None, paired, self.count, self.chance)
        paired = match if self.trained_apart else index
        return Change(change, match, similarity, paired, self.count, self.chance)

    def summary(self) -> str:
        broken = int((self.similarity + self.figures.get("change", 0)).isnan().sum())
        if broken == len(self.match):
            return "all its channels are NaN or infinite"
        if self.trained_apart or self.change is None:
            typical = self.similarity.nanmedian()
            said = f"its channels differ; the median best match correlates {typical:.2f}"
        elif (largest := self.change.nan_to_num(0).max(0)).values > 0:
            most = f"most in channel {largest.indices} ({largest.values:.3f})"
            said = f"mean change {self.change.nanmean():.3f}, {most}"
        else:
            said = "no finite channel changed" if broken else "nothing changed"
        said += f", on {plural(self.count, 'picture')}"
        return f"{said}; {broken} not finite" if broken else said

    def _repr_html_(self) -> str:
        found = [(x, one) for x in range(len(self.match)) if (one := self.of_channel(x))]
        first = sorted(found, key=lambda pair: -pair[1].difference)[:12]
        named = [(f"channel {x} against {one.paired}", one.difference) for x, one in first]
        return as_html(self.layer, self.summary(), bars(named) if named and named[0][1] else None)


def compare(
    net: Network,
    other: Network,
    layer: str,
    images: Photos | None = None,
    *,
    batch_size: int | str = "auto",
    normalized: bool = False,
) -> Comparison:
    """Compare each channel of a layer with those of the same layer in another network.

    The result has a value for each channel of `net`. `match` is the channel of `other` whose
    responses correlate best with it, and `similarity` is that correlation. A channel that never
    varies has the match -1 and a similarity of 0. `change` is 1 minus the correlation with the same
    channel of `other`, or `None` if the two layers differ in width. A channel that isn't finite has
    NaN. `count` is the number of pictures, and `chance` the similarity that chance explains.

    Args:
        net: The model, from `load` or `Network`.
        other: The model to compare it with, such as an earlier checkpoint.
        layer: A layer that both have.
        images: Photos, as `exemplars` takes them. Without any, pictures of random shapes are used.
        batch_size: How many pictures pass through the models at once, or `"auto"`.
        normalized: The dataset's tensors are already what `net` receives.
    """
    with check_network(net).borrow(), check_network(other).borrow():
        scan = shared_scan(net, other, images, batch_size, normalized)
        return compare_layers(scan, other, [net.catalog.layer(layer).name])[0]


def shared_scan(
    net: Network, other: Network, images: Photos | None, batch_size: int | str, normalized: bool
) -> PhotoScan:
    """A scan whose pictures both networks can be shown. A gray model makes them gray for both."""
    if len(net.shape) != len(other.shape) or len({net.shape[0], other.shape[0]} - {1}) > 1:
        raise FeatvizError(
            f"the inputs {list(net.shape)} and {list(other.shape)} differ in their bands or axes, "
            "so the two models can't be shown the same pictures.",
            "Give one of them a forward= function that takes the other's input.",
        )
    net.check_input()
    if images is None:
        pictures = DeadLeaves(net.shape, _SYNTHETIC_PICTURES)
        scan = PhotoScan.of(net, pictures, None, batch_size, is_synthetic=True)
    else:
        scan = PhotoScan.of(net, images, None, batch_size, "auto", normalized)
    other.check_input(scan.photos if images is not None and other.shape == net.shape else None)
    return scan


def counterpart(net: Network, other: Network, name: str) -> Layer:
    """The other network's layer of this name, or of this stage if both are ResNets."""
    stages = (x for x in ("conv2", "conv3", "conv4", "conv5") if net.names.stage(x) == name)
    own, theirs = net.catalog.layer(name), other.catalog.layer(next(stages, name))
    if (own.channels or 0) * (theirs.channels or 0) > _MOST_PAIRS:
        raise FeatvizError(
            f"'{name}' is past the limit of {_MOST_PAIRS:,} pairs of channels.",
            "Choose narrower layers with layer=.",
        )
    return theirs


def compare_layers(scan: PhotoScan, other: Network, names: Sequence[str]) -> list[Comparison]:
    """One pass over the pictures for as many layers as fit in memory."""
    found = []
    for group in _groups(scan.net, other, names):
        both = _BothNetworks(scan.net, other, group)
        tallies = [_PairTally(both, name) for name in group]
        found += [x.result(states) for x, states in zip(tallies, scan.run(tallies), strict=True)]
    if (count := found[0].count) < _FEW_PICTURES:
        warn(f"this comparison rests on only {plural(count, 'photo')}, and holds for no others.")
    return found


def most_changed(
    found: Mapping[str, Comparison], units: Iterable[Unit], count: int
) -> set[tuple[str, str]]:
    """The layers and keys of those of the units that have a partner and differ most from it."""
    changes = {(x.layer, x.key): found[x.layer].of_channel(x.channel or 0) for x in units}
    sizes = {key: x.difference for key, x in changes.items() if x and x.paired is not None}
    return {key for key in heapq.nlargest(count, sizes, key=sizes.__getitem__) if sizes[key]}


def _groups(net: Network, other: Network, names: Sequence[str]) -> Iterator[dict[str, Layer]]:
    group, pairs = dict[str, Layer](), 0
    for name in names:
        theirs = counterpart(net, other, name)
        own = (net.catalog.layer(name).channels or 0) * (theirs.channels or 0)
        if group and pairs + own > _PAIRS_IN_A_PASS:
            yield group
            group, pairs = {}, 0
        group[name], pairs = theirs, pairs + own
    yield group


class _BothNetworks:
    """Reads a batch on both networks once, for all of their layers' tallies."""

    def __init__(self, net: Network, other: Network, partners: dict[str, Layer]) -> None:
        self.net, self.other, self.partners = net, other, partners
        self._last: tuple[Batch, Activations, Activations] | None = None

    def read(self, batch: Batch, name: str) -> tuple[Tensor, Tensor]:
        if self._last is None or self._last[0] is not batch:
            pictures = batch.pictures
            if self.net.shape[0] != self.other.shape[0]:
                pictures = pictures.mean(1, keepdim=True)
            own = [self.net.catalog.layer(x) for x in self.partners]
            ours, theirs = (
                one.reader.activations(one.normalize(_fitted(pictures, one.shape)), layers, _coarse)
                for one, layers in ((self.net, own), (self.other, list(self.partners.values())))
            )
            self._last = batch, ours, theirs
        return self._last[1][name], self._last[2][self.partners[name].name]


@dataclass(frozen=True)
class _PairTally:
    both: _BothNetworks
    name: str
    layers = ()  # it reads its own, shrunk as they are made, and at each network's own size

    def read(self, batch: Batch) -> State:
        maps: Sequence[Tensor] = self.both.read(batch, self.name)
        if maps[0].ndim != maps[1].ndim or maps[0].ndim not in _POOLS:
            maps = [channel_means(x) for x in maps]
        elif maps[0].shape[2:] != maps[1].shape[2:]:
            space = tuple(map(min, maps[0].shape[2:], maps[1].shape[2:]))
            maps = [_POOLS[x.ndim](x, space) for x in maps]
        own, theirs = (x.movedim(1, -1).flatten(0, -2) for x in maps)
        return {"own": own, "theirs": theirs, "pictures": torch.tensor([len(batch.indices)])}

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        own, theirs, pictures = (torch.cat([x[key] for x in batches]) for key in batches[0])
        count = pictures.sum() + old.get("pictures", {}).get("count", 0)
        return {
            "sums": reducers.products(old.get("sums", {}), own, theirs),
            "pictures": {"count": count},
        }

    def result(self, states: States) -> Comparison:
        sums, count = states["sums"], states["pictures"]["count"]
        if sums["count"] < _FEWEST_SAMPLES:
            raise FeatvizError(
                f"{plural(int(count), 'photo')} can't tell how '{self.name}' has changed.",
                "Give a folder of them, or leave out images=.",
            )
        table, (own, theirs) = reducers.correlations(sums), reducers.spreads(sums)
        similarity, match = table.nan_to_num_(-math.inf).max(1)
        figures = {}
        if len(own) == len(theirs):
            same = reducers.correlations(sums, diagonal=True)
            is_itself = same >= similarity - _TIE
            # A constant channel is unchanged if it was that constant, and else is quite another.
            stays = (own == 0) & (theirs == 0) & sums["origin0"].isclose(sums["origin1"])
            change = (1 - same).nan_to_num(1).masked_fill(stays | (same > 1 - _ROUNDING), 0)
            figures["change"] = change.where((own + theirs).isfinite(), math.nan).float()
            match = match.where(~is_itself, torch.arange(len(own)))
            similarity = similarity.where(~is_itself, (1 - change).to(similarity))
        has_match, is_finite = similarity.isfinite(), own.isfinite() & theirs.isfinite().any()
        figures["match"] = match.where(has_match, -1)
        figures["similarity"] = similarity.where(has_match, 0).where(is_finite, math.nan).float()
        chance = reducers.chance_correlation(int(count), len(theirs))
        return Comparison(self.name, figures | {"count": count, "chance": torch.tensor(chance)})


def _coarse(values: Tensor) -> Tensor:
    if values.ndim in _POOLS and math.prod(values.shape[2:]) > 1:
        values = _POOLS[values.ndim](values, [min(n, _SIDE) for n in values.shape[2:]])
    return values.to("cpu", torch.float32, copy=True)


def _fitted(pictures: Tensor, shape: tuple[int, ...]) -> Tensor:
    return resize(pictures, shape[1:]).expand(-1, *shape)
