"""A run's page, and the page of each of its layers."""

import json

from featviz.gallery.cards import Card, command_without_model
from featviz.gallery.layer_data import LayerSummary, page_file
from featviz.gallery.own_page import finished_record, own_page
from featviz.gallery.templating import render
from featviz.gallery.terms import FLAGS
from featviz.gallery.writing import put, write_index
from featviz.store import Run


def write_run_pages(run: Run, card: Card, layers: list[LayerSummary], levels: int) -> None:
    """`levels` is how many pages lie above the run's."""
    shared = {"run": run, "card": card, "levels": levels}
    if card.kind.has_own_page and (record := finished_record(run)):
        write_index(run.path, own_page(run, record, levels))
    else:
        ranked = sorted(layers, key=lambda x: -(x.samples[0]["rank"] or 0))
        write_index(run.path, render("run_page.html", layers=ranked, **shared))
    for index, layer in enumerate([] if card.kind.has_own_page else layers):
        has_sheet = page_file(run, layer.name, ".sheet.png").exists()
        html = render("layer_page.html", layers=layers, index=index, has_sheet=has_sheet, **shared)
        put(page_file(run, layer.name, ".html"), html.encode())
    own = card.for_scripts() | {
        "first_layers": [x.name for x in run.info.layers if x.reads_input],
        "channels": {x.name: x.channels for x in run.info.layers},
        "labels": run.info.labels,
        "flags": FLAGS,
        "sheet_command": command_without_model(card.command, "task=gallery", "sheet=true"),
    }
    put(run.pages / "_run.js", f"featviz.own = {json.dumps(own)};\n".encode())
