"""The stated limits, each far above real use. docs/results.md lists them."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

Size = int | Sequence[int]  # one length for all axes, or one for each
Count = Annotated[Whole, Field(ge=0)]
Seed = Annotated[Count, Field(le=2**63 - 1)]
Steps = Annotated[Count, Field(le=MAX_STEPS)]
BatchSize = Annotated[Whole, Field(ge=1, le=4096)]
SeriesLength = Annotated[Whole, Field(ge=1, le=64)]
Shards = Annotated[Whole, Field(ge=1, le=MAX_UNITS)]
Top = Annotated[Whole, Field(ge=1, le=100)]
Workers = Annotated[Count, Field(le=256)]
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
