"""A layer's responses to photos, with a unit's score and its gradient there."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import BACKWARD, FeatvizError, running
from featviz.network import Layer, Network
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.batching import Batching
from featviz.objectives import Unit
from featviz.objectives.scorer import read_layers, scores_of, scores_on
from featviz.objectives.switches import picture_positions
from featviz.objectives.terms import as_rows

_STEPS = 8


@dataclass(frozen=True)
class Responses:
    """All on the CPU. Without a unit, the gradients are empty and the scores are zero."""

    values: Tensor  # (photos, positions, channels)
    gradients: Tensor  # of the same shape
    scores: Tensor
    grid: tuple[int, ...]  # the shape of the positions

    @classmethod
    def of(
        cls, net: Network, layer: Layer, unit: Unit | None, pictures: Tensor, batching: Batching
    ) -> Responses:
        def read(batch: Tensor) -> Responses:
            inputs = net.normalize(batch)
            if unit is None:
                return _untraced(net, layer, inputs)
            return differentiating(net, lambda: _traced(net, layer, unit, inputs))

        if unit is not None and not all(x.batched for x in (layer, *read_layers(net, [unit]))):
            batching = Batching(1)
        return cls.joined(batching.map(read, pictures))

    @classmethod
    def joined(cls, parts: list[Responses]) -> Responses:
        if len({part.grid for part in parts}) > 1:
            raise FeatvizError(
                "this layer has other positions for each photo, so it can't be split.",
                "Choose an earlier one.",
            )
        tensors = zip(*((x.values, x.gradients, x.scores) for x in parts), strict=True)
        values, gradients, scores = map(torch.cat, tensors)
        return cls(values, gradients, scores, parts[0].grid)

    def only(self, rows: Tensor) -> Responses:
        return Responses(self.values[rows], self.gradients[rows], self.scores[rows], self.grid)

    @property
    def finite(self) -> Tensor:
        """For each photo, whether all its numbers are."""
        return (self.values.sum((1, 2)) + self.gradients.sum((1, 2)) + self.scores).isfinite()


@torch.no_grad()
def _untraced(net: Network, layer: Layer, inputs: Tensor) -> Responses:
    found = net.reader.activations(inputs, [layer])[layer.name].cpu()
    rows = as_rows(found).float().contiguous()
    return Responses(rows, rows[:, :0], torch.zeros(len(rows)), tuple(found.shape[2:]))


@torch.enable_grad()
def _traced(net: Network, layer: Layer, unit: Unit, inputs: Tensor) -> Responses:
    reader, leaves = net.reader, []
    places = reader.places([layer], tuple(inputs.shape[2:])).get(layer.name)

    def tap(_layer: Layer, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    own = read_layers(net, [unit])
    reader.places(own, tuple(inputs.shape[2:]))  # which may take passes of its own
    with reader.tapping(layer, tap):
        scores = scores_of(unit, reader.activations(inputs, own))
    gradient = None
    if scores.requires_grad and leaves:
        with running(BACKWARD):
            (gradient,) = torch.autograd.grad(scores.sum(), leaves[-1], allow_unused=True)
    if gradient is None:
        raise FeatvizError(
            f"no gradient leads from '{unit.layer}' to '{layer.name}'.",
            "Split a layer on the way to it.",
        )
    assert layer.layout is not None
    count = len(reader.filled(inputs))
    maps = [layer.layout.arrange(x.detach(), count, places) for x in (leaves[-1], gradient)]
    values, gradients = (as_rows(x[: len(inputs)]).float().cpu().contiguous() for x in maps)
    return Responses(values, gradients, scores.detach().float().cpu(), tuple(maps[0].shape[2:]))


@torch.no_grad()
def score_when_filled(
    net: Network, layer: Layer, unit: Unit, picture: Tensor, vector: Tensor
) -> float:
    """The unit's score when each of the layer's positions holds this vector."""
    with _moved(net, layer, vector, 1):
        return float(scores_on(net, unit, picture[None]))


def evidence_in(net: Network, layer: Layer, unit: Unit, picture: Tensor, neutral: Tensor) -> Tensor:
    """What each position adds to the score, by integrated gradients (Sundararajan et al. 2017).

    Together they give the score less the one that the layer gives when it is all `neutral`.
    """
    copies, singly = picture.expand(_STEPS, *picture.shape), Batching(1)
    gradients = gradients_on_the_way(net, layer, unit, copies, neutral, singly)
    values = Responses.of(net, layer, None, picture[None], singly).values[0]
    return torch.linalg.vecdot(values - neutral, gradients.mean(0))


def gradients_on_the_way(
    net: Network,
    layer: Layer,
    unit: Unit,
    pictures: Tensor,
    neutral: Tensor,
    batching: Batching,
) -> Tensor:
    """The gradient for each picture at one point between its response and the neutral one.

    The pictures take turns at those points, so their mean is an integrated gradient.
    """
    found, steps = dict[int, Tensor](), min(_STEPS, len(pictures))
    for step in range(steps):
        with _moved(net, layer, neutral, (step + 0.5) / steps):
            moved = Responses.of(net, layer, unit, pictures[step::steps], batching)
        rows = range(step, len(pictures), steps)
        found |= dict(zip(rows, moved.gradients.nan_to_num(0, 0, 0), strict=True))
    return torch.stack([found[row] for row in range(len(pictures))])


def _moved(
    net: Network, layer: Layer, vector: Tensor, share: float
) -> AbstractContextManager[None]:
    """Within this, each of the layer's positions goes a share of the way to the vector."""

    def move(_layer: Layer, output: Tensor) -> Tensor:
        assert layer.layout is not None
        moved = output.detach().clone()
        picture_positions(layer.layout, layer.windows, moved).lerp_(vector.to(output), share)
        return moved

    return net.reader.tapping(layer, move)
