"""What a source knows about the model that it built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from featviz.images.photos import Preparation


@dataclass(frozen=True)
class Built:
    module: nn.Module
    name: str
    source: Any  # all that decides the architecture; files count by their contents
    shape: Sequence[int] | None = None
    range: Sequence[float] = (0, 1)
    mean: Any = 0.0
    std: Any = 1.0
    labels: Sequence[str] | None = None
    preparation: Preparation = field(default_factory=Preparation)
    forward: Callable[..., Any] | None = None
    class_arguments: Sequence[str] = ("num_classes",)  # which may set the number of classes
    reversed_channels: bool = False
    users_own: bool = False
