"""The objective that the keys describe."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featviz import objectives
from featviz.cli.keys import UNIT_KEYS
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.models import user_code
from featviz.network import Network
from featviz.objectives import Objective, expressions
from featviz.objectives.channels import has_label
from featviz.scan.region_search import region_of
from featviz.scan.source_layer import default_source
from featviz.schema import choice
from featviz.store import is_own
from featviz.store.mixtures import stored_concepts

KINDS = ("channel", "neuron", "layer", "direction")


def is_expression(objective: str | None) -> bool:
    return "(" in (objective or "")


@dataclass(frozen=True)
class Named:
    """The user's functions, and the concepts in a gallery."""

    out: str

    def function(self, spec: str) -> Any:
        return user_code.find(spec)[0]

    def concepts(self, name: str, numbers: str, gallery: str | None = None) -> Objective:
        return stored_concepts(Path(gallery or self.out).expanduser(), name, numbers)


def parsed(text: str, settings: Settings) -> Objective:
    return expressions.parse(text, settings.power, Named(settings.out))


def objective_of(
    settings: Settings, net: Network, channels: object, expects_classes: bool
) -> Objective:
    """With `expects_classes`, a channel without a layer is a class, as it is with `labels`."""
    if settings.box is not None:
        return _region(settings, net)
    if is_expression(settings.objective) or settings.text is not None:
        return _base(settings, None)
    layer = _layer(settings, net, expects_classes or bool(settings.labels))
    if settings.channel is None and settings.objective != "layer" and settings.head is None:
        settings = settings.model_copy(update={"channel": channels})
    return _base(settings, layer)


def _layer(settings: Settings, net: Network, expects_classes: bool) -> str | list[str] | None:
    """None stands for the logits."""
    classes = settings.channel is not None and (expects_classes or has_label(settings.channel))
    plain = settings.objective in (None, "channel") and not (settings.at or settings.directions)
    if settings.layer is not None or (classes and plain):
        return settings.layer
    if "conv2" in net.probe.layers or net.names.stage("conv2"):
        log.info("no layer= is given, so conv2 is taken. For a class, name it or the last layer.")
        return "conv2"
    layers = net.layers()
    log.info(repr(layers))
    raise FeatvizError(
        f"choose one of {net.name}'s layers, listed above.",
        f"For example: layer={layers[len(layers) // 2].name}",
    )


def _region(settings: Settings, net: Network) -> Objective:
    _refuse_all_but(settings, "a region", "layer", "box", "photo")
    photo = settings.photo or settings.images
    if photo is None or not Path(photo).expanduser().is_file():
        raise FeatvizError(
            "box= is a part of one photo.", "Name it with photo=FILE. images= are then searched."
        )
    if settings.layers[1:]:
        raise FeatvizError("a region is compared in one layer.", "Name just one.")
    layer = settings.layers[0] if settings.layers else default_source(net).name
    first = net.photos(settings.images, is_own) if settings.photo and settings.images else None
    found = region_of(net, net.photos(photo, is_own, first=first), settings.box, layer)
    channels = ", ".join(str(channel) for channel, _ in found.channels)
    net.say(f"the channels of {found.layer} that respond to the box most: {channels}")
    if settings.photo is None:
        net.say("to search other photos for it, give this one as photo= and those as images=")
    return found


def _base(settings: Settings, layer: str | list[str] | None) -> Objective:
    if settings.objective and is_expression(settings.objective):
        laid_out = ["layer"] if settings.layout else []  # it then only says whose layout that is
        _refuse_all_but(settings, "a sum, which names its own units", "objective", *laid_out)
        return parsed(settings.objective, settings)
    if settings.text is not None:
        _refuse_all_but(settings, "a prompt", "text")
        return objectives.text(settings.text)
    if settings.head is not None or settings.sae is not None:
        if layer is None or settings.layer is None:
            raise FeatvizError("head= and sae= need a layer=.", "List them with task=layers.")
        if settings.sae is None:
            _refuse_all_but(settings, "a head", "layer", "head")
            return objectives.head(layer, settings.head)
        _refuse_all_but(settings, "a feature", "layer", "channel", "sae", "k", "token")
        return objectives.feature(
            layer, settings.sae, settings.channel or 0, settings.k, token=settings.token
        )
    # DeepDream and inversion work on a whole layer, unless a channel is named.
    whole = settings.method.get("whole_layer") and settings.channel is None
    implied = {"direction": settings.directions, "neuron": settings.at, "layer": whole or None}
    kind = settings.objective or next((k for k, x in implied.items() if x is not None), "channel")
    channel = 0 if settings.channel is None else settings.channel
    if choice("objective", kind, KINDS) == "channel":
        _refuse(settings, kind, "at", "directions")
        return objectives.channel(
            layer, channel, token=settings.token, pool=settings.pool or "mean"
        )
    _refuse(settings, kind, "token")
    if kind != "direction":
        _refuse(settings, kind, "pool")
    if layer is None:
        raise FeatvizError(f"objective={kind} needs a layer=.")
    if kind == "neuron":
        _refuse(settings, kind, "directions")
        return objectives.neuron(layer, channel, settings.at)
    if kind == "layer":
        _refuse(settings, kind, "channel", "at", "directions")
        return objectives.layer(layer)
    _refuse(settings, kind, "at")
    if settings.directions is None:
        raise FeatvizError("objective=direction needs directions=FILE (.npy, .pt or .safetensors).")
    return objectives.direction(
        layer, settings.directions, power=settings.power, rows=channel, pool=settings.pool or "mean"
    )


def _refuse_all_but(settings: Settings, kind: str, *used: str) -> None:
    _refuse(settings, kind, *(key for key in ("layer", "channel", *UNIT_KEYS) if key not in used))


def _refuse(settings: Settings, kind: str, *keys: str) -> None:
    for key in keys:
        if getattr(settings, key) is not None:
            raise FeatvizError(
                f"{key}= means nothing when the objective is {kind}.", "Leave it out."
            )
