"""Concepts on fine-tuned flower models: python -m benchmarks.concepts FLOWERS [PART ...]

FLOWERS has a folder for each kind of flower. The parts are artefacts, halves, facets and cost.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageOps
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score
from torch import Tensor

import featviz as fv
from benchmarks import planted
from benchmarks.measuring import apart, in_turns, print_table
from benchmarks.planted import KINDS, SIDE, Planted

RELIED_ON = 0.1  # the recall that the other class must lose to the artefact


def presence_of(concept: fv.Objective, count: int) -> list[float]:
    return [concept.presence[f"item {index}"] for index in range(count)]


def channel_aucs(case: Planted, layer: str) -> list[float]:
    """Of the three channels that add most to the margin, by their peaks and by their means."""
    model, kept = case.net.module, []
    pictures = planted.stacked([photo for photo, label in case.photos if label == 0])
    with model.get_submodule(layer).register_forward_hook(lambda *call: kept.append(call[2])):
        scores = model(case.net.normalize(pictures))
    (gradient,) = torch.autograd.grad((scores[:, 0] - scores[:, 1]).sum(), kept[0])
    top = kept[0].detach()[:, (kept[0] * gradient).sum((0, 2, 3)).topk(3).indices]
    readings = torch.cat([top.amax((2, 3)), top.mean((2, 3))], 1)
    return [roc_auc_score(case.marked, x) for x in readings.T]


def artefacts(folder: Path) -> None:
    rows = []
    for name in planted.HELD_OUT:
        case = Planted.of(name, folder)
        found = fv.concepts(case.net, case.photos, fv.channel(None, 0))[:3]
        aucs = [roc_auc_score(case.marked, presence_of(x, len(case.marked))) for x in found]
        best = max(range(3), key=aucs.__getitem__)
        channel = max(x for layer in ("layer3", "layer4") for x in channel_aucs(case, layer))
        before, after = (case.recalls(x) for x in (case.net, fv.remove(case.net, found[best])))
        recalls = [f"{(x[0] + x[1]) / 2:.0%}, {x[2]:.0%}" for x in (before, after)]
        lost = before[1] - before[2]
        rows.append([name, f"{100 * lost:.0f}", best + 1, f"{aucs[best]:.3f}", channel, *recalls])
        print(rows[-1], "" if lost >= RELIED_ON else "(not relied on)", file=sys.stderr)
    print_table(["Artefact", "Recall lost", "Rank", "AUC", "Channel", "Before", "After"], rows)


def halves(folder: Path) -> None:
    net, rows = planted.five_flowers(folder), []
    for number, kind in enumerate(KINDS):
        photos = [(x, number) for x in planted.flowers(folder, kind, 400)]
        found = (fv.concepts(net, photos[x::2], fv.channel(None, kind)) for x in (0, 1))
        first, second = (torch.stack([x.vector for x in half]) for half in found)
        cosines = first @ second.T
        matched = cosines[linear_sum_assignment(cosines, maximize=True)].mean()
        rows.append([kind, float(matched), float(cosines.mean())])
    print_table(["Class", "Matched cosine", "Of any two"], rows)


def facets(folder: Path) -> None:
    net, rows = planted.five_flowers(folder), []
    photos = [x for kind in KINDS for x in planted.flowers(folder, kind, 300)[200:]]
    for pair in torch.combinations(torch.arange(len(KINDS))).tolist():
        unit = fv.custom("fc", lambda scores, pair=pair: scores[:, pair].amax(1))
        found = fv.concepts(net, photos, unit, count=2)
        names = list(found[0].presence)
        kinds = torch.tensor([int(name.split()[1]) // 100 for name in names])
        sides = torch.tensor([[x.presence[name] for x in found] for name in names]).argmax(1)
        pure = sum(int(kinds[sides == side].bincount(minlength=1).max()) for side in (0, 1))
        rows.append([" or ".join(KINDS[x] for x in pair), f"{pure / len(names):.0%}"])
    print_table(["Unit", "Purity"], rows)


def copied(folder: Path, copy: Path, count: int) -> Path:
    """A folder with this many photos in all, which repeat if there are too few."""
    for kind in KINDS:
        files = sorted((folder / kind).glob("*.jpg"))
        (copy / kind).mkdir(parents=True)
        for index in range(count // len(KINDS)):
            shutil.copyfile(files[index % len(files)], copy / kind / f"{index}.jpg")
    return copy


def find_all(folder: Path, photos: Path, net: fv.Network | None = None) -> None:
    fv.concepts(net or planted.five_flowers(folder), photos, fv.channel(None, "all"), workers=0)


@torch.no_grad()
def bare(net: fv.Network, photos: Path) -> Tensor:
    files = sorted(photos.glob("*/*.jpg"))
    batches = (files[start : start + 8] for start in range(0, len(files), 8))
    opened = ([ImageOps.fit(Image.open(x), (SIDE, SIDE)) for x in batch] for batch in batches)
    return torch.cat([net.module(net.normalize(planted.stacked(batch))) for batch in opened])


def cost(folder: Path) -> None:
    case = Planted.of("orange date", folder)
    batches = planted.stacked([photo for photo, _ in case.photos]).split(8)
    own, floor = in_turns(
        [
            lambda: fv.concepts(case.net, case.photos, fv.channel(None, "all")),
            torch.no_grad()(lambda: [case.net.module(case.net.normalize(x)) for x in batches]),
        ],
        3,
    )
    net, rows = planted.five_flowers(folder), [["400 of 2 classes", own, floor, own / floor, ""]]
    for count in (500, 5000):
        with tempfile.TemporaryDirectory() as root:
            photos = copied(folder, Path(root), count)
            own, floor = in_turns(
                [lambda x=photos: find_all(folder, x, net), lambda x=photos: bare(net, x)], 1
            )
            peak = apart(find_all, folder, photos)[1]
        rows.append([f"{count:,} JPEGs of 5", own, floor, own / floor, peak])
    print_table(["Photos", "Concepts, s", "Bare, s", "Ratio", "Peak MB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (artefacts, halves, facets, cost)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
