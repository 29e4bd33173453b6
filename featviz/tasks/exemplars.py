"""`task=exemplars`: each unit's evidence from real photos."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from featviz.analyses.exemplars import ExemplarScan
from featviz.digest import digest
from featviz.images.photo_set import PhotoSet
from featviz.kinds.exemplars import Evidence, ExemplarsRecord
from featviz.objectives import Unit
from featviz.objectives.scorer import mean_score
from featviz.progress import Advance
from featviz.runner.task import Output, UnitTask
from featviz.schema import unusual
from featviz.store.thumbnails import add_thumbnails, cover_of


class ExemplarsTask(UnitTask[Unit]):
    kind = ExemplarsRecord
    photos: PhotoSet

    def __init__(self, search: ExemplarScan) -> None:
        self.search, self.units = search, search.units
        self.net, self.photos = search.scan.net, search.scan.photos

    def settings(self) -> dict[str, object]:
        size, preparation = self.photos.shape[1:], asdict(self.net.preparation)
        return {"top": self.search.top, "size": size, "photos": preparation}

    def about(self) -> dict[str, object]:
        return unusual(top=(self.search.top, 8), size=(self.photos.shape[1:], self.net.shape[1:]))

    def check(self, items: Sequence[Unit]) -> None:
        self.photos.first()

    def compute(self, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        units = list(items)
        name = digest(self.photos.contents, [(unit.layer, unit.key) for unit in units])
        found = self.search.find(units, self.checkpoint(name))
        records = [ExemplarsRecord.of(evidence, self.photos.title) for evidence in found]
        add_thumbnails(self.run, self.photos, records)
        for unit, record in zip(units, records, strict=True):
            advance(1)
            yield Output(unit, record, functools.partial(cover_of, self.run, record))

    def score_again(self, item: Unit, record: ExemplarsRecord) -> float:
        return mean_score(self.net, item, self.photos.pictures([record.value.strongest[0].index]))

    def stored(self, unit: Unit) -> Evidence:
        """Once the task has run."""
        record = self.run.record(unit.layer, unit.key)
        assert isinstance(record, ExemplarsRecord)
        return record.value
