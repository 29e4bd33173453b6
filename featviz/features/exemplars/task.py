"""`task=exemplars`: each unit's evidence from real photos."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import torch

from featviz.digest import digest
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.features.exemplars.record import ExemplarsRecord
from featviz.images.photo_set import PhotoSet
from featviz.objectives import Unit
from featviz.objectives.scorer import mean_score
from featviz.progress import Advance
from featviz.records.evidence import Evidence
from featviz.runner.task import Output, UnitTask
from featviz.scan.sample import SUFFIX, Sample
from featviz.schema import unusual
from featviz.store.thumbnails import add_thumbnails, cover_of
from featviz.store.user_cache import remember_place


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
        found = self.search.find_with_samples(units, self.checkpoint(name))
        records = [ExemplarsRecord.of(evidence, self.photos.title) for evidence, _ in found]
        add_thumbnails(self.run, self.photos, records)
        remember_place(self.photos)
        for unit, record, (_, sample) in zip(units, records, found, strict=True):
            advance(1)
            record.listing = self.photos.listing
            yield Output(unit, record, functools.partial(self._files, record, sample))

    def _files(self, record: ExemplarsRecord, sample: Sample) -> dict[str, bytes]:
        return cover_of(self.run, record) | sample.files()

    def is_current(self, record: ExemplarsRecord) -> bool:
        return SUFFIX in record.files and super().is_current(record)

    def score_again(self, item: Unit, record: ExemplarsRecord) -> float:
        return mean_score(self.net, item, self.photos.pictures([record.value.strongest[0].index]))

    def stored(self, unit: Unit) -> tuple[Evidence, Sample]:
        """Once the task has run."""
        record = self.run.record(unit.layer, unit.key)
        assert isinstance(record, ExemplarsRecord)
        if SUFFIX not in record.files:  # of a unit that is never finite
            return record.value, Sample((), torch.zeros(0))
        return record.value, Sample.read(self.run.file(record, SUFFIX))
