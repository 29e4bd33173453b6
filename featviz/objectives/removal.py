"""`remove`: a network in which some units are switched off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from featviz import facts
from featviz.errors import FeatvizError
from featviz.network import Layer, Network, check_network
from featviz.network.edits import Edit
from featviz.network.naming.logits import before_squashing
from featviz.network.probing.probe import probe_pictures
from featviz.objectives.objective import Objective, check_objective
from featviz.objectives.scorer import layers_named, scores_of
from featviz.objectives.switches import ProjectOut, Switch, ZeroChannels
from featviz.objectives.terms import Neuron, Site, Term
from featviz.objectives.unit import Unit

_MOST_CHECKED, _MOST_NAMED = 16, 6
_LEFT_OVER = 0.02  # of a unit's reading or its layer's usual value, which rounding may leave


def remove(net: Network, objective: Objective) -> Network:
    """A new network in which all of the objective's units are switched off. `net` is unchanged.

    A channel, a neuron, a class token's channel or a head is set to zero, and a direction or a
    prompt is projected out. A dictionary's feature is taken out along its decoder row, and a
    neutral response takes a concept's place. Of a sum, every term goes. The result has its own copy
    of the weights. Every function takes it, and its `module` has the edit when you call it.

    Args:
        net: The model, from `load`, `Network` or `remove`.
        objective: The units, such as `channel("conv4", [3, 9])`.
    """
    with check_network(net).borrow():
        units = check_objective(objective).units(net)
        terms = [term for unit in units for term in unit.terms]
    return remove_terms(net, terms)


def remove_terms(net: Network, terms: Sequence[Term]) -> Network:
    every = [*net.removed, *terms]
    with net.borrow():
        edits = _edits(net, every, net.shape[1:])
    edited = net.edited(edits, lasting=True)
    edited.removed = every
    edited.facts[facts.REMOVED] = facts.Fact(_named(every), facts.GIVEN, "they now read zero")
    _check(net, edited, every[:: -(-len(every) // _MOST_CHECKED)])
    return edited


def without(net: Network, terms: Sequence[Term], space: tuple[int, ...]) -> Network:
    """The same removal for inputs of this size, at no cost, and only for the present `borrow`."""
    return net.edited(_edits(net, [*net.removed, *terms], space), lasting=False)


def is_removable(net: Network, unit: Unit) -> bool:
    return all(
        term.switch([term], _site(net, net.catalog.layer(term.layer), [], net.shape[1:]))
        for term in unit.terms
        if not isinstance(term, Neuron)
    )


def _edits(net: Network, terms: Sequence[Term], space: tuple[int, ...]) -> list[Edit]:
    groups: dict[tuple[str, type, object], list[Term]] = defaultdict(list)
    for term in terms:
        groups[term.layer, type(term), getattr(term, "fingerprint", None)].append(term)
    switches: dict[str, list[Switch]] = defaultdict(list)
    for (name, _, _), alike in groups.items():
        switch = alike[0].switch(alike, _site(net, net.catalog.layer(name), alike, space))
        if switch is None:
            raise FeatvizError(
                f"{alike[0]} can't be removed, since only its function knows what it reads.",
                "Remove the channels or directions that it is made of, or a dictionary's file.",
            )
        switches[name].append(switch)
    edits = []
    for name, own in switches.items():
        layer = net.catalog.layer(name)
        # What the model returns is edited where it is made, which a forward= function calls too.
        is_plain_output = not layer.place[0] and layer.mark and not layer.mark.squashed
        maker = before_squashing(net.probe, layer) if is_plain_output else layer
        place = maker.place if maker.shape == layer.shape else layer.place
        edits += [Edit(place, net.probe.calls[place[0]], switch) for switch in _together(own)]
    return edits


def _site(net: Network, layer: Layer, terms: Sequence[Term], space: tuple[int, ...]) -> Site:
    assert layer.layout is not None
    grid: tuple[int, ...] = ()
    if any(isinstance(term, Neuron) for term in terms):
        with torch.no_grad():
            inputs = net.normalize(torch.full((1, net.shape[0], *space), 0.5))
            grid = tuple(net.reader.activations(inputs, [layer])[layer.name].shape[2:])
    places = net.measured.token_places(layer, space) if grid or layer.layout.amid else None
    return Site(layer.layout, layer.channels or 1, grid, places, layer.windows)


def _together(switches: list[Switch]) -> list[Switch]:
    """One layer's switches, such that a later one doesn't undo an earlier one.

    Directions go first, in one projection, which also holds the channels that are set to zero.
    """
    projections = [x for x in switches if isinstance(x, ProjectOut)]
    if not projections:
        return sorted(switches, key=lambda switch: isinstance(switch, ZeroChannels))
    axes = [torch.eye(len(x.chosen))[x.chosen] for x in switches if isinstance(x, ZeroChannels)]
    joint = replace(projections[0], vectors=torch.cat([*(x.vectors for x in projections), *axes]))
    return [joint, *(switch for switch in switches if not isinstance(switch, ProjectOut))]


@torch.no_grad()
def _check(net: Network, edited: Network, terms: Sequence[Term]) -> None:
    """What is removed must now read zero."""
    readings = []
    for one in (net, edited):
        with one.borrow():
            layers = layers_named(one, {term.layer for term in terms})
            found = one.reader.activations(one.normalize(probe_pictures(one.shape)), layers)
            scores = [scores_of(Unit.of(term), found).cpu().abs().max() for term in terms]
            readings.append((scores, {name: x.abs().mean().cpu() for name, x in found.items()}))
    (before, usual), (after, _) = readings
    for term, old, new in zip(terms, before, after, strict=True):
        if new > _LEFT_OVER * max(old, usual[term.layer]):
            raise FeatvizError(
                f"{term} still reads {new:.3g} after its removal.",
                "Units of different kinds in one layer may hold each other up: remove one kind.",
            )


def _named(terms: Sequence[Term]) -> str:
    names = list(dict.fromkeys(map(str, terms)))
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return " + ".join(names[:_MOST_NAMED]) + more
