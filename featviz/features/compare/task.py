"""`task=compare`: each channel's change from another network, and the largest ones drawn."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from featviz.digest import digest
from featviz.errors import log
from featviz.features.compare.analysis import Comparison, compare_layers, counterpart, most_changed
from featviz.features.compare.record import ChangeRecord
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.features.render.task import RenderTask
from featviz.network.fingerprint import has_fingerprint, take_fingerprint
from featviz.objectives import Unit, channel
from featviz.objectives.scorer import mean_score, means_on
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.records.photos import Exemplar
from featviz.runner.task import Output, Task, UnitTask
from featviz.scan.photo_scan import PhotoScan
from featviz.store import results
from featviz.store.own_results import made_once, read_result
from featviz.store.thumbnails import add_thumbnails

_CROPS = 6


class CompareTask(UnitTask[Unit]):
    """`after` draws the model's pictures, and `before` the other's. Both must be borrowed."""

    kind = ChangeRecord

    def __init__(
        self, units: list[Unit], scan: PhotoScan, after: Request, before: Request, top: int
    ) -> None:
        self.units, self.scan, self.after, self.before, self.top = units, scan, after, before, top
        self.net, self.other = after.net, before.net
        self.photos = None if scan.is_synthetic else scan.photos
        self._layers = list(dict.fromkeys(unit.layer for unit in units))
        self._live = take_fingerprint(self.other)
        is_same = self.other.name == self.net.name and self.other.variant
        self._against = self.other.variant if is_same else self.other.title
        self._stored = functools.cache(self._read)

    def settings(self) -> dict[str, object]:
        pictures = self.after.settings()
        return {"against": self.other.settings(), "pictures": pictures, "top": self.top}

    def about(self) -> dict[str, object]:
        return {"against": self._against} | self.after.about()

    def check(self, items: Sequence[Unit]) -> None:
        for unit in items:
            counterpart(self.net, self.other, unit.layer)

    def still_holds(self, samples: Sequence[tuple[Unit, Any]]) -> bool:
        stored = read_result(self.run, "against") or self._live
        return has_fingerprint(self.other, self._live, stored) and super().still_holds(samples)

    def score_again(self, item: Unit, record: ChangeRecord) -> float:
        return mean_score(self.net, item, self.scan.photos.first()[None])

    def is_current(self, record: ChangeRecord) -> bool:
        basis, most = self._stored(self.run.path)  # a narrower selection has others at its top
        is_drawn = most is not None and (record.files or (record.layer, record.key) not in most)
        return record.basis == basis and bool(is_drawn)

    def needs(self, items: Iterator[Unit]) -> list[Task[Any]]:
        """The pictures of the most changed units, in both networks."""
        made_once(self.run, ["against"], lambda _: [self._live])
        self._basis = self._read(self.run.path)[0]
        names = {f"{self._basis} {layer}": layer for layer in self._layers}

        def compare(missing: list[str]) -> list[Any]:
            layers = [names[name] for name in missing]
            return [found.figures for found in compare_layers(self.scan, self.other, layers)]

        figures = made_once(self.run, list(names), compare)
        self._found = {x: Comparison(x, y) for x, y in zip(self._layers, figures, strict=True)}
        for layer, found in self._found.items():
            log.info(f"  {layer}: {found.summary()}")
        most = most_changed(self._found, self.units, self.top)  # of all shards, so that they agree
        self._partners = {x: self._partner(x) for x in items if (x.layer, x.key) in most}
        before, after = list(self._partners.values()), list(self._partners)
        self._drawing = [RenderTask(self.before, before), RenderTask(self.after, after)]
        return list(self._drawing) if self._partners else []

    def compute(self, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        means = functools.cache(lambda layer: means_on(self.net, self.scan.photos.first(), layer))
        crops = self._best_photos()
        for unit in items:
            pair = (self._partners[unit], unit) if unit in self._partners else ()
            runs = [(task.run, x) for task, x in zip(self._drawing, pair, strict=False)]
            drawn = [(run, done) for run, x in runs if (done := run.done(x.layer, x.key))]
            change = self._found[unit.layer].of_channel(unit.channel or 0)
            record = ChangeRecord.of(change, float(means(unit.layer)[unit.channel]), self._basis)
            record.against = self.other.title
            if unit in crops:
                record.before, record.after = crops[unit]
                add_thumbnails(self.run, self.scan.photos, [record])
            advance(1)
            files = functools.partial(results.side_by_side, drawn) if drawn[1:] else dict
            yield Output(unit, record, files)

    def _best_photos(self) -> dict[Unit, tuple[list[Exemplar], list[Exemplar]]]:
        """Of the most changed units, before and after."""
        if self.photos is None or not self._partners:
            return {}
        # Prepared as for the first network, so that a box means the same part of a photo in both.
        alike = self.photos.seen_as(self.other.shape)
        scans = replace(self.scan, net=self.other, photos=alike), self.scan
        before, after = (
            [x.strongest for x in ExemplarScan(scan, units, _CROPS).find(units)]
            for scan, units in zip(
                scans, ([*self._partners.values()], [*self._partners]), strict=True
            )
        )
        return {
            unit: (list(x), y) for unit, x, y in zip(self._partners, before, after, strict=True)
        }

    def _partner(self, unit: Unit) -> Unit:
        change = self._found[unit.layer].of_channel(unit.channel or 0)
        layer = counterpart(self.net, self.other, unit.layer).name
        return next(channel(layer, (change and change.paired) or 0).units(self.other))

    def _read(self, _folder: object) -> tuple[str, set[tuple[str, str]] | None]:
        """What the run's figures rest on, and its most changed units if all figures are stored."""
        basis = digest(self.photos and self.photos.contents, read_result(self.run, "against"))
        figures = {layer: read_result(self.run, f"{basis} {layer}") for layer in self._layers}
        found = {layer: Comparison(layer, x) for layer, x in figures.items() if x is not None}
        is_whole = len(found) == len(figures)
        return basis, most_changed(found, self.units, self.top) if is_whole else None
