"""What a task must tell the runner: its settings, its items, and how to compute them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

from featviz.network import Network
from featviz.progress import Advance
from featviz.store import Record, Run
from featviz.store.model_folder import StoredSubject, Subject

Item = TypeVar("Item")


class Target(Protocol):
    """What one record is about. A `Unit` is one."""

    @property
    def layer(self) -> str: ...
    @property
    def key(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def label(self) -> str | None: ...
    @property
    def channel(self) -> int | None: ...
    @property
    def index(self) -> int | None: ...
    @property
    def family(self) -> str: ...
    @property
    def form(self) -> Hashable: ...


@dataclass(frozen=True)
class Output:
    target: Target
    record: Record
    files: Callable[[], Mapping[str, bytes]]  # by suffix; called in another thread


class Task(ABC, Generic[Item]):
    """An item is a piece of work that one shard does whole. It makes a record for each target."""

    name: ClassVar[str]
    net: Network | None  # None for a task that works on stored results alone

    def subject(self, out: Path) -> Subject | StoredSubject:
        """The model whose folder the results belong in."""
        assert self.net is not None
        return Subject.find(out, self.net)

    @property
    def method(self) -> str:
        """The start of its folder's name."""
        return self.name

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """All that changes its results, apart from the model. They name its folder."""

    def about(self) -> dict[str, object]:
        """The settings that aren't the usual ones, by which people tell its runs apart."""
        return {}

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """The same items in the same order at each call."""

    @abstractmethod
    def targets(self, item: Item) -> Sequence[Target]: ...

    @abstractmethod
    def compute(self, run: Run, items: Iterator[Item], advance: Advance) -> Iterator[Output]:
        """An output for each target of each item. `advance` counts in the terms of `work`."""

    def score_again(self, run: Run, item: Item, record: Record) -> float:
        """What the live model and objective now give in place of the record's `activation`."""
        return record.activation or 0.0

    def work(self, waiting: int) -> tuple[int | None, str]:
        """How long the progress bar is for this many targets, and what it counts."""
        return waiting, "units"

    def is_complete(self, run: Run, record: Record) -> bool:
        """Whether an intact record has all that is asked for now."""
        return True

    def check(self, items: Sequence[Item]) -> None:
        """Raise for mistakes before any work. `items` has a waiting one of each form."""

    def prepare(self, items: Iterator[Item]) -> None:
        """Make what these waiting items need from other tasks, once the plan is printed."""

    def shared_files(self) -> Mapping[str, bytes]:
        """Files of the whole run, by name."""
        return {}

    def tidy(self, run: Run) -> None:
        """Called once every output is safely stored."""


def unusual(**pairs: tuple[object, object]) -> dict[str, object]:
    """Of settings given as `(value, usual value)`, those that differ."""
    return {name: value for name, (value, usual) in pairs.items() if value != usual}


@dataclass(frozen=True)
class NamedTarget:
    """A target that isn't a unit of a live objective."""

    layer: str
    key: str
    title: str
    label: str | None = None
    channel: int | None = None

    @property
    def index(self) -> int | None:
        return self.channel

    @property
    def family(self) -> str:
        return self.key

    @property
    def form(self) -> Hashable:
        return self.layer
