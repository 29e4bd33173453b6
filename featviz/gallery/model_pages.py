"""The front page, which lists the models, and each model's page."""

import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from featviz.gallery.cards import Card
from featviz.gallery.diagram import stages_of
from featviz.gallery.layer_data import LayerSummary, summaries
from featviz.gallery.templating import render
from featviz.gallery.versions import Version, has_timeline, versions_of
from featviz.gallery.writing import check_free, put, write_index
from featviz.store.run import PAGES, Run

_MOST_PICTURED = 24  # runs of one model. Its smaller ones are listed by name


def write_model_pages(out: Path, cards: dict[str, Card], changed: Collection[str]) -> None:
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
        write_index(out, render("front_page.html", models=whole, pictured=pictured))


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
    write_index(folder, render("model_page.html", sections=sections, timeline=timeline, **shared))
    if timeline:
        put(folder / PAGES / "timeline.html", render("timeline_page.html", **shared).encode())
    # Other pages read this to find the same unit in the model's other runs.
    data = json.dumps([card.for_scripts() for card in cards])
    put(folder / PAGES / "runs.js", f"featviz.runs = {data};\n".encode())


def _section(folder: Path, version: Version, pictured: set[str]) -> dict[str, Any]:
    """What the model's page shows of one version: its stages, and each layer's runs."""
    opened = [(x, Run.open(folder / x.folder)) for x in version.cards if x.folder in pictured]
    runs = [(card, run) for card, run in opened if run]
    rows: dict[str, Any] = {name: (run.layers[name], []) for _, run in runs for name in run.layers}
    for card, run in runs:
        for layer in summaries(run) if card.folders else ():
            rows[layer.name][1].append((card, layer))
    pictures = {name: _first_picture(filled) for name, (_, filled) in rows.items() if filled}
    stages = stages_of([layer for layer, _ in rows.values()], pictures) if pictures else []
    return {"version": version, "rows": list(rows.values()), "stages": stages}


def _first_picture(filled: list[tuple[Card, LayerSummary]]) -> str | None:
    """A picture of one of a layer's units, as an address from the model's folder."""
    ranked = sorted(filled, key=lambda pair: pair[0].kind.role != "picture")
    return next((card.base + x["src"] for card, layer in ranked for x in layer.shown), None)
