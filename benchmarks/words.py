"""Whether `describe` names classes whose labels it isn't told: python -m benchmarks.words PHOTOS"""

from __future__ import annotations

import sys

import torch
from timm.data import ImageNetInfo

import featviz as fv
from benchmarks.measuring import print_table
from benchmarks.subjects import OUT, subject

_CLASSES, _MIXED_PAIRS = 32, 8


def main(photos: str) -> None:
    net, classes = (
        fv.load("resnet18", precision="fp32"),
        subject("resnet18").channels("fc", _CLASSES, 2),
    )
    names = [ImageNetInfo().index_to_description(index).split(",")[0] for index in range(1000)]
    objective, pairs = (
        fv.channel("fc", classes),
        list(zip(classes, classes[::-1], strict=True))[:_MIXED_PAIRS],
    )
    stored = fv.read_results(fv.survey(net, objective, OUT / "words").folder)
    mixed = [fv.custom("fc", lambda x, pair=pair: x[:, list(pair)].amax(1)) for pair in pairs]
    every = type(objective)(
        lambda net: (x for part in (objective, *mixed) for x in part.units(net))
    )
    scanned = fv.exemplars(net, every, photos, out=OUT / "words")

    rows = []
    for kind, results in (("its picture", stored), ("its photos", scanned[:_CLASSES])):
        found = fv.describe(results, names)
        ranks = [
            [word for word, _ in x] + [names[r.channel]]
            for x, r in zip(found, results, strict=True)
        ]
        places = torch.tensor([row.index(row[-1]) for row in ranks])
        rows.append([kind, *(f"{(places < top).float().mean():.0%}" for top in (1, 5))])
    print_table(["described from", "top 1", "top 5"], rows)
    clarity = dict(zip(classes, (x.clarity for x in found), strict=True))
    blends = fv.describe(scanned[_CLASSES:], names)
    lower = [
        x.clarity < min(clarity[a], clarity[b]) for x, (a, b) in zip(blends, pairs, strict=True)
    ]
    print(f"A mixed unit is less clear than both its parts for {sum(lower)} of {len(pairs)} pairs.")


if __name__ == "__main__":
    main(sys.argv[1])
