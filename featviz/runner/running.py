"""Run any task: shards, resuming, dry runs, progress, signals and the gallery."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from featviz import gallery
from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError, Terminated, log, plural
from featviz.network import Network
from featviz.privacy import publishable
from featviz.progress import progress_bar
from featviz.runner.destination import Destination, Shard
from featviz.runner.resume import ResumeState, find_run
from featviz.runner.task import Item, Target, Task
from featviz.runner.writer import Writer
from featviz.store import Run

_MOST_NAMED = 5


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
        every = (x for x in task.items() if wanted is None or any(map(wanted, task.targets(x))))
        return destination.shard.of(every)

    with (
        _stopping_on_sigterm(),
        task.net.borrow() if task.net else contextlib.nullcontext(),
        keeping_memory(),
    ):
        wanted = _only(task, destination.only)
        subject = task.subject(destination.out)
        gallery.check_free(subject.folder)
        stock = find_run(task, subject, items, destination.redo)
        task.check(list(stock.next_up.values()))
        _announce(task.net, stock, destination.shard)
        writer = Writer(task, stock.run, destination)
        if not destination.dry_run:
            _described(stock.run, task, destination).create(task.shared_files())
            subject.remember(stock.run)
            with writer.working():
                writer.rename(stock)
                if stock.to_do:
                    task.prepare(itertools.compress(items(), stock.waiting))
                    waiting = itertools.compress(items(), stock.waiting)
                    with progress_bar(*task.work(stock.to_do)) as advance:
                        writer.save_all(task.compute, waiting, advance, wanted)
    statuses = writer.statuses + stock.done
    counts = writer.statuses.total(), stock.done.total()
    summary = Summary(stock.run.path, *counts, *(statuses[x] for x in ("ok", "dead", "failed")))
    if not destination.dry_run:
        _report(summary, task, writer.silent + stock.silent)
    return summary, stock.run


def _only(task: Task[Item], place: str | None) -> Callable[[Target], bool] | None:
    """A test for the one unit at `layer/key`, and the others of its series."""
    if place is None:
        return None
    targets = (target for item in task.items() for target in task.targets(item))
    found = next((x for x in targets if f"{x.layer}/{x.key}" == place), None)
    if found is None:
        raise FeatvizError(
            f"the selection has no unit '{place}'.",
            "A file that it was made from may have changed. Leave out only= to make them all.",
        )
    return lambda target: (target.layer, target.family) == (found.layer, found.family)


def _described(run: Run, task: Task[Item], destination: Destination) -> Run:
    """The run with the words that its pages show. None of them is part of its hash."""

    def spelled(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(spelled, value))}]"
        return str(value).lower() if isinstance(value, bool) else str(value)

    about = (
        {"weights": task.net.weights_name} if task.net and task.net.weights_name else {}
    ) | task.about()
    words = {
        "about": ", ".join(f"{key}={spelled(value)}" for key, value in about.items()),
        "photos": about.get("images"),
        "facts": task.net.all_facts() if task.net else run.info.facts,
        "name": publishable("name", destination.name) or run.info.name,
        "command": destination.model_command or run.info.command,
    }
    return Run(run.path, run.info.model_copy(update=words))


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


def _announce(net: Network | None, stock: ResumeState[Item], shard: Shard) -> None:
    part = f" (shard {shard.index} of {shard.count})" if shard.count > 1 else ""
    done, layers = stock.done.total(), plural(len(stock.layers), "layer")
    if net is not None:
        for layer in [x for x in net.catalog.table() if x.name in stock.layers][:_MOST_NAMED]:
            channels = plural(layer.channels or 0, "channel")
            net.say(f"layer: {layer.name} ({layer.type}), {channels}, read as {layer.layout}")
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
