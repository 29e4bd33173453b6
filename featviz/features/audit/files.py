"""What photos' files tell of where they come from: their size, shape, format and compression."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from featviz.images.photo_set import PhotoSet


@dataclass(frozen=True)
class Header:
    format: str
    width: int
    height: int
    bytes: int
    tables: dict[int, list[int]]  # by which a JPEG was quantized

    @property
    def coarseness(self) -> float:
        """The mean step of its brightness, which is 1 where nothing was lost."""
        steps = self.tables.get(0, [1])
        return max(sum(steps) / len(steps), 1)


def headers(photos: PhotoSet, indices: Sequence[int]) -> list[Header]:
    """None at all, unless each of these is a file of Pillow's."""
    found = []
    for path in (photos.files[x].path for x in indices) if photos.files else ():
        try:
            with Image.open(path, formats=("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")) as file:
                tables = getattr(file, "quantization", {})
                kind = "JPEG" if tables else str(file.format)
                found.append(Header(kind, *file.size, os.path.getsize(path), tables))
        except OSError:
            return []
    return found


def measured_files(found: Sequence[Header]) -> dict[str, Tensor]:
    """As `measured` gives them for pictures."""
    rows = [
        {
            "pixels": math.log(x.width * x.height),
            "aspect": math.log(x.width / x.height),
            "bytes": math.log(x.bytes),
            "JPEG steps": math.log(x.coarseness),
        }
        | {kind: float(x.format == kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "BMP")}
        for x in found
    ]
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]} if rows else {}
