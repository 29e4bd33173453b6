"""The pictures and tables of a page, gathered while its findings are made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from PIL import Image

from featviz.digest import digest
from featviz.formats.csv_files import encode_table
from featviz.images.encoding import encode_photo
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import cropped, to_image, viewable
from featviz.records.photos import Exemplar


@dataclass(frozen=True)
class Album:
    pictures: dict[str, bytes] = field(default_factory=dict)  # JPEG files, named by their digests
    tables: dict[str, bytes] = field(default_factory=dict)  # by suffix

    def kept(self, photo: Exemplar, image: Image.Image, side: int = 128) -> Exemplar:
        """The photo, with this image as its thumbnail."""
        image.thumbnail((side, side))
        content = encode_photo(image)
        self.pictures[name := f"{digest(content)}.jpg"] = content
        return replace(photo, thumbnail=name)

    def crops(
        self, photos: PhotoSet, listed: Sequence[Exemplar], side: int = 128
    ) -> list[Exemplar]:
        pictures = dict(photos.again(sorted({x.index for x in listed})))
        images = (to_image(cropped(viewable(pictures[x.index]), x.box)) for x in listed)
        return [self.kept(*pair, side) for pair in zip(listed, images, strict=True)]

    def table(self, suffix: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        self.tables[suffix] = encode_table([heading, *rows])
