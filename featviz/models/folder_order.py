"""The order in which a model's training numbered its class folders.

torchvision's ImageFolder sorts them as text, with 10 before 2 and Z before a. timm's trainer sorts
them as a person would.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from featviz.images.folders import Skip
from featviz.images.photo_set import SAMPLED
from featviz.network import Network, questions
from featviz.network.input_check import is_better, predictions
from featviz.records.facts import GIVEN, MEASURED
from featviz.schema import choice

_MEANINGS = {"text": "as ImageFolder sorts them", "numbers": "as timm's trainer sorts them"}


def order_folders(
    net: Network, folder: Path, names: list[str], order: str | None
) -> tuple[list[str], str, str]:
    """The names in the model's order, with the basis and the evidence for that."""
    orders = {"text": sorted(names), "numbers": sorted(names, key=_naturally)}
    moved = [one for one, other in zip(*orders.values(), strict=True) if one != other]
    if order is not None or not moved or net.pedigree.weights_name == "none":
        order = choice("label_order for a folder", order or "text", orders)
        return orders[order], GIVEN, _MEANINGS[order]
    with net.borrow(), torch.no_grad():
        logits = net.catalog.only_logits()
        photos = net.photos(folder, few_of_each(folder, moved)).sample()
        if logits and not logits.spatial and len(photos.pictures):
            predicted = predictions(net.reader, logits, net.normalize(photos.pictures))
            right = {
                order: predicted == torch.tensor([listed.index(str(x)) for x in photos.folders])
                for order, listed in orders.items()
            }
            best, other = sorted(right, key=lambda order: -int(right[order].sum()))
            if is_better(right[best], right[other]):
                counts = f"{int(right[best].sum())} photos right, against {int(right[other].sum())}"
                return orders[best], MEASURED, f"{_MEANINGS[best]}, which gets {counts}"
    questions.ask(
        "the class folders sort in two ways, and their photos don't show which. Choose one:",
        *(
            f"label_order={order}  ({_MEANINGS[order]}: '{moved[0]}' is class "
            f"{listed.index(moved[0])})"
            for order, listed in orders.items()
        ),
    )
    return orders["text"], GIVEN, ""


def few_of_each(folder: Path, classes: Collection[str]) -> Skip:
    """Passes over all but the first photos of these classes, so that a huge folder is quick."""
    seen: Counter[Path] = Counter()
    wanted = set(classes)

    def skip(path: Path) -> bool:
        seen[path.parent] += 1
        return path.name not in wanted if path.parent == folder else seen[path.parent] > SAMPLED

    return skip


def _naturally(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]
