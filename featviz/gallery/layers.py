"""One layer's data for its page, its CSV, and a summary that spares rereading it."""

from __future__ import annotations

import contextlib
import csv
import fnmatch
import io
import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from featviz.errors import FeatvizError, closest
from featviz.gallery.search import search_script
from featviz.gallery.sheets import atlas_sheet, contact_sheet
from featviz.store import Record, Run, runs_in
from featviz.store.files import write_all
from featviz.store.records import CellRecord, ChangeRecord

SAMPLES = 24
_COLUMNS = ("layer", "channel", "key", "title", "label", "status", "activation", "baseline")
_SCORES = ("robustness", "selectivity", "fragile", "reason", "image", "fires")
_UNSHOWN = {"layer", "layout", "image", "input_shape", "input_dtype", "scan", "basis"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class LayerSummary:
    name: str
    folder: str
    changed: int  # the folder's time of change when this was made
    title: str  # of its run
    statuses: dict[str, int]
    samples: list[dict[str, Any]]
    headline: str  # a figure for the whole layer, if its kind of record has one

    @property
    def count(self) -> int:
        return sum(self.statuses.values())


def page_file(run: Run, layer: str, suffix: str) -> Path:
    return run.pages / f"{run.folder(layer).name}{suffix}"


def unit_url(folder: Path, layer: str, key: str) -> str:
    """The address of a stored unit's view."""
    run = Run.open(folder)
    assert run is not None
    return f"{page_file(run, layer, '.html').absolute().as_uri()}#{key}"


def export_sheets(out: Path, patterns: Sequence[str]) -> list[Path]:
    """A sheet for each stored layer that a name, a glob or `all` selects, in every run."""
    sheets, stored = [], []
    for run in runs_in(out):
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns]
        stored += run.filled_layers()
        for layer in run.filled_layers():
            if any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                sheets.append(page_file(run, layer, ".sheet.png"))
                records = sorted(run.records(layer), key=in_order)
                write_all({sheets[-1]: contact_sheet(run, layer, records)}, run.scratch)
    if not sheets:
        raise FeatvizError(
            f"'{out}' has no pictures of {', '.join(patterns)}.", closest(patterns[0], stored)
        )
    return sheets


def _headline(records: list[Record]) -> str:
    compared = [record for record in records if isinstance(record, ChangeRecord)]
    changes = [record.change for record in compared if record.change is not None]
    parts = [f"mean change {statistics.mean(changes):.3f}"] if changes else []
    if any(record.paired != record.channel for record in compared):
        parts.append(f"mean best match {statistics.mean(x.similarity for x in compared):.2f}")
    return ", ".join(parts)


def _run_title(run: Run) -> str:
    return f"{run.info.model_title} {run.info.title}"


def summarize(run: Run, layer: str, *, fresh: bool) -> LayerSummary:
    """Reread the layer's records only if asked to, or if its folder has changed."""
    changed, cache = run.folder(layer).stat().st_mtime_ns, page_file(run, layer, ".summary")
    if not fresh and all(
        page_file(run, layer, suffix).exists() for suffix in (".js", ".csv", ".search.js")
    ):
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = LayerSummary(**json.loads(cache.read_bytes()))
            if known.changed == changed and known.title == _run_title(run):
                return known
    records = sorted(run.records(layer), key=in_order)
    samples = [
        {name: getattr(record, name) for name in ("key", "title", "label", "status", "flag")}
        | {"drawn": ".png" in record.files, "caption": getattr(record, "suggested", "")}
        for record in records[:SAMPLES]
    ]
    statuses: dict[str, int] = dict(Counter(record.flag or "ok" for record in records))
    summary = LayerSummary(
        layer,
        run.folder(layer).name,
        changed,
        _run_title(run),
        statuses,
        samples,
        _headline(records),
    )
    files = {
        page_file(run, layer, ".js"): _script(run, layer, records),
        page_file(run, layer, ".csv"): _table(run, records),
        page_file(run, layer, ".search.js"): search_script(run, layer, records),
        cache: json.dumps(asdict(summary)).encode(),
    }
    if (sheet := page_file(run, layer, ".sheet.png")).exists():
        files[sheet] = contact_sheet(run, layer, records)
    if run.record_type is CellRecord:
        files[page_file(run, layer, ".atlas.png")] = atlas_sheet(run, records)
    write_all(files, run.scratch, durable=False)
    return summary


def in_order(record: Record) -> tuple[int, Any]:
    """Channels by number or rank, the others by title without a frame's weights."""
    if record.key.isdigit():
        return 0, (-(getattr(record, record.ranked_by or "", None) or 0), int(record.key))
    title = record.title
    if record.key.startswith("frame-"):
        title = re.sub(r"-?[\d.]+(e[-+]\d+)?\*", "", title).replace(" - ", " + ")
    return 1, [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", title)]


def _script(run: Run, layer: str, records: list[Record]) -> bytes:
    """A script, because a page opened from file:// may not fetch JSON."""
    units = [
        record.model_dump(exclude=_UNSHOWN, exclude_none=True)
        | {"files": list(record.files), "flag": record.flag}
        | {name: getattr(record, name) for name in record.sortable}
        for record in records
    ]
    data = json.dumps({"run": run.path.name, "layer": layer, "units": units}, separators=(",", ":"))
    return "featviz.add({});\n".format(data.replace("<", "\\u003c")).encode()


def _table(run: Run, records: list[Record]) -> bytes:
    def cell(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if formula else value  # so that a spreadsheet doesn't run it

    text = io.StringIO()
    writer = csv.writer(text)
    names, origin = (
        _COLUMNS + _SCORES + run.record_type.columns,
        (run.info.model_title, run.info.title, run.path.name),
    )
    writer.writerow((*names, "flag", "model", "run", "folder"))
    writer.writerows(
        map(cell, (*(getattr(record, name, None) for name in names), record.flag, *origin))
        for record in records
    )
    return text.getvalue().encode(errors="replace")
