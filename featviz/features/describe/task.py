"""`task=describe`: words for the units that a gallery holds. It needs no model of theirs."""

from __future__ import annotations

import functools
import itertools
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from featviz.cli.job import Job
from featviz.digest import digest
from featviz.errors import FeatvizError, closest, log
from featviz.features.describe.analysis import Description, fitted, guessed, spread_over
from featviz.features.describe.describer import DESCRIBER, Describer, read_words
from featviz.features.describe.keys import DescribeKeys
from featviz.features.describe.record import Suggestion, WordsRecord
from featviz.features.describe.stored_units import StoredUnit, best_units, runs_by_model
from featviz.images.photo_set import PhotoSet
from featviz.objectives.channels import Channels, select
from featviz.progress import Advance
from featviz.records.evidence import FEWEST_FOR_A_VERDICT
from featviz.records.privacy import publishable
from featviz.runner.task import NamedTarget, Output, Task
from featviz.scan.sample import SUFFIX, SampledScores
from featviz.store import results
from featviz.store.model_folder import StoredModel
from featviz.store.user_cache import found_again

_SHOWN = 5  # guesses
_SURE, _LIKELY = 0.15, 0.04  # the least probability of the first guess, and of the rest
_AT_ONCE = 512


class DescribeTask(Task[StoredUnit]):
    """`units` are all that is stored of one model, by layer. `channels` chooses among them."""

    kind = WordsRecord

    def __init__(
        self,
        units: dict[str, list[StoredUnit]],
        channels: Channels | None,
        describer: Describer,
        images: str | None,
        about: dict[str, object],
    ) -> None:
        self.units, self.channels, self.describer, self._about = units, channels, describer, about
        self.net = StoredModel(next(iter(units.values()))[0].run)
        self._by_key = {(x.record.layer, x.record.key): x for own in units.values() for x in own}
        self.images, self._peers_basis = images, functools.cache(self._digested)
        self._scanned: dict[tuple[str, str], PhotoSet | None] = {}

    def settings(self) -> dict[str, object]:
        repo, words = self.describer.repo, self.describer.vocabulary
        return {"describer": publishable("describer", repo), "words": digest(words)}

    def about(self) -> dict[str, object]:
        return self._about

    def items(self) -> Iterator[StoredUnit]:
        for layer, units in self.units.items():
            count = units[0].run.layers[layer].channels or 0
            known = {x.record.channel: x.record.label for x in units if x.record.label}
            labels = [known.get(index) or "" for index in range(count)] if known else None
            chosen = self.channels is not None and set(
                select(self.channels, count, f"'{layer}'", labels)
            )
            yield from (unit for unit in units if not chosen or unit.record.channel in chosen)

    def targets(self, item: StoredUnit) -> list[NamedTarget]:
        record = item.record
        return [NamedTarget(record.layer, record.key, record.title, record.label, record.channel)]

    def check(self, items: Sequence[StoredUnit]) -> None:
        if items:
            self.describer.vectors  # noqa: B018 (a describer that can't be loaded shows here)

    def still_holds(self, samples: Sequence[tuple[StoredUnit, WordsRecord]]) -> bool:
        return all(record.describer == self.describer.identity for _, record in samples)

    def is_current(self, record: WordsRecord) -> bool:
        return record.basis == self._basis(self._by_key[record.layer, record.key])

    def compute(self, items: Iterator[StoredUnit], advance: Advance) -> Iterator[Output]:
        for _, group in itertools.groupby(items, _source_of):
            while units := list(itertools.islice(group, _AT_ONCE)):
                describe = self._guessed if units[0].record.kind == "picture" else self._fitted
                for unit, record in zip(units, describe(units), strict=True):
                    record.describer, record.basis = self.describer.identity, self._basis(unit)
                    cover = {".png": unit.run.file(unit.record, ".png").read_bytes()}
                    advance(1)
                    yield Output(self.targets(unit)[0], record, cover.copy)

    def _guessed(self, units: list[StoredUnit]) -> Iterator[WordsRecord]:
        own, peers = (
            [results.read_picture(x.run, x.record) for x in some]
            for some in (units, self._standing_for(units[0].record.layer))
        )
        for found in guessed(self.describer, own, peers):
            likely = [(word, round(x, 3)) for word, x in found[:_SHOWN] if x >= _LIKELY]
            sure = likely if found[0][1] >= _SURE else []
            yield WordsRecord(
                value=Suggestion(sure, found[0][1], None, False, "picture"), activation=None
            )

    def _fitted(self, units: list[StoredUnit]) -> Iterator[WordsRecord]:
        if not units[0].is_testable:
            reason = f"words need a scan of {FEWEST_FOR_A_VERDICT} photos or more, by this version"
            log.info(f"{units[0].record.layer} gets no words: {reason}.")
            return (_record(Description(), reason) for _ in units)
        samples = [SampledScores.read(unit.run.file(unit.record, SUFFIX)) for unit in units]
        scores, indices = torch.stack([x.scores for x in samples], 1), samples[0].indices
        first = units[0].record
        if photos := self._photos_of(units[0]):
            embeddings = self.describer.of_photos(photos, indices)
        else:
            copies = _thumbnails(units[0])
            rows = [row for row, index in enumerate(indices) if index in copies]
            if len(rows) < FEWEST_FOR_A_VERDICT:
                raise FeatvizError(
                    f"the photos that '{first.layer}' was scanned on can't be found as they were.",
                    "Name them with images=, or scan them again. For a dataset, call fv.describe.",
                )
            log.info(f"the scanned photos aren't at hand, so {len(rows):,} thumbnails stand in.")
            embeddings = self.describer.of_files([copies[indices[row]] for row in rows])
            scores = scores[rows]
        return map(_record, fitted(self.describer, embeddings, scores))

    def _photos_of(self, unit: StoredUnit) -> PhotoSet | None:
        """The photos of its scan, as that read them."""
        listing, places = unit.record.figure("listing"), [self.images, unit.record.figure("source")]
        key = unit.run.path.name, listing
        if listing and key not in self._scanned:
            self._scanned[key] = found_again(listing, places, unit.run.info)
        return self._scanned.get(key)

    def _basis(self, unit: StoredUnit) -> str:
        """A picture's words also rest on the pictures that stand for its layer."""
        is_drawn = unit.record.kind == "picture"
        return digest(unit.contents, is_drawn and self._peers_basis(unit.record.layer))

    def _standing_for(self, layer: str) -> Sequence[StoredUnit]:
        return spread_over([unit for unit in self.units[layer] if unit.record.kind == "picture"])

    def _digested(self, layer: str) -> str:
        return digest([unit.contents for unit in self._standing_for(layer)])


def _source_of(unit: StoredUnit) -> tuple[object, ...]:
    """The same for units whose words are found together."""
    record = unit.record
    return record.layer, record.kind == "picture" or (unit.run.path, record.basis, unit.is_testable)


def _thumbnails(unit: StoredUnit) -> dict[int, str]:
    """The copies of its scan's photos that its layer shows, by their indices."""
    records = (x for x in unit.run.records(unit.record.layer) if x.basis == unit.record.basis)
    shown = (photo for record in records for photo in record.shown_photos)
    return {photo.index: str(unit.run.thumbnails / photo.thumbnail) for photo in shown}


def _record(found: Description, reason: str | None = None) -> WordsRecord:
    words = [(word, round(score, 3)) for word, score in found]
    figures = words[0][1] if words else 0, found.clarity, found.mixed
    value = Suggestion(
        words, *figures, "photos", tested=found.tested, correlation=found.correlation
    )
    return WordsRecord(value=value, activation=None, reason=reason)


def build(job: Job) -> list[DescribeTask]:
    keys, own = job.settings, job.settings.own(DescribeKeys)
    describer = Describer(own.describer or DESCRIBER, read_words(own.words), keys.device)
    about = {x: publishable(x, y) for x in ("words", "describer") if (y := getattr(own, x))}
    models = runs_by_model(Path(keys.out).expanduser())
    if keys.remove is not None:  # only the models that were edited so
        word = f"remove={publishable('remove', keys.remove)}"
        models = [x for x in models if any(word in shlex.split(y.info.command or "") for y in x)]
    found = filter(None, (best_units(runs, keys.layers) for runs in models))
    tasks = [DescribeTask(units, keys.channel, describer, keys.images, about) for units in found]
    if not (tasks := [task for task in tasks if any(task.items())]):
        stored = [name for runs in models for run in runs for name in run.filled_layers()]
        raise FeatvizError(
            f"'{keys.out}' has no pictures or photos of {', '.join(keys.layers) or 'any unit'}.",
            closest(keys.layers[0], stored) if keys.layers else "",
            "Draw some first, or scan photos with task=exemplars.",
        )
    return tasks
