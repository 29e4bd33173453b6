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
from pathlib import Path
from typing import Any

from featviz import methods
from featviz.digest import digest
from featviz.errors import FeatvizError, warn
from featviz.formats import shell
from featviz.gallery.cards import Card, Version, has_timeline, versions_of
from featviz.gallery.diagram import stages_of
from featviz.gallery.layers import LayerSummary, summarize
from featviz.gallery.pages import (
    check_free,
    plain_settings,
    put,
    write_index,
    write_run_pages,
)
from featviz.gallery.templating import pages_version, render
from featviz.gallery.terms import FLAGS
from featviz.store import Run
from featviz.store.run import PAGES, open_or_warn, run_files
from featviz.store.turns import turn

_MOST_PICTURED = 24  # runs of one model. Its smaller ones are listed by name
_MOST_SAMPLES = 8
_FROM_THE_RUN = ("model", "method", "subject", "task", "title", "name", "command", "aliases")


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
    return card.kind.has_own_page and (run.info.task, run.info.subject) == ("render", card.subject)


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
        [({"name": x.name, "folder": x.folder, "is_whole_run": x.is_whole_run}, s) for s in x.shown]
        for x in layers[:: max(len(layers) // _MOST_SAMPLES, 1)]
    )
    made, alike = folder / "_input.safetensors", {**info.settings, "model": None, "revision": None}
    card = Card(
        stamp=stamp,
        started=made.stat().st_mtime_ns if made.is_file() else 0,
        folder=folder.name,
        settings=plain_settings(info.settings | ({"images": info.photos} if info.photos else {})),
        layers=[layer.name for layer in layers],
        count=sum(layer.count for layer in layers),
        samples=[x for row in itertools.zip_longest(*each) for x in row if x][:_MOST_SAMPLES],
        headline="".join(x.headline for x in layers if x.is_whole_run),
        whose=info.model_title,
        line=digest(alike) if info.task == "render" else None,
        folders={x.name: x.folder for x in layers if not x.is_whole_run},
        flags=dict(sum((Counter(layer.statuses) for layer in layers), Counter())),
        reproducible=info.recipe == methods.edition(),
        **{name: getattr(info, name) for name in _FROM_THE_RUN},
    )
    own = card.for_scripts() | {
        "first_layers": [x.name for x in info.layers if x.reads_input],
        "channels": {x.name: x.channels for x in info.layers},
        "labels": info.labels,
        "flags": FLAGS,
    }
    words = [word for word in shlex.split(info.command or "") if word.startswith("out=")]
    own["sheet_command"] = shell.command(["task=gallery", "sheet=true", *words])
    put(run.pages / "_run.js", f"featviz.own = {json.dumps(own)};\n".encode())
    return card


def _write_overviews(out: Path, cards: dict[str, Card], changed: Collection[str]) -> None:
    """The front page, and the page of each model of which a run has `changed`."""
    models: dict[str, list[Card]] = defaultdict(list)
    for place in filter(None, cards):
        models[place.rpartition("/")[0]].append(cards[place])
    versions = {name: versions_of(own) for name, own in models.items()}
    for name in models.keys() & {place.rpartition("/")[0] for place in changed}:
        _write_model_page(out / name, versions[name], levels=2 if name else 1)
    shown = {name: _most_studied_first(own) for name, own in versions.items() if name}
    if whole := [(name, own, has_timeline(models[name])) for name, own in shown.items()]:
        pictured = {(name, x) for name, own in models.items() for x in _pictured(own)}
        write_index(out, render("front.html", models=whole, pictured=pictured))
    if not (out / ".nojekyll").exists():  # or GitHub Pages would leave out the _pages folders
        put(out / ".nojekyll", b"")
    put(out / PAGES / "cards", json.dumps(cards, default=vars).encode())


def _most_studied_first(versions: list[Version]) -> list[Version]:
    """Of weights that have had as many tasks, the latest comes first."""
    return sorted(versions, key=lambda x: len({card.task for card in x.cards}))[::-1]


def _pictured(cards: list[Card]) -> set[str]:
    """The folders of the runs that are shown with pictures."""
    ranked = sorted(cards, key=lambda x: (not x.kind.has_own_page, -x.count))
    return {x.folder for x in ranked[:_MOST_PICTURED]}


def _write_model_page(folder: Path, versions: list[Version], levels: int) -> None:
    check_free(folder)
    cards = [card for version in versions for card in version.cards]
    pictured, shared = _pictured(cards), {"model": cards[0].model, "levels": levels}
    sections = [_section(folder, version, pictured) for version in _most_studied_first(versions)]
    timeline = has_timeline(cards)
    write_index(folder, render("model.html", sections=sections, timeline=timeline, **shared))
    if timeline:
        put(folder / PAGES / "timeline.html", render("timeline.html", **shared).encode())
    # Other pages read this to find the same unit in the model's other runs.
    data = json.dumps([card.for_scripts() for card in cards])
    put(folder / PAGES / "runs.js", f"featviz.runs = {data};\n".encode())


def _section(folder: Path, version: Version, pictured: set[str]) -> dict[str, Any]:
    """What the model's page shows of one version: its stages, and each layer's runs."""
    opened = [(x, Run.open(folder / x.folder)) for x in version.cards if x.folder in pictured]
    runs = [(card, run) for card, run in opened if run]
    rows: dict[str, Any] = {name: (run.layers[name], []) for _, run in runs for name in run.layers}
    for card, run in runs:
        for layer in _summaries(run, ()) if card.folders else ():
            rows[layer.name][1].append((card, layer))
    pictures = {name: _first_picture(filled) for name, (_, filled) in rows.items() if filled}
    stages = stages_of([layer for layer, _ in rows.values()], pictures) if pictures else []
    return {"version": version, "rows": list(rows.values()), "stages": stages}


def _first_picture(filled: list[tuple[Card, LayerSummary]]) -> str | None:
    """A picture of one of a layer's units, as a path from the model's folder."""
    ranked = sorted(filled, key=lambda pair: pair[0].task != "render")
    units = ((card, layer, x) for card, layer in ranked for x in layer.shown)
    return next((f"{card.folder}/{layer.folder}/{x['key']}.png" for card, layer, x in units), None)
