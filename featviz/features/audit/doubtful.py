"""Which training labels are probably wrong.

A linear head is fitted anew to each block's pooled features, and asked about each photo as if it
had never seen that one. The late blocks of a model that has learned its wrong labels by heart agree
with those. So the heads are summed up to each depth in turn, and a depth counts by its evidence.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.features.audit.likeness import standardized

_RIDGE = 1.0  # as much as one photo weighs
_RIVALS = 16  # the likeliest other classes of a photo. The rest are left out
_CHANCE = 2.7  # twice the log-likelihood that clean labels gain once in 20 times
_FAR = 6  # times the way from the median to the lower quartile: 4 normal deviations
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class _Doubts:
    evidence: float  # twice the log-likelihood that is gained by allowing for wrong labels
    chances: Tensor  # for each photo, that its label is wrong
    rivals: Tensor  # and its likeliest other class


def doubtful_labels(blocks: Sequence[Tensor], labels: Tensor) -> list[tuple[int, int]]:
    """The rows of as many photos as seem to have a wrong label, each with its likelier class.

    The surest come first. A photo without a label has -1. It takes no part, and nor does one that
    is alone in its class.
    """
    _, numbers, sizes = labels.unique(return_inverse=True, return_counts=True)
    rows = ((labels >= 0) & (sizes[numbers] > 1)).nonzero()[:, 0]
    classes, numbers = labels[rows].unique(return_inverse=True)
    if len(classes) < 2:
        return []
    sums = list(itertools.accumulate(held_out_scores(x[rows], numbers) for x in blocks))
    depths = [_doubts(scores / count, numbers) for count, scores in enumerate(sums, 1)]
    depths = [x for x in depths if x.evidence > _CHANCE] or [_outliers(sums[-1], numbers)]
    weights = torch.tensor([x.evidence for x in depths]).double()
    chances = weights @ torch.stack([x.chances for x in depths]) / weights.sum()
    order = chances.argsort(descending=True, stable=True)[: round(float(chances.sum()))]
    rivals = classes[depths[int(weights.argmax())].rivals]
    return list(zip(rows[order].tolist(), rivals[order].tolist(), strict=True))


def held_out_scores(features: Tensor, labels: Tensor) -> Tensor:
    """`(photos, classes)`: each photo's scores from a ridge regression on all the other photos.

    That has a closed form in each photo's leverage on its own fit.
    """
    points = F.normalize(standardized(features, features))
    points -= points.mean(0)
    count, sizes = len(labels), labels.bincount()
    solved = torch.linalg.solve(points.T @ points + _RIDGE * torch.eye(points.shape[1]), points.T).T
    sums = torch.zeros(len(sizes), points.shape[1]).index_add_(0, labels, points)
    fitted = torch.addmm(sizes / count, solved, sums.T)
    leverages = (solved * points).sum(1, keepdim=True) + 1 / count
    return fitted.scatter_add_(1, labels[:, None], -leverages).div_(1 - leverages)


def _outliers(scores: Tensor, labels: Tensor) -> _Doubts:
    """The photos that lie deep in another class, and far from all the usual ones.

    Where classes lie far apart, no photo is between them to show how sharp the softmax is. A blunt
    one then explains wrong labels just as well, and `_doubts` finds no evidence.
    """
    best, rivals = scores.scatter(1, labels[:, None], -torch.inf).max(1)
    leads = scores.gather(1, labels[:, None])[:, 0] - best
    lower, usual = leads.quantile(torch.tensor([0.25, 0.5]))
    is_far = (leads < -usual / 2) & (leads < usual - _FAR * (usual - lower))
    return _Doubts(1, is_far.double(), rivals)


def _doubts(scores: Tensor, labels: Tensor) -> _Doubts:
    """A label is taken to follow a softmax of the scores, unless it was drawn at random.

    How sharp that softmax is, and how many were so drawn, is found by maximum likelihood.
    """
    from scipy.optimize import minimize

    shares = labels.bincount().double() / len(labels)
    others = scores.scatter(1, labels[:, None], -torch.inf)
    rivals = others.topk(min(_RIVALS, len(shares) - 1)).indices
    columns = torch.cat([labels[:, None], rivals], 1)
    gains, priors = scores.gather(1, columns) - shares[columns], shares[columns].log()

    def agreement(sharpness: float) -> Tensor:
        return (priors + math.exp(sharpness) * gains).softmax(1)[:, 0]

    def likelihoods(sharpness: float, drawn: float) -> Tensor:
        return (1 - drawn) * agreement(sharpness) + drawn * shares[labels] + _TINY

    def loss(values: np.ndarray) -> float:
        return -float(likelihoods(*values).log().mean())

    clean, noisy = (minimize(loss, [2, most / 4], bounds=[(-2, 6), (0, most)]) for most in (0, 0.6))
    sharpness, drawn = noisy.x
    chances = drawn * shares[labels] * (1 - agreement(sharpness)) / likelihoods(sharpness, drawn)
    return _Doubts(2 * len(labels) * float(clean.fun - noisy.fun), chances, rivals[:, 0])
