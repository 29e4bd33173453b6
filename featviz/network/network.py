"""`Network`: a module, its input, and what a probe has learned about its layers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from featviz.digest import digest
from featviz.errors import FeatvizError, Notices, brief, closest, culprit_of, out_of_memory, running
from featviz.images.photos import Preparation
from featviz.network.borrow import borrowed, forgetting, plain_torch, unwrap
from featviz.network.catalog import Catalog
from featviz.network.devices import PRECISIONS, choose_device, current
from featviz.network.inputs import Normalization, PerInput, check_shape, guess_shape
from featviz.network.names import LayerTable, Names
from featviz.network.placement import placed
from featviz.network.probe import Probe, probe, probe_pictures
from featviz.network.reader import Reader
from featviz.schema import choice

_REORDERINGS = {"permute", "transpose", "movedim", "moveaxis", "view", "reshape", "flatten"}
_MOST_COLOURS = 4


class Network:
    """A model, and how to feed it. The module is borrowed and never changed.

    A picture in 0..1 reaches the model as `(lo + picture * (hi - lo) - mean) / std`. Each call
    sees the module's current weights.

    Args:
        module: Any PyTorch module that takes a batch of pictures.
        shape: One input's shape, `(channels, *space)`. Left out, it is guessed.
        range: `(lo, hi)`, the values that black and white have before `mean` and `std`.
        mean: One number, one for each channel, or a whole image.
        std: The same forms as `mean`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: What the steps run in: `auto`, `fp32`, `bf16` or `fp16`.
        labels: The classes' names, in order.
        forward: A method's name or a function `(module, inputs)`, for a model that needs more
            than one tensor.
        layouts: Maps layer names or globs to layouts such as `"BTC:1"`, where the axes can't be
            told by running the model.
    """

    def __init__(
        self,
        module: nn.Module,
        shape: Sequence[int] | None = None,
        *,
        range: Sequence[float] = (0, 1),
        mean: PerInput = 0.0,
        std: PerInput = 1.0,
        device: str | torch.device = "auto",
        precision: str = "auto",
        labels: Sequence[str] | None = None,
        forward: str | Callable[[Any, Tensor], Any] | None = None,
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        self.module = unwrap(module)
        self.device = choose_device(device)
        self.precision = choice("precision", precision, ["auto", *PRECISIONS])
        self.labels = None if labels is None else [str(label) for label in labels]
        self.own_labels: Sequence[str] | None = None  # a hub's, used if they fit the logits
        self.layouts = dict(layouts or {})
        self.name, self.spec = type(self.module).__name__, ""
        self.source = ""  # a digest of the code and arguments that built the module
        self.weights_name = ""  # of the checkpoint, if it is not the model's own
        self.preparation = Preparation()
        if isinstance(forward, str) and not callable(getattr(self.module, forward, None)):
            raise FeatvizError(
                f"{self.name} has no method '{forward}'.", closest(forward, dir(self.module))
            )
        self._forward = forward
        self._probe: Probe | None = None
        self._structure: list[object] = []
        self._accepted: dict[object, bool] = {}
        self._movable: bool | None = None
        self.say = Notices()
        self._borrowed = False
        with plain_torch():
            if shape is None:
                with self.borrow():
                    shape = guess_shape(self.module, lambda x: self._call(x.to(self.weight)))
            self.shape = check_shape(shape)
            self.normalize = Normalization.of(self.shape, range, mean, std)

    def __repr__(self) -> str:
        return f"Network({self.name}, shape={self.shape}, device={self.device})"

    def layers(self, layer: str | Sequence[str] | None = None) -> LayerTable:
        """The model's layers in call order, as a list that prints as a table.

        Args:
            layer: A name, a glob, a list of them or `"all"`, to list only those layers.
        """
        with self.borrow():
            return self.catalog.table(layer)

    # The rest of this class serves featviz's own modules, and is not public.

    @contextlib.contextmanager
    def borrow(self) -> Iterator[None]:
        """Wrap every use of the module in this. Nested uses cost nothing."""
        if self._borrowed:
            yield
            return
        structure = _structure_of(self.module)
        if structure != self._structure:  # the user has changed the model since the last call
            self._structure, self._probe, self._accepted = structure, None, {}
            self._movable = None
        self._borrowed = True
        try:
            with current(self.device), borrowed(self.module), contextlib.ExitStack() as stack:
                if self.weight.device != self.device and self._can_move():
                    stack.enter_context(placed(self.module, self.device))
                yield
        except Exception as error:
            if isinstance(error, FeatvizError) or out_of_memory(error) or not culprit_of(error):
                raise
            raise FeatvizError(
                f"{culprit_of(error)} raised {brief(error)}",
                "For the traceback on the command line, set HYDRA_FULL_ERROR=1.",
            ) from error
        finally:
            self._borrowed = False

    def _can_move(self) -> bool:
        """Whether a module that lies on another device runs on the chosen one."""
        if self._movable is None and hasattr(self, "normalize"):  # not while guessing the shape
            inputs = self.normalize(probe_pictures(self.shape)[:1]).to(self.weight)
            faults = []
            for device in (inputs.device, self.device):  # the first makes lazy weights
                try:
                    with torch.no_grad(), placed(self.module, device):
                        self._call(inputs.to(device, copy=True))
                except Exception as error:
                    faults.append(brief(error))
            self._movable = len(faults) != 1  # what fails on both is for the probe to explain
            if not self._movable:
                self.say(
                    f"{self.name} fails on {self.device} ({faults[0]}), so it runs on "
                    f"{inputs.device}. Make its own tensors on the device of its input.",
                    warning=True,
                )
        return bool(self._movable)

    @property
    def probe(self) -> Probe:
        if self._probe is None:
            with self.borrow():
                inputs = self.normalize(probe_pictures(self.shape)).to(self.weight)
                found = probe(self.module, self._call, inputs)
                _check_batch_is_kept(found, self.shape)
            self._probe = found
            for doubt in _doubts(found, self.shape):
                self.say(f"{self.name} {doubt}", warning=True)
        return self._probe

    @property
    def names(self) -> Names:
        return Names(self.name, self.spec, self.module, self.probe)

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.names, self.layouts, self.labels, self.own_labels, self.say)

    @property
    def reader(self) -> Reader:
        parts = self.module, self._call, self.probe, self.weight, self.shape, self.normalize
        return Reader(*parts, self._accepted)

    @property
    def weight(self) -> Tensor:
        """A tensor with the module's own dtype and device."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        found = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        return torch.empty(0, device=self.device) if found is None else found

    def settings(self) -> dict[str, Any]:
        """All that changes what the module computes for a picture."""
        return {
            "weights": digest(self.module.state_dict(), length=16),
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

    def _call(self, inputs: Tensor) -> Any:
        with running("the model"), forgetting(self.module):
            if callable(self._forward):
                return self._forward(self.module, inputs)
            return (getattr(self.module, self._forward) if self._forward else self.module)(inputs)


def check_network(net: object) -> Network:
    if not isinstance(net, Network):
        raise FeatvizError(
            f"expected a Network, not {type(net).__name__}.",
            "Wrap a module with fv.Network(module, shape=...), or call fv.load(name).",
        )
    return net


def _structure_of(module: nn.Module) -> list[object]:
    """What decides the path of a forward pass: its modules, their flags and code, and shapes."""
    found: list[object] = [x.shape for x in module.parameters() if not nn.parameter.is_lazy(x)]
    for part in module.modules():
        own = (x for name, x in vars(part).items() if name != "training" and name[:1] != "_")
        found += [id(part), type(part).forward]
        found += [x for x in own if isinstance(x, bool | str) or inspect.isroutine(x)]
    return found


def _doubts(found: Probe, shape: tuple[int, ...]) -> Iterator[str]:
    """What the user should know of their model, each as the end of a sentence about it."""
    if found.dropout:
        yield (
            "applies dropout in eval mode: F.dropout is called without "
            "training=self.training. featviz switches it off."
        )
    if found.samples:
        yield (
            "gives different outputs for the same input, so it samples or keeps a state. "
            "A unit must rise by more than that noise, and its scores won't repeat exactly."
        )
    width, reorders = found.first_width or 0, found.functions & _REORDERINGS
    if width != shape[0] and width in shape[1:] and width <= _MOST_COLOURS and reorders:
        yield (
            f"takes {found.first_width} channels in its first convolution, but the shape "
            f"{list(shape)} is drawn as {shape[0]} channels. Give the shape with the channels "
            "first, and reorder the axes in a forward= function."
        )


def _check_batch_is_kept(found: Probe, shape: tuple[int, ...]) -> None:
    for layer in found.layers.values():
        if (
            layer.place == ("", 0, "")
            and len(layer.shape) == 2
            and layer.windows > 1
            and not found.selects
        ):
            raise FeatvizError(
                f"one image of the shape {list(shape)} gives {layer.windows} rows of output: "
                "a view(-1, n) has mixed up the batch.",
                "Set input.shape to the size that the model was trained on; size= is for pictures.",
            )
