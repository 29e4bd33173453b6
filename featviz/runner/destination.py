"""Where a job's results go, and which share of them it makes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featviz import gallery, limits
from featviz.runner.task import Item, Target, Task
from featviz.schema import Flag, Text, checked
from featviz.store.files import check_writable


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
class Commands:
    """What the pages of one task's run offer. Only the command line knows any."""

    of_unit: Callable[[Target], str | None] = lambda target: None  # makes that unit again
    of_model: str | None = None  # the start of any command for this model and folder


@dataclass(frozen=True)
class Destination:
    """Where a job's results go, and which of them it makes."""

    out: Path
    shard: Shard = Shard()
    redo: bool = False
    dry_run: bool = False
    only: str | None = None  # `layer/key`: that unit, or its series, and no other of the selection
    name: str | None = None  # what the pages call the model
    commands: Callable[[Task[Any]], Commands] = lambda task: Commands()

    def __post_init__(self) -> None:
        checked("redo", self.redo, Flag)
        checked("name", self.name, Text | None)
        if not self.dry_run:
            check_writable(self.out)
        gallery.check_free(self.out)

    def whole(self) -> Destination:
        """For another task's work that this shard needs all of, and that is never done twice."""
        return replace(self, shard=Shard(), redo=False, only=None)
