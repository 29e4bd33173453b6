"""The table of tasks that need a model. Importing this imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
import torch

from featviz import methods
from featviz.analyses.exemplars import Search
from featviz.cli.commands import command_maker
from featviz.cli.objective import is_expression, objective_of
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log, plural
from featviz.models import load
from featviz.network import Network
from featviz.objectives import channel
from featviz.objectives.channels import has_label
from featviz.optimize.request import Request
from featviz.tasks.exemplars import ExemplarsTask
from featviz.tasks.gradients import GradientsTask
from featviz.tasks.render import RenderTask
from featviz.tasks.runner import Destination, Shard, run_task
from featviz.tasks.task import Task

_loaded: dict[str, Network] = {}  # the last model, for the next job of a sweep


def _render(settings: Settings) -> RenderTask:
    switches = {key: True for key in ("minimize", "gray", "transparency") if getattr(settings, key)}
    method, net = methods.load(settings.method, **switches), _network(settings)
    names = "size", "steps", "seed", "images", "batch_size", "animate"
    request = Request.of(net, method, **{name: getattr(settings, name) for name in names})
    layer = None if is_expression(settings.objective) else _layer(settings, net)
    return RenderTask(request, objective_of(settings, layer))


def _gradients(settings: Settings) -> GradientsTask:
    images, net = _images(settings), _network(settings)
    options = {name: getattr(settings, name) for name in ("size", "guided", "smooth", "seed")}
    return GradientsTask(net, images, settings.layer, settings.channel, **options)


def _exemplars(settings: Settings) -> ExemplarsTask:
    images, net = _images(settings), _network(settings)
    channels = "all" if settings.channel is None else settings.channel
    options = settings.top, settings.size, settings.batch_size, settings.workers
    return ExemplarsTask(Search.of(net, channel(_layer(settings, net), channels), images, *options))


_TASKS: dict[str, Callable[[Settings], Task[Any]]] = {
    "render": _render,
    "gradients": _gradients,
    "exemplars": _exemplars,
}


def run(settings: Settings) -> None:
    if settings.task == "layers":
        net = _network(settings)
        with net.borrow():
            log.info(repr(net.catalog.listing(settings.layer)))
        return
    destination = Destination(
        Path(settings.out).expanduser(),
        Shard(settings.shard, settings.shards),
        settings.redo,
        settings.dry_run,
        command_maker(settings, selects=not is_expression(settings.objective)),
    )
    summary, _ = run_task(_TASKS[settings.task](settings), destination)
    if not settings.dry_run:
        log.info(f"gallery: {(summary.folder / 'index.html').absolute()}")
    if summary.failed:
        raise FeatvizError(
            f"{plural(summary.failed, 'unit')} failed; the others are finished.",
            "The gallery gives each reason, and the same command tries them again.",
        )


def _network(settings: Settings) -> Network:
    layouts = dict.fromkeys(settings.layers, settings.layout) if settings.layout else None
    if settings.layout and not layouts:
        raise FeatvizError("layout= describes a layer.", "Name it with layer=.")
    names: tuple[str, ...] = (
        "weights",
        "model_args",
        "device",
        "precision",
        "labels",
        "forward",
        "trust_pickle",
    )
    names += ("weights_key",)
    options = {name: getattr(settings, name) for name in names} | dict(settings.input)
    key = repr((os.environ.get("FEATVIZ_COMMAND"), settings.model, options, layouts))
    if key not in _loaded:
        _loaded.clear()
        if "_target_" in repr(settings.model_args):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)  # the same random weights at every run
                options["model_args"] = hydra.utils.instantiate(
                    settings.model_args, _convert_="all"
                )
        _loaded[key] = load(settings.model, layouts=layouts, **options)
        log.info(f"loaded {_loaded[key].name} on {_loaded[key].device}")
    return _loaded[key]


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
