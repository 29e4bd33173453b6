"""A unit's tuning curves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from featviz.records.record import Record


class Axis(NamedTuple):
    caption: str
    is_logarithmic: bool = False


AXES = {
    "orientation": Axis("Angle of bars (°)"),
    "period": Axis("Period of bars (px)", is_logarithmic=True),
    "hue": Axis("Hue (°)"),
    "arc_orientation": Axis("Direction of an arc (°)"),
    "arc_radius": Axis("Radius of an arc (px)", is_logarithmic=True),
    "rotation": Axis("Its picture, turned (°)"),
    "scale": Axis("Its picture, scaled", is_logarithmic=True),
    "shift": Axis("Its picture, shifted (px)"),
    "contrast": Axis("Its picture's contrast"),
}


@dataclass(frozen=True)
class StoredCurve:
    caption: str
    x: list[float]
    y: list[float]
    preferred: float | None
    is_logarithmic: bool


@dataclass(frozen=True)
class Curves:
    curves: dict[str, StoredCurve] = field(default_factory=dict)
    field: tuple[int, int] | None = None  # the height and width of its receptive field
    curvature: float | None = None

    def _preferred(self, name: str) -> float | None:
        return self.curves[name].preferred if name in self.curves else None

    @property
    def orientation(self) -> float | None:
        return self._preferred("orientation")

    @property
    def period(self) -> float | None:
        return self._preferred("period")

    @property
    def hue(self) -> float | None:
        return self._preferred("hue")

    @property
    def arc_orientation(self) -> float | None:
        return self._preferred("arc_orientation")


class TuningRecord(Record):
    """Its picture and `activation` are those of the one position that was tested."""

    task = "tuning"
    sortable = columns = ("orientation", "period", "hue", "arc_orientation", "curvature")
    heading, question = "Tuning curves", "Which angles, sizes and colours does a unit prefer?"
    example = "layer=LAYER channel=0-7"
    note = "Each tile is a picture drawn for one position of a unit. Open it for its tuning curves."

    kind: str = "tuning"
    value: Curves
