"""An activation atlas (Carter et al. 2019): a layer's responses to photos, laid out on a grid."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz import limits, methods
from featviz.errors import FeatvizError, log
from featviz.features.atlas.record import Cell
from featviz.images.photo_set import Photos
from featviz.network import Layer, Network, check_network
from featviz.objectives import Unit
from featviz.objectives.terms import Direction, channel_means
from featviz.optimize.batches import draw
from featviz.optimize.request import Request
from featviz.progress import Advance, progress_bar
from featviz.records.photos import Exemplar
from featviz.result import Result
from featviz.scan.photo_scan import Batch, PhotoScan
from featviz.scan.reducers import State, States, shuffled
from featviz.scan.regions import Regions
from featviz.schema import checked

MOST_SAMPLES, ICON_SIZE = 4096, 96
_MOST_FROM_A_PHOTO = 32
_FEWEST_IN_A_CELL = 2
_COMPONENTS, _LISTED, _POWER = 50, 8, 2.0
_RIDGE = 0.1  # of the mean second moment, so that whitening can't blow up what never varies


@dataclass(frozen=True, kw_only=True)
class DrawnCell(Cell):
    result: Result = field(repr=False)


def atlas(
    net: Network,
    layer: str,
    images: Photos,
    grid: int = 10,
    *,
    steps: int | None = None,
    seed: int = 0,
    batch_size: int | str = "auto",
    normalized: bool = False,
) -> list[DrawnCell]:
    """Lay a layer's responses to photos out on a map, and draw each of its cells, row by row.

    Each cell has its `row` and `column`, its picture as `result`, the `count` of its samples, the
    most typical of them as `strongest`, its `classes` and its main `units`. It is `faithful` if its
    picture responds most like this cell or a neighbour.

    Args:
        net: The model, from `load` or `Network`.
        layer: The layer to map.
        images: Photos, as `exemplars` takes them.
        grid: How many cells lie along each side.
        steps: How many steps each picture takes. By default, as many as the method says.
        seed: Chooses the layout and the pictures' random numbers.
        batch_size: How many photos or pictures pass through the model at once, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    grid = checked("grid", grid, limits.Grid)
    with check_network(net).borrow():
        own, method = mappable(net, layer), methods.load("pyramid")
        request = Request.of(net, method, icon_size(net, [own]), steps, seed, None, batch_size)
        scan = PhotoScan.of(net, images, None, batch_size, "auto", normalized)
        found = Atlas(scan, own, lay_out(scan, own, grid, request.seed), grid)
        with progress_bar(grid**2, "cells") as advance:
            drawn = found.draw(request, range(grid**2), advance)
            return [DrawnCell(**vars(cell), result=result) for cell, result in drawn]


def mappable(net: Network, name: str) -> Layer:
    """The layer, if an atlas of it can be made."""
    layer = net.catalog.layer(name)
    if (layer.channels or 0) > limits.MAX_SAMPLED_CHANNELS:
        raise limits.too_wide(name, layer.channels or 0)
    return layer


def icon_size(net: Network, layers: Sequence[Layer]) -> int | None:
    """None if the model's input is small, or of a fixed size to which icons would be resampled."""
    space, is_large = (ICON_SIZE, ICON_SIZE), len(net.shape) == 3 and min(net.shape[1:]) > ICON_SIZE
    return ICON_SIZE if is_large and net.reader.space_for(layers, space) == space else None


def lay_out(
    scan: PhotoScan, layer: Layer, grid: int, seed: int, checkpoint: Path | None = None
) -> State:
    """A sample of the layer's vectors, each with its cell."""
    regions = Regions.of(scan.net, layer, scan.photos.shape[1:])
    (states,) = scan.run([Sampler([layer.name], scan.photos.count, regions)], checkpoint)
    samples = states["samples"]
    log.info(f"laying out {len(samples['vectors']):,} samples of {layer.name}")
    return samples | {"cells": cells_of(samples["vectors"], grid, seed % 2**32)}


@dataclass(frozen=True)
class Sampler:
    """A tally that keeps a random sample of a layer's vectors, from its inner positions."""

    layers: Sequence[str]  # one
    photos: int | None
    regions: Regions | None

    def read(self, batch: Batch) -> State:
        values, centres = batch.activations[self.layers[0]], []
        if self.regions:
            values, centres = self.regions.places.upright(values), [*self.regions.places.centres]
        inner = [torch.arange(n)[1:-1] if n > 3 else torch.arange(n) for n in values.shape[2:]]
        places = (
            torch.cartesian_prod(*inner).view(-1, len(inner)) if inner else torch.zeros(1, 0).long()
        )
        wanted = math.ceil(MOST_SAMPLES / (self.photos or MOST_SAMPLES // 4))
        rows = []
        for row, (index, folder) in enumerate(zip(batch.indices, batch.classes, strict=True)):
            order = torch.randperm(len(places), generator=torch.Generator().manual_seed(index))
            chosen = places[order[: min(wanted, _MOST_FROM_A_PHOTO)]]
            vectors = values[row].cpu().movedim(0, -1)[tuple(chosen.T)].reshape(len(chosen), -1)
            at = [line[chosen[:, axis]].float() for axis, line in enumerate(centres)]
            numbers = torch.arange(len(chosen)) + index * _MOST_FROM_A_PHOTO
            rows.append(
                {
                    "vectors": vectors.float(),
                    "places": torch.stack(at, 1).clamp(0, 1) if at else chosen[:, :0],
                    "photos": torch.full_like(numbers, index),
                    "classes": torch.full_like(numbers, folder),
                    "ranks": shuffled(numbers),
                }
            )
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        parts = [*old.values(), *batches]
        both = {name: torch.cat([part[name] for part in parts]) for name in batches[0]}
        usable = both["vectors"].isfinite().all(1) & both["vectors"].any(1)
        kept = usable.nonzero()[:, 0][both["ranks"][usable].argsort()[:MOST_SAMPLES]]
        return {"samples": {name: values[kept] for name, values in both.items()}}


def cells_of(vectors: Tensor, grid: int, seed: int) -> Tensor:
    """Each vector's cell, counted along the rows of a `grid` × `grid` map.

    t-SNE lays them out by their cosines. The plane is then cut into rows, and each row into cells,
    of equal counts, so that no cell is empty and dense regions get more room.
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    count = len(vectors)
    if count < _FEWEST_IN_A_CELL * grid**2 or vectors.shape[1] < 2:
        raise FeatvizError(
            f"{count:,} samples of {vectors.shape[1]} channels are too few for {grid**2} cells. "
            "Those that are all zero, NaN or infinite don't count.",
            "Give more photos, a wider layer, or a smaller grid=.",
        )
    reduced = PCA(min(_COMPONENTS, *vectors.shape), random_state=seed).fit_transform(
        F.normalize(vectors).numpy()
    )
    plane = torch.from_numpy(
        TSNE(perplexity=min(30, count / 4), random_state=seed).fit_transform(reduced)
    )
    cells = torch.zeros(count, dtype=torch.long)
    for row, members in enumerate(plane[:, 1].argsort(stable=True).tensor_split(grid)):
        ordered = members[plane[members, 0].argsort(stable=True)]
        for column, own in enumerate(ordered.tensor_split(grid)):
            cells[own] = row * grid + column
    return cells


class Atlas:
    def __init__(self, scan: PhotoScan, layer: Layer, samples: State, grid: int) -> None:
        """`samples` are what `lay_out` gave."""
        self.net, self.photos, self.layer = scan.net, scan.photos, layer
        self.samples, self.grid, vectors = samples, grid, samples["vectors"].double()
        self.means = torch.stack([vectors[self._members(cell)].mean(0) for cell in range(grid**2)])
        self._usual, self._spread = vectors.mean(0), vectors.std(0).clamp(min=1e-12)
        # Whitened, a cell's direction is what sets it apart, and not what all cells share.
        moments = vectors.T @ vectors / len(vectors)
        moments.diagonal().add_(_RIDGE * moments.diagonal().mean())
        self.directions = F.normalize(torch.linalg.solve(moments, self.means.T).T).float()

    def unit(self, cell: int) -> Unit:
        return Unit.of(Direction(self.layer.name, self.directions[cell], _POWER, cell))

    def draw(
        self, request: Request, cells: Sequence[int], advance: Advance
    ) -> Iterator[tuple[Cell, Result]]:
        """These cells, which are counted along the rows, each with its picture."""
        units = ([self.unit(cell)] for cell in cells)
        for cell, result in zip(cells, draw(request, units, advance), strict=True):
            yield self._described(cell, result), result

    def _members(self, cell: int) -> Tensor:
        return (self.samples["cells"] == cell).nonzero()[:, 0]

    @torch.no_grad()
    def _described(self, cell: int, result: Result) -> Cell:
        found = self.net.reader.activations(result.input[None], [self.layer], channel_means)
        nearest = F.cosine_similarity(self.means, found[self.layer.name].cpu().double()).argmax()
        (row, column), (near_row, near_column) = (
            divmod(int(x), self.grid) for x in (cell, nearest)
        )
        classes, count = self.samples["classes"][self._members(cell)], len(self._members(cell))
        shares = Counter(classes[classes >= 0].tolist()).most_common(_LISTED)
        excess = (self.means[cell] - self._usual) / self._spread
        units = excess.topk(min(_LISTED, len(excess)))
        return Cell(
            row=row,
            column=column,
            count=count,
            strongest=self._typical(cell),
            classes=[(self.photos.class_name(number), n / count) for number, n in shares],
            units=list(zip(units.indices.tolist(), units.values.tolist(), strict=True)),
            faithful=abs(row - near_row) <= 1 and abs(column - near_column) <= 1,
        )

    def _typical(self, cell: int) -> list[Exemplar]:
        """The samples that are nearest to the cell's mean, each from another photo."""
        members, regions, best = self._members(cell), self._regions, dict[int, Exemplar]()
        cosines = F.cosine_similarity(
            self.samples["vectors"][members], self.means[cell, None].float()
        )
        for order in cosines.argsort(descending=True).tolist():
            index, number = (int(self.samples[x][members[order]]) for x in ("photos", "classes"))
            if index not in best and len(best) < _LISTED:
                at = tuple(self.samples["places"][members[order]].tolist()) if regions else None
                box = regions.box_around(at) if regions and at else None
                label = self.photos.class_name(number) if number >= 0 else None
                name = self.photos.name(index)
                best[index] = Exemplar(name, index, float(cosines[order]), at, box, None, label)
        return list(best.values())

    @functools.cached_property
    def _regions(self) -> Regions | None:
        regions = Regions.of(self.net, self.layer, self.photos.shape[1:])
        return regions if regions and regions.is_flat else None
