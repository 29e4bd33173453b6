"""`task=circuits`: what each unit is made of and what it feeds, and the graph of a few units."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featviz.cli.job import Job
from featviz.cli.keys import UNIT_KEYS
from featviz.errors import log, plural
from featviz.features.circuits.analysis import GRAPH_LEVELS, GRAPH_WIDTH, Measuring, Stimuli
from featviz.features.circuits.record import CircuitRecord
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.features.exemplars.command import search_of
from featviz.features.exemplars.task import ExemplarsTask
from featviz.features.gradients.analysis import top_unit
from featviz.features.render.task import RenderTask
from featviz.gallery import unit_url
from featviz.network.batching import Batching
from featviz.objectives import Unit, channel
from featviz.objectives.scorer import mean_score
from featviz.optimize.request import Request
from featviz.progress import Advance
from featviz.runner.task import Output, Target, Task, UnitTask
from featviz.schema import unusual
from featviz.store import results

_MOST_WITH_GRAPH = 8  # a larger selection of circuits gets its lists alone


class CircuitsTask(UnitTask[Unit]):
    """Without a `search`, each unit is measured on its picture as the `request` draws it."""

    kind = CircuitRecord

    def __init__(
        self, units: list[Unit], measuring: Measuring, request: Request, search: ExemplarScan | None
    ) -> None:
        self.units, self.measuring, self.request, self.search = units, measuring, request, search
        self.net, self.photos = request.net, search.scan.photos if search else None

    def settings(self) -> dict[str, object]:
        source = self.measuring.source and self.net.catalog.layer(self.measuring.source).name
        if self.search is None:
            return {"source": source, "pictures": self.request.settings()}
        return {"source": source, "top": self.search.top, "size": self.search.scan.photos.shape[1:]}

    def about(self) -> dict[str, object]:
        source = unusual(source=(self.measuring.source, None))
        if self.search is None:
            return source | {"on": self.request.method.name} | self.request.about()
        return source | unusual(top=(self.search.top, 8))

    def check(self, items: Sequence[Unit]) -> None:
        for unit in items:
            self.measuring.sources(unit)
        super().check(items)

    def command_keys(self, target: Target) -> dict[str, object]:
        """Without `only=`, one unit alone would get a graph."""
        return {} if self.measuring.has_graph else {"only": f"{target.layer}/{target.key}"}

    def is_current(self, record: CircuitRecord) -> bool:
        lacks_graph = self.measuring.has_graph and record.value.graph is None
        return super().is_current(record) and not lacks_graph

    def needs(self, items: Iterator[Unit]) -> list[Task[Any]]:
        """The units' pictures, or their photos with those of all that a graph may link to."""
        if not (units := list(items)):
            return []
        if self.search is None:
            self._first: Any = RenderTask(self.request, units)
        elif self.search.scan.photos.count == 1:
            return []
        else:
            every = units + self.measuring.linked_units(units)
            self._first = ExemplarsTask(replace(self.search, units=every))
        return [self._first]

    def compute(self, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        for unit in items:
            stimuli = self._stimuli(unit)
            found = self.measuring.circuit(unit, stimuli) if stimuli else None
            advance(1)
            if stimuli is None or found is None:
                yield Output(unit, CircuitRecord.failed(self.measuring.sources(unit)[0].name))
            else:
                files = functools.partial(results.picture_files, stimuli.pictures[0])
                yield Output(unit, CircuitRecord(value=found, activation=found.score), files)

    def follow_ups(self) -> list[Task[Any]]:
        """Each unit in a graph gets a picture, and a circuit of its own."""
        if not self.measuring.has_graph:
            return []
        stored = (self.run.record(unit.layer, unit.key) for unit in self.units)
        nodes = self.measuring.nodes([x.value for x in stored if isinstance(x, CircuitRecord)])
        plain = replace(self.measuring, source=None, has_graph=False)
        fed = [unit for unit in nodes if plain.is_fed(unit)]
        more = [CircuitsTask(fed, plain, self.request, self.search)] if fed else []
        return [RenderTask(self.request, [*self.units, *nodes]), *more]

    def tell_last(self) -> None:
        if len(units := list(self.units)) == 1:
            log.info(f"circuit: {unit_url(self.run.path, units[0].layer, units[0].key)}")

    def score_again(self, item: Unit, record: CircuitRecord) -> float:
        if self.photos is None:
            return mean_score(self.net, item, results.read_picture(self.run, record)[None])
        return self.score_on_photos(item, *(index for index, _ in record.value.photos))

    def _stimuli(self, unit: Unit) -> Stimuli | None:
        if self.photos is None:
            drawn = self._first.run.done(unit.layer, unit.key)
            return drawn and Stimuli(results.read_picture(self._first.run, drawn)[None])
        if self.photos.count == 1:
            return Stimuli(self.photos.first()[None], [(0, self.photos.name(0))])
        return Stimuli.strongest(self.photos, self._first.stored(unit)[0])


def build(job: Job) -> list[CircuitsTask]:
    keys, net = job.settings, job.network()
    is_photo = keys.images is not None and Path(keys.images).expanduser().is_file()
    if is_photo and keys.channel is None and not keys.changed().keys() & UNIT_KEYS:
        first = search_of(job, net, channel(keys.layer, 0))
        top = top_unit(net, first.scan.photos.first(), first.units[0].layer)
        label = f" ({top.label})" if top.label else ""
        log.info(f"the top of {top.layer} is {top.channel}{label}")
        objective = channel(top.layer, top.channel or 0)
    else:
        objective = job.objective(net)
    search = search_of(job, net, objective) if keys.images else None
    units = list(objective.units(net))
    is_alone = (keys.only or "").rpartition("/")[2].isdigit()
    has_graph = len(units) <= _MOST_WITH_GRAPH and not is_alone
    if has_graph and keys.dry_run:
        most = len(units) * (GRAPH_LEVELS * GRAPH_WIDTH + 1)
        log.info(f"the graph will take up to {plural(most, 'picture')}")
    measuring = Measuring(net, keys.source, has_graph, Batching.on(net.device, keys.batch_size))
    request = job.request(net, needs_steps=not keys.images)
    return [CircuitsTask(units, measuring, request, search)]
