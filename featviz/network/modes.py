"""Dropout that is called as a function, which no module flag or hook can reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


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
