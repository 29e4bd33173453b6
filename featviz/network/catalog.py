"""The layers whose channels can be read, with the user's own layouts and labels applied."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from featviz.errors import FeatvizError, Notices
from featviz.network.layout import Layout
from featviz.network.names import LayerTable, Names
from featviz.network.probe import Layer

Layers = str | Sequence[str]  # names, globs or "all"


@dataclasses.dataclass(frozen=True)
class Catalog:
    names: Names
    layouts: Mapping[str, str]
    labels: Sequence[str] | None  # the user's
    own_labels: Sequence[str] | None  # a hub's, used if they fit the logits
    say: Notices

    def table(self, patterns: Layers | None = None) -> LayerTable:
        """These layers or all of them, whether they can be read or not."""
        every = self.names.probe.layers.values()
        chosen = every if patterns is None else self.names.select(patterns)
        return LayerTable(self._with_layout(layer) for layer in chosen)

    def layer(self, name: str) -> Layer:
        """The layer that a name means, if its channels can be read."""
        names = self.names
        layer = self._with_layout(names.find(name))
        if layer.name != name and names.stage(name):
            self.say(f"{name} is {layer.name} in {names.model}")
        if layer.mark is None:
            raise FeatvizError(
                f"'{layer.name}' doesn't depend on the input, so no gradient reaches the input.",
                "Choose another layer.",
            )
        if layer.layout is None:
            example = "B" + "THWD"[: len(layer.shape) - 2] + "C"
            raise FeatvizError(
                f"can't tell which axis of '{layer.name}' holds its channels.",
                f"Its shape for one image is {list(layer.shape)}.",
                f"Name the axes, with B for the batch and C for the channels: layout={example}",
                f"In Python: layouts={{'{layer.name}': '{example}'}}",
            )
        return layer

    def select(self, patterns: Layers) -> list[Layer]:
        """The readable layers that names, globs and `all` stand for, each once."""
        chosen: dict[str, Layer] = {}
        listed: Any = patterns if isinstance(patterns, list | tuple) and patterns else [patterns]
        for pattern in listed:
            if self.names.is_pattern(pattern):
                matched = self.table(pattern)
                found = [layer for layer in matched if layer.layout] or matched
                if unknown := [layer.name for layer in matched if layer not in found]:
                    self.say(f"left out, since their layout is unknown: {', '.join(unknown)}")
                chosen |= {layer.name: self.layer(layer.name) for layer in found}
            else:
                layer = self.layer(pattern)
                chosen[layer.name] = layer
        return list(chosen.values())

    def labels_of(self, layer: Layer) -> list[str] | None:
        """The class labels, if this layer's channels are the classes."""
        labels = self.labels or self.own_labels
        logits = self.names.logits() if labels else None
        if not (labels and logits and logits.mark and layer.mark):
            return None
        if len(labels) != logits.channels:
            if not self.labels:
                return None
            raise FeatvizError(
                f"got {len(labels)} labels, but '{logits.name}' has {logits.channels} classes.",
                "Give one label for each class, in order.",
            )
        same = layer.mark.source == logits.mark.source and layer.channels == logits.channels
        return list(labels) if same else None

    def _with_layout(self, layer: Layer) -> Layer:
        for pattern, text in self.layouts.items():
            if any(other.name == layer.name for other in self.names.select(pattern)):
                found = layer.layout
                layout = Layout.parse(text, layer.shape)
                if found and ":" not in text and found.positions == layout.positions:
                    layout = dataclasses.replace(layout, skip=found.skip)
                layer = dataclasses.replace(layer, layout=layout)
        return layer
