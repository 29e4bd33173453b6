"""`Network`: a module, its input, and what a probe has learned about its layers."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import html
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from featviz.digest import digest
from featviz.errors import FeatvizError, Notices, brief, closest, running
from featviz.images.folders import Skip
from featviz.images.photo_set import Photos, PhotoSet
from featviz.images.preparation import Preparation
from featviz.network import questions
from featviz.network.borrow import borrowed, plain_torch, unwrap
from featviz.network.copies import copy_module, own_tensor
from featviz.network.devices.choice import PRECISIONS, choose_device
from featviz.network.devices.placement import move, placed
from featviz.network.edits import Edit, Restart, install
from featviz.network.input_check import check_input
from featviz.network.input_shape import find_shape
from featviz.network.inputs import Normalization, PerInput, check_shape
from featviz.network.layer import Layer
from featviz.network.learned import Learned, check_probe, structure_of
from featviz.network.measuring import Measurements
from featviz.network.naming.catalog import Catalog
from featviz.network.naming.names import LayerTable, Names
from featviz.network.pedigree import Pedigree
from featviz.network.probing.probe import Probe, probe, probe_pictures
from featviz.network.reader import Reader, Tap, tap_on
from featviz.records import facts
from featviz.records.facts import ASSUMED, GIVEN, STATED, Fact
from featviz.records.privacy import publishable
from featviz.schema import choice


class Network:
    """A model, and how to feed it. The module is borrowed and never changed.

    A picture in 0..1 reaches the model as `(lo + picture * (hi - lo) - mean) / std`. Each call
    sees the module's current weights. If none of `range`, `mean` and `std` is given, the picture is
    passed as it is, and featviz asks if the model's batch norms or labelled photos refute that.

    Args:
        module: Any PyTorch module that takes a batch of pictures.
        shape: One input's shape, `(channels, *space)`. Left out, it is the one that the module
            states, or the only one that it runs on.
        range: `(lo, hi)`, the values that black and white have before `mean` and `std`.
        mean: One number, one for each channel, or a whole image.
        std: The same forms as `mean`.
        crop: The share of a resized photo that is kept, such as 0.875, or `"squash"`. By default,
            the shorter side is resized to fit, and the centre is kept.
        interpolation: How photos are resized: `bilinear`, `bicubic`, `lanczos` or `nearest`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: What the steps run in: `auto`, `fp32`, `bf16` or `fp16`.
        labels: The classes' names, in order.
        forward: A method's name or a function `(module, inputs)`, for a model that needs more
            than one tensor. `"channels_last"` is for one that takes `(batch, *space, channels)`.
        layouts: Maps layer names or globs to layouts such as `"BTC:1"`, where the axes can't be
            told by running the model.
    """

    members: Sequence[Network] = ()  # only an ensemble has any

    def __init__(
        self,
        module: nn.Module,
        shape: Sequence[int] | None = None,
        *,
        range: Sequence[float] | None = None,
        mean: PerInput | None = None,
        std: PerInput | None = None,
        crop: float | str | None = None,
        interpolation: str | None = None,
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
        self.label_numbers: Sequence[int] | None = None  # each class's, in the file of labels
        self.training_photos: PhotoSet | None = None  # from a folder of classes
        self.layouts = dict(layouts or {})
        self.pedigree = Pedigree(type(self.module).__name__)
        self.facts: dict[str, Fact] = {}
        self.removed: Sequence[Any] = ()  # the terms that are switched off
        self.say = Notices()
        if forward == "channels_last":
            forward = _channels_last
        if isinstance(forward, str) and not callable(getattr(self.module, forward, None)):
            raise FeatvizError(
                f"{self.name} has no method '{forward}'.", closest(forward, dir(self.module))
            )
        self._forward = forward
        self._learned = Learned([], Measurements(self))
        self._restart = Restart()
        self._taps: list[Tap] = []
        self._borrowed = self._checked = False
        with plain_torch(), questions.gathering():
            basis, evidence, stated = GIVEN, "", dict[str, Any]()
            if shape is None:
                with borrowed(self.module, self.device):  # where it lies: a move needs the shape
                    found = find_shape(self.module, lambda x: self._call(x.to(self.weight)))
                shape, basis, evidence = found
                stated = getattr(self.module, "pretrained_cfg", {})
            self.shape = check_shape(shape)
            self.facts[facts.SHAPE] = Fact("×".join(map(str, self.shape)), basis, evidence)
            is_given = any(x is not None for x in (range, mean, std))
            if not (is_given or forward) and len(stated.get("mean", ())) == self.shape[0]:
                mean, std = stated["mean"], stated["std"]
            self.normalize = Normalization.of(
                self.shape,
                (0, 1) if range is None else range,
                0 if mean is None else mean,
                1 if std is None else std,
            )
            self.facts[facts.SCALE] = Fact(self.normalize.summary(), GIVEN if is_given else ASSUMED)
            own = Preparation.of_timm(stated) if "crop_pct" in stated else Preparation()
            self.preparation = own.given(crop, interpolation, range)
            if len(self.shape) == 3:
                basis = GIVEN if crop is not None else STATED if "crop_pct" in stated else ASSUMED
                self.facts[facts.PHOTOS] = Fact(self.preparation.summary(self.shape[1:]), basis)
            if questions.are_open():
                self.check_input()

    def __repr__(self) -> str:
        return f"Network({self.name}, shape={self.shape}, device={self.device})"

    def _repr_html_(self) -> str:
        return f"<b>{html.escape(self.name)}</b>{facts.as_table(self.all_facts())}"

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
        structure = structure_of(self.module)
        if structure != self._learned.structure:  # the user has changed the model since
            self._learned = Learned(structure, Measurements(self))
        self._borrowed = True
        try:
            with borrowed(self.module, self.device), contextlib.ExitStack() as stack:
                if self.weight.device != self.device and self._can_move():
                    stack.enter_context(placed(self.module, self.device))
                yield
        finally:
            self._borrowed = False

    @property
    def name(self) -> str:
        return self.pedigree.name

    @property
    def class_names(self) -> Sequence[str]:
        """The user's labels, or else the hub's, which needn't fit the logits."""
        return self.labels or self.pedigree.labels or ()

    @property
    def variant(self) -> str:
        """What tells it from other models of its name: whose weights it has, and what it lacks."""
        weights, removed = self.facts.get(facts.WEIGHTS), self.facts.get(facts.REMOVED)
        usual = "pretrained" if weights and weights.basis == STATED else ""
        file = self.pedigree.weights_name
        own = "random weights" if file == "none" else file or usual
        return ", ".join(filter(None, [own, f"without {removed.value}" if removed else ""]))

    @property
    def title(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    @property
    def has_own_forward(self) -> bool:
        return self._forward is not None

    def check_input(self, photos: PhotoSet | None = None) -> None:
        """Call this before pictures are passed through the model. It raises if one is in doubt."""
        if photos is not None or not self._checked:
            with self.borrow(), questions.gathering():
                source = photos or self.training_photos
                check_input(self.reader, self.catalog, self.facts, self.label_numbers, source)
            self._checked = True

    def all_facts(self) -> dict[str, Fact]:
        """The facts, with each warning about the model."""
        found = dict(self.facts)
        if self.labels is not None:
            found.setdefault(facts.LABELS, Fact(f"{len(self.labels):,} names", GIVEN))
        for number, text in enumerate(self.say.warnings, 1):
            found[f"Warning {number}"] = Fact(publishable("message", text), facts.MEASURED)
        return found

    def has_in_code(self, text: str) -> bool:
        """Whether the code of the model's classes has this very string in it."""
        owners = {inspect.getmodule(type(part)) for part in self.module.modules()}
        files = {*self.pedigree.code, *(getattr(owner, "__file__", None) for owner in owners)}
        sources = (Path(file).read_bytes() for file in files if file and Path(file).is_file())
        return any(f"{mark}{text}{mark}".encode() in code for code in sources for mark in "'\"")

    def settle(self) -> None:
        """Move a module that featviz built to the chosen device for good, if it runs there."""
        with self.borrow():
            is_movable = self._learned.is_movable
        if is_movable:
            move(self.module, self.device)

    def photos(
        self,
        images: Photos,
        skip: Skip,
        shape: tuple[int, ...] | None = None,
        normalized: bool = False,
        first: PhotoSet | None = None,
    ) -> PhotoSet:
        """These photos as this model takes them, by default at its own size.

        A command's second set names its `first`, whose scale and classes it shares.
        """
        return PhotoSet(
            images,
            shape or self.shape,
            self.preparation,
            skip,
            undo=self.normalize.undo if normalized else None,
            labels=self.labels,
            label_numbers=self.label_numbers,
            own_labels=self.pedigree.labels,
            first=first,
        )

    def _can_move(self) -> bool:
        """Whether a module that lies on another device runs on the chosen one."""
        learned = self._learned
        if learned.is_movable is None:
            inputs = self.normalize(probe_pictures(self.shape)[:1]).to(self.weight)
            faults = []
            for device in (inputs.device, self.device):  # the first makes lazy weights
                try:
                    with torch.no_grad(), placed(self.module, device):
                        self._call(inputs.to(device, copy=True))
                except Exception as error:
                    faults.append(brief(error))
            learned.is_movable = len(faults) != 1  # what fails on both is for the probe to explain
            if not learned.is_movable:
                self.say(
                    f"{self.name} fails on {self.device} ({faults[0]}), so it runs on "
                    f"{inputs.device}. Make its own tensors on the device of its input.",
                    warning=True,
                )
        return bool(learned.is_movable)

    @property
    def probe(self) -> Probe:
        if self._learned.probe is None:
            with self.borrow():
                inputs = self.normalize(probe_pictures(self.shape)).to(self.weight)
                found = probe(self.module, self._call, inputs)
            check_probe(found, self.name, self.shape, self.say)
            self._learned.probe = found
        return self._learned.probe

    @property
    def measured(self) -> Measurements:
        return self._learned.measured

    @property
    def names(self) -> Names:
        return Names(self.name, self.pedigree.spec, self.module, self.probe)

    @property
    def catalog(self) -> Catalog:
        return Catalog(
            self.names, self.layouts, self.labels, self.pedigree.labels, self.say, self.measured
        )

    @property
    def reader(self) -> Reader:
        parts = self.module, self._call, self.probe, self.weight, self.shape, self.normalize
        return Reader(*parts, self._learned.accepted, self._taps, self.measured.places_to_arrange)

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
            "source": digest(self.pedigree.source or repr(self.module), self._forward),
            "shape": list(self.shape),
            "normalization": digest(self.normalize),
            "layouts": self.layouts,
            "removed": digest(sorted(digest(term.kind, term) for term in self.removed)),
        }

    def twin(self, module: nn.Module) -> Network:
        """This network over a private copy of the module, which needs no borrowing."""
        found, twin = self.probe, copy.copy(self)
        twin.module, twin._borrowed, twin._taps = module, True, []
        twin._learned = dataclasses.replace(self._learned, structure=[], probe=found)
        return twin

    def tapped(self, layer: Layer, change: Callable[[Layer, Tensor], Tensor]) -> Network:
        """A twin in which `change` replaces a layer's output. It may take other sizes for that."""
        twin = self.twin(self.module)
        twin._taps = [tap_on(layer, change)]
        twin._learned.accepted = {k: x for k, x in self._learned.accepted.items() if x}
        return twin

    def edited(self, edits: Sequence[Edit], *, lasting: bool) -> Network:
        """A network over a copy of the module with these edits.

        A `lasting` one has weights of its own. Any other is a twin, for use within one `borrow`.
        """
        with plain_torch():
            twin = self.twin(copy_module(self.module, own_tensor if lasting else lambda x: x))
        if self._forward is not None and any(not edit.place[0] for edit in edits):
            raise FeatvizError(
                "with forward=, the model's output is made by that function and can't be edited.",
                "Name the layer that gives it.",
            )
        is_whole = self._forward is None
        twin._restart = install(twin.module, edits, self._restart, is_called_whole=is_whole)
        if lasting:
            twin._borrowed, twin.facts = False, dict(self.facts)
        return twin

    def _call(self, inputs: Tensor) -> Any:
        self._restart()
        with running("the model"), self._learned.forgetting.of(self.module):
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


def _channels_last(module: nn.Module, inputs: Tensor) -> Any:
    return module(inputs.movedim(1, -1).contiguous())
