"""The stimuli for one receptive field. Each is drawn about its centre, as a change from mid-gray.

Angles are in degrees, counter-clockwise from the right as the picture is seen.
"""

from __future__ import annotations

import colorsys
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network.backward.receptive_field import ReceptiveField

ORIENTATIONS, DIRECTIONS, HUES = (torch.arange(0.0, *x) for x in ((180, 15), (360, 15), (360, 30)))
_PHASES = torch.arange(4) * math.pi / 2
_COLOUR_AXES = ((1, 1, 1), (1, -1, -1), (-1, -1, 1))  # white, red and blue, against their opposites
_SHORTEST_PERIOD, _PERIOD_STEP = 2.5, 2 ** (1 / 3)
_RADII = (0.18, 0.25, 0.35, 0.5, 0.7, 1.0)  # as shares of the field's core
# How far an arc's middle lies beyond the centre, in the same shares. With steps wider than the
# line, an arc of the wrong radius may fit a unit better than its own.
_APEXES = (0.0, 0.075, 0.15, 0.225, 0.3)
_STRAIGHT = 1000  # the radius of a line


@dataclass(frozen=True, eq=False)
class Stimuli:
    field: ReceptiveField
    channels: int

    @cached_property
    def periods(self) -> Tensor:
        longest = max(2 * self.field.core, 4 * _SHORTEST_PERIOD)
        count = math.ceil(math.log(longest / _SHORTEST_PERIOD, _PERIOD_STEP)) + 1
        return _SHORTEST_PERIOD * _PERIOD_STEP ** torch.arange(count)

    @property
    def radii(self) -> Tensor:
        return self.field.core * torch.tensor(_RADII)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """How many stimuli each family has along each of its axes, in the order of `batches`."""
        in_colour = self.channels == len(_COLOUR_AXES)
        return {
            "gray": (1,),
            "gratings": (len(self.periods), len(ORIENTATIONS), len(self._axes), len(_PHASES)),
            "arcs": (len(_RADII) + 1, len(DIRECTIONS), 2 * len(_APEXES)),  # the last is straight
            "hues": (len(HUES) * in_colour, 17),
        }

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def batches(self, size: int) -> Iterator[Tensor]:
        """All of them as whole pictures in 0..1."""
        rows, columns = (slice(x.start, x.stop) for x in (self.field.rows, self.field.columns))
        changes = itertools.chain([torch.zeros(1)], self._gratings(), self._arcs(), self._hues())
        while some := list(itertools.islice(changes, size)):
            pictures = torch.full((len(some), self.channels, *self.field.space), 0.5)
            for picture, change in zip(pictures, some, strict=True):
                picture[:, rows, columns].add_(change, alpha=0.5)
            yield pictures

    def changed(self, picture: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """By the name of each change: its amounts, and the picture under each."""
        turns, scales = torch.arange(-180.0, 181, 15), 2 ** torch.linspace(-1, 1, 9)
        shifts = torch.arange(-4.0, 5) * max(round(self.field.core / 8), 1)
        contrasts, change = torch.linspace(-1, 1, 9), picture - 0.5
        found = {
            "rotation": (turns, [self._warped(change, turn=x) for x in turns.tolist()]),
            "scale": (scales, [self._warped(change, scale=x) for x in scales.tolist()]),
            "shift": (shifts, [self._warped(change, shift=x) for x in shifts.tolist()]),
            "contrast": (contrasts, [x * change for x in contrasts]),
        }
        return {name: (x, 0.5 + torch.stack(each)) for name, (x, each) in found.items()}

    @property
    def _axes(self) -> Tensor:
        return torch.tensor(_COLOUR_AXES if self.channels == 3 else [[1]])[..., None, None]

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """How far to the right of the centre, and how far above it, each of its pixels lies."""
        pairs = zip((self.field.rows, self.field.columns), self.field.centre, strict=True)
        up, right = (torch.arange(span.start, span.stop) - centre for span, centre in pairs)
        return right[None], -up[:, None]

    def _along(self, angle: float) -> Tensor:
        (right, up), turn = self._places, math.radians(angle)
        return right * math.cos(turn) + up * math.sin(turn)

    def _wave(self, orientation: float, period: float) -> Tensor:
        """The phase at each pixel, for bars that run at this angle."""
        return self._along(orientation + 90) * (2 * math.pi / period)

    def _gratings(self) -> Iterator[Tensor]:
        for period, angle in itertools.product(self.periods.tolist(), ORIENTATIONS.tolist()):
            waves = (self._wave(angle, period) + _PHASES[:, None, None]).cos()
            yield from (axis * wave for axis in self._axes for wave in waves)

    def _arcs(self) -> Iterator[Tensor]:
        """Light and dark half circles that bulge in each direction."""
        core = self.field.core
        width = max(core / 10, 1.5)
        radii = [*self.radii.tolist(), _STRAIGHT * core]
        for radius, angle in itertools.product(radii, DIRECTIONS.tolist()):
            ahead, aside = self._along(angle), self._along(angle + 90)
            for apex in _APEXES:
                beyond = ahead + (radius - apex * core)  # from the circle's own centre
                line = (width / 2 + 0.5 - (beyond.hypot(aside) - radius).abs()).clamp(0, 1)
                line *= (beyond + 0.5).clamp(0, 1)
                yield from (line, -line)

    def _hues(self) -> Iterator[Tensor]:
        """Each hue as a plain colour, and as bars on gray."""
        periods = [max(self.field.core * share, _SHORTEST_PERIOD) for share in (0.5, 1)]
        waves = [self._wave(x, y).cos() for x in (0, 45, 90, 135) for y in periods]
        patterns = [torch.ones(1, 1), *((1 + sign * x) / 2 for x in waves for sign in (1, -1))]
        for hue in HUES.tolist() if self.channels == 3 else ():
            colour = 2 * torch.tensor(colorsys.hsv_to_rgb(hue / 360, 1, 1))[:, None, None] - 1
            yield from (colour * pattern for pattern in patterns)

    def _warped(
        self, change: Tensor, turn: float = 0, scale: float = 1, shift: float = 0
    ) -> Tensor:
        """About the field's centre. A shift is to the right, in pixels."""
        high, wide = self.field.space
        middle, centre = (x + 0.5 for x in self.field.centre)
        down = torch.arange(high)[:, None] + 0.5 - middle
        right = torch.arange(wide)[None] + 0.5 - centre - shift
        cos, sin = (part(math.radians(turn)) / scale for part in (math.cos, math.sin))
        across, along = centre + right * cos - down * sin, middle + right * sin + down * cos
        grid = torch.stack([2 * across / wide - 1, 2 * along / high - 1], 2)
        return F.grid_sample(change[None], grid[None], align_corners=False)[0]
