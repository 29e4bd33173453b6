"""The copies of photos that a run keeps, for as long as the photos themselves exist."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from PIL import Image

from featviz.digest import digest
from featviz.images.encoding import cropped_image, encode, encode_photo
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import to_image, viewable
from featviz.kinds import Record
from featviz.kinds.exemplars import ExemplarsRecord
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
        names[index] = f"{photos.contents}-{digest(content)}.jpg"
        write_all({run.thumbnails / names[index]: content}, run.scratch)
    for listed in (listed for record in records for listed in record.photo_lists):
        listed[:] = [replace(photo, thumbnail=names[photo.index]) for photo in listed]


def cover_of(run: Run, record: Record) -> dict[str, bytes]:
    """The crop of the unit's best photo, if it has one."""
    for photo in record.photo_lists[0][:1]:
        with Image.open(run.thumbnails / photo.thumbnail) as best:
            cover = cropped_image(best, photo.box)
        cover.thumbnail((_COVER, _COVER))
        return {".png": encode(cover)}
    return {}


def forget_deleted_photos(
    run: Run, photos: PhotoSet, selected: Collection[tuple[str, str]]
) -> bool:
    """Take deleted photos out of earlier scans' records, and remove thumbnails that none shows.

    The thumbnails of the present scan, and the `selected` units, may be another shard's work.
    It returns whether any thumbnail was removed.
    """
    earlier = {x.name for x in run.thumbnails.glob("*") if not x.name.startswith(photos.contents)}
    if not earlier or photos.files is None:
        return False
    present = {file.name for file in photos.files}
    for record in (x for layer in run.filled_layers() for x in run.records(layer)):
        if (record.layer, record.key) not in selected and record.names_other_photos(run, present):
            files = record.keep_photos(run, present)
            if isinstance(record, ExemplarsRecord):
                files = cover_of(run, record) if run.has_thumbnails(record) else {}
            run.write(record, files)
        earlier -= {photo.thumbnail for photo in record.shown_photos}
    for name in earlier:
        (run.thumbnails / name).unlink(missing_ok=True)
    return bool(earlier)
