"""What an evaluation or an audit is asked to look at, checked before any photo is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.features.concepts.targets import Target
from featviz.network import Layer
from featviz.objectives.mixture import Mixture
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.reducers import State
from featviz.scan.regions import Regions
from featviz.schema import checked

_DECODED_BYTES = 64 << 20
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Memory:
    """Where a study keeps its steps, so that it can resume. By default it keeps none."""

    made_once: Callable[[str, Callable[[], State]], State] = lambda name, make: make()
    checkpoint: Callable[[str], Path | None] = lambda name: None
    name_of: Callable[[str, str, Mixture], str] = lambda step, label, x: digest(x, length=10)


@dataclass(frozen=True, eq=False)
class Scope:
    scan: PhotoScan
    validation: PhotoScan | None
    classes: Classes
    source: Layer | None  # the layer that is split, if any can be
    regions: Regions | None  # where its positions lie, if that is on a flat picture
    count: int  # of concepts for each class
    named: Sequence[int] | None  # the classes that were asked for
    is_audit: bool

    @classmethod
    def of(
        cls,
        scan: PhotoScan,
        validation: PhotoScan | None,
        source: str | None,
        count: int,
        named: Sequence[int] | None,
        *,
        is_audit: bool,
    ) -> Scope:
        """The network must be borrowed."""
        net, classes = scan.net, Classes.of_classifier(scan.net)
        count = checked("count", count, limits.ConceptCount)
        for one in filter(None, (scan, validation)):
            classes.check_folders(one.photos)
            one.photos.room = _DECODED_BYTES
        try:
            layer = Target.of(net, classes.unit(0), source).source
        except FeatvizError:
            if source or is_audit:
                raise
            return cls(scan, validation, classes, None, None, count, named, is_audit)
        regions = Regions.of(net, layer, net.shape[1:])
        regions = regions if regions and regions.is_flat else None
        if is_audit and not regions:
            raise FeatvizError(
                f"the positions of '{layer.name}' don't lie on a flat picture, so its "
                "concepts can't be cut out and pasted.",
                "Name another layer with source=, or use task=evaluate, which pastes nothing.",
            )
        if is_audit and min(net.shape[1:]) < _SMALLEST_SIDE:
            raise FeatvizError(
                f"an audit needs pictures of at least {_SMALLEST_SIDE} pixels a side.",
                "Use task=evaluate, which takes any size.",
            )
        return cls(scan, validation, classes, layer, regions, count, named, is_audit)

    @property
    def layer(self) -> Layer:
        assert self.source is not None
        return self.source

    @cached_property
    def names(self) -> list[str]:
        return self.classes.names_in(self.scan.photos)

    def target(self, number: int) -> Target:
        unit = replace(self.classes.unit(number), label=self.names[number])
        return Target.of(self.scan.net, unit, self.layer.name)
