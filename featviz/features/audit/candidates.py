"""What a class's photos have that may be a shortcut, each with a first try on a few photos."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from featviz.features.audit.detectors import (
    local_detector,
    photo_wide_detector,
    sameness,
    strongest_reading,
)
from featviz.features.audit.differences import Cut, matches, separation
from featviz.features.audit.files import headers
from featviz.features.audit.measures import LEVEL, measured, outwards
from featviz.features.audit.properties import MARK, PROPERTIES, Property
from featviz.features.audit.scope import Scope
from featviz.features.audit.seen import Seen
from featviz.features.audit.transfers import Donors
from featviz.features.concepts.explanation import least_code
from featviz.features.concepts.splitting import FittedPhotos, Split
from featviz.images.resampling import resize
from featviz.objectives.mixture import Mixture
from featviz.scan.hosts import Hosts
from featviz.scan.reducers import State

DONORS, _FEWEST_DONORS = 24, 3
_TRIED_ON = 12  # photos of other classes
_MOST_PARTS, _SMALLEST_COVER = 6, 0.02
_MOST_MISTAKEN = 0.25  # of a class's own places without a part, that its detector may pass


@dataclass(frozen=True, eq=False)
class Candidate:
    """A part of the photos, which is cut from one of the class's concepts, or else a property."""

    target: int  # the number of its class
    is_part: bool
    number: int  # of its concept, or its place among the properties
    mark: Tensor  # the class's edges in fixed places, if the property is that, and else empty
    mixture: Mixture  # whose one unit it is
    effect: float = 0  # of giving it, as a share of the way from other photos to its class's
    density: float = 0  # of a part: its effect, over the share of a photo's middle that it hides
    separation: float = 0
    sameness: float = 1  # of a part: how much more it is like itself than like anything elsewhere
    misfit: float = math.inf  # of a property: under 1 if it makes other photos more like its donors

    @property
    def name(self) -> str:
        """Among those of one audit."""
        return f"{self.target}.{'part' if self.is_part else 'property'}.{self.number}"

    @property
    def row(self) -> Property | None:
        """Its own, in the table of properties."""
        return None if self.is_part else PROPERTIES[self.number]

    @property
    def words(self) -> str | None:
        """A part has none."""
        return self.row.name if self.row else None

    def tensors(self) -> State:
        figures: list[float] = [self.target, self.is_part, self.number, self.effect]
        figures += self.density, self.separation, self.sameness, self.misfit
        own = {"figures": torch.tensor(figures, dtype=torch.float64), "mark": self.mark.clone()}
        return own | self.mixture.tensors()

    @classmethod
    def from_tensors(cls, tensors: State) -> Candidate:
        target, is_part, number, *figures = tensors["figures"].tolist()
        own = tensors["mark"], Mixture.from_tensors(tensors)
        return cls(int(target), bool(is_part), int(number), *own, *figures)

    def presence(self, pictures: Tensor, values: Tensor) -> Tensor | None:
        """How much of it each picture has. None if only a file can tell."""
        if self.row is None:
            return strongest_reading(self.mixture, values).cpu()
        figures = {MARK: matches(pictures, self.mark)} if len(self.mark) else measured(pictures)
        found = figures.get(self.row.figure)
        return None if found is None else self.row.sign * found

    def maps(self, scope: Scope, donors: Seen) -> Tensor:
        """Where a part lies in each donor, as shares of its strongest code there."""
        assert scope.regions is not None
        codes = self.mixture.codes(donors.values)[..., 0]
        shares = (codes / codes.amax(1, keepdim=True)).nan_to_num()
        return resize(
            scope.regions.coarse(shares.view(-1, 1, *donors.grid)), scope.scan.net.shape[1:]
        )


def masks_of(maps: Tensor) -> Tensor:
    """A part is cut out where it has half of its strength, so that little else comes with it."""
    return (maps > 0.5 * maps.amax((2, 3), keepdim=True)).float()


def donors_of(scope: Scope, donors: Hosts, usual: Hosts, mark: Tensor) -> Donors:
    files = headers(scope.scan.photos, donors.indices.tolist())
    return Donors(donors.pictures, usual.pictures, files, mark)


@dataclass(frozen=True, eq=False)
class Search:
    """One class's candidates, from the photos in which its concepts were found."""

    scope: Scope
    number: int
    fitted: FittedPhotos
    others: Seen  # photos of the other classes

    def parts(self, split: Split) -> Iterator[Candidate]:
        fitted, hosts = self.fitted, self.others[:_TRIED_ON]
        photos, found = Hosts(fitted.indices, fitted.pictures), fitted.found
        own = Seen(photos, found.values, found.scores[:, None], found.grid)
        every = split.mixture.codes(own.values)
        for number in split.shares.argsort(descending=True, stable=True)[:_MOST_PARTS].tolist():
            detector = self._detector(every[..., number])
            presence, elsewhere = (
                strongest_reading(detector, x.values) for x in (own, self.others)
            )
            if (presence > 0).sum() < _FEWEST_DONORS:
                continue
            part = Candidate(self.number, True, number, torch.zeros(0), detector)
            donors = own[presence.topk(min(int((presence > 0).sum()), _TRIED_ON)).indices]
            masks = masks_of(part.maps(self.scope, donors))
            pasted = hosts.showing(self.scope, hosts.photos.pasted(donors.photos.pictures, masks))
            nearness = 1 - outwards(*masks.shape[2:])
            effect, cover = self._effect(hosts, pasted), (masks * nearness).mean() / nearness.mean()
            density = max(effect, 0) / max(float(cover), _SMALLEST_COVER)
            yield replace(
                part,
                effect=effect,
                density=density,
                separation=separation(presence, elsewhere),
                sameness=sameness(detector, donors.values, self.others.values),
            )

    def properties(
        self, cuts: Mapping[int, Cut], figures: Mapping[str, Tensor], mark: Tensor
    ) -> Iterator[Candidate]:
        """Of those that set the class apart, by their `cuts` in the fitted photos' `figures`.

        Each figure gets the explanation that fits best, and each transfer is tried once.
        """
        own, hosts = Hosts(self.fitted.indices, self.fitted.pictures), self.others[:_TRIED_ON]
        explanations: dict[tuple[str, int], list[int]] = {}
        for place in sorted(cuts, key=lambda x: (-cuts[x].lead, -cuts[x].separation)):
            if PROPERTIES[place].transfer:
                explanations.setdefault(PROPERTIES[place][:2], []).append(place)
        tried = set[object]()
        for (figure, sign), places in explanations.items():
            cut, own_mark = cuts[places[0]], mark if figure == MARK else torch.zeros(0)
            having = own[sign * figures[figure] >= cut.least][:DONORS]
            if len(having) < _FEWEST_DONORS or tried >= {PROPERTIES[x].transfer for x in places}:
                continue
            donors = donors_of(self.scope, having, self.others.photos, own_mark)
            given = {x: PROPERTIES[x].given(hosts.photos.pictures, donors) for x in places}
            misfit, place = min((donors.misfit(given[x]), x) for x in places)
            misfit /= max(donors.misfit(hosts.photos.pictures), 1e-9)
            if PROPERTIES[place].transfer not in tried:
                tried.add(PROPERTIES[place].transfer)
                after = hosts.showing(self.scope, given[place])
                one = Candidate(self.number, False, place, own_mark, self._unit(hosts, after))
                effect = self._effect(hosts, after)
                yield replace(one, effect=effect, separation=cut.separation, misfit=misfit)

    def _effect(self, before: Seen, after: Seen) -> float:
        whole = abs(float(self.fitted.found.scores.mean()) - self.others.margin(self.number))
        moved = torch.tensor(after.margin(self.number) - before.margin(self.number))
        return float((moved / whole).nan_to_num(0, 0, 0))

    def _unit(self, plain: Seen, after: Seen) -> Mixture:
        """A property that leaves most pixels as they are is taken out only where it lies."""
        changed = (after.photos.pictures - plain.photos.pictures).abs().amax(1) > LEVEL
        values = after.values.where(after.values.isfinite(), plain.values)
        if changed.float().mean() > 0.5:
            return photo_wide_detector(plain.values, values, self.others.values)
        weights = (values - plain.values).square().sum(2).square()
        own, others = self.fitted.found.values, self.others.values.flatten(0, 1)
        codes = local_detector(values, weights, others).codes(own)[..., 0]
        return _sparing(values, weights, others, own[codes <= least_code(codes.amax(1)) / 4])

    def _detector(self, codes: Tensor) -> Mixture:
        """It tells a concept's places from those that lack it."""
        values, others = self.fitted.found.values, self.others.values.flatten(0, 1)
        presence = codes.amax(1)
        least = least_code(presence)
        weights = codes.where(presence[:, None] >= least, 0).square()
        # Whole photos that lack it are preferred, since one thing may be several concepts.
        lacking = presence < least / 2
        own = (
            values[lacking].flatten(0, 1)
            if lacking.sum() >= _FEWEST_DONORS
            else values[codes < least / 4]
        )
        return _sparing(values, weights, others, own)


def _sparing(values: Tensor, weights: Tensor, others: Tensor, own: Tensor) -> Mixture:
    """A detector that rejects other classes' places, and if need be the class's `own` too."""
    plain = local_detector(values, weights, others)
    if (plain.codes(own) > 0).double().mean() > _MOST_MISTAKEN:
        return local_detector(values, weights, torch.cat([others, own]))
    return plain
