"""What the pages above a run know of it, and how they group the runs of one model's folder."""

from __future__ import annotations

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from featviz.formats import shell
from featviz.records.kinds import KINDS
from featviz.records.privacy import SOME_FOLDER
from featviz.records.record import Record

_MOST_DIFFERENCES = 4
_UNTRAINED = ("(pretrained)", "(random weights)")  # a timeline starts with these
_FOR_SCRIPTS = ["folder", "folders", "layers", "method", "task", "subject", "count", "command"]
_FOR_SCRIPTS += ["reproducible", "whose", "line", "aliases"]


@dataclass
class Card:
    stamp: list[object]  # the time and size of its run.json, and the version of its pages
    started: int  # when it was first run
    folder: str
    model: str
    method: str
    subject: str
    settings: dict[str, str]
    layers: list[str]
    count: int
    samples: list[Any]  # pairs of a layer and a unit
    headline: str  # the one figure of a run that has a page of its own
    task: str
    title: str
    name: str | None  # the user's, for the model
    whose: str  # what pages call the model with these weights
    line: str | None  # the same for pictures that were drawn alike, whatever the weights
    command: str | None
    folders: dict[str, str]  # of the layers that have results
    aliases: dict[str, str]
    flags: dict[str, int]
    reproducible: bool  # this version's methods are those that made it
    note: str = ""  # what sets it apart from the model's other runs of the same title

    @property
    def kind(self) -> type[Record]:
        return KINDS.get(self.task, Record)

    def for_scripts(self) -> dict[str, object]:
        """What a layer's page needs to find the same unit in this run."""
        return {name: getattr(self, name) for name in _FOR_SCRIPTS} | {
            "title": f"{self.title} {self.note}".strip(),
            "heading": self.kind.heading,
            "minimize": self.settings.get("minimize") == "True",
            "images": self.settings.get("images"),
        }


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
        if kind.task == "describe":
            out = [x for x in shlex.split(start or "") if x.startswith("out=")]
            return shell.command(["task=describe", *out])
        own = shlex.split(start)[3:] if start else [f"model={SOME_FOLDER}/model.py:Name"]
        return shell.command([*own, f"task={kind.task}", *words])


def versions_of(cards: Sequence[Card]) -> list[Version]:
    """In the order of the numbers in their names, or else of when each was first run."""
    groups: dict[str, list[Card]] = defaultdict(list)
    for card in cards:
        groups[card.subject].append(card)
    titles = {
        subject: max(own, key=lambda x: (x.name is not None, x.whose != x.model, x.started)).whose
        for subject, own in groups.items()
    }
    trained = [x for x in titles.values() if not x.endswith(_UNTRAINED)]
    is_numbered = len({re.sub(r"\d+", "", x) for x in trained}) == 1

    def order(subject: str) -> tuple[object, ...]:
        numbers = [int(x) for x in re.findall(r"\d+", titles[subject])] if is_numbered else []
        return titles[subject] in trained, numbers, min(x.started for x in groups[subject])

    found, alike = [], Counter(titles.values())
    for subject in sorted(groups, key=order):
        title = titles[subject] + f" #{subject[:4]}" * (alike[titles[subject]] > 1)
        own = [replace(card, whose=title) for card in groups[subject]]
        own.sort(key=lambda x: (not x.kind.has_own_page, x.task != "render"))
        _note_differences(own)
        found.append(Version(title, own))
    return found


def has_timeline(cards: Sequence[Card]) -> bool:
    """Whether the same layer was drawn alike for several sets of weights."""
    drawn = {(x.line, layer, x.subject) for x in cards if x.line for layer in x.folders}
    return len({(line, layer) for line, layer, _ in drawn}) < len(drawn)


def _note_differences(cards: list[Card]) -> None:
    peers = Counter(card.title for card in cards)
    sharing = Counter((card.title, *x) for card in cards for x in card.settings.items())
    for card in cards:
        own = [
            x for x in card.settings.items() if sharing[card.title, x[0], x[1]] < peers[card.title]
        ]
        card.note = ", ".join(map(" ".join, own[:_MOST_DIFFERENCES]))
