"""`circuit`: which units of an earlier layer a unit is made of, and what it feeds in turn."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from featviz import limits
from featviz.analyses.exemplars import ExemplarScan
from featviz.errors import BACKWARD, FeatvizError, running
from featviz.images.figures import Shown, as_html, bars
from featviz.images.photo_set import Photos
from featviz.network import Layer, Network, check_network
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.naming.blocks import stage_before
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.scorer import read_layers, scores_on
from featviz.objectives.terms import Channel, Direction, channel_means, widened
from featviz.optimize.render import render
from featviz.schema import checked

REMOVED = 5


@dataclass(frozen=True, eq=False)
class Circuit:
    """What the channels of the layer `source` do to one unit."""

    layer: str
    channel: int | None
    source: str
    score: float  # the unit's mean on the images that it was measured on
    ablated: float | None  # the share of that which goes without the five largest effects
    measured_on: str  # "photos" or "picture"
    effects: Tensor = field(repr=False)  # activation × gradient, for each channel of the source
    title: str = field(repr=False)

    def _repr_html_(self) -> str:
        ends = dict.fromkeys(largest(self.effects, 8) + largest(-self.effects, 4)[::-1])
        chart = bars([(f"channel {index}", float(self.effects[index])) for index in ends])
        lost = (
            ""
            if self.ablated is None
            else f" Removing the top five takes {self.ablated:.0%} of the score."
        )
        note = f"The effects of {self.source}, measured on its {self.measured_on}.{lost}"
        return as_html(f"{self.layer}, {self.title}", note, chart)


def circuit(
    net: Network,
    objective: Objective,
    source: str | None = None,
    images: Photos | None = None,
    top: int = 8,
) -> list[Circuit]:
    """Measure which channels of an earlier layer feed each unit, and which hold it back.

    Each result's `effects` has a value for each channel of `source`: its activation times the
    gradient of the unit's score, summed over positions and averaged over the images. `ablated` is
    the share of the score that really goes when the five largest are set to zero. `measured_on`
    is `"photos"` or `"picture"`.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel(None, "goldfish")`.
        source: The earlier layer. By default, the stage or block before the unit's.
        images: Photos, as `exemplars` takes them. Without any, each unit's synthetic picture is
            drawn and used, which says little about what the unit does on photos.
        top: On how many of a unit's strongest photos it is measured.
    """
    checked("top", top, limits.Top)
    with check_network(net).borrow():
        units = list(check_objective(objective).units(net))
        sources = [source_of(net, unit, source) for unit in units]
        if images is None:
            pictures = (result.image[None] for result in render(net, objective))
        else:
            search = ExemplarScan.of(net, objective, images, top, None, "auto", "auto")
            found = search.find(units, lambda _: None)
            if failed := [unit.title for unit, x in zip(units, found, strict=True) if not x.count]:
                raise FeatvizError(f"{failed[0]} is NaN or infinite on every photo.")
            pictures = (search.source.pictures([x.index for x in one.strongest]) for one in found)
        kind = "picture" if images is None else "photos"
        return Shown(measure(net, *x, kind) for x in zip(units, sources, pictures, strict=True))


def source_of(net: Network, unit: Unit, name: str | None) -> Layer:
    """The named layer, which must come before the unit's, or else the stage before that."""
    first, order = read_layers(net, [unit])[0], list(net.probe.layers)
    source = (
        stage_before(net.names, net.catalog.layer(first.base))
        if name is None
        else net.catalog.layer(name)
    )
    if source is None:
        raise FeatvizError(
            f"'{first.name}' is made from the picture itself, so no layer feeds it.",
            "Choose a later layer.",
        )
    if order.index(source.name) >= order.index(first.base):
        raise FeatvizError(
            f"the source '{source.name}' doesn't come before '{first.name}'.",
            "Name an earlier layer, or leave it out.",
        )
    return net.catalog.layer(source.name)


def measure(net: Network, unit: Unit, source: Layer, pictures: Tensor, measured_on: str) -> Circuit:
    """A unit's circuit on these pictures, which are in 0..1."""
    trace = differentiating(net, lambda: Trace(net, unit, [source], pictures))
    effects = trace.effects(source)
    ablated = lost_share(net, unit, source, largest(effects, REMOVED), pictures, trace.score)
    return Circuit(
        unit.layer,
        unit.channel,
        source.name,
        trace.score,
        ablated,
        measured_on,
        effects,
        unit.title,
    )


def largest(effects: Tensor, count: int) -> list[int]:
    return effects.argsort(descending=True, stable=True)[:count].tolist()


class Trace:
    """The outputs of some earlier layers on a unit's pictures, and its gradient at each."""

    def __init__(self, net: Network, unit: Unit, layers: Sequence[Layer], pictures: Tensor) -> None:
        self.count, self._outputs = len(pictures), {layer.name: list[Tensor]() for layer in layers}

        def tap(layer: Layer, output: Tensor) -> Tensor:
            # No gradient is needed before the earliest of them.
            kept = output.detach().requires_grad_() if layer is layers[-1] else output
            self._outputs[layer.name].append(kept)
            return kept.clone()

        with contextlib.ExitStack() as taps:
            for layer in layers:
                taps.enter_context(net.reader.editing(layer, tap))
            total = scores_on(net, unit, pictures).sum()
        self.score = float(total.detach()) / self.count
        self._gradients = dict(zip(self._outputs, self._back(total, layers), strict=True))
        for layer in (x for x in layers if any(found is None for found in self._gradients[x.name])):
            raise FeatvizError(
                f"'{unit.layer}' doesn't depend on '{layer.name}', so that can't be its source.",
                "Name a layer on the way to it.",
            )

    def effects(self, layer: Layer) -> Tensor:
        """Activation × gradient for each channel, averaged over the pictures."""
        return self._by_channel(layer, self._gradients[layer.name])

    def effects_through(self, layer: Layer, channel: int, earlier: Layer) -> Tensor:
        """The part of each earlier channel's effect that passes through this one."""
        pairs = zip(self._outputs[layer.name], self._gradients[layer.name], strict=True)
        total = sum(_by_channel(layer, x * gradient)[channel] for x, gradient in pairs)
        assert isinstance(total, Tensor)
        return self._by_channel(earlier, self._back(total, [earlier])[0])

    def _back(self, total: Tensor, layers: Sequence[Layer]) -> list[list[Tensor]]:
        outputs = [self._outputs[layer.name] for layer in layers]
        flat = list(itertools.chain(*outputs))
        found: Sequence[Tensor | None] = [None] * len(flat)
        if total.requires_grad and all(x.requires_grad for x in flat):
            with running(BACKWARD):
                found = torch.autograd.grad(total, flat, retain_graph=True, allow_unused=True)
        gradients = iter(found)
        return [[next(gradients) for _ in passes] for passes in outputs]  # type: ignore[misc]

    def _by_channel(self, layer: Layer, gradients: list[Tensor]) -> Tensor:
        pairs = zip(self._outputs[layer.name], gradients, strict=True)
        sums = [_by_channel(layer, x.detach() * gradient) for x, gradient in pairs]
        return torch.stack(sums).sum(0).float().cpu() / self.count


def lost_share(
    net: Network, unit: Unit, source: Layer, channels: list[int], pictures: Tensor, score: float
) -> float | None:
    """The share of the unit's `score` that goes when these channels are set to zero."""
    with torch.no_grad(), net.reader.editing(source, _zeroing(channels)):
        without = float(scores_on(net, unit, pictures).mean())
    return (score - without) / abs(score) if score else None


@torch.no_grad()
def effects_on(
    net: Network, unit: Unit, later: Sequence[Layer], pictures: Tensor
) -> list[Tensor] | None:
    """How much each channel of these layers falls when the unit is really taken out.

    None for a unit that isn't a channel or a direction, since only those can be taken out.
    """
    term = unit.only
    if not isinstance(term, Channel | Direction) or not later:
        return None
    edit = _zeroing([term.index]) if isinstance(term, Channel) else _projecting_out(term.vector)
    inputs = net.reader.inputs_for(later, pictures)
    whole = net.reader.activations(inputs, later, channel_means)
    with net.reader.editing(net.catalog.layer(unit.layer), edit):
        without = net.reader.activations(inputs, later, channel_means)
    return [(whole[x.name] - without[x.name]).mean(0).float().cpu() for x in later]


def _channels_last(layer: Layer, output: Tensor) -> Tensor:
    """A view. Special tokens are part of it, since a class token carries the unit's channel too."""
    assert layer.layout is not None
    axis = layer.layout.channel
    return output[..., None] if axis is None else output.movedim(axis, -1)


def _by_channel(layer: Layer, values: Tensor) -> Tensor:
    arranged = _channels_last(layer, widened(values))[None]
    return arranged.sum(tuple(range(arranged.ndim - 1)))


def _zeroing(channels: list[int]) -> Callable[[Layer, Tensor], Tensor]:
    def edit(layer: Layer, output: Tensor) -> Tensor:
        edited = output.clone()
        _channels_last(layer, edited).index_fill_(
            -1, torch.tensor(channels).long().to(output.device), 0
        )
        return edited

    return edit


def _projecting_out(vector: Tensor) -> Callable[[Layer, Tensor], Tensor]:
    def edit(layer: Layer, output: Tensor) -> Tensor:
        edited, along = output.clone(), torch.nn.functional.normalize(vector, dim=0).to(output)
        arranged = _channels_last(layer, edited)
        arranged -= (arranged @ along)[..., None] * along
        return edited

    return edit
