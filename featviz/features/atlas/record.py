"""A cell of an atlas. Its picture is drawn from the mean of its samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from featviz.features.render.record import PictureRecord
from featviz.images.encoding import encode
from featviz.records.photos import Exemplar


@dataclass(frozen=True, kw_only=True)
class Cell:
    row: int
    column: int
    count: int  # of its samples
    strongest: list[Exemplar]  # the samples nearest to their mean, with their cosines
    classes: list[tuple[str, float]]  # with their shares of the samples
    units: list[tuple[int, float]]  # channels, with how far above their usual they are
    faithful: bool  # whether the picture responds most like this cell or a neighbour

    @property
    def top_class(self) -> str | None:
        return self.classes[0][0] if self.classes else None


class CellRecord(PictureRecord):
    task, role = "atlas", ""
    columns = ("row", "column", "count", "top_class")
    heading, question = "Atlas", "What does a whole layer respond to?"
    example = "images=PHOTOS layer=LAYER"
    note = "Patches of the photos were grouped by the layer's response. Each tile draws one group."
    grid = "atlas/map.html"

    kind: str = "cell"
    value: Cell

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        return [self.value.strongest]

    @classmethod
    def layer_files(
        cls, settings: Mapping[str, Any], pictures: Iterable[tuple[CellRecord, Path]]
    ) -> dict[str, bytes]:
        """The cells side by side, without captions."""
        grid, sheet = int(settings["grid"]), Image.new("RGB", (1, 1))
        for place, (record, path) in enumerate(pictures):
            with Image.open(path) as file:
                wide, high = file.width + 1, file.height + 1
                if place == 0:
                    sheet = Image.new("RGB", (grid * wide, grid * high), "white")
                sheet.paste(file, (record.value.column * wide, record.value.row * high))
        return {".atlas.png": encode(sheet)}
