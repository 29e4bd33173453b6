"""Where on a photo a unit fires: its peak, a coarse heat map, and the region that drives it."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network import Layer, Network
from featviz.network.probing.probe import probe_pictures

MOST_AXES = 3
_HEAT_SIDE = 14
_CROP_POSITIONS = 4  # of the layer's own, which follow its receptive field
_SMALLEST_CROP, _LARGEST_CROP = 0.2, 0.6  # shares of the picture's side
_DIGITS = b"0123456789abcdef".ljust(256)


@torch.no_grad()
def lies_on_picture(net: Network, layer: Layer) -> bool:
    """Whether the layer's positions are places in the picture, as a detector's queries are not.

    For tokens that is measured: changing a corner of the picture must change that corner most.
    """
    if layer.layout is None or layer.windows > 1 or not layer.spatial:
        return False
    if len(layer.layout.positions) != 1 or len(net.shape) != 3:
        return True
    first, second = probe_pictures(net.shape)
    rows, columns = (torch.arange(length) * 2 // length for length in net.shape[1:])
    corners = 2 * rows[:, None] + columns
    pictures = torch.stack([first, *(second.where(corners == x, first) for x in range(4))])
    values = net.reader.activations(net.normalize(pictures), [layer])[layer.name].float().cpu()
    if values.ndim != 4:
        return False
    changes = (values[1:] - values[:1]).norm(dim=1) / values[0].norm(dim=0).clamp(min=1e-12)
    return F.adaptive_avg_pool2d(changes, 2).flatten(1).argmax(1).tolist() == [0, 1, 2, 3]


def peaks(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each map's largest value, and its place `(batch, units, 3)` with NaN for absent axes."""
    space = maps.shape[2:]
    if maps.ndim == 4:  # several times faster than argmax
        largest, flat = F.max_pool2d(maps, space, return_indices=True)
    else:
        largest, flat = maps.reshape(*maps.shape[:2], -1).max(2)
    flat = flat.reshape(maps.shape[:2]).cpu()
    places = torch.full((*maps.shape[:2], MOST_AXES), math.nan, dtype=torch.float64)
    for axis, length in enumerate(space if len(space) <= MOST_AXES else ()):
        places[..., axis] = (flat // math.prod(space[axis + 1 :]) % length + 0.5) / length
    return largest.reshape(maps.shape[:2]).cpu(), places


def heat_maps(maps: Tensor) -> Tensor:
    """Coarse copies of 2-D maps, each from 0 at its least to 255 at its greatest."""
    side = [min(length, _HEAT_SIDE) for length in maps.shape[2:]]
    coarse = F.adaptive_avg_pool2d(maps, (side[0], side[1])).float().contiguous()
    low, high = coarse.amin((2, 3), keepdim=True), coarse.amax((2, 3), keepdim=True)
    return ((coarse - low) * (255 / (high - low))).nan_to_num_(0, 0, 0).round_().byte().cpu()


def boxes(heat: Tensor, grid: tuple[int, ...]) -> list[tuple[float, ...]]:
    """For each of the `(count, height, width)` heat maps, the window that holds the most of it."""
    cells = torch.tensor(heat.shape[1:])
    window = (_crop_sides(grid) * cells).round().clamp(min=1)
    sums = F.avg_pool2d(heat[:, None].float(), window.int().tolist(), stride=1)
    best = sums.flatten(1).argmax(1)
    corners = torch.stack([best // sums.shape[3], best % sums.shape[3]], 1)
    edges = (torch.cat([corners, corners + window], 1).double() / cells.repeat(2)).round(decimals=4)
    return list(map(tuple, edges.tolist()))


def box_around(at: tuple[float, ...], grid: tuple[int, ...]) -> tuple[float, ...]:
    """The crop about one place, moved inwards where it would leave the picture."""
    sides = _crop_sides(grid)
    corner = (torch.tensor(at) - sides / 2).clamp(torch.zeros(2), 1 - sides)
    return tuple(torch.cat([corner, corner + sides]).double().round(decimals=4).tolist())


def _crop_sides(grid: tuple[int, ...]) -> Tensor:
    return (_CROP_POSITIONS / torch.tensor(grid)).clamp(_SMALLEST_CROP, _LARGEST_CROP)


def as_text(heat: Tensor) -> list[tuple[str, ...]]:
    """Each heat map as rows of hex digits, which is compact in a record and in a page."""
    _, height, width = heat.shape
    text = (heat // 16).numpy().tobytes().translate(_DIGITS).decode()
    rows = [text[start : start + width] for start in range(0, len(text), width)]
    return [tuple(rows[start : start + height]) for start in range(0, len(rows), height)]
