"""The best that a gallery holds of each unit: its photos, or else its picture."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from featviz.digest import digest
from featviz.features.exemplars.record import ExemplarsRecord
from featviz.features.render.record import PictureRecord
from featviz.records.evidence import FEWEST_FOR_A_VERDICT
from featviz.store.run import Run, runs_in


@dataclass(frozen=True)
class StoredUnit:
    run: Run
    record: ExemplarsRecord | PictureRecord

    @property
    def contents(self) -> str:
        return digest(self.record.files, [photo.thumbnail for photo in self.record.shown_photos])

    @property
    def is_testable(self) -> bool:
        """Whether it has its scores on enough photos to fit words to them."""
        count = self.record.figure("count") or 0
        return ".sample.npy" in self.record.files and count >= FEWEST_FOR_A_VERDICT


def runs_by_model(out: Path) -> list[list[Run]]:
    """For each model, its runs of photos and of pictures that raise their units."""
    models: dict[tuple[Path, str], list[Run]] = defaultdict(list)
    for run in runs_in(out):
        lowers = run.info.settings.get("method", {}).get("minimize")
        if run.record_type in (PictureRecord, ExemplarsRecord) and not lowers:
            models[run.path.parent, run.info.subject].append(run)
    return list(models.values())


def best_units(runs: Sequence[Run], patterns: Sequence[str]) -> dict[str, list[StoredUnit]]:
    """By layer, in the order of their keys. Only whole, gray or RGB results count."""
    found: dict[str, dict[str, StoredUnit]] = defaultdict(dict)
    for run in runs:
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns or ["all"]]
        for layer in run.filled_layers():
            if not any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                continue
            for record in run.records(layer):
                assert isinstance(record, ExemplarsRecord | PictureRecord)
                is_shown = record.status == "ok" and record.flag != "unoptimized"
                is_whole = run.done(layer, record.key) and not record.is_outdated
                if is_shown and is_whole and ".npy" not in record.files:
                    rivals = [found[layer].get(record.key), StoredUnit(run, record)]
                    found[layer][record.key] = max(filter(None, rivals), key=_worth)
    return {layer: [units[key] for key in sorted(units)] for layer, units in found.items() if units}


def _worth(unit: StoredUnit) -> tuple[int, int]:
    """More photos are better, and enough photos are better than a picture of however many steps."""
    return unit.record.figure("count") if unit.is_testable else 0, unit.record.figure("steps") or 0
