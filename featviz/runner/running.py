"""Run any task: shards, resuming, dry runs, progress, signals and the gallery."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featviz import methods
from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError, Terminated, log, plural
from featviz.network import Network
from featviz.progress import progress_bar
from featviz.records import facts
from featviz.records.privacy import publishable
from featviz.runner.deleted_photos import clear_deleted_photos
from featviz.runner.destination import Destination, Shard
from featviz.runner.resume import ResumeState, find_run
from featviz.runner.task import Item, Target, Task
from featviz.runner.writer import Writer
from featviz.store import Run, latest
from featviz.store.results import normalization_file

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


def run_task(task: Task[Item], destination: Destination) -> Summary:
    """Compute and store what this shard of the task still lacks, and what that needs."""

    def items() -> Iterator[Item]:
        every = (x for x in task.items() if wanted is None or any(map(wanted, task.targets(x))))
        return destination.shard.of(every)

    def run_others(others: Sequence[Task[Any]], when: str) -> None:
        for other in others:
            log.info(f"{when}, task={other.kind.task}:")
            run_task(other, destination.whole())

    net = task.live_net
    with (
        _stopping_on_sigterm(),
        net.borrow() if net else contextlib.nullcontext(),
        keeping_memory(),
    ):
        wanted = _only(task, destination.only)
        model, state = find_run(task, destination.out, items, destination.redo)
        task.selection = state.selection
        task.check(list(state.next_up.values()))
        _announce(net, task.run, state, destination.shard)
        commands = destination.commands(task)
        writer = Writer(task, destination.out, commands)
        if not destination.dry_run:
            clear_deleted_photos(destination.out, task.photo_sets)
            described = _described(task, net, destination.name, commands.of_model)
            model.remember(task.run)
            described.create(normalization_file(net.normalize) if net else {})
            latest.note_request(destination.out, task.run.path)
            with writer.working():
                writer.rename(state)
                run_others(task.needs(items()), "first")
                if state.to_do:
                    with progress_bar(state.to_do, "units") as advance:
                        writer.save_all(itertools.compress(items(), state.waiting), advance, wanted)
                    if task.photos:  # of which more is known once they have been read
                        _described(task, net, destination.name, commands.of_model).create()
        statuses = writer.statuses + state.done
        counts = writer.statuses.total(), state.done.total()
        summary = Summary(task.run.path, *counts, *(statuses[x] for x in ("ok", "dead", "failed")))
        if not destination.dry_run:
            _report(summary, task, writer.silent + state.silent)
            task.tell()
            run_others(task.follow_ups(), "then")
    return summary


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


def _described(task: Task[Item], net: Network | None, name: str | None, command: str | None) -> Run:
    """The run with the words that its pages show. None of them is part of its hash."""

    def spelled(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(spelled, value))}]"
        return str(value).lower() if isinstance(value, bool) else str(value)

    info, removed = task.run.info, net and net.facts.get(facts.REMOVED)
    model = {"weights": net and net.pedigree.weights_name, "remove": removed and removed.value}
    shown = model | {"images": task.photos and task.photos.title}
    about = {key: value for key, value in shown.items() if value} | task.about()
    words = {
        "about": ", ".join(f"{key}={spelled(value)}" for key, value in about.items()),
        "variant": net.variant if net else info.variant,
        "labels": _labels(net) if net else info.labels,
        "photos": about.get("images"),
        "facts": (net.all_facts() if net else info.facts)
        | (task.photos.facts if task.photos else {}),
        "name": publishable("name", name) or info.name,
        "command": command or info.command,
        "recipe": methods.edition(),
    }
    return Run(task.run.path, info.model_copy(update=words))


def _labels(net: Network) -> dict[str, list[str]]:
    logits = net.catalog.only_logits()
    return {logits.name: x} if logits and (x := net.catalog.labels_of(logits)) else {}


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


def _announce(net: Network | None, run: Run, state: ResumeState[Item], shard: Shard) -> None:
    part = f" (shard {shard.index} of {shard.count})" if shard.count > 1 else ""
    done, layers = state.done.total(), plural(len(state.layers), "layer")
    if net is not None:
        for layer in [x for x in net.catalog.table() if x.name in state.layers][:_MOST_NAMED]:
            channels = plural(layer.channels or 0, "channel")
            net.say(f"layer: {layer.name} ({layer.type}), {channels}, read as {layer.layout}")
    log.info(
        f"plan: {plural(done + state.to_do, 'unit')} in {layers}{part}, "
        f"{done:,} done, {state.to_do:,} to do, in {run.path}"
    )


def _report(summary: Summary, task: Task[Item], silent: int) -> None:
    counts = {name: getattr(summary, name) for name in ("ok", "dead", "failed")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    done = f"{task.verb} {summary.drawn:,} and skipped {summary.skipped:,}"
    log.info(f"{done}: {listed or 'no units'}")
    if summary.dead and task.note_on_dead:
        log.info(f"  {task.note_on_dead}")
    if silent:
        log.info(f"  {plural(silent, 'unit')} never passed the gate that follows: marked 'silent'")
