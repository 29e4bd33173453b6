"""The tensors inside whatever a module returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

WHOLE = "*"  # the path of an output itself, whatever it is
INPUT = "<input"  # the path of what a module was given
UNPROJECTED = "<heads"  # the path of nn.MultiheadAttention's heads, before their projection
_MAIN_KEYS = ("logits", "pred_logits", "out", "output", "last_hidden_state", "sample")


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its dotted path, such as `1` or `hidden_states.0`."""
    if isinstance(value, Tensor):
        yield path, value
        return
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((part.name, getattr(value, part.name)) for part in dataclasses.fields(value))
    else:
        return
    for key, item in items:
        yield from tensors_in(item, f"{path}.{key}" if path else str(key))


def floats_in(value: Any) -> dict[str, Tensor]:
    """The floating-point tensors by path, the main one first."""
    found = [(path, tensor) for path, tensor in tensors_in(value) if tensor.is_floating_point()]
    ranks = {key: rank for rank, key in enumerate(_MAIN_KEYS)}
    # A loss comes first in some outputs, but it has no axes.
    return dict(sorted(found, key=lambda x: (ranks.get(x[0], len(ranks)), x[1].ndim == 0)))


def with_tensor(value: Any, old: Tensor, new: Tensor) -> Any:
    """The same output, with one tensor exchanged."""
    if value is old:
        return new
    if isinstance(value, list | tuple):
        items = [with_tensor(item, old, new) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = with_tensor(item, old, new)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update({key: with_tensor(item, old, new) for key, item in vars(value).items()})
    return value
