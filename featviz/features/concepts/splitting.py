"""Find one target's concepts, and measure the share of each by removing it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.features.concepts.factorization import factorized
from featviz.features.concepts.responses import Responses, score_when_filled
from featviz.features.concepts.targets import MOST_FITTED, Target
from featviz.network import Layer
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.mixture import Mixture
from featviz.objectives.removal import without
from featviz.objectives.scorer import scores_on
from featviz.scan.photo_scan import PhotoScan

_MOST_NUMBERS = 1 << 25  # of the fitted responses, which limits the photos of a large layer
_FEWEST_FITTED = 8
_REMOVED_ON = 16  # photos, for each concept
_NEAR_ZERO = 0.15  # of the mean score


class Unsplittable(FeatvizError):
    """One target has nothing to split, which says nothing against the others."""

    def __init__(self, target: Target, reason: str) -> None:
        super().__init__(f"{target.name} has no concepts: {reason}.")
        self.reason = reason


@dataclass(frozen=True, eq=False)
class Split:
    """One target's concepts, in the order of their mixture."""

    mixture: Mixture
    shares: Tensor  # of the score, that goes when each is removed
    checked: Tensor  # on how many photos that was measured
    expected: Tensor  # what gradients predict for the shares on those
    score: Tensor  # the mean on the fitted photos
    fit: Tensor  # the share of the layer's energy that the parts hold
    fitted: Tensor  # how many photos they were found in: the first of `indices`
    indices: Tensor
    presence: Tensor  # (photos, concepts): the strongest code
    peaks: Tensor  # of the same shape: the position that has it
    scores: Tensor  # of the fitted photos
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
    codes = mixture.codes(found.values)
    if target.scored is None:
        scores, figures = _in_energy(mixture, found, codes)
    else:
        scores, figures = found.scores, _by_removal(scan, target, sample, mixture, codes)
    if isinstance(count, int):
        order = figures[0].argsort(descending=True, stable=True)
        mixture = replace(mixture, vectors=mixture.vectors[order])
        codes, figures = codes[..., order], figures[:, order]
    read: list[tuple[Tensor, ...]] = [(sample.indices, *codes.max(1))]
    read += _presence(scan, target, mixture, others)
    indices, presence, peaks = (torch.cat(parts) for parts in zip(*read, strict=True))
    left = mixture.residuals(found.values, codes).square().sum()
    shares, checked, expected = (x.clone() for x in figures)
    return Split(
        mixture,
        shares,
        checked,
        expected,
        score=scores.mean(),
        fit=1 - left / (found.values - mixture.centre).square().sum(),
        fitted=torch.tensor(len(pictures)),
        indices=indices,
        presence=presence,
        peaks=peaks,
        scores=found.scores,
        grid=torch.tensor(found.grid),
        of_class=torch.tensor(of_class),
    )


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


def _presence(
    scan: PhotoScan, target: Target, mixture: Mixture, indices: Sequence[int]
) -> Iterator[tuple[Tensor, ...]]:
    photos = scan.photos.again(indices)
    while batch := dict(itertools.islice(photos, scan.batching.size)):
        pictures = torch.stack([*batch.values()])
        found = Responses.of(scan.net, target.source, None, pictures, scan.batching)
        usable = found.finite
        yield torch.tensor([*batch])[usable], *mixture.codes(found.values[usable]).max(1)


def _in_energy(mixture: Mixture, found: Responses, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Each photo's energy, and the figures of `_by_removal` for a layer's own concepts.

    A share is by how much the responses shrink when the concept is subtracted, which takes no pass.
    """
    centred = found.values - mixture.centre
    energies = centred.square().sum((1, 2))
    shares = (codes * (centred @ mixture.vectors.T)).sum((0, 1)) / energies.sum()
    return energies, torch.stack([shares, torch.full_like(shares, len(energies)), shares])


@torch.no_grad()
def _by_removal(
    scan: PhotoScan, target: Target, sample: FittedPhotos, mixture: Mixture, codes: Tensor
) -> Tensor:
    """`(3, concepts)`: each one's share, on how many photos, and what gradients predict there.

    Those photos span its predicted effects from least to most, so that a few stand for all.
    """
    found, scored, figures = sample.found, target.scored, []
    assert scored is not None
    total, count = len(codes), min(_REMOVED_ON, len(codes))
    ranks = (2 * torch.arange(count) + 1) * total // (2 * count)
    for index, effects in enumerate(mixture.effects(found.values, codes, found.gradients).T):
        rows = effects.argsort(stable=True)[ranks]
        term = ConceptCode(target.source.name, "", index, mixture)
        score = functools.partial(scores_on, without(scan.net, [term], scan.net.shape[1:]), scored)
        left = torch.cat(scan.batching.map(score, sample.pictures[rows])).cpu()
        rows, left = rows[left.isfinite()], left[left.isfinite()]
        lost, whole = (found.scores[rows] - left).sum(), found.scores[rows].abs().sum()
        figures.append([lost / whole, len(rows), effects[rows].sum() / whole] if whole else [0] * 3)
    return torch.tensor(figures, dtype=torch.float32).T
