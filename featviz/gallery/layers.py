"""One layer's data for its page, its CSV, and a summary that spares rereading it."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from featviz.store import Record, Run
from featviz.store.files import write_all

SAMPLES = 24
_COLUMNS = ("layer", "channel", "key", "title", "label", "status", "activation", "baseline")
_SCORES = ("robustness", "selectivity", "fragile", "reason", "image", "fires")
_UNSHOWN = {"layer", "layout", "image", "input_shape", "input_dtype", "scan"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class LayerSummary:
    name: str
    folder: str
    changed: int  # the folder's time of change when this was made
    statuses: dict[str, int]
    samples: list[dict[str, Any]]

    @property
    def count(self) -> int:
        return sum(self.statuses.values())


def page_file(run: Run, layer: str, suffix: str) -> Path:
    return run.pages / f"{run.folder(layer).name}{suffix}"


def summarize(run: Run, layer: str, *, fresh: bool) -> LayerSummary:
    """Reread the layer's records only if asked to, or if its folder has changed."""
    changed, cache = run.folder(layer).stat().st_mtime_ns, page_file(run, layer, ".summary")
    if not fresh and all(page_file(run, layer, suffix).exists() for suffix in (".js", ".csv")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = LayerSummary(**json.loads(cache.read_bytes()))
            if known.changed == changed and all("flag" in x for x in known.samples):
                return known
    records = sorted(run.records(layer), key=_order)
    samples = [
        {name: getattr(record, name) for name in ("key", "title", "label", "status", "flag")}
        for record in records[:SAMPLES]
    ]
    statuses: dict[str, int] = dict(Counter(record.flag or "ok" for record in records))
    summary = LayerSummary(layer, run.folder(layer).name, changed, statuses, samples)
    files = {
        page_file(run, layer, ".js"): _script(run, records),
        page_file(run, layer, ".csv"): _table(records),
        cache: json.dumps(asdict(summary)).encode(),
    }
    write_all(files, run.scratch, durable=False)
    return summary


def _order(record: Record) -> tuple[int, Any]:
    """Channels by number; the others by title, with the frames of a series side by side."""
    if record.key.isdigit():
        return 0, int(record.key)
    title = re.sub(r".*, frame ", "frame ", record.title)
    return 1, [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", title)]


def _script(run: Run, records: list[Record]) -> bytes:
    """A script, because a page opened from file:// may not fetch JSON."""
    units = [
        record.model_dump(exclude=_UNSHOWN, exclude_none=True)
        | {"files": list(record.files), "flag": record.flag}
        for record in records
    ]
    data = json.dumps({"run": run.path.name, "units": units}, separators=(",", ":"))
    return "featviz.add({});\n".format(data.replace("<", "\\u003c")).encode()


def _table(records: list[Record]) -> bytes:
    def cell(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if formula else value  # so that a spreadsheet doesn't run it

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS + _SCORES)
    writer.writerows(
        [cell(getattr(record, name, None)) for name in _COLUMNS + _SCORES] for record in records
    )
    return text.getvalue().encode(errors="replace")
