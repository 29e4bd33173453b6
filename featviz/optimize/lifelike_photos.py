"""The photos that guide lifelike pictures, and each unit's score on every one of them.

A picture's pull towards its photos is kept weak until it scores higher than the best of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.objectives import Unit
from featviz.scan.census import Census
from featviz.scan.photo_scan import PhotoScan

_MOST_AT_ONCE = 1024  # units in one pass over the photos
_NEAR_THE_BEST = 0.6  # of the way from the mean score to the best


class LifelikePhotos:
    """The photos are scanned when the first picture needs them, for the units after it too."""

    def __init__(self, scan: PhotoScan) -> None:
        self.scan = scan
        self._expected: dict[tuple[str, str], Unit] = {}
        self._scores: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}

    def expect(self, units: Iterable[Unit]) -> None:
        self._expected |= {_name(unit): unit for unit in units}

    def scores(self, unit: Unit) -> tuple[Tensor, Tensor]:
        """The photos' indices and the unit's finite scores on them."""
        if (name := _name(unit)) not in self._scores:
            self.expect([unit])
            names = list(self._expected)
            self._read(names[names.index(name) :][:_MOST_AT_ONCE])
        if not len(self._scores[name][0]):
            raise FeatvizError(f"{unit.layer}, {unit.title}, is NaN or infinite on every photo.")
        return self._scores[name]

    def best(self, unit: Unit, most: int, sign: int) -> Tensor:
        """Up to `most` of its best photos, without those that are nearer to its usual ones."""
        indices, scores = self.scores(unit)
        best = (sign * scores).topk(min(most, len(scores)))
        least = min(
            torch.lerp(sign * scores.mean(), best.values[0], _NEAR_THE_BEST), best.values[0]
        )
        return self.scan.photos.pictures(indices[best.indices[best.values >= least]].tolist())

    def _read(self, names: Sequence[tuple[str, str]]) -> None:
        units = [self._expected[name] for name in names]
        census = self.scan.run([Census(units)])[0]["photos"]
        self._scores = {}
        for name, scores in zip(names, census["scores"].T, strict=True):
            finite = scores.isfinite()
            self._scores[name] = census["indices"][finite], scores[finite]


def _name(unit: Unit) -> tuple[str, str]:
    """The variants of one unit have the same photos."""
    return unit.layer, replace(unit, series=None).key
