"""Factors that scale a signal, and how to keep the gradient out of them.

A network can raise a unit by turning such a factor up, which draws nothing. With the factor held,
the gradient must go through the signal. Attribution methods hold attention weights and LayerNorm's
denominator for the same reason (Ali et al. 2022). Products are told apart by their values on the
probe pictures, so it makes no difference how the model wrote them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from featviz.network.backward.rules import Call, Rule, hooked, is_live
from featviz.network.backward.soft_bends import Bend, fitted_bend
from featviz.network.probing.products import as_product

PRODUCTS = {"mul", "imul", "multiply"}
_QUOTIENTS = {"div", "truediv", "itruediv", "divide", "true_divide"}
_MATRIX_PRODUCTS = {"matmul", "bmm", "einsum"}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm"}
_ATTENTIONS = {"scaled_dot_product_attention", "multi_head_attention_forward"}
SCALING_CALLS = frozenset(PRODUCTS | _QUOTIENTS | _MATRIX_PRODUCTS | _NORMS | _ATTENTIONS)


@dataclass(frozen=True)
class Factor:
    kind: Literal["gate", "norm", "attention"]
    side: int = 0  # which operand it is, unless one function makes it and applies it


def scales_a_signal(call: Call) -> bool:
    """Whether it may have a factor that depends on the picture."""
    return call.name in _NORMS or call.name in _ATTENTIONS or len(_signals(call)) == 2


def factor_in(call: Call) -> Factor | Bend | None:
    """What scales the signal in this call. A gate that is a function of its signal is a bend."""
    if call.name in _NORMS:
        uses_memory = call.name == "instance_norm" and not call.argument(5, "use_input_stats", True)
        return None if uses_memory else Factor("norm")
    if call.name in _ATTENTIONS:
        return Factor("attention")
    if call.name in _MATRIX_PRODUCTS:
        return _attention_weights(call)
    operands = [x.detach() for x in _signals(call)]
    if any(x.is_complex() or not x.numel() for x in operands):
        return None
    for side in (1, 0):
        factor, signal = _unexpanded(operands[side]), operands[1 - side]
        if torch.broadcast_shapes(factor.shape, signal.shape) != signal.shape:
            continue
        is_shared = factor.numel() < _unexpanded(signal).numel()
        if call.name in _QUOTIENTS:
            is_norm = side == 1 and is_shared and _normalizes(1 / factor, signal)
            return Factor("norm", side) if is_norm else None
        if is_shared:
            return Factor("norm" if _normalizes(factor, signal) else "gate", side)
        if bend := fitted_bend(factor, signal, side):
            return bend
        if _is_share(factor) and not _is_share(signal):
            return Factor("gate", side)
    return None


class HeldFactors(Rule):
    """For one pass. `factors` has an entry for each call that `scales_a_signal`, in their order.

    `passed` has the share of the gradient that still enters each kind of factor. With None, none
    does, and the way back through a gate isn't even computed.
    """

    calls = SCALING_CALLS

    def __init__(
        self,
        factors: Sequence[Factor | Bend | None],
        passed: Mapping[str, Tensor | None],
        bend_width: float = 0,
    ) -> None:
        self._factors, self._passed, self._bend_width = itertools.cycle(factors), passed, bend_width

    def at_call(self, call: Call) -> Any:
        factor = next(self._factors, None) if scales_a_signal(call) else None
        if isinstance(factor, Bend) and call.name in PRODUCTS and len(call.args) == 2:
            return factor.widened(call, self._bend_width)
        if not isinstance(factor, Factor) or factor.kind not in self._passed:
            return call.run()
        share = self._passed[factor.kind]
        if share is None and call.name in PRODUCTS and len(call.args) == 2:
            signal, held = call.args[1 - factor.side], call.args[factor.side].detach()
            if factor.side or not call.is_in_place:
                return call.function(signal, held)
        if share is None:
            share = torch.zeros(())
        if call.name in _NORMS:
            return _with_held_deviation(call, share)
        if call.name in _ATTENTIONS:
            queries, keys = (hooked(x, share.mul) for x in call.args[:2])
            return call.function(queries, keys, *call.args[2:], **call.kwargs)
        _signals(call)[factor.side].register_hook(share.mul)
        return call.run()


def _signals(call: Call) -> list[Tensor]:
    is_listed = call.name == "einsum" and isinstance(call.args[-1], list | tuple)
    given = call.args[-1] if is_listed else call.args
    return [x for x in (*given, call.kwargs.get("other")) if is_live(x)]


def _unexpanded(values: Tensor) -> Tensor:
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def _is_share(values: Tensor) -> bool:
    return not values.is_complex() and bool(((values >= 0) & (values <= 1)).all())


def _normalizes(factor: Tensor, signal: Tensor) -> bool:
    """Whether the values that share one factor come out with a mean square of about 1."""
    squares = (signal * factor).float().square().sum_to_size(factor.shape)
    means = squares * factor.numel() / signal.numel()
    return bool(((means > 0.25) & (means < 1.05)).float().mean() > 0.9)


def _attention_weights(call: Call) -> Factor | None:
    """The operand whose shares add up to 1 along the axis that is summed over."""
    product = as_product(call.name, call.args, call.kwargs)
    if product is None or len(product.operands) != 2:
        return None
    for side, operand in enumerate(product.operands):
        axes, weights = product.summed(side), operand.detach()
        if axes and _is_share(weights) and (weights.sum(axes) - 1).abs().max() < 0.02:
            return Factor("attention", side)
    return None


def _with_held_deviation(call: Call, share: Tensor) -> Tensor:
    """The norm's result, plus a zero whose gradient cancels that of the deviation."""
    inputs, result = call.args[0], call.run()
    if call.name in ("layer_norm", "rms_norm"):
        lengths = call.argument(1, "normalized_shape")
        groups = inputs.reshape(-1, math.prod(lengths))
    else:
        count = call.argument(1, "num_groups") if call.name == "group_norm" else inputs.shape[1]
        groups = inputs.reshape(len(inputs) * count, -1)
    groups, bias, epsilon = groups.float(), None, call.argument(3, "eps")
    if call.name != "rms_norm":
        groups = groups - groups.mean(1, keepdim=True)
        is_instance = call.name == "instance_norm"
        bias = call.argument(4 if is_instance else 3, "bias")
        epsilon = call.argument(7 if is_instance else 4, "eps", 1e-5)
    if bias is not None and call.name != "layer_norm":
        bias = bias.view(-1, *[1] * (inputs.ndim - 2))
    variance = groups.square().mean(1, keepdim=True) + (epsilon or torch.finfo(groups.dtype).eps)
    logarithm = variance.log() / 2
    zeros = ((1 - share) * (logarithm - logarithm.detach())).expand_as(groups)
    scaled = result.detach() if bias is None else result.detach() - bias
    return result + scaled * zeros.reshape(result.shape).to(result.dtype)
