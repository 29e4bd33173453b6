"""The runs of one model's folder, grouped by the weights that they were made with."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from featviz.formats import shell
from featviz.gallery.cards import Card, command_without_model, naturally
from featviz.records.privacy import SOME_FOLDER
from featviz.records.record import Record

_MOST_DIFFERENCES = 4
_UNTRAINED = ("(pretrained)", "(random weights)")  # a table starts with these


@dataclass(frozen=True)
class Version:
    """A model with one set of weights."""

    title: str
    cards: list[Card]  # those with a page of their own first

    @property
    def subject(self) -> str:
        return self.cards[0].subject

    def command(self, kind: type[Record]) -> str:
        """For a task that it hasn't had yet, with a layer and photos that the gallery knows of."""
        known = (x.settings.get("images", "") for x in self.cards if x.command)
        photos = next(filter(None, known), f"{SOME_FOLDER}/photos")
        layer = next((name for card in self.cards for name in card.folders), "LAYER")
        example = kind.example.split()
        words = [x.replace("PHOTOS", photos).replace("LAYER", layer) for x in example]
        start = next((x.command for x in self.cards if x.command), None)
        if not kind.needs_model:
            return command_without_model(start, f"task={kind.task}", *words)
        own = shlex.split(start)[3:] if start else [f"model={SOME_FOLDER}/model.py:Name"]
        return shell.command([*own, f"task={kind.task}", *words])


def versions_of(cards: Sequence[Card]) -> list[Version]:
    """In the order of their first runs. Names that differ only in a number go by that."""
    groups: dict[str, list[Card]] = defaultdict(list)
    for card in cards:
        groups[card.subject].append(card)
    titles = {
        subject: max(own, key=lambda x: (x.name is not None, x.whose != x.model, x.started)).whose
        for subject, own in groups.items()
    }
    first: dict[str, int] = {}  # when each series of names was begun
    for card in sorted(cards, key=lambda x: x.started):
        first.setdefault(_series(titles[card.subject]), card.started)

    def order(subject: str) -> tuple[object, ...]:
        title, started = titles[subject], min(x.started for x in groups[subject])
        return not title.endswith(_UNTRAINED), first[_series(title)], naturally(title), started

    found, alike = [], Counter(titles.values())
    for subject in sorted(groups, key=order):
        title = titles[subject]
        if alike[title] > 1:
            title += f" #{subject[:4]}"
        own = [replace(card, whose=title) for card in groups[subject]]
        own.sort(key=lambda x: (not x.kind.has_own_page, x.kind.role != "picture"))
        _note_differences(own)
        found.append(Version(title, own))
    return found


def _series(title: str) -> str:
    return re.sub(r"\d+", "", title)


def _note_differences(cards: list[Card]) -> None:
    peers = Counter(card.title for card in cards)
    sharing = Counter((card.title, *x) for card in cards for x in card.settings.items())
    for card in cards:
        own = [
            x for x in card.settings.items() if sharing[card.title, x[0], x[1]] < peers[card.title]
        ]
        card.note = ", ".join(map(" ".join, own[:_MOST_DIFFERENCES]))
