"""What is explained by concepts, in which layer, and on which photos.

A class is explained on its own photos, and any other unit on its strongest quarter. Those that are
fitted are chosen by a checksum of their pixels, so their order doesn't matter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import FeatvizError, plural
from featviz.network import Layer, Network
from featviz.network.ensembles import refuse_ensemble
from featviz.objectives import Unit
from featviz.objectives.scorer import read_layers
from featviz.objectives.terms import WholeLayer
from featviz.scan.census import Census
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.reducers import State
from featviz.scan.source_layer import default_source, splittable

MOST_FITTED = 96  # photos, in which one target's concepts are found
_STRONGEST_SHARE = 0.25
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
            layer = splittable(net, source) if source else default_source(net)
            return cls(Unit.of(WholeLayer(layer.name)), layer, None)
        if unit.series:
            raise FeatvizError("variants and frames have no concepts.", "Give the unit itself.")
        first = net.catalog.layer(read_layers(net, [unit])[0].base)
        classes = Classes.of(net)
        number = classes.number(unit) if classes else None
        is_class = number is not None
        layer = splittable(net, source) if source else default_source(net, first, is_class)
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
        if self.unit.label or not self.unit.key.isdigit():
            return self.unit.label or self.unit.title
        return f"{self.unit.layer}, {self.unit.title}"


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
        numbers, order = census["numbers"], census["order"]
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
        census["order"] = census["prints"].argsort(stable=True)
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
