"""The stated limits, each far above real use. docs/reference.md lists them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from featviz.errors import FeatvizError
from featviz.schema import Whole, checked

MAX_POSITIONS = 4096 * 4096
MAX_INPUT_NUMBERS = 16 * MAX_POSITIONS
MAX_STEPS = 100_000
MAX_UNITS = 1_000_000
MAX_TERMS = 400
MAX_WORDS = 100_000
MAX_PHOTO_PIXELS = 120_000_000
MAX_PHOTOS_TO_DRAW_FROM = 1000
MAX_CLASSES = 100_000
MAX_SAMPLED_CHANNELS = 8192  # of a layer that is mapped or split into concepts
MAX_REPORTED = 256  # units in one HTML file
MAX_LABEL_LENGTH = 1000
MAX_DEPTH = 32  # of lists and mappings within each other
MAX_YAML_VALUES = 100_000  # with each alias written out
MAX_YAML_BYTES = 1 << 20
MAX_TEXT_BYTES = 8 << 20  # of labels, words, configs and indices
MAX_TABLE_BYTES = 64 << 20  # of photos and their labels, or of COCO's annotations

Size = int | Sequence[int]  # one length for all axes, or one for each
Count = Annotated[Whole, Field(ge=0)]
Seed = Annotated[Count, Field(le=2**63 - 1)]
Steps = Annotated[Count, Field(le=MAX_STEPS)]
BatchSize = Annotated[Whole, Field(ge=1, le=4096)]
SeriesLength = Annotated[Whole, Field(ge=1, le=64)]
Shards = Annotated[Whole, Field(ge=1, le=MAX_UNITS)]
Top = Annotated[Whole, Field(ge=1, le=100)]
Workers = Annotated[Count, Field(le=256)]
ConceptCount = Annotated[Whole, Field(ge=1, le=32)]
Grid = Annotated[Whole, Field(ge=2, le=32)]
Samples = Annotated[Count, Field(le=10_000)]


def lengths(name: str, value: Size, axes: int | None = None) -> tuple[int, ...]:
    """A size as one length for each of `axes`, by default as many as it has."""
    listed = isinstance(value, Sequence) and not isinstance(value, str)
    given = value if isinstance(value, Sequence) and listed else [value] * (axes or 1)
    space = tuple(checked(name, length, Whole, ge=1) for length in given)
    if axes is not None and len(space) != axes:
        raise FeatvizError(f"{name} needs one length or {axes}, not {list(space)}.")
    if math.prod(space) > MAX_POSITIONS:
        raise FeatvizError(
            f"{name} {list(space)} is past the limit of {MAX_POSITIONS:,} positions (4096×4096).",
            f"Choose a smaller {name}.",
        )
    return space


def selection(count: int) -> None:
    if count > MAX_UNITS:
        raise FeatvizError(
            f"the selection holds {count:,} units or more, past the limit of {MAX_UNITS:,}.",
            "Choose fewer layers or channels in each command; they fill the same gallery.",
        )


def file_bytes(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise FeatvizError(
            f"'{path}' is past the limit of {most >> 20} MB for such a file.",
            "Check that it is the right one, or cut it down to what featviz reads of it.",
        )
    return content


def nesting(name: str, value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(name)
    items = value.values() if isinstance(value, Mapping) else value
    for item in items if isinstance(value, Mapping | list | tuple) else ():  # type: ignore[attr-defined]
        nesting(name, item, depth + 1)


def too_wide(layer: str, channels: int) -> FeatvizError:
    return FeatvizError(
        f"'{layer}' has {channels:,} channels, past the limit of {MAX_SAMPLED_CHANNELS:,}.",
        "Choose a narrower layer, such as the one before it is flattened.",
    )


def too_deep(name: str) -> FeatvizError:
    return FeatvizError(f"{name} is nested past the limit of {MAX_DEPTH} levels.", "Flatten it.")
