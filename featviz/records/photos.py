"""A photo as a result shows it, and a part of one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Box(NamedTuple):
    """A part of a picture as the model sees it, in shares of its height and width.

    This is not Pillow's order, which starts with the left edge.
    """

    top: float
    left: float
    bottom: float
    right: float


@dataclass(frozen=True)
class Exemplar:
    """One photo. Places on it are shares of the model's input, counted from the top left."""

    name: str
    index: int
    activation: float
    at: tuple[float, ...] | None  # where the unit fires most
    box: Box | None = None  # the region that drives it
    heat: tuple[str, ...] | None = field(default=None, repr=False)  # rows of hex digits, 0 to f
    label: str | None = None  # the photo's class
    thumbnail: str = field(default="", repr=False, compare=False)  # its file, once it is stored
