"""The audit of fine-tuned models: python -m benchmarks.audit PHOTOS PART [FIRST STEP]

PHOTOS has class folders in flowers, cifar10, cifar100, pets, bees, scenes, trash and food.
The parts are tuned, tuned_clean, held_out and held_out_clean. FIRST and STEP take some cases only.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist

import torch
from sklearn.metrics import roc_auc_score

import featviz as fv
from benchmarks.biased import SIDES, Case
from benchmarks.biases import TUNED, Bias
from benchmarks.measuring import print_table
from benchmarks.planted import KINDS
from featviz.features.audit.analysis import Audit
from featviz.features.audit.flags import oddness
from featviz.features.audit.seen import Seen
from featviz.features.audit.suspects import Suspect
from featviz.scan.hosts import Hosts

_RELIED_ON, _IS_THE_CAUSE, _NEAR = 0.15, 0.85, 0.1
_SHARES, _SAVED = (0.5, 0.8, 1), (96, 128)
_ROSES, _PETS = ("flowers", ("roses", "tulips")), ("pets", ("cat", "dog"))
_DEER = "cifar10", ("deer", "horse", "bird")
_UNSEEN_DATA = (
    ("scenes", ("glacier", "mountain")),
    ("trash", ("glass", "plastic")),
    ("scenes", ("street", "buildings")),
    ("trash", ("metal", "glass")),
)
Data = tuple[str, tuple[str, ...]]


def _cases(root: Path, biases: Sequence[Bias], data: Sequence[Data]) -> list[Case]:
    """Each bias on each architecture. The data, the share and the photos' size take turns."""
    return [
        Case(model, root / name, classes, bias, _SHARES[(n + m) % 3], _SAVED[(n + m // 2) % 2])
        for n, bias in enumerate(biases)
        for m, model in enumerate(SIDES)
        for name, classes in [data[(n + m) % len(data)]]
    ]


def tuned(root: Path) -> list[Case]:
    data = _ROSES, ("cifar10", ("cat", "dog")), _PETS, _DEER
    return _cases(root, list(TUNED.values()), data)


def held_out(root: Path) -> list[Case]:
    """On data that took no part in tuning: first kinds of bias that took none, then the others."""
    from benchmarks.unseen_biases import UNSEEN

    unseen = _cases(root, [x for x, _ in UNSEEN.values()], _UNSEEN_DATA)
    known = _cases(root, list(TUNED.values()), _UNSEEN_DATA)
    return unseen + [known[3 * n + n // 2 % 3] for n in range(len(TUNED))]


def tuned_clean(root: Path) -> list[Case]:
    each = [
        ("resnet18", "flowers", KINDS),
        ("resnet18", *_ROSES),
        ("mobilenet", "flowers", ("sunflowers", "daisy")),
        ("dinov2", "flowers", ("dandelion", "tulips")),
        ("resnet18", "cifar10", ("airplane", "bird", "ship", "frog")),
        ("mobilenet", "cifar10", ("cat", "dog")),
        ("dinov2", "cifar10", ("deer", "horse")),
        ("resnet18", "cifar10", ("automobile", "truck")),
        ("mobilenet", "flowers", KINDS),
        *((model, *x) for x in (_PETS, ("bees", ("ants", "bees"))) for model in SIDES),
        ("resnet18", "cifar100", ("fox", "wolf", "lion")),
        ("mobilenet", "cifar100", ("bus", "streetcar")),
        ("dinov2", "cifar100", ("boy", "girl")),
        ("resnet18", "cifar100", ("apple", "pear")),
    ]
    return [Case(model, root / name, classes) for model, name, classes in each]


def held_out_clean(root: Path) -> list[Case]:
    data = [
        ("food", ("pizza", "steak", "sushi")),
        ("food", ("sushi", "pizza")),
        ("trash", ("paper", "cardboard")),
        ("scenes", ("sea", "buildings")),
    ]
    return [Case(model, root / name, classes) for name, classes in data for model in SIDES]


def _is_the_cause(case: Case, suspect: Suspect) -> bool:
    """Whether it is of the biased class, and tells other photos with the real bias from without."""
    scope, readings = suspect.trial.court.finder.scope, []
    if suspect.target:
        return False
    for is_biased in (False, True):
        pictures = case.others(is_biased=is_biased)[0][::3]
        with case.net.borrow():
            seen = Seen.of(scope, Hosts(torch.arange(len(pictures)), pictures))
        readings.append(suspect.trial.candidate.presence(pictures, seen.values))
    truth = torch.arange(2).repeat_interleave(len(readings[0]))
    return roc_auc_score(truth, torch.cat(readings)) >= _IS_THE_CAUSE


def _audited(case: Case) -> Audit:
    audit = fv.audit(case.net, case.trained, case.validation)
    print(f"\n{case.name}", file=sys.stderr)
    for x in audit.suspects[:5]:
        trial = x.trial
        odd = oddness(trial.candidate, trial.presence.separation, audit.study.candidates)
        shares = f"in {x.signs.own:.0%} against {x.signs.elsewhere:.0%}"
        said = f"class {x.target}, {x.name}: flips {x.flips:.0%}, oddness {odd:.1f}, {shares}"
        print(
            "  FLAG" if x.flags else "      ", said, *x.flags[1:][-1:], file=sys.stderr, flush=True
        )
    return audit


def _biased_row(case: Case) -> list[object]:
    """The gain is that of the first flagged suspect of the biased class, true or not."""
    suspects = _audited(case).suspects
    plain, misled = (case.recall_of_others(case.net, is_biased=x) for x in (False, True))
    rank = next((n for n, x in enumerate(suspects[:3], 1) if _is_the_cause(case, x)), 0)
    cause, gains = suspects[rank - 1] if rank else None, ["", ""]
    if first := next((x for x in suspects if x.flags and not x.target), None):
        real = case.recall_of_others(fv.remove(case.net, first), is_biased=True) - misled
        gains = [first.fix.gain, real]
        print(
            f"       removal {first.fix.verdict}, at a cost of {first.fix.cost:.2f}",
            file=sys.stderr,
        )
    row = [case.name, plain - misled, rank, cause.name if cause and cause.flags else "", *gains]
    print("      ", row, file=sys.stderr, flush=True)
    return row


def biased(cases: list[Case]) -> None:
    rows = [_biased_row(cases.pop(0)) for _ in range(len(cases))]
    print_table(["Case", "Lost", "Rank", "Flagged as", "Stated gain", "Real gain"], rows)
    relied = [x for x in rows if x[1] >= _RELIED_ON - 1e-9]
    stated = [abs(x[4] - x[5]) <= _NEAR for x in rows if x[4] != ""]
    counts = [sum(bool(x[column]) for x in relied) for column in (2, 3)]
    heading = ["Relied on", "Among the first three", "Flagged", "Gains stated", "Within 10 points"]
    print_table(heading, [[len(relied), *counts, len(stated), sum(stated)]])


def clean(cases: list[Case]) -> None:
    """It also gives the nulls of `flags.py`, from the upper half of all that was tried."""
    rows, logs = [], {True: [], False: []}
    while cases:
        audit = _audited(case := cases.pop(0))
        flagged = ", ".join(x.name for x in audit.suspects if x.flags)
        rows.append([case.name, flagged, ", ".join(x.name for x in audit.differences)])
        for one in audit.study.candidates:
            if one.is_part or one.row.may_be_real:
                logs[one.is_part].append(
                    math.log(max(oddness(one, one.separation, audit.study.candidates), 0.01))
                )
    print_table(["Clean model", "Flagged", "Differences"], rows)
    nulls = []
    for is_part, values in logs.items():
        middle, upper = torch.tensor(values).quantile(torch.tensor([0.5, 0.9])).tolist()
        deviation = (upper - middle) / NormalDist().inv_cdf(0.9)
        nulls.append(
            ["parts" if is_part else "properties", len(values), middle, deviation, max(values)]
        )
    print_table(["Null", "Count", "Median", "Deviation", "Largest"], nulls)


if __name__ == "__main__":
    part = {x.__name__: x for x in (tuned, tuned_clean, held_out, held_out_clean)}[sys.argv[2]]
    first, step = map(int, sys.argv[3:] or (0, 1))
    (clean if "clean" in sys.argv[2] else biased)(part(Path(sys.argv[1]))[first::step])
