"""`feature`: the units of a sparse autoencoder."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, running
from featviz.images.synthetic import trial_pictures
from featviz.network import Layer, Layers, Network
from featviz.network.batching import Batching
from featviz.network.devices.placement import StraysMoved
from featviz.network.layer import CLASS_TOKEN, base_name
from featviz.network.modes import GATES
from featviz.objectives.channels import Channels, select
from featviz.objectives.dictionaries import Dictionary
from featviz.objectives.dictionary_files import read_dictionary
from featviz.objectives.objective import Objective, chosen_layers
from featviz.objectives.switches import SilenceFeatures, Switch
from featviz.objectives.terms import Reader, Site, Term, as_rows
from featviz.objectives.unit import Unit
from featviz.records.privacy import publishable
from featviz.schema import checked, choice

Encoder = Callable[[Tensor], Tensor]
_TRIAL_ROWS = 256
_MOST_UNEXPLAINED = 1.0  # past this, the mean would be a better reconstruction


@dataclass(frozen=True)
class Feature(Term):
    kind = "feature"
    index: int
    sae: Dictionary | Encoder = field(compare=False)
    fingerprint: str
    file: str = field(compare=False)

    @property
    def shared(self) -> object:
        return self.fingerprint

    @classmethod
    def reader(
        cls, terms: Sequence[Feature], grid: tuple[int, ...], device: torch.device
    ) -> Reader:
        def read(values: Tensor) -> Tensor:
            pairs = zip(terms, values.split(1), strict=True)
            return torch.stack([cls.maps([term], image).mean() for term, image in pairs])

        return read

    @classmethod
    def guide(cls, terms: Sequence[Feature], grid: tuple[int, ...], device: torch.device) -> Reader:
        """A code has no gradient while it is off, so the steps raise what goes into its gate."""
        sae, indices = terms[0].sae, torch.tensor([term.index for term in terms]).to(device)
        if not isinstance(sae, Dictionary):
            return lambda values: (
                _before_gate(sae, as_rows(values)).mean(1).gather(1, indices[:, None])[:, 0]
            )
        own = sae.to(device)
        rows, biases = own.encoder[indices], own.bias[indices]
        return lambda values: (
            ((own.normalized(as_rows(values)).mean(1) - own.centre) * rows).sum(1) + biases
        )

    @classmethod
    def maps(cls, terms: Sequence[Feature], activations: Tensor) -> Tensor:
        sae, rows = terms[0].sae, as_rows(activations).flatten(0, 1)
        indices = torch.tensor([term.index for term in terms]).to(rows.device)
        if isinstance(sae, Dictionary):
            codes = sae.to(rows.device).codes(rows, indices)
        else:
            codes = _encoded(sae, rows)[:, indices]
        by_image = codes.unflatten(0, (len(activations), -1)).mT
        return by_image.reshape(-1, len(terms), *activations.shape[2:])

    @classmethod
    def switch(cls, terms: Sequence[Feature], site: Site) -> Switch | None:
        """A function that gives codes doesn't say which way lowers them."""
        sae, features = terms[0].sae, sorted({term.index for term in terms})
        return SilenceFeatures(site.layout, sae, features) if isinstance(sae, Dictionary) else None

    def __str__(self) -> str:
        parts = base_name(self.layer), self.file, str(self.index)
        return f"feature({', '.join(filter(None, parts))})"


def feature(
    layer: Layers,
    sae: str | os.PathLike[str] | Encoder,
    channels: Channels = 0,
    k: int | None = None,
    *,
    token: str | None = None,
) -> Objective:
    """The mean code of a sparse autoencoder's feature, over a layer's positions.

    A feature that is off has no gradient, so the steps raise the value before its ReLU or TopK, and
    the curve shows that value. The recorded activation is always the true code.

    Args:
        layer: The layer that the dictionary was trained on.
        sae: A file or folder of ViT-Prisma, SAELens, saev or overcomplete, a module with an
            `encode` method, or a function from `(..., channels)` to codes.
        channels: The features: numbers, `"0-15"` or `"all"`. Each is a unit of its own.
        k: How many features TopK keeps, where the file doesn't say. 0 stands for a plain ReLU.
        token: `"cls"` for a dictionary of the class token, where its file doesn't say so.
    """
    if token is not None:
        choice("token", token, ["cls"])
    k = checked("k", k, limits.Count | None)
    if isinstance(sae, str | os.PathLike):
        found = read_dictionary(Path(sae).expanduser(), k)
        file = publishable("sae", sae)
        parts: tuple[Dictionary | Encoder, str, str] = found, found.fingerprint, file
    elif callable(sae) and k is None:
        is_autoencoder = isinstance(sae, nn.Module) and callable(getattr(sae, "encode", None))
        parts = _Encoding(sae) if is_autoencoder else sae, digest(sae), ""  # type: ignore[arg-type]
    else:
        raise FeatvizError("sae must be a file, a folder, or a function that needs no k.")
    counts: weakref.WeakKeyDictionary[Network, dict[str, int]] = weakref.WeakKeyDictionary()

    def units(net: Network) -> Iterator[Unit]:
        known = counts.setdefault(net, {})
        for one in chosen_layers(net, layer):
            of_class_token = token or getattr(parts[0], "class_token", False)
            name = one.name + CLASS_TOKEN if of_class_token else one.name
            if name not in known:
                known[name] = _count_features(net, net.catalog.layer(name), parts[0])
            for index in select(channels, known[name], "the dictionary", None):
                yield Unit.of(Feature(name, index, *parts))

    return Objective(units)


@torch.no_grad()
def _count_features(net: Network, layer: Layer, sae: Dictionary | Encoder) -> int:
    """Try the dictionary on the layer, and refuse it if it belongs to another."""
    if isinstance(sae, Dictionary) and sae.encoder.shape[1] != layer.channels:
        raise FeatvizError(
            f"the dictionary takes {sae.encoder.shape[1]} channels, "
            f"but '{layer.base}' has {layer.channels}.",
            "Name the layer that it was trained on.",
        )
    inputs = net.normalize(trial_pictures(net.shape))
    batching = Batching.on(net.device)

    def some_rows(own: Layer) -> Tensor:
        found = batching.map(lambda x: net.reader.activations(x, [own])[own.name], inputs)
        rows = torch.cat([as_rows(x).flatten(0, 1) for x in found])
        return rows[:: len(rows) // _TRIAL_ROWS | 1].clone()

    rows = some_rows(layer)
    if not isinstance(sae, Dictionary):
        count = _encoded(sae, rows).shape[-1]
        if isinstance(sae, nn.Module) and count == layer.channels and _widens(sae, count):
            raise FeatvizError(
                f"this {type(sae).__name__} has no encode method, and returns {count} numbers for "
                f"{count} channels: that is its reconstruction, and not its codes.",
                "Pass a function that gives the codes, such as lambda x: sae.encoder(x).relu().",
            )
        return count
    _check_hook(net, layer, sae.hook)
    unexplained = sae.to(rows.device).unexplained(rows)
    if unexplained > _MOST_UNEXPLAINED:
        view = layer.name.removeprefix(layer.base)
        alike = [x for x in net.names.distinct() if x.channels == layer.channels and x.batched]
        alike = [net.catalog.layer(x.name + view) for x in alike if x.shape == layer.shape]
        others = {x.name: some_rows(x) for x in alike}
        errors = {name: sae.to(x.device).unexplained(x) for name, x in others.items()}
        said = f"the dictionary's error on '{layer.base}' is {unexplained:.1f} times its variance"
        if errors and errors[best := min(errors, key=errors.__getitem__)] < _MOST_UNEXPLAINED / 2:
            raise FeatvizError(
                f"{said}, but only {errors[best]:.2f} times on '{base_name(best)}'.",
                f"Name the layer that it was trained on: layer={base_name(best)}",
            )
        net.say(f"{said}, and it fits no other layer of this model either.", warning=True)
    return len(sae.encoder)


def _widens(module: nn.Module, channels: int) -> bool:
    return any(
        x.ndim == 2 and channels in x.shape and max(x.shape) != min(x.shape)
        for x in module.parameters()
    )


def _check_hook(net: Network, layer: Layer, hook: str) -> None:
    """Names differ between libraries, but a block's number is the same in all of them."""
    stated, own = (re.search(r"(?<=[._])\d+(?=\.|$)", name) for name in (hook, layer.base))
    if not (stated and own):
        return
    before, number = layer.base[: own.start()], int(stated[0]) - hook.endswith("resid_pre")
    is_block = hook.endswith(("resid_post", "resid_pre"))
    meant = f"{before}{number}" if is_block else f"{before}{number}{layer.base[own.end() :]}"
    wanted = net.probe.layers.get(meant)
    is_same = wanted and wanted.mark and layer.mark and wanted.mark.values == layer.mark.values
    if meant != layer.base and not is_same:
        raise FeatvizError(
            f"the dictionary's config says that it was trained on {hook}, not '{layer.base}'.",
            f"Name that layer: layer={meant}" if wanted else f"{net.name} has no such layer.",
            "To try it here all the same, take the hook's name out of a copy of its config.",
        )


@dataclass(frozen=True)
class _Encoding:
    """An autoencoder's codes. Its `forward` would give the reconstruction."""

    autoencoder: Any

    def __call__(self, rows: Tensor) -> Tensor:
        modes = [(part, part.training) for part in self.autoencoder.modules()]
        try:
            found = self.autoencoder.eval().encode(rows)
        finally:
            for part, training in modes:
                part.training = training
        if not isinstance(found, tuple):
            return found
        if len(found) != 2 or not all(x.is_floating_point() for x in found):
            raise FeatvizError(
                f"the autoencoder's encode returns {len(found)} values, so its codes are in doubt.",
                "Pass a function that returns them alone.",
            )
        return found[1]  # ViT-Prisma, saev and overcomplete put what goes into the gate first


def _encoded(encoder: Encoder, rows: Tensor) -> Tensor:
    with running("the sae function"), StraysMoved(rows.device):
        codes = encoder(rows)
    if not isinstance(codes, Tensor) or codes.shape[:-1] != rows.shape[:-1]:
        got = list(codes.shape) if isinstance(codes, Tensor) else type(codes).__name__
        raise FeatvizError(
            f"the sae function must turn {list(rows.shape)} into codes, not {got}.",
            "If the codes are one of several results, pick them, as in lambda x: sae(x)[1].",
        )
    return codes


def _before_gate(encoder: Encoder, rows: Tensor) -> Tensor:
    """What first goes into a ReLU or TopK of the codes' shape, or else the codes."""
    with _GateInputs() as seen:
        codes = _encoded(encoder, rows.flatten(0, 1))
    first = next((x for x in seen.inputs if x.shape == codes.shape), codes)
    return first.unflatten(0, rows.shape[:2])


class _GateInputs(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if (name in GATES or name == "topk") and args and getattr(args[0], "requires_grad", False):
            self.inputs.append(args[0].clone())
        return func(*args, **(kwargs or {}))
