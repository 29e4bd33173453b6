"""Find the weights that nobody loaded, and ask about those that the model really uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featviz.network import Network, questions
from featviz.network.borrow import unwrap
from featviz.network.outputs import tensors_in
from featviz.network.probing.probe import probe_pictures

_MOST_NAMED = 3


def under_another_seed(build: Callable[[], nn.Module]) -> dict[str, Any]:
    """The state of a second build. A seed that the user's code sets is passed over."""
    torch.default_generator.manual_seed(1)
    with mock.patch("torch.manual_seed"), mock.patch("torch.random.manual_seed"):
        return unwrap(build()).state_dict()


def differing(module: nn.Module, other: dict[str, Any]) -> list[str]:
    """The names of the module's tensors that are random, since they aren't those of `other`."""
    return [
        name
        for name, value in unwrap(module).state_dict().items()
        if isinstance(value, Tensor) and isinstance(other.get(name), Tensor)
        if nn.parameter.is_lazy(value) or not _same(value, other[name])
    ]


def ask_if_used(net: Network, names: Sequence[str], answer: str) -> None:
    """A layer that only training calls, or a mask token, may stay random."""
    if names:
        with net.borrow(), torch.no_grad():
            inputs = net.reader.filled(net.normalize(probe_pictures(net.shape)[:1]))
            with _Operands() as used:
                net.reader.call(inputs.to(net.weight))
            state = net.module.state_dict(keep_vars=True)
            names = [name for name in names if id(state.get(name)) in used.ids]
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        questions.ask(
            f"{net.name} has random weights in {', '.join(names[:_MOST_NAMED])}{more}.",
            answer,
            "If an untrained model is what you want to see, add weights=none.",
        )


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | one.isnan()).all())


class _Operands(TorchFunctionMode):
    """Notes each tensor from which another is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in tensors_in(result)):
            self.ids.update(id(tensor) for _, tensor in tensors_in((args, kwargs)))
        return result
