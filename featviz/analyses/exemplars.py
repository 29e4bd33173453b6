"""The real photos that each of some channels likes best and least."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from featviz import limits
from featviz.errors import FeatvizError
from featviz.images.sources import Photos, Source
from featviz.network import Network, check_network
from featviz.network.devices import is_host
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.scorer import layers_of
from featviz.objectives.terms import Channel
from featviz.progress import Advance
from featviz.scan.passes import Progress, scan
from featviz.scan.tally import Exemplars, Tally
from featviz.schema import OR_AUTO, checked
from featviz.store import is_own


@dataclass(frozen=True)
class Search:
    """Which units and which photos, checked against the model."""

    net: Network
    units: list[Unit]
    source: Source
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
    ) -> Search:
        with check_network(net).borrow():
            units = list(check_objective(objective).units(net))
            if any(type(unit.only) is not Channel or unit.series for unit in units):
                raise FeatvizError(
                    "exemplars are found for channels.", "Use fv.channel(layer, channels)."
                )
            shape = net.reader.shape_for(layers_of(net, units), size)
        if checked("batch_size", batch_size, Annotated[limits.BatchSize, OR_AUTO]) == "auto":
            batch_size = 8 if is_host(net.weight.device) else 64
        if checked("workers", workers, Annotated[limits.Workers, OR_AUTO]) == "auto":
            # A user's dataset may not be safe to read from several threads.
            workers = min(8, os.cpu_count() or 1) if isinstance(images, str | os.PathLike) else 0
        undo = net.normalize.undo if normalized else None
        source = Source(images, shape, net.preparation, is_own, undo)
        return cls(
            net, units, source, checked("top", top, limits.Top), int(batch_size), int(workers)
        )

    def find(
        self, units: list[Unit], advance: Advance, checkpoint: Path | None = None
    ) -> tuple[list[Exemplars], Progress]:
        """The exemplars of these of its units, and which files were skipped."""
        channels: dict[str, list[int]] = {}
        for unit in units:
            channels.setdefault(unit.layer, []).append(unit.channel or 0)
        tallies = {layer: Tally(chosen, self.top) for layer, chosen in channels.items()}
        loading = self.batch_size, self.workers
        progress = scan(self.net, tallies, self.source, *loading, advance, checkpoint)
        found: dict[tuple[str, int], Exemplars] = {}
        for layer, tally in tallies.items():
            placed = self.net.catalog.layer(layer).windows == 1
            found |= {(layer, x.channel): x for x in tally.results(layer, self.source.name, placed)}
        return [found[unit.layer, unit.channel or 0] for unit in units], progress
