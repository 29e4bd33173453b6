"""A unit: everything that one picture is asked to raise."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from featviz.digest import digest
from featviz.images.photos import Photo
from featviz.network.layer import base_name
from featviz.objectives.terms import Channel, Direction, Term

Part = tuple[float, tuple[Term, ...]]  # a weight, times a product of terms


@dataclass(frozen=True)
class Series:
    """A unit's place among the variants of one unit, or the frames between two."""

    kind: str
    position: int
    count: int
    diversity: float = 0.0
    layer: str = ""  # where the variants are compared


@dataclass(frozen=True, eq=False)
class Unit:
    parts: tuple[Part, ...]
    series: Series | None = None
    photo: Photo | None = None
    label: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, term: Term, label: str | None = None) -> Unit:
        return cls(((1.0, (term,)),), label=label)

    @property
    def terms(self) -> list[Term]:
        return [term for _, product in self.parts for term in product]

    @property
    def layer(self) -> str:
        return base_name(self.parts[0][1][0].layer)

    @property
    def only(self) -> Term | None:
        """The term, if the unit is nothing more than one."""
        weight, product = self.parts[0]
        return product[0] if len(self.parts) == len(product) == weight == 1 else None

    @property
    def channel(self) -> int | None:
        return self.only.index if isinstance(self.only, Channel) else None

    @property
    def index(self) -> int | None:
        """What `channel=` selects this unit by: its channel, or its row in a dictionary."""
        first = self.terms[0]
        return first.row if isinstance(first, Direction) else getattr(first, "index", None)

    @cached_property
    def key(self) -> str:
        if self.photo:
            kind = "photo"
        elif self.series:
            kind = self.series.kind
        elif type(self.only) is Channel:
            return f"{self.channel:04d}"
        else:
            kind = self.only.kind if self.only else "sum"
        return f"{kind}-{digest([term.kind for term in self.terms], self)}"

    @property
    def stream(self) -> str:
        """The name of this unit's random numbers."""
        only = self.only
        if self.series and self.series.kind == "frame":  # shared, so that the frames line up
            return digest(self.terms, self.photo)
        if type(only) is Direction and not (self.series or self.photo or only.power):
            used = only.vector.nonzero()
            if len(used) == 1:  # an axis is its channel, and gets the channel's picture
                return f"{int(used[0]):04d}"
        return self.key

    @property
    def family(self) -> str:
        """The same for all variants or frames of one series, and otherwise the key."""
        return digest(self.terms, self.photo) if self.series else self.key

    @property
    def form(self) -> tuple[object, ...]:
        """Units of one form can share a batch."""
        products = [
            tuple((t.kind, t.layer, t.shared) for t in product) for _, product in self.parts
        ]
        return (*products, self.series and replace(self.series, position=0))

    @property
    def together(self) -> int:
        """How many units, this one among them, must be optimized at once."""
        return self.series.count if self.series and self.series.diversity else 1

    @property
    def title(self) -> str:
        if type(self.only) is Channel:
            title = f"channel {self.channel}"
        else:
            title = " + ".join(map(_as_text, self.parts)).replace("+ -", "- ")
        if self.series:
            title += f", {self.series.kind} {self.series.position + 1} of {self.series.count}"
        return f"{title}, from {self.photo.name}" if self.photo else title


def _as_text(part: Part) -> str:
    weight, product = part[0], "*".join(map(str, part[1]))
    return product if weight == 1 else f"{weight:.3g}*{product}"
