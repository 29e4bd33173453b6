"""Forward passes that read layers, and stop as soon as the last one is read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from featviz import limits
from featviz.errors import FeatvizError, out_of_memory
from featviz.images.resampling import resize
from featviz.network import modes
from featviz.network.edits import weight_at
from featviz.network.hooks import Listener, Reached, listening
from featviz.network.inputs import Normalization
from featviz.network.layer import Layer, Place
from featviz.network.modes import GATE, RECURRENT, TRANSPOSING
from featviz.network.outputs import INPUT, UNPROJECTED, WHOLE, floats_in, with_tensor
from featviz.network.places import Places
from featviz.network.probing.probe import Probe, probe_pictures

OVERWRITES = "overwrites"  # in `accepted`: the model changes tensors that its backward pass needs
Tap = tuple[str, Listener]  # a module's name, and what listens to it


@dataclass(frozen=True)
class Reader:
    module: nn.Module
    call: Callable[[Tensor], Any]
    probe: Probe
    weight: Tensor  # has the module's dtype and device
    shape: tuple[int, ...]
    normalize: Normalization
    accepted: dict[object, bool]  # which sizes the path to some layers is known to take
    taps: list[Tap]
    # The places of those of some layers that need them to be arranged, at a size of the input.
    places: Callable[[Sequence[Layer], tuple[int, ...]], dict[str, Places | None]]

    def outputs(
        self,
        inputs: Tensor,
        layers: Sequence[Layer],
        keep: Callable[[Layer, Tensor], Any] | None = None,
        cut: Layer | None = None,
        *,
        required: bool = True,
    ) -> dict[str, Any]:
        """One pass that stops at the last of `layers`, and their live outputs by name.

        `keep` turns each output into what is kept of it. The output of `cut` becomes a new
        leaf, and is returned too. A layer that isn't called is an error if it is `required`.
        """
        wanted = {layer.name: layer for layer in [*layers, *([cut] if cut else [])]}
        kept: dict[str, Any] = {}
        unprojected: dict[Place, Tensor] = {}

        def catch(place: Place, tensor: Tensor) -> Tensor:
            unprojected[place] = tensor
            return tensor

        def pick(place: Place, args: Any, output: Any) -> Any:
            if place in unprojected:
                return unprojected[place]
            if place[2] == INPUT:
                return args[0]
            return output if place[2] == WHOLE else floats_in(output)[place[2]]

        def listen(name: str, call: int, args: Any, output: Any) -> Any:
            for layer in wanted.values():
                if layer.place[:2] != (name, call):
                    continue
                tensor = pick(layer.place, args, output)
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

        names = {layer.place[0] for layer in wanted.values()}
        with contextlib.ExitStack() as stack:
            for name, tap in self.taps:  # anew for each pass, which counts its own calls
                stack.enter_context(listening(self.module, [name], tap))
            stack.enter_context(listening(self.module, names - {"", GATE}, listen))
            for place in (x.place for x in layers if x.place[2].startswith(UNPROJECTED)):
                weight = weight_at(self.module.get_submodule(place[0]), place)
                stack.enter_context(modes.BeforeWeight(weight, functools.partial(catch, place)))
            if GATE in names:
                stack.enter_context(modes.listening_to_gates(listen))
            if self.accepted.get(OVERWRITES):
                stack.enter_context(saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x))
            if self.probe.dropout:
                stack.enter_context(modes.NoDropout())
            if self.probe.functions & RECURRENT:
                stack.enter_context(modes.RecurrentWithoutCudnn())
            if "batch_norm" in self.probe.functions and self.probe.functions & TRANSPOSING:
                stack.enter_context(modes.Watching(modes.plain_norm_gradient))
            # The copy is for models that normalize their input in place.
            listen("", 0, (), self.call(inputs.to(self.weight).clone()))
        if required and (missed := wanted.keys() - kept.keys()):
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
            return {name: _joined([one[name] for one in alone]) for name in alone[0]}
        inputs, places = self.filled(inputs), self.places(layers, space)

        def arrange(layer: Layer, output: Tensor) -> Tensor:
            assert layer.layout is not None
            arranged = layer.layout.arrange(output, len(inputs), places.get(layer.name))
            if not arranged.numel():  # a detector found nothing
                arranged = arranged.flatten(2).sum(2, keepdim=True)
            return arranged if count == len(inputs) else arranged[:count]

        if reduce is not None:
            return self.outputs(inputs, layers, lambda layer, out: reduce(arrange(layer, out)))
        outputs = self.outputs(inputs, layers)
        return {layer.name: arrange(layer, outputs[layer.name]) for layer in layers}

    @contextlib.contextmanager
    def tapping(self, layer: Layer, tap: Callable[[Layer, Tensor], Tensor]) -> Iterator[None]:
        """In every pass within this, what `tap` makes of the layer's output takes its place.

        It is for watching values and shaping gradients. `remove` is for changing the values.
        """
        self.taps.append(own := tap_on(layer, tap))
        try:
            yield
        finally:
            self.taps.remove(own)

    def filled(self, inputs: Tensor) -> Tensor:
        """One image twice, for a model that can't take it alone."""
        return torch.cat([inputs, inputs]) if len(inputs) < self.probe.smallest_batch else inputs

    def probe_inputs(self, count: int = 1, space: tuple[int, ...] | None = None) -> Tensor:
        """So many probe pictures as inputs, each as often as the model needs to take it."""
        pictures = probe_pictures((self.shape[0], *(space or self.shape[1:])))[:count]
        inputs = self.normalize(pictures.repeat_interleave(self.probe.smallest_batch, 0))
        return inputs.to(self.weight)

    def space_for(self, layers: Sequence[Layer], space: tuple[int, ...]) -> tuple[int, ...]:
        """`space` if the path to these layers accepts it, else the model's own size."""
        if space == self.shape[1:]:
            return space
        key = (tuple(layer.name for layer in layers), space)
        if key not in self.accepted:
            self.accepted[key] = self._accepts(layers, space)
        return space if self.accepted[key] else self.shape[1:]

    def shape_for(self, layers: Sequence[Layer], size: limits.Size | None) -> tuple[int, ...]:
        """One input's shape at a user's `size`, which may be None."""
        own = self.shape[1:]
        space = own if size is None else limits.lengths("size", size, len(own))
        return (self.shape[0], *self.space_for(layers, space))

    def inputs_for(self, layers: Sequence[Layer], pictures: Tensor) -> Tensor:
        """Pictures in 0..1 as the model receives them, at a size that these layers accept."""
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
            if rows != len(inputs) and layer.windows == 1 and not layout.rows:
                return False
        return True


def tap_on(layer: Layer, change: Callable[[Layer, Tensor], Tensor]) -> Tap:
    name, wanted, path = layer.place

    def listen(_name: str, call: int, _args: Any, output: Any) -> Any:
        if call != wanted:
            return output
        tensor = floats_in(output)[path]
        return with_tensor(output, tensor, change(layer, tensor))

    return name, listen


def _joined(images: list[Tensor]) -> Tensor:
    """One batch. An image with fewer positions than the others is filled up with its own mean."""
    if len({image.shape for image in images}) == 1:
        return torch.cat(images)
    flat = [image.reshape(*image.shape[:2], -1) for image in images]
    most = max(image.shape[2] for image in flat)
    fillings = [x.mean(2, keepdim=True).expand(-1, -1, most - x.shape[2]) for x in flat]
    return torch.cat([torch.cat(pair, 2) for pair in zip(flat, fillings, strict=True)])
