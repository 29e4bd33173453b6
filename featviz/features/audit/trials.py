"""The trial of a concept: cut it out of its photos, paste it on other classes', and measure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

from featviz.features.audit.flags import fixedness, repetition
from featviz.features.audit.record import Signs
from featviz.features.concepts.explanation import least_code
from featviz.features.concepts.splitting import FittedPhotos, Split
from featviz.features.concepts.targets import Target
from featviz.images.resampling import resize
from featviz.objectives.mixture import Detector, Mixture
from featviz.objectives.scorer import layers_named
from featviz.objectives.terms import as_rows
from featviz.scan.classes import Classes, leads
from featviz.scan.hosts import Hosts
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import class_scores
from featviz.scan.regions import Regions

_LEAST_SHARE, _MOST_TRIED = 0.02, 6  # of a class's parts
_DONORS, _FEWEST_DONORS = 12, 3
_TRACE = 0.5  # of the code from which a photo has a concept
_CUT = 0.25  # of a photo's strongest code
_USUAL = 0.95  # a detector rejects this share of the positions that lack its concept
_MOST_MISTAKEN = 0.25  # of a class's own places without a concept, that its detector may pass
_RIDGE, _RAMP = 1.0, 0.5
_SAME_THING = 0.7


@dataclass(frozen=True, eq=False)
class Background:
    """What the model makes of photos of all classes, from which concepts are told apart."""

    labels: Tensor
    photos: Hosts
    values: Tensor  # (photos, positions, channels), in the layer that is split
    scores: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, scan: PhotoScan, classes: Classes, layer: str, indices: Tensor, labels: Tensor
    ) -> Background:
        net, photos = scan.net, Hosts.of(scan.photos, indices)
        layers = layers_named(net, {layer, *classes.layers})

        def read(batch: Tensor) -> tuple[Tensor, Tensor]:
            found = net.reader.activations(net.normalize(batch), layers)
            return as_rows(found[layer]).float().cpu(), classes.scores(found)

        values, scores = zip(*scan.batching.map(read, photos.pictures), strict=True)
        return cls(labels, photos, torch.cat(values), torch.cat(scores))

    def other_than(self, number: int) -> Background:
        rows = (
            (self.labels != number)
            & self.values.sum((1, 2)).isfinite()
            & self.scores.isfinite().all(1)
        )
        return Background(
            self.labels[rows], self.photos[rows], self.values[rows], self.scores[rows]
        )


@dataclass(frozen=True, eq=False)
class Trial:
    number: int  # of the concept, in its class's mixture
    detector: Mixture | None  # None for a look, which has its own
    donors: Tensor  # the indices of the photos that it is cut from, the strongest first
    maps: Tensor  # (donors, rows, columns), as shares of each one's strongest code
    places: Tensor  # (donors, 2): where that is
    tint: Tensor  # (2, channels): the gain and the offset that give a photo a look
    signs: Signs
    covers: Sequence[int] = ()  # the class's other concepts that lie where this one does

    def pasted(self, donors: Tensor, hosts: Hosts) -> Tensor:
        """The hosts, each with the concept in the place that it has in one of the donors."""
        if self.detector is None:
            gain, offset = self.tint[..., None, None]
            return (hosts.pictures * gain + offset).clamp(0, 1)
        return hosts.pasted(donors, self.masks(donors.shape[2:]))

    def masks(self, space: Sequence[int]) -> Tensor:
        return resize(self.maps[:, None], space) > _CUT

    def tensors(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name).clone() for name in ("donors", "maps", "places", "tint")}
        *figures, centre = astuple(self.signs)
        own["signs"] = torch.tensor([*figures, *centre], dtype=torch.float64)
        own["numbers"] = torch.tensor([self.number, *self.covers])
        return own | (self.detector.tensors() if self.detector else {})

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Trial:
        (number, *covers), (is_look, *figures) = (tensors[x].tolist() for x in ("numbers", "signs"))
        signs = Signs(bool(is_look), *figures[:-2], tuple(figures[-2:]))  # type: ignore[arg-type,call-arg]
        parts = {name: tensors[name] for name in ("donors", "maps", "places", "tint")}
        detector = None if is_look else Mixture.from_tensors(tensors)
        return cls(number, detector, **parts, signs=signs, covers=covers)


class Cutter:
    """It cuts one class's concepts out of the photos that they were found in, and tries each."""

    def __init__(
        self,
        scan: PhotoScan,
        classes: Classes,
        target: Target,
        sample: FittedPhotos,
        split: Split,
        hosts: Background,
    ) -> None:
        assert target.number is not None
        self.scan, self.classes, self.sample, self.split = scan, classes, sample, split
        self.number, self.hosts = target.number, hosts.other_than(target.number)
        regions = Regions.of(scan.net, target.source, scan.photos.shape[1:])
        assert regions is not None
        self.regions, self.codes = regions, split.mixture.codes(sample.found.values)

    def __iter__(self) -> Iterator[Trial]:
        shares, parts = self.split.shares, self.split.mixture.parts
        important = [x for x in range(parts) if not x or shares[x] >= _LEAST_SHARE][:_MOST_TRIED]
        for number in (*important, *range(parts, len(shares))):
            if trial := self._tried(number, self._detector(number) if number < parts else None):
                yield trial

    def _detector(self, number: int) -> Mixture:
        """It tells the concept's places from other classes', and if need be from its own's."""
        codes, others = self.codes[..., number], self.hosts.values.flatten(0, 1)
        weights = (codes * (codes.amax(1, keepdim=True) >= least_code(codes.amax(1)))).square()
        typical = (weights.flatten() @ self.sample.found.values.flatten(0, 1)) / weights.sum()
        plain, own = _discriminant(typical, others), self._own_without(codes)
        takes_the_class = (plain.codes(own) > 0).double().mean() > _MOST_MISTAKEN
        return _discriminant(typical, torch.cat([others, own])) if takes_the_class else plain

    def _own_without(self, codes: Tensor) -> Tensor:
        """The class's own places that lack a concept.

        Whole photos are preferred, since one thing may be split over several concepts.
        """
        values, least = self.sample.found.values, least_code(codes.amax(1))
        lacking = codes.amax(1) < _TRACE * least
        if lacking.sum() >= _FEWEST_DONORS:
            return values[lacking].flatten(0, 1)
        return values[codes < _CUT * least]

    def _tried(self, number: int, detector: Mixture | None) -> Trial | None:
        """None if too few photos have it, beyond what the other classes have."""
        sample, hosts = self.sample, self.hosts
        mixture, column = (detector, 0) if detector else (self.split.mixture, number)
        codes, elsewhere = (
            mixture.codes(x)[..., column] for x in (sample.found.values, hosts.values)
        )
        presence = codes.amax(1).nan_to_num()
        least = least_code(presence)
        having = (presence >= least) & (presence > 0)
        if having.sum() < _FEWEST_DONORS or (detector is None and having.all()):
            return None
        rows = presence.argsort(descending=True, stable=True)[: min(int(having.sum()), _DONORS)]
        grids = (codes[rows] / presence[rows, None]).view(-1, 1, *sample.found.grid)
        donors, places = sample.pictures[rows], self.regions.peaks(grids)[:, 0, :2]
        tint = (
            torch.zeros(0) if detector else _tint(sample.pictures[~having], sample.pictures[having])
        )
        maps = self.regions.coarse(grids)[:, 0]
        trial = Trial(
            number, detector, sample.indices[rows], maps, places, tint, Signs(not detector)
        )
        before = hosts.scores[:_DONORS]
        pasted = trial.pasted(donors, hosts.photos[:_DONORS])
        after = class_scores(self.scan, self.classes, pasted)
        could_flip = leads(before, self.number) <= 0
        gap = sample.found.scores.mean() - self._margins(hosts.scores).mean()
        moved = (self._margins(after) - self._margins(before)).mean()
        flipped = could_flip & (leads(after, self.number) > 0)
        signs = replace(
            trial.signs,
            effect=float((moved / gap.abs()).nan_to_num(0, 0, 0)),
            flips=int(flipped.sum()) / max(int(could_flip.sum()), 1),
            own=float(having.double().mean()),
            elsewhere=float((elsewhere.amax(1) >= least).double().mean()),
        )
        if detector is None:
            return replace(trial, signs=signs)
        anywhere = torch.rand(places.shape, generator=torch.Generator().manual_seed(0))
        centre = (maps[..., None] * _cell_centres(maps.shape[1:])).sum((0, 1, 2)) / maps.sum()
        signs = replace(
            signs,
            area=float(trial.masks(donors.shape[2:]).double().mean()),
            repeats=repetition(donors, places),
            chance=repetition(donors, anywhere),
            fixed=fixedness(maps),
            centre=tuple(centre.tolist()),
        )
        return replace(trial, signs=signs, covers=self._covered(number, codes >= _CUT * least))

    def _margins(self, scores: Tensor) -> Tensor:
        own = scores[:, self.number]
        return own - (scores.sum(1) - own) / (scores.shape[1] - 1)

    def _covered(self, number: int, is_there: Tensor) -> list[int]:
        """The parts whose strongest places nearly all lie where this one is."""
        presence, peaks = self.codes[..., : self.split.mixture.parts].max(1)
        rows = presence.argsort(dim=0, descending=True, stable=True)[:_DONORS]
        shares = is_there[rows, peaks.gather(0, rows)].double().mean(0)
        return [
            x for x, share in enumerate(shares.tolist()) if x != number and share >= _SAME_THING
        ]


def _discriminant(typical: Tensor, usual: Tensor) -> Mixture:
    """Fisher's, between one typical response and the `usual` ones, `(count, channels)`."""
    usual = usual.double()
    spread = torch.atleast_2d(usual.T.cov())
    spread.diagonal().add_(_RIDGE * spread.diagonal().mean() + 1e-12)
    difference = typical - usual.mean(0)
    vector = difference / difference.norm()
    test = torch.linalg.solve(spread, vector)
    test /= test @ vector
    readings = (usual @ test).sort().values
    threshold = readings[int(_USUAL * (len(readings) - 1))]
    ramp = (_RAMP * (threshold - readings.median())).clamp(min=1e-3 * difference.norm())
    parts = vector[None], usual.mean(0), usual.mean(0), test[None], threshold[None], ramp
    return Detector(*(x.float() for x in parts))


def _cell_centres(shape: Sequence[int]) -> Tensor:
    lines = ((torch.arange(length) + 0.5) / length for length in shape)
    return torch.stack(torch.meshgrid(*lines, indexing="ij"), 2)


def _tint(plain: Tensor, tinted: Tensor) -> Tensor:
    """What gives each band of the plain photos the mean and the deviation of the tinted ones."""
    (spread, mean), (wanted_spread, wanted) = (
        torch.std_mean(x, (0, 2, 3)) for x in (plain, tinted)
    )
    gain = wanted_spread / spread.clamp(min=1e-6)
    return torch.stack([gain, wanted - gain * mean])
