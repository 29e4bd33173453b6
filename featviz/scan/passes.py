"""One pass over the photos for all layers at once, which can stop and resume."""

from __future__ import annotations

import contextlib
import io
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from featviz.errors import log, out_of_memory
from featviz.images.photos import report_skipped
from featviz.images.sources import Source
from featviz.network import Layer, Network
from featviz.progress import Advance
from featviz.scan.tally import Tally, readings
from featviz.store.files import write_all

_CHECKPOINT_SECONDS = 10
_MOST_LISTED = 1000


@dataclass(frozen=True)
class Progress:
    """Replaced as a whole after each batch, so an interrupt never finds half of one counted."""

    states: dict[str, dict[str, Tensor]]
    position: int = 0
    skipped: int = 0
    listed: list[tuple[str, str]] = field(default_factory=list)


@torch.no_grad()
def scan(
    net: Network,
    tallies: dict[str, Tally],
    source: Source,
    batch_size: int,
    workers: int,
    advance: Advance,
    checkpoint: Path | None,
) -> Progress:
    """Fill the tallies. With a `checkpoint`, save the state there and resume from it."""
    layers = [net.catalog.layer(name) for name in tallies]
    progress = _resumed(checkpoint) or Progress({name: t.state for name, t in tallies.items()})
    saved = time.monotonic()
    try:
        advance(progress.position)
        for batch in source.batches(progress.position, batch_size, workers):
            items = list(enumerate(batch, progress.position))
            good = {index: item for index, item in items if isinstance(item, Tensor)}
            bad = [(source.name(index), item) for index, item in items if isinstance(item, str)]
            states = progress.states
            if good:
                found = _read(net, layers, net.normalize(torch.stack(list(good.values()))))
                states = {x: tallies[x].added(states[x], found[x], list(good)) for x in tallies}
            listed = (progress.listed + bad)[:_MOST_LISTED]
            progress = Progress(states, items[-1][0] + 1, progress.skipped + len(bad), listed)
            advance(len(batch))
            if time.monotonic() - saved > _CHECKPOINT_SECONDS:
                _save(progress, checkpoint)
                saved = time.monotonic()
    finally:
        if progress.position > progress.skipped:
            _save(progress, checkpoint)
    report_skipped(progress.listed, progress.skipped, progress.position - progress.skipped)
    for name, tally in tallies.items():
        tally.state = progress.states[name]
    return progress


def _read(net: Network, layers: list[Layer], inputs: Tensor) -> dict[str, Tensor]:
    try:
        return net.reader.activations(inputs, layers, readings)
    except (RuntimeError, MemoryError) as error:
        if len(inputs) == 1 or not out_of_memory(error):
            raise
    halves = [_read(net, layers, half) for half in inputs.chunk(2)]
    return {name: torch.cat([half[name] for half in halves]) for name in halves[0]}


def _save(progress: Progress, checkpoint: Path | None) -> None:
    if checkpoint is not None:
        buffer = io.BytesIO()
        torch.save(vars(progress), buffer)
        write_all({checkpoint: buffer.getvalue()}, checkpoint.parent)


def _resumed(checkpoint: Path | None) -> Progress | None:
    if checkpoint is not None:
        with contextlib.suppress(OSError, RuntimeError, EOFError, TypeError, pickle.PickleError):
            progress = Progress(**torch.load(checkpoint, weights_only=True))
            log.info(f"resuming the scan after {progress.position:,} files")
            return progress
    return None
