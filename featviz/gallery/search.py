"""What the search box of a model's page knows about one layer of one run."""

from __future__ import annotations

import json
from collections.abc import Sequence

from featviz.records.record import Record, SearchText
from featviz.store import Run


def search_script(run: Run, layer: str, records: Sequence[Record]) -> bytes:
    """A row for each unit: its key, name, whether it is drawn, and the texts that find it."""
    rows = [
        [x.key, x.label or x.title, ".png" in x.files, _texts(x)]
        for x in records
        if x.kind != "gradient"
    ]
    return index_script(run.path.name, layer, rows)


def index_script(run: str, layer: str, rows: Sequence[Sequence[object]]) -> bytes:
    """The rows stand in a string, since browsers parse JSON far faster than script."""
    data = json.dumps({"run": run, "layer": layer, "rows": rows}, separators=(",", ":"))
    literal = json.dumps(data).replace("<", "\\u003c")
    return f"featviz.index(JSON.parse({literal}));\n".encode()


def _texts(record: Record) -> list[SearchText]:
    title = [SearchText(record.title, 0.01, "title")] * (not record.key.isdigit())
    label = [SearchText(record.label, 2, "label")] if record.label else []
    return [*record.search_texts(), *title, *label]
