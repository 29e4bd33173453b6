"""The page of a record that stands for a whole run, from its kind's `page_template`."""

from collections.abc import Iterator
from urllib.parse import quote

from featviz.gallery.templating import render
from featviz.images.encoding import data_url
from featviz.records.record import Record
from featviz.store.run import PAGES, Run, run_files


def finished_record(run: Run) -> Record | None:
    records = (x for layer in run.filled_layers() for x in run.records(layer))
    return next((x for x in records if run.done(x.layer, x.key)), None)


def own_page(run: Run, record: Record, levels: int | None) -> str:
    """`levels` is how many pages lie above the run's. Without them, all files go into the page.

    The template's `url` takes a thumbnail's name, a suffix of the record, or a linked unit's key.
    Its `link` gives the address of such a unit's view, and `related` has other runs' records.
    """
    files = {x.thumbnail: run.thumbnails / x.thumbnail for x in record.shown_photos}
    files |= {suffix: run.file(record, suffix) for suffix in record.files}
    others = _others(run) if levels != 0 else []
    drawn, links = {}, {}
    for other, unit in _drawn(run, others, record):
        drawn[unit.key] = other.file(unit, ".png")
        page = quote(f"../{other.path.name}/{PAGES}/{other.folder(unit.layer).name}.html")
        links[unit.key] = f"{page}#{quote(unit.key)}" if levels else None
    related = []
    for other in (x for x in others if x.record_type.has_own_page):
        if (theirs := finished_record(other)) and record.is_related(theirs):
            drawn |= {x.thumbnail: other.thumbnails / x.thumbnail for x in theirs.shown_photos}
            related.append((quote(f"../{other.path.name}/index.html") if levels else None, theirs))
    if levels is None:
        urls = {name: data_url(x.name, x.read_bytes()) for name, x in (files | drawn).items()}
    else:
        urls = {name: quote("/".join(x.parts[-2:])) for name, x in files.items()}
        urls |= {key: quote("/".join(["..", *x.parts[-3:]])) for key, x in drawn.items()}
    about = {"model": run.info.model_title, "about": run.info.about, "facts": run.info.facts}
    own = {"record": record, "found": record.figure("value"), "related": related}
    own |= {"command": record.command, "url": urls.get, "link": links.get, "levels": levels}
    return render(record.page_template, **about, **own)


def _others(run: Run) -> list[Run]:
    folders = (x.parent for x in run_files(run.path.parent) if x.parent != run.path)
    return list(filter(None, map(Run.open, folders)))


def _drawn(run: Run, others: list[Run], record: Record) -> Iterator[tuple[Run, Record]]:
    """The pictures of its linked units that the model's other runs have by now."""
    for other in others:
        is_same = (other.record_type.role, other.info.subject) == ("picture", run.info.subject)
        if is_same and not other.info.settings["method"].get("minimize"):
            done = filter(None, (other.done(*unit) for unit in record.linked_units()))
            yield from ((other, x) for x in done if x.flag != "unoptimized")
