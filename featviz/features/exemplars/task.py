"""`task=exemplars` and `fv.exemplars`: each unit's evidence from real photos."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from featviz import limits
from featviz.digest import digest
from featviz.features.exemplars.analysis import Exemplars, ExemplarScan
from featviz.features.exemplars.record import ExemplarsRecord
from featviz.images.figures import Shown
from featviz.images.photo_set import Photos, PhotoSet
from featviz.network import Network
from featviz.objectives import Objective, Unit
from featviz.progress import Advance
from featviz.records.evidence import Evidence
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.runner.task import Output, UnitTask
from featviz.scan.sample import SUFFIX, SampledScores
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

    def _files(self, record: ExemplarsRecord, sample: SampledScores) -> dict[str, bytes]:
        return cover_of(self.run, record) | sample.files()

    def is_current(self, record: ExemplarsRecord) -> bool:
        return SUFFIX in record.files and super().is_current(record)

    def score_again(self, item: Unit, record: ExemplarsRecord) -> float:
        return self.score_on_photos(item, record.value.strongest[0].index)

    def stored(self, unit: Unit) -> tuple[Evidence, SampledScores]:
        """Once the task has run."""
        record = self.run.record(unit.layer, unit.key)
        assert isinstance(record, ExemplarsRecord)
        if SUFFIX not in record.files:  # of a unit that is never finite
            return record.value, SampledScores((), torch.zeros(0))
        return record.value, SampledScores.read(self.run.file(record, SUFFIX))


def exemplars(
    net: Network,
    objective: Objective,
    images: Photos,
    *,
    top: int = 8,
    out: str | os.PathLike[str] | None = None,
    size: limits.Size | None = None,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> list[Exemplars]:
    """Find the real photos that each unit responds to most and least, in one pass.

    Each result has the unit's `layer` and `channel`, its `strongest` and `weakest` photos, and
    the `count`, `mean` and `std` of its activation. It also has its `firing_rate`, `histogram`,
    photos from all `bands` of that, `similar` channels and favourite `classes`. A photo has
    a `name`, an `index`, a `label`, an `activation`, the place `at` which the unit fires most, and
    the `box` that drives it, with its `top`, `left`, `bottom` and `right` as shares of the model's
    input. Its `to_pil()` gives that crop as an image.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel("conv4", "all")`.
        images: A folder, a CSV file of names and labels, one image, or a list, `Dataset` or
            `DataLoader` of PIL images, arrays or tensors. Floats are in 0..1.
        top: How many photos to keep at each end.
        out: A gallery's folder. With it, the results are stored, and a scan resumes.
        size: The size at which the model sees the photos. By default, its own.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    search = ExemplarScan.of(net, objective, images, top, size, batch_size, workers, normalized)
    if out is None:
        with net.borrow():
            found = search.find_with_samples(search.units)
    else:
        run_task(task := ExemplarsTask(search), Destination(Path(out).expanduser()))
        found = [task.stored(unit) for unit in search.units]
    return Shown(search.with_unit(unit, *x) for unit, x in zip(search.units, found, strict=True))
