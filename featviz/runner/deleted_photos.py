"""Photos that have left a folder leave every run that was made from it, of any model or task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from featviz import gallery
from featviz.errors import FeatvizError
from featviz.images.photo_set import PhotoSet
from featviz.records.record import Gone
from featviz.store import Run, latest
from featviz.store.run import PAGES, run_files
from featviz.store.thumbnails import DeletedPhotos, forget_deleted_photos, runs_copying_covers
from featviz.store.turns import turn


def clear_deleted_photos(out: Path, sets: Sequence[PhotoSet]) -> None:
    """The first job that finds a folder changed does this, and the others wait for it.

    Since each job comes here before it writes, none is storing results from these photos meanwhile.
    """
    for photos in sets:
        if not photos.files or not photos.listing:
            continue
        topic = f"photos {photos.identity}"
        if latest.noted(out, topic) == photos.listing:
            continue
        with turn(out / PAGES, "removing deleted photos", patient=True):
            if latest.noted(out, topic) != photos.listing:
                deleted = DeletedPhotos(photos.files)
                for run in _made_from(out, photos.identity):
                    _clear(out, run, photos.identity, deleted)
                latest.note(out, topic, photos.listing)


def _made_from(out: Path, identity: str) -> Iterator[Run]:
    for file in run_files(out):
        run = None
        with contextlib.suppress(FeatvizError):  # a newer format is left alone
            run = Run.open(file.parent)
        if run and identity in map(run.info.settings.get, ("images", "validation")):
            yield run


def _clear(out: Path, run: Run, identity: str, deleted: Gone) -> None:
    images = run.info.settings["images"]
    evaluated = run.info.settings.get("validation") or images
    gone = [deleted if x == identity else _is_never_gone for x in (images, evaluated)]
    try:
        if forget_deleted_photos(run, *gone):
            gallery.discard_reports(out, run)
    finally:
        for changed in (run, *runs_copying_covers(run)):
            gallery.update(out, changed, ())


def _is_never_gone(name: str, thumbnail: str = "") -> bool:
    return False
