"""Stored results as files to send on: one HTML page, one table, or contact sheets."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, closest, log, warn
from featviz.features.audit.page import data_url, stored_findings, stored_page
from featviz.gallery.layers import page_file, table_of
from featviz.gallery.sheets import contact_sheet
from featviz.gallery.templating import SIGNATURE, render
from featviz.images.encoding import cropped_image, encode_photo
from featviz.records.photos import Exemplar
from featviz.records.record import Record
from featviz.store import Run, is_own, latest, runs_in
from featviz.store.files import write_all
from featviz.store.run import REPORT

_SEAL = re.compile(rb"(.*)\n<!-- featviz report (\w+) -->\n", re.DOTALL)
Chooser = Callable[[Run, str, list[Record]], list[Record]]  # some of one layer's records


def report_page(out: Path, patterns: Sequence[str], choose: Chooser | None) -> str:
    """The chosen units of these layers. Without a choice, the last audit, or else all units."""
    runs = _named_apart(runs_in(out))
    if not (patterns or choose) and (run := _last_audit(out, runs)):
        return _audit_page(out, run)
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


def _named_apart(runs: list[Run]) -> list[Run]:
    """Different models of one title get the marks that the gallery gives them."""
    titles = Counter(title for title, _ in {(x.info.model_title, x.info.subject) for x in runs})
    return [_marked(run) if titles[run.info.model_title] > 1 else run for run in runs]


def _marked(run: Run, remark: str = "") -> Run:
    name = f"{run.info.model_title} #{run.info.subject[:4]}{remark}"
    return Run(run.path, run.info.model_copy(update={"name": name}))


def _last_audit(out: Path, runs: Sequence[Run]) -> Run | None:
    """The audit that was last asked for, or in a gallery without audits the evaluation."""
    for task in ("audit", "evaluate"):
        own = [run for run in runs if run.info.task == task]
        if not own:
            continue
        if not own[1:]:
            return own[0]
        if (run := latest.last_requested(out, own)) is None:
            raise FeatvizError(
                f"'{out}' has {len(own)} results of task={task}, and doesn't say which was last.",
                "Run the command of the one that you want again, or give its folder:",
                *(f"out={x.path}" for x in own),
            )
        log.info(f"this is {run.path.name}. For another, give its own folder as out=.")
        return run
    return None


def _audit_page(out: Path, run: Run) -> str:
    again = f"Run task={run.info.task} again, and then task=report."
    if (record := stored_findings(run)) is None:
        raise FeatvizError(f"'{run.path}' was asked for last, and isn't finished.", again)
    stored = Run.open(run.path) or run  # under the title that it was asked for by
    if latest.is_superseded(stored):
        if run.path != out:
            raise FeatvizError(
                f"{stored.info.model_title} has changed since its last task={run.info.task}.",
                again,
                f"For a report of the model as it was, give out={run.path}",
            )
        run = _marked(stored, ", an earlier version")
    return stored_page(run, record, None)


def save_table(path: Path, out: Path, patterns: Sequence[str], choose: Chooser | None) -> None:
    """One CSV file for the chosen units of all runs, as of a whole sweep."""
    runs = [x for x in runs_in(out) if not x.record_type.has_own_page]
    if not (stored := list(_chosen_records(runs, patterns, choose))):
        raise _nothing_stored(out, runs, patterns)
    table = table_of(
        stored, [*dict.fromkeys(x for run, _ in stored for x in run.record_type.columns)]
    )
    if path.exists():
        content = path.read_bytes() if path.is_file() else b""
        if content != table and not latest.is_exported(out, content):
            raise _not_own(path)
    write_all({path: table}, path.parent)
    latest.note_export(out, table)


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
    """A report ends with its own checksum, so that one which was edited is never replaced."""
    if path.exists() and not _is_untouched_report(path):
        raise _not_own(path)
    content = page.encode()
    seal = f"\n<!-- featviz report {digest(content)} -->\n".encode()
    write_all({path: content + seal}, path.parent)


def _is_untouched_report(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    if sealed := _SEAL.match(content):
        return sealed.end() == len(content) and digest(sealed[1]).encode() == sealed[2]
    # A gallery's own report is part of format 1, which has them without a checksum too.
    return path.name == REPORT and SIGNATURE in content and is_own(path)


def _not_own(path: Path) -> FeatvizError:
    return FeatvizError(
        f"this would replace '{path}', which has been edited, or which task=report didn't write.",
        "Choose another file, or move that one away.",
    )


def discard_reports(out: Path, run: Run) -> None:
    """A report in a gallery is published with it, so it must not outlast a photo of this run."""
    for path in (folder / REPORT for folder in {out, run.path.parent, run.path}):
        if _is_untouched_report(path):
            path.unlink(missing_ok=True)
            log.info(f"removed {path}, since the photos have changed. task=report writes it again.")
        elif path.is_file() and SIGNATURE in path.read_bytes():
            warn(f"{path} may show deleted photos. It stays, since it has been edited.")


def _picture(run: Run, record: Record) -> str | None:
    has_one = ".png" in record.files and run.intact(record)
    return data_url(".png", run.file(record, ".png").read_bytes()) if has_one else None


def _crop(run: Run, photo: Exemplar) -> str:
    with Image.open(run.thumbnails / photo.thumbnail) as whole:
        return data_url(".jpg", encode_photo(cropped_image(whole, photo.box)))
