"""`region`: search by example, for what looks like one part of a photo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.images.photo_set import Photos, PhotoSet
from featviz.network import Network, check_network
from featviz.network.provenance import Provenance
from featviz.objectives import Objective, Unit
from featviz.objectives.concepts import POWER, Region, found_in
from featviz.objectives.terms import main_channels
from featviz.scan.regions import Box, Regions
from featviz.schema import Flag, Real, checked
from featviz.store import is_own

_OUTSIDE = 0.1  # the least share of a photo that can stand for what is usual in it


@dataclass(frozen=True, kw_only=True, eq=False)
class Example(Objective):
    layer: str
    vector: Tensor = field(repr=False)
    channels: list[tuple[int, float]]


def region(
    net: Network, photo: Photos, box: Sequence[float], layer: str, *, normalized: bool = False
) -> Example:
    """An objective for what a layer sees in one part of a photo.

    Its `vector` is how the layer's response there differs from that to the rest of the photo. A
    picture scores as much as its best place points that way, so `exemplars` finds the photos that
    have such a part. `channels` lists the units that respond to it most, with their weights.

    Args:
        net: The model, from `load` or `Network`.
        photo: A file, a PIL image, or an array or tensor in 0..1.
        box: `(top, left, bottom, right)`, as shares of the photo as the model sees it.
        layer: The layer in which it is compared.
        normalized: The tensor is already what the model receives.
    """
    photos = check_network(net).photos(photo, is_own, None, checked("normalized", normalized, Flag))
    return region_of(net, photos, box, layer)


def region_of(net: Network, photos: PhotoSet, box: Sequence[float], layer: str) -> Example:
    edges = _checked_box(box)
    with net.borrow(), torch.no_grad():
        own = net.catalog.layer(layer)
        regions = Regions.of(net, own, net.shape[1:]) if own.spatial else None
        if regions is None or not regions.is_flat:
            raise FeatvizError(
                f"'{own.name}' has no positions that lie on a flat picture, so it has no regions.",
                "Choose a layer of maps or tokens.",
            )
        name, picture = _only_photo(net, photos)
        maps = net.reader.activations(net.normalize(picture[None]), [own])[own.name]
        values, inside = regions.places.upright(maps)[0].float().cpu(), regions.covering(edges)
        if not inside.any():
            raise FeatvizError(
                f"no position of '{own.name}' lies in the box {list(edges)}.", "Make it larger."
            )
        vector = (values * inside).sum((1, 2)) / inside.sum()
        if (outside := 1 - inside).mean() >= _OUTSIDE:
            vector -= (values * outside).sum((1, 2)) / outside.sum()
        if not (vector.isfinite().all() and vector.norm() > 1e-6 * values.abs().max()):
            raise FeatvizError(
                f"'{own.name}' responds to that box as to the rest of the photo, or isn't finite.",
                "Choose another box or layer.",
            )
        where = f"{PurePosixPath(name).name}, {', '.join(f'{edge:g}' for edge in edges)}"
        term = Region(own.name, F.normalize(vector, dim=0), POWER, 0, where)
        units = found_in(Provenance.of(net), [Unit.of(term)]).units
    return Example(units, layer=own.name, vector=term.vector.clone(), channels=main_channels(term))


def one_photo(net: Network, photo: Photos, normalized: bool) -> tuple[str, Tensor]:
    """Its name, and its picture as the model sees it."""
    photos = net.photos(photo, is_own, None, checked("normalized", normalized, Flag))
    return _only_photo(net, photos)


def _only_photo(net: Network, photos: PhotoSet) -> tuple[str, Tensor]:
    if photos.count != 1:
        raise FeatvizError("this takes one photo, and not a collection.", "Name its file.")
    net.check_input()
    return photos.name(0), photos.first()


def _checked_box(box: Sequence[float]) -> Box:
    listed = box.tolist() if hasattr(box, "tolist") else box
    is_four = isinstance(listed, list | tuple) and len(listed) == 4
    edges = tuple(float(checked("box", edge, Real)) for edge in listed) if is_four else ()
    if not (edges and 0 <= edges[0] < edges[2] <= 1 and 0 <= edges[1] < edges[3] <= 1):
        raise FeatvizError(
            f"box must be [top,left,bottom,right] as shares from 0 to 1, not {box!r}.",
            "The lower right quarter is [0.5,0.5,1,1].",
        )
    return Box(*edges)
