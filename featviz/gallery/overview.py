"""Keep a whole `out` folder's pages current, at a cost that doesn't follow its other runs.

A job rewrites only its own run's pages, and those of audits that show its pictures. The front
page and the models' pages are made from a short card of each run, all kept in one file.
"""

from __future__ import annotations

import itertools
import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featviz import methods, shell
from featviz.errors import FeatvizError, warn
from featviz.gallery.diagram import stages_of
from featviz.gallery.layers import LayerSummary, summarize
from featviz.gallery.pages import (
    check_free,
    pages_version,
    plain_settings,
    put,
    write_index,
    write_run_pages,
)
from featviz.gallery.templating import render
from featviz.kinds import KINDS
from featviz.store import Run
from featviz.store.run import PAGES, open_or_warn, run_files
from featviz.store.turns import turn

_MOST_PICTURED = 24  # runs of one model. Its smaller ones are listed by name
_MOST_SAMPLES = 8
_MOST_DIFFERENCES = 4


@dataclass
class Card:
    """What the pages above a run show of it."""

    stamp: list[object]  # the time and size of its run.json, and the version of its pages
    folder: str
    model: str
    method: str
    subject: str
    settings: dict[str, str]
    layers: list[str]
    count: int
    samples: list[Any]  # pairs of a layer and a unit
    task: str
    title: str
    name: str | None  # the user's, for the model
    command: str | None
    folders: dict[str, str]  # of the layers that have results
    flags: dict[str, int]
    reproducible: bool  # this version's methods are those that made it
    note: str = ""  # what sets it apart from the model's other runs of the same title

    def for_scripts(self) -> dict[str, object]:
        """What a layer's page needs to find the same unit in this run."""
        fields = (
            "folder",
            "folders",
            "layers",
            "method",
            "task",
            "note",
            "subject",
            "count",
            "command",
            "reproducible",
        )
        title = " ".join(filter(None, [self.name and f"{self.name} ·", self.title, self.note]))
        own = {
            "minimize": self.settings.get("minimize") == "True",
            "images": self.settings.get("images"),
        }
        return {name: getattr(self, name) for name in fields} | own | {"title": title}


def update(out: Path, run: Run, layers: Collection[str]) -> None:
    """Bring the gallery up to date after a job has written to these layers of a run."""
    with turn(out, "updating the gallery"):
        known, cards, changed = _stored_cards(out), {}, set()
        for file in run_files(out):
            place = _place(out, file.parent)
            card, is_own = known.get(place), file.parent == run.path
            if is_own or card is None or card.stamp != _stamp(file) or _shows(card, run):
                changed.add(place)
                try:
                    is_outdated = card is None or card.stamp[-1] != pages_version()
                    stale = None if is_outdated else layers if is_own else ()
                    card = _refresh(out, file.parent, stale)
                except FeatvizError as error:
                    if is_own:
                        raise
                    card = None
                    warn(f"left out another run: {error}")
            if card is not None:
                cards[place] = card
        _write_overviews(out, cards, changed | known.keys() - cards.keys())


def rebuild(out: Path) -> Path:
    """Make every page again from the stored results, and return the front page."""
    if not any(Run.open(file.parent) for file in run_files(out)):
        raise FeatvizError(
            f"there are no stored results in '{out}'.",
            "Render some first, or name their folder with out=FOLDER.",
        )
    check_free(out)
    with turn(out, "updating the gallery"):
        made = {_place(out, x.parent): _refresh(out, x.parent, None) for x in run_files(out)}
        _write_overviews(out, {place: card for place, card in made.items() if card}, made)
    return out / "index.html"


def _shows(card: Card, run: Run) -> bool:
    """Whether the card's run has a page that may show this run's pictures, as an audit's does."""
    has_page = card.task in KINDS and KINDS[card.task].has_own_page
    return has_page and (run.info.task, run.info.subject) == ("render", card.subject)


def _place(out: Path, folder: Path) -> str:
    """Where a run lies: `out` may also be a model's or a run's folder, copied on its own."""
    return "/".join(folder.parts[len(out.parts) :])


def _stamp(file: Path) -> list[object]:
    status = file.stat()
    return [status.st_mtime_ns, status.st_size, pages_version()]


def _stored_cards(out: Path) -> dict[str, Card]:
    try:
        stored = json.loads((out / PAGES / "cards").read_bytes())
        return {place: Card(**card) for place, card in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _summaries(run: Run, stale: Collection[str] | None) -> list[LayerSummary]:
    """The layers that have results. The `stale` ones are read again, and None means all."""
    found = (summarize(run, x, fresh=stale is None or x in stale) for x in run.filled_layers())
    return [layer for layer in found if layer.count]


def _refresh(out: Path, folder: Path, stale: Collection[str] | None) -> Card | None:
    """Write one run's pages, and return its card."""
    stamp, run = _stamp(folder / "run.json"), open_or_warn(folder)
    if run is None:
        return None
    layers, info = _summaries(run, stale), run.info
    write_run_pages(run, layers, len(folder.parts) - len(out.parts))
    each = (
        [
            ({"name": x.name, "folder": x.folder, "is_whole_run": x.is_whole_run}, s)
            for s in x.samples
            if s["status"] == "ok" and s["drawn"] and s["flag"] != "unoptimized"
        ]
        for x in layers[:: max(len(layers) // _MOST_SAMPLES, 1)]
    )
    card = Card(
        stamp,
        folder.name,
        info.model,
        info.method,
        info.subject,
        plain_settings(info.settings | ({"images": info.photos} if info.photos else {})),
        [layer.name for layer in layers],
        sum(layer.count for layer in layers),
        [pair for row in itertools.zip_longest(*each) for pair in row if pair][:_MOST_SAMPLES],
        info.task,
        info.title,
        info.name,
        info.command,
        {x.name: x.folder for x in layers if not x.is_whole_run},
        dict(sum((Counter(layer.statuses) for layer in layers), Counter())),
        info.recipe == methods.edition(),
    )
    own = card.for_scripts() | {"first_layers": [x.name for x in info.layers if x.reads_input]}
    words = [word for word in shlex.split(info.command or "") if word.startswith("out=")]
    own["sheet_command"] = shell.command(["task=gallery", "sheet=true", *words])
    put(run.pages / "_run.js", f"featviz.own = {json.dumps(own)};\n".encode())
    return card


def _write_overviews(out: Path, cards: dict[str, Card], changed: Collection[str]) -> None:
    """The front page, and the page of each model of which a run has `changed`."""
    models: dict[str, list[Card]] = defaultdict(list)
    for place in filter(None, cards):
        models[place.rpartition("/")[0]].append(cards[place])
    for name in models.keys() & {place.rpartition("/")[0] for place in changed}:
        _note_differences(models[name])
        _write_model_page(out / name, models[name], levels=2 if name else 1)
    if whole := {name: _pictured_first(runs) for name, runs in models.items() if name}:
        write_index(out, render("front.html", models=whole))
    if not (out / ".nojekyll").exists():  # or GitHub Pages would leave out the _pages folders
        put(out / ".nojekyll", b"")
    put(out / PAGES / "cards", json.dumps(cards, default=vars).encode())


def _pictured_first(cards: list[Card]) -> tuple[list[Card], list[Card]]:
    """The runs that are shown with pictures, and the rest."""
    largest = {x.folder for x in sorted(cards, key=lambda x: -x.count)[:_MOST_PICTURED]}
    return [x for x in cards if x.folder in largest], [x for x in cards if x.folder not in largest]


def _write_model_page(folder: Path, cards: list[Card], levels: int) -> None:
    opened = [(card, Run.open(folder / card.folder)) for card in _pictured_first(cards)[0]]
    runs = [(card, run) for card, run in opened if run]
    rows: dict[str, Any] = {name: (run.layers[name], []) for _, run in runs for name in run.layers}
    for card, run in runs:
        for layer in _summaries(run, ()):
            rows[layer.name][1].append((card, layer))
    check_free(folder)
    pictures = {name: _first_picture(filled) for name, (_, filled) in rows.items() if filled}
    page = render(
        "model.html",
        cards=cards,
        rows=list(rows.values()),
        stages=stages_of([layer for layer, _ in rows.values()], pictures),
        aliases={alias: real for _, run in runs for alias, real in run.info.aliases.items()},
        levels=levels,
    )
    write_index(folder, page)
    # Layers' pages read this to find the same unit in the model's other runs.
    data = json.dumps([card.for_scripts() for card in cards])
    put(folder / PAGES / "runs.js", f"featviz.runs = {data};\n".encode())


def _first_picture(filled: list[tuple[Card, LayerSummary]]) -> str | None:
    """A picture of one of a layer's units, as a path from the model's folder."""
    ranked = sorted(filled, key=lambda pair: pair[0].task != "render")
    units = ((card, layer, x) for card, layer in ranked for x in layer.samples if x["drawn"])
    units = (found for found in units if found[2]["flag"] != "unoptimized")
    return next((f"{card.folder}/{layer.folder}/{x['key']}.png" for card, layer, x in units), None)


def _note_differences(cards: list[Card]) -> None:
    peers = Counter((card.name, card.title) for card in cards)
    sharing = Counter((card.name, card.title, *x) for card in cards for x in card.settings.items())
    for card in cards:
        alike = peers[card.name, card.title]
        own = [
            x for x in card.settings.items() if sharing[card.name, card.title, x[0], x[1]] < alike
        ]
        card.note = ", ".join(map(" ".join, own[:_MOST_DIFFERENCES]))
