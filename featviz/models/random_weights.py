"""Find the weights that nobody loaded, and ask about those that the model really uses.

The model is built twice, under different seeds. A weight that comes out differently is still
random.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from featviz.errors import some_of
from featviz.models.built import Built
from featviz.network import Network, questions
from featviz.network.borrow import unwrap
from featviz.network.modes import Watching
from featviz.network.outputs import tensors_in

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


def ask_if_used(net: Network, built: Built) -> None:
    """A layer that only training calls, or a mask token, may stay random."""
    if not built.random:
        return
    operands: set[int] = set()  # each tensor from which another is computed

    def note(_name: str, args: Any, kwargs: Any, result: Any) -> None:
        if any(tensors_in(result)):
            operands.update(id(tensor) for _, tensor in tensors_in((args, kwargs)))

    with net.borrow(), torch.no_grad():
        reader, inputs = net.reader, net.reader.probe_inputs()
        with Watching(note):
            reader.call(inputs)
        state = net.module.state_dict(keep_vars=True)
        used = [name for name in built.random if id(state.get(name)) in operands]
    if used:
        answer = "Its own weights don't cover those. Add weights=FILE, or leave out its model_args."
        questions.ask(
            f"{net.name} has random weights in {some_of(used, _MOST_NAMED)}.",
            "Give the checkpoint of the trained model: weights=FILE."
            if built.users_own
            else answer,
            "If an untrained model is what you want to see, add weights=none.",
        )


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | one.isnan()).all())
