"""Stored results as files to send on: one HTML page, one table, or contact sheets."""

from __future__ import annotations

import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, closest, log
from featviz.gallery.findings import data_url, stored_findings, stored_page
from featviz.gallery.layers import page_file, table_of
from featviz.gallery.sheets import contact_sheet
from featviz.gallery.templating import SIGNATURE, render
from featviz.images.encoding import cropped_image, encode_photo
from featviz.kinds import Record
from featviz.kinds.exemplars import Exemplar
from featviz.store import Run, runs_in
from featviz.store.files import write_all
from featviz.store.run import REPORT

_HEADING = 100  # bytes, which all of featviz's tables start with
Chooser = Callable[[Run, str, list[Record]], list[Record]]  # some of one layer's records


def report_page(out: Path, patterns: Sequence[str], choose: Chooser | None) -> str:
    """The chosen units of these layers. Without a choice, the latest audit, or else all units."""
    runs = runs_in(out)
    audits = [
        (x, found) for x in runs if x.record_type.has_own_page and (found := stored_findings(x))
    ]
    if audits and not (patterns or choose):
        run, latest = max(
            audits,
            key=lambda x: (x[0].info.task == "audit", x[0].file(x[1], ".json").stat().st_mtime_ns),
        )
        if audits[1:]:
            log.info(f"this is {run.path.name}. For another, give its own folder as out=.")
        return stored_page(run, latest, None)
    units: dict[tuple[str, ...], list[tuple[Run, Record]]] = defaultdict(list)
    for run, record in _chosen_records(
        [x for x in runs if not x.record_type.has_own_page], patterns, choose
    ):
        units[run.info.model_title, run.info.subject, record.layer, record.key].append(
            (run, record)
        )
        if len(units) > limits.MAX_REPORTED:
            raise FeatvizError(
                f"a report holds up to {limits.MAX_REPORTED} units, and these are more.",
                "Choose some with layer= and channel=, or send the gallery's whole folder.",
            )
    if not units:
        raise _nothing_stored(out, runs, patterns)
    each = [sorted(own, key=lambda pair: pair[1].kind != "picture") for own in units.values()]
    models = {run.info.subject: run for own in each for run, _ in own}
    return render(
        "report.html", units=each, models=list(models.values()), picture=_picture, crop=_crop
    )


def save_table(path: Path, out: Path, patterns: Sequence[str], choose: Chooser | None) -> None:
    """One CSV file for the chosen units of all runs, as of a whole sweep."""
    runs = [x for x in runs_in(out) if not x.record_type.has_own_page]
    if not (stored := list(_chosen_records(runs, patterns, choose))):
        raise _nothing_stored(out, runs, patterns)
    table = table_of(
        stored, [*dict.fromkeys(x for run, _ in stored for x in run.record_type.columns)]
    )
    if path.exists() and not (path.is_file() and path.read_bytes()[:_HEADING] == table[:_HEADING]):
        raise _not_own(path)
    write_all({path: table}, path.parent)


def export_sheets(out: Path, patterns: Sequence[str], choose: Chooser | None) -> list[Path]:
    """A contact sheet of the chosen units of each layer, in every run."""
    runs, sheets = runs_in(out), []
    chosen = _chosen_records(runs, patterns, choose)
    for _, pairs in itertools.groupby(chosen, lambda pair: (pair[0].path, pair[1].layer)):
        (run, *_), records = zip(*pairs, strict=True)
        # Only the sheet of a whole layer is kept current, so one of some units has another name.
        some = f"-{digest([x.key for x in records], length=6)}" if choose else ""
        sheets.append(page_file(run, records[0].layer, f".sheet{some}.png"))
        write_all({sheets[-1]: contact_sheet(run, records[0].layer, records)}, run.scratch)
    if not sheets:
        raise _nothing_stored(out, runs, patterns)
    return sheets


def _chosen_records(
    runs: Sequence[Run], patterns: Sequence[str], choose: Chooser | None
) -> Iterator[tuple[Run, Record]]:
    for run in runs:
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns or ["all"]]
        for layer in run.filled_layers():
            if any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                records = sorted(run.records(layer), key=lambda x: x.order)
                yield from ((run, x) for x in (choose(run, layer, records) if choose else records))


def _nothing_stored(out: Path, runs: Sequence[Run], patterns: Sequence[str]) -> FeatvizError:
    stored = [layer for run in runs for layer in run.filled_layers()]
    return FeatvizError(
        f"'{out}' has no pictures of {', '.join(patterns) or 'such units'}.",
        closest(patterns[0], stored) if patterns else "",
        "Make some first, or name their folder with out=FOLDER.",
    )


def save_page(path: Path, page: str) -> None:
    if path.is_dir() or (path.exists() and SIGNATURE not in path.read_bytes()):
        raise _not_own(path)
    write_all({path: page.encode()}, path.parent)


def _not_own(path: Path) -> FeatvizError:
    return FeatvizError(
        f"this would replace '{path}', which featviz didn't write.", "Choose another file."
    )


def discard_report(out: Path) -> None:
    """A report in a gallery is published with it, so it must not outlast a photo in it."""
    if (out / REPORT).is_file() and SIGNATURE in (out / REPORT).read_bytes():
        (out / REPORT).unlink()
        log.info(
            f"removed {out / REPORT}, since the photos have changed. task=report writes it again."
        )


def _picture(run: Run, record: Record) -> str | None:
    has_one = ".png" in record.files and run.intact(record)
    return data_url(".png", run.file(record, ".png").read_bytes()) if has_one else None


def _crop(run: Run, photo: Exemplar) -> str:
    with Image.open(run.thumbnails / photo.thumbnail) as whole:
        return data_url(".jpg", encode_photo(cropped_image(whole, photo.box)))
