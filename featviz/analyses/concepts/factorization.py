"""Split a sample of a layer's vectors into a few parts."""

from __future__ import annotations

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.objectives.mixture import Mixture

_MOST_ROWS = 4096
_FLOOR = 0.1  # of the mean weight, so that what has no effect is still told from what has
_NMF_ROUNDS, _KMEANS_STARTS = 100, 3
_COSTS = (0.1,) * 12 + (0.03,) * 8  # of a code in each round, as a share of a usual vector's length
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
    from sklearn.cluster import KMeans

    lengths = rows.norm(dim=1).clamp(min=1e-9)
    weights = weights * (lengths.quantile(_OUTLIER) / lengths).clamp(max=1).square()
    clusters = KMeans(count, n_init=_KMEANS_STARTS, random_state=0)
    clusters.fit(F.normalize(rows).numpy(), sample_weight=(weights * lengths.square()).numpy())
    vectors, centre = torch.from_numpy(clusters.cluster_centers_), torch.zeros(rows.shape[1])
    for cost in _COSTS:
        found, usual = Mixture.of_parts(F.normalize(vectors), centre), (rows - centre).norm(dim=1)
        codes = found.codes(rows[None], cost * float(usual.mean()))[0]
        design = F.pad(codes, (0, 1), value=1).double()
        weighted = design.T * weights
        moments = weighted @ design + 1e-6 * torch.eye(count + 1)
        solved = torch.linalg.solve(moments, weighted @ rows.double()).float()
        vectors, centre = solved[:-1], solved[-1]
    return Mixture.of_parts(F.normalize(vectors), centre)
