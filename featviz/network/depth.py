"""What kind of layer this is, measured on the model, so that a method can suit its recipe."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.network.layout import at_position
from featviz.network.network import Network
from featviz.network.probe import Layer, probe_pictures

# The reach of a layer, as a share of the picture, from which it counts as middle or deep.
_MIDDLE_REACH, _DEEP_REACH = 0.035, 0.15


@dataclass(frozen=True)
class Response:
    layer: Layer
    values: Tensor  # the activations on the two probe pictures
    gradient: Tensor  # at the input, of a fixed mix of the channels at the central position


def measure_response(net: Network, layer: Layer) -> Response:
    """One forward and backward pass over the two probe pictures."""
    inputs = net.normalize(probe_pictures(net.shape)).to(net.weight.device).requires_grad_()
    values = net.reader.activations(inputs, [layer])[layer.name]
    read = at_position(values)
    mix = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0)).to(read)
    gradient = None
    if read.requires_grad:
        (gradient,) = torch.autograd.grad(read, inputs, mix.expand_as(read), allow_unused=True)
    if gradient is None:
        raise no_gradient(layer.name)
    return Response(layer, values.detach().cpu().double(), gradient.cpu().double())


def no_gradient(layer: str) -> FeatvizError:
    return FeatvizError(
        f"no gradient reaches the input from '{layer}'.",
        "Between them lies a detach(), a torch.no_grad() block or a step outside PyTorch.",
        "Take it out, or choose a layer before it.",
    )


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
