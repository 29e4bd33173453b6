"""A private, frozen copy of a model, and the rewrites that make it faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featviz.network.copies import copy_module


def frozen_copy(
    module: nn.Module, device: torch.device, dtype: torch.dtype, *, channels_last: bool
) -> nn.Module:
    """New modules around the same memory, except where device, type or layout must change."""

    def convert(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        if channels_last and moved.ndim == 4:
            moved = moved.to(memory_format=torch.channels_last)
        moved = moved.clone() if moved.is_inference() else moved
        return nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved

    return copy_module(module, convert)


def is_plain(module: nn.Module) -> bool:
    """Whether the module does what its class says, with no hook or patch of the user's."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class Narrowed(nn.Module):
    """A convolution or linear layer that computes the chosen channels, and leaves the rest 0."""

    def __init__(self, full: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.full = full
        self.choose(range(len(full.weight)))

    def choose(self, channels: Sequence[int]) -> None:
        self.chosen = torch.tensor(sorted(set(channels)), device=self.full.weight.device)
        self.rows = self.full.weight[self.chosen]
        self.offsets = None if self.full.bias is None else self.full.bias[self.chosen]

    def forward(self, inputs: Tensor) -> Tensor:
        if isinstance(self.full, nn.Linear):
            return self._spread(F.linear(inputs, self.rows, self.offsets), -1)
        return self._spread(self.full._conv_forward(inputs, self.rows, self.offsets), -3)

    def _spread(self, few: Tensor, axis: int) -> Tensor:
        shape = list(few.shape)
        shape[axis] = len(self.full.weight)
        order = torch.channels_last if few.ndim == 4 and axis == -3 else torch.contiguous_format
        every = torch.empty(shape, dtype=few.dtype, device=few.device, memory_format=order)
        return _Spread.apply(few, every.zero_(), self.chosen, axis)


class _Spread(torch.autograd.Function):
    """`index_copy_`, without the full-size gradient for its zeros."""

    @staticmethod
    def forward(ctx: Any, few: Tensor, every: Tensor, chosen: Tensor, axis: int) -> Tensor:
        ctx.chosen, ctx.axis = chosen, axis
        ctx.mark_dirty(every)
        every.movedim(axis, -1)[..., chosen] = few.movedim(axis, -1)
        return every

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        few = gradients[0].movedim(ctx.axis, -1)[..., ctx.chosen].movedim(-1, ctx.axis)
        return few, None, None, None
