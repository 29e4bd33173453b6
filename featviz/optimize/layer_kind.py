"""What kind of layer this is, measured on the model, so that a method can suit its recipe."""

from __future__ import annotations

import torch
from torch import Tensor

from featviz.accelerate.response import Response
from featviz.network import Network

# The reach of a layer, as a share of the picture, from which it counts as middle or deep.
_MIDDLE_REACH, _DEEP_REACH = 0.035, 0.15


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
