"""One pass over the photos for all layers at once, which can stop and resume."""

from __future__ import annotations

import contextlib
import io
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from featviz.errors import log, out_of_memory
from featviz.images.photo_set import PhotoSet
from featviz.images.photos import MOST_LISTED, report_skipped
from featviz.network import Network
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations, read_layers
from featviz.progress import Advance
from featviz.scan.reducers import State
from featviz.scan.tally import States
from featviz.store.files import write_all

_CHECKPOINT_SECONDS = 10
_MOST_PENDING_PHOTOS, _MOST_PENDING_READINGS = 128, 1 << 18


class Tallying(Protocol):
    """What a scan feeds. It reads each batch, and from time to time reduces those readings."""

    @property
    def units(self) -> Sequence[Unit]: ...
    def read(
        self, activations: Activations, indices: Sequence[int], classes: Sequence[int]
    ) -> State: ...
    def reduced(self, old: States, batches: Sequence[State]) -> States: ...


@dataclass(frozen=True)
class Progress:
    """Replaced as a whole after each batch, so an interrupt never finds half of one counted."""

    states: list[States]  # for each tally
    pending: list[list[State]] = field(
        default_factory=list
    )  # batches that aren't in the states yet
    position: int = 0
    skipped: int = 0
    listed: list[tuple[str, str]] = field(default_factory=list)

    def reduced(self, tallies: Sequence[Tallying]) -> Progress:
        if not self.pending:
            return self
        each = zip(tallies, self.states, zip(*self.pending, strict=True), strict=True)
        return replace(self, states=[x.reduced(old, new) for x, old, new in each], pending=[])


@torch.no_grad()
def scan(
    net: Network,
    tallies: Sequence[Tallying],
    source: PhotoSet,
    batch_size: int,
    workers: int,
    advance: Advance,
    checkpoint: Path | None,
) -> Progress:
    """Fill the tallies' states. With a `checkpoint`, save them there and resume from it."""
    units = [unit for tally in tallies for unit in tally.units]
    layers, saved = read_layers(net, units), time.monotonic()
    # Reducing costs about the same for one batch as for several, so their readings are gathered.
    gathered = min(_MOST_PENDING_PHOTOS, _MOST_PENDING_READINGS // len(units)) // batch_size

    def read(items: list[tuple[int, Tensor]]) -> list[list[State]]:
        indices, pictures = zip(*items, strict=True)
        try:
            activations = net.reader.activations(net.normalize(torch.stack(pictures)), layers)
            classes = [source.class_of(index) for index in indices]
            return [[tally.read(activations, indices, classes) for tally in tallies]]
        except (RuntimeError, MemoryError) as error:
            if len(items) == 1 or not out_of_memory(error):
                raise
        return read(items[: len(items) // 2]) + read(items[len(items) // 2 :])

    progress = _resumed(checkpoint) or Progress([{} for _ in tallies])
    try:
        advance(progress.position)
        for batch in source.batches(progress.position, batch_size, workers):
            items = list(enumerate(batch, progress.position))
            good = [(index, item) for index, item in items if isinstance(item, Tensor)]
            bad = [(source.name(index), item) for index, item in items if isinstance(item, str)]
            progress = Progress(
                progress.states,
                progress.pending + (read(good) if good else []),
                items[-1][0] + 1,
                progress.skipped + len(bad),
                (progress.listed + bad)[:MOST_LISTED],
            )
            if len(progress.pending) >= gathered:
                progress = progress.reduced(tallies)
            advance(len(batch))
            if time.monotonic() - saved > _CHECKPOINT_SECONDS and not progress.pending:
                _save(progress, checkpoint)
                saved = time.monotonic()
        progress = progress.reduced(tallies)
    finally:
        if progress.position > progress.skipped:
            _save(progress, checkpoint)
    report_skipped(progress.listed, progress.skipped, progress.position - progress.skipped)
    return progress


def _save(progress: Progress, checkpoint: Path | None) -> None:
    if checkpoint is not None:
        buffer = io.BytesIO()
        torch.save(vars(replace(progress, listed=[])), buffer)  # no name of a skipped file
        write_all({checkpoint: buffer.getvalue()}, checkpoint.parent)


def _resumed(checkpoint: Path | None) -> Progress | None:
    if checkpoint is not None:
        with contextlib.suppress(OSError, RuntimeError, EOFError, TypeError, pickle.PickleError):
            progress = Progress(**torch.load(checkpoint, weights_only=True))
            log.info(f"resuming the scan after {progress.position:,} files")
            return progress
    return None
