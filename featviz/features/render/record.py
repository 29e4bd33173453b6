"""A drawn picture, with its verdict. In Python it is a `Result`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import FiniteFloat

from featviz.records.photos import Box
from featviz.records.record import Record


class PictureRecord(Record):
    task, role = "render", "picture"
    sortable = ("activation", "baseline", "robustness", "selectivity")

    heading, question = "Drawn pictures", "What does each unit look for?"
    example = "layer=LAYER channel=0-7"
    note = "Each tile was drawn from noise, to make one unit respond strongly. None is a photo."
    columns: ClassVar[tuple[str, ...]] = ("percentile", "norm")

    kind: str = "picture"
    robustness: FiniteFloat | None
    selectivity: int | None
    fragile: bool
    fires: bool | None = None
    percentile: FiniteFloat | None = None
    photo_count: int | None = None
    guard: str | None = None
    norm: FiniteFloat | None = None  # of a stimulus, whose `.npy` is the model's input
    members: list[FiniteFloat | None] = []
    box: Box | None = None
    crop: FiniteFloat | None = None  # the share of its side, in the middle, that was scored
    precision: str
    fast_paths: list[str] = []
    curve: list[FiniteFloat | None]
    steps: int
    input_shape: list[int]
    input_dtype: str

    @property
    def doubt(self) -> str | None:
        if not self.steps:
            return "unoptimized"
        return self.guard or (
            "silent" if self.fires is False else "fragile" if self.fragile else None
        )
