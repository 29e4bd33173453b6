"""The tasks that need no model, and only show what is stored."""

from __future__ import annotations

import functools
from pathlib import Path

from featviz import gallery
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.records.record import Record
from featviz.store import Run
from featviz.store.run import REPORT


def run(settings: Settings) -> None:
    out = Path(settings.out).expanduser()
    choose = None if settings.channel is None else functools.partial(_chosen, settings)
    if settings.task == "report":
        path = Path(settings.export).expanduser() if settings.export else out / REPORT
        if path.suffix.lower() == ".csv":
            gallery.save_table(path, out, settings.layers, choose)
        elif path.suffix.lower() in (".html", ".htm"):
            gallery.save_page(path, gallery.report_page(out, settings.layers, choose))
        else:
            raise FeatvizError("a report is an HTML or CSV file.", f"Give export={path.stem}.html")
        return log.info(f"report: {path.absolute()}")
    for sheet in gallery.export_sheets(out, settings.layers, choose) if settings.sheet else ():
        log.info(f"contact sheet: {sheet.absolute()}")
    log.info(f"gallery: {gallery.rebuild(out).absolute()}")


def _chosen(settings: Settings, run: Run, layer: str, records: list[Record]) -> list[Record]:
    """Those of the channels that are asked for. Without `layer=`, other layers may lack them."""
    from featviz.objectives.channels import select

    count, known = run.layers[layer].channels or 0, {x.channel: x.label for x in records if x.label}
    labels = [known.get(index) or "" for index in range(count)] if known else None
    try:
        wanted = set(select(settings.channel, count, f"'{layer}'", labels))
    except FeatvizError:
        if layer in [run.info.aliases.get(name, name) for name in settings.layers]:
            raise
        return []
    return [record for record in records if record.channel in wanted]
