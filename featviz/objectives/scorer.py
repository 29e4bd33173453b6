"""Score a batch of units of one form: one number for each image."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from featviz.network import Layer, Network
from featviz.network.backward.receptive_field import receptive_field
from featviz.network.layer import base_name
from featviz.objectives.terms import Match, Neuron, channel_means
from featviz.objectives.unit import Unit
from featviz.records.photos import Box

Activations = dict[str, Tensor]


def layers_named(net: Network, names: Collection[str]) -> list[Layer]:
    """These layers, in call order."""
    order = {name: place for place, name in enumerate(net.probe.layers)}
    return [net.catalog.layer(x) for x in sorted(names, key=lambda x: (order[base_name(x)], x))]


@torch.no_grad()
def means_on(net: Network, picture: Tensor, layer: str) -> Tensor:
    """Each channel's mean on one picture in 0..1, `(channels,)`."""
    inputs = net.normalize(picture[None])
    return net.reader.activations(inputs, [net.catalog.layer(layer)], channel_means)[layer][0]


def read_layers(net: Network, units: Sequence[Unit]) -> list[Layer]:
    """Every layer that these units read, in call order."""
    return layers_named(net, {term.layer for unit in units for term in unit.terms})


def scores_of(unit: Unit, activations: Activations) -> Tensor:
    """One unit's score on each image."""
    first = activations[unit.terms[0].layer]
    grids = {name: tuple(values.shape[2:]) for name, values in activations.items()}
    scorer = Scorer([unit] * len(first), 1, grids, first.device)
    return scorer.combine(scorer.terms(activations, {}))


def scores_of_all(units: Sequence[Unit], activations: Activations) -> Tensor:
    """`(images, units)`. Units of one form are read at once where their kind allows it."""
    columns = []
    for (_, is_one_term), group in itertools.groupby(units, lambda x: (x.form, bool(x.only))):
        alike = list(group)
        terms = [unit.terms[0] for unit in alike]
        first, values = terms[0], activations[terms[0].layer]
        if is_one_term and isinstance(first, Neuron):
            every = first.rivals(values, tuple(values.shape[2:]))
            columns.append(every[:, [unit.channel or 0 for unit in alike]])
        elif is_one_term and (maps := first.maps(terms, values)) is not None:
            columns.append(first.pooled(maps))
        else:
            columns.append(torch.stack([scores_of(unit, activations) for unit in alike], 1))
    return torch.cat(columns, 1)


def field_of(net: Network, unit: Unit, space: tuple[int, ...]) -> Box | None:
    """The receptive field of a unit made of neurons, if that is only part of the picture."""
    places = {(x.layer, x.at) if isinstance(x, Neuron) else None for x in unit.terms}
    if None in places or len(space) != 2:
        return None
    boxes = []
    if any(at for _, at in filter(None, places)):  # this refuses a place outside its layer
        mean_score(net, unit, torch.zeros(1, net.shape[0], *space))
    for name, at in filter(None, places):
        layer = net.catalog.layer(name)
        found = layer.spatial and receptive_field(net, layer, at, space)
        boxes.append(found.box if found else Box(0, 0, 1, 1))
    tops, lefts, bottoms, rights = zip(*boxes, strict=True)
    box = Box(min(tops), min(lefts), max(bottoms), max(rights))
    return None if box == (0, 0, 1, 1) else box


def scores_on(net: Network, unit: Unit, pictures: Tensor) -> Tensor:
    """One unit's score on each of some pictures in 0..1."""
    layers = read_layers(net, [unit])
    return scores_of(unit, net.reader.activations(net.reader.inputs_for(layers, pictures), layers))


@torch.no_grad()
def mean_score(net: Network, unit: Unit, pictures: Tensor) -> float:
    """Over a few pictures in 0..1, which pass one at a time."""
    return float(torch.cat([scores_on(net, unit, x) for x in pictures.split(1)]).mean())


class Scorer:
    """Each unit has `views` images in a row. `grids` is each layer's size on the final picture."""

    def __init__(
        self,
        units: Sequence[Unit],
        views: int,
        grids: dict[str, tuple[int, ...]],
        device: torch.device,
        *,
        drawing: bool = False,
    ) -> None:
        self.views, self.form = views, units[0].terms
        columns = zip(*(unit.terms for unit in units for _ in range(views)), strict=True)
        self._readers = [
            (c[0].guide if drawing else c[0].reader)(c, grids[c[0].layer], device) for c in columns
        ]
        self._lengths = [len(product) for _, product in units[0].parts]
        weights = torch.tensor([[weight for weight, _ in unit.parts] for unit in units])
        self._weights = weights.to(device)
        # (units, terms): whether a unit wants more or less of each term
        self.signs = weights.sign().repeat_interleave(torch.tensor(self._lengths), 1).to(device)

    def terms(self, activations: Activations, photos: Activations) -> Tensor:
        """`(units, terms)`, averaged over each unit's views."""
        columns = []
        for term, read in zip(self.form, self._readers, strict=True):
            values = activations[term.layer]
            columns.append(
                read(torch.cat([values, photos[term.layer]]) if isinstance(term, Match) else values)
            )
        return torch.stack(columns, 1).unflatten(0, (-1, self.views)).mean(1)

    def combine(self, terms: Tensor) -> Tensor:
        products = []
        for factors in terms.split(self._lengths, 1):
            product, *others = factors.unbind(1)
            for other in others:
                product = product * other
            products.append(product)
        return (torch.stack(products, 1) * self._weights).sum(1)
