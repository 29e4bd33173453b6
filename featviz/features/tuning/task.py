"""`task=tuning`: each unit's curves, and the picture that sets their scale."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from featviz.cli.job import Job
from featviz.features.tuning.analysis import Bench, Tuning, at_one_position, tested
from featviz.features.tuning.record import Curves, StoredCurve, TuningRecord
from featviz.objectives import Unit
from featviz.objectives.scorer import mean_score
from featviz.optimize.batches import draw
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.result import Result
from featviz.runner.task import Output, UnitTask
from featviz.store import results


class TuningTask(UnitTask[Unit]):
    kind = TuningRecord

    def __init__(self, request: Request, units: list[Unit]) -> None:
        self.net, self.request, self.units = request.net, request, units

    def settings(self) -> dict[str, object]:
        return self.request.settings()

    def about(self) -> dict[str, object]:
        return self.request.about()

    def check(self, items: Sequence[Unit]) -> None:
        for unit in items:
            Bench(self.request, unit)

    def compute(self, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        for found in tested(self.request, items):
            pictures = draw(
                self.request, ([at_one_position(self.net, x.unit)] for x in found), advance
            )
            for one, picture in zip(found, pictures, strict=True):
                files = functools.partial(results.files_of, picture)
                yield Output(one.unit, _record(one, picture), files)

    def score_again(self, item: Unit, record: TuningRecord) -> float:
        picture = results.read_picture(self.run, record)[None]
        return mean_score(self.net, at_one_position(self.net, item), picture)


def _record(found: Tuning, picture: Result) -> TuningRecord:
    if not found.is_finite or picture.status == "failed":
        reason = picture.reason or "it is NaN or infinite on some stimuli"
        return TuningRecord(value=Curves(), activation=None, status="failed", reason=reason)
    curves = {}
    for name, curve in found.curves_with(picture).items():
        x, y = ([round(value, 4) for value in own.tolist()] for own in (curve.x, curve.y))
        curves[name] = StoredCurve(curve.caption, x, y, curve.preferred, curve.is_logarithmic)
    value = Curves(curves, found.field, found.curvature)
    return TuningRecord(value=value, activation=picture.activation, baseline=found.gray)


def build(job: Job) -> list[TuningTask]:
    net = job.network()
    return [TuningTask(job.request(net), list(job.objective(net).units(net)))]
