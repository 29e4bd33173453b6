"""The layers whose channels can be read, with the user's own layouts and labels applied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featviz.errors import FeatvizError, Notices, plural
from featviz.network.layer import CLASS_TOKEN, HEADS, Layer, base_name
from featviz.network.layout import Layout
from featviz.network.measuring import Measurements
from featviz.network.naming.class_token import class_token
from featviz.network.naming.logits import fits, labels_for, score_candidates
from featviz.network.naming.names import LayerTable, Names

Layers = str | Sequence[str]  # names, globs or "all"


@dataclass(frozen=True)
class Catalog:
    names: Names
    layouts: Mapping[str, str]
    labels: Sequence[str] | None  # the user's
    own_labels: Sequence[str] | None  # a hub's, used if they fit the logits
    say: Notices
    measured: Measurements

    def table(self, patterns: Layers | None = None) -> LayerTable:
        """These layers or all of them, whether they can be read or not."""
        every = self.names.probe.layers.values()
        chosen = every if patterns is None else self.names.select(patterns)
        return LayerTable(self._with_layout(layer) for layer in chosen)

    def listing(self, patterns: Layers | None = None) -> LayerTable:
        """These layers, with the other tensors that their modules return."""
        calls = {layer.place[:2] for layer in self.table(patterns)}
        return LayerTable(layer for layer in self.table() if layer.place[:2] in calls)

    def layer(self, name: str) -> Layer:
        """The layer that a name means, if its channels can be read."""
        names = self.names
        if isinstance(name, str) and name.endswith(CLASS_TOKEN):
            return class_token(names, self.layer(base_name(name)), self.measured.token_places)
        if isinstance(name, str) and name.endswith(HEADS):
            return self.measured.heads(names.find(base_name(name)))
        layer = self._with_layout(names.find(name))
        if layer.name != name and names.stage(name):
            self.say(f"{name} is {layer.name} in {names.model}")
        if layer.mark is None:
            raise FeatvizError(
                f"'{layer.name}' doesn't depend on the input, so no gradient reaches the input.",
                "Choose another layer.",
            )
        if layer.layout is None:
            raise _unknown_layout(layer)
        if others := [x.name for x in names.outputs if layer.main and not layer.place[0]][1:]:
            self.say(f"{layer.name} is '{layer.place[2]}'; there is also {', '.join(others[:8])}")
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

    def logits(self) -> Layer:
        """The layer that holds the class scores, before any softmax or sigmoid."""
        found, names = self._candidates(), self.names
        if len(found) > 1:
            raise FeatvizError(
                f"{names.model} has several outputs that could be its class scores. Choose one:",
                *(f"layer={x.name}  ({plural(x.channels or 0, 'channel')})" for x in found),
            )
        if found and len(names.outputs) > 1:
            self.say(f"the class scores are taken from {found[0].name}")
        return self.layer(found[0].name if found else names.output_name)

    def only_logits(self) -> Layer | None:
        """The class scores, if the model leaves no doubt which they are."""
        found = self._candidates()
        return found[0] if len(found) == 1 and found[0].layout else None

    def labels_of(self, layer: Layer) -> list[str] | None:
        """The class labels, if this layer's channels are the classes."""
        labels = self.labels or self.own_labels
        found = self._candidates() if labels else []
        if not (labels and found and layer.mark):
            return None
        if self.labels and len(found) == 1 and found[0].layout and not fits(found[0], len(labels)):
            raise FeatvizError(
                f"got {len(labels)} labels, but '{found[0].name}' has {found[0].channels} classes.",
                "Give one label for each class, in order.",
            )
        for logits in found:
            same = logits.mark and logits.mark.source == layer.mark.source
            if same and layer.channels == logits.channels:
                return labels_for(logits, labels)
        return None

    def _candidates(self) -> list[Layer]:
        return score_candidates(self.names.probe, len(self.labels or self.own_labels or ()) or None)

    def _with_layout(self, layer: Layer) -> Layer:
        for pattern, text in self.layouts.items():
            if any(other.name == layer.name for other in self.names.select(pattern)):
                found = layer.layout
                layout = Layout.parse(text, layer.shape)
                if found and ":" not in text and found.positions == layout.positions:
                    layout = replace(layout, skip=found.skip, rows=found.rows, amid=found.amid)
                layer = replace(layer, layout=layout)
                if layer.width in layer.shape[1:] and layer.channels != layer.width:
                    self.say(
                        f"layout={text} gives '{layer.name}' {layer.channels} channels, but its "
                        f"module makes {layer.width}. Its shape is {list(layer.shape)}.",
                        warning=True,
                    )
        return layer


def _unknown_layout(layer: Layer) -> FeatvizError:
    """Lists every reading. Those that fit the module's own width come first."""
    shape, batch = layer.shape, layer.batch_axis or 0
    axes = [axis for axis in range(len(shape)) if axis != batch]
    axes.sort(key=lambda axis: (shape[axis] != layer.width, axis not in (1, len(shape) - 1)))
    readings = [(Layout(len(shape), batch, axis), shape[axis]) for axis in axes]
    return FeatvizError(
        f"can't tell which axis of '{layer.name}' holds its channels.",
        f"Its shape for one image is {list(shape)}. Choose by the number of channels:",
        *(
            f"layout={layout}  ({plural(count, 'channel')}"
            + (", as its module declares)" if count == layer.width else ")")
            for layout, count in readings
        ),
        f"In Python: layouts={{'{layer.name}': '...'}}",
    )
