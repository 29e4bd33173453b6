"""One job with a model: what a feature's `build(job)` is given, and the run of its tasks."""

from __future__ import annotations

import contextlib
import importlib
from pathlib import Path
from typing import Any

from featviz import methods
from featviz.cli.model import network_of
from featviz.cli.objective import objective_of
from featviz.cli.reproduce import commands_for
from featviz.cli.settings import BUILDERS, Settings
from featviz.errors import FeatvizError, log, plural
from featviz.network import Network
from featviz.objectives import Objective
from featviz.optimize.request import Request
from featviz.runner.destination import Commands, Destination, Shard
from featviz.runner.running import run_task
from featviz.runner.task import Task
from featviz.scan.photo_scan import PhotoScan
from featviz.store.run import PAGES


class Job:
    """One job's keys, and the models that it has loaded. Those stay borrowed until it ends."""

    def __init__(self, settings: Settings, borrowing: contextlib.ExitStack) -> None:
        self.settings, self._borrowing = settings, borrowing
        self._keys: dict[Network | None, Settings] = {None: settings}

    @property
    def images(self) -> str:
        assert self.settings.images is not None, "a task that scans photos says `needs_photos`"
        return self.settings.images

    def network(self, settings: Settings | None = None) -> Network:
        net = network_of(settings or self.settings)
        self._borrowing.enter_context(net.borrow())
        self._keys[net] = settings or self.settings
        return net

    def objective(
        self, net: Network, channels: object = None, *, expects_classes: bool = False
    ) -> Objective:
        """`channels` stand in where the keys would name channels, and name none."""
        return objective_of(self.settings, net, channels, expects_classes)

    def scan(self, net: Network) -> PhotoScan:
        return PhotoScan.of(net, self.images, None, self.settings.batch_size, self.settings.workers)

    def request(
        self, net: Network, size: int | None = None, *, needs_steps: bool = True
    ) -> Request:
        """How the pictures that a task measures or shows are drawn."""
        keys = self.settings
        if keys.steps == 0 and needs_steps:
            raise FeatvizError(f"task={keys.task} needs drawn pictures.", "Leave out steps=0.")
        options = keys.steps, keys.seed, keys.images_to_draw_from, keys.batch_size
        return Request.of(net, methods.load(keys.method), keys.size or size, *options)

    def commands(self, task: Task[Any], own: list[Task[Any]]) -> Commands:
        return commands_for(self._keys[task.live_net].for_task(task.kind.task), task, own)


def run(settings: Settings) -> None:
    with contextlib.ExitStack() as borrowing:
        job, own = Job(settings, borrowing), list[Task[Any]]()
        if settings.task == "layers":
            return log.info(repr(job.network().catalog.listing(settings.layer)))
        destination = Destination(  # a bad folder or shard shows before the model is loaded
            Path(settings.out).expanduser(),
            Shard(settings.shard, settings.shards),
            settings.redo,
            settings.dry_run,
            settings.only,
            settings.name,
            lambda task: job.commands(task, own),
        )
        if settings.task_keys.needs_photos and settings.images is None:
            raise FeatvizError(
                f"task={settings.task} works on photos.", "Add images=FILE_OR_FOLDER."
            )
        own += importlib.import_module(BUILDERS[settings.task]).build(job)
        summaries = [run_task(task, destination) for task in own]
    if not settings.dry_run:
        for task in own:
            task.tell_last()
        if (table := summaries[-1].folder.parent / PAGES / "table.html").is_file():
            log.info(f"its runs side by side: {table.absolute()}")
        log.info(f"gallery: {(summaries[-1].folder / 'index.html').absolute()}")
    if failed := sum(summary.failed for summary in summaries):
        raise FeatvizError(
            f"{plural(failed, 'unit')} failed; the others are finished.",
            "The gallery gives each reason, and the same command tries them again.",
        )
