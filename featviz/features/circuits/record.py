"""What a unit is made of, and what it feeds."""

from __future__ import annotations

from dataclasses import dataclass, field

from featviz.records.photos import Box
from featviz.records.record import Record


@dataclass(frozen=True)
class Link:
    """A channel of another layer, with its effect."""

    channel: int
    effect: float
    label: str | None = None
    layer: str | None = None  # where that is another branch than the list's own layer
    box: Box | None = None  # in the graph of one photo
    heat: tuple[str, ...] | None = None
    # In a graph: each channel of the next level, in order, with its effect through this one.
    inputs: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Links:
    """The channels with the largest effects of each sign."""

    layer: str
    raising: list[Link]
    lowering: list[Link] = field(default_factory=list)


@dataclass(frozen=True, eq=False, kw_only=True)
class Wiring:
    """Shares of the score are relative to its absolute value."""

    measured_on: str  # "photos" or "picture"
    photos: list[tuple[int, str]] = field(repr=False)  # the index and name of each
    driving: int | None = None  # how many of those drive it at least half as hard as the best
    inputs: Links = field(repr=False)
    # Each layer that feeds it, with the sum of its channels' effects.
    branches: list[tuple[str, float]] = field(default_factory=list, repr=False)
    ablated: float | None = None  # the share that goes without the first five raising inputs
    released: float | None = None  # the share that comes without the first five lowering ones
    removed: tuple[int, int] | None = field(default=None, repr=False)  # how many of each those are
    outputs: Links | None = field(default=None, repr=False)
    classes: Links | None = field(default=None, repr=False)
    graph: list[Links] | None = field(default=None, repr=False)  # from the unit's source downwards

    @property
    def source_layer(self) -> str:
        return self.inputs.layer

    @property
    def top_inputs(self) -> str:
        first = self.inputs.raising[:5]
        return " ".join(f"{x.layer}/{x.channel}" if x.layer else str(x.channel) for x in first)


class CircuitRecord(Record):
    task, has_own_picture, starts_at_the_end = "circuits", False, True
    sortable = ("activation", "ablated")
    columns = ("source_layer", "measured_on", "ablated", "released", "top_inputs")
    heading, question = "Circuits", "Which earlier units is a unit made of?"
    example = "images=PHOTOS layer=LAYER channel=0"
    note = "Each tile is the photo or drawn picture on which a unit's inputs were measured."

    kind: str = "circuit"
    value: Wiring

    @classmethod
    def failed(cls, source: str) -> CircuitRecord:
        empty = Wiring(measured_on="nothing", photos=[], inputs=Links(source, []))
        reason = "its activation or gradient is NaN or infinite"
        return cls(value=empty, activation=None, status="failed", reason=reason)
