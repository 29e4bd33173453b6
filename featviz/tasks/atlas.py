"""`task=atlas`: a map of a layer, with a picture of each cell."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import safetensors.torch
import torch

from featviz.analyses.atlas import Atlas, Sampler, cells_of, check_installed
from featviz.analyses.exemplars import ExemplarScan
from featviz.digest import digest
from featviz.errors import log
from featviz.network import Network
from featviz.objectives import Objective, Unit
from featviz.objectives.terms import Direction, channel_means
from featviz.optimize.batches import draw
from featviz.optimize.request import Request
from featviz.progress import Advance, progress_bar
from featviz.result import Result
from featviz.runner.task import NamedTarget, Output, Task, unusual
from featviz.scan import regions
from featviz.scan.passes import scan
from featviz.store import Record, Run, results
from featviz.store.files import write_all
from featviz.store.records import CellRecord, StoredPhoto
from featviz.store.thumbnails import forget_deleted_photos, save_thumbnails
from featviz.tasks.render import RenderTask

ICON_SIZE = 96
_POWER = 2.0
_LISTED = 8


@dataclasses.dataclass
class AtlasTask(Task[NamedTarget]):
    """`search` names the layers and photos. Its units are one channel of each layer."""

    name = "atlas"
    net: Network = dataclasses.field(init=False)
    request: Request
    search: ExemplarScan
    grid: int

    def __post_init__(self) -> None:
        check_installed()
        self.net, self.source = self.request.net, self.search.source
        self._scan = self.source.contents
        self._grids: dict[str, tuple[int, ...] | None] = {}
        self._drawing = RenderTask(self.request, Objective(lambda _: iter(())))

    def settings(self) -> dict[str, object]:
        return self._drawing.settings() | {"grid": self.grid, "images": self.source.identity}

    def about(self) -> dict[str, object]:
        drawing = {k: x for k, x in self._drawing.about().items() if x != (ICON_SIZE, ICON_SIZE)}
        return {"images": self.source.title} | unusual(grid=(self.grid, 10)) | drawing

    def items(self) -> Iterator[NamedTarget]:
        for unit in self.search.units:
            for row, column in (divmod(cell, self.grid) for cell in range(self.grid**2)):
                yield NamedTarget(
                    unit.layer, f"cell-{row:02d}-{column:02d}", f"row {row}, column {column}"
                )

    def targets(self, item: NamedTarget) -> list[NamedTarget]:
        return [item]

    def check(self, items: Sequence[NamedTarget]) -> None:
        for cell in items:
            width = self.net.catalog.layer(cell.layer).channels or 1
            self._drawing.check([[Unit.of(Direction(cell.layer, torch.ones(width), _POWER, 0))]])

    def is_complete(self, run: Run, record: Record) -> bool:
        assert isinstance(record, CellRecord)
        return record.scan == self._scan

    def compute(self, run: Run, items: Iterator[NamedTarget], advance: Advance) -> Iterator[Output]:
        waiting = list(items)
        for unit in self.search.units:
            if cells := [cell for cell in waiting if cell.layer == unit.layer]:
                atlas = self._atlas(run, unit)
                numbers = [self._number(cell) for cell in cells]
                groups = (
                    [Unit.of(Direction(unit.layer, atlas.directions[x], _POWER, x))]
                    for x in numbers
                )
                for cell, number, result in zip(
                    cells, numbers, draw(self.request, groups, advance), strict=True
                ):
                    record = self._record(run, atlas, number, result)
                    yield Output(cell, record, functools.partial(results.files_of, result))

    def tidy(self, run: Run) -> None:
        forget_deleted_photos(run, self.source, {(x.layer, x.key) for x in self.items()})

    def _number(self, cell: NamedTarget) -> int:
        _, row, column = cell.key.split("-")
        return int(row) * self.grid + int(column)

    def _atlas(self, run: Run, unit: Unit) -> Atlas:
        """The layout is kept in the run, so that resumed jobs and shards draw the same map."""
        name = digest(self._scan, unit.layer)
        file, checkpoint = run.path / f"_atlas-{name}.safetensors", run.checkpoint(name)
        if not file.is_file():
            search, sampler = self.search, Sampler([unit], self.source.count)
            with progress_bar(self.source.count, "photos") as advance:
                loading = search.batch_size, search.workers
                progress = scan(search.net, [sampler], self.source, *loading, advance, checkpoint)
            samples = progress.states[0]["samples"]
            log.info(f"laying out {len(samples['vectors']):,} samples of {unit.layer}")
            samples["cells"] = cells_of(samples["vectors"], self.grid, self.request.seed)
            write_all({file: safetensors.torch.save(samples)}, run.scratch)
            checkpoint.unlink(missing_ok=True)
        return Atlas(safetensors.torch.load_file(file), self.grid)

    @torch.no_grad()
    def _record(self, run: Run, atlas: Atlas, cell: int, result: Result) -> CellRecord:
        net, members = self.request.net, atlas.members(cell)
        layer = net.catalog.layer(result.layer)
        (response,) = net.reader.activations(result.input[None], [layer], channel_means)[
            layer.name
        ].cpu()
        folders, names = (
            Counter(atlas.samples["classes"][members].tolist()),
            list(self.source.classes),
        )
        units = atlas.excess(cell).topk(min(_LISTED, len(response)))
        return CellRecord(
            **results.record_of(result).model_dump(exclude={"kind"}),
            row=cell // self.grid,
            column=cell % self.grid,
            count=len(members),
            strongest=self._crops(run, atlas, cell, result.layer),
            classes=[
                (names[x], n / len(members)) for x, n in folders.most_common(_LISTED) if x >= 0
            ],
            units=list(zip(units.indices.tolist(), units.values.tolist(), strict=True)),
            faithful=atlas.is_faithful(cell, response),
            scan=self._scan,
        )

    def _crops(self, run: Run, atlas: Atlas, cell: int, layer: str) -> list[StoredPhoto]:
        """The cell's most typical samples, each from another photo."""
        cosines, members = atlas.cosines(cell), atlas.members(cell)
        best: dict[int, tuple[float, tuple[float, ...]]] = {}
        for order in cosines.argsort(descending=True):
            photo, place = (atlas.samples[name][members[order]] for name in ("photos", "places"))
            if len(best) < _LISTED:
                best.setdefault(int(photo), (float(cosines[order]), tuple(place.tolist())))
        thumbnails, grid = save_thumbnails(run, self.source, list(best)), self._grid_of(layer)
        return [
            StoredPhoto(
                name=self.source.name(index),
                index=index,
                activation=cosine,
                at=at if grid else None,
                box=regions.box_around(at, grid) if grid else None,
                thumbnail=thumbnails[index],
            )
            for index, (cosine, at) in best.items()
        ]

    def _grid_of(self, name: str) -> tuple[int, ...] | None:
        """The layer's rows and columns on a photo, if it has any."""
        if name not in self._grids:
            net = self.request.net
            layer, gray = net.catalog.layer(name), torch.full((1, *self.source.shape), 0.5)
            grid = tuple(net.reader.activations(net.normalize(gray), [layer])[name].shape[2:])
            self._grids[name] = (
                grid if len(grid) == 2 and regions.lies_on_picture(net, layer) else None
            )
        return self._grids[name]
