"""`task=gradients`: for each photo, the raw gradient and a heat map beside the photo."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from torch import Tensor

from featviz import limits
from featviz.cli.job import Job
from featviz.features.exemplars.command import search_of
from featviz.features.gradients.keys import GradientsKeys
from featviz.features.gradients.on_photos import OnPhoto, PhotoGradients
from featviz.features.gradients.record import GradientRecord
from featviz.images import pictures
from featviz.images.skipped import report_skipped
from featviz.objectives import channel
from featviz.progress import Advance
from featviz.runner.task import Output, Target, UnitTask
from featviz.schema import unusual
from featviz.store.results import picture_files


class GradientsTask(UnitTask[int]):
    """Its items are photos. A record's key covers its photo, so any folders can fill one run."""

    kind = GradientRecord

    def __init__(self, gradients: PhotoGradients) -> None:
        self.net, self.gradients = gradients.net, gradients
        self._count = gradients.photos.count or 0

    def settings(self) -> dict[str, object]:
        size, preparation = self.gradients.photos.shape[1:], asdict(self.net.preparation)
        return self.gradients.options | {"size": size, "photos": preparation}

    def about(self) -> dict[str, object]:
        options = {name: value for name, value in self.gradients.options.items() if value}
        return options | unusual(size=(self.gradients.photos.shape[1:], self.net.shape[1:]))

    def items(self) -> Iterator[int]:
        return iter(range(self._count))

    def targets(self, item: int) -> list[OnPhoto]:
        return self.gradients.on(item)

    def command_keys(self, target: Target) -> dict[str, object]:
        return {"layer": target.layer, "channel": None if self.gradients.of_top else target.index}

    def check(self, items: Sequence[int]) -> None:
        skipped = list(self.gradients.skipped.items())
        report_skipped(skipped, self._count - len(skipped))

    def compute(self, items: Iterator[int], advance: Advance) -> Iterator[Output]:
        for unit in (unit for item in items for unit in self.targets(item)):
            raw, activation = self.gradients.gradient(unit), self.gradients.activation(unit)
            is_finite = bool(raw.isfinite().all()) and math.isfinite(activation)
            record = GradientRecord(
                activation=activation if is_finite else None, photo=unit.photo.name
            )
            if not is_finite:
                record.status, record.reason = "failed", "it or its gradient is NaN or infinite"
            elif not raw.any():
                record.status, record.reason = "dead", "its gradient is zero on this photo"
            advance(1)
            yield Output(unit, record, functools.partial(_files, unit.photo.picture, raw))

    def score_again(self, item: int, record: GradientRecord) -> float:
        units = {(unit.layer, unit.key): unit for unit in self.targets(item)}
        return self.gradients.activation(units[record.layer, record.key])


def _files(photo: Tensor, raw: Tensor) -> dict[str, bytes]:
    shown = pictures.beside_its_heat_map(photo, raw)
    return picture_files(shown) | {".npy": pictures.encode_array(raw)}


def build(job: Job) -> list[GradientsTask]:
    keys, own, net = job.settings, job.settings.own(GradientsKeys), job.network()
    search = search_of(job, net, channel(keys.layer, 0 if keys.channel is None else keys.channel))
    limits.selection((search.scan.photos.count or 0) * len(search.units))
    options = {"guided": own.guided, "smooth": own.smooth, "seed": keys.seed}
    of_top = keys.channel is None
    return [GradientsTask(PhotoGradients(net, search.scan.photos, search.units, of_top, options))]
