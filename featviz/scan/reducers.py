"""Running statistics of some units, in memory that doesn't grow with the photos.

A reducer takes its old state, which is empty at first, and the readings of more photos. It returns
a new state and leaves the old one whole. States and readings hold tensors by name:

    scores   (photos, units)        entries  (photos, units, 6): score, place, class and index
    fired    (photos, units)        heat     (photos, units, height, width), perhaps 0×0
    classes  (photos,), -1 if none  layer    (photos, channels): every channel's mean
"""

from __future__ import annotations

import math
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

State = dict[str, Tensor]
States = dict[str, State]  # by reducer
BINS = 32
_MOST_PAIRS_IN_FLOAT64 = 1 << 24
_ROUNDING = 1e-6  # a channel that varies by less than this share of its size is constant
_FINEST_BIN = 20  # in bits under the largest magnitude
_SHUFFLE = 2_654_435_761, 2**31 - 1  # a multiplier and a prime, which put photos in a fixed order


def extremes(old: State, new: State, keep: int, sign: int) -> State:
    """The `keep` photos with the greatest `sign * score`. A tie goes to the earlier."""
    both = _candidates(old, new)
    keys = (-sign * both["entries"][..., 0]).nan_to_num(math.inf, math.inf, math.inf)
    return _taken(both, keys.argsort(dim=1, stable=True)[:, :keep])


def moments(old: State, new: State) -> State:
    """The count, mean, summed squares and firings of the finite scores, merged by Chan's rule."""
    values, finite = new["scores"], new["scores"].isfinite()
    before, mean, squares, fired = old.get("moments", values.new_zeros(4, values.shape[1]))
    count = finite.sum(0)
    own = values.where(finite, 0).sum(0) / count.clamp(min=1)
    share = count / (before + count).clamp(min=1)
    squares = squares + (values - own).where(finite, 0).square().sum(0)
    squares += (own - mean).square() * before * share
    fired = fired + (new["fired"] & finite).sum(0)
    return {"moments": torch.stack([before + count, mean + (own - mean) * share, squares, fired])}


def histogram(old: State, new: State) -> State:
    """Exact counts in bins that are a power of two wide, with one random photo of each bin.

    When a score falls outside them, the bins double, so old counts merge without error.
    """
    values, finite = new["scores"].T, new["scores"].T.isfinite()
    low, high = values.where(finite, math.inf).amin(1), values.where(finite, -math.inf).amax(1)
    low, high = low.minimum(old.get("low", low)), high.maximum(old.get("high", high))
    ends = torch.stack([low, high]).nan_to_num(0, 0, 0)
    needed = (ends.diff(dim=0)[0] / BINS).maximum(ends.abs().amax(0) / 2**_FINEST_BIN)
    width = needed.clamp(min=1e-60).log2().ceil().exp2()
    width = width.where((ends / width).floor().diff(dim=0)[0] < BINS, 2 * width)[:, None]
    first = (ends[0, :, None] / width).floor()

    def bins(scores: Tensor) -> Tensor:
        return ((scores / width).floor() - first).nan_to_num(0, 0, 0).clamp(0, BINS - 1).long()

    counts = torch.zeros(len(values), BINS, dtype=torch.long)
    counts.scatter_add_(1, bins(values), finite.long())
    if old:
        counts.scatter_add_(
            1, bins((old["first"] + torch.arange(BINS)) * old["width"]), old["counts"]
        )
    both = _candidates(old, new)
    scores, indices = both["entries"][..., 0], both["entries"][..., -1].long()
    total, never = scores.shape[1], torch.iinfo(torch.long).max
    ranks = shuffled(indices) * total + torch.arange(total)
    best = torch.full_like(counts, never)
    best.scatter_reduce_(1, bins(scores), ranks.where(scores.isfinite(), never), "amin")
    samples = _taken(both, best % total)
    samples["entries"][..., 0].masked_fill_(best == never, math.nan)
    return samples | {"low": low, "high": high, "width": width, "first": first, "counts": counts}


def shuffled(indices: Tensor) -> Tensor:
    """A rank for each photo. All units prefer the same ones, so few thumbnails are needed."""
    return (indices + 1) * _SHUFFLE[0] % _SHUFFLE[1]


def class_sums(old: State, new: State) -> State:
    """Each class's summed scores, and how many they are."""
    known = new["classes"] >= 0
    values, rows = new["scores"][known], new["classes"][known]
    classes = max(int(new["classes"].max()) + 1, len(old.get("sums", ())))
    found = {}
    for name, more in (("sums", values.nan_to_num(0, 0, 0)), ("counts", values.isfinite().int())):
        before = old.get(name, more[:0])
        found[name] = F.pad(before, (0, 0, 0, classes - len(before))).index_add(0, rows, more)
    return found


def products(old: State, left: Tensor, right: Tensor) -> State:
    """The sums for the correlations between two sets of channels, each `(samples, channels)`.

    They are taken about the first sample, so that no digits are lost. A channel that is ever NaN or
    infinite gets sums of NaN.
    """
    origins = {"origin0": old.get("origin0", left[0]), "origin1": old.get("origin1", right[0])}
    sides = [x.double() - origin for x, origin in zip((left, right), origins.values(), strict=True)]
    is_large = left.shape[1] * right.shape[1] > _MOST_PAIRS_IN_FLOAT64
    first, second = (x.float() if is_large else x for x in sides)
    sums = {"count": torch.tensor(len(left)), "products": first.T @ second}
    for side, values in enumerate(sides):
        sums |= {f"sums{side}": values.sum(0), f"squares{side}": values.square().sum(0)}
    if left.shape == right.shape:
        sums["diagonal"] = (sides[0] * sides[1]).sum(0)
    return {name: x.add_(old.get(name, 0)) for name, x in sums.items()} | origins


def spreads(state: State) -> list[Tensor]:
    """For both sides, the root of each channel's summed squared deviations. 0 if it is constant."""
    found = []
    for side in (0, 1):
        spread = (
            (state[f"squares{side}"] - state[f"sums{side}"].square() / state["count"]).abs().sqrt()
        )
        rounding = _ROUNDING * state[f"origin{side}"].abs() * state["count"].sqrt()
        found.append(spread.masked_fill(spread <= rounding, 0))
    return found


def correlations(state: State, *, diagonal: bool = False) -> Tensor:
    """`(left channels, right channels)`, with NaN where either is constant or not finite."""
    left, right = (x.reciprocal().where(x > 0, math.nan) for x in spreads(state))
    sums, means = state["sums0"], state["sums1"] / state["count"]
    if diagonal:
        return ((state["diagonal"] - sums * means) * left * right).clamp(-1, 1)
    table = state["products"]
    centred = table.addr(sums.to(table), means.to(table), alpha=-1)
    return centred.mul_(left[:, None].to(table)).mul_(right.to(table)).clamp_(-1, 1)


def chance_correlation(samples: int, rivals: int) -> float:
    """What the best of these many unrelated channels passes only once in 20 times (Fisher's z)."""
    deviations = NormalDist().inv_cdf(1 - 0.05 / max(rivals, 1))
    return math.tanh(deviations / math.sqrt(samples - 3)) if samples > 3 else 1.0


def _candidates(old: State, new: State) -> State:
    parts = {name: [new[name].transpose(0, 1)] for name in ("entries", "heat")}
    return {name: torch.cat([old[name], *x] if old else x, 1) for name, x in parts.items()}


def _taken(candidates: State, order: Tensor) -> State:
    rows = torch.arange(len(order))[:, None]
    return {name: values[rows, order] for name, values in candidates.items()}
