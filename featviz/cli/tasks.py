"""The table of tasks that need a model. Importing this imports torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from featviz import methods
from featviz.analyses.exemplars import ExemplarScan, top_channel
from featviz.analyses.words import DESCRIBER, Describer, read_words
from featviz.cli.networks import network_of, other_settings
from featviz.cli.objective import is_expression, objective_of
from featviz.cli.reproduce import command_maker, model_command
from featviz.cli.settings import UNIT_KEYS, Settings
from featviz.errors import FeatvizError, log, plural
from featviz.gallery.layers import unit_url
from featviz.images.photo_set import PhotoSet
from featviz.network import Network
from featviz.objectives import Objective, channel
from featviz.objectives.channels import has_label
from featviz.optimize.request import Request
from featviz.privacy import publishable
from featviz.runner.destination import Destination, Shard
from featviz.runner.running import Summary, run_task
from featviz.store import is_own
from featviz.tasks.atlas import ICON_SIZE, AtlasTask
from featviz.tasks.circuits import MOST_WITH_GRAPH, CircuitsTask, run_circuits
from featviz.tasks.compare import CompareTask
from featviz.tasks.describe import describe_tasks
from featviz.tasks.exemplars import ExemplarsTask
from featviz.tasks.gradients import GradientsTask
from featviz.tasks.render import RenderTask


def _request(settings: Settings, net: Network) -> Request:
    switches = {key: True for key in ("minimize", "gray", "transparency") if getattr(settings, key)}
    names = "size", "steps", "seed", "images", "batch_size", "animate"
    options = {name: getattr(settings, name) for name in names}
    return Request.of(net, methods.load(settings.method, **switches), **options)


def _objective(settings: Settings, net: Network, channel: object = None) -> Objective:
    """`channel` stands in where the keys would name channels, and name none."""
    names_own = is_expression(settings.objective) or settings.text is not None
    layer = None if names_own else _layer(settings, net)
    has_channels = not names_own and settings.objective != "layer" and settings.head is None
    if settings.channel is None and has_channels:
        settings = settings.model_copy(update={"channel": channel})
    return objective_of(settings, layer)


def _search(settings: Settings, net: Network, objective: Objective) -> ExemplarScan:
    options = settings.top, settings.size, settings.batch_size, settings.workers
    return ExemplarScan.of(net, objective, _images(settings), *options)


def _render(settings: Settings) -> Summary:
    methods.load(settings.method)  # its mistakes show before the model is loaded
    net = network_of(settings)
    task = RenderTask(_request(settings, net), _objective(settings, net))
    return run_task(task, destination_of(settings, net))[0]


def _gradients(settings: Settings) -> Summary:
    images, net = _images(settings), network_of(settings)
    options = {name: getattr(settings, name) for name in ("size", "guided", "smooth", "seed")}
    task = GradientsTask(net, images, settings.layer, settings.channel, **options)
    return run_task(task, destination_of(settings, net))[0]


def _exemplars(settings: Settings) -> Summary:
    _images(settings)
    net = network_of(settings)
    task = ExemplarsTask(_search(settings, net, _objective(settings, net, "all")))
    return run_task(task, destination_of(settings, net))[0]


def _circuits(settings: Settings) -> Summary:
    net = network_of(settings)
    request = _request(settings.for_task("render"), net)
    with net.borrow():
        is_photo = settings.images is not None and Path(settings.images).expanduser().is_file()
        if is_photo and settings.channel is None and not settings.changed().keys() & UNIT_KEYS:
            objective = top_channel(_search(settings, net, channel(settings.layer, 0)))
        else:
            objective = _objective(settings, net)
        search = _search(settings, net, objective) if settings.images else None
        units = list(objective.units(net))

    alone = (settings.only or "").rpartition("/")[2].isdigit()
    has_graph = len(units) <= MOST_WITH_GRAPH and not alone

    def destinations(task: str) -> Destination:
        if task == "circuits":
            return destination_of(settings, net, alone=not has_graph)
        if task == "nodes":
            return destination_of(
                settings.model_copy(update={"source": None}), net, handed_on=True, alone=True
            )
        return destination_of(settings.for_task(task), net, handed_on=True)

    task = CircuitsTask(request, search, units, settings.source, has_graph, destinations)
    summary = run_circuits(task)
    if len(units) == 1 and not settings.dry_run:
        log.info(f"circuit: {unit_url(summary.folder, units[0].layer, units[0].key)}")
    return summary


def _describe(settings: Settings) -> Summary:
    describer = Describer(
        settings.describer or DESCRIBER, read_words(settings.words), settings.device
    )
    about: dict[str, object] = {
        x: publishable(x, y) for x in ("words", "describer") if (y := getattr(settings, x))
    }
    destination = dataclasses.replace(destination_of(settings), model_command=None)
    tasks = describe_tasks(destination.out, describer, settings.layers, settings.channel, about)
    return [run_task(task, destination)[0] for task in tasks][-1]


def _compare(settings: Settings) -> Summary:
    drawing, against = settings.for_task("render"), other_settings(settings).for_task("render")
    try:
        other = network_of(against)
    except FeatvizError as error:
        advice = "Where that model is another class, against_weights= takes the place of weights=."
        raise FeatvizError(f"against={settings.against}: {error}", advice) from error
    net = network_of(settings)
    with net.borrow(), other.borrow():
        shared = [x.name for x in net.catalog.select("all") if x.name in other.probe.layers]
        if not (settings.layer or shared):
            raise FeatvizError(
                "the two models have no layer's name in common.", "Name one with layer=."
            )
        layers = shared if settings.layer is None else settings.layer
        units = list(
            channel(layers, "all" if settings.channel is None else settings.channel).units(net)
        )
    source = (
        PhotoSet(settings.images, net.shape, net.preparation, is_own) if settings.images else None
    )

    def destinations(request: Request) -> Destination:
        keys = drawing if request.net is net else against
        return destination_of(keys, request.net, handed_on=True).whole()

    requests, name = (
        (_request(drawing, net), _request(against, other)),
        other.weights_name or other.name,
    )
    task = CompareTask(*requests, name, units, source, settings.top, destinations)
    return run_task(task, destination_of(settings, net))[0]


def _atlas(settings: Settings) -> Summary:
    _images(settings)
    net = network_of(settings)
    if settings.layer is None:
        raise FeatvizError("task=atlas maps one layer.", "Name it, as in layer=conv4.")
    icon = ICON_SIZE if len(net.shape) == 3 and min(net.shape[1:]) > ICON_SIZE else None
    with net.borrow():  # a model of one fixed size would only have the icon resampled
        fits = icon and net.reader.space_for(net.catalog.select(settings.layer), (icon, icon)) == (
            icon,
            icon,
        )
    drawing = settings.for_task("render").model_copy(
        update={"size": settings.size or (icon if fits else None)}
    )
    search = _search(settings.model_copy(update={"size": None}), net, channel(settings.layer, 0))
    return run_task(
        AtlasTask(_request(drawing, net), search, settings.grid), destination_of(settings, net)
    )[0]


_TASKS: dict[str, Callable[[Settings], Summary]] = {
    "render": _render,
    "gradients": _gradients,
    "exemplars": _exemplars,
    "circuits": _circuits,
    "describe": _describe,
    "compare": _compare,
    "atlas": _atlas,
}


def run(settings: Settings) -> None:
    if settings.task == "layers":
        net = network_of(settings)
        with net.borrow():
            log.info(repr(net.catalog.listing(settings.layer)))
        return
    destination_of(settings)  # a bad folder or shard shows before the model is loaded
    summary = _TASKS[settings.task](settings)
    if not settings.dry_run:
        log.info(f"gallery: {(summary.folder / 'index.html').absolute()}")
    if summary.failed:
        raise FeatvizError(
            f"{plural(summary.failed, 'unit')} failed; the others are finished.",
            "The gallery gives each reason, and the same command tries them again.",
        )


def destination_of(
    settings: Settings, net: Network | None = None, *, handed_on: bool = False, alone: bool = False
) -> Destination:
    """Work that is `handed_on` has plain channels in it, whatever objective the keys describe."""
    plain = settings.model_copy(update=dict.fromkeys(UNIT_KEYS))
    own, of_channel = (
        command_maker(x, net, alone=alone) for x in (settings, plain if handed_on else settings)
    )
    return Destination(
        Path(settings.out).expanduser(),
        Shard(settings.shard, settings.shards),
        settings.redo,
        settings.dry_run,
        settings.only,
        settings.name,
        lambda target: (of_channel if target.key.isdigit() else own)(target),
        model_command(settings, net),
    )


def _layer(settings: Settings, net: Network) -> str | list[str] | None:
    """None stands for the logits."""
    classes = settings.channel is not None and (settings.labels or has_label(settings.channel))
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
