"""What the search box of a model's page knows about one layer of one run."""

from __future__ import annotations

import json
from collections.abc import Sequence

from featviz.kinds import Record
from featviz.store import Run


def search_script(run: Run, layer: str, records: Sequence[Record]) -> bytes:
    """A row for each unit: its key, name, whether it is drawn, and texts with their weights."""
    rows = [
        [x.key, x.label or x.title, ".png" in x.files, list(_texts(x).items())]
        for x in records
        if x.kind != "gradient"
    ]
    return index_script(run.path.name, layer, rows)


def index_script(run: str, layer: str, rows: Sequence[Sequence[object]]) -> bytes:
    """The rows stand in a string, since browsers parse JSON far faster than script."""
    data = json.dumps({"run": run, "layer": layer, "rows": rows}, separators=(",", ":"))
    literal = json.dumps(data).replace("<", "\\u003c")
    return f"featviz.index(JSON.parse({literal}));\n".encode()


def _texts(record: Record) -> dict[str, float]:
    """A label counts most, then the describer's words by their scores, and then photos by rank."""
    texts = record.search_texts()
    if not record.key.isdigit():
        texts[record.title] = 0.01
    return texts | ({record.label: 2} if record.label else {})
