"""A look is a concept without a place: a colour cast or a blur that some of the photos have.

It moves every position a little, so no factorization of positions finds it. The photos are first
sorted into two groups by their pixels, and the look is how the layer's mean differs between those.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from featviz.features.concepts.responses import Responses
from featviz.objectives.mixture import Mixture

_FEWEST_PHOTOS = 40
_SMALLEST_GROUP = 7  # one photo in this many
_CLEAR_SPLIT = 0.85  # of the variance. Classes of 96 untouched flowers reach 0.80 to 0.84
_SEEN, _ALREADY_FOUND = 0.9, 0.9  # AUCs: of the layer on unseen photos, and of any part
_FOLDS, _RIDGE = 4, 0.02
_MOST_PIXELS, _MOST_BANDS, _MOST_ROWS = 4096, 8, 4096


def with_look(mixture: Mixture, pictures: Tensor, found: Responses) -> Mixture | None:
    """The mixture with a look that raises the score, if there is one that no part shows."""
    responses = found.values
    group = _two_groups(_appearance(pictures)) if len(responses) >= _FEWEST_PHOTOS else None
    if group is None:
        return None
    means = responses.mean(1)
    if _difference(means, group) @ found.gradients.sum((0, 1)) < 0:
        group = ~group
    presence = mixture.codes(responses).amax(1).T
    if any(_auc(part, group) >= _ALREADY_FOUND for part in presence):
        return None
    within = (responses - means[:, None]).flatten(0, 1)
    within = within[:: len(within) // _MOST_ROWS | 1].double().T.cov(correction=0)
    within = torch.atleast_2d(within)
    # Each group is dealt out evenly, so that every fold has some of both.
    folds, unseen = (
        torch.where(group, group.cumsum(0), (~group).cumsum(0)) % _FOLDS,
        means[:, 0] * 0,
    )
    for left_out in (folds == fold for fold in range(_FOLDS)):
        _, detector, threshold = _fitted(means[~left_out], group[~left_out], within)
        unseen[left_out] = means[left_out] @ detector - threshold
    if not unseen.isfinite().all() or _auc(unseen, group) < _SEEN:
        return None
    vector, detector, threshold = _fitted(means, group, within)
    vectors = torch.cat([mixture.vectors, vector[None]])
    return replace(mixture, vectors=vectors, detectors=detector[None], thresholds=threshold[None])


def _appearance(pictures: Tensor) -> Tensor:
    """Each picture's low, middle and high values of each band and hue, and how rough it is."""
    bands = pictures[:, :_MOST_BANDS].flatten(2)
    bands = bands[..., :: bands.shape[2] // _MOST_PIXELS | 1]
    planes = torch.cat([bands, bands - bands.roll(1, 1)], 1).sort(2).values
    levels = planes[..., [int(x * (planes.shape[2] - 1)) for x in (0.01, 0.5, 0.99)]].flatten(1)
    steps = [pictures.diff(n).flatten(1).abs().mean(1).nan_to_num().add(1e-4).log() for n in (1, 2)]
    return torch.cat([levels, torch.stack([steps[0], steps[1] - steps[0]], 1)], 1)


def _two_groups(appearances: Tensor) -> Tensor | None:
    """Each figure in turn splits the photos, and a discriminant of all figures refines that."""
    values = (appearances - appearances.mean(0)) / appearances.std(0).clamp(min=1e-6)
    moments = values.T @ values / len(values) + 0.1 * torch.eye(values.shape[1])
    smoother, splits = values @ torch.linalg.solve(moments, values.T), []
    for figure in values.T:
        clarity, group = _otsu(figure)
        for _ in range(3):
            clarity, group = _otsu(smoother @ group.float())
        splits.append((clarity, group))
    clarity, group = max(splits, key=lambda split: split[0])
    is_real = min(group.sum(), (~group).sum()) >= len(group) // _SMALLEST_GROUP
    return group if clarity >= _CLEAR_SPLIT and is_real else None


def _otsu(values: Tensor) -> tuple[float, Tensor]:
    """The share of the variance that the best cut explains, and which values lie above it."""
    count, rising = len(values), values.sort().values
    sizes = torch.arange(count // _SMALLEST_GROUP, count - count // _SMALLEST_GROUP + 1)
    sums = (rising - rising.mean()).cumsum(0)[sizes - 1]
    shares = (sums.square() / (sizes * (count - sizes)) / values.var(correction=0)).nan_to_num(0, 0)
    return float(shares.max()), values > rising[sizes[shares.argmax()] - 1]


def _difference(means: Tensor, group: Tensor) -> Tensor:
    return means[group].mean(0) - means[~group].mean(0)


def _fitted(means: Tensor, group: Tensor, within: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The look's vector, Fisher's discriminant for its code, and what that gives without it."""
    difference = _difference(means, group)
    spread = within + (means - group[:, None] * difference).double().T.cov()
    spread.diagonal().add_(_RIDGE * spread.diagonal().mean() + 1e-12)
    detector = torch.linalg.solve(spread, difference.double()).float()
    vector = difference / difference.norm()
    detector /= detector @ vector
    return vector, detector, means[~group].mean(0) @ detector


def _auc(values: Tensor, group: Tensor) -> float:
    return float(((values[group, None] - values[~group]).sign().mean() + 1) / 2)
