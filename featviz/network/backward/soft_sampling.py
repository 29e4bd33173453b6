"""Layers that keep some positions and drop others, with gradients that don't show which."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.network.backward.rules import Call, Rule, hooked

_FAINT = 1e-12  # so that a window in which nothing fires shares its gradient evenly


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
        result = call.function(inputs.detach(), *call.args[1:], **call.kwargs)
        if inputs.dtype == torch.float16 or axes == 3:  # the squares don't fit, or no kernel does
            inputs = inputs.float()
        weights = inputs.detach().relu().square_().add_(_FAINT)
        zeros = average((inputs - inputs.detach()) * weights) / average(weights)
        return result + zeros.nan_to_num(0, 0, 0).to(result.dtype)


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
