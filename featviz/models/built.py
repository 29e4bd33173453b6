"""What a source knows about the model that it built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from featviz.images.preparation import Preparation


@dataclass(frozen=True)
class Built:
    module: nn.Module
    name: str
    source: Any  # all that decides the architecture; files count by their contents
    shape: Sequence[int] | None = None
    range: Sequence[float] | None = None
    mean: Any = None  # None with `range`: the source doesn't know the input's scale
    std: Any = None
    labels: Sequence[str] | None = None
    preparation: Preparation = field(default_factory=Preparation)
    forward: Callable[..., Any] | None = None
    class_arguments: Sequence[str] = ("num_classes",)  # which may set the number of classes
    reversed_channels: bool = False
    users_own: bool = False
    random: Sequence[str] = ()  # the tensors that its pretrained weights don't cover
    has_processor: bool = False  # its input was measured on a processor that comes with it
    code: Sequence[Path] = ()  # the user's files
