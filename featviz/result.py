"""One finished picture, and what was measured on it."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from featviz.errors import FeatvizError, brief
from featviz.images.encoding import encode
from featviz.images.paper import Curve, Panel, lay_out
from featviz.images.pictures import close_up, encode_animation, encode_array, to_image
from featviz.records.facts import Fact, as_table
from featviz.records.photos import Box
from featviz.schema import Real, Whole, checked

FRAGILE_BELOW = 0.5
_MOST_SHOWN = 64
_COLUMNS = ["model", "method", "seed", "layer", "channel", "title", "label", "status"]
_COLUMNS += ["activation", "baseline", "robustness", "selectivity"]


@dataclass(frozen=True, eq=False)
class Origin:
    """What made a picture."""

    model: str | None = None
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: str, method: str, run: Mapping[str, Any]) -> Origin:
        """`run` has the settings of a request, or of a stored run."""
        own = {name: run.get(name) for name in ("seed", "size", "steps", "mask")}
        recipe = {f"method.{name}": value for name, value in run.get("method", {}).items()}
        own["steps"] = "default" if own["steps"] is None else own["steps"]
        return cls(model, method, json.loads(json.dumps(own | recipe)))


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
    norm: float | None = field(default=None, repr=False)
    members: list[float | None] = field(default_factory=list, repr=False)
    box: Box | None = field(default=None, repr=False)
    crop: float | None = field(default=None, repr=False)
    origin: Origin = field(default=Origin(), repr=False)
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

    @property
    def model(self) -> str | None:
        return self.origin.model

    @property
    def method(self) -> str | None:
        return self.origin.method

    @property
    def seed(self) -> int | None:
        return self.origin.settings.get("seed")

    @property
    def caption(self) -> str:
        flag = self.guard if self.status == "ok" else self.status
        place = f"{self.layer}, " if self.key.isdigit() else ""
        name = (self.label or place + self.title).replace("\n", " ")
        return f"{name} ({flag})" if flag else name

    @property
    def is_close_up(self) -> bool:
        """Whether the picture for the eye is another than its `image`."""
        return self.box is not None or self.norm is not None

    def to_pil(self) -> Image.Image:
        """The picture for the eye, as a PIL image.

        A neuron's is cut to its receptive field, and a stimulus is shown at full contrast. A signal
        becomes a plot, and a volume a grid of planes.
        """
        if self.is_close_up:
            return close_up(self.image, self.box, stretched=self.norm is not None)
        return to_image(self.image)

    def array(self) -> Tensor:
        """What its `.npy` file holds: a stimulus in the model's units, and else the `image`."""
        return self.image if self.norm is None else self.input.float()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file.

        Args:
            path: An image's name, `.gif` for the animation, or `.npy` for the whole picture
                in 0..1. For `mei`, that is the stimulus in the model's units.
        """
        path = Path(path).expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() == ".npy":
                path.write_bytes(encode_array(self.array()))
            elif path.suffix.lower() == ".gif" and self.frames is not None:
                path.write_bytes(encode_animation(self.frames))
            else:
                self.to_pil().save(path)
        except (OSError, ValueError) as error:
            raise FeatvizError(
                f"can't save '{path}' ({brief(error)}).",
                "Give a writable path that ends in .png or .npy.",
            ) from error

    def _repr_png_(self) -> bytes:
        return encode(self.to_pil())


class Results(list[Result]):
    """A list that shows itself in a notebook as a captioned grid of its first pictures."""

    facts: Mapping[str, Fact] = {}  # about the model, if all are of one

    def table(self) -> list[dict[str, Any]]:
        """A row for each result, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        differing = [name for name in _differing(self) if name not in _COLUMNS]
        return [
            {name: getattr(x, name) for name in _COLUMNS}
            | {name: x.origin.settings.get(name) for name in differing}
            for x in self
        ]

    def _repr_html_(self) -> str | None:
        if not self.facts or not (png := self._repr_png_()):
            return None
        picture = f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" alt="Units">'
        return f"{picture}<details><summary>The model</summary>{as_table(self.facts)}</details>"

    def _repr_png_(self) -> bytes | None:
        return encode(grid(self[:_MOST_SHOWN], 4 if len(self) <= 16 else 8)) if self else None


def grid(
    results: Sequence[Any],
    columns: int = 8,
    path: str | os.PathLike[str] | None = None,
    *,
    captions: Sequence[str] | None = None,
    width: float | None = None,
) -> Image.Image:
    """Pictures, crops and curves in one figure, each with a caption. It returns a PIL image.

    A PDF or SVG has real text and lossless pictures. Those, and curves, need matplotlib:
    `pip install '.[figures]'`.

    Args:
        results: Any of these: results of `render` or `read_results`, photos of `exemplars`, curves
            of `tuning`, PIL images, and tensors `(channels, height, width)` in 0..1.
        columns: How many stand in a row.
        path: A `.png`, `.pdf` or `.svg` file to save the figure in.
        captions: One for each. By default they name the unit, and any model, method or setting in
            which the results differ.
        width: The width of a PDF or SVG in inches. By default, 1.4 for each column, and at most 7.
    """
    if not isinstance(results, Sequence) or isinstance(results, str) or not results:
        raise FeatvizError("grid() takes a list of one or more results of fv.render.")
    panels = [_panel(x) for x in results]
    if captions is None:
        differing = _differing([x for x in results if isinstance(x, Result)])
        captions = [_caption(x, differing) for x in results]
    elif isinstance(captions, str) or len(captions) != len(results):
        raise FeatvizError(f"give a list of {len(results)} captions, one for each panel.")
    columns = checked("columns", columns, Whole, ge=1)
    width = None if width is None else checked("width", width, Real, ge=0.5, le=100)
    file = None if path is None else Path(path).expanduser()
    return lay_out(panels, [str(x) for x in captions], columns, width, file)


def _panel(item: Any) -> Panel:
    if isinstance(item, Curve | Image.Image):
        return item
    if isinstance(item, Tensor) and item.ndim == 3 and 0 <= item.min() <= item.max() <= 1:
        return to_image(item)
    if hasattr(item, "to_pil"):
        return item.to_pil()
    raise FeatvizError(
        f"grid() can't show this {type(item).__name__}.",
        "Give results, exemplars' photos, tuning curves, or images in 0..1.",
    )


def _differing(results: Sequence[Result]) -> list[str]:
    """Where the methods differ, their own settings go without saying."""
    found = [x for x in ("model", "method") if len({getattr(one, x) for one in results}) > 1]
    for name in dict.fromkeys(name for one in results for name in one.origin.settings):
        is_own = name == "size" or name.startswith("method.")
        values = {(is_own and x.method, str(x.origin.settings.get(name))) for x in results}
        if len(values) > len({method for method, _ in values}):
            found.append(name)
    return found


def _caption(item: Any, differing: Sequence[str]) -> str:
    if not isinstance(item, Result):
        return getattr(item, "caption", "")
    parts = (
        str(getattr(item, name))
        if name in ("model", "method")
        else f"{name.removeprefix('method.')}={item.origin.settings.get(name)}"
        for name in differing
    )
    return "\n".join([item.caption, *parts])
