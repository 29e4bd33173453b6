"""Find out by running the model why a gradient fails, and get around it where that is safe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from featviz.errors import FeatvizError, culprit_of
from featviz.network.layer import Layer
from featviz.network.network import Network
from featviz.network.outputs import tensors_in
from featviz.network.probing.probe import probe_pictures
from featviz.network.probing.products import name_of
from featviz.network.reader import OVERWRITES

T = TypeVar("T")
_CAUSES = {
    "detach": "a detach()",
    "data": "a use of .data",
    "quantize_per_tensor": "a quantization to integers (use the model from before convert())",
}


def differentiating(net: Network, passes: Callable[[], T]) -> T:
    """Run a forward and a backward pass.

    Code that only ever runs in eval mode, such as box decoding, may overwrite a tensor that the
    backward pass needs. From then on, this model's passes keep copies of those.
    """
    try:
        return passes()
    except RuntimeError as error:
        overwrites = culprit_of(error) and "modified by an inplace operation" in str(error)
        if not overwrites or net.reader.accepted.get(OVERWRITES):
            raise
    net.reader.accepted[OVERWRITES] = True
    return passes()


def no_gradient(net: Network, layer: Layer) -> FeatvizError:
    """The error for a layer that has no gradient, with the operation at which it was lost."""
    inputs = net.reader.filled(net.normalize(probe_pictures(net.shape)[:1])).requires_grad_()
    with _Losses(inputs) as losses:
        output = net.reader.outputs(inputs, [layer])[layer.name]
    cause = losses.causes.get(output) or losses.last
    return FeatvizError(
        f"no gradient reaches the input from '{layer.name}'.",
        f"It is lost at {cause}." if cause else "",
        "Take that out, or choose a layer before it." if cause else "Choose an earlier layer.",
    )


class _Losses(TorchFunctionMode):
    """Notes for each tensor that comes from the input where it lost its gradient."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.live: Any = WeakIdKeyDictionary({inputs: True})  # their gradient reaches the input
        self.causes: Any = WeakIdKeyDictionary()
        self.last: str | None = None  # for tensors that come back from outside PyTorch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [tensor for _, tensor in tensors_in((args, kwargs))]
        name = name_of(func)
        cause = next((self.causes[x] for x in given if x in self.causes), None)
        is_live = any(x in self.live for x in given)
        if name in ("numpy", "tolist", "array") and cause:
            self.last = f"a step outside PyTorch, after {cause}"
        if is_live and cause is None:
            cause = _CAUSES.get(name, f"{name}(), whose result has no gradient")
            cause = cause if torch.is_grad_enabled() else "a torch.no_grad() block"
        if cause and not name.endswith("_like") and not name.startswith("new_"):
            for _, made in tensors_in(result):
                (self.live if is_live and made.requires_grad else self.causes)[made] = cause
        return result
