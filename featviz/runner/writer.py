"""Store a task's outputs while the next are computed."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from featviz import gallery
from featviz.accelerate.machine import writer_threads
from featviz.errors import log
from featviz.records.privacy import publishable
from featviz.runner.destination import Commands
from featviz.runner.resume import ResumeState
from featviz.runner.task import Item, Output, Target, Task
from featviz.store.thumbnails import remove_unshown_thumbnails

_REFRESH_SECONDS = 120
_MOST_NAMED = 5
_MOST_UNSAVED = 512


class Writer:
    """Encodes and stores outputs while the next are computed, and keeps the gallery current."""

    def __init__(self, task: Task[Any], out: Path, commands: Commands) -> None:
        self.task, self.run, self.out, self.commands = task, task.run, out, commands
        self.catalog = task.live_net and task.live_net.catalog
        self.statuses: Counter[str] = Counter()
        self.silent = 0
        self._layouts: dict[str, str] = {}
        self._touched: set[str] = set()
        self._unsaved: deque[Future[None]] = deque()
        self._pool = ThreadPoolExecutor(writer_threads())

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """However the work ends, what is finished is stored and shown."""
        try:
            with self._pool:
                yield
            self._wait(0)
            self._tidy()
        finally:
            gallery.update(self.out, self.run, self._touched)

    def save_all(
        self,
        items: Iterator[Item],
        advance: Callable[[float], object],
        wanted: Callable[[Target], bool] | None,
    ) -> None:
        def advance_and_check(amount: float) -> None:
            advance(amount)
            self._wait(_MOST_UNSAVED)  # a full disk stops the run now, not a batch later

        refreshed, pause = time.monotonic(), float(_REFRESH_SECONDS)
        for output in self.task.compute(items, advance_and_check):
            if wanted is None or wanted(output.target):
                self._save(output)
            if time.monotonic() - refreshed > pause:
                self._wait(0)
                started = time.monotonic()
                gallery.update(self.out, self.run, self._touched)
                self._touched.clear()
                refreshed = time.monotonic()
                pause = max(_REFRESH_SECONDS, 100 * (refreshed - started))

    def rename(self, state: ResumeState[Item]) -> None:
        """Give stored results this run's titles, and every stored class this run's label."""
        for target in state.renamed:
            if record := self.run.record(target.layer, target.key):
                names = self._names(target) | {"label": target.label or record.label}
                self.run.write(record.model_copy(update=names))
                self._touched.add(target.layer)
        for layer in state.layers.intersection(self.run.filled_layers()):
            known = self.catalog and self.catalog.labels_of(self.catalog.layer(layer))
            labels = dict(enumerate(known or ()))
            for record in self.run.records(layer) if labels else ():
                if record.channel is not None and record.label != labels.get(record.channel):
                    self.run.write(record.model_copy(update={"label": labels.get(record.channel)}))
                    self._touched.add(layer)

    def _tidy(self) -> None:
        """Once every output is safely stored, remove what no longer serves."""
        for checkpoint in self.run.path.glob(self.task.checkpoint("*").name):
            checkpoint.unlink(missing_ok=True)
        if remove_unshown_thumbnails(self.run, self.task.basis):
            gallery.discard_reports(self.out, self.run)

    def _names(self, target: Target) -> dict[str, object]:
        if self.catalog and target.layer not in self._layouts:
            self._layouts[target.layer] = str(self.catalog.layer(target.layer).layout)
        names = {x: getattr(target, x) for x in ("layer", "channel", "key", "title", "label")}
        command = self.commands.of_unit(target)
        return names | {"layout": self._layouts.get(target.layer), "command": command}

    def _save(self, output: Output) -> None:
        reason = output.record.reason  # which may quote an exception
        basis = output.record.basis or self.task.basis
        public = {"reason": publishable("message", reason), "basis": basis}
        record = output.record.model_copy(update=self._names(output.target) | public)
        failed = record.status == "failed"
        self.statuses[record.status] += 1
        self.silent += record.flag == "silent"
        if failed and self.statuses["failed"] <= _MOST_NAMED:
            log.warning(f"failed: {record.layer}, {record.title}: {reason}")
        # A failed unit gets no picture to be mistaken for its own, and replaces no finished one.
        finished = self.run.done(record.layer, record.key) if failed else None
        if not (finished and self.task.is_current(finished)):
            self._touched.add(record.layer)
            files = dict if failed else output.files
            self._unsaved.append(self._pool.submit(lambda: self.run.write(record, files())))
            self._wait(_MOST_UNSAVED)

    def _wait(self, most: int) -> None:
        """Until at most this many outputs are unsaved. Raises what a write has raised."""
        while self._unsaved and (len(self._unsaved) > most or self._unsaved[0].done()):
            self._unsaved.popleft().result()
