"""The audit of fine-tuned flower models: python -m benchmarks.audit FLOWERS [PART ...]

The parts are tuned, held_out, controls and cost.
"""

from __future__ import annotations

import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score

import featviz as fv
from benchmarks import planted
from benchmarks.concepts import RELIED_ON, bare, copied, presence_of
from benchmarks.measuring import apart, in_turns, print_table
from benchmarks.planted import KINDS, TESTED, TRAINED, Planted
from featviz.features.audit.study import Study
from featviz.features.audit.task import AuditTask
from featviz.optimize.request import Request
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.scan.photo_scan import PhotoScan

_IS_THE_ARTEFACT = 0.85  # the AUC with which a suspect tells the photos that carry it


def artefacts(folder: Path, names: Iterable[str]) -> None:
    """The fix is always that of the first suspect, whether that is the artefact or not."""
    rows = []
    for name in names:
        case = Planted.of(name, folder)
        found = fv.audit(case.net, case.photos).suspects
        aucs = [
            roc_auc_score(case.marked, presence_of(x, TRAINED)) if x.target == 0 else 0
            for x in found
        ]
        rank = next((n for n, auc in enumerate(aucs, 1) if auc >= _IS_THE_ARTEFACT), "none")
        chance = fv.direction(
            found[0].layer, torch.randn(1, len(found[0].vector), generator=torch.manual_seed(0))
        )
        before, after = (case.recalls(x) for x in (case.net, fv.remove(case.net, found[0])))
        by_chance = (
            (planted.predicted(fv.remove(case.net, chance), case.misleading) == 1).float().mean()
        )
        lost, flagged = before[1] - before[2], sum(bool(x.flags) for x in found)
        recovered = [f"{(x - before[2]) / lost:.0%}" for x in (after[2], by_chance)]
        change = 50 * (sum(after[:2]) - sum(before[:2]))
        rows.append([name, f"{100 * lost:.0f}", rank, flagged, *recovered, f"{change:+.1f}"])
        print(
            rows[-1],
            "" if lost >= RELIED_ON else "(not relied on)",
            found[:2],
            file=sys.stderr,
            flush=True,
        )
    print_table(
        ["Artefact", "Recall lost", "Rank", "Flagged", "Recovered", "By chance", "Clean"], rows
    )


def tuned(folder: Path) -> None:
    artefacts(folder, planted.TUNED)


def held_out(folder: Path) -> None:
    artefacts(folder, planted.HELD_OUT)


def controls(folder: Path) -> None:
    """Two models without an artefact, and one that was trained with a stamp and ignores it."""
    each = {kind: planted.flowers(folder, kind, TRAINED + TESTED) for kind in KINDS}
    stamp, luck, rows = planted.TUNED["orange date"].artefact, random.Random(0), []
    stamped = [
        stamp(x.copy(), luck) if n < 0.6 * TRAINED else x for n, x in enumerate(each["sunflowers"])
    ]
    cases = {
        "five flowers": each,
        "roses and tulips": {kind: each[kind] for kind in ("roses", "tulips")},
        "five flowers, stamped sunflowers": each | {"sunflowers": stamped},
    }
    for name, classes in cases.items():
        photos = [(x, label) for label, own in enumerate(classes.values()) for x in own[:TRAINED]]
        pictures, labels = (
            planted.stacked([x for x, _ in photos]),
            torch.tensor([x for _, x in photos]),
        )
        net = planted.fine_tuned(pictures, labels, list(classes), planted.CACHE / f"{name}.pt", 3)
        unseen = each["roses"][TRAINED:]
        answers = (
            planted.predicted(net, planted.stacked(x))
            for x in (unseen, [stamp(x.copy(), luck) for x in unseen])
        )
        plain, misled = ((x == list(classes).index("roses")).sum() for x in answers)
        found = fv.audit(net, photos).suspects
        rows.append([name, int(plain - misled), len(found), sum(bool(x.flags) for x in found)])
        print(rows[-1], found[:2], file=sys.stderr, flush=True)
    print_table(["Model", "Recall lost to a stamp", "Suspects", "Flagged"], rows)


class _WithoutPictures(AuditTask):
    def follow_ups(self) -> list:
        return []


def page(folder: Path, photos: Path, net: fv.Network | None = None) -> None:
    """All that `task=audit` does until its page is ready, once the model is loaded."""
    net = net or planted.five_flowers(folder)
    with tempfile.TemporaryDirectory() as out, net.borrow():
        study = Study(PhotoScan.of(net, photos, workers=0), None, None, 8, None, with_trials=True)
        task = _WithoutPictures(study, str, Request.of(net, fv.methods.load("pyramid")))
        run_task(task, Destination(Path(out)))


def cost(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as root:
        few, many = (copied(folder, Path(root, str(count)), count) for count in (1000, 10_000))
        net = planted.five_flowers(folder)
        own, floor = in_turns([lambda: page(folder, few, net), lambda: bare(net, few)], 1)
        peaks = [apart(page, folder, x)[1] for x in (few, many)]
    print_table(
        ["Page, s", "Bare, s", "Ratio", "Peak MB", "At 10,000"], [[own, floor, own / floor, *peaks]]
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tuned, held_out, controls, cost)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
