"""The real photos that each of some units likes best and least."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from featviz import limits
from featviz.errors import FeatvizError, log
from featviz.images.photo_set import Photos, PhotoSet
from featviz.network import Network, check_network
from featviz.network.devices.choice import is_host
from featviz.objectives import Objective, Unit, channel
from featviz.objectives.objective import check_objective
from featviz.objectives.scorer import means_on, read_layers
from featviz.progress import Advance
from featviz.scan.evidence import Exemplars
from featviz.scan.passes import scan
from featviz.scan.regions import lies_on_picture
from featviz.scan.tally import Tally
from featviz.schema import OR_AUTO, checked
from featviz.store import is_own


@dataclass(frozen=True)
class ExemplarScan:
    """Which units and which photos, checked against the model."""

    net: Network
    units: list[Unit]
    source: PhotoSet
    top: int
    batch_size: int
    workers: int

    @classmethod
    def of(
        cls,
        net: Network,
        objective: Objective,
        images: Photos,
        top: int,
        size: limits.Size | None,
        batch_size: int | str,
        workers: int | str,
        normalized: bool = False,
    ) -> ExemplarScan:
        with check_network(net).borrow():
            units = list(check_objective(objective).units(net))
            if any(unit.series for unit in units):
                raise FeatvizError(
                    "variants and frames are ways to draw, and have no photos of their own.",
                    "Give the objective without them.",
                )
            shape = net.reader.shape_for(read_layers(net, units), size)
        if checked("batch_size", batch_size, Annotated[limits.BatchSize, OR_AUTO]) == "auto":
            batch_size = 8 if is_host(net.weight.device) else 64
        if checked("workers", workers, Annotated[limits.Workers, OR_AUTO]) == "auto":
            # A user's dataset may not be safe to read from several threads.
            workers = min(8, os.cpu_count() or 1) if isinstance(images, str | os.PathLike) else 0
        undo = net.normalize.undo if normalized else None
        source = PhotoSet(images, shape, net.preparation, is_own, undo)
        if not normalized:  # or the photos would reach the model as they are, whatever is assumed
            net.check_input(source)
        return cls(
            net, units, source, checked("top", top, limits.Top), int(batch_size), int(workers)
        )

    def find(
        self, units: list[Unit], advance: Advance, checkpoint: Path | None = None
    ) -> list[Exemplars]:
        """The exemplars of these of its units."""
        forms: dict[object, dict[str, Unit]] = {}
        for unit in units:
            forms.setdefault((unit.form, unit.only is None), {})[unit.key] = unit
        tallies = []
        for alike in (list(by_key.values()) for by_key in forms.values()):
            placed = lies_on_picture(self.net, self.net.catalog.layer(alike[0].terms[0].layer))
            tallies.append(Tally(alike, self.top, placed, list(self.source.classes)))
        loading = self.batch_size, self.workers
        progress = scan(self.net, tallies, self.source, *loading, advance, checkpoint)
        found = {
            (unit.layer, unit.key): result
            for tally, states in zip(tallies, progress.states, strict=True)
            for unit, result in zip(
                tally.units, tally.results(states, self.source.name), strict=True
            )
        }
        return [replace(found[x.layer, x.key], load=self.source.pictures) for x in units]


def top_channel(search: ExemplarScan) -> Objective:
    """The channel of the search's layer that responds most to its first photo."""
    net, layer = search.net, search.units[0].layer
    photo = dict(search.source.pick([0]))[0]
    if isinstance(photo, str):
        raise FeatvizError(f"images: '{search.source.name(0)}' is {photo}.")
    objective = channel(layer, int(means_on(net, photo, layer).argmax()))
    (unit,) = objective.units(net)
    log.info(f"the top of {layer} is {unit.channel}" + (f" ({unit.label})" if unit.label else ""))
    return objective
