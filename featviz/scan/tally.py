"""Running statistics of a layer's chosen channels, in memory that doesn't grow with the photos."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.objectives.terms import channel_means

_MOST_AXES = 3


@dataclass(frozen=True)
class Exemplar:
    name: str
    index: int
    activation: float
    at: tuple[float, ...] | None  # where the unit fires most, as shares of the picture's axes


@dataclass(frozen=True)
class Exemplars:
    """A unit's strongest and weakest photos, and its mean activation over all of them."""

    layer: str
    channel: int
    strongest: list[Exemplar]
    weakest: list[Exemplar]
    count: int
    mean: float | None
    std: float | None


def readings(activations: Tensor) -> Tensor:
    """`(batch, channels, 4)`: the mean, then the place of the peak, with NaN for absent axes."""
    space = activations.shape[2:]
    found = torch.full((*activations.shape[:2], 1 + _MOST_AXES), math.nan, dtype=torch.float64)
    found[..., 0] = channel_means(activations).cpu()
    if math.prod(space) > 1 and len(space) <= _MOST_AXES:
        if activations.ndim == 4:  # several times faster than argmax
            peaks = torch.nn.functional.max_pool2d(activations, space, return_indices=True)[1]
        else:
            peaks = activations.flatten(2).argmax(2)
        peaks = peaks.reshape(activations.shape[:2]).cpu()
        for axis, length in enumerate(space):
            found[..., 1 + axis] = (peaks // math.prod(space[axis + 1 :]) % length + 0.5) / length
    return found


class Tally:
    """`state` holds all that is known, so saving it is a checkpoint."""

    def __init__(self, channels: Sequence[int], keep: int) -> None:
        self.channels, self.keep = list(channels), keep
        ranked = torch.zeros(len(channels), 0, 2 + _MOST_AXES, dtype=torch.float64)
        moments = torch.zeros(3, len(channels), dtype=torch.float64)  # count, mean, summed squares
        self.state = {"strongest": ranked, "weakest": ranked.clone(), "moments": moments}

    def added(
        self, old: dict[str, Tensor], found: Tensor, indices: Sequence[int]
    ) -> dict[str, Tensor]:
        """The state after these photos' readings."""
        found = found[:, self.channels].transpose(0, 1)
        numbers = torch.tensor(indices, dtype=torch.float64).expand(len(found), -1)
        entries, state = torch.cat([found, numbers[..., None]], 2), {}
        for name, sign in (("strongest", -1), ("weakest", 1)):
            both = torch.cat([old[name], entries], 1)
            keys = (sign * both[..., 0]).nan_to_num(math.inf, math.inf, math.inf)
            order = keys.argsort(dim=1, stable=True)[:, : self.keep]  # a tie goes to the earlier
            state[name] = both.take_along_dim(order[..., None], 1)
        # Chan's rule for merging two groups' means and summed squares.
        values, finite = found[..., 0], found[..., 0].isfinite()
        (before, mean, squares), count = old["moments"], finite.sum(1)
        own = values.where(finite, 0).sum(1) / count.clamp(min=1)
        own_squares = (values - own[:, None]).where(finite, 0).square().sum(1)
        share = count / (before + count).clamp(min=1)
        squares = squares + own_squares + (own - mean).square() * before * share
        state["moments"] = torch.stack([before + count, mean + (own - mean) * share, squares])
        return state

    def results(self, layer: str, name_of: Callable[[int], str], placed: bool) -> list[Exemplars]:
        def listed(entries: Tensor) -> list[Exemplar]:
            return [
                Exemplar(
                    name_of(int(index)),
                    int(index),
                    value,
                    (placed and tuple(filter(math.isfinite, at))) or None,
                )
                for value, *at, index in entries.tolist()
                if math.isfinite(value)
            ]

        results = []
        for row, channel in enumerate(self.channels):
            count, mean, squares = self.state["moments"][:, row].tolist()
            ends = listed(self.state["strongest"][row]), listed(self.state["weakest"][row])
            summary = (mean, math.sqrt(squares / count)) if count else (None, None)
            results.append(Exemplars(layer, channel, *ends, int(count), *summary))
        return results
