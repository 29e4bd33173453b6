"""Finds a norm that takes its statistics from the batch, and so erases an image that is alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from featviz.network.hooks import hookable, listening
from featviz.network.layer import Layer
from featviz.network.modes import Watching, argument
from featviz.network.network import Network
from featviz.network.probing.probe import probe_pictures

_ERASED = 1e-4  # the share of a layer's length by which two very different pictures may differ


@torch.no_grad()
def why_erased(net: Network, layers: Sequence[Layer]) -> str:
    """The norm that makes one of these layers the same for every image, and what to do. Or nothing.

    An image's values must not depend on its neighbours, so such a model gets each one alone. A
    batch norm then subtracts the image from itself, unless it has positions to average over.
    """
    mixed = [layer for layer in layers if not layer.batched]
    if not mixed or "batch_norm" not in net.probe.functions:
        return ""
    norms = _BatchStatistics()
    with (
        Watching(norms.after_function),
        listening(net.module, hookable(net.module), norms.after_module),
    ):
        found = net.reader.activations(net.normalize(probe_pictures(net.shape)), mixed)
    if not (norms.name and any((x[0] - x[1]).norm() <= _ERASED * x.norm() for x in found.values())):
        return ""
    return (
        f"{norms.name} has no running statistics, so it compares an image with the rest of its "
        "batch, and leaves nothing of one that is alone. Train it with track_running_stats=True, "
        "or choose a layer before it"
    )


@dataclass
class _BatchStatistics:
    """Names the first batch norm that has only one value of each channel for an image."""

    name: str = ""
    _has_just_run: bool = False

    def after_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        is_first = name == "batch_norm" and not self.name and argument(args, kwargs, 5, "training")
        self._has_just_run = bool(is_first) and result.shape[2:].numel() == 1
        if self._has_just_run:
            self.name = "a call of batch_norm()"

    def after_module(self, name: str, _call: int, _args: Any, _output: Any) -> None:
        if self._has_just_run:
            self.name, self._has_just_run = f"the batch norm '{name}'", False
