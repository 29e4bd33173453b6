"""Split a sample of a layer's vectors into a few parts.

The sparse mixture of a signed layer can't recover parts that are all present at every position.
"""

from __future__ import annotations

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.objectives.mixture import Mixture

_MOST_ROWS, _MODE_ROWS = 4096, 512
_FLOOR = 0.1  # of the mean weight, so that what has no effect is still told from what has
_NMF_ROUNDS, _KMEANS_STARTS = 100, 3
# Of a code in each round of the sparse fit, as a share of a usual vector's length.
_COSTS = (0.1,) * 15 + (0.04,) * 10
_GOOD_FIT = 0.05  # of the variance is left
_CLEARLY_BETTER = 0.99  # so that rounding never decides between two equal fits
_OUTLIER = 0.98  # longer vectors than this quantile, such as a ViT's few huge tokens, count less
_UNUSED = 1e-4


def factorized(rows: Tensor, weights: Tensor, count: int) -> Mixture:
    """Up to `count` parts of these `(rows, channels)`, of which those with more weight count more.

    A layer that is never negative is split by NMF, as in CRAFT (Fel et al. 2023). A signed one is
    clustered by k-means, and the clusters are then fitted as a sparse mixture about a centre.
    """
    from sklearn.exceptions import ConvergenceWarning

    is_signed = bool(rows.min() < 0)
    rows, weights = _sampled(rows, weights)
    scale = rows.norm(dim=1).mean()
    rows, count = rows / scale, min(count, *rows.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the rounds are fixed, so runs repeat
        found = (_signed_parts if is_signed else _positive_parts)(rows, weights, count)
    use = found.codes(rows[None])[0].sum(0)
    return Mixture.of_parts(found.vectors[use > _UNUSED * use.max()], found.centre * scale)


def _sampled(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Priority sampling (Duffield et al. 2007), which rounding errors hardly ever change."""
    weights = weights / weights.mean().clamp(min=1e-30) + _FLOOR
    if len(rows) <= _MOST_ROWS:
        return rows, weights
    luck = 1 - torch.rand(len(rows), generator=torch.Generator().manual_seed(0))
    best = (weights / luck).topk(_MOST_ROWS + 1)
    kept = best.indices[:-1].sort().values
    weights = weights[kept].clamp(min=best.values[-1])
    return rows[kept], weights / weights.mean()


def _positive_parts(rows: Tensor, weights: Tensor, count: int) -> Mixture:
    from sklearn.decomposition import NMF

    model = NMF(count, init="nndsvda", max_iter=_NMF_ROUNDS, tol=0, random_state=0)
    parts = model.fit((rows * weights[:, None].sqrt()).numpy()).components_
    return Mixture.of_parts(F.normalize(torch.from_numpy(parts)), torch.zeros(rows.shape[1]))


def _signed_parts(rows: Tensor, weights: Tensor, count: int) -> Mixture:
    """The centre is fitted too, from zero and from the mode, unless zero itself fits as well."""
    lengths, mean = rows.norm(dim=1).clamp(min=1e-9), rows.mean(0)
    tamed = (lengths.quantile(_OUTLIER) / lengths).clamp(max=1).square()
    weights, spreads = weights * tamed, (rows - mean).norm(dim=1)
    usual = float(spreads.mean())

    def fitted(found: Mixture, weights: Tensor, *, with_centre: bool) -> Mixture:
        for cost in _COSTS:
            codes = found.codes(rows[None], cost * usual)[0]
            solved = _least_squares(F.pad(codes, (0, 1), value=with_centre), rows, weights)
            found = Mixture.of_parts(F.normalize(solved[:-1]), solved[-1])
        return found

    def loss(found: Mixture, cost: float) -> float:
        codes = found.codes(rows[None], cost * usual)
        each = found.residuals(rows[None], codes).square().sum(2) + 2 * cost * usual * codes.sum(2)
        return float(each[0] @ weights / (spreads.square() @ weights))

    start = _clusters(rows, weights, count, 0 * mean)
    plain = fitted(start, weights, with_centre=False)
    # A part that has little weight would be missed here, so all count alike at first.
    about_mode = fitted(_clusters(rows, tamed, count, _mode(rows)), tamed, with_centre=True)
    fits = [fitted(x, weights, with_centre=True) for x in (start, about_mode)]
    best = fits[loss(fits[1], _COSTS[-1]) < _CLEARLY_BETTER * loss(fits[0], _COSTS[-1])]
    return plain if loss(plain, 0) < min(_GOOD_FIT, 2 * loss(best, 0) + 1e-3) else best


def _mode(rows: Tensor) -> Tensor:
    """Where the rows lie most densely, as those of an empty background do."""
    some = rows[:: len(rows) // _MODE_ROWS | 1]
    near = torch.cdist(some, some).topk(len(some) // 16 + 1, largest=False)
    return some[near.indices[near.values.sum(1).argmin()]].mean(0)


def _clusters(rows: Tensor, weights: Tensor, count: int, centre: Tensor) -> Mixture:
    from sklearn.cluster import KMeans

    ways, weights = F.normalize(rows - centre), weights * (rows - centre).square().sum(1)
    model = KMeans(count, n_init=_KMEANS_STARTS, random_state=0)
    means = model.fit(ways.numpy(), sample_weight=weights.numpy()).cluster_centers_
    return Mixture.of_parts(F.normalize(torch.from_numpy(means)), centre)


def _least_squares(codes: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The vectors with which these codes give the rows best."""
    weighted = codes.T * weights
    moments = weighted.double() @ codes.double() + 1e-6 * torch.eye(len(weighted))
    return torch.linalg.solve(moments, (weighted @ rows).double()).float()
