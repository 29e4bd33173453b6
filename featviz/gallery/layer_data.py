"""The files that pages load of one layer of a run, and a summary that spares rereading it."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from featviz.gallery.sheets import contact_sheet, score_table
from featviz.records.record import Record, SearchText
from featviz.store import Run
from featviz.store.files import write_all

_SAMPLES = 24


@dataclass(frozen=True)
class LayerSummary:
    name: str
    folder: str
    changed: int  # the folder's time of change when this was made
    title: str  # of its run
    statuses: dict[str, int]
    samples: list[dict[str, Any]]  # the tiles of its first units
    headline: str  # a figure for the whole layer, if its kind of record has one
    sizes: dict[str, int]  # of its page's files, by suffix
    page: str  # like the tiles' addresses, this starts from the run's folder

    @property
    def count(self) -> int:
        return sum(self.statuses.values())

    @property
    def shown(self) -> list[dict[str, Any]]:
        """The samples that have a picture which says something of their unit."""
        return [x for x in self.samples if x["src"] and x["flag"] not in ("dead", "unoptimized")]


def page_file(run: Run, layer: str, suffix: str) -> Path:
    return run.pages / f"{run.folder(layer).name}{suffix}"


def unit_url(folder: Path, layer: str, key: str) -> str:
    """The address of a stored unit's view."""
    run = Run.open(folder)
    assert run is not None
    return f"{page_file(run, layer, '.html').absolute().as_uri()}#{key}"


def summaries(run: Run, stale: Collection[str] | None = ()) -> list[LayerSummary]:
    """The layers that have results. The `stale` ones are read again, and None means all."""
    found = (_summary(run, x, fresh=stale is None or x in stale) for x in run.filled_layers())
    return [layer for layer in found if layer.count]


def _summary(run: Run, layer: str, *, fresh: bool) -> LayerSummary:
    """Reread the layer's records only if asked to, or if its folder has changed."""
    kind, folder = run.record_type, run.folder(layer).name
    changed = run.folder(layer).stat().st_mtime_ns
    title = f"{run.info.model_title} {run.info.title}"
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = LayerSummary(**json.loads(page_file(run, layer, ".summary").read_bytes()))
            sizes = {x: page_file(run, layer, x).stat().st_size for x in known.sizes}
            if (known.changed, known.title, known.sizes) == (changed, title, sizes):
                return known
    records = sorted(run.records(layer), key=lambda x: x.order)
    rows = [_search_row(x) for x in records if kind.is_searched]
    whole = ((x, run.file(x, ".png")) for x in records if x.files and run.intact(x))
    files = {
        ".js": _units_script(run.path.name, layer, records),
        ".csv": score_table([(run, record) for record in records], kind.columns),
        ".search.js": index_script(run.path.name, layer, rows),
    } | kind.layer_files(run.info.settings, whole)
    page = "index.html" if kind.has_own_page else quote(f"_pages/{folder}.html")
    statuses: dict[str, int] = dict(Counter(record.flag or "ok" for record in records))
    samples = [_tile(record, folder, page) for record in records[:_SAMPLES]]
    sizes, headline = {x: len(files[x]) for x in files}, kind.headline(records)
    summary = LayerSummary(layer, folder, changed, title, statuses, samples, headline, sizes, page)
    if page_file(run, layer, ".sheet.png").exists():
        files[".sheet.png"] = contact_sheet(run, layer, records)
    files[".summary"] = json.dumps(asdict(summary)).encode()
    write_all({page_file(run, layer, x): files[x] for x in files}, run.scratch, durable=False)
    return summary


def _tile(record: Record, folder: str, page: str) -> dict[str, Any]:
    return {x: getattr(record, x) for x in ("layer", "key", "title", "label", "flag", "remark")} | {
        "href": f"{page}#{quote(record.key)}",
        "src": quote(f"{folder}/{record.key}.png") if ".png" in record.files else None,
        "rank": record.ranked_by and record.figure(record.ranked_by),
    }


def _units_script(run: str, layer: str, records: Sequence[Record]) -> bytes:
    """A script, because a page opened from file:// may not fetch JSON."""
    units = [record.for_scripts() for record in records]
    data = json.dumps({"run": run, "layer": layer, "units": units}, separators=(",", ":"))
    return "featviz.add({});\n".format(data.replace("<", "\\u003c")).encode()


def _search_row(record: Record) -> list[object]:
    """A unit's key and name, whether it is drawn, and the texts that find it."""
    title = [] if record.key.isdigit() else [SearchText(record.title, 0.01, "title")]
    label = [SearchText(record.label, 2, "label")] if record.label else []
    texts = [*record.search_texts(), *title, *label]
    return [record.key, record.label or record.title, ".png" in record.files, texts]


def index_script(run: str, layer: str, rows: Sequence[Sequence[object]]) -> bytes:
    """The rows stand in a string, since browsers parse JSON far faster than script."""
    data = json.dumps({"run": run, "layer": layer, "rows": rows}, separators=(",", ":"))
    literal = json.dumps(data).replace("<", "\\u003c")
    return f"featviz.index(JSON.parse({literal}));\n".encode()
