"""Which folder a task fills, and which of its items are done there already.

Before anything is skipped, the live model must give the readings that were stored at first, and a
few stored results are scored again. Small differences count as another device's rounding
(network/fingerprint.py). Past that, the run fills a new folder and the old results stay.
"""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic

from featviz import gallery
from featviz.errors import warn
from featviz.network import Network
from featviz.records.record import Record
from featviz.runner.task import Item, Target, Task
from featviz.store import Run
from featviz.store.model_folder import ModelFolder, StoredModel

_MOST_CHECKED = 6


@dataclass
class ResumeState(Generic[Item]):
    """What one run holds of a selection."""

    waiting: bytearray = field(default_factory=bytearray)  # a flag for each item
    to_do: int = 0
    done: Counter[str] = field(default_factory=Counter)  # by status
    silent: int = 0  # of those that are done
    layers: set[str] = field(default_factory=set)
    selection: int = 0  # a checksum of its units, done or not
    renamed: list[Target] = field(default_factory=list)  # done, under another title or label
    # One waiting item of each form, and one finished one.
    next_up: dict[Hashable, Item] = field(default_factory=dict)
    samples: dict[Hashable, tuple[Item, Record]] = field(default_factory=dict)


def find_run(
    task: Task[Item], out: Path, items: Callable[[], Iterator[Item]], redo: bool
) -> tuple[ModelFolder | StoredModel, ResumeState[Item]]:
    """Set the task's `run`: the first folder for its settings whose results still hold."""
    net, photos = task.net, task.photos
    settings = task.settings() | {"images": photos and photos.identity}
    name = str(settings.pop("name", task.kind.task))
    for model in ModelFolder.candidates(out, net) if isinstance(net, Network) else [net]:
        gallery.check_free(model.folder)
        for revision in itertools.count():
            task.run = model.run(task.kind.task, name, settings, revision)
            Run.open(task.run.path)  # refuses a newer format
            state = _take_stock(task, task.run, items(), redo)
            # A few stored results, spread over the selection and ending with its last.
            samples = list(state.samples.values())[::-1]
            holds = task.still_holds(samples[:: -(-len(samples) // _MOST_CHECKED) or 1])
            if model.is_in_doubt and not (holds and samples):
                break  # nothing shows that the results there are this model's
            if holds:
                if (revision or model.revision) and not task.run.path.exists():
                    warn(
                        f"the results in '{model.folder}' were made with another version of this "
                        f"model or objective. They stay, and this run fills '{task.run.path.name}'."
                    )
                return model, state
    raise AssertionError("a model's revisions have no end")


def _take_stock(task: Task[Item], run: Run, items: Iterator[Item], redo: bool) -> ResumeState[Item]:
    state: ResumeState[Item] = ResumeState()
    for item in items:
        targets = task.targets(item)
        found = [(target, run.done(target.layer, target.key)) for target in targets]
        complete = [(x, record) for x, record in found if record and task.is_current(record)]
        state.layers.update(target.layer for target in targets)
        for target in targets if task.photos else ():
            state.selection = zlib.crc32(
                ascii((target.layer, target.key)).encode(), state.selection
            )
        state.waiting.append(bool(targets) and (redo or len(complete) < len(targets)))
        for target, record in complete:
            # A dead unit scores the same on many models, so it is the last choice.
            if record.status == "ok" or target.form not in state.samples:
                state.samples[target.form] = item, record
        if state.waiting[-1]:
            state.to_do += len(targets)
            state.next_up[targets[0].form] = item
            continue
        for target, record in complete:
            state.done[record.status] += 1
            state.silent += record.flag == "silent"
            if target.title != record.title or target.label not in (None, record.label):
                state.renamed.append(target)
    return state
