"""`task=compare`: each channel's change from another checkpoint, and the largest ones drawn."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from featviz.analyses.comparison import SYNTHETIC_PICTURES, Comparison, compare_layers, counterpart
from featviz.errors import log
from featviz.images import pictures
from featviz.images.encoding import encode
from featviz.images.photo_set import PhotoSet
from featviz.images.resampling import resize
from featviz.network import Network
from featviz.objectives import Objective, Unit, channel
from featviz.optimize.request import Request
from featviz.progress import Advance, progress_bar
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.runner.task import Output, Task
from featviz.store import Record, Run, results
from featviz.store.records import ChangeRecord
from featviz.tasks.render import RenderTask

_GAP = 4


@dataclasses.dataclass
class CompareTask(Task[Unit]):
    """`after` is how the model's pictures are drawn, and `before` how the other model's are."""

    name = "compare"
    net: Network = dataclasses.field(init=False)
    after: Request
    before: Request
    against: str
    units: list[Unit]
    source: PhotoSet | None
    top: int
    destinations: Callable[[Request], Destination]  # of each one's pictures

    def __post_init__(self) -> None:
        self.net, self.other = self.after.net, self.before.net
        self.units = list({(unit.layer, unit.key): unit for unit in self.units}.values())
        self._scan = self.source.contents if self.source else None
        self._found: dict[str, Comparison] = {}
        self._drawn: list[Run] = []
        self._most_stored: dict[Path, set[tuple[str, str]]] = {}

    def settings(self) -> dict[str, object]:
        return {
            "against": self.other.settings(),
            "images": self.source and self.source.identity,
            "pictures": _rendering(self.after, []).settings(),
            "top": self.top,
        }

    def about(self) -> dict[str, object]:
        images = {"images": self.source.title} if self.source else {}
        return {"against": self.against} | images | _rendering(self.after, []).about()

    def items(self) -> Iterator[Unit]:
        return iter(self.units)

    def targets(self, item: Unit) -> list[Unit]:
        return [item]

    def check(self, items: Sequence[Unit]) -> None:
        with self.other.borrow():
            for unit in items:
                counterpart(self.net, self.other, unit.layer)

    def is_complete(self, run: Run, record: Record) -> bool:
        assert isinstance(record, ChangeRecord)
        if run.path not in self._most_stored:  # a narrower selection has other units at its top
            self._most_stored[run.path] = self._most_changed(lambda x: run.record(x.layer, x.key))
        needs_picture = (record.layer, record.key) in self._most_stored[run.path]
        return record.scan == self._scan and (bool(record.files) or not needs_picture)

    def prepare(self, items: Iterator[Unit]) -> None:
        waiting, layers = list(items), list(dict.fromkeys(unit.layer for unit in self.units))
        count = self.source.count if self.source else SYNTHETIC_PICTURES
        with self.other.borrow():
            with progress_bar(count, "pictures") as advance:
                found = compare_layers(self.net, self.other, layers, self.source, advance)
            self._found = dict(zip(layers, found, strict=True))
            for one in found:
                log.info(_summary(one))
            # Ranked over the whole selection, so that shards agree on what is drawn.
            most = self._most_changed(self._record)
            chosen = [unit for unit in waiting if (unit.layer, unit.key) in most]
            log.info("the pictures of the most changed units, after and before:")
            self._drawn = [
                run_task(_rendering(request, units), self.destinations(request))[1]
                for request, units in (
                    (self.after, chosen),
                    (self.before, list(map(self._partner, chosen))),
                )
                if units
            ]

    def compute(self, run: Run, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        for unit in items:
            shown = []
            if self._drawn and (after := self._drawn[0].done(unit.layer, unit.key)):
                with self.other.borrow():
                    partner = self._partner(unit)
                if before := self._drawn[1].done(partner.layer, partner.key):
                    shown = [(self._drawn[1], before), (self._drawn[0], after)]
            advance(1)
            yield Output(unit, self._record(unit), functools.partial(_side_by_side, shown))

    def _record(self, unit: Unit) -> ChangeRecord:
        found, index = self._found[unit.layer], unit.channel or 0
        return ChangeRecord(
            status="ok",
            activation=None,
            change=None if found.change is None else float(found.change[index]),
            match=int(found.match[index]),
            similarity=float(found.similarity[index]),
            paired=int(found.match[index]) if found.trained_apart else index,
            scan=self._scan,
        )

    def _partner(self, unit: Unit) -> Unit:
        layer = counterpart(self.net, self.other, unit.layer)
        return next(channel(layer.name, self._record(unit).paired).units(self.other))

    def _most_changed(self, record_of: Callable[[Unit], Record | None]) -> set[tuple[str, str]]:
        """The layers and keys of the `top` units that differ most from their partners."""
        differences = {
            (unit.layer, unit.key): (
                1 - record.similarity if record.paired == record.match else record.change or 0
            )
            for unit in self.units
            if isinstance(record := record_of(unit), ChangeRecord)
        }
        return set(heapq.nlargest(self.top, differences, key=differences.__getitem__))


def _rendering(request: Request, units: list[Unit]) -> RenderTask:
    ordered = sorted(units, key=lambda unit: unit.layer)
    return RenderTask(request, Objective(lambda _: iter(ordered)))


def _summary(found: Comparison) -> str:
    if found.trained_apart or found.change is None:
        typical = statistics.median(found.similarity.tolist())
        return (
            f"  {found.layer}: its channels differ; the median best match correlates {typical:.2f}"
        )
    largest, mean = found.change.max(0), found.change.mean()
    most = f"most in channel {largest.indices} ({largest.values:.3f})"
    return f"  {found.layer}: mean change {mean:.3f}, {most}"


def _side_by_side(shown: list[tuple[Run, Record]]) -> dict[str, bytes]:
    if not shown:
        return {}
    halves: list[Tensor] = [
        pictures.from_image(pictures.to_image(results.read_picture(*x)).convert("RGB"))
        for x in shown
    ]
    before, gap = (
        resize(halves[0][None], halves[1].shape[1:])[0],
        torch.ones(3, halves[1].shape[1], _GAP),
    )
    return {".png": encode(pictures.to_image(torch.cat([before, gap, halves[1]], 2)))}
