"""The page of a record that stands for a whole run, from its kind's `page_template`."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from featviz.gallery.templating import render
from featviz.images.encoding import data_url
from featviz.records.record import Record
from featviz.store.run import Run, run_files


def finished_record(run: Run) -> Record | None:
    records = (x for layer in run.filled_layers() for x in run.records(layer))
    return next((x for x in records if run.done(x.layer, x.key)), None)


def own_page(run: Run, record: Record, levels: int | None) -> str:
    """`levels` is how many pages lie above the run's. Without them, all files go into the page.

    The template's `url` takes a thumbnail's name, a suffix of the record, or a linked unit's key.
    """
    files = {x.thumbnail: run.thumbnails / x.thumbnail for x in record.shown_photos}
    files |= {suffix: run.file(record, suffix) for suffix in record.files}
    drawn = dict(_drawn(run, record)) if levels != 0 else {}
    if levels is None:
        urls = {name: data_url(x.name, x.read_bytes()) for name, x in (files | drawn).items()}
    else:
        urls = {name: quote("/".join(x.parts[-2:])) for name, x in files.items()}
        urls |= {key: quote("/".join(["..", *x.parts[-3:]])) for key, x in drawn.items()}
    about = {"model": run.info.model_title, "about": run.info.about, "facts": run.info.facts}
    own = {"found": record.figure("value"), "command": record.command}
    return render(record.page_template, url=urls.get, levels=levels, **about, **own)


def _drawn(run: Run, record: Record) -> Iterator[tuple[str, Path]]:
    """The pictures of its linked units that the model's other runs have by now, by their keys."""
    for other in filter(None, (Run.open(x.parent) for x in run_files(run.path.parent))):
        is_same = (other.record_type.role, other.info.subject) == ("picture", run.info.subject)
        if is_same and not other.info.settings["method"].get("minimize"):
            done = filter(None, (other.done(*unit) for unit in record.linked_units()))
            yield from ((x.key, other.file(x, ".png")) for x in done if x.flag != "unoptimized")
