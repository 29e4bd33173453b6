"""Which folder a task fills, and which of its items are done there already."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic

import torch

from featviz.errors import warn
from featviz.runner.task import Item, Target, Task
from featviz.store import Record, Run
from featviz.store.fingerprint import agrees
from featviz.store.model_folder import StoredSubject, Subject

_MOST_SCORED_AGAIN = 6
_SMALLEST_SCORE = 1e-4  # below this size, a score's rounding is judged as if it had this size


@dataclass
class ResumeState(Generic[Item]):
    """What one run holds of a selection."""

    run: Run
    waiting: bytearray = field(default_factory=bytearray)  # a flag for each item
    to_do: int = 0
    done: Counter[str] = field(default_factory=Counter)  # by status
    silent: int = 0  # of those that are done
    layers: set[str] = field(default_factory=set)
    renamed: list[Target] = field(default_factory=list)  # done, under another title or label
    # One waiting item of each form, and one finished one.
    next_up: dict[Hashable, Item] = field(default_factory=dict)
    samples: dict[Hashable, tuple[Item, Record]] = field(default_factory=dict)


def find_run(
    task: Task[Item],
    subject: Subject | StoredSubject,
    items: Callable[[], Iterator[Item]],
    redo: bool,
) -> ResumeState[Item]:
    """The first folder for these settings whose stored scores the live model still gives."""
    for revision in itertools.count():
        run = subject.run(task.name, task.method, task.settings(), revision)
        Run.open(run.path)  # refuses a newer format
        stock = _take_stock(task, run, items(), redo)
        if _scores_hold(task, stock):
            break
    if (revision or subject.revision) and not run.path.exists():
        warn(
            f"the results in '{subject.folder}' were made with another version of this model "
            f"or objective. They stay as they are, and this run fills '{run.path.name}'."
        )
    return stock


def _take_stock(task: Task[Item], run: Run, items: Iterator[Item], redo: bool) -> ResumeState[Item]:
    stock: ResumeState[Item] = ResumeState(run)
    for item in items:
        targets = task.targets(item)
        found = [(target, run.done(target.layer, target.key)) for target in targets]
        complete = [(x, record) for x, record in found if record and task.is_complete(run, record)]
        stock.layers.update(target.layer for target in targets)
        stock.waiting.append(bool(targets) and (redo or len(complete) < len(targets)))
        for target, record in complete:
            # A dead unit scores the same on many models, so it is the last choice.
            if record.status == "ok" or target.form not in stock.samples:
                stock.samples[target.form] = item, record
        if stock.waiting[-1]:
            stock.to_do += len(targets)
            stock.next_up[targets[0].form] = item
            continue
        for target, record in complete:
            stock.done[record.status] += 1
            stock.silent += record.silent
            if target.title != record.title or target.label not in (None, record.label):
                stock.renamed.append(target)
    return stock


def _scores_hold(task: Task[Item], stock: ResumeState[Item]) -> bool:
    """Score a few stored results again, spread over the selection and ending with its last."""
    samples = list(stock.samples.values())[::-1]
    samples = samples[:: -(-len(samples) // _MOST_SCORED_AGAIN) or 1]
    if not samples or task.net is None:
        return True

    def score() -> torch.Tensor:
        return torch.tensor([task.score_again(stock.run, *sample) for sample in samples])

    stored = torch.tensor([[r.activation or 0.0, r.baseline or 0.0] for _, r in samples])
    sizes = stored.abs().amax(1).clamp(min=_SMALLEST_SCORE)
    return agrees(task.net, score(), stored[:, 0], sizes, score)
