"""Where on a photo a unit fires: its peak, a coarse heat map, and the region that drives it.

The region is the window of the unit's map that holds the most activation. A neuron's is its
receptive field. Class tokens, prompts, sums, custom functions and a detector's queries have no map
on the picture, so they get whole photos.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network import Layer, Network
from featviz.network.places import Places
from featviz.records.photos import Box

MOST_AXES = 3
_HEAT_SIDE = 14
_CROP_POSITIONS = 4  # of the layer's own, which follow its receptive field
_SMALLEST_CROP, _LARGEST_CROP = 0.2, 0.6  # shares of the picture's side
_DIGITS = b"0123456789abcdef".ljust(256)


@dataclass(frozen=True, eq=False)
class Regions:
    """A layer's maps, as they lie on the picture. Maps are `(batch, units, *positions)`."""

    places: Places

    @classmethod
    def of(cls, net: Network, layer: Layer, space: tuple[int, ...]) -> Regions | None:
        """None if the layer's positions are no places in the picture."""
        places = net.measured.places(layer, space)
        return cls(places) if places else None

    @property
    def is_flat(self) -> bool:
        """Whether the picture has two axes, and so can have heat maps and crops."""
        return len(self.places.shape) == 2

    def peaks(self, maps: Tensor) -> Tensor:
        """Where each map is largest, `(batch, units, 3)`, with NaN for absent axes."""
        maps = self.places.upright(maps)
        if maps.ndim == 4:  # several times faster than argmax
            flat = F.max_pool2d(maps, maps.shape[2:], return_indices=True)[1]
        else:
            flat = maps.flatten(2).argmax(2)
        shape, flat = self.places.shape, flat.reshape(maps.shape[:2]).cpu()
        found = torch.full((*maps.shape[:2], MOST_AXES), math.nan, dtype=torch.float64)
        for axis, centres in enumerate(self.places.centres):
            found[..., axis] = centres[flat // math.prod(shape[axis + 1 :]) % shape[axis]]
        return found.clamp(0, 1).round(decimals=6)

    def coarse(self, maps: Tensor) -> Tensor:
        """Each map's mean in the cells of an even grid over the whole picture."""
        rows, columns = (x.to(maps.device) for x in self._shares)
        return rows @ self.places.upright(maps).float() @ columns.T

    def covering(self, box: Sequence[float]) -> Tensor:
        """For each position of an upright map, the share of it that lies in the box."""
        sides = zip(self.places.centres, self._steps, box, box[2:], strict=False)
        rows, columns = (
            ((centres + step / 2).clamp(max=end) - (centres - step / 2).clamp(min=start)) / step
            for centres, step, start, end in sides
        )
        return rows.clamp(min=0).outer(columns.clamp(min=0)).float()

    def heat_maps(self, maps: Tensor) -> Tensor:
        """Each map on a coarse grid over the whole picture, from 0 at its least to 255."""
        # From the least value, so that what no position covers is as cold as can be.
        coarse = self.coarse(maps.float() - maps.amin((2, 3), keepdim=True))
        low, high = coarse.amin((2, 3), keepdim=True), coarse.amax((2, 3), keepdim=True)
        return ((coarse - low) * (255 / (high - low))).nan_to_num_(0, 0, 0).round_().byte().cpu()

    def boxes(self, heat: Tensor) -> list[Box]:
        """For each of the `(count, height, width)` heat maps, the window with the most of it."""
        cells = torch.tensor(heat.shape[1:])
        window = (self._crop_sides * cells).round().clamp(min=1)
        # Among windows that hold the same, the one that has it in its middle wins.
        rows, columns = (1 - 1e-4 * torch.linspace(-1, 1, int(n)).double() ** 2 for n in window)
        sums = (heat.double().unfold(1, len(rows), 1) @ rows).unfold(2, len(columns), 1) @ columns
        best = sums.flatten(1).argmax(1)
        corners = torch.stack([best // sums.shape[2], best % sums.shape[2]], 1)
        edges = torch.cat([corners, corners + window], 1).double() / cells.repeat(2)
        return [Box(*x) for x in edges.round(decimals=4).tolist()]

    def box_around(self, at: tuple[float, ...]) -> Box:
        """The crop about one place, moved inwards where it would leave the picture."""
        sides = self._crop_sides
        corner = (torch.tensor(at) - sides / 2).clamp(torch.zeros(2), 1 - sides)
        return Box(*torch.cat([corner, corner + sides]).double().round(decimals=4).tolist())

    @cached_property
    def _steps(self) -> list[float]:
        return [float(x.diff().mean()) if len(x) > 1 else 1.0 for x in self.places.centres]

    @property
    def _crop_sides(self) -> Tensor:
        return (_CROP_POSITIONS * torch.tensor(self._steps)).clamp(_SMALLEST_CROP, _LARGEST_CROP)

    @cached_property
    def _shares(self) -> list[Tensor]:
        """For each axis, `(cells, positions)`: how much of each cell each position covers."""
        found = []
        for centres, step in zip(self.places.centres, self._steps, strict=True):
            edges = torch.linspace(0, 1, min(max(round(1 / step), 1), _HEAT_SIDE) + 1)[:, None]
            covered = (centres + step / 2).minimum(edges[1:]) - (centres - step / 2).maximum(
                edges[:-1]
            )
            found.append(F.normalize(covered.where(covered > 1e-6, 0), p=1).float())
        return found


def fire_somewhere(maps: Tensor) -> tuple[Tensor, Tensor]:
    """For each map, whether it is ever above zero, and whether it is then more so in some place."""
    flat = maps.reshape(*maps.shape[:2], -1)
    low, high = flat.amin(2).cpu(), flat.amax(2).cpu()
    return high > 0, high > low.clamp(min=0)


def as_text(heat: Tensor) -> list[tuple[str, ...]]:
    """Each heat map as rows of hex digits, which is compact in a record and in a page."""
    _, height, width = heat.shape
    text = (heat // 16).numpy().tobytes().translate(_DIGITS).decode()
    rows = [text[start : start + width] for start in range(0, len(text), width)]
    return [tuple(rows[start : start + height]) for start in range(0, len(rows), height)]
