"""Fit a few words to each unit's activations, and test them on photos that were held out.

After Linear Explanations (Oikarinen and Weng 2024), a unit is a sparse sum of how much each word is
in a photo.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_WORDS, _BEST_PHOTOS, _FOLDS = 5, 6, 5
_SHUFFLES, _MAY_WIN = 99, 1  # so that chance gives any word at all to one unit in 50
_STEEPNESS = 2.0  # of the bend that flattens the words which a photo has less of than usual
_RIDGE = 0.05
_CHANCE = 1.645  # in standard errors: what one held-out correlation in 20 passes by luck
_LEAST_GAIN = 2.0  # in standard errors: what a word must explain of what the others leave
_UNITS_AT_ONCE = 256
_GROUPED = (6, 12)  # how many of a unit's best photos are searched for two groups
_DRAWS, _MAY_GROUP = 999, 5  # 5 in 1,000 for each of those, so chance makes one unit in 100 mixed
_SHARED = 0.25  # two groups that share more of their likeness than this show one thing


@dataclass(frozen=True)
class Fit:
    words: list[int]  # the best first
    correlations: list[float]  # of each with the unit
    weights: list[float]  # of their presence, in the sum
    correlation: float | None  # of such a sum with the unit, on photos that didn't choose it
    tested: int  # how many photos were held out, in turns
    clarity: float  # the mean cosine between its best photos
    mixed: bool  # they fall into two groups that have little in common


def presence(photos: Tensor, words: Tensor) -> Tensor:
    """How much of each word there is in each photo, `(photos, words)`, from their embeddings."""
    return _standardized(F.softplus(_standardized(photos @ words.T), _STEEPNESS))


def fit_words(photos: Tensor, words: Tensor, activations: Tensor) -> Iterator[Fit]:
    """For each column of `activations`, `(photos, units)`. No unit's fit depends on another's."""
    # Copies of a photo have one embedding. They count once, or they would confirm each other.
    copies = photos.unique(dim=0, return_inverse=True)[1].tolist()
    rows = sorted({copy: row for row, copy in enumerate(copies)}.values())
    photos, count = photos[rows], len(rows)
    features, groups = presence(photos, words) * _occurs(photos, words), _GroupTest(photos)
    for values in activations[rows].split(_UNITS_AT_ONCE, 1):
        values = values.nan_to_num(math.nan, math.nan, math.nan)
        values = values.where(values.isfinite(), values.nanmean(0)).nan_to_num()
        # The root keeps a unit's few strongest photos from choosing all its words.
        roots, exact = _standardized((values - values.amin(0)).sqrt()), _standardized(values)
        chance = _chance(features, roots)
        weights, own = _weights(features, roots, chance), features.T @ exact / count
        held_out = (_standardized(_predicted(features, roots, chance)) * exact).mean(0).tolist()
        mixed = groups.are_mixed(values).tolist()
        for unit, best in enumerate(values.topk(min(_BEST_PHOTOS, count), 0).indices.T):
            chosen = ((weights[:, unit] != 0) & (held_out[unit] > _CHANCE / count**0.5)).nonzero()[
                :, 0
            ]
            chosen = chosen[own[chosen, unit].argsort(descending=True)]
            yield Fit(
                words=chosen.tolist(),
                correlations=own[chosen, unit].tolist(),
                weights=weights[chosen, unit].tolist(),
                correlation=held_out[unit] if len(chosen) else None,
                tested=count,
                clarity=_mean_cosine(photos[best]),
                mixed=mixed[unit],
            )


class _GroupTest:
    """Whether a unit's best photos fall into two groups that have little in common.

    Both must be tighter than those of photos that are drawn at random, by a permutation test. So a
    unit that has nothing to do with the photos passes once in 100 at most, whatever they show.
    """

    def __init__(self, photos: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        draws = torch.rand(_DRAWS + 1, len(photos), generator=generator).argsort(1)
        self.photos, self.unrelated = photos, _mean_cosine(photos)
        self.order = draws[0]  # it breaks ties, or those would go to the first folder's photos
        self.by_chance = {
            size: _two_groups(photos[draws[1:, :size]])[0].topk(_MAY_GROUP).values[-1]
            for size in _GROUPED
            if size < len(photos)
        }

    def are_mixed(self, values: Tensor) -> Tensor:
        """For each column of `values`, `(photos, units)`."""
        ranked = self.order[values[self.order].argsort(dim=0, descending=True, stable=True)].T
        mixed = torch.zeros(len(ranked), dtype=torch.bool)
        for size, least in self.by_chance.items():
            within, between = _two_groups(self.photos[ranked[:, :size]])
            are_apart = between - self.unrelated < _SHARED * (within - self.unrelated)
            mixed |= (within > least) & are_apart
        return mixed


def _two_groups(sets: Tensor) -> tuple[Tensor, Tensor]:
    """Split each set of `(sets, photos, width)` along its first principal component.

    It gives the mean cosine within the looser of the two groups, and that between them.
    """
    cosines, centred = sets @ sets.mT, sets - sets.mean(1, keepdim=True)
    first = torch.linalg.eigh(centred @ centred.mT).eigenvectors[..., -1] > 0
    distinct = ~torch.eye(sets.shape[1], dtype=torch.bool)

    def mean(rows: Tensor, columns: Tensor) -> Tensor:
        pairs = rows[:, :, None] & columns[:, None] & distinct
        return cosines.where(pairs, math.nan).nanmean((1, 2)).nan_to_num(-1)  # one is no group

    return mean(first, first).minimum(mean(~first, ~first)), mean(first, ~first)


def _occurs(photos: Tensor, words: Tensor) -> Tensor:
    """Whether each word is among the best few of two photos.

    Even among flowers alone, some photos are more like a sandwich than others, which names nothing.
    """
    best = (photos @ words.T).topk(min(_MOST_WORDS, len(words)), 1).indices
    return best.flatten().bincount(minlength=len(words)) >= 2


def _chance(features: Tensor, values: Tensor) -> Tensor:
    """For each unit, the correlation that the luckiest word rarely passes on shuffled photos."""
    shuffles = torch.rand(_SHUFFLES, len(values), generator=torch.Generator().manual_seed(0))
    best = torch.stack([(features.T @ values[order]).amax(0) for order in shuffles.argsort(1)])
    return best.topk(_MAY_WIN + 1, 0).values[-1] / len(values) + 1e-6


def _weights(features: Tensor, values: Tensor, least: Tensor) -> Tensor:
    """`(words, units)`, by matching pursuit among the words that correlate more than `least`."""
    features, values = features - features.mean(0), (values - values.mean(0)).T
    is_allowed = values @ features / len(features) > least[:, None]
    left, chosen = values, torch.zeros(len(values), 0, dtype=torch.long)
    is_taken = chosen.bool()
    for _ in range(min(_MOST_WORDS, features.shape[1])):
        gains = (left @ features).where(is_allowed, -1e30).scatter(1, chosen, -math.inf)
        best = gains.max(1, keepdim=True)
        chosen = torch.cat([chosen, best.indices], 1)
        adds = best.values > _LEAST_GAIN * left.norm(dim=1, keepdim=True)
        is_taken = torch.cat([is_taken, adds], 1)
        taken = features.T[chosen] * is_taken[..., None]
        products = taken @ taken.mT + _RIDGE * len(features) * torch.eye(chosen.shape[1])
        weights = torch.linalg.solve(products, taken @ values[..., None])[..., 0].relu()
        left = values - (weights[:, None] @ taken)[:, 0]
    return torch.zeros(is_allowed.shape).scatter(1, chosen, weights).T


def _predicted(features: Tensor, values: Tensor, chance: Tensor) -> Tensor:
    """Each photo's values, from the words and weights that the photos of the other folds give."""
    folds, predicted = torch.arange(len(values)) % _FOLDS, torch.zeros_like(values)
    least = chance * math.sqrt(_FOLDS / (_FOLDS - 1))  # chance does more on fewer photos
    for is_held_out in (folds == fold for fold in range(_FOLDS)):
        weights = _weights(features[~is_held_out], values[~is_held_out], least)
        predicted[is_held_out] = features[is_held_out] @ weights
    return predicted.nan_to_num()


def _standardized(columns: Tensor) -> Tensor:
    """A constant column becomes zeros."""
    centred, varies = columns.double() - columns.double().mean(0), (columns != columns[:1]).any(0)
    return (centred / centred.square().mean(0).sqrt()).where(varies, 0).float()


def _mean_cosine(vectors: Tensor) -> float:
    count = len(vectors)
    return float((vectors.sum(0).square().sum() - count) / max(count * (count - 1), 1))
