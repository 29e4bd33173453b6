"""One layer's data for its page, its CSV, and a summary that spares rereading it."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from featviz.formats.csv_files import encode_table
from featviz.gallery.search import search_script
from featviz.gallery.sheets import contact_sheet
from featviz.records.record import Record
from featviz.store import Run
from featviz.store.files import write_all

SAMPLES = 24
_COLUMNS = ("layer", "channel", "key", "title", "label", "status", "activation", "baseline")
_SCORES = ("robustness", "selectivity", "fragile", "reason", "image", "fires")
_UNSHOWN = {"layer", "layout", "image", "input_shape", "input_dtype", "scan", "basis", "describer"}
_UNSHOWN |= {"listing"}


@dataclass(frozen=True)
class LayerSummary:
    name: str
    folder: str
    changed: int  # the folder's time of change when this was made
    title: str  # of its run
    statuses: dict[str, int]
    samples: list[dict[str, Any]]
    headline: str  # a figure for the whole layer, if its kind of record has one
    sizes: dict[str, int]  # of its page's files, by suffix
    is_whole_run: bool  # its one record is what the run's own page shows

    @property
    def count(self) -> int:
        return sum(self.statuses.values())

    @property
    def shown(self) -> list[dict[str, Any]]:
        """The samples that have a picture which says something of their unit."""
        return [x for x in self.samples if x["drawn"] and x["flag"] not in ("dead", "unoptimized")]


def page_file(run: Run, layer: str, suffix: str) -> Path:
    return run.pages / f"{run.folder(layer).name}{suffix}"


def unit_url(folder: Path, layer: str, key: str) -> str:
    """The address of a stored unit's view."""
    run = Run.open(folder)
    assert run is not None
    return f"{page_file(run, layer, '.html').absolute().as_uri()}#{key}"


def _run_title(run: Run) -> str:
    return f"{run.info.model_title} {run.info.title}"


def summarize(run: Run, layer: str, *, fresh: bool) -> LayerSummary:
    """Reread the layer's records only if asked to, or if its folder has changed."""
    changed, cache = run.folder(layer).stat().st_mtime_ns, page_file(run, layer, ".summary")
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = LayerSummary(**json.loads(cache.read_bytes()))
            sizes = {x: page_file(run, layer, x).stat().st_size for x in known.sizes}
            if (known.changed, known.title, known.sizes) == (changed, _run_title(run), sizes):
                return known
    records = sorted(run.records(layer), key=lambda x: x.order)
    samples = [
        {name: getattr(record, name) for name in ("key", "title", "label", "status", "flag")}
        | {"drawn": ".png" in record.files, "caption": record.figure("suggested") or ""}
        | {"rank": record.ranked_by and record.figure(record.ranked_by)}
        for record in records[:SAMPLES]
    ]
    statuses: dict[str, int] = dict(Counter(record.flag or "ok" for record in records))
    files = {
        ".js": _script(run, layer, records),
        ".csv": _table(run, records),
        ".search.js": search_script(run, layer, records),
    } | run.record_type.layer_files(run, records)
    sizes, headline = {x: len(files[x]) for x in files}, run.record_type.headline(records)
    folder, title = run.folder(layer).name, _run_title(run)
    summary = LayerSummary(
        layer,
        folder,
        changed,
        title,
        statuses,
        samples,
        headline,
        sizes,
        run.record_type.has_own_page,
    )
    if page_file(run, layer, ".sheet.png").exists():
        files[".sheet.png"] = contact_sheet(run, layer, records)
    files[".summary"] = json.dumps(asdict(summary)).encode()
    write_all({page_file(run, layer, x): files[x] for x in files}, run.scratch, durable=False)
    return summary


def _script(run: Run, layer: str, records: list[Record]) -> bytes:
    """A script, because a page opened from file:// may not fetch JSON."""
    units = [
        record.to_json(exclude=_UNSHOWN, exclude_none=True)
        | {"files": list(record.files), "flag": record.flag}
        | {name: record.figure(name) for name in record.sortable}
        for record in records
    ]
    data = json.dumps({"run": run.path.name, "layer": layer, "units": units}, separators=(",", ":"))
    return "featviz.add({});\n".format(data.replace("<", "\\u003c")).encode()


def _table(run: Run, records: list[Record]) -> bytes:
    return table_of([(run, record) for record in records], run.record_type.columns)


def table_of(stored: Sequence[tuple[Run, Record]], columns: Sequence[str]) -> bytes:
    """A CSV file with a row for each record, and these columns beside those of every kind."""
    names = *_COLUMNS, *_SCORES, *columns

    def row(run: Run, record: Record) -> tuple[object, ...]:
        info = run.info
        origin = info.model_title, info.title, run.path.name, info.method, info.settings.get("seed")
        return *map(record.figure, names), record.flag, *origin

    heading = *names, "flag", "model", "run", "folder", "method", "seed"
    return encode_table([heading, *itertools.starmap(row, stored)])
