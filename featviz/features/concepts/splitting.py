"""Find one target's concepts, measure their shares, and check those by removal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.features.concepts.factorization import factorized
from featviz.features.concepts.responses import Responses, gradients_on_the_way, score_when_filled
from featviz.features.concepts.targets import MOST_FITTED, Target
from featviz.network import Layer
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.mixture import Mixture
from featviz.objectives.removal import without
from featviz.objectives.scorer import scores_on
from featviz.scan.photo_scan import PhotoScan

_MOST_NUMBERS = 1 << 25  # of the fitted responses, which limits the photos of a large layer
_FEWEST_FITTED = 8
_CHECKED_SHARE, _FEWEST_CHECKED, _MOST_CHECKED = 0.04, 4, 16  # of the photos, for each concept
_NEAR_ZERO = 0.15  # of the mean score
_SATURATED = 0.15  # of the score


class Unsplittable(FeatvizError):
    """One target has nothing to split, which says nothing against the others."""

    def __init__(self, target: Target, reason: str) -> None:
        super().__init__(f"{target.name} has no concepts: {reason}.")
        self.reason = reason


@dataclass(frozen=True, eq=False)
class Split:
    """One target's concepts, in the order of their mixture."""

    mixture: Mixture
    shares: Tensor
    score: Tensor  # the mean on the fitted photos, of which the shares are shares
    fit: Tensor  # the share of the layer's energy that the parts hold
    fitted: Tensor  # how many photos they were found in: the first of `indices`
    indices: Tensor
    presence: Tensor  # (photos, concepts): the strongest code
    peaks: Tensor  # of the same shape: the position that has it
    scores: Tensor  # of the fitted photos
    checks: Tensor  # (concepts, 3): photos, the concept's share on those, and what removal takes
    grid: Tensor  # the shape of the layer's positions
    of_class: Tensor  # whether the photos are those of the target's class

    def tensors(self) -> dict[str, Tensor]:
        own = {x.name: getattr(self, x.name) for x in fields(self)[1:]}
        return own | self.mixture.tensors()

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Split:
        return cls(Mixture.from_tensors(tensors), *(tensors[x.name] for x in fields(cls)[1:]))

    @property
    def unexplained(self) -> float:
        """The shares and this add up to 1, or to -1 where the score is negative."""
        return math.copysign(1, self.score) - float(self.shares.double().sum())


@dataclass(frozen=True, eq=False)
class FittedPhotos:
    """The photos in which a target's concepts are found."""

    indices: Tensor
    pictures: Tensor
    found: Responses

    @classmethod
    def of(cls, scan: PhotoScan, target: Target, indices: Sequence[int]) -> FittedPhotos:
        """Without those on which the model isn't finite."""
        pictures = scan.photos.pictures(indices)
        found = Responses.of(scan.net, target.source, target.scored, pictures, scan.batching)
        if not (usable := found.finite).all():
            found, pictures = found.only(usable), pictures[usable]
        return cls(torch.tensor(indices)[usable], pictures, found)


def most_fitted(layer: Layer) -> int:
    """How many photos a sample may have."""
    return min(max(_MOST_NUMBERS // math.prod(layer.shape), _FEWEST_FITTED), MOST_FITTED)


def split(
    scan: PhotoScan, target: Target, photos: tuple[list[int], bool], count: int | Mixture
) -> Split:
    """`photos` are the target's, as `TargetPhotos` gives them. A mixture is taken as it is."""
    indices, of_class = photos
    most = max(most_fitted(target.source), count if isinstance(count, int) else 0)
    return split_sample(
        scan, target, FittedPhotos.of(scan, target, indices[:most]), count, indices[most:], of_class
    )


def split_sample(
    scan: PhotoScan,
    target: Target,
    sample: FittedPhotos,
    count: int | Mixture,
    others: Sequence[int] = (),
    of_class: bool = True,
) -> Split:
    """The concepts are found in the sample, and then read on the `others` of the photos too."""
    pictures, found = sample.pictures, sample.found
    _refuse_if_empty(target, found)
    mixture = _mixture(scan, target, found, pictures, count) if isinstance(count, int) else count
    plain, found = found, _unsaturated(scan, target, found, pictures, mixture.neutral)
    if isinstance(count, int):
        mixture = _ranked(mixture, found)
    codes = mixture.codes(found.values)
    effects, total = _effects(mixture, found, codes)
    read: list[tuple[Tensor, ...]] = [(sample.indices, *codes.max(1))]
    read += _presence(scan, target, mixture, others)
    checked = min(
        max(int(_CHECKED_SHARE * (len(pictures) + len(others))), _FEWEST_CHECKED), _MOST_CHECKED
    )
    checks = [
        _checked(scan, target, mixture, x, pictures, found.scores, effects[:, x], checked)
        for x in range(len(mixture.vectors))
    ]
    shares = effects.sum(0) / total.sum().abs()
    if found is not plain:  # integrated gradients hold for the mean, and not for a few photos
        checks = [[n, float(x), lost] for (n, _, lost), x in zip(checks, shares, strict=True)]
    left = mixture.residuals(found.values, codes).square().sum()
    return Split(
        mixture,
        shares,
        total.mean(),
        1 - left / (found.values - mixture.centre).square().sum(),
        torch.tensor(len(pictures)),
        *(torch.cat(parts) for parts in zip(*read, strict=True)),
        scores=found.scores,
        checks=torch.tensor(checks),
        grid=torch.tensor(found.grid),
        of_class=torch.tensor(of_class),
    )  # type: ignore[misc]


def _refuse_if_empty(target: Target, found: Responses) -> None:
    fault = None
    if not len(found.values):
        fault = f"it or '{target.source.name}' is NaN or infinite on every photo"
    elif not found.values.flatten(0, 1).diff(dim=0).any():
        fault = f"'{target.source.name}' responds the same everywhere in these photos"
    elif target.scored and not found.scores.sum():
        fault = "its score on these photos is zero"
    elif target.scored and not found.gradients.any():
        fault = f"the positions of '{target.source.name}' don't move it, so split an earlier layer"
    if fault:
        raise Unsplittable(target, fault)


def _mixture(
    scan: PhotoScan, target: Target, found: Responses, pictures: Tensor, count: int
) -> Mixture:
    rows = found.values.flatten(0, 1)
    mean, weights = rows.mean(0), torch.ones(len(rows))
    if target.scored:
        weights = torch.linalg.vecdot(rows - mean, found.gradients.flatten(0, 1)).abs()
    mixture = factorized(rows, weights, count)
    neutral = _neutral(scan, target, found, pictures[0], mixture.centre) if target.scored else mean
    return replace(mixture, neutral=neutral)


def _unsaturated(
    scan: PhotoScan, target: Target, found: Responses, pictures: Tensor, neutral: Tensor
) -> Responses:
    """Where the plain gradient accounts for little of the score, integrated ones take its place.

    That takes another pass. Attention needs it, since a token's gradient vanishes once others
    say the same.
    """
    if target.scored is None:
        return found
    accounted = torch.linalg.vecdot(found.values - neutral, found.gradients).sum()
    if accounted / found.scores.sum() >= _SATURATED:
        return found
    parts = scan.net, target.source, target.scored, pictures, neutral, scan.batching
    return replace(found, gradients=gradients_on_the_way(*parts))


def _ranked(mixture: Mixture, found: Responses) -> Mixture:
    """With its parts in the order of their shares."""
    sums = _effects(mixture, found, mixture.codes(found.values))[0].sum(0)
    order = sums[: mixture.parts].argsort(descending=True, stable=True).tolist()
    return replace(mixture, vectors=mixture.vectors[[*order, *range(mixture.parts, len(sums))]])


def _neutral(
    scan: PhotoScan, target: Target, found: Responses, picture: Tensor, centre: Tensor
) -> Tensor:
    """A response that says nothing for the target or against it, and is as usual as can be.

    In a middle layer that is the mean, and zero is something that the next layer has never seen.
    Just before a linear head, the mean has all of the score, and zero is neutral.
    """
    assert target.scored is not None
    mean, tried = found.values.mean((0, 1)), []
    for vector in (centre.lerp(mean, share) for share in (1, 0.75, 0.5, 0.25, 0)):
        score = abs(score_when_filled(scan.net, target.source, target.scored, picture, vector))
        if score <= _NEAR_ZERO * found.scores.mean().abs():
            return vector
        tried.append((score if math.isfinite(score) else math.inf, vector))
    return min(tried, key=lambda pair: pair[0])[1]


def _effects(mixture: Mixture, found: Responses, codes: Tensor) -> tuple[Tensor, Tensor]:
    """For each photo, what each concept adds to its score or its energy, and that whole."""
    if found.gradients.numel():
        return mixture.effects(found.values, codes, found.gradients), found.scores
    centred = found.values - mixture.centre
    return (codes * (centred @ mixture.vectors.T)).sum(1), centred.square().sum((1, 2))


def _presence(
    scan: PhotoScan, target: Target, mixture: Mixture, indices: Sequence[int]
) -> Iterator[tuple[Tensor, ...]]:
    photos = scan.photos.again(indices)
    while batch := dict(itertools.islice(photos, scan.batching.size)):
        pictures = torch.stack([*batch.values()])
        found = Responses.of(scan.net, target.source, None, pictures, scan.batching)
        usable = found.finite
        yield torch.tensor([*batch])[usable], *mixture.codes(found.values[usable]).max(1)


@torch.no_grad()
def _checked(
    scan: PhotoScan,
    target: Target,
    mixture: Mixture,
    index: int,
    pictures: Tensor,
    scores: Tensor,
    effects: Tensor,
    count: int,
) -> list[float]:
    """Really remove a concept, on a few photos that span its effects from least to most."""
    if target.scored is None:
        return [0, math.nan, math.nan]
    count = min(count, len(effects))
    rows = effects.argsort(stable=True)[(2 * torch.arange(count) + 1) * len(effects) // (2 * count)]
    term = ConceptCode(target.source.name, "", index, mixture)
    edited = without(scan.net, [term], scan.net.shape[1:])
    scored = target.scored
    left = scan.batching.map(lambda x: scores_on(edited, scored, x).cpu(), pictures[rows])
    lost, usual = (scores[rows] - torch.cat(left)).mean(), scores.mean().abs()
    return [count, float(effects[rows].mean() / usual), float(lost / usual)]
