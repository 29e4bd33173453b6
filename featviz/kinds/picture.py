"""A drawn picture, with its verdict. In Python it is a `Result`."""

from __future__ import annotations

from pydantic import FiniteFloat

from featviz.kinds.record import Record


class PictureRecord(Record):
    task = "render"
    sortable = ("activation", "baseline", "robustness", "selectivity")

    kind: str = "picture"
    robustness: FiniteFloat | None
    selectivity: int | None
    fragile: bool
    fires: bool | None = None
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
        return "silent" if self.fires is False else "fragile" if self.fragile else None
