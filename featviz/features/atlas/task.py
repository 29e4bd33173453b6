"""`task=atlas`: a map of a layer, with a picture of each cell."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from featviz.cli.job import Job
from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.features.atlas.analysis import ICON_SIZE, Atlas, icon_size, lay_out, mappable
from featviz.features.atlas.keys import AtlasKeys
from featviz.features.atlas.record import CellRecord
from featviz.features.render.results import record_of
from featviz.images.photo_set import PhotoSet
from featviz.network import Layer
from featviz.objectives.scorer import mean_score
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.task import NamedTarget, Output, UnitTask
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.reducers import State
from featviz.schema import unusual
from featviz.store import results
from featviz.store.own_results import made_once, read_result
from featviz.store.thumbnails import add_thumbnails


class AtlasTask(UnitTask[NamedTarget]):
    """Each layer's layout is a result of the run, so that all its jobs draw the same map."""

    kind = CellRecord
    photos: PhotoSet

    def __init__(
        self, layers: Sequence[Layer], scan: PhotoScan, request: Request, grid: int
    ) -> None:
        self.layers, self.grid = {layer.name: layer for layer in layers}, grid
        self.net, self.photos, self.scan, self.request = scan.net, scan.photos, scan, request
        self._cells = {f"cell-{x // grid:02d}-{x % grid:02d}": x for x in range(grid**2)}
        self._basis = functools.cache(lambda run, layer: digest(self._stored(layer)))

    def settings(self) -> dict[str, object]:
        return self.request.settings() | {"grid": self.grid}

    def about(self) -> dict[str, object]:
        drawing = {k: x for k, x in self.request.about().items() if x != (ICON_SIZE, ICON_SIZE)}
        return unusual(grid=(self.grid, 10)) | drawing

    def items(self) -> Iterator[NamedTarget]:
        for layer, (key, cell) in itertools.product(self.layers, self._cells.items()):
            yield NamedTarget(layer, key, f"row {cell // self.grid}, column {cell % self.grid}")

    def is_current(self, record: CellRecord) -> bool:
        return record.basis == self._basis(self.run.path, record.layer)

    def compute(self, items: Iterator[NamedTarget], advance: Advance) -> Iterator[Output]:
        for layer, group in itertools.groupby(items, lambda cell: cell.layer):
            make = functools.partial(self._lay_out, layer)
            (samples,) = made_once(self.run, [self._name(layer)], make)
            atlas, targets = Atlas(self.scan, self.layers[layer], samples, self.grid), list(group)
            drawn = atlas.draw(self.request, [self._cells[x.key] for x in targets], advance)
            basis = digest(samples)
            for target, (cell, result) in zip(targets, drawn, strict=True):
                record = record_of(result, CellRecord, value=cell, basis=basis)
                add_thumbnails(self.run, self.photos, [record])
                yield Output(target, record, functools.partial(results.files_of, result))

    def score_again(self, item: NamedTarget, record: CellRecord) -> float:
        atlas = Atlas(self.scan, self.layers[item.layer], self._stored(item.layer) or {}, self.grid)
        picture = results.read_picture(self.run, record)[None]
        return mean_score(self.net, atlas.unit(self._cells[item.key]), picture)

    def _name(self, layer: str) -> str:
        return digest(self.photos.contents, layer)

    def _stored(self, layer: str) -> State | None:
        return read_result(self.run, self._name(layer))

    def _lay_out(self, layer: str, names: list[str]) -> list[State]:
        checkpoint, seed = self.checkpoint(names[0]), self.request.seed
        return [lay_out(self.scan, self.layers[layer], self.grid, seed, checkpoint)]


def build(job: Job) -> list[AtlasTask]:
    keys, net = job.settings, job.network()
    if keys.layer is None:
        raise FeatvizError("task=atlas maps one layer.", "Name it, as in layer=conv4.")
    layers = [mappable(net, layer.name) for layer in net.catalog.select(keys.layer)]
    scan, request = job.scan(net), job.request(net, icon_size(net, layers))
    return [AtlasTask(layers, scan, request, keys.own(AtlasKeys).grid)]
