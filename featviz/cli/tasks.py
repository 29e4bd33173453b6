"""Builds each task that needs a model from its keys, and runs it. Importing this imports torch."""

from __future__ import annotations

import contextlib
import functools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from featviz import limits, methods
from featviz.cli.export import export
from featviz.cli.networks import network_of, other_settings
from featviz.cli.objective import is_expression, objective_of
from featviz.cli.reproduce import commands_for, concept_commands, run_commands
from featviz.cli.settings import UNIT_KEYS, Settings
from featviz.errors import FeatvizError, closest, log, plural
from featviz.features.atlas.analysis import icon_size, mappable
from featviz.features.atlas.task import AtlasTask
from featviz.features.audit import command as audit
from featviz.features.audit.task import AuditTask, EvaluateTask
from featviz.features.circuits.analysis import GRAPH_LEVELS, GRAPH_WIDTH, Measuring
from featviz.features.circuits.task import CircuitsTask
from featviz.features.compare.analysis import shared_scan
from featviz.features.compare.task import CompareTask
from featviz.features.concepts import command as concepts
from featviz.features.concepts.targets import TargetPhotos
from featviz.features.concepts.task import ConceptsTask
from featviz.features.describe.describer import DESCRIBER, Describer, read_words
from featviz.features.describe.stored_units import best_units, runs_by_model
from featviz.features.describe.task import DescribeTask
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.features.exemplars.task import ExemplarsTask
from featviz.features.gradients.analysis import top_unit
from featviz.features.gradients.on_photos import PhotoGradients
from featviz.features.gradients.task import GradientsTask
from featviz.features.render.task import RenderTask
from featviz.features.triggers.analysis import TriggerSearch
from featviz.features.triggers.task import TriggersTask
from featviz.features.tuning.task import TuningTask
from featviz.gallery.layers import unit_url
from featviz.network import Network
from featviz.network.batching import Batching
from featviz.objectives import Objective, Unit, channel
from featviz.objectives.channels import has_label
from featviz.objectives.objective import Selection
from featviz.optimize.request import Request
from featviz.records.privacy import publishable
from featviz.runner.destination import Commands, Destination, Shard
from featviz.runner.running import run_task
from featviz.runner.task import Task
from featviz.scan.photo_scan import PhotoScan

_MOST_WITH_GRAPH = 8  # a larger selection of circuits gets its lists alone
_MOST_UNNAMED = 10  # classes, for which triggers are drawn without a channel=
_METHOD_KEYS = ("minimize", "gray", "transparency", "norm")
_NEED_PHOTOS = ("gradients", "exemplars", "atlas", "concepts", "triggers", "evaluate", "audit")


class Job:
    """One job's keys, and the models that it has loaded. Those stay borrowed until it ends."""

    def __init__(self, settings: Settings, borrowing: contextlib.ExitStack) -> None:
        self.settings, self._borrowing = settings, borrowing
        self._keys: dict[Network, Settings] = {}

    def network(self, settings: Settings | None = None) -> Network:
        net = network_of(settings or self.settings)
        self._borrowing.enter_context(net.borrow())
        self._keys[net] = settings or self.settings
        return net

    def request(self, net: Network, size: int | None = None) -> Request:
        """How this network's pictures are drawn."""
        keys = self._keys[net].for_task("render")
        is_measured = self.settings.task != "render" and not (
            self.settings.task == "circuits" and self.settings.images
        )
        if keys.steps == 0 and is_measured:
            raise FeatvizError(
                f"task={self.settings.task} needs drawn pictures.", "Leave out steps=0."
            )
        switches = {k: x for k, x in keys.changed().items() if k in _METHOD_KEYS}
        names = "steps", "seed", "images", "batch_size", "animate", "mask"
        options = {name: getattr(keys, name) for name in names}
        return Request.of(net, methods.load(keys.method, **switches), keys.size or size, **options)

    def objective(self, net: Network, channels: object = None) -> Objective:
        """`channels` stand in where the keys would name channels, and name none."""
        keys = self.settings
        names_own = is_expression(keys.objective) or keys.text is not None
        names_own |= keys.box is not None
        layer = None if names_own else _layer(keys, net)
        has_channels = not names_own and keys.objective != "layer" and keys.head is None
        if keys.channel is None and has_channels:
            keys = keys.model_copy(update={"channel": channels})
        return objective_of(keys, net, layer)

    def search(self, net: Network, objective: Objective) -> ExemplarScan:
        keys = self.settings
        options = keys.top, keys.size, keys.batch_size, keys.workers
        return ExemplarScan.of(net, objective, _images(keys), *options)

    def commands(self, task: Task[Any], *, is_own: bool) -> Commands:
        net = task.net if isinstance(task.net, Network) else None
        keys = (self._keys[net] if net else self.settings).for_task(task.kind.task)
        alone = isinstance(task, CircuitsTask) and not task.measuring.has_graph
        keys = keys if is_own else keys.model_copy(update={"source": None})
        if task.kind.has_own_page:
            return run_commands(keys, net)
        if self.settings.task in ("concepts", "audit") and not is_own:
            return concept_commands(keys, net)
        return commands_for(keys, net, is_own=is_own, alone=alone)


def _render(job: Job) -> list[Task[Any]]:
    methods.load(job.settings.method)  # its mistakes show before the model is loaded
    net = job.network()
    return [RenderTask(job.request(net), Selection(job.objective(net), net))]


def _gradients(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    search = job.search(net, channel(keys.layer, 0 if keys.channel is None else keys.channel))
    limits.selection((search.scan.photos.count or 0) * len(search.units))
    options = {name: getattr(keys, name) for name in ("guided", "smooth", "seed")}
    of_top = keys.channel is None
    return [GradientsTask(PhotoGradients(net, search.scan.photos, search.units, of_top, options))]


def _exemplars(job: Job) -> list[Task[Any]]:
    net = job.network()
    return [ExemplarsTask(job.search(net, job.objective(net, "all")))]


def _circuits(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    is_photo = keys.images is not None and Path(keys.images).expanduser().is_file()
    if is_photo and keys.channel is None and not keys.changed().keys() & UNIT_KEYS:
        first = job.search(net, channel(keys.layer, 0))
        top = top_unit(net, first.scan.photos.first(), first.units[0].layer)
        log.info(f"the top of {top.layer} is {top.channel}" + f" ({top.label})" * bool(top.label))
        objective = channel(top.layer, top.channel or 0)
    else:
        objective = job.objective(net)
    search = job.search(net, objective) if keys.images else None
    units = list(objective.units(net))
    is_alone = (keys.only or "").rpartition("/")[2].isdigit()
    has_graph = len(units) <= _MOST_WITH_GRAPH and not is_alone
    if has_graph and keys.dry_run:
        most = len(units) * (GRAPH_LEVELS * GRAPH_WIDTH + 1)
        log.info(f"the graph will take up to {plural(most, 'picture')}")
    measuring = Measuring(net, keys.source, has_graph, Batching.on(net.device, keys.batch_size))
    return [CircuitsTask(units, measuring, job.request(net), search)]


def _describe(job: Job) -> list[Task[Any]]:
    keys = job.settings
    describer = Describer(keys.describer or DESCRIBER, read_words(keys.words), keys.device)
    about = {x: publishable(x, y) for x in ("words", "describer") if (y := getattr(keys, x))}
    models = runs_by_model(Path(keys.out).expanduser())
    if keys.remove is not None:  # only the models that were edited so
        word = f"remove={publishable('remove', keys.remove)}"
        models = [x for x in models if any(word in shlex.split(y.info.command or "") for y in x)]
    found = filter(None, (best_units(runs, keys.layers) for runs in models))
    tasks = [DescribeTask(units, keys.channel, describer, keys.images, about) for units in found]
    if not (tasks := [task for task in tasks if any(task.items())]):
        stored = [name for runs in models for run in runs for name in run.filled_layers()]
        raise FeatvizError(
            f"'{keys.out}' has no pictures or photos of {', '.join(keys.layers) or 'any unit'}.",
            closest(keys.layers[0], stored) if keys.layers else "",
            "Draw some first, or scan photos with task=exemplars.",
        )
    return list(tasks)


def _compare(job: Job) -> list[Task[Any]]:
    keys, against = job.settings, other_settings(job.settings)
    try:
        other = job.network(against)
    except FeatvizError as error:
        advice = "Where that model is another class, against_weights= takes the place of weights=."
        raise FeatvizError(f"against={keys.against}: {error}", advice) from error
    net = job.network()
    shared = [x.name for x in net.catalog.select("all") if x.name in other.probe.layers]
    if not (keys.layer or shared):
        raise FeatvizError(
            "the two models have no layer's name in common.", "Name one with layer=."
        )
    objective = channel(keys.layer or shared, "all" if keys.channel is None else keys.channel)
    scan = shared_scan(net, other, keys.images, keys.batch_size, False)
    requests = job.request(net), job.request(other)
    return [CompareTask(list(objective.units(net)), scan, *requests, keys.top)]


def _atlas(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    if keys.layer is None:
        raise FeatvizError("task=atlas maps one layer.", "Name it, as in layer=conv4.")
    layers = [mappable(net, layer.name) for layer in net.catalog.select(keys.layer)]
    scan = PhotoScan.of(net, _images(keys), None, keys.batch_size, keys.workers)
    return [AtlasTask(layers, scan, job.request(net, icon_size(net, layers)), keys.grid)]


def _concepts(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    if keys.box is not None:
        region = job.objective(net)
        drawing = RenderTask(job.request(net), Selection(region, net))
        return [drawing, ExemplarsTask(job.search(net, region))]
    scan = PhotoScan.of(net, _images(keys), None, keys.batch_size, keys.workers)
    targets, given = concepts.targets_in(keys, scan, lambda: job.objective(net))

    def evidence(units: list[Unit]) -> ExemplarsTask:
        return ExemplarsTask(job.search(net, Objective(lambda _: iter(units))))

    chosen = TargetPhotos(scan, targets, keys.count)
    return [ConceptsTask(chosen, job.request(net), evidence, keys.source, given)]


def _triggers(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    scan = PhotoScan.of(net, _images(keys), None, keys.batch_size, keys.workers)
    search = TriggerSearch(scan, keys.size, keys.steps, keys.seed)
    if keys.channel is not None:
        return [TriggersTask(search, list(channel(keys.layer, keys.channel).units(net)))]
    if search.classes.count > _MOST_UNNAMED:
        raise FeatvizError(
            f"{net.name} has {search.classes.count:,} classes, and each takes many steps.",
            "Name some with channel=, or ask for channel=all.",
        )
    return [TriggersTask(search, [search.classes.unit(x) for x in range(search.classes.count)])]


def _tuning(job: Job) -> list[Task[Any]]:
    net = job.network()
    return [TuningTask(job.request(net), list(job.objective(net).units(net)))]


def _audit(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    study, command = audit.study_of(keys, net), functools.partial(audit.fix_command, keys, net)
    export(keys, net)
    if keys.task == "audit":
        return [AuditTask(study, command, job.request(net))]
    return [EvaluateTask(study, command)]


_BUILDERS: dict[str, Callable[[Job], list[Task[Any]]]] = {
    "render": _render,
    "gradients": _gradients,
    "exemplars": _exemplars,
    "circuits": _circuits,
    "describe": _describe,
    "compare": _compare,
    "atlas": _atlas,
    "concepts": _concepts,
    "triggers": _triggers,
    "tuning": _tuning,
    "evaluate": _audit,
    "audit": _audit,
}


def run(settings: Settings) -> None:
    with contextlib.ExitStack() as borrowing:
        job, own = Job(settings, borrowing), list[Task[Any]]()
        if settings.task == "layers":
            return log.info(repr(job.network().catalog.listing(settings.layer)))
        destination = Destination(  # a bad folder or shard shows before the model is loaded
            Path(settings.out).expanduser(),
            Shard(settings.shard, settings.shards),
            settings.redo,
            settings.dry_run,
            settings.only,
            settings.name,
            lambda task: job.commands(task, is_own=task in own),
        )
        if settings.task in _NEED_PHOTOS:
            _images(settings)
        own += _BUILDERS[settings.task](job)
        summaries = [run_task(task, destination) for task in own]
    if not settings.dry_run:
        if isinstance(own[0], CircuitsTask) and len(units := list(own[0].units)) == 1:
            log.info(f"circuit: {unit_url(summaries[0].folder, units[0].layer, units[0].key)}")
        if isinstance(own[0], ConceptsTask):
            concepts.report(own[0])
        log.info(f"gallery: {(summaries[-1].folder / 'index.html').absolute()}")
    if failed := sum(summary.failed for summary in summaries):
        raise FeatvizError(
            f"{plural(failed, 'unit')} failed; the others are finished.",
            "The gallery gives each reason, and the same command tries them again.",
        )


def _layer(settings: Settings, net: Network) -> str | list[str] | None:
    """None stands for the logits."""
    expects_classes = settings.labels or settings.task == "concepts"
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


def _images(settings: Settings) -> str:
    if settings.images is None:
        raise FeatvizError(f"task={settings.task} works on photos.", "Add images=FILE_OR_FOLDER.")
    return settings.images
