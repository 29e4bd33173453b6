"""Which targets the keys of `task=concepts` name, and what the console says of their concepts."""

from __future__ import annotations

from collections.abc import Callable

from featviz.cli.settings import UNIT_KEYS, Settings
from featviz.errors import FeatvizError, log
from featviz.features.concepts.analysis import targets_of
from featviz.features.concepts.record import ConceptsRecord
from featviz.features.concepts.targets import Target
from featviz.features.concepts.task import ConceptsTask
from featviz.gallery import unit_url
from featviz.objectives import Objective
from featviz.objectives.concepts import ConceptCode
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.store.mixtures import StoredMixture

_MOST_REPORTED = 10


def targets_in(
    keys: Settings, scan: PhotoScan, objective: Callable[[], Objective]
) -> tuple[list[Target], StoredMixture | None]:
    """The targets, and the stored concepts that one photo is to be mapped with, if any."""
    net, given, source = scan.net, None, keys.source
    if keys.channel is not None or keys.changed().keys() & UNIT_KEYS:
        units = list(objective().units(net))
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


def report(task: ConceptsTask) -> None:
    for unit in list(task.found)[:_MOST_REPORTED]:
        record = task.run.done(unit.layer, unit.key)
        if isinstance(record, ConceptsRecord):
            found = record.value
            url = unit_url(task.run.path, unit.layer, unit.key)
            log.info(f"{record.label or record.title}: {url}")
            for x in found.concepts:
                photos = f"  in {x.having:,} of {found.count:,} photos" * (found.count > 1)
                log.info(f"  {round(100 * x.share):3}%  {x.text}{photos}")
            log.info(f"  {round(100 * (found.unexplained or 0)):3}%  is unexplained")
