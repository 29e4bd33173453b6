"""What the pages above a run know of it, and how they group the runs of one model's folder."""

import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from featviz import methods
from featviz.digest import digest
from featviz.formats import shell
from featviz.gallery.layer_data import LayerSummary
from featviz.records.kinds import KINDS
from featviz.records.privacy import SOME_FOLDER
from featviz.records.record import Record
from featviz.store import Run

_MOST_DIFFERENCES, _SAMPLES, _SAMPLED_LAYERS = 4, 4, 8
_UNTRAINED = ("(pretrained)", "(random weights)")  # a timeline starts with these
_FROM_THE_RUN = ("model", "method", "subject", "task", "title", "name", "command", "aliases")
_FOR_SCRIPTS = ["folder", "folders", "method", "task", "subject", "count", "command", "whose"]
_FOR_SCRIPTS += ["reproducible", "line", "aliases"]


@dataclass
class Card:
    stamp: list[object]  # the time and size of its run.json, and the version of its pages
    started: int  # when it was first run
    folder: str
    model: str
    method: str
    subject: str
    settings: dict[str, str]
    count: int
    samples: list[dict[str, Any]]  # tiles from several of its layers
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

    @property
    def base(self) -> str:
        """Its address from the model's folder."""
        return f"{quote(self.folder)}/"

    def for_scripts(self) -> dict[str, object]:
        """What a layer's page needs to find the same unit in this run."""
        return {name: getattr(self, name) for name in _FOR_SCRIPTS} | {
            "title": f"{self.title} {self.note}".strip(),
            "heading": self.kind.heading,
            "role": self.kind.role,
            "is_paired": self.kind.is_paired,
            "minimize": self.settings.get("minimize") == "True",
            "images": self.settings.get("images"),
        }


def card_of(run: Run, layers: Sequence[LayerSummary], stamp: list[object]) -> Card:
    info, kind, made = run.info, run.record_type, run.path / "_input.safetensors"
    sampled = (x.shown for x in layers[:: max(len(layers) // _SAMPLED_LAYERS, 1)])
    alike = {**info.settings, "model": None, "revision": None}
    return Card(
        stamp=stamp,
        started=made.stat().st_mtime_ns if made.is_file() else 0,
        folder=run.path.name,
        settings=_plain_settings(info.settings | ({"images": info.photos} if info.photos else {})),
        count=sum(layer.count for layer in layers),
        samples=[x for row in itertools.zip_longest(*sampled) for x in row if x][:_SAMPLES],
        headline="".join(x.headline for x in layers) if kind.has_own_page else "",
        whose=info.model_title,
        line=digest(alike) if kind.role == "picture" else None,
        folders={} if kind.has_own_page else {x.name: x.folder for x in layers},
        flags=dict(sum((Counter(layer.statuses) for layer in layers), Counter())),
        reproducible=info.recipe == methods.edition(),
        **{name: getattr(info, name) for name in _FROM_THE_RUN},
    )


def _plain_settings(settings: Mapping[str, object]) -> dict[str, str]:
    """A run's settings as short texts, with its method's and its model's among them."""
    method, model = (
        x if isinstance(x := settings.get(k), dict) else {} for k in ("method", "model")
    )
    digests = {f"model {k}" if k == "revision" else k: str(v)[:6] for k, v in model.items()}
    every = {
        k: v
        for k, v in {**settings, **method, **digests}.items()
        if "revision" not in k or str(v) != "0"
    }
    return {k: str(v) for k, v in every.items() if v is not None and not isinstance(v, dict)}


def command_without_model(start: str | None, *words: str) -> str:
    """A command for the same gallery as the one that begins with `start`."""
    return shell.command([*words, *(x for x in shlex.split(start or "") if x.startswith("out="))])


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
        title = titles[subject]
        if alike[title] > 1:
            title += f" #{subject[:4]}"
        own = [replace(card, whose=title) for card in groups[subject]]
        own.sort(key=lambda x: (not x.kind.has_own_page, x.kind.role != "picture"))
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
