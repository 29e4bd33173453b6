"""Save reports, tables and contact sheets, and never over a file that the user has edited."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from featviz.digest import digest
from featviz.errors import FeatvizError, closest, log, warn
from featviz.gallery.cards import card_of
from featviz.gallery.layer_data import page_file, summaries
from featviz.gallery.sheets import contact_sheet, score_table, table_sheet
from featviz.gallery.tables import tables_of
from featviz.gallery.templating import SIGNATURE
from featviz.gallery.versions import versions_of
from featviz.records.record import Record
from featviz.store import Run, is_own, latest, runs_in
from featviz.store.files import write_all
from featviz.store.run import PAGES, REPORT

_SEAL = re.compile(rb"(.*)\n<!-- featviz report (\w+) -->\n", re.DOTALL)
Chooser = Callable[[Run, str, list[Record]], list[Record]]  # some of one layer's records


def save_table(path: Path, out: Path, patterns: Sequence[str], choose: Chooser | None) -> None:
    """One CSV file for the chosen units of all runs, as of a whole sweep."""
    runs = [x for x in runs_in(out) if not x.record_type.has_own_page]
    stored = list(chosen_records(out, runs, patterns, choose))
    columns = dict.fromkeys(x for run, _ in stored for x in run.record_type.columns)
    table = score_table(stored, list(columns))
    if path.exists():
        content = path.read_bytes() if path.is_file() else b""
        if content != table and not latest.is_exported(out, content):
            raise _not_own(path)
    write_all({path: table}, path.parent)
    latest.note_export(out, table)


def export_sheets(out: Path, patterns: Sequence[str], choose: Chooser | None) -> list[Path]:
    """A contact sheet of the chosen units of each layer, in every run, and their tables."""
    chosen, sheets = list(chosen_records(out, runs_in(out), patterns, choose)), []
    for _, pairs in itertools.groupby(chosen, lambda pair: (pair[0].path, pair[1].layer)):
        (run, *_), records = zip(*pairs, strict=True)
        # Only the sheet of a whole layer is kept current, so one of some units has another name.
        some = f"-{digest([x.key for x in records], length=6)}" if choose else ""
        sheets.append(page_file(run, records[0].layer, f".sheet{some}.png"))
        write_all({sheets[-1]: contact_sheet(run, records[0].layer, records)}, run.scratch)
    return sheets + list(_export_tables(chosen))


def _export_tables(chosen: Sequence[tuple[Run, Record]]) -> Iterator[Path]:
    """One figure for each layer that several runs of a model drew."""
    runs = {run.path: run for run, _ in chosen}
    records: dict[tuple[Path, str], list[Record]] = defaultdict(list)
    for run, record in chosen:
        records[run.path, record.layer] += [record] if run.intact(record) else []
    for folder in dict.fromkeys(path.parent for path in runs):
        cards = [card_of(x, summaries(x), []) for x in runs.values() if x.path.parent == folder]
        placed = [(card.folder, card) for version in versions_of(cards) for card in version.cards]
        for layer, columns in tables_of(placed).items():
            each = [
                (runs[folder / x.place], x.heads, records[folder / x.place, layer]) for x in columns
            ]
            if any(own for *_, own in each):
                file = folder / PAGES / f"table-{columns[0].folder}.png"
                write_all({file: table_sheet(f"{cards[0].model}  /  {layer}", each)}, file.parent)
                yield file


def chosen_records(
    out: Path, runs: Sequence[Run], patterns: Sequence[str], choose: Chooser | None
) -> Iterator[tuple[Run, Record]]:
    """Those of the layers that match a pattern, or an error if there are none."""
    is_empty = True
    for run in runs:
        wanted = [run.info.aliases.get(pattern, pattern) for pattern in patterns or ["all"]]
        for layer in run.filled_layers():
            if any(x in ("all", layer) or fnmatch.fnmatchcase(layer, x) for x in wanted):
                records = sorted(run.records(layer), key=lambda x: x.order)
                for record in choose(run, layer, records) if choose else records:
                    is_empty = False
                    yield run, record
    if is_empty:
        stored = [layer for run in runs for layer in run.filled_layers()]
        raise FeatvizError(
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
    for figure in (run.path.parent / PAGES).glob("table-*.png"):
        figure.unlink(missing_ok=True)
    for path in (folder / REPORT for folder in {out, run.path.parent, run.path}):
        if _is_untouched_report(path):
            path.unlink(missing_ok=True)
            log.info(f"removed {path}, since the photos have changed. task=report writes it again.")
        elif path.is_file() and SIGNATURE in path.read_bytes():
            warn(f"{path} may show deleted photos. It stays, since it has been edited.")
