"""The copies of photos that a run keeps, for as long as the photos themselves exist."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from PIL import Image

from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.images.encoding import encode, encode_photo
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import to_image
from featviz.store import Run
from featviz.store.files import write_all
from featviz.store.records import CellRecord, ExemplarsRecord

_THUMBNAIL, _COVER = 224, 112


def save_thumbnails(run: Run, source: PhotoSet, indices: Sequence[int]) -> dict[int, str]:
    """Copy these photos into the run, and return each one's file name."""
    names = {}
    for index, picture in source.pick(indices):
        if isinstance(picture, str):
            raise FeatvizError(f"'{source.name(index)}' changed during the scan.", "Run it again.")
        image = to_image(picture)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        content = encode_photo(image)
        names[index] = f"{source.contents}-{digest(content)}.jpg"
        write_all({run.thumbnails / names[index]: content}, run.scratch)
    return names


def cover_of(run: Run, record: ExemplarsRecord) -> dict[str, bytes]:
    """The crop of the unit's best photo."""
    with Image.open(run.thumbnails / record.strongest[0].thumbnail) as best:
        top, left, bottom, right = record.strongest[0].box or (0, 0, 1, 1)
        cover = best.crop(
            (left * best.width, top * best.height, right * best.width, bottom * best.height)
        )
    cover.thumbnail((_COVER, _COVER))
    return {".png": encode(cover)}


def forget_deleted_photos(
    run: Run, source: PhotoSet, selected: Collection[tuple[str, str]]
) -> None:
    """Take deleted photos out of earlier scans' records, and remove thumbnails that none shows.

    The thumbnails of the present scan, and the `selected` units, may be another shard's work.
    """
    earlier = {x.name for x in run.thumbnails.glob("*") if not x.name.startswith(source.contents)}
    if not earlier or source.files is None:
        return
    present = {name for name, _ in source.files}
    for record in (x for layer in run.filled_layers() for x in run.records(layer)):
        assert isinstance(record, ExemplarsRecord | CellRecord)
        has_deleted = any(photo.name not in present for photo in record.shown_photos)
        if has_deleted and (record.layer, record.key) not in selected:
            for photos in record.photo_lists:
                photos[:] = [photo for photo in photos if photo.name in present]
            if isinstance(record, CellRecord):
                run.write(record)
            else:
                run.write(record, cover_of(run, record) if record.strongest else {})
        earlier -= {photo.thumbnail for photo in record.shown_photos}
    for name in earlier:
        (run.thumbnails / name).unlink(missing_ok=True)
