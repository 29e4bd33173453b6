"""Fold batch norms into the convolutions before them, however either is wrapped.

A fold is kept only if the pair still gives the same numbers, so no class is trusted by its name.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featviz.accelerate.copies import is_plain
from featviz.network.copies import copy_module

_TOLERANCE = 1e-3


def fold_norms(model: nn.Module, pairs: dict[str, str], watched: Collection[str]) -> int:
    """Fold each pair, except where that would change a watched output. Returns how many were."""
    count = 0
    for conv_name, norm_name in pairs.items():
        # A watched wrapper around the convolution alone also reads it before its norm.
        is_exposed = any(
            f"{conv_name}.".startswith(f"{name}.") and not f"{norm_name}.".startswith(f"{name}.")
            for name in watched
        )
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        if not is_exposed and is_plain(conv) and is_plain(norm) and (pair := _folded(conv, norm)):
            model.set_submodule(conv_name, pair[0])
            model.set_submodule(norm_name, pair[1])
            count += 1
    return count


@torch.no_grad()
def _folded(conv: Any, norm: Any) -> tuple[nn.Module, nn.Module] | None:
    """The convolution that does the norm's work too, and what is left of the norm."""
    scaled: Any = copy_module(conv, lambda tensor: tensor)
    statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
    affine = getattr(norm, "weight", None), getattr(norm, "bias", None)
    reach = (size * step for size, step in zip(conv.kernel_size, conv.dilation, strict=True))
    sample = torch.randn(2, conv.in_channels, *reach, generator=torch.Generator().manual_seed(0))
    sample = sample.to(conv.weight)
    with contextlib.suppress(RuntimeError, TypeError):  # a subclass that works in some other way
        scaled.weight, scaled.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, *affine
        )
        wanted = norm(conv(sample))
        rests = [] if any(norm.children()) else [nn.Identity()]
        for rest in [*rests, _without_its_norm(norm)]:
            if (rest(scaled(sample)) - wanted).norm() < _TOLERANCE * wanted.norm():
                return scaled, rest
    return None


def _without_its_norm(norm: nn.Module) -> nn.Module:
    """It keeps whatever else the module does, such as its activation."""
    rest: Any = copy_module(norm, lambda tensor: tensor)
    rest.forward = _forward_without_norm.__get__(rest)
    return rest


def _forward_without_norm(module: nn.Module, inputs: Tensor) -> Tensor:
    with _NoNorm():
        return type(module).forward(module, inputs)


class _NoNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.batch_norm else func(*args, **(kwargs or {}))
