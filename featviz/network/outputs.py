"""The tensors inside whatever a module returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

WHOLE = "*"  # the path of an output itself, whatever it is
INPUT = "<input"  # the path of what a module was given
UNPROJECTED = "<before "  # with a weight's name: the path of what a module multiplies with that
_MAIN_KEYS = ("logits", "pred_logits", "out", "output", "last_hidden_state", "sample", "tensor")


def tensors_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its dotted path, such as `1` or `hidden_states.0`."""
    return ((path, leaf) for path, leaf in _leaves(value, "") if isinstance(leaf, Tensor))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((part.name, getattr(value, part.name)) for part in dataclasses.fields(value))
    elif _wraps_tensors(value):
        items = vars(value).items()
    else:
        yield path, value
        return
    for key, item in items:
        yield from _leaves(item, f"{path}.{key}" if path else str(key))


def _wraps_tensors(value: Any) -> bool:
    """Whether this is an object such as a distribution, or e2cnn's tensor with its type."""
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__dict__"):
        return False
    return any(isinstance(x, Tensor | Distribution) for x in vars(value).values())


def floats_in(value: Any) -> dict[str, Tensor]:
    """The floating-point tensors by path, the main one first."""
    found = [(path, tensor) for path, tensor in tensors_in(value) if tensor.is_floating_point()]
    found = [pair for pair in found if "._" not in f".{pair[0]}"]
    ranks = {key: rank for rank, key in enumerate(_MAIN_KEYS)}
    # A loss comes first in some outputs, but it has no axes.
    return dict(sorted(found, key=lambda x: (ranks.get(x[0], len(ranks)), x[1].ndim == 0)))


def with_tensor(value: Any, old: Tensor, new: Tensor) -> Any:
    """The same output, with one tensor exchanged. Only the containers are copied."""
    return copy.deepcopy(value, {id(leaf): leaf for _, leaf in _leaves(value, "")} | {id(old): new})
