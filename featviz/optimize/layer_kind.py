"""What kind of layer this is, measured on the model, so that a method can suit its recipe.

A layer is `linear` if its gradient is the same on two fixed pictures, and `patches` if the model
starts by cutting the picture into patches. Any other is `shallow`, `middle` or `deep` by its reach,
and `deep` if it has no positions. In ResNet-18, conv1 is linear, layer1 shallow, layer2 and layer3
middle, and the rest deep.

More of a method's sections may lie on top: `flat` (or `pooled`, with patches) for a layer without
positions, `small` for a small input, `neuron` for an objective with one, `fixed` for a unit that is
tied to places, and `retry` for one that moved but didn't rise.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from featviz.accelerate.response import Response, response_under
from featviz.network import Network
from featviz.network.backward.held_factors import PRODUCTS, Factor, HeldFactors
from featviz.network.backward.receptive_field import moments
from featviz.network.backward.soft_gradient import Anatomy
from featviz.network.borrow import frozen

# The reach of a layer, as a share of the picture, from which it counts as middle or deep.
_MIDDLE_REACH, _DEEP_REACH = 0.035, 0.15

AnatomyOf = Callable[[tuple[str, ...]], Anatomy]  # from the names of some layers


def kind_of(net: Network, response: Response, anatomy_of: AnatomyOf) -> str:
    """One of `linear`, `patches`, `shallow`, `middle` and `deep`."""
    values, gradient = response.values, response.gradient
    if gradient.any() and (gradient[0] - gradient[1]).norm() <= 1e-5 * gradient[0].norm():
        return "linear"
    if net.probe.cut_into_patches:
        return "patches"
    if values.ndim == 2:
        return "deep"
    share = reach(gradient)
    if share >= _DEEP_REACH and reach(_without_gates(net, response, anatomy_of)) >= _DEEP_REACH:
        return "deep"
    return "shallow" if share < _MIDDLE_REACH else "middle"


def _without_gates(net: Network, response: Response, anatomy_of: AnatomyOf) -> Tensor:
    """Its gradient with the gates held. One that pools the whole picture would seem to see it."""
    if not net.probe.functions & PRODUCTS:
        return response.gradient
    factors = anatomy_of((response.layer.name,)).factors
    if not any(isinstance(x, Factor) and x.kind == "gate" for x in factors):
        return response.gradient
    held = HeldFactors(factors, {"gate": None})
    with frozen(list(net.module.parameters())):
        return response_under(net, response.layer, held).gradient


def reach(gradient: Tensor) -> float:
    """The spread of one neuron's gradient: its effective receptive field (Luo et al. 2016)."""
    weight = gradient.abs().nan_to_num(0, 0, 0).sum((0, 1))
    if not weight.any():
        return 0.0
    axes = zip(moments(weight), weight.shape, strict=True)
    return sum(deviation / length for (_, deviation), length in axes) / weight.ndim
