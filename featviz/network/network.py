"""`Network`: a module, its input, and what a probe has learned about its layers."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, closest, log, out_of_memory, warn
from featviz.images.photos import Preparation
from featviz.network.borrow import borrowed, plain_torch, unwrap
from featviz.network.devices import PRECISIONS, choose_device, current
from featviz.network.hooks import Reached, listening
from featviz.network.inputs import Normalization, check_shape, guess_shape
from featviz.network.layout import Layout
from featviz.network.modes import NoDropout
from featviz.network.names import LayerTable, Names
from featviz.network.outputs import WHOLE, floats_in, with_tensor
from featviz.network.probe import Layer, Probe, probe, probe_pictures
from featviz.transforms import resize


class Network:
    """A model, and how to feed it: it receives `(lo + picture * (hi - lo) - mean) / std`.

    `shape` is one input's, `(channels, *space)`; left out, it is guessed. `forward` is a
    method's name or a function `(module, inputs)`, for models that need more than one tensor.
    `layouts` maps layer names or globs to layouts such as `"BTC:1"`. The module is borrowed,
    never changed, and each call sees its current weights.
    """

    def __init__(
        self,
        module: nn.Module,
        shape: Sequence[int] | None = None,
        *,
        range: Sequence[float] = (0, 1),
        mean: Any = 0.0,
        std: Any = 1.0,
        device: str | torch.device = "auto",
        precision: str = "auto",
        labels: Sequence[str] | None = None,
        forward: str | Callable[[Any, Tensor], Any] | None = None,
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        self.module = unwrap(module)
        self.device = choose_device(device)
        self.precision = limits.choice("precision", precision, ["auto", *PRECISIONS])
        self.labels = None if labels is None else [str(label) for label in labels]
        self.own_labels: Sequence[str] | None = None  # a hub's, used if they fit the logits
        self.layouts = dict(layouts or {})
        self.name, self.spec = type(self.module).__name__, ""
        self.source = ""  # a digest of the code and arguments that built the module
        self.preparation = Preparation()
        if isinstance(forward, str) and not callable(getattr(self.module, forward, None)):
            raise FeatvizError(
                f"{self.name} has no method '{forward}'.", closest(forward, dir(self.module))
            )
        self._forward = forward
        self._probe: Probe | None = None
        self._structure: list[Any] = []
        self._accepted: dict[Any, bool] = {}
        self._said: set[str] = set()
        self._borrowed = False
        with plain_torch():
            if shape is None:
                with self.borrow():
                    shape = guess_shape(self.module, lambda x: self.call(self.place(x)))
            self.shape = check_shape(shape)
            self.normalize = Normalization.of(self.shape, range, mean, std)

    def __repr__(self) -> str:
        return f"Network({self.name}, shape={self.shape}, device={self.device})"

    def layers(self, layer: str | Sequence[str] | None = None) -> LayerTable:
        """The layers in call order, or those that a name, glob, list or `"all"` selects."""
        with self.borrow():
            names = self.names
            chosen = names.probe.layers.values() if layer is None else names.select(layer)
            return LayerTable(self._overridden(one) for one in chosen)

    # The rest of this class serves featviz's own modules, and is not public.

    @contextlib.contextmanager
    def borrow(self) -> Iterator[None]:
        """Wrap every use of the module in this. Nested uses cost nothing."""
        if self._borrowed:
            yield
            return
        structure: list[Any] = [id(part) for part in self.module.modules()]
        structure += [p.shape for p in self.module.parameters() if not nn.parameter.is_lazy(p)]
        if structure != self._structure:  # the user has swapped a layer since the last call
            self._structure, self._probe, self._accepted = structure, None, {}
        self._borrowed = True
        try:
            with current(self.device), borrowed(self.module):
                yield
        finally:
            self._borrowed = False

    @property
    def probe(self) -> Probe:
        if self._probe is None:
            with self.borrow():
                inputs = self.place(self.normalize(probe_pictures(self.shape)))
                found = probe(self.module, self.call, inputs)
                _check_batch_is_kept(found, self.shape)
            self._probe = found
            if found.dropout:
                self.warn_of_dropout()
        return self._probe

    @property
    def names(self) -> Names:
        return Names(self.name, self.spec, self.module, self.probe)

    @property
    def weight(self) -> Tensor:
        """A tensor with the module's own dtype and device."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))

    def fingerprint(self) -> str:
        return digest(self.module.state_dict(), length=16)

    def settings(self) -> dict[str, Any]:
        """All that changes what the module computes for a picture."""
        return {
            "weights": self.fingerprint(),
            "source": digest(self.source or repr(self.module), self._forward),
            "shape": list(self.shape),
            "normalization": digest(self.normalize),
            "layouts": self.layouts,
        }

    def twin(self, module: nn.Module) -> Network:
        """This network over a private copy of the module, which needs no borrowing."""
        twin = copy.copy(self)
        twin.module, twin._probe, twin._borrowed = module, self.probe, True
        return twin

    def say(self, message: str, *, warning: bool = False) -> None:
        """Tell the user, once."""
        if message not in self._said:
            self._said.add(message)
            (warn if warning else log.info)(message)

    def warn_of_dropout(self) -> None:
        self.say(
            f"{self.name} applies dropout in eval mode: F.dropout is called without "
            "training=self.training. featviz switches it off.",
            warning=True,
        )

    def layer(self, name: str) -> Layer:
        """The layer that a name means, if its channels can be read."""
        names = self.names
        layer = self._overridden(names.find(name))
        if layer.name != name and names.stage(name):
            self.say(f"{name} is {layer.name} in {self.name}")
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

    def select(self, patterns: str | Sequence[str]) -> list[Layer]:
        """The readable layers that names, globs and `all` stand for, each once."""
        chosen: dict[str, Layer] = {}
        listed: Any = patterns if isinstance(patterns, list | tuple) and patterns else [patterns]
        for pattern in listed:
            if self.names.is_pattern(pattern):
                matched = self.layers(pattern)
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

    def place(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        return inputs.to(weight.device, weight.dtype)

    def call(self, inputs: Tensor) -> Any:
        if callable(self._forward):
            return self._forward(self.module, inputs)
        return (getattr(self.module, self._forward) if self._forward else self.module)(inputs)

    def outputs(
        self,
        inputs: Tensor,
        layers: Sequence[Layer],
        keep: Callable[[Layer, Tensor], Any] | None = None,
        cut: Layer | None = None,
    ) -> dict[str, Any]:
        """One pass that stops at the last of `layers`, and their live outputs by name.

        `keep` turns each output into what is kept of it. The output of `cut` becomes a new
        leaf, and is returned too.
        """
        wanted = {layer.name: layer for layer in [*layers, *([cut] if cut else [])]}
        kept: dict[str, Any] = {}

        def listen(name: str, call: int, _args: Any, output: Any) -> Any:
            for layer in wanted.values():
                if layer.place[:2] != (name, call):
                    continue
                tensor = output if layer.place[2] == WHOLE else floats_in(output)[layer.place[2]]
                if cut is not None and layer.name == cut.name:
                    kept[layer.name] = tensor.detach().clone().requires_grad_()
                    output = with_tensor(output, tensor, kept[layer.name].clone())
                elif keep is not None:
                    kept[layer.name] = keep(layer, tensor)
                else:  # an in-place ReLU or += may follow, unless the pass ends here
                    kept[layer.name] = tensor if len(kept) == len(wanted) - 1 else tensor.clone()
            if len(kept) == len(wanted):
                raise Reached
            return output

        hooked = {layer.place[0] for layer in wanted.values()} - {""}
        no_dropout = NoDropout() if self.probe.dropout else contextlib.nullcontext()
        with listening(self.module, hooked, listen), no_dropout:
            # The copy is for models that normalize their input in place.
            listen("", 0, (), self.call(self.place(inputs).clone()))
        if missed := wanted.keys() - kept.keys():
            raise FeatvizError(
                f"'{min(missed)}' was not called for this input: the model's path depends on it.",
                "Choose a layer that every input passes through.",
            )
        return kept

    def activations(
        self,
        inputs: Tensor,
        layers: Sequence[Layer],
        reduce: Callable[[Tensor], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Each layer's `(batch, channels, *positions)`, or what `reduce` makes of that."""
        count, space = len(inputs), tuple(inputs.shape[2:])
        if count > 1 and not all(layer.batched for layer in layers):
            alone = [self.activations(one, layers, reduce) for one in inputs.split(1)]
            return {name: torch.cat([one[name] for one in alone]) for name in alone[0]}
        inputs = self.filled(inputs)

        def arrange(layer: Layer, output: Tensor) -> Tensor:
            assert layer.layout is not None
            arranged = layer.layout.arrange(output, len(inputs), space)
            return arranged if count == len(inputs) else arranged[:count]

        if reduce is not None:
            return self.outputs(inputs, layers, lambda layer, out: reduce(arrange(layer, out)))
        outputs = self.outputs(inputs, layers)
        return {layer.name: arrange(layer, outputs[layer.name]) for layer in layers}

    def filled(self, inputs: Tensor) -> Tensor:
        """One image twice, for a model that can't take it alone."""
        return torch.cat([inputs, inputs]) if len(inputs) < self.probe.smallest_batch else inputs

    def space_for(self, layers: Sequence[Layer], space: tuple[int, ...]) -> tuple[int, ...]:
        """`space` if the path to these layers accepts it, else the model's own size."""
        if space == self.shape[1:]:
            return space
        key = (tuple(layer.name for layer in layers), space)
        if key not in self._accepted:
            self._accepted[key] = self._accepts(layers, space)
        return space if self._accepted[key] else self.shape[1:]

    def shape_for(self, layers: Sequence[Layer], size: Any) -> tuple[int, ...]:
        """One input's shape at a user's `size`, which may be None."""
        own = self.shape[1:]
        space = own if size is None else limits.lengths("size", size, len(own))
        return (self.shape[0], *self.space_for(layers, space))

    def inputs_for(self, layers: Sequence[Layer], pictures: Tensor) -> Tensor:
        return self.normalize(resize(pictures, self.space_for(layers, tuple(pictures.shape[2:]))))

    def _accepts(self, layers: Sequence[Layer], space: tuple[int, ...]) -> bool:
        inputs = self.filled(self.normalize(torch.full((1, self.shape[0], *space), 0.5)))
        try:
            with torch.no_grad():
                shapes = self.outputs(inputs, layers, lambda _, output: output.shape)
        except Exception as error:
            if out_of_memory(error):
                raise
            return False
        for layer in layers:
            shape, layout = shapes[layer.name], layer.layout
            if layout is None or len(shape) != layout.ndim or 0 in shape:
                return False
            if layout.channel is not None and shape[layout.channel] != layer.channels:
                return False
            # view(-1, n) raises nothing at some sizes: it moves the surplus into the batch.
            rows = len(inputs) if layout.batch is None else shape[layout.batch]
            if rows != len(inputs) and layer.windows == 1:
                return False
        return True

    def _overridden(self, layer: Layer) -> Layer:
        for pattern, text in self.layouts.items():
            if any(other.name == layer.name for other in self.names.select(pattern)):
                found = layer.layout
                layout = Layout.parse(text, layer.shape)
                if found and ":" not in text and found.positions == layout.positions:
                    layout = dataclasses.replace(layout, skip=found.skip)
                layer = dataclasses.replace(layer, layout=layout)
        return layer


def _check_batch_is_kept(found: Probe, shape: tuple[int, ...]) -> None:
    for layer in found.layers.values():
        if layer.place == ("", 0, "") and len(layer.shape) == 2 and layer.windows > 1:
            raise FeatvizError(
                f"one image of the shape {list(shape)} gives {layer.windows} rows of output: "
                "a view(-1, n) has mixed up the batch.",
                "Set input.shape to the size that the model was trained on; size= is for pictures.",
            )
