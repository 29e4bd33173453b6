"""Builds `task=concepts` from its keys, and finds the targets that they name."""

from __future__ import annotations

from typing import Any

from featviz.cli.job import Job
from featviz.cli.keys import UNIT_KEYS
from featviz.errors import FeatvizError
from featviz.features.concepts.analysis import targets_of
from featviz.features.concepts.targets import Target, TargetPhotos
from featviz.features.concepts.task import ConceptsTask
from featviz.features.exemplars.command import search_of
from featviz.features.exemplars.task import ExemplarsTask
from featviz.features.render.task import RenderTask
from featviz.objectives import Objective, Unit
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.objective import Selection
from featviz.runner.task import Task
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.store.mixtures import StoredMixture


def build(job: Job) -> list[Task[Any]]:
    keys, net = job.settings, job.network()
    if keys.box is not None:
        region = job.objective(net)
        drawing = RenderTask(job.request(net), Selection(region, net))
        return [drawing, ExemplarsTask(search_of(job, net, region))]
    scan = job.scan(net)
    targets, given = _targets(job, scan)

    def evidence(units: list[Unit]) -> ExemplarsTask:
        return ExemplarsTask(search_of(job, net, Objective(lambda _: iter(units))))

    chosen = TargetPhotos(scan, targets, keys.count)
    return [ConceptsTask(chosen, job.request(net), evidence, keys.source, given)]


def _targets(job: Job, scan: PhotoScan) -> tuple[list[Target], StoredMixture | None]:
    """The targets, and the stored concepts that one photo is to be mapped with, if any."""
    keys, net, given, source = job.settings, scan.net, None, job.settings.source
    if keys.channel is not None or keys.changed().keys() & UNIT_KEYS:
        units = list(job.objective(net, expects_classes=True).units(net))
        term = units[0].only
        if not (isinstance(term, ConceptCode) and scan.photos.is_single):
            return targets_of(net, Objective(lambda _: iter(units)), source), None
        if source or len({unit.form for unit in units}) > 1 or "count" in keys.changed():
            raise FeatvizError(
                "a photo is mapped with one set of stored concepts, as they are.",
                f"Leave out source= and count=, and give objective=concept({term.name},all).",
            )
        weights, source = net.settings()["weights"], term.layer
        given = StoredMixture(term.name, term.layer, units[0].label, weights, term.mixture)
    elif keys.layer is not None:
        if source:
            raise FeatvizError(
                "source= is the layer that explains a target, but no channel= names one.",
                f"Add channel=, or leave out source= to split {keys.layers[0]} itself.",
            )
        return [Target.of(net, None, x.name) for x in net.catalog.select(keys.layer)], None
    classes = Classes.of(net)
    targets = (
        [Target.of(net, classes.unit(x), source) for x in _shown(scan, classes)] if classes else []
    )
    return targets or [Target.of(net, None, source)], given


def _shown(scan: PhotoScan, classes: Classes) -> list[int]:
    """The classes that have photos, or the likeliest one of a single photo."""
    photos = scan.photos
    if photos.is_single:
        return classes.ranked(photos.first())[:1] if classes.labels else []
    numbers = map(classes.matching(photos), photos.classes.values())
    return sorted({number for number in numbers if number is not None})
