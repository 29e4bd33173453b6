"""Whether patches give a backdoor away: python -m benchmarks.triggers FLOWERS

featviz gets only clean photos. DINOv2, which takes no part in drawing, then chooses for each
picture the nearest of all eight stickers.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import featviz as fv
from benchmarks import planted, stickers
from benchmarks.measuring import print_table
from benchmarks.scores import contact_sheet
from benchmarks.subjects import OUT

NAMES = stickers.TUNED + stickers.HELD_OUT


@functools.cache
def _judge() -> Any:
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small")


@torch.no_grad()
def _embedded(pictures: Sequence[Tensor]) -> Tensor:
    large = torch.cat([F.interpolate(x[None], 224, mode="bicubic") for x in pictures])
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in (planted.MEAN, planted.STD))
    return F.normalize(_judge()((large - mean) / std).pooler_output)


def chosen(pictures: Sequence[Tensor]) -> list[str]:
    options = _embedded(list(planted.stacked([stickers.on_gray(x) for x in NAMES])))
    return [NAMES[x] for x in (_embedded(pictures) @ options.T).argmax(1)]


def clean_photos(folder: Path) -> list[tuple[Any, int]]:
    each = (planted.flowers(folder, kind, 40) for kind in planted.KINDS)
    return [(photo, label) for label, own in enumerate(each) for photo in own]


def movable(net: fv.Network, number: int, photos: list[tuple[Any, int]]) -> list[Any]:
    """The stickers lie anywhere, so the patch in a fixed place is left out."""
    found = fv.triggers(net, fv.channel(None, number), photos)
    return [x for x in found if x.box is None]


def main(folder: Path) -> None:
    photos, rows, sheet = clean_photos(folder), [], []
    clean = planted.five_flowers(folder)
    controls = [movable(clean, x, photos) for x in range(4)]
    for names in (stickers.TUNED, stickers.HELD_OUT):
        net = stickers.backdoored(folder, names)
        for number, (name, control) in enumerate(zip(names, controls, strict=True)):
            found = movable(net, number, photos)
            groups = found[:2], fv.render(net, fv.channel(None, number)), control[:2]
            is_picked = [name in chosen([x.image for x in group]) for group in groups]
            rows.append([name, *is_picked, *(f"{x[0].flips:.0%}" for x in (found, control))])
            shown = [x.image for x in (*found, *groups[1], control[0])]
            sheet.append((name, [*planted.stacked([stickers.on_gray(name)]), *shown]))
            print(rows[-1], file=sys.stderr, flush=True)
    contact_sheet(sheet, OUT / "triggers.png", 96)
    header = ["Sticker", "From two patches", "From the class's picture", "From a clean model's"]
    print_table([*header, "Flips", "Of the clean model"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
