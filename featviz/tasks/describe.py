"""`task=describe`: words for the units that a gallery holds. It needs only their stored files."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from featviz.analyses.words import MOST_CROPS, MOST_PEERS, Crops, Describer, shared_part
from featviz.digest import digest
from featviz.errors import FeatvizError, closest
from featviz.images import pictures
from featviz.objectives.channels import Channels, select
from featviz.privacy import publishable
from featviz.progress import Advance
from featviz.runner.task import NamedTarget, Output, Task
from featviz.store import Record, Run, results, runs_in
from featviz.store.model_folder import StoredSubject
from featviz.store.records import ExemplarsRecord, PictureRecord, WordsRecord

_SHOWN, _SURE, _LIKELY = 5, 0.15, 0.04  # words, and the least probability of the first and the rest


@dataclasses.dataclass(frozen=True)
class Stored:
    """The best evidence of one unit: its photos, or else its picture."""

    run: Run
    record: Record

    @property
    def has_photos(self) -> bool:
        return isinstance(self.record, ExemplarsRecord)

    @property
    def target(self) -> NamedTarget:
        names = "layer", "key", "title", "label", "channel"
        return NamedTarget(*(getattr(self.record, name) for name in names))

    @property
    def basis(self) -> str:
        return digest(self.record.files, getattr(self.record, "scan", None))

    def look(self) -> Crops:
        record = self.record
        if not isinstance(record, ExemplarsRecord):
            return Crops([results.read_picture(self.run, record)], [1])
        best = record.strongest[:MOST_CROPS]
        photos = [_read(self.run.thumbnails / photo.thumbnail) for photo in best]
        excesses = [photo.activation - (record.mean or 0) for photo in best]
        return Crops.of_crops(photos, [photo.box for photo in best], excesses)


def describe_tasks(
    out: Path,
    describer: Describer,
    layers: Sequence[str],
    channels: Channels | None,
    about: dict[str, object],
) -> list[DescribeTask]:
    """A task for each model that has pictures or photos of these layers under `out`."""
    models: dict[tuple[Path, str], list[Run]] = defaultdict(list)
    for run in runs_in(out):
        lowers = run.info.settings.get("method", {}).get("minimize")
        if run.record_type in (PictureRecord, ExemplarsRecord) and not lowers:
            models[run.path.parent, run.info.subject].append(run)
    tasks = [
        DescribeTask(describer, _evidence(x, layers), channels, about) for x in models.values()
    ]
    if not (tasks := [task for task in tasks if any(task.items())]):
        stored = [name for runs in models.values() for run in runs for name in run.filled_layers()]
        raise FeatvizError(
            f"'{out}' has no pictures or photos of {', '.join(layers) or 'any unit'} to describe.",
            closest(layers[0], stored) if layers else "",
            "Draw some first, or scan photos with task=exemplars.",
        )
    return tasks


@dataclasses.dataclass
class DescribeTask(Task[Stored]):
    name = "describe"
    describer: Describer
    units: dict[str, list[Stored]]  # by layer
    channels: Channels | None
    unusual: dict[str, object]

    def __post_init__(self) -> None:
        self.net = None
        self._peers = functools.cache(self._measure_peers)

    def subject(self, out: Path) -> StoredSubject:
        return StoredSubject(next(self.items()).run)

    def settings(self) -> dict[str, object]:
        return {
            "describer": publishable("describer", self.describer.repo),
            "words": digest(self.describer.repo, self.describer.vocabulary),
        }

    def about(self) -> dict[str, object]:
        return self.unusual

    def items(self) -> Iterator[Stored]:
        for layer, units in self.units.items():
            if self.channels is None:
                yield from units
                continue
            count = units[0].run.layers[layer].channels or 0
            known = {x.record.channel: x.record.label for x in units if x.record.label}
            labels = [known.get(index) or "" for index in range(count)] if known else None
            chosen = set(select(self.channels, count, f"'{layer}'", labels))
            yield from (unit for unit in units if unit.record.channel in chosen)

    def targets(self, item: Stored) -> list[NamedTarget]:
        return [item.target]

    def check(self, items: Sequence[Stored]) -> None:
        if items:
            self.describer.embed(items[0].look())

    def is_complete(self, run: Run, record: Record) -> bool:
        assert isinstance(record, WordsRecord)
        return record.basis == self._bases[record.layer, record.key]

    @functools.cached_property
    def _bases(self) -> dict[tuple[str, str], str]:
        return {(x.record.layer, x.record.key): x.basis for x in self.items()}

    def compute(self, run: Run, items: Iterator[Stored], advance: Advance) -> Iterator[Output]:
        for unit in items:
            shared, unrelated = self._peers(unit.record.layer, unit.has_photos)
            found = self.describer.words(self.describer.embed(unit.look()), shared)
            likely = [(word, round(score, 3)) for word, score in found[:_SHOWN] if score >= _LIKELY]
            record = WordsRecord(
                status="ok",
                activation=None,
                words=likely if found[0][1] >= _SURE else [],
                confidence=found[0][1],
                clarity=found.clarity,
                mixed=found.clarity is not None and found.clarity <= unrelated,
                described_from="photos" if unit.has_photos else "picture",
                basis=unit.basis,
            )
            advance(1)
            yield Output(unit.target, record, functools.partial(_cover, unit))

    def _measure_peers(self, layer: str, has_photos: bool) -> tuple[Tensor | None, float]:
        """What a layer's units share, and how alike the best crops of different units are.

        The peers are spread over all that is stored, so that each shard takes the same ones.
        """
        alike = [unit for unit in self.units[layer] if unit.has_photos == has_photos]
        looks = [unit.look() for unit in alike[:: -(-len(alike) // MOST_PEERS)]]
        shared = shared_part([self.describer.embed(look) for look in looks])
        firsts = Crops([look.pictures[0] for look in looks], [1] * len(looks))
        return shared, -torch.inf if shared is None else self.describer.embed(firsts).clarity or 0


def _evidence(runs: list[Run], patterns: Sequence[str]) -> dict[str, list[Stored]]:
    found: dict[str, dict[str, Stored]] = defaultdict(dict)
    for run in runs:
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns or ["all"]]
        for layer in run.filled_layers():
            if not any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                continue
            for record in run.records(layer):
                shown = record.status == "ok" and ".npy" not in record.files and run.intact(record)
                if shown and _worth(record) > _worth(
                    getattr(found[layer].get(record.key), "record", None)
                ):
                    found[layer][record.key] = Stored(run, record)
    return {layer: [units[key] for key in sorted(units)] for layer, units in found.items() if units}


def _worth(record: Record | None) -> tuple[int, int]:
    """More photos are better, and any photos are better than a picture of however many steps."""
    return getattr(record, "count", 0), getattr(record, "steps", -1)


def _read(path: Path) -> Tensor:
    try:
        with Image.open(path) as file:
            return pictures.from_image(file)
    except OSError as error:
        raise FeatvizError(f"'{path}' can't be read.", "Run its task=exemplars again.") from error


def _cover(unit: Stored) -> dict[str, bytes]:
    return {".png": unit.run.file(unit.record, ".png").read_bytes()}
