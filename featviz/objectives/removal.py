"""`remove`: a network in which some units are switched off.

The edit is made at the output of the named layer, and for `relu@1` only in that call. On an input
of another size, a neuron keeps its share of the way across. Some of the removed units are then made
to fire and read again, and must read zero.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from featviz.errors import FeatvizError, some_of
from featviz.network import Layer, Network, check_network
from featviz.network.edits import Change, Edit
from featviz.network.hooks import calls_under_way, listening
from featviz.network.naming.logits import before_squashing
from featviz.network.probing.probe import probe_pictures
from featviz.objectives.objective import Objective, check_objective
from featviz.objectives.scorer import layers_named, scores_of
from featviz.objectives.switches import ProjectOut, Switch, ZeroChannels, adding
from featviz.objectives.terms import Neuron, Site, Term
from featviz.objectives.unit import Unit
from featviz.records import facts

_MOST_CHECKED, _MOST_NAMED = 16, 6
_LEFT_OVER = 0.02  # of a unit's reading or its layer's usual value, which rounding may leave
_FIRES = 0.1  # of its layer's usual value: a unit that reads this much would fail the check
_STRENGTHS = 1, 8, 64, 512  # of a stimulus, against the layer's usual response


def remove(net: Network, objective: Objective | Sequence[Objective]) -> Network:
    """A new network in which all of the objective's units are switched off. `net` is unchanged.

    A channel, a neuron, a class token's channel or a head is set to zero, and a direction or a
    prompt is projected out. A dictionary's feature is taken out along its decoder row, and a
    neutral response takes a concept's place. Of a sum, every term goes. The result has its own copy
    of the weights. Every function takes it, and its `module` has the edit when you call it.

    Args:
        net: The model, from `load`, `Network` or `remove`.
        objective: The units, such as `channel("conv4", [3, 9])`, or a list of objectives.
    """
    if isinstance(objective, str | bytes) or not isinstance(objective, Sequence):
        objective = [objective]
    objectives = [check_objective(x) for x in objective]
    if not objectives:
        raise FeatvizError(
            "the list of what to remove is empty.",
            "Give at least one objective, such as a concept or fv.channel('conv2', 0).",
        )
    with check_network(net).borrow():
        terms = [term for x in objectives for unit in x.units(net) for term in unit.terms]
    return remove_terms(net, terms)


def remove_terms(net: Network, terms: Sequence[Term]) -> Network:
    every = [*net.removed, *terms]
    with net.borrow():
        edits = _with_scopes(net, _edits(net, every, net.shape[1:]))
    edited = net.edited(edits, lasting=True)
    edited.removed = every
    named = some_of(list(dict.fromkeys(map(str, every))), _MOST_NAMED, " + ")
    edited.facts[facts.REMOVED] = facts.Fact(named, facts.GIVEN, "they now read zero")
    _check(net, edited, edits, every[:: -(-len(every) // _MOST_CHECKED)])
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
    return [
        _edit(net, name, switch.change())
        for name, own in switches.items()
        for switch in _together(own)
    ]


def _edit(net: Network, name: str, change: Change) -> Edit:
    layer = net.catalog.layer(name)
    # What the model returns is edited where it is made, which a forward= function calls too.
    is_plain_output = not layer.place[0] and layer.mark and not layer.mark.squashed
    maker = before_squashing(net.probe, layer) if is_plain_output else layer
    place = maker.place if maker.shape == layer.shape else layer.place
    return Edit(place, net.probe.calls[place[0]], change)


@torch.no_grad()
def _with_scopes(net: Network, edits: list[Edit]) -> list[Edit]:
    """The calls of a reused module are counted within the smallest block that holds them all.

    So that block can be run alone, as a gradient checkpoint does, whatever the last pass left.
    """
    reused = {edit.place[0] for edit in edits if edit.calls > 1}
    if not reused:
        return edits
    blocks: dict[str, list[str]] = {}
    inputs = net.reader.probe_inputs()
    with calls_under_way(net.module) as under_way:

        def note(name: str, *_: object) -> None:
            around = [x.key[0] for x in under_way if net.probe.calls[x.key[0]] == 1]
            blocks[name] = [x for x in blocks.get(name, around) if x in around]

        with listening(net.module, reused, note):
            net.reader.call(inputs)
    return [replace(x, scope=["", *blocks.get(x.place[0], [])][-1]) for x in edits]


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


def _check(net: Network, edited: Network, edits: list[Edit], terms: Sequence[Term]) -> None:
    """What is removed must now read zero. What the probe pictures leave silent is made to fire."""
    (before, usual), (after, _) = _read(net, terms), _read(edited, terms)
    for term, old, new in zip(terms, before, after, strict=True):
        scale = usual[term.layer]
        if old <= _FIRES * scale and new <= _LEFT_OVER * scale:
            old, new = _read_stimulated(net, edits, term, scale or 1)
        if new > _LEFT_OVER * max(old, scale):
            raise FeatvizError(
                f"{term} still reads {new:.3g} after its removal.",
                "Units of different kinds in one layer may hold each other up: remove one kind.",
            )


def _read(net: Network, terms: Sequence[Term]) -> tuple[list[float], dict[str, float]]:
    """Each term's largest reading on the probe pictures, and each layer's usual value."""
    with net.borrow(), torch.no_grad():
        layers = layers_named(net, {term.layer for term in terms})
        found = net.reader.activations(net.normalize(probe_pictures(net.shape)), layers)
        scores = [float(scores_of(Unit.of(term), found).cpu().abs().max()) for term in terms]
        return scores, {name: float(x.abs().mean().cpu()) for name, x in found.items()}


def _read_stimulated(
    net: Network, edits: list[Edit], term: Term, scale: float
) -> tuple[float, float]:
    """Its reading without the edits and with them, once its stimulus is added to its layer."""
    with net.borrow():
        site = _site(net, net.catalog.layer(term.layer), [term], net.shape[1:])
        switch = term.switch([term], site)
        assert switch is not None
        vector = switch.stimulus()
        vector = vector * scale / vector.square().mean().sqrt()
        for strength in _STRENGTHS:
            push = _edit(net, term.layer, adding(site.layout, strength * vector))
            (old,), _ = _read(net.edited([push], lasting=False), [term])
            if old > _FIRES * scale:
                break
        (new,), _ = _read(net.edited([push, *edits], lasting=False), [term])
    return old, new
