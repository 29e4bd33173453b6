"""Changes to calls of functions within a forward pass, which no module flag or hook can reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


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
