"""`circuit`: which units of earlier layers a unit is made of, and what it feeds in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.features.circuits.effects import Trace, traced
from featviz.features.circuits.record import Link, Links, Wiring
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.images.figures import Shown, as_html, bars
from featviz.images.photo_set import Photos, PhotoSet
from featviz.network import Layer, Network, check_network
from featviz.network.batching import Batching
from featviz.network.naming.blocks import block_after, blocks_before, levels_under
from featviz.objectives import Objective, Unit, channel
from featviz.objectives.objective import check_objective
from featviz.objectives.removal import is_removable, without
from featviz.objectives.scorer import read_layers, scores_on
from featviz.objectives.terms import Channel, channel_means
from featviz.optimize.render import render
from featviz.records.evidence import Evidence
from featviz.scan.regions import Regions, as_text, fire_somewhere

GRAPH_LEVELS, GRAPH_WIDTH = 4, 4
_REMOVED, _LISTED = 5, 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Circuit(Wiring):
    """A unit's wiring, with the effect of every channel that feeds it."""

    layer: str
    channel: int | None
    source: str  # of several branches, the one with the largest effects
    score: float  # the unit's mean on the images that it was measured on
    all_effects: dict[str, Tensor] = field(repr=False)  # by branch
    title: str = field(repr=False)

    @property
    def effects(self) -> Tensor:
        return self.all_effects[self.source]

    def _repr_html_(self) -> str:
        links = self.inputs.raising + self.inputs.lowering[:4][::-1]
        note = f"Measured on its {self.measured_on}, where it scores {self.score:.3g}."
        if self.driving is not None and self.driving < len(self.photos):
            note += (
                f" Only {self.driving} of the {len(self.photos)} drive it half as hard as the best."
            )
        if self.ablated is not None and self.removed:
            left = self.score - self.ablated * abs(self.score)
            note += f" Without its top {self.removed[0]} inputs, it scores {left:.3g}."
        named = [(f"{x.layer or self.source}, channel {x.channel}", x.effect) for x in links]
        return as_html(f"{self.layer}, {self.title}", note, bars(named) if named else None)


@dataclass(frozen=True)
class Stimuli:
    """What a unit is measured on: its photos, or else its synthetic picture."""

    pictures: Tensor  # in 0..1
    photos: list[tuple[int, str]] = field(default_factory=list)
    driving: int | None = None

    @classmethod
    def strongest(cls, photos: PhotoSet, evidence: Evidence) -> Stimuli | None:
        """None for a unit that is never finite."""
        if not (best := evidence.strongest):
            return None
        halfway = (best[0].activation + (evidence.mean or 0)) / 2
        driving = sum(photo.activation >= min(halfway, best[0].activation) for photo in best)
        named = [(photo.index, photo.name) for photo in best]
        return cls(photos.pictures([photo.index for photo in best]), named, driving)


def circuit(
    net: Network,
    objective: Objective,
    source: str | None = None,
    images: Photos | None = None,
    top: int = 8,
    *,
    graph: bool = False,
    batch_size: int | str = "auto",
    normalized: bool = False,
) -> list[Circuit]:
    """Measure which channels of an earlier layer feed each unit, and which hold it back.

    Each result's `effects` has a value for each channel of `source`: its activation times the
    gradient of the unit's `score`, summed over positions and averaged over the images. Where
    several branches meet, `all_effects` has each. `inputs` lists the largest of either sign.
    `ablated` is the share of the score that really goes when the first five that raise it are
    removed. `outputs` and `classes` list what falls when the unit itself is removed. `measured_on`
    is `"photos"` or `"picture"`, and `driving` counts the photos that really drive the unit.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel(None, "goldfish")`.
        source: The earlier layer. By default, each block whose output the unit's layer takes.
        images: Photos, as `exemplars` takes them. Without any, each unit's synthetic picture is
            drawn and used, which says little about what the unit does on photos.
        top: On how many of a unit's strongest photos it is measured.
        graph: Also follow the largest effects down through four levels, as the result's `graph`.
        batch_size: How many pictures pass through the model at once, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    with check_network(net).borrow():
        units = list(check_objective(objective).units(net))
        measuring = Measuring(net, source, graph, Batching.on(net.device, batch_size))
        for unit in units:
            measuring.sources(unit)
        if images is None:
            drawn = render(net, objective, batch_size=batch_size)
            each = (None if x.status == "failed" else Stimuli(x.image[None]) for x in drawn)
        else:
            search = ExemplarScan.of(
                net, objective, images, top, None, batch_size, "auto", normalized
            )
            each = (Stimuli.strongest(search.scan.photos, x) for x in search.find(units))
        found = Shown[Circuit]()
        for unit, stimuli in zip(units, each, strict=True):
            if stimuli is None or (one := measuring.circuit(unit, stimuli)) is None:
                raise FeatvizError(f"{unit.layer}, {unit.title}, or its gradient, isn't finite.")
            found.append(one)
        return found


@dataclass(frozen=True)
class Measuring:
    """How circuits are measured. Its network must be borrowed."""

    net: Network
    source: str | None
    has_graph: bool
    batching: Batching

    def sources(self, unit: Unit) -> list[Layer]:
        """The named layer, which must come before the unit's, or else the blocks before that."""
        net = self.net
        first, order = read_layers(net, [unit])[0], list(net.probe.layers)
        before = blocks_before(net.names, net.catalog.layer(first.base))
        found = before if self.source is None else [net.catalog.layer(self.source)]
        if not found:
            raise FeatvizError(
                f"'{first.name}' is made from the picture itself, so no layer feeds it.",
                "Choose a later layer.",
            )
        if order.index(found[0].name) >= order.index(first.base):
            raise FeatvizError(
                f"the source '{found[0].name}' doesn't come before '{first.name}'.",
                "Name an earlier layer, or leave it out.",
            )
        return [net.catalog.layer(layer.name) for layer in found]

    def levels(self, unit: Unit) -> list[list[Layer]]:
        """The layers of each row of the unit's graph."""
        levels = levels_under(self.net.names, self.sources(unit), GRAPH_LEVELS)
        return [[self.net.catalog.layer(layer.name) for layer in level] for level in levels]

    def is_fed(self, unit: Unit) -> bool:
        return bool(blocks_before(self.net.names, self.net.catalog.layer(unit.layer)))

    def linked_units(self, units: Sequence[Unit]) -> list[Unit]:
        """Every channel of the layers that these units' graphs will pass through."""
        linked = {
            x.name for unit in units if self.has_graph for row in self.levels(unit) for x in row
        }
        names = [name for name in self.net.probe.layers if name in linked]
        return list(channel(names, "all").units(self.net)) if names else []

    def nodes(self, wirings: Sequence[Wiring]) -> list[Unit]:
        """The channels in these graphs, layer by layer."""
        rows = [row for wiring in wirings for row in wiring.graph or ()]
        places = sorted({(x.layer or row.layer, x.channel) for row in rows for x in row.raising})
        return [unit for place in places for unit in channel(*place).units(self.net)]

    def circuit(self, unit: Unit, stimuli: Stimuli) -> Circuit | None:
        """None if the unit or its gradient isn't finite."""
        pictures = stimuli.pictures
        score, effects = self.effects(unit, self.sources(unit), pictures)
        if not math.isfinite(score + sum(float(x.sum()) for x in effects.values())):
            return None
        inputs = self._links(effects)
        raising, lowering = inputs.raising[:_REMOVED], inputs.lowering[:_REMOVED]
        lost = [
            self.lost_share(unit, inputs.layer, x, pictures, score) for x in (raising, lowering)
        ]
        return Circuit(
            layer=unit.layer,
            channel=unit.channel,
            title=unit.title,
            source=inputs.layer,
            score=score,
            all_effects=effects,
            measured_on="photos" if stimuli.photos else "picture",
            photos=stimuli.photos,
            driving=stimuli.driving,
            inputs=inputs,
            branches=[(name, float(values.sum())) for name, values in effects.items()],
            ablated=lost[0],
            released=lost[1] and -lost[1],
            removed=(len(raising), len(lowering)),
            graph=self._graph(unit, stimuli) if self.has_graph else None,
            **self._downstream(unit, pictures),
        )

    def effects(
        self, unit: Unit, layers: Sequence[Layer], pictures: Tensor
    ) -> tuple[float, dict[str, Tensor]]:
        """The unit's mean score, and the effects of those of these layers that it depends on."""

        def read(trace: Trace) -> list[Tensor]:
            return [trace.score, *map(trace.effects, layers), *map(trace.reaches, layers)]

        score, *found = traced(self.net, unit, layers, pictures, self.batching, read)
        each = zip(layers, found, found[len(layers) :], strict=False)
        if not (effects := {layer.name: values for layer, values, reaches in each if reaches}):
            raise FeatvizError(
                f"'{unit.layer}' doesn't depend on '{layers[0].name}', so that isn't a source.",
                "Name a layer on the way to it.",
            )
        return float(score), effects

    @torch.no_grad()
    def lost_share(
        self, unit: Unit, layer: str, links: list[Link], pictures: Tensor, score: float
    ) -> float | None:
        """The share of the unit's `score` that goes when these channels are removed."""
        if not links or not score:
            return None
        terms = [Channel(link.layer or layer, link.channel) for link in links]
        edited = without(self.net, terms, self.net.shape[1:])
        scores = self.batching.map(lambda x: scores_on(edited, unit, x), pictures)
        left = float(torch.cat(scores).mean())
        return (score - left) / abs(score) if math.isfinite(left) else None

    @torch.no_grad()
    def _downstream(self, unit: Unit, pictures: Tensor) -> dict[str, Links]:
        """How much each channel of the next block, and each class, falls without the unit."""
        net, order = self.net, list(self.net.probe.layers)
        own, logits = read_layers(net, [unit])[-1], net.catalog.only_logits()
        after = block_after(net.names, own)
        named = {"outputs": None if logits and after and after.name == logits.name else after}
        later = {
            key: net.catalog.layer(x.name)
            for key, x in (named | {"classes": logits}).items()
            if x and order.index(x.name) > order.index(own.base)
        }
        if not later or unit.only is None or not is_removable(net, unit):
            return {}
        layers = list(later.values())
        edited = without(net, unit.terms, net.reader.space_for(layers, tuple(pictures.shape[2:])))

        def read(batch: Tensor) -> dict[str, Tensor]:
            inputs = net.reader.inputs_for(layers, batch)
            whole, left = (
                x.reader.activations(inputs, layers, channel_means) for x in (net, edited)
            )
            return {name: (whole[name] - left[name]).cpu() for name in whole}

        found = self.batching.map(read, pictures)
        falls = {x.name: torch.cat([one[x.name] for one in found]).mean(0) for x in layers}
        return {key: self._links({x.name: falls[x.name]}) for key, x in later.items()}

    def _links(self, effects: Mapping[str, Tensor]) -> Links:
        """The largest effects of each sign, over all these layers."""
        effects = {name: values.nan_to_num(0, 0, 0) for name, values in effects.items()}
        main, catalog = max(effects, key=lambda x: float(effects[x].abs().sum())), self.net.catalog
        links = []
        for name, values in effects.items():
            labels, order = catalog.labels_of(catalog.layer(name)), values.argsort(stable=True)
            links += [
                Link(
                    x,
                    float(values[x]),
                    labels[x] if labels else None,
                    None if name == main else name,
                )
                for x in sorted({*order[:_LISTED].tolist(), *order[-_LISTED:].tolist()})
            ]
        links.sort(key=lambda link: -abs(link.effect))
        raising, lowering = ([x for x in links if way * x.effect > 0][:_LISTED] for way in (1, -1))
        return Links(main, raising, lowering)

    def _graph(self, unit: Unit, stimuli: Stimuli) -> list[Links]:
        """The channels with the largest effects at each level, and the effects between them."""
        levels, pictures = self.levels(unit), stimuli.pictures
        layers = {layer.name: layer for level in levels for layer in level}
        effects = self.effects(unit, list(layers.values()), pictures)[1]
        reached = [
            {x.name: effects[x.name] for x in level if x.name in effects} for level in levels
        ]
        rows = [row for row in map(self._links, filter(None, reached)) if row.raising]
        nodes = [
            [(layers[x.layer or row.layer], x) for x in row.raising[:GRAPH_WIDTH]] for row in rows
        ]

        def read(trace: Trace) -> list[Tensor]:
            found = []
            for above, below in itertools.pairwise(nodes):
                for layer, link in above:
                    names = dict.fromkeys(lower.name for lower, _ in below)
                    through = {
                        x: trace.effects_through(layer, link.channel, layers[x]) for x in names
                    }
                    found.append(torch.stack([through[x.name][y.channel] for x, y in below]))
            return found

        wires, graph = (
            iter(traced(self.net, unit, list(layers.values()), pictures, self.batching, read)),
            [],
        )
        for row, level, below in itertools.zip_longest(rows, nodes, nodes[1:]):
            links = []
            for layer, link in level:
                sizes = next(wires).nan_to_num(0, 0, 0).tolist() if below else []
                inputs = [
                    (x.channel, size) for (_, x), size in zip(below or (), sizes, strict=True)
                ]
                link = replace(link, inputs=inputs)
                links.append(
                    self._located(layer, link, stimuli) if len(stimuli.photos) == 1 else link
                )
            graph.append(Links(row.layer, links))
        return graph

    @torch.no_grad()
    def _located(self, layer: Layer, link: Link, stimuli: Stimuli) -> Link:
        """The link with where on the one photo its channel fires."""
        inputs = self.net.reader.inputs_for([layer], stimuli.pictures)
        maps = self.net.reader.activations(inputs, [layer])[layer.name]
        regions, own = Regions.of(self.net, layer, tuple(inputs.shape[2:])), maps[:, [link.channel]]
        if not (regions and regions.is_flat and fire_somewhere(own)[1]):
            return link
        heat = regions.heat_maps(own)[0]
        return replace(link, box=regions.boxes(heat)[0], heat=as_text(heat)[0])
