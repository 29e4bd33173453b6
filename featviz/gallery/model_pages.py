"""The front page, which lists the models, and each model's page."""

import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from featviz.gallery.cards import Card, command_without_model
from featviz.gallery.diagram import stages_of
from featviz.gallery.layer_data import LayerSummary, summaries
from featviz.gallery.tables import Column, tables_of
from featviz.gallery.templating import render
from featviz.gallery.versions import Version, versions_of
from featviz.gallery.writing import check_free, put, write_index
from featviz.store.run import PAGES, Run

_MOST_PICTURED = 24  # runs of one model. Its smaller ones are listed by name


def write_model_pages(out: Path, cards: dict[str, Card], changed: Collection[str]) -> None:
    """The front page, and the page of each model of which a run has `changed`."""
    models: dict[str, list[Card]] = defaultdict(list)
    for place in filter(None, cards):
        models[place.rpartition("/")[0]].append(cards[place])
    versions = {name: versions_of(own) for name, own in models.items()}
    tables = {name: _tables(own) for name, own in versions.items()}
    for name in models.keys() & {place.rpartition("/")[0] for place in changed}:
        _write_model_page(out / name, versions[name], tables[name], levels=2 if name else 1)
    if names := [name for name in versions if name]:
        shown = [(x, _most_studied_first(versions[x]), tables[x]) for x in names]
        pictured = {(name, x) for name, own in models.items() for x in _pictured(own)}
        every = tables_of([(f"{x}/{y.folder}", y) for x in names for y in _in_order(versions[x])])
        across = {k: x for k, x in every.items() if len({y.place.split("/")[0] for y in x}) > 1}
        page = render("front_page.html", models=shown, pictured=pictured, across=across)
        write_index(out, page)
        _write_tables(out, across, model=None, levels=2, command=None)


def _in_order(versions: list[Version]) -> list[Card]:
    return [card for version in versions for card in version.cards]


def _tables(versions: list[Version]) -> dict[str, list[Column]]:
    return tables_of([(card.folder, card) for card in _in_order(versions)])


def _write_tables(folder: Path, tables: dict[str, list[Column]], **shown: object) -> None:
    data = json.dumps(tables, default=vars)
    put(folder / PAGES / "tables.js", f"featviz.tables = {data};\n".encode())
    if tables:
        put(folder / PAGES / "table.html", render("table_page.html", **shown).encode())
    else:
        (folder / PAGES / "table.html").unlink(missing_ok=True)


def _most_studied_first(versions: list[Version]) -> list[Version]:
    """Of weights that have had as many tasks, the latest comes first."""
    return sorted(versions, key=lambda x: len({card.task for card in x.cards}))[::-1]


def _pictured(cards: list[Card]) -> set[str]:
    """The folders of the runs that are shown with pictures."""
    ranked = sorted(cards, key=lambda x: (not x.kind.has_own_page, -x.count))
    return {x.folder for x in ranked[:_MOST_PICTURED]}


def _write_model_page(
    folder: Path, versions: list[Version], tables: dict[str, list[Column]], levels: int
) -> None:
    check_free(folder)
    cards = _in_order(versions)
    pictured, shared = _pictured(cards), {"model": cards[0].model, "levels": levels}
    sections = [_section(folder, version, pictured) for version in _most_studied_first(versions)]
    write_index(folder, render("model_page.html", sections=sections, tables=tables, **shared))
    command = command_without_model(cards[0].command, "task=gallery", "sheet=true")
    _write_tables(folder, tables, command=command, **shared)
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
