"""What is explained by concepts, in which layer, and on which photos."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError, plural
from featviz.network import Layer, Network
from featviz.network.ensembles import refuse_ensemble
from featviz.network.naming.blocks import blocks_before, levels_under
from featviz.objectives import Unit
from featviz.objectives.scorer import read_layers
from featviz.objectives.terms import WholeLayer
from featviz.scan.census import Census
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.reducers import State

MOST_FITTED = 96  # photos, in which one target's concepts are found
_STRONGEST_SHARE = 0.25
_DEPTH = 0.7  # of a network whose blocks all have the same positions
_MOST_LISTED = 12


@dataclass(frozen=True)
class Target:
    """A unit to explain, or a whole layer to split for its own sake."""

    unit: Unit
    source: Layer  # the layer that is split
    scored: Unit | None  # what the shares are shares of. None stands for the layer's energy
    number: int | None = None  # of its class

    @classmethod
    def of(cls, net: Network, unit: Unit | None, source: str | None) -> Target:
        if net.members:
            refuse_ensemble()
        if unit is None:
            layer = _splittable(net, source) if source else default_source(net)
            return cls(Unit.of(WholeLayer(layer.name)), layer, None)
        if unit.series:
            raise FeatvizError("variants and frames have no concepts.", "Give the unit itself.")
        first = net.catalog.layer(read_layers(net, [unit])[0].base)
        classes = Classes.of(net)
        number = classes.number(unit) if classes else None
        is_class = number is not None
        layer = _splittable(net, source) if source else default_source(net, first, is_class)
        order = list(net.probe.layers)
        if order.index(layer.name) >= order.index(first.name):
            raise FeatvizError(
                f"'{layer.name}' doesn't come before '{first.name}', so it can't explain that.",
                "Split an earlier layer, or let featviz choose one.",
            )
        scored = classes.margin(number) if classes and number is not None else unit
        return cls(unit, layer, scored, number)

    @property
    def name(self) -> str:
        if self.scored is None:
            return self.source.name
        is_channel = self.unit.key.isdigit()
        return self.unit.label or f"{self.unit.layer}, " * is_channel + self.unit.title


def _splittable(net: Network, name: str) -> Layer:
    layer = net.catalog.layer(name)
    if not layer.spatial:
        raise FeatvizError(
            f"'{layer.name}' has no positions, so it can't be split into things in a picture.",
            f"Split a layer of maps or tokens, such as {default_source(net).name}.",
        )
    if (layer.channels or 0) > limits.MAX_SAMPLED_CHANNELS:
        raise limits.too_wide(layer.name, layer.channels or 0)
    return layer


def default_source(net: Network, target: Layer | None = None, is_class: bool = True) -> Layer:
    """For a class or the whole model, the last stage but one, whose pictures are the clearest.

    For any other unit it is the block before, which tells the unit's facets apart best.
    """
    readable = [x for x in net.probe.layers.values() if x.mark and x.layout]
    last = target or net.catalog.only_logits() or readable[-1]
    levels = levels_under(net.names, [last], len(readable))[target is not None :]
    blocks = [net.catalog.layer(x[0].name) for x in levels if x[0].spatial]
    if not blocks:
        raise FeatvizError(
            f"no layer before '{last.name}' has positions, so there is none to split.",
            "Concepts need a layer of maps or tokens. Choose a later unit, or try task=exemplars.",
        )
    if blocks[1:] and not blocks_before(net.names, blocks[-1]):
        del blocks[-1]  # the first layer of all sees only edges and colours
    stages = [next(alike) for _, alike in itertools.groupby(blocks, _positions)]
    # A head that reads the class token never sees the last block's patches.
    latest = int(bool(blocks[0].layout and blocks[0].layout.special and not last.spatial))
    if is_class and stages[1:]:
        chosen = stages[1]
    else:
        back = int((1 - _DEPTH) * len(blocks)) if is_class else 0
        chosen = blocks[min(max(back, latest), len(blocks) - 1)]
    if not any(net.names.module.get_submodule(chosen.place[0]).children()):
        # A convolution is taken after its norm and its ReLU, where those are modules of their own.
        later = readable[_place_of(chosen, readable) : _place_of(last, readable)]
        chosen = [chosen, *itertools.takewhile(lambda x: _units(x) == _units(chosen), later)][-1]
    return _splittable(net, chosen.name)


def _units(layer: Layer) -> object:
    return layer.mark and layer.mark.source, layer.shape


def _place_of(layer: Layer, layers: Sequence[Layer]) -> int:
    return next((place for place, x in enumerate(layers) if x.name == layer.name), len(layers))


def _positions(layer: Layer) -> int:
    assert layer.layout is not None
    count = math.prod(layer.shape[axis] for axis in layer.layout.positions)
    return (count - layer.layout.special) * layer.windows


class TargetPhotos:
    """Each target's photos: its class's, a unit's strongest, or all of them for a layer."""

    def __init__(self, scan: PhotoScan, targets: Sequence[Target], count: int) -> None:
        self.scan, self.targets, self.count = scan, targets, count
        self._classes = Classes.of(scan.net) if any(x.number is not None for x in targets) else None
        self._census: State = {}
        self._scores: dict[Unit, Tensor] = {}

    def check(self) -> None:
        """Refuse what is known to be too few before any photo is read."""
        photos = self.scan.photos
        if photos.files is not None and (numbers := self._numbers(range(len(photos.files)))).any():
            for target in self.targets:
                if target.number is not None:
                    self._of_class(target, numbers)

    def of(self, target: Target) -> tuple[list[int], bool]:
        """Their indices, and whether they are a class's. The order follows their pixels alone."""
        census = self._census = self._census or self._take_census()
        numbers, order = census["numbers"], census["prints"].argsort(stable=True)
        is_class = target.number is not None and bool(numbers.any())
        if is_class:
            order = order[self._of_class(target, numbers)[order]]
        elif target.scored is not None:
            scores = self._scores[target.scored][order].nan_to_num(-torch.inf)
            most = min(int(_STRONGEST_SHARE * len(order)), MOST_FITTED)
            best = scores.argsort(descending=True, stable=True)[: max(most, 2 * self.count)]
            order = order[best.sort().values]
        if len(order) < self.count and not self.scan.photos.is_single:
            raise self._too_few(target, len(order))
        return census["indices"][order].tolist(), is_class

    def _take_census(self) -> State:
        """Classes are scored only where the photos turn out to have none."""
        units = [x.scored for x in self.targets if x.scored and x.number is None]
        census = self._run(units)
        census["numbers"] = self._numbers(census["indices"].tolist())
        if self._classes and not census["numbers"].any():
            self._run([x.scored for x in self.targets if x.scored and x.number is not None])
        return census

    def _run(self, units: Sequence[Unit]) -> State:
        census = self.scan.run([Census(units)])[0]["photos"]
        self._scores |= dict(zip(units, census["scores"].T, strict=True))
        return census

    def _numbers(self, indices: Sequence[int]) -> Tensor:
        """One more than the model's number of each photo's class, or 0 if it has none."""
        photos = self.scan.photos
        matched: Callable[[int], int | None]
        matched = self._classes.matching(photos) if self._classes else lambda _: None
        found = (matched(photos.class_of(index)) for index in indices)
        return torch.tensor([0 if x is None else x + 1 for x in found])

    def _of_class(self, target: Target, numbers: Tensor) -> Tensor:
        assert self._classes is not None and target.number is not None
        own = numbers == target.number + 1
        if not own.any():
            present = [self._classes.name(x - 1) for x in numbers.unique().tolist() if x]
            raise FeatvizError(
                f"there are no photos of the class '{target.name}'.",
                f"There are some of: {'; '.join(present[:_MOST_LISTED])}",
                "Choose one of those. To use its strongest photos, give photos without labels.",
            )
        if own.sum() < self.count and not self.scan.photos.is_single:
            raise self._too_few(target, int(own.sum()))
        return own

    def _too_few(self, target: Target, photos: int) -> FeatvizError:
        return FeatvizError(
            f"{target.name} has {plural(photos, 'photo')}, too few for {self.count} concepts.",
            f"Give at least {self.count} photos, and better 50, or ask for count={photos}.",
        )
