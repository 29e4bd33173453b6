"""The page of an evaluation or an audit: in its run's folder, or as one file on its own."""

from __future__ import annotations

import base64
import mimetypes
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from featviz.features.audit.record import EvaluationRecord, Findings
from featviz.gallery.templating import render
from featviz.records.facts import DEPTH, MEASURED, Fact
from featviz.store import Run
from featviz.store.run import run_files


def data_url(name: str, content: bytes) -> str:
    kind = "text/csv" if name.endswith(".csv") else mimetypes.guess_type(f"x{name}")[0]
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def lone_page(
    found: Findings, files: Mapping[str, bytes], model: str, facts: Mapping[str, Fact]
) -> str:
    """`files` has its pictures by their names, and its tables by their suffixes."""
    return _page(
        found, lambda name: data_url(name, files[name]) if name in files else None, model, facts
    )


def stored_findings(run: Run) -> EvaluationRecord | None:
    records = (x for layer in run.filled_layers() for x in run.records(layer))
    whole = (x for x in records if run.done(x.layer, x.key))
    return next((x for x in whole if isinstance(x, EvaluationRecord)), None)


def stored_page(run: Run, record: EvaluationRecord, levels: int | None) -> str:
    """`levels` is how many pages lie above the run's. Without them, all files go into the page."""
    files = {x.thumbnail: run.thumbnails / x.thumbnail for x in record.shown_photos}
    files |= {suffix: run.file(record, suffix) for suffix in record.files}
    drawn = dict(_drawn(run, record.value)) if levels != 0 else {}

    def url(name: str) -> str | None:
        if (path := files.get(name) or drawn.get(name)) is None:
            return None
        if levels is None:
            return data_url(path.name, path.read_bytes())
        return "../" * (name in drawn) + quote("/".join(path.parts[-2 - (name in drawn) :]))

    info = run.info
    return _page(
        record.value, url, info.model_title, info.facts, levels, info.about, record.command
    )


def _drawn(run: Run, found: Findings) -> Iterator[tuple[str, Path]]:
    """The pictures of its concepts that the model's other runs have by now, by their keys."""
    keys = {x.key for own in found.classes for x in own.concepts} | {x.key for x in found.suspects}
    for other in filter(None, (Run.open(x.parent) for x in run_files(run.path.parent))):
        is_same = (other.info.task, other.info.subject) == ("render", run.info.subject)
        if found.source and is_same and not other.info.settings["method"].get("minimize"):
            done = filter(None, (other.done(found.source, key) for key in keys))
            yield from ((x.key, other.file(x, ".png")) for x in done if x.flag != "unoptimized")


def _page(
    found: Findings,
    url: Callable[[str], str | None],
    model: str,
    facts: Mapping[str, Fact],
    levels: int | None = None,
    about: str | None = None,
    command: str | None = None,
) -> str:
    if found.scale:
        facts = {**facts, DEPTH: Fact(found.scale, MEASURED)}
    return render(
        "audit/findings.html",
        found=found,
        url=url,
        model=model,
        facts=facts,
        levels=levels,
        about=about,
        command=command,
        cells={(x.label, x.predicted): x for x in found.cells},
        concepts={(own.number, x.number): x for own in found.classes for x in own.concepts},
        suspect_of={
            (x.target, number): place
            for place, x in enumerate(found.suspects, 1)
            for number in x.concepts
        },
    )
