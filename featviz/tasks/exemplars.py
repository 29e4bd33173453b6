"""`task=exemplars` and `exemplars`: each unit's evidence from real photos."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from featviz import limits
from featviz.analyses.exemplars import ExemplarScan
from featviz.digest import digest
from featviz.images.figures import Shown
from featviz.images.photo_set import Photos
from featviz.images.photos import read_photos
from featviz.network import Network
from featviz.objectives import Objective, Unit
from featviz.objectives.scorer import scores_on
from featviz.progress import Advance
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.runner.task import Output, Task, unusual
from featviz.scan.evidence import Band, Exemplar, Exemplars, Histogram
from featviz.store import Record, Run
from featviz.store.records import ExemplarsRecord, Status, StoredBand, StoredHistogram, StoredPhoto
from featviz.store.thumbnails import cover_of, forget_deleted_photos, save_thumbnails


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
    photos from all `bands` of that, `similar` channels and favourite `classes`. A photo has a
    `name`, an `index`, an `activation`, the place `at` which the unit fires most, and the `box`
    that drives it.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel("conv4", "all")`.
        images: A folder, or a `Dataset` of PIL images or tensors in 0..1 (first, in a tuple).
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
            return Shown(search.find(search.units, lambda _: None))
    return Shown(stored_exemplars(search, Destination(Path(out).expanduser())))


def stored_exemplars(search: ExemplarScan, destination: Destination) -> list[Exemplars]:
    """Scan for the units that the gallery lacks, and load them all."""
    run = run_task(ExemplarsTask(search), destination)[1]
    found = (_from_record(run.record(unit.layer, unit.key)) for unit in search.units)
    return [dataclasses.replace(one, load=search.source.pictures) for one in found]


class ExemplarsTask(Task[Unit]):
    name = "exemplars"
    net: Network

    def __init__(self, search: ExemplarScan) -> None:
        self.net, self.search, self.source = search.net, search, search.source
        self.contents = self.source.contents
        self._checkpoint: Path | None = None

    def settings(self) -> dict[str, object]:
        return {
            "top": self.search.top,
            "size": self.source.shape[1:],
            "images": self.source.identity,
            "photos": dataclasses.asdict(self.net.preparation),
        }

    def about(self) -> dict[str, object]:
        return {"images": self.source.title} | unusual(
            top=(self.search.top, 8), size=(self.source.shape[1:], self.net.shape[1:])
        )

    def items(self) -> Iterator[Unit]:
        return iter({(unit.layer, unit.key): unit for unit in self.search.units}.values())

    def targets(self, item: Unit) -> list[Unit]:
        return [item]

    def work(self, waiting: int) -> tuple[int | None, str]:
        return self.source.count, "photos"

    def check(self, items: Sequence[Unit]) -> None:
        if self.source.files is not None:  # raises if none of them can be read
            files = ((name, Path(path)) for name, path in self.source.files)
            next(read_photos(files, self.source.shape, self.net.preparation))

    def is_complete(self, run: Run, record: Record) -> bool:
        assert isinstance(record, ExemplarsRecord)
        shown = all((run.thumbnails / photo.thumbnail).is_file() for photo in record.shown_photos)
        return shown and record.scan == self.contents

    def score_again(self, run: Run, item: Unit, record: Record) -> float:
        assert isinstance(record, ExemplarsRecord)
        picture = dict(self.source.pick([record.strongest[0].index])).popitem()[1]
        if not isinstance(picture, Tensor):
            return math.nan
        return float(scores_on(self.net, item, picture[None]).detach())

    def compute(self, run: Run, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        units = list(items)
        self._checkpoint = run.checkpoint(digest(self.contents, [(u.layer, u.key) for u in units]))
        results = self.search.find(units, advance, self._checkpoint)
        shown = sorted({photo.index for found in results for photo in found.photos})
        thumbnails = save_thumbnails(run, self.source, shown)
        for unit, found in zip(units, results, strict=True):
            record = self._record(found, thumbnails)
            yield Output(unit, record, functools.partial(cover_of, run, record))

    def tidy(self, run: Run) -> None:
        forget_deleted_photos(run, self.source, {(x.layer, x.key) for x in self.search.units})
        if self._checkpoint is not None:
            self._checkpoint.unlink(missing_ok=True)

    def _record(self, found: Exemplars, thumbnails: dict[int, str]) -> ExemplarsRecord:
        def stored(photos: list[Exemplar]) -> list[StoredPhoto]:
            return [StoredPhoto(**vars(x), thumbnail=thumbnails[x.index]) for x in photos]

        strongest, weakest = stored(found.strongest), stored(found.weakest)
        best, worst = (photos[0].activation if photos else None for photos in (strongest, weakest))
        status: Status = "ok"
        reason = None
        if not found.count:
            status, reason = "failed", "it is never finite"
        elif found.count > 1 and best == worst:
            status, reason = "dead", "no photo changes it"
        return ExemplarsRecord(
            status=status,
            reason=reason,
            activation=best,
            minimum=worst,
            strongest=strongest,
            weakest=weakest,
            count=found.count,
            mean=found.mean,
            std=found.std,
            source=self.source.title,
            scan=self.contents,
            firing_rate=found.firing_rate,
            similar=found.similar,
            duplicate=found.duplicate,
            classes=found.classes,
            histogram=StoredHistogram(**vars(found.histogram)) if found.histogram else None,
            bands=[
                StoredBand(low=x.low, high=x.high, count=x.count, photos=stored(x.photos))
                for x in found.bands
            ],
        )


def _from_record(record: Record | None) -> Exemplars:
    assert isinstance(record, ExemplarsRecord)

    def loaded(photos: list[StoredPhoto]) -> list[Exemplar]:
        return [Exemplar(x.name, x.index, x.activation, x.at, x.box, x.heat) for x in photos]

    same = "layer", "channel", "count", "mean", "std", "firing_rate", "similar", "classes", "title"
    bins = record.histogram
    return Exemplars(
        **{name: getattr(record, name) for name in same},
        strongest=loaded(record.strongest),
        weakest=loaded(record.weakest),
        histogram=Histogram(bins.start, bins.width, bins.counts) if bins else None,
        bands=[Band(x.low, x.high, x.count, loaded(x.photos)) for x in record.bands],
    )
