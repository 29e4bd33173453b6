"""One finished picture, and what was measured on it."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from torch import Tensor

from featviz.errors import FeatvizError, brief
from featviz.facts import Fact, as_table
from featviz.images.encoding import encode
from featviz.images.figures import captioned
from featviz.images.pictures import encode_animation, encode_array, to_image
from featviz.schema import Whole, checked

FRAGILE_BELOW = 0.5
_MOST_SHOWN, _SMALLEST_TILE = 64, 128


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
    percentile: float | None = None
    photo_count: int | None = field(default=None, repr=False)
    guard: str | None = None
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

    def to_pil(self) -> Image.Image:
        """The picture as a PIL image. A signal becomes a plot, and a volume a grid of planes."""
        return to_image(self.image)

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


class Results(list[Result]):
    """A list that shows itself in a notebook as a captioned grid of its first pictures."""

    facts: Mapping[str, Fact] = {}  # about the model, if all are of one

    def _repr_html_(self) -> str | None:
        if not self.facts or not (png := self._repr_png_()):
            return None
        picture = f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" alt="Units">'
        return f"{picture}<details><summary>The model</summary>{as_table(self.facts)}</details>"

    def _repr_png_(self) -> bytes | None:
        return encode(grid(self[:_MOST_SHOWN], 4 if len(self) <= 16 else 8)) if self else None


def grid(
    results: Sequence[Result], columns: int = 8, path: str | os.PathLike[str] | None = None
) -> Image.Image:
    """The pictures in one figure, each captioned with its unit. It returns a PIL image.

    Args:
        results: What `render` or `read_results` returned.
        columns: How many pictures stand in a row.
        path: A `.png` or `.pdf` file to save the figure in.
    """
    if (
        not isinstance(results, Sequence)
        or not results
        or not all(isinstance(x, Result) for x in results)
    ):
        raise FeatvizError("grid() takes a list of one or more results of fv.render.")
    pictures, captions = [x.to_pil() for x in results], [_caption(x) for x in results]
    side = max(_SMALLEST_TILE, *(max(picture.size) for picture in pictures))
    figure = captioned(pictures, captions, checked("columns", columns, Whole, ge=1), side)
    if path is not None:
        try:
            Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
            figure.save(Path(path).expanduser(), quality=95)
        except (OSError, ValueError) as error:
            raise FeatvizError(
                f"can't save '{path}' ({brief(error)}).", "Give a writable .png or .pdf path."
            ) from error
    return figure


def _caption(result: Result) -> str:
    flag = result.guard if result.status == "ok" else result.status
    status = f" ({flag})" if flag else ""
    place = f"{result.layer}, " if result.key.isdigit() else ""
    return f"{result.label or place + result.title}{status}".replace("\n", " ")
