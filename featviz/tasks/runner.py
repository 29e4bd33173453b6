"""Run any task: shards, resuming, dry runs, progress, signals and the gallery."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from featviz import gallery, limits
from featviz.accelerate.machine import keeping_memory, writer_threads
from featviz.errors import Terminated, log, plural
from featviz.network import Network
from featviz.progress import progress_bar
from featviz.schema import Flag, checked
from featviz.store import Run
from featviz.store.files import check_writable
from featviz.store.subjects import Subject
from featviz.tasks.resume import Stock, find_run
from featviz.tasks.task import Item, Output, Target, Task

_REFRESH_SECONDS = 120
_MOST_NAMED = 5
_MOST_UNSAVED = 512


@dataclass(frozen=True)
class Shard:
    """One of `count` jobs that deal a selection out among themselves."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        checked("shards", self.count, limits.Shards)
        checked(f"shard (of shards={self.count})", self.index, limits.Count, le=self.count - 1)

    def of(self, items: Iterator[Item]) -> Iterator[Item]:
        """This shard's items. Split before dropping finished ones, or shards would overlap."""
        return itertools.islice(items, self.index, None, self.count)


@dataclass(frozen=True)
class Destination:
    """Where a job's results go, and which of them it makes."""

    out: Path
    shard: Shard = Shard()
    redo: bool = False
    dry_run: bool = False
    # The command that makes one unit again, from its layer and its channel.
    command: Callable[[str, int | None], str | None] = lambda layer, channel: None

    def __post_init__(self) -> None:
        checked("redo", self.redo, Flag)
        if not self.dry_run:
            check_writable(self.out)
        gallery.check_free(self.out)


@dataclass(frozen=True)
class Summary:
    """`ok` and `dead` count the units that were done before, too."""

    folder: Path
    drawn: int
    skipped: int
    ok: int
    dead: int
    failed: int


def run_task(task: Task[Item], destination: Destination) -> tuple[Summary, Run]:
    """Compute and store what this shard of the task still lacks."""

    def items() -> Iterator[Item]:
        return destination.shard.of(task.items())

    with _stopping_on_sigterm(), task.net.borrow(), keeping_memory():
        subject = Subject.find(destination.out, task.net)
        gallery.check_free(subject.folder)
        stock = find_run(task, subject, items, destination.redo)
        task.check(list(stock.next_up.values()))
        _announce(task.net, stock, destination.shard)
        writer = _Writer(task, stock.run, destination)
        if not destination.dry_run:
            stock.run.create(task.shared_files())
            subject.remember(stock.run)
            with writer.working():
                writer.rename(stock)
                if stock.to_do:
                    waiting = itertools.compress(items(), stock.waiting)
                    with progress_bar(*task.work(stock.to_do)) as advance:
                        writer.save_all(task.compute, waiting, advance)
            task.tidy()
    statuses = writer.statuses + stock.done
    counts = writer.statuses.total(), stock.done.total()
    summary = Summary(stock.run.path, *counts, *(statuses[x] for x in ("ok", "dead", "failed")))
    if not destination.dry_run:
        _report(summary, task, writer.silent + stock.silent)
    return summary, stock.run


class _Writer:
    """Encodes and stores outputs while the next are computed, and keeps the gallery current."""

    def __init__(self, task: Task[Item], run: Run, destination: Destination) -> None:
        self.catalog, self.run, self.destination = task.net.catalog, run, destination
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
        finally:
            gallery.update(self.destination.out, self.run, self._touched)

    def save_all(
        self,
        compute: Callable[..., Iterator[Output]],
        items: Iterator[Item],
        advance: Callable[[float], object],
    ) -> None:
        def advance_and_check(amount: float) -> None:
            advance(amount)
            self._wait(_MOST_UNSAVED)  # a full disk stops the run now, not a batch later

        refreshed, pause = time.monotonic(), float(_REFRESH_SECONDS)
        for output in compute(self.run, items, advance_and_check):
            self._save(output)
            if time.monotonic() - refreshed > pause:
                self._wait(0)
                started = time.monotonic()
                gallery.update(self.destination.out, self.run, self._touched)
                self._touched.clear()
                refreshed = time.monotonic()
                pause = max(_REFRESH_SECONDS, 100 * (refreshed - started))

    def rename(self, stock: Stock[Item]) -> None:
        """Give stored results this run's titles, and every stored class this run's label."""
        for target in stock.renamed:
            if record := self.run.record(target.layer, target.key):
                names = self._names(target) | {"label": target.label or record.label}
                self.run.write(record.model_copy(update=names))
                self._touched.add(target.layer)
        for layer in stock.layers.intersection(self.run.filled_layers()):
            labels = dict(enumerate(self.catalog.labels_of(self.catalog.layer(layer)) or ()))
            for record in self.run.records(layer) if labels else ():
                if record.channel is not None and record.label != labels.get(record.channel):
                    self.run.write(record.model_copy(update={"label": labels.get(record.channel)}))
                    self._touched.add(layer)

    def _names(self, target: Target) -> dict[str, object]:
        if target.layer not in self._layouts:
            self._layouts[target.layer] = str(self.catalog.layer(target.layer).layout)
        names = {x: getattr(target, x) for x in ("layer", "channel", "key", "title", "label")}
        command = self.destination.command(target.layer, target.index)
        return names | {"layout": self._layouts[target.layer], "command": command}

    def _save(self, output: Output) -> None:
        record = output.record.model_copy(update=self._names(output.target))
        failed = record.status == "failed"
        self.statuses[record.status] += 1
        self.silent += record.silent
        if failed and self.statuses["failed"] <= _MOST_NAMED:
            log.warning(f"failed: {record.layer}, {record.title}: {record.reason}")
        # A failed unit gets no picture to be mistaken for its own, and replaces no finished one.
        if not (failed and self.run.done(record.layer, record.key)):
            self._touched.add(record.layer)
            files = dict if failed else output.files
            self._unsaved.append(self._pool.submit(lambda: self.run.write(record, files())))
            self._wait(_MOST_UNSAVED)

    def _wait(self, most: int) -> None:
        """Until at most this many outputs are unsaved. Raises what a write has raised."""
        while self._unsaved and (len(self._unsaved) > most or self._unsaved[0].done()):
            self._unsaved.popleft().result()


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Stop as on Ctrl-C, unless the program or its launcher handles the signal itself."""

    def stop(*_: object) -> None:
        raise Terminated

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


def _announce(net: Network, stock: Stock[Item], shard: Shard) -> None:
    part = f" (shard {shard.index} of {shard.count})" if shard.count > 1 else ""
    done, layers = stock.done.total(), plural(len(stock.layers), "layer")
    for layer in [x for x in net.catalog.table() if x.name in stock.layers][:_MOST_NAMED]:
        channels = plural(layer.channels or 0, "channel")
        log.info(f"layer: {layer.name} ({layer.type}), {channels}, read as {layer.layout}")
    log.info(
        f"plan: {plural(done + stock.to_do, 'unit')} in {layers}{part}, "
        f"{done:,} done, {stock.to_do:,} to do, in {stock.run.path}"
    )


def _report(summary: Summary, task: Task[Item], silent: int) -> None:
    counts = {name: getattr(summary, name) for name in ("ok", "dead", "failed")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    verb = "drew" if task.name == "render" else "stored"
    log.info(f"{verb} {summary.drawn:,} and skipped {summary.skipped:,}: {listed or 'no units'}")
    if summary.dead:
        log.info(
            "  a dead unit did not rise in the steps it had; the gallery says what was tried, "
            "and more steps= may wake it"
        )
    if silent:
        log.info(f"  {plural(silent, 'unit')} never passed the gate that follows: marked 'silent'")
