"""How much each channel of earlier layers adds to a unit, by its activation times its gradient."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from featviz.errors import BACKWARD, running
from featviz.network import Layer, Network
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.batching import Batching
from featviz.objectives import Unit
from featviz.objectives.scorer import read_layers, scores_of
from featviz.objectives.terms import widened


def traced(
    net: Network,
    unit: Unit,
    layers: Sequence[Layer],
    pictures: Tensor,
    batching: Batching,
    read: Callable[[Trace], Sequence[Tensor]],
) -> list[Tensor]:
    """The mean over all pictures of each thing that `read` takes from a batch's trace."""

    def read_batch(batch: Tensor) -> Sequence[Tensor]:
        return differentiating(net, lambda: read(Trace(net, unit, layers, batch)))

    found = batching.map(read_batch, pictures)
    return [torch.stack(parts).sum(0) / len(pictures) for parts in zip(*found, strict=True)]


class Trace:
    """The outputs of some earlier layers on a unit's pictures, and its gradient at each.

    All its figures are sums over those pictures.
    """

    def __init__(self, net: Network, unit: Unit, layers: Sequence[Layer], pictures: Tensor) -> None:
        self._outputs = {layer.name: list[Tensor]() for layer in layers}
        order, own = list(net.probe.layers), read_layers(net, [unit])
        earliest = min(layers, key=lambda layer: order.index(layer.name))
        inputs = net.reader.inputs_for(own, pictures)  # which may try a pass, so it comes first

        def tap(layer: Layer, output: Tensor) -> Tensor:
            is_start = layer is earliest or not output.requires_grad
            self._outputs[layer.name].append(
                output.detach().requires_grad_() if is_start else output
            )
            return self._outputs[layer.name][-1].clone()

        with contextlib.ExitStack() as taps:
            for layer in layers:
                taps.enter_context(net.reader.tapping(layer, tap))
            total = scores_of(unit, net.reader.activations(inputs, own)).sum()
        self.score = total.detach().float().cpu()
        self._gradients = dict(zip(self._outputs, self._back(total, layers), strict=True))

    def reaches(self, layer: Layer) -> Tensor:
        """1 if the unit depends on this layer at all, else 0."""
        return torch.tensor(float(any(x is not None for x in self._gradients[layer.name])))

    def effects(self, layer: Layer) -> Tensor:
        """Activation × gradient for each channel."""
        return self._by_channel(layer, self._gradients[layer.name])

    def effects_through(self, layer: Layer, channel: int, earlier: Layer) -> Tensor:
        """The part of each earlier channel's effect that passes through this one."""
        pairs = zip(self._outputs[layer.name], self._gradients[layer.name], strict=True)
        parts = [
            _sums(layer, x * gradient)[channel] for x, gradient in pairs if gradient is not None
        ]
        return self._by_channel(earlier, self._back(torch.stack(parts).sum(), [earlier])[0])

    def _back(self, total: Tensor, layers: Sequence[Layer]) -> list[list[Tensor | None]]:
        outputs = [self._outputs[layer.name] for layer in layers]
        flat = list(itertools.chain(*outputs))
        found: Sequence[Tensor | None] = [None] * len(flat)
        if total.requires_grad and flat:
            with running(BACKWARD):
                found = torch.autograd.grad(total, flat, retain_graph=True, allow_unused=True)
        gradients = iter(found)
        return [[next(gradients) for _ in passes] for passes in outputs]

    def _by_channel(self, layer: Layer, gradients: list[Tensor | None]) -> Tensor:
        total = torch.zeros(layer.channels or 1)
        for output, gradient in zip(self._outputs[layer.name], gradients, strict=True):
            if gradient is not None:
                total += _sums(layer, output.detach() * gradient).float().cpu()
        return total


def _sums(layer: Layer, values: Tensor) -> Tensor:
    """For each channel. Special tokens count, since a class token carries the channel too."""
    assert layer.layout is not None
    axis = layer.layout.channel
    arranged = widened(values[..., None] if axis is None else values.movedim(axis, -1))[None]
    return arranged.sum(tuple(range(arranged.ndim - 1)))
