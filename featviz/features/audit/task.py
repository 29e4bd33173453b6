"""`task=evaluate` and `task=audit`: one record, which the run's page shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any, ClassVar

from PIL import Image

from featviz.digest import digest
from featviz.errors import log
from featviz.features.audit.findings import FindingsMaker
from featviz.features.audit.record import AuditRecord, EvaluationRecord
from featviz.features.audit.study import Memory, Study
from featviz.features.audit.suspects import suspects_in
from featviz.features.render.task import RenderTask
from featviz.images.encoding import encode
from featviz.images.photo_set import PhotoSet
from featviz.objectives.mixture import Mixture
from featviz.objectives.scorer import mean_score
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.task import NamedTarget, Output, Task, UnitTask
from featviz.schema import unusual
from featviz.store.files import write_all
from featviz.store.mixtures import StoredMixture
from featviz.store.model_folder import provenance_of
from featviz.store.own_results import damaged_results, made_once, read_result
from featviz.store.thumbnails import thumbnail_name

_EDITION = 1  # of the method, which is part of each concept's name


class EvaluateTask(UnitTask[NamedTarget]):
    """`command` gives the one that evaluates the model without a unit."""

    kind: ClassVar[type[EvaluationRecord]] = EvaluationRecord
    photos: PhotoSet

    def __init__(self, study: Study, command: Callable[[str], str | None]) -> None:
        self.study, self.command = study, command
        self.net, self.photos = study.net, study.scan.photos
        self.validation = study.validation.photos if study.validation else None
        self.target = NamedTarget(
            study.classes.logits.name,
            self.kind.task,
            f"the {self.kind.model_fields['kind'].default}",
        )

    def settings(self) -> dict[str, object]:
        study = self.study
        own = {
            "count": study.count,
            "source": study.source and study.source.name,
            "classes": study.named,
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
            count=(self.study.count, 8),
            channel=(self.study.named, None),
        )

    def items(self) -> Iterator[NamedTarget]:
        return iter([self.target])

    @property
    def photo_sets(self) -> list[PhotoSet]:
        return [self.photos, self.validation] if self.validation else [self.photos]

    @property
    def basis(self) -> str:
        names = self.study.classes.names_in(self.photos)
        return digest(self.photos.contents, self.validation and self.validation.contents, names)

    def is_current(self, record: EvaluationRecord) -> bool:
        """Its commands name concepts, whose files must be whole too."""
        names = {name for name, _ in record.value.units}
        has_all = all(read_result(self.run, x) for x in names)
        return record.basis == self.basis and has_all and not damaged_results(self.run)

    def compute(self, items: Iterator[NamedTarget], advance: Advance) -> Iterator[Output]:
        study, run = self.study, self.run
        for file in damaged_results(run):
            file.unlink(missing_ok=True)
        study.run(
            Memory(
                self._made_once,
                lambda step: self.checkpoint(digest(self.basis, step)),
                self._stored_name,
            )
        )
        maker = FindingsMaker(study.evaluation, study)
        value = maker.made(
            suspects_in(study, provenance_of(run)) if study.with_trials else None, self.command
        )
        first = int(study.indices[0])
        record = self.kind(
            value=value, activation=self._score(first), photo=first, basis=self.basis
        )
        self._store_thumbnails(record, maker.pictures)
        for photo in record.shown_photos[:1]:
            with Image.open(run.thumbnails / photo.thumbnail) as cover:
                maker.tables[".png"] = encode(cover)
        advance(1)
        yield Output(self.target, record, maker.tables.copy)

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
                log.info(f"  suspect in {name}: {suspect.text}. {suspect.flags[0]}")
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
        return mean_score(self.net, self.study.classes.unit(0), self.photos.pictures([index]))

    def _name(self, step: str) -> str:
        """It comes from all that decides a step, so that every job and device gives the same."""
        return digest(self.kind.task, self.run.info.settings, self.photos.contents, step, length=10)

    def _made_once(self, step: str, make: Callable[[], Any]) -> Any:
        return made_once(self.run, [self._name(step)], lambda _: [make()])[0]

    def _stored_name(self, step: str, label: str, mixture: Mixture) -> str:
        assert self.study.source is not None
        stored = StoredMixture(
            self._name(step), self.study.source.name, label, self.run.info.weights, mixture
        )
        made_once(self.run, [stored.name], lambda _: [stored.tensors()])
        return stored.name


class AuditTask(EvaluateTask):
    """Its pictures are drawn after its page is ready, those of the suspects first."""

    kind, finds_units = AuditRecord, True

    def __init__(
        self, study: Study, command: Callable[[str], str | None], request: Request
    ) -> None:
        super().__init__(study, command)
        self.request = request

    def follow_ups(self) -> list[Task[Any]]:
        record = self.stored()
        named = record.value.units if record else []
        stored = ((read_result(self.run, name), number) for name, number in named)
        units = [StoredMixture.from_tensors(x).unit(number) for x, number in stored if x]
        return [RenderTask(self.request, units)] if units else []
