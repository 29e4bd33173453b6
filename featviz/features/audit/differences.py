"""The data's side: whether a figure tells one class from the others, and which photos have it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.features.audit.measures import edges
from featviz.features.audit.properties import PROPERTIES

FALSE_ALARMS = 0.05  # the share of audits in which chance alone may pass one kind of test
_CUTS = 20  # that are tried between a class's photos
_LEAST_LEAD = 0.2  # of a class's photos, beyond twice the share of the others


@dataclass(frozen=True)
class Cut:
    """The photos at or above this value have a thing: these shares of a class and of the others."""

    value: float
    own: float
    others: float
    chance: float  # of so clear a cut, if the labels were shuffled

    @classmethod
    def best(cls, own: Tensor, others: Tensor) -> Cut:
        """Others count twice, since a thing that many of them have too is of little use."""
        from scipy.stats import hypergeom

        values = own.sort().values[torch.arange(_CUTS) * len(own) // _CUTS, None]
        having, elsewhere = (own >= values).sum(1), (others >= values).sum(1)
        best = int((having / len(own) - 2 * elsewhere / len(others)).argmax())
        count, also = int(having[best]), int(elsewhere[best])
        chance = hypergeom.sf(count - 1, len(own) + len(others), count + also, len(own))
        return cls(float(values[best]), count / len(own), also / len(others), _CUTS * chance)

    @property
    def lead(self) -> float:
        return self.own - 2 * self.others


def cuts_of(
    own: Mapping[str, Tensor], others: Mapping[str, Tensor], classes: int
) -> Iterator[tuple[int, Cut]]:
    """The properties that set a class apart, by their places in the table."""
    ways = {(x.figure, x.sign) for x in PROPERTIES if x.figure in own}
    cuts = {(name, sign): Cut.best(sign * own[name], sign * others[name]) for name, sign in ways}
    for place, one in enumerate(PROPERTIES):
        cut = cuts.get((one.figure, one.sign))
        if cut and cut.lead >= _LEAST_LEAD and cut.chance * len(ways) * classes < FALSE_ALARMS:
            yield place, cut


def separation(own: Tensor, others: Tensor) -> float:
    """How far a class's top tenth lies above the other photos, in their own deviations.

    It is about 1.3 where there is no difference. A few others may have the thing too.
    """
    middle, upper = others.quantile(torch.tensor([0.5, 0.84]).to(others))
    distance = own.quantile(0.9) - middle
    return float((distance / (upper - middle).maximum(distance.abs() / 30)).nan_to_num())


def least_of(own: Tensor, others: Tensor) -> float:
    """The value from which a photo of any class has a thing."""
    low, cut = others.median(), Cut.best(own, others)
    high = own[own >= (low + own.quantile(0.9)) / 2]
    half_way = (low + (high.median() if len(high) else own.max())) / 2
    # The best cut lies on a photo that has the thing, and weaker ones may lie just below it.
    return float(half_way.maximum(others.quantile(1 - max(cut.others, 0.01)).clamp(max=cut.value)))


def mark_in(pictures: Tensor, classes: int) -> Tensor:
    """The mean edges of these photos, where they agree more than chance would let any place."""
    found = edges(pictures)
    sureness = found.sum(0) / found.square().sum(0).sqrt().clamp(min=1e-9)
    least = -torch.special.ndtri(torch.tensor(FALSE_ALARMS / (2 * classes * sureness.numel())))
    return found.mean(0).where(sureness.abs() > least, 0)


def matches(pictures: Tensor, mark: Tensor) -> Tensor:
    return edges(pictures).flatten(1) @ mark.flatten()
