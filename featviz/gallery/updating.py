"""Keep a whole `out` folder's pages current, at a cost that doesn't follow its other runs.

A job rewrites only its own run's pages, and the pages of whole runs that show its pictures. The
front page and the models' pages are made from a short card of each run, all kept in one file.
"""

import json
from collections.abc import Collection
from pathlib import Path

from featviz.errors import FeatvizError, warn
from featviz.gallery.cards import Card, card_of
from featviz.gallery.layer_data import summaries
from featviz.gallery.model_pages import write_model_pages
from featviz.gallery.run_pages import write_run_pages
from featviz.gallery.templating import pages_version
from featviz.gallery.writing import check_free, put
from featviz.store.run import PAGES, Run, open_or_warn, run_files
from featviz.store.turns import turn


def update(out: Path, run: Run, layers: Collection[str]) -> None:
    """Bring the gallery up to date after a job has written to these layers of a run."""
    with turn(out, "updating the gallery"):
        known, cards, changed = _stored_cards(out), {}, set()
        for file in run_files(out):
            place = _place(out, file.parent)
            card, is_own = known.get(place), file.parent == run.path
            if is_own or card is None or card.stamp != _stamp(file) or _shows(card, run):
                changed.add(place)
                try:
                    is_outdated = card is None or card.stamp[-1] != pages_version()
                    stale = None if is_outdated else layers if is_own else ()
                    card = _refresh(out, file.parent, stale)
                except FeatvizError as error:
                    if is_own:
                        raise
                    card = None
                    warn(f"left out another run: {error}")
            if card is not None:
                cards[place] = card
        _write_overviews(out, cards, changed | known.keys() - cards.keys())


def rebuild(out: Path) -> Path:
    """Make every page again from the stored results, and return the front page."""
    if not any(Run.open(file.parent) for file in run_files(out)):
        raise FeatvizError(
            f"there are no stored results in '{out}'.",
            "Render some first, or name their folder with out=FOLDER.",
        )
    check_free(out)
    with turn(out, "updating the gallery"):
        made = {_place(out, x.parent): _refresh(out, x.parent, None) for x in run_files(out)}
        _write_overviews(out, {place: card for place, card in made.items() if card}, made)
    return out / "index.html"


def _shows(card: Card, run: Run) -> bool:
    """Whether the card's run has a page that may show this run's pictures, or its findings."""
    draws_its_model = run.record_type.role == "picture" and run.info.subject == card.subject
    may_be_related = run.record_type.has_own_page and run.info.model == card.model
    return card.kind.has_own_page and (draws_its_model or may_be_related)


def _place(out: Path, folder: Path) -> str:
    """Where a run lies: `out` may also be a model's or a run's folder, copied on its own."""
    return "/".join(folder.parts[len(out.parts) :])


def _stamp(file: Path) -> list[object]:
    status = file.stat()
    return [status.st_mtime_ns, status.st_size, pages_version()]


def _stored_cards(out: Path) -> dict[str, Card]:
    try:
        stored = json.loads((out / PAGES / "cards").read_bytes())
        return {place: Card(**card) for place, card in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _refresh(out: Path, folder: Path, stale: Collection[str] | None) -> Card | None:
    """Write one run's pages, and return its card."""
    stamp, run = _stamp(folder / "run.json"), open_or_warn(folder)
    if run is None:
        return None
    layers = summaries(run, stale)
    card = card_of(run, layers, stamp)
    write_run_pages(run, card, layers, len(folder.parts) - len(out.parts))
    return card


def _write_overviews(out: Path, cards: dict[str, Card], changed: Collection[str]) -> None:
    write_model_pages(out, cards, changed)
    if not (out / ".nojekyll").exists():  # or GitHub Pages would leave out the _pages folders
        put(out / ".nojekyll", b"")
    put(out / PAGES / "cards", json.dumps(cards, default=vars).encode())
