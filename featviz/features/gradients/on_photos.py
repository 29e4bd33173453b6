"""Gradients on photos: of chosen channels, or of each photo's top one."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from featviz.digest import digest
from featviz.errors import log
from featviz.features.gradients.analysis import gradient, top_unit
from featviz.images.photo_set import PhotoSet
from featviz.images.photos import Photo
from featviz.network import Network
from featviz.objectives import Unit
from featviz.objectives.scorer import means_on

_MOST_NAMED = 20


class OnPhoto(Unit):
    """A channel on one photo."""

    photo: Photo

    @functools.cached_property
    def key(self) -> str:
        return f"gradient-{digest(self.photo, self.channel)}"

    @property
    def title(self) -> str:
        return f"{self.photo.name}, channel {self.channel}"


@dataclass
class PhotoGradients:
    """With `of_top`, the `units` only name the layers. `options` are those of `gradient`."""

    net: Network
    photos: PhotoSet
    units: list[Unit]
    of_top: bool
    options: dict[str, Any]
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each file
    _tops: dict[int, list[Unit]] = field(default_factory=dict)

    def on(self, index: int) -> list[OnPhoto]:
        """What is explained on this photo: nothing, if it can't be read."""
        name, picture = self.photos.name(index), self.photos[index]
        if isinstance(picture, str):
            self.skipped[name] = picture
            return []
        if self.of_top and index not in self._tops:
            self._tops[index] = [top_unit(self.net, picture, unit.layer) for unit in self.units]
            for top in self._tops[index] if len(self._tops) <= _MOST_NAMED else ():
                named = f" ({top.label})" if top.label else ""
                log.info(f"{name}: the top of {top.layer} is {top.channel}{named}")
        chosen = self._tops.get(index, self.units)
        return [
            OnPhoto(unit.parts, photo=Photo(name, picture), label=unit.label) for unit in chosen
        ]

    def activation(self, unit: OnPhoto) -> float:
        return float(means_on(self.net, unit.photo.picture, unit.layer)[unit.channel])

    def gradient(self, unit: OnPhoto) -> Tensor:
        inputs, target = (
            self.net.normalize(unit.photo.picture[None]),
            None if self.of_top else unit.channel,
        )
        return gradient(self.net, inputs, target, layer=unit.layer, **self.options)[0]
