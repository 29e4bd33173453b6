"""What kind of layer this is, measured on the model, so that a method can suit its recipe."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import BACKWARD, running
from featviz.network.faults import differentiating, no_gradient
from featviz.network.layer import Layer
from featviz.network.layout import at_position
from featviz.network.network import Network
from featviz.network.probe import probe_pictures
from featviz.network.rules import STAIRS, BackwardRules, StraightThrough

# The reach of a layer, as a share of the picture, from which it counts as middle or deep.
_MIDDLE_REACH, _DEEP_REACH = 0.035, 0.15


@dataclass(frozen=True)
class Response:
    layer: Layer
    values: Tensor  # the activations on the two probe pictures
    gradient: Tensor  # at the input, of a fixed mix of the channels at the central position
    straight_through: bool  # it has a gradient only if rounding is passed over


def measure_response(net: Network, layer: Layer) -> Response:
    """One forward and backward pass over the two probe pictures."""
    response = differentiating(net, lambda: _response(net, layer, None))
    if not response.gradient.any() and net.probe.functions & STAIRS:
        passed = _response(net, layer, StraightThrough())
        return passed if passed.gradient.any() else response
    return response


def _response(net: Network, layer: Layer, rule: StraightThrough | None) -> Response:
    inputs = net.normalize(probe_pictures(net.shape)).to(net.weight.device).requires_grad_()
    with BackwardRules(rule) if rule else contextlib.nullcontext():
        values = net.reader.activations(inputs, [layer])[layer.name]
    read = at_position(values)
    mix = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0)).to(read)
    gradient = None
    if read.requires_grad:
        with running(BACKWARD):
            (gradient,) = torch.autograd.grad(read, inputs, mix.expand_as(read), allow_unused=True)
    if gradient is None:
        raise no_gradient(net, layer)
    return Response(layer, values.detach().cpu().double(), gradient.cpu().double(), bool(rule))


def kind_of(net: Network, response: Response) -> str:
    """One of `linear`, `patches`, `shallow`, `middle` and `deep`."""
    values, gradient = response.values, response.gradient
    if gradient.any() and (gradient[0] - gradient[1]).norm() <= 1e-5 * gradient[0].norm():
        return "linear"
    if net.probe.cut_into_patches:
        return "patches"
    if values.ndim == 2:
        return "deep"
    share = reach(gradient)
    return "shallow" if share < _MIDDLE_REACH else "middle" if share < _DEEP_REACH else "deep"


def reach(gradient: Tensor) -> float:
    """The spread of one neuron's gradient: its effective receptive field (Luo et al. 2016)."""
    weight = gradient.abs().nan_to_num(0, 0, 0).sum((0, 1))
    if not weight.any():
        return 0.0
    spreads = []
    for axis, length in enumerate(weight.shape):
        along = weight.movedim(axis, 0).reshape(length, -1).sum(1) / weight.sum()
        places = torch.arange(length) / length
        spreads.append(float((along * (places - (along * places).sum()) ** 2).sum().sqrt()))
    return sum(spreads) / len(spreads)
