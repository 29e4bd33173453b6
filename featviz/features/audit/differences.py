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
    """How clearly one figure sets some of a class's photos apart from the other classes'."""

    least: float  # the value from which a photo of any class has the thing
    lead: float  # the share of the class beyond the best cut, less twice the share of the others
    chance: float  # of so clear a cut, if the labels were shuffled
    separation: float

    @classmethod
    def of(cls, own: Tensor, others: Tensor) -> Cut:
        from scipy.stats import hypergeom

        values = own.sort().values[torch.arange(_CUTS) * len(own) // _CUTS, None]
        having, elsewhere = (own >= values).sum(1), (others >= values).sum(1)
        lead, best = (having / len(own) - 2 * elsewhere / len(others)).max(0)
        count, also = int(having[best]), int(elsewhere[best])
        chance = hypergeom.sf(count - 1, len(own) + len(others), count + also, len(own))
        # Half-way to the photos that have it, but not among the usual photos of other classes.
        low = others.median()
        high = own[own >= ((low + own.quantile(0.9)) / 2).clamp(max=own.max())].median()
        rare = others.quantile(1 - max(also / len(others), 0.01)).minimum(values[best, 0])
        least = float(((low + high) / 2).maximum(rare))
        return cls(least, float(lead), _CUTS * chance, separation(own, others))


def cuts_of(
    own: Mapping[str, Tensor], others: Mapping[str, Tensor], classes: int
) -> Iterator[tuple[int, Cut]]:
    """The properties that set a class apart, by their places in the table."""
    ways = {(x.figure, x.sign) for x in PROPERTIES if x.figure in own}
    cuts = {(name, sign): Cut.of(sign * own[name], sign * others[name]) for name, sign in ways}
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


def mark_in(pictures: Tensor, classes: int) -> Tensor:
    """The mean edges of these photos, where they agree more than chance would let any place."""
    from scipy.stats import t as student

    spread, mean = torch.std_mean(edges(pictures), 0)
    least = student.isf(FALSE_ALARMS / (2 * classes * mean.numel()), len(pictures) - 1)
    return mean.where(mean.abs() * len(pictures) ** 0.5 > least * spread, 0)


def matches(pictures: Tensor, mark: Tensor) -> Tensor:
    return edges(pictures).flatten(1) @ mark.flatten()
