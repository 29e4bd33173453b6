"""What `triggers` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from featviz.features.triggers.comparison import Comparison
from featviz.records.photos import Exemplar
from featviz.result import Result, Results


@dataclass(frozen=True, eq=False, kw_only=True)
class Trigger(Result):
    """A patch. Its `activation` is the class's mean lead over its best rival with the patch on.

    Its `input` is one of the unseen photos with the patch, as the model receives it. A fixed one's
    `image` is as large as a photo, and gray outside its `mask`, around which lies its `box`.
    """

    flips: float
    kind: str
    pixels: int  # how many it covers
    mask: Tensor | None = field(default=None, repr=False)  # (1, height, width), of a fixed one
    source: Exemplar | None = field(default=None, repr=False)  # of a real one


class Triggers(Results):
    """The drawn patches and the fixed one, the best first."""

    crops: Results  # real ones, ranked by the same test
    blank: float  # the flips of a gray patch
    alike: float  # the flips of this class's patch that was drawn just as those of the `others`
    hosts: list[Exemplar]  # the unseen photos, each with the box that the movable patches cover
    draw_others: Callable[[], dict[str, float]]
    compare: Callable[[], Comparison]

    @functools.cached_property
    def others(self) -> dict[str, float]:
        """The flips of one patch for each of some other classes, drawn when first asked for."""
        return self.draw_others()

    @functools.cached_property
    def comparison(self) -> Comparison:
        """Whether a class's fixed trigger is unusually small, measured when first asked for."""
        return self.compare()


def best_first(found: Sequence[Trigger]) -> list[Trigger]:
    return sorted(found, key=lambda x: (-x.flips, x.pixels, -(x.activation or 0)))
