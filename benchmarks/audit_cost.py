"""The audit's time, and many classes: python -m benchmarks.audit_cost PHOTOS [page | classes]"""

from __future__ import annotations

import functools
import sys
import tempfile
from pathlib import Path

import featviz as fv
from benchmarks import planted
from benchmarks.biased import Case
from benchmarks.biases import date_stamp
from benchmarks.concepts import bare, copied
from benchmarks.measuring import in_turns, print_table, timed
from featviz.features.audit.scope import Scope
from featviz.features.audit.task import AuditTask
from featviz.optimize.request import Request
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.scan.photo_scan import PhotoScan


class _WithoutPictures(AuditTask):
    def follow_ups(self) -> list:
        return []


def _until_its_page(net: fv.Network, photos: Path) -> None:
    """All that `task=audit` does until its page is ready, once the model is loaded."""
    with tempfile.TemporaryDirectory() as out, net.borrow():
        scope = Scope.of(PhotoScan.of(net, photos, workers=0), None, None, 8, None, is_audit=True)
        task = _WithoutPictures(scope, str, None, Request.of(net, fv.methods.load("pyramid")))
        run_task(task, Destination(Path(out)))


def page(root: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        photos = copied(root / "flowers", Path(folder), 1000)
        net = planted.five_flowers(root / "flowers")
        own, floor = in_turns([lambda: _until_its_page(net, photos), lambda: bare(net, photos)], 1)
    print_table(["Page, s", "Bare, s", "Ratio"], [[own, floor, own / floor]])


def classes(root: Path) -> None:
    """The stamp is on the first class. The first run only warms up."""
    names, rows = sorted(x.name for x in (root / "cifar100").iterdir())[::-1], []
    for count in (10, 10, 100):
        case = Case(
            "mobilenet", root / "cifar100", tuple(names[:count]), date_stamp, 0.8, 96, (36, 6)
        )
        seconds, audit = timed(functools.partial(fv.audit, case.net, case.trained, case.validation))
        plain, misled = (case.recall_of_others(case.net, is_biased=x) for x in (False, True))
        flagged = [f"{x.target}: {x.name} ({x.flips:.0%})" for x in audit.suspects if x.flags]
        rows.append([count, seconds, plain - misled, "; ".join(flagged)])
    print_table(["Classes", "Seconds", "Recall lost", "Flagged"], rows[1:])


if __name__ == "__main__":
    for name in sys.argv[2:] or ("page", "classes"):
        {"page": page, "classes": classes}[name](Path(sys.argv[1]))
