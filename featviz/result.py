"""One finished picture, and what was measured on it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from featviz.errors import FeatvizError, brief
from featviz.images.pictures import encode, encode_animation, encode_array, to_image

FRAGILE_BELOW = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One unit's picture, and what was measured on it. docs/results.md defines each field."""

    layer: str
    channel: int | None
    activation: float | None
    baseline: float | None
    status: str
    reason: str | None = None
    robustness: float | None = None
    selectivity: int | None = None
    fires: bool | None = None
    key: str = field(repr=False)
    title: str = field(repr=False)
    label: str | None = field(default=None, repr=False)
    precision: str = field(repr=False)
    fast_paths: list[str] = field(default_factory=list, repr=False)
    curve: list[float | None] = field(repr=False)
    steps: int = field(repr=False)
    image: Tensor = field(repr=False)
    input: Tensor = field(repr=False)
    transparency: Tensor | None = field(default=None, repr=False)
    frames: Tensor | None = field(default=None, repr=False)

    @property
    def fragile(self) -> bool:
        """Whether most of the unit's response is lost when the picture is slightly warped."""
        return self.robustness is not None and self.robustness < FRAGILE_BELOW

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file.

        Args:
            path: An image's name, `.npy` for the array, or `.gif` for the animation.
        """
        path = Path(path).expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() == ".npy":
                path.write_bytes(encode_array(self.image))
            elif path.suffix.lower() == ".gif" and self.frames is not None:
                path.write_bytes(encode_animation(self.frames))
            else:
                to_image(self.image).save(path)
        except (OSError, ValueError) as error:
            raise FeatvizError(
                f"can't save '{path}' ({brief(error)}).",
                "Give a writable path that ends in .png or .npy.",
            ) from error

    def _repr_png_(self) -> bytes:
        return encode(to_image(self.image))
