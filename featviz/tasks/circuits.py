"""`task=circuits`: what each unit is made of and what it feeds, and the graph of a few units."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from featviz.analyses import circuits
from featviz.analyses.exemplars import ExemplarScan
from featviz.errors import log, plural
from featviz.images import pictures as files
from featviz.images.encoding import encode
from featviz.network import Layer, Network
from featviz.network.backward.lost_gradient import differentiating
from featviz.network.naming.blocks import stage_after, stage_before, stages_under
from featviz.objectives import Objective, Unit, channel
from featviz.objectives.scorer import read_layers, scores_on
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.destination import Destination
from featviz.runner.running import Summary, run_task
from featviz.runner.task import Output, Task, unusual
from featviz.scan import regions
from featviz.store import Record, Run, results
from featviz.store.records import CircuitRecord, Link, Links
from featviz.tasks.exemplars import stored_exemplars
from featviz.tasks.render import RenderTask

MOST_WITH_GRAPH = 8  # a larger selection gets its lists alone
_LISTED, _GRAPH_LEVELS, _GRAPH_WIDTH = 8, 4, 4

Destinations = Callable[[str], Destination]  # for each task's name


def run_circuits(task: CircuitsTask) -> Summary:
    """Store the circuits. Each unit in a graph then gets a picture, and a circuit of its own."""
    destination = task.destinations("circuits")
    summary, run = run_task(task, destination)
    if task.has_graph and destination.dry_run:
        most = len(task.units) * (_GRAPH_LEVELS * _GRAPH_WIDTH + 1)
        log.info(f"  and then up to {plural(most, 'picture')}, for the units in the graph")
    if not task.has_graph or destination.dry_run:
        return summary
    stored = [run.record(unit.layer, unit.key) for unit in task.units]
    levels = [
        x for record in stored if isinstance(record, CircuitRecord) for x in record.graph or ()
    ]
    nodes = [
        unit
        for level in sorted(levels, key=lambda level: level.layer)
        for unit in channel(level.layer, [x.channel for x in level.raising]).units(task.net)
    ]
    log.info("the pictures of the graph:")
    task.draw([*task.units, *nodes])
    if fed := [x for x in nodes if stage_before(task.net.names, task.net.catalog.layer(x.layer))]:
        log.info("the circuits of its units:")
        others = dataclasses.replace(task, units=fed, source=None, has_graph=False)
        run_task(others, task.destinations("nodes").whole())
    return summary


@dataclasses.dataclass
class CircuitsTask(Task[Unit]):
    """Without a `search`, each unit is measured on its picture as the `request` draws it."""

    name = "circuits"
    net: Network = dataclasses.field(init=False)
    request: Request
    search: ExemplarScan | None
    units: list[Unit]
    source: str | None
    has_graph: bool
    destinations: Destinations

    def __post_init__(self) -> None:
        self.net = self.request.net
        self.units = list({(unit.layer, unit.key): unit for unit in self.units}.values())
        self._scan = self.search.source.contents if self.search else None
        self._strongest: dict[tuple[str, str], list[int]] = {}
        self._drawn: Run | None = None

    def settings(self) -> dict[str, object]:
        source = self.source and self.net.catalog.layer(self.source).name
        if self.search is None:
            return {"source": source, "pictures": self._rendering([]).settings()}
        photos, top = self.search.source, self.search.top
        return {"source": source, "top": top, "images": photos.identity, "size": photos.shape[1:]}

    def about(self) -> dict[str, object]:
        source = unusual(source=(self.source, None))
        if self.search is None:
            return source | {"on": self.request.method.name} | self._rendering([]).about()
        return source | {"images": self.search.source.title} | unusual(top=(self.search.top, 8))

    def items(self) -> Iterator[Unit]:
        return iter(self.units)

    def targets(self, item: Unit) -> list[Unit]:
        return [item]

    def check(self, items: Sequence[Unit]) -> None:
        for unit in items:
            circuits.source_of(self.net, unit, self.source)

    def is_complete(self, run: Run, record: Record) -> bool:
        assert isinstance(record, CircuitRecord)
        return record.scan == self._scan and (record.graph is not None or not self.has_graph)

    def score_again(self, run: Run, item: Unit, record: Record) -> float:
        assert isinstance(record, CircuitRecord)
        if self.search is None:
            pictures = results.read_picture(run, record)[None]
        else:
            pictures = self.search.source.pictures([index for index, _ in record.photos])
        return float(scores_on(self.net, item, pictures).detach().mean())

    def prepare(self, items: Iterator[Unit]) -> None:
        """Find or draw what the units are measured on. Both are stored, and resume."""
        units = list(items)
        if self.search is None:
            log.info("no images= is given, so each unit is measured on its synthetic picture:")
            self._drawn = self.draw(units)
            return
        if self.search.source.count == 1:
            self._strongest = {(unit.layer, unit.key): [0] for unit in units}
            return
        # The same pass finds the crops of every unit that a page will link to.
        linked = {x.name for unit in units for x in self._levels(unit) if self.has_graph}
        names = [name for name in self.net.probe.layers if name in linked]
        others = list(channel(names, "all").units(self.net)) if names else []
        log.info("the units' photos:")
        search = dataclasses.replace(self.search, units=units + others)
        found = stored_exemplars(search, self.destinations("exemplars").whole())
        for unit, evidence in zip(units, found, strict=False):
            self._strongest[unit.layer, unit.key] = [photo.index for photo in evidence.strongest]

    def draw(self, units: Iterable[Unit]) -> Run:
        return run_task(self._rendering(list(units)), self.destinations("render").whole())[1]

    def compute(self, run: Run, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        for unit in items:
            indices, pictures = self._measured_on(unit)
            record = self._record(unit, indices, pictures)
            advance(1)
            yield Output(unit, record, functools.partial(_files, pictures))

    def _rendering(self, units: list[Unit]) -> RenderTask:
        return RenderTask(self.request, Objective(lambda _: iter(units)))

    def _measured_on(self, unit: Unit) -> tuple[list[int], Tensor | None]:
        """The photos' indices, and the pictures. A unit that is never finite has none."""
        if self.search is not None:
            indices = self._strongest[unit.layer, unit.key]
            return indices, self.search.source.pictures(indices) if indices else None
        assert self._drawn is not None
        record = self._drawn.done(unit.layer, unit.key)
        return [], results.read_picture(self._drawn, record)[None] if record else None

    def _levels(self, unit: Unit) -> list[Layer]:
        source = circuits.source_of(self.net, unit, self.source)
        levels = stages_under(self.net.names, source, _GRAPH_LEVELS)
        return [self.net.catalog.layer(level.name) for level in levels]

    def _record(self, unit: Unit, indices: list[int], pictures: Tensor | None) -> CircuitRecord:
        net, source = self.net, circuits.source_of(self.net, unit, self.source)
        kind = "picture" if self.search is None else "photos"
        photos = [(index, self.search.source.name(index)) for index in indices if self.search]
        record = functools.partial(CircuitRecord, measured_on=kind, photos=photos, scan=self._scan)
        found = None if pictures is None else circuits.measure(net, unit, source, pictures, kind)
        if (
            pictures is None
            or found is None
            or not math.isfinite(found.score + found.effects.sum())
        ):
            return record(
                status="failed",
                reason="its activation or gradient is NaN or infinite",
                activation=None,
                inputs=Links(layer=source.name, raising=[]),
                ablated=None,
                released=None,
            )
        inputs = self._links(source, found.effects)
        holding = [link.channel for link in inputs.lowering[: circuits.REMOVED]]
        lost = (
            circuits.lost_share(net, unit, source, holding, pictures, found.score)
            if holding
            else None
        )
        later = self._later(unit)
        changes = circuits.effects_on(net, unit, list(later.values()), pictures)
        links = {
            key: self._links(later[key], x) for key, x in zip(later, changes or (), strict=False)
        }
        return record(
            status="ok",
            activation=found.score,
            inputs=inputs,
            ablated=_finite(found.ablated),
            released=_finite(lost and -lost),
            outputs=links.get("outputs"),
            classes=links.get("classes"),
            graph=self._graph(unit, pictures) if self.has_graph else None,
        )

    def _later(self, unit: Unit) -> dict[str, Layer]:
        """The stage after the unit's, and the class scores, as far as there are any."""
        own, order = read_layers(self.net, [unit])[-1], list(self.net.probe.layers)
        logits = self.net.catalog.only_logits()
        found = {"outputs": stage_after(self.net.names, own), "classes": logits}
        if logits and found["outputs"] and found["outputs"].name == logits.name:
            del found["outputs"]
        return {
            key: self.net.catalog.layer(x.name)
            for key, x in found.items()
            if x and order.index(x.name) > order.index(own.base)
        }

    def _links(self, layer: Layer, effects: Tensor) -> Links:
        labels, effects = self.net.catalog.labels_of(layer), effects.nan_to_num(0, 0, 0)
        raising, lowering = (
            [
                Link(
                    channel=index,
                    effect=float(effects[index]),
                    label=labels[index] if labels else None,
                )
                for index in circuits.largest(sign * effects, _LISTED)
                if sign * effects[index] > 0
            ]
            for sign in (1, -1)
        )
        return Links(layer=layer.name, raising=raising, lowering=lowering)

    def _graph(self, unit: Unit, pictures: Tensor) -> list[Links]:
        """The channels with the largest effects at each level, and the effects between them."""
        layers = self._levels(unit)
        trace = differentiating(self.net, lambda: circuits.Trace(self.net, unit, layers, pictures))
        levels = [self._links(x, trace.effects(x)).raising[:_GRAPH_WIDTH] for x in layers]
        for (layer, nodes), (lower, below) in itertools.pairwise(zip(layers, levels, strict=True)):
            for node in nodes:
                effects = trace.effects_through(layer, node.channel, lower).nan_to_num(0, 0, 0)
                node.inputs = [(x.channel, float(effects[x.channel])) for x in below]
        if self.search is not None and len(pictures) == 1:
            for layer, nodes in zip(layers, levels, strict=True):
                self._locate(layer, nodes, pictures)
        pairs = zip(layers, levels, strict=True)
        return [Links(layer=layer.name, raising=nodes) for layer, nodes in pairs if nodes]

    @torch.no_grad()
    def _locate(self, layer: Layer, nodes: list[Link], photo: Tensor) -> None:
        """Note where on the one photo each node fires."""
        maps = self.net.reader.activations(self.net.normalize(photo), [layer])[layer.name]
        if nodes and maps.ndim == 4 and regions.lies_on_picture(self.net, layer):
            heat = regions.heat_maps(maps[:, [node.channel for node in nodes]])[0]
            marks = regions.boxes(heat, tuple(maps.shape[2:])), regions.as_text(heat)
            for node, box, rows in zip(nodes, *marks, strict=True):
                node.box, node.heat = box, rows


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _files(pictures: Tensor | None) -> dict[str, bytes]:
    """The unit's picture, or its best photo."""
    assert pictures is not None
    made = {".png": encode(files.to_image(pictures[0]))}
    return (
        made
        if files.fits_png(pictures.shape[1:])
        else made | {".npy": files.encode_array(pictures[0])}
    )
