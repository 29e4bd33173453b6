"""From what a user types to the layers that they mean."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from featviz.errors import FeatvizError, closest, plural
from featviz.formats import shell
from featviz.network.layer import Layer
from featviz.network.probing.probe import Probe

# He et al. 2016 call the stages conv2 to conv5; torchvision and timm, layer1 to layer4.
_STAGES = {f"conv{number + 1}": f"layer{number}" for number in (1, 2, 3, 4)}
_TRANSFORMERS_STAGES = ("resnet.encoder.stages.{}", "encoder.stages.{}")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(frozen=True)
class Names:
    model: str
    spec: str  # what follows model= on the command line, or nothing for a wrapped module
    module: nn.Module
    probe: Probe

    @property
    def outputs(self) -> list[Layer]:
        """What the model returns, the main tensor first."""
        return [layer for layer in self.probe.layers.values() if not layer.place[0]]

    @property
    def output(self) -> Layer | None:
        return next(iter(self.outputs), None)

    @property
    def output_name(self) -> str:
        return self.output.name if self.output else "output"

    def stage(self, name: str) -> str | None:
        """The module that a ResNet's stage name stands for, unless a real module has that name."""
        modules = dict(self.module.named_modules())
        if name not in _STAGES or name in modules:
            return None
        if all(stage in modules for stage in _STAGES.values()):
            return _STAGES[name]
        stages = (form.format(list(_STAGES).index(name)) for form in _TRANSFORMERS_STAGES)
        is_resnet = "resnet" in type(self.module).__name__.lower()
        return next((stage for stage in stages if is_resnet and stage in modules), None)

    def find(self, name: str) -> Layer:
        if not isinstance(name, str):
            raise FeatvizError(
                f"a layer's name must be a string, not {name!r}.", "Put it in quotes."
            )
        layers = self.probe.layers
        if name in layers:
            return layers[name]
        match = re.fullmatch(r"(.*?)(?:@(\d+))?(?::(.+))?", name, re.DOTALL)
        typed, call, path = match.groups() if match else (name, None, None)
        real = self._module_name(typed)
        if real is None:
            raise FeatvizError(
                f"{self.model} has no layer '{name}'.", closest(name, layers), self._how_to_list()
            )
        calls = self.probe.calls[real]
        if not calls:
            raise self._never_called(real)
        if (call is None and calls > 1) or int(call or 0) >= calls:
            raise FeatvizError(
                f"'{typed}' is called {plural(calls, 'time')} in one forward pass.",
                f"Choose the call: {', '.join(f'{typed}@{index}' for index in range(calls))}",
            )
        made = [layer for layer in layers.values() if layer.place[:2] == (real, int(call or 0))]
        for layer in made:
            if path == layer.place[2] or (path is None and layer.main):
                return layer
        raise FeatvizError(
            f"'{name}' is not a floating-point tensor that '{typed}' returns.",
            f"It returns: {', '.join(layer.name for layer in made)}"
            if made
            else self._how_to_list(),
        )

    def is_pattern(self, text: Any) -> bool:
        """Whether this is `all` or a glob. A layer's real name always wins."""
        wild = isinstance(text, str) and (text == "all" or bool(set(text) & set("*?[")))
        return wild and text not in self.probe.layers

    def select(self, patterns: str | Sequence[str]) -> list[Layer]:
        """The layers that names, globs and `all` stand for, each once."""
        chosen: dict[str, Layer] = {}
        listed: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
        for pattern in listed:
            if not self.is_pattern(pattern):
                matched = [self.find(pattern)]
            elif pattern == "all":
                matched = self.distinct()
            else:
                matched = self.matching(pattern)
                matched = [layer for layer in matched if layer.mark and layer.main] or matched
            chosen.update({layer.name: layer for layer in matched})
        if not chosen:
            raise FeatvizError("no layer is selected.", self._how_to_list())
        return list(chosen.values())

    def matching(self, glob: str) -> list[Layer]:
        matched = [x for name, x in self.probe.layers.items() if fnmatch.fnmatchcase(name, glob)]
        if not matched:
            raise FeatvizError(f"no layer of {self.model} matches '{glob}'.", self._how_to_list())
        return matched

    def distinct(self) -> list[Layer]:
        """Each set of units once: at the convolution, linear layer or block that makes it.

        Norms, activations, pools and containers only pass on units that are already counted.
        """
        first: dict[int, Layer] = {}
        for layer in self.probe.layers.values():
            if layer.main and layer.layout and layer.mark and layer.mark.source:
                earlier = first.setdefault(layer.mark.source, layer)
                same = earlier.mark is not None and earlier.mark.values == layer.mark.values
                if same and layer.weighted and not earlier.weighted:  # a block, not its last ReLU
                    first[layer.mark.source] = layer
        names = {layer.name for layer in first.values()}
        return [layer for name, layer in self.probe.layers.items() if name in names]

    def before(self, layer: Layer) -> list[Layer]:
        """The distinct layers that are called before this one."""
        order = {name: index for index, name in enumerate(self.probe.layers)}
        return [other for other in self.distinct() if order[other.name] < order[layer.name]]

    def feeder(self, layer: Layer) -> Layer | None:
        """The last weighted layer of the same width before this one: what goes into its gate."""
        leaves = {name for name, part in self.module.named_modules() if not any(part.children())}
        earlier = itertools.takewhile(lambda x: x.name != layer.base, self.probe.layers.values())
        for other in reversed([*earlier, layer]):
            if other.weighted and other.place[0] in leaves and other.channels == layer.channels:
                same = other.mark and layer.mark and other.mark.values == layer.mark.values
                return None if same or not other.mark else other
        return None

    def _module_name(self, typed: str) -> str | None:
        output = self.output
        if output is not None and typed == output.name:
            return ""
        every = dict(self.module.named_modules(remove_duplicate=False))
        own = {id(part): name for name, part in self.module.named_modules()}
        for name in (typed, self.stage(typed), _WRAPPER_PREFIX.sub("", typed)):
            if name and name in every:
                return own[id(every[name])]
        return None

    def _never_called(self, name: str) -> FeatvizError:
        parent = name
        while parent and not self.probe.calls[parent]:
            parent = parent.rpartition(".")[0]
        inside = [other for other in self.probe.layers if other.startswith(f"{name}.")]
        return FeatvizError(
            f"'{name}' is never called in a forward pass in eval mode, so it has no output.",
            f"These layers inside it are: {', '.join(inside[-3:])}" if inside else "",
            f"Its nearest parent that is called: layer={parent or 'output'}",
            self._why_no_layers(),
        )

    def _why_no_layers(self) -> str:
        if isinstance(self.module, fx.GraphModule):
            return (
                "A module of torch.export calls none of its layers, so only its output can be "
                "read. Pass torch.export.unflatten(program), or the model from before the export."
            )
        if any(kind.__module__.startswith("keras.") for kind in type(self.module).__mro__):
            return (
                "Keras doesn't register a model's layers as submodules. Wrap a model that ends at "
                "the layer, keras.Model(model.inputs, model.get_layer(NAME).output), and read its "
                "layer 'output'."
            )
        return ""

    def _how_to_list(self) -> str:
        if len(self.probe.layers) == len(self.outputs) and (hidden := self._why_no_layers()):
            return hidden
        if not self.spec:
            return "List them all: print(net.layers())"
        return f"List them all: {shell.command(['task=layers', f'model={self.spec}'])}"


class LayerTable(list[Layer]):
    """A list of layers that prints as a table."""

    def __repr__(self) -> str:
        rows = [("name", "type", "shape", "channels", "layout")]
        for layer in self:
            layout = str(layer.layout or ("unknown" if layer.mark else "constant"))
            if layer.windows > 1:
                layout += f" ({layer.windows} windows in B)"
            shape = "×".join(map(str, layer.shape))
            rows.append((layer.name, layer.type, shape, str(layer.channels or "?"), layout))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
