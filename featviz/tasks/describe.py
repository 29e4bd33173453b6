"""`task=describe`: words for the units that a gallery holds. It needs only their stored files."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from featviz.analyses.words import Crops, Describer, Peers, spread_over, suggestion_from
from featviz.digest import digest
from featviz.kinds.exemplars import ExemplarsRecord
from featviz.kinds.words import WordsRecord
from featviz.objectives.channels import Channels, select
from featviz.privacy import publishable
from featviz.progress import Advance
from featviz.runner.task import NamedTarget, Output, Task
from featviz.store import results
from featviz.store.evidence import StoredUnit
from featviz.store.model_folder import StoredModel


class DescribeTask(Task[StoredUnit]):
    """`units` are all that is stored of one model, by layer. `channels` chooses among them."""

    kind = WordsRecord

    def __init__(
        self,
        units: dict[str, list[StoredUnit]],
        channels: Channels | None,
        describer: Describer,
        about: dict[str, object],
    ) -> None:
        self.units, self.channels, self.describer, self._about = units, channels, describer, about
        self.net = StoredModel(next(iter(units.values()))[0].run)
        self._by_key = {(x.record.layer, x.record.key): x for own in units.values() for x in own}
        self._peers = functools.cache(self._measured)
        self._peers_basis = functools.cache(self._digested)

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
        for unit in items[:1]:
            self.describer.embed(_crops(unit))

    def still_holds(self, samples: Sequence[tuple[StoredUnit, WordsRecord]]) -> bool:
        return all(record.describer == self.describer.identity for _, record in samples)

    def is_current(self, record: WordsRecord) -> bool:
        return record.basis == self._basis(self._by_key[record.layer, record.key])

    def compute(self, items: Iterator[StoredUnit], advance: Advance) -> Iterator[Output]:
        for unit in items:
            crops, kind = _crops(unit), unit.record.kind
            found = self.describer.words(crops, self._peers(unit.record.layer, kind))
            value = suggestion_from(found, crops, "picture" if kind == "picture" else "photos")
            record = WordsRecord(value=value, activation=None, describer=self.describer.identity)
            record.basis = self._basis(unit)
            cover = {".png": unit.run.file(unit.record, ".png").read_bytes()}
            advance(1)
            yield Output(self.targets(unit)[0], record, cover.copy)

    def _basis(self, unit: StoredUnit) -> str:
        """Its words rest on its own crops, and on those of the units that stand for its layer."""
        return digest(unit.contents, self._peers_basis(unit.record.layer, unit.record.kind))

    def _standing_for(self, layer: str, kind: str) -> Sequence[StoredUnit]:
        return spread_over([unit for unit in self.units[layer] if unit.record.kind == kind])

    def _digested(self, layer: str, kind: str) -> str:
        return digest([unit.contents for unit in self._standing_for(layer, kind)])

    def _measured(self, layer: str, kind: str) -> Peers:
        return self.describer.peers([_crops(unit) for unit in self._standing_for(layer, kind)])


def _crops(unit: StoredUnit) -> Crops:
    if isinstance(unit.record, ExemplarsRecord):
        found = unit.record.value
        return Crops.of(
            found.strongest, found.mean or 0, lambda best: [unit.thumbnail(x) for x in best]
        )
    return Crops([results.read_picture(unit.run, unit.record)], [1])
