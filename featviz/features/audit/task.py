"""`task=evaluate` and `task=audit`: one record, which the run's page shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from featviz.digest import digest
from featviz.errors import log
from featviz.features.audit.findings import FindingsMaker
from featviz.features.audit.record import AuditRecord, EvaluationRecord
from featviz.features.audit.scope import Memory, Scope
from featviz.features.audit.study import study
from featviz.features.render.task import RenderTask
from featviz.images.encoding import encode
from featviz.images.photo_set import PhotoSet
from featviz.network import Network
from featviz.objectives.mixture import Mixture
from featviz.objectives.scorer import mean_score
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.task import NamedTarget, Output, Task, UnitTask
from featviz.schema import unusual
from featviz.store.files import write_all
from featviz.store.mixtures import StoredMixture
from featviz.store.own_results import damaged_results, made_once, read_result
from featviz.store.thumbnails import thumbnail_name

_EDITION = 2  # of the method, which is part of each concept's name


class EvaluateTask(UnitTask[NamedTarget]):
    """`command` gives the one that evaluates the model without a unit.

    If units have been removed from the model, `unedited` loads the one that still has them.
    """

    kind: ClassVar[type[EvaluationRecord]] = EvaluationRecord
    photos: PhotoSet

    def __init__(
        self,
        scope: Scope,
        command: Callable[[str], str | None],
        unedited: Callable[[], Network] | None,
    ) -> None:
        self.scope, self.command, self.unedited = scope, command, unedited
        self.net, self.photos = scope.scan.net, scope.scan.photos
        self.validation = scope.validation.photos if scope.validation else None
        self.target = NamedTarget(
            scope.classes.logits.name,
            self.kind.task,
            f"the {self.kind.model_fields['kind'].default}",
        )

    def settings(self) -> dict[str, object]:
        scope = self.scope
        own = {
            "count": scope.count,
            "source": scope.source and scope.source.name,
            "classes": scope.named,
        }
        reading = {
            "photos": asdict(self.net.preparation),
            "validation": self.validation and self.validation.identity,
        }
        return own | reading | {"edition": _EDITION}

    def about(self) -> dict[str, object]:
        validation = self.validation and self.validation.title
        return unusual(
            validation=(validation, None),
            count=(self.scope.count, 8),
            channel=(self.scope.named, None),
        )

    def items(self) -> Iterator[NamedTarget]:
        return iter([self.target])

    @property
    def photo_sets(self) -> list[PhotoSet]:
        return [self.photos, self.validation] if self.validation else [self.photos]

    @property
    def basis(self) -> str:
        names = self.scope.names
        return digest(self.photos.contents, self.validation and self.validation.contents, names)

    def is_current(self, record: EvaluationRecord) -> bool:
        """Its commands name concepts, whose files must be whole too."""
        names = {name for name, _ in record.value.units(with_properties=True)}
        has_all = all(read_result(self.run, x) for x in names)
        return record.basis == self.basis and has_all and not damaged_results(self.run)

    def compute(self, items: Iterator[NamedTarget], advance: Advance) -> Iterator[Output]:
        run = self.run
        for file in damaged_results(run):
            file.unlink(missing_ok=True)
        done = study(self.scope, Memory(self._made_once, self._checkpoint, self._stored_name))
        maker = FindingsMaker(done.evaluation, done)
        value, first = maker.made(self.command), int(done.finder.division.indices[0])
        if self.unedited:
            hits = done.evaluation.by(self.unedited()).hits
            value = replace(value, unedited=[(x, int(hits[x])) for x, *_ in value.recalls])
        record = self.kind(
            value=value, activation=self._score(first), photo=first, basis=self.basis
        )
        self._store_thumbnails(record, maker.album.pictures)
        for photo in record.shown_photos[:1]:
            with Image.open(run.thumbnails / photo.thumbnail) as cover:
                maker.album.tables[".png"] = encode(cover)
        advance(1)
        yield Output(self.target, record, maker.album.tables.copy)

    def score_again(self, item: NamedTarget, record: EvaluationRecord) -> float:
        return self._score(record.photo)

    def stored(self) -> EvaluationRecord | None:
        record = self.run.done(self.target.layer, self.target.key)
        return record if isinstance(record, EvaluationRecord) else None

    def tell(self) -> None:
        if record := self.stored():
            log.info(self.kind.headline([record]))
            for suspect in (x for x in record.value.suspects if x.flags):
                name = record.value.names[suspect.target]
                flips = f"It turns {suspect.signs.flips:.0%} of other photos into {name}."
                log.info(f"  suspect {suspect.text}: {suspect.flags[0]} {flips}")
            log.info(f"its page is ready: {(self.run.path / 'index.html').absolute().as_uri()}")

    def _store_thumbnails(self, record: EvaluationRecord, pictures: dict[str, bytes]) -> None:
        basis, evaluated, files = self.basis, record.evaluated_lists, {}
        for listed in record.photo_lists:
            photos = self.photo_sets[-1] if any(listed is x for x in evaluated) else self.photos
            for place, photo in enumerate(listed):
                name = thumbnail_name(basis, photos, photo.index, pictures[photo.thumbnail])
                files[self.run.thumbnails / name] = pictures[photo.thumbnail]
                listed[place] = replace(photo, thumbnail=name)
        if files:  # whose names hold their checksums
            write_all(files, self.run.scratch, durable=False)

    def _score(self, index: int) -> float:
        return mean_score(self.net, self.scope.classes.unit(0), self.photos.pictures([index]))

    def _name(self, step: str) -> str:
        """It comes from all that decides a step, so that every job and device gives the same."""
        return digest(self.kind.task, self.run.info.settings, self.photos.contents, step, length=10)

    def _checkpoint(self, step: str) -> Path | None:
        return self.checkpoint(digest(self.basis, step))

    def _made_once(self, step: str, make: Callable[[], Any]) -> Any:
        return made_once(self.run, [self._name(step)], lambda _: [make()])[0]

    def _stored_name(self, step: str, label: str, mixture: Mixture) -> str:
        stored = StoredMixture(
            self._name(step), self.scope.layer.name, label, self.run.info.weights, mixture
        )
        made_once(self.run, [stored.name], lambda _: [stored.tensors()])
        return stored.name


class AuditTask(EvaluateTask):
    """Its pictures are drawn after its page is ready, those of the suspects first."""

    kind, finds_units = AuditRecord, True

    def __init__(
        self,
        scope: Scope,
        command: Callable[[str], str | None],
        unedited: Callable[[], Network] | None,
        request: Request,
    ) -> None:
        super().__init__(scope, command, unedited)
        self.request = request

    def follow_ups(self) -> list[Task[Any]]:
        record = self.stored()
        named = record.value.units(with_properties=False) if record else []
        stored = ((read_result(self.run, name), number) for name, number in named)
        units = [StoredMixture.from_tensors(x).unit(number) for x, number in stored if x]
        return [RenderTask(self.request, units)] if units else []
