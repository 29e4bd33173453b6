"""Layers that keep some positions and drop others, with gradients that don't show which."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network.backward.rules import Call, Rule, hooked, with_gradient

_FAINT = 1e-6  # so that a window in which nothing fires shares its gradient evenly


class SoftPooling(Rule):
    """A max pool shares its gradient over each window, by the square of what is above zero there.

    The true gradient goes to the one winner, and jumps whenever another position wins.
    """

    calls = frozenset({"max_pool1d", "max_pool2d", "max_pool3d"})

    def at_call(self, call: Call) -> Any:
        inputs, axes = call.args[0], int(call.name[-2])
        kernel = _each_axis(call.argument(1, "kernel_size"), axes)
        fits = all(map(operator.le, kernel, inputs.shape[-axes:]))
        if not fits or max(_each_axis(call.argument(4, "dilation", 1), axes)) > 1:
            return call.run()  # no average pool has such windows
        average = functools.partial(
            getattr(F, f"avg_pool{axes}d"),
            kernel_size=kernel,
            stride=call.argument(2, "stride") or kernel,
            padding=call.argument(3, "padding", 0),
            ceil_mode=call.argument(5, "ceil_mode", False),
        )
        # The squares don't fit float16, and no kernel for three axes takes 16 bits.
        is_wider = inputs.dtype == torch.float16 or axes == 3
        weights = inputs.detach().to(torch.float32 if is_wider else inputs.dtype)
        weights = weights.clamp(min=_FAINT).square_().requires_grad_()
        means = average(weights)

        def gradient(arrived: Tensor) -> Tensor:
            shares = (arrived / means.detach()).nan_to_num(0, 0, 0)
            (spread,) = torch.autograd.grad(means, weights, shares, retain_graph=True)
            return spread.mul_(weights.detach()).to(arrived.dtype)

        return with_gradient(
            inputs, lambda own: call.function(own, *call.args[1:], **call.kwargs), gradient
        )


class NoGrid(Rule):
    """The gradient of a strided convolution's input loses the pattern that repeats with the stride.

    That pattern is the same wherever the kernel lands, so it says nothing about the picture.
    """

    calls = frozenset({"conv1d", "conv2d", "conv3d"})

    def at_call(self, call: Call) -> Any:
        inputs, axes = call.args[0], int(call.name[-2])
        strides = _each_axis(call.argument(3, "stride", 1), axes)
        lengths = zip(inputs.shape[-axes:], strides, strict=True)
        if max(strides) == 1 or inputs.ndim != axes + 2 or any(n < 4 * x for n, x in lengths):
            return call.run()
        own = hooked(inputs, lambda gradient: _without_grid(gradient, strides))
        return call.function(own, *call.args[1:], **call.kwargs)


def _without_grid(gradient: Tensor, strides: tuple[int, ...]) -> Tensor:
    cells = gradient = gradient.clone()
    for axis, stride in reversed(list(enumerate(strides, 2))):
        whole = cells.shape[axis] // stride * stride
        cells = cells.narrow(axis, 0, whole).unflatten(axis, (-1, stride))
    pattern = cells.mean(tuple(range(2, cells.ndim, 2)), keepdim=True)
    cells -= pattern - pattern.mean(tuple(range(3, cells.ndim, 2)), keepdim=True)
    return gradient


def _each_axis(value: Any, axes: int) -> tuple[int, ...]:
    given = (value,) if isinstance(value, int) else tuple(value)
    return given * axes if len(given) == 1 else given
