"""`task=concepts`: each target's concepts, with a picture and the photos of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from featviz.digest import digest
from featviz.errors import log
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.record import Breakdown, ConceptsRecord
from featviz.features.concepts.splitting import Split, Unsplittable, split
from featviz.features.concepts.targets import Target, TargetPhotos
from featviz.features.render.task import RenderTask
from featviz.gallery import unit_url
from featviz.images.photo_set import PhotoSet
from featviz.objectives import Unit
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.task import Output, Task, UnitTask
from featviz.schema import unusual
from featviz.store import results
from featviz.store.mixtures import StoredMixture
from featviz.store.own_results import made_once
from featviz.store.thumbnails import add_thumbnails

_EDITION = 2  # of the method, which is part of each concept's name
_MOST_REPORTED = 10


class ConceptsTask(UnitTask[Target]):
    """`evidence` makes the task that scans units. With `given` concepts, none are sought."""

    kind, finds_units = ConceptsRecord, True
    photos: PhotoSet

    def __init__(
        self,
        chosen: TargetPhotos,
        request: Request,
        evidence: Callable[[list[Unit]], Task[Any]],
        source: str | None,
        given: StoredMixture | None = None,
    ) -> None:
        self.chosen, self.request, self.evidence = chosen, request, evidence
        self.net, self.photos, self.given = request.net, chosen.scan.photos, given
        self.source = source and self.net.catalog.layer(source).name
        self.found: dict[Unit, Explanation | Unsplittable] = {}

    def settings(self) -> dict[str, object]:
        own = {"count": self.chosen.count, "source": self.source, "edition": _EDITION}
        reading = {"photos": asdict(self.net.preparation), "given": self.given and self.given.name}
        return own | reading | {"pictures": self.request.settings()}

    def about(self) -> dict[str, object]:
        own = unusual(count=(self.chosen.count, 8), source=(self.source, None))
        return ({"of": self.given.name} if self.given else own) | self.request.about()

    def items(self) -> Iterator[Target]:
        return iter(self.chosen.targets)

    def targets(self, item: Target) -> list[Unit]:
        return [item.unit]

    def check(self, items: Sequence[Target]) -> None:
        self.photos.first()
        self.chosen.check()

    def needs(self, items: Iterator[Target]) -> list[Task[Any]]:
        for target in items:
            try:
                self.found[target.unit] = self._explained(target)
            except Unsplittable as error:
                self.found[target.unit] = error
        self._drawing = RenderTask(self.request, self._units())
        return [self._drawing] if self._units() else []

    def compute(self, items: Iterator[Target], advance: Advance) -> Iterator[Output]:
        for target in items:
            advance(1)
            if isinstance(found := self.found[target.unit], Unsplittable):
                failed = ConceptsRecord(value=Breakdown(source=target.source.name), activation=None)
                failed.status, failed.reason = "failed", found.reason
                yield Output(target.unit, failed)
                continue
            value = replace(found.breakdown(), maps=list(found.typical_maps()))
            first = int(found.split.indices[0])
            activation = self.score_on_photos(target.unit, first)
            record = ConceptsRecord(value=value, activation=activation, photo=first)
            add_thumbnails(self.run, self.photos, [record])
            yield Output(target.unit, record, functools.partial(self._files, found, value))

    def follow_ups(self) -> list[Task[Any]]:
        return [self.evidence(self._units())] if self._units() and not self.photos.is_single else []

    def tell_last(self) -> None:
        for unit in list(self.found)[:_MOST_REPORTED]:
            record = self.run.done(unit.layer, unit.key)
            if isinstance(record, ConceptsRecord):
                found = record.value
                url = unit_url(self.run.path, unit.layer, unit.key)
                log.info(f"{record.label or record.title}: {url}")
                for x in found.concepts:
                    having = f"  Seen in {x.having:,} of {found.count:,} photos."
                    log.info(f"  {x.text}  {found.in_words(x)}{having if found.count > 1 else ''}")

    def score_again(self, item: Target, record: ConceptsRecord) -> float:
        return self.score_on_photos(item.unit, record.photo)

    def _units(self) -> list[Unit]:
        return [x for one in self.found.values() if isinstance(one, Explanation) for x in one.units]

    def _explained(self, target: Target) -> Explanation:
        """Its name comes from all that decides it, so that every job and device gives the same."""
        settings = {key: x for key, x in self.run.info.settings.items() if key != "pictures"}
        name = digest(settings, self.photos.contents, target.unit.layer, target.unit.key, length=10)
        scan, count = self.chosen.scan, self.given.mixture if self.given else self.chosen.count
        (tensors,) = made_once(
            self.run,
            [f"{name} on its photos"],
            lambda _: [split(scan, target, self.chosen.of(target), count).tensors()],
        )
        own = Split.from_tensors(tensors)
        stored = self.given or StoredMixture(
            name, target.source.name, f"in {target.name}", self.run.info.weights, own.mixture
        )
        made_once(self.run, [stored.name], lambda _: [stored.tensors()])
        return Explanation(scan, target, own, stored.name, stored.label)

    def _files(self, found: Explanation, value: Breakdown) -> dict[str, bytes]:
        run = self._drawing.run
        drawn = filter(None, (run.done(value.source, x.key) for x in value.concepts))
        tables = {f".{x.number}.csv": found.table(x.number) for x in value.concepts}
        return results.mosaic([(run, record) for record in drawn]) | tables
