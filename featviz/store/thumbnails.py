"""The copies of photos that a run keeps, for as long as the photos themselves exist."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from featviz.digest import digest
from featviz.formats.csv_files import as_cell
from featviz.images.encoding import cropped_image, encode, encode_photo
from featviz.images.folders import File
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import to_image, viewable
from featviz.records.kinds import KINDS
from featviz.records.record import Gone, Record
from featviz.store.files import write_all
from featviz.store.run import Run

_THUMBNAIL, _COVER = 224, 112


def add_thumbnails(run: Run, photos: PhotoSet, records: Sequence[Record]) -> None:
    """Copy the photos that these records show into the run, and name the copies in them."""
    names, shown = {}, {photo.index for record in records for photo in record.shown_photos}
    for index, picture in photos.again(sorted(shown)):
        image = to_image(viewable(picture))
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        content = encode_photo(image)
        names[index] = thumbnail_name(photos.contents, photos, index, content)
        write_all({run.thumbnails / names[index]: content}, run.scratch)
    for listed in (listed for record in records for listed in record.photo_lists):
        listed[:] = [replace(photo, thumbnail=names[photo.index]) for photo in listed]


def thumbnail_name(basis: str, photos: PhotoSet, index: int, content: bytes) -> str:
    """It tells which scan made it, from which file's bytes, and what its own bytes must be."""
    original = [_checksum(photos.files[index].path)] if photos.files else []
    return "-".join([basis, *original, digest(content)]) + ".jpg"


def cover_of(run: Run, record: Record) -> dict[str, bytes]:
    """The crop of the unit's best photo, if it has one."""
    for photo in record.photo_lists[0][:1]:
        with Image.open(run.thumbnails / photo.thumbnail) as best:
            cover = cropped_image(best, photo.box)
        cover.thumbnail((_COVER, _COVER))
        return {".png": encode(cover)}
    return {}


class DeletedPhotos:
    """Tells of a stored photo whether this folder or table has lost it."""

    def __init__(self, files: Sequence[File]) -> None:
        present = [file for file in files if os.path.isfile(file.path)]
        # A table of results may spell a name with an apostrophe before it.
        self._paths = {name: x.path for x in present for name in (as_cell(x.name), x.name)}
        self._checksum = functools.cache(_checksum)

    def __call__(self, name: str, thumbnail: str = "") -> bool:
        if name not in self._paths:
            return True
        return any(x != self._checksum(self._paths[name]) for x in thumbnail.split("-")[1:-1])


def forget_deleted_photos(run: Run, gone: Gone, gone_evaluated: Gone) -> bool:
    """Take them out of all of a run's records and files. It returns whether it had any."""
    has_changed, covers = False, {}
    for record in _records(run):
        paths = {suffix: run.file(record, suffix) for suffix in record.files}
        files = {x: path.read_bytes() for x, path in paths.items()} if run.intact(record) else {}
        before = record.to_json(), dict(files)
        record.forget_photos(files, gone, gone_evaluated)
        if (record.to_json(), files) == before:
            continue
        has_changed = True
        record.mark_outdated()
        if record.has_cover:
            earlier = files.pop(".png", None)
            cover = cover_of(run, record) if run.has_thumbnails(record) else {}
            files |= cover
            if earlier and earlier != cover.get(".png"):
                covers[record.layer, record.key, zlib.crc32(earlier)] = cover
        _discard_sheets(run, record.layer)
        if record.has_lost_its_photos:
            run.remove(record)
        else:
            run.write(record, files)
    if covers:
        _replace_copied_covers(run, covers)
    return remove_unshown_thumbnails(run) or has_changed


def _replace_copied_covers(
    scan: Run, covers: Mapping[tuple[str, str, int], dict[str, bytes]]
) -> None:
    """The new covers come by unit, and by the checksum of the earlier one."""
    for run in runs_copying_covers(scan):
        for record in _records(run):
            place = record.layer, record.key, record.files.get(".png", 0)
            if place in covers:
                _discard_sheets(run, record.layer)
                run.write(record, covers[place])


def runs_copying_covers(run: Run) -> list[Run]:
    """The runs for the same model that may hold copies of this one's covers."""
    tasks = [task for task, kind in KINDS.items() if kind.copies_covers]
    found = (Run.open(folder) for task in tasks for folder in run.path.parent.glob(f"{task}-*"))
    return [x for x in found if x and x.info.subject == run.info.subject]


def _discard_sheets(run: Run, layer: str) -> None:
    """Nothing keeps a sheet of some chosen units current."""
    for sheet in run.pages.glob(f"{run.folder(layer).name}.sheet-*.png"):
        sheet.unlink()


def remove_unshown_thumbnails(run: Run, basis: str | None = None) -> bool:
    """Those of this `basis` stay, as another shard may be at work. It returns whether any went."""
    unshown = {x.name for x in run.thumbnails.glob("*") if x.name.partition("-")[0] != basis}
    for record in _records(run) if unshown else ():
        unshown -= {photo.thumbnail for photo in record.shown_photos}
    for name in unshown:
        (run.thumbnails / name).unlink(missing_ok=True)
    return bool(unshown)


def _records(run: Run) -> Iterator[Record]:
    """Also those that have lost their picture, which still name photos."""
    for layer in run.filled_layers():
        keys = [file.stem for file in run.folder(layer).glob("*.json")]
        yield from filter(None, (run.record(layer, key) for key in keys))


def _checksum(path: str) -> str:
    return digest(Path(path), length=8)
