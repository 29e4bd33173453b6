"""Runs that drew the same layer, side by side: which they are, and how they differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from featviz.gallery.cards import Card, naturally

_OF_THE_MODEL = ("weights", "remove")  # which its title tells


@dataclass(frozen=True)
class Column:
    place: str  # of its run's folder, from the folder that has the table
    layer: str
    folder: str  # of that layer
    heads: list[str]  # the settings in which it differs from the other columns


def tables_of(placed: Sequence[tuple[str, Card]]) -> dict[str, list[Column]]:
    """For each layer that several runs drew. The runs come with their places, by their weights."""
    has_several_models = len({card.model for _, card in placed}) > 1
    drawn: dict[str, list[tuple[str, Card, str]]] = defaultdict(list)
    for place, card in placed:
        # Different models have only such names as conv2 in common.
        shared = {real: alias for alias, real in card.aliases.items() if has_several_models}
        for layer in card.folders if card.kind.role == "picture" else ():
            drawn[shared.get(layer, layer)].append((place, card, layer))
    return {name: _columns(runs) for name, runs in drawn.items() if runs[1:]}


def _columns(runs: Sequence[tuple[str, Card, str]]) -> list[Column]:
    cards = [card for _, card, _ in runs]
    models = {x: n for n, x in enumerate(dict.fromkeys(card.whose for card in cards))}
    methods = [card.method for card in sorted(cards, key=lambda x: x.started)]
    ordered = sorted(
        zip(runs, _heads(cards), strict=True),
        key=lambda x: (models[x[0][1].whose], methods.index(x[0][1].method), naturally(str(x[1]))),
    )
    return [Column(place, x, card.folders[x], heads) for (place, card, x), heads in ordered]


def _heads(cards: Sequence[Card]) -> list[list[str]]:
    given = [{"model": x.whose, "method": x.method} | _unusual(x) for x in cards]
    keys = dict.fromkeys(key for own in given for key in own)
    values = [
        {key: own.get(key) or _usual(card, key) for key in keys}
        for card, own in zip(cards, given, strict=True)
    ]
    differing = [key for key in keys if len({x[key] for x in values}) > 1]
    heads = [[x[key] if key == "model" else f"{key}={x[key]}" for key in differing] for x in values]
    # Only their folders tell apart the runs of one command in two versions of featviz.
    alike = Counter(map(tuple, heads))
    return [
        [*own, card.folder] if alike[tuple(own)] > 1 else own
        for card, own in zip(cards, heads, strict=True)
    ]


def _unusual(card: Card) -> dict[str, str]:
    pairs = (x.partition("=") for x in re.split(r", (?=[\w.]+=)", card.about))
    return {key: value for key, _, value in pairs if value and key not in _OF_THE_MODEL}


def _usual(card: Card, key: str) -> str:
    return card.settings.get(key.removeprefix("method."), "default").replace(" ", "")
