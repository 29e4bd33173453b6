"""Changes to calls of functions within a forward pass, which no module flag or hook can reach."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
TRANSPOSING = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "einsum", "get"}
GATE = "@gate"  # stands for a module's name in the place of a gate's output
# Whatever a gate is called, it is made of these. Each is open where its output is above this.
GATES = dict.fromkeys(
    ("relu", "relu6", "leaky_relu", "prelu", "threshold", "hardtanh", "tanh"), 0.0
)
GATES |= dict.fromkeys(("gelu", "silu", "mish", "hardswish", "elu", "celu", "selu", "erf"), 0.0)
GATES |= dict.fromkeys(("clamp", "clamp_min", "clip", "maximum", "gt", "ge"), 0.0)
GATES |= {"sigmoid": 0.5, "hardsigmoid": 0.5}


def argument(args: Any, kwargs: Any, index: int, name: str, default: Any = None) -> Any:
    return args[index] if len(args) > index else kwargs.get(name, default)


class NoDropout(TorchFunctionMode):
    """Switches off dropout that ignores eval mode, and remembers whether there was any."""

    found = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and args:
            active = argument(args, kwargs, 2, "training", kwargs.get("train"))
            if active and argument(args, kwargs, 1, "p"):
                self.found = True
                return args[0]
        elif name == "scaled_dot_product_attention" and argument(args, kwargs, 4, "dropout_p"):
            self.found = True
            if len(args) > 4:
                return func(*args[:4], 0.0, *args[5:], **kwargs)
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


class Watching(TorchFunctionMode):
    """Calls `see(name, args, kwargs, result)` after each call of one of torch's functions."""

    def __init__(self, see: Callable[[str, Any, Any, Any], object]) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.see(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result


def listening_to_gates(listener: Callable[[str, int, Any, Any], Any]) -> Watching:
    """Treats each call of a gate as a call of a module that is named `GATE`."""
    calls = itertools.count()

    def see(name: str, args: Any, _kwargs: Any, result: Any) -> None:
        if name.strip("_") in GATES:
            listener(GATE, next(calls), args, result.float())

    return Watching(see)


class BeforeWeight(TorchFunctionMode):
    """What a function is about to multiply with this weight passes through `visit` first.

    That reaches the heads of an attention that projects them without calling a module.
    """

    def __init__(self, weight: Tensor, visit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.visit = weight, visit

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        weight, kwargs = self.weight, kwargs or {}
        if func is F.multi_head_attention_forward:
            named = named_arguments(func, args, kwargs)
            if named["out_proj_weight"] is weight:
                identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
                heads, scores = func(**named | {"out_proj_weight": identity, "out_proj_bias": None})
                return F.linear(self.visit(heads), weight, named["out_proj_bias"]), scores
        elif args and is_part_of(argument(args, kwargs, 1, "weight"), weight):
            args = (self.visit(args[0]), *args[1:])
        return func(*args, **kwargs)


def named_arguments(func: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    return inspect.signature(func).bind(*args, **kwargs).arguments


def is_part_of(value: object, weight: Tensor) -> bool:
    """Whether this is the weight, or a view of it."""
    return value is weight or (isinstance(value, Tensor) and value._base is weight)


class RecurrentWithoutCudnn(TorchFunctionMode):
    """cuDNN refuses the backward pass of a recurrent layer that ran in eval mode."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = enabled and getattr(func, "__name__", "") not in RECURRENT
        try:
            return func(*args, **(kwargs or {}))
        finally:
            torch.backends.cudnn.enabled = enabled


def plain_norm_gradient(name: str, _args: Any, _kwargs: Any, result: Any) -> None:
    """Hands each batch norm the gradient of a single image in the plain order of memory.

    After a transpose it lies channels last. For a batch of one, PyTorch 2.14 on a CPU reads that
    as if it didn't, and gives a scrambled gradient without an error, as in TinyViT and XCiT.
    """
    if name == "batch_norm" and result.requires_grad and len(result) == 1:
        result.register_hook(Tensor.contiguous)
