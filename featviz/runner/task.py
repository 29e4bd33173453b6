"""What a task must tell the runner: its settings, its items, and how to compute them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from featviz.images.photo_set import PhotoSet
from featviz.network import Network
from featviz.network.fingerprint import agrees
from featviz.objectives import Unit
from featviz.objectives.scorer import mean_score
from featviz.progress import Advance
from featviz.records.record import Record
from featviz.store import Run
from featviz.store.model_folder import StoredModel

Item = TypeVar("Item")
_SMALLEST_SCORE = 1e-4  # below this size, a score's rounding is judged as if it had this size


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
    files: Callable[[], Mapping[str, bytes]] = dict  # by suffix; called in another thread


class Task(ABC, Generic[Item]):
    """An item is a piece of work that one shard does whole. It makes a record for each target."""

    kind: ClassVar[type[Record]]
    verb: ClassVar[str] = "stored"  # what the console says that it did
    note_on_dead: ClassVar[str] = ""  # and what it adds if some units are dead
    finds_units: ClassVar[bool] = False  # it hands on new units, whose titles are their objectives
    net: Network | StoredModel  # the latter for a task that works on stored results alone
    photos: PhotoSet | None = None  # that it scans. Its records are made again when they change
    run: Run  # the runner sets it, before it calls anything below but `settings` and `items`
    selection: int  # and this, which stays the same when a command is run again

    @property
    def live_net(self) -> Network | None:
        return self.net if isinstance(self.net, Network) else None

    @property
    def photo_sets(self) -> list[PhotoSet]:
        """All that it reads. Photos deleted from them leave the gallery before it starts."""
        return [self.photos] if self.photos else []

    @property
    def basis(self) -> str | None:
        """A digest of its photos as they are now."""
        return self.photos.contents if self.photos else None

    def checkpoint(self, name: str) -> Path:
        """Where a long scan keeps its state. All of a selection's go once it is stored."""
        return self.run.path / f".scan-{self.selection:08x}-{name}"

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """All that changes its results, apart from the model and photos. They name its folder.

        The folder's name starts with their `name`, or else with the task's.
        """

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """The same items in the same order at each call."""

    @abstractmethod
    def compute(self, items: Iterator[Item], advance: Advance) -> Iterator[Output]:
        """An output for each target of each item. `advance` is told how many more are done."""

    @abstractmethod
    def still_holds(self, samples: Sequence[tuple[Item, Any]]) -> bool:
        """Whether each model that it reads still gives these few stored records.

        If not, they stay as they are, and the task fills another folder.
        """

    def about(self) -> dict[str, object]:
        """The settings that aren't the usual ones, by which people tell its runs apart."""
        return {}

    def targets(self, item: Any) -> Sequence[Target]:
        return [item]

    def command_keys(self, target: Target) -> dict[str, object]:
        """The `layer`, `channel` or `only` of a target's command, where the usual ones won't do."""
        return {}

    def is_current(self, record: Any) -> bool:
        """Whether a whole record has all that is asked for now. If not, it is replaced."""
        return bool(record.basis == self.basis)

    def check(self, items: Sequence[Item]) -> None:
        """Raise for mistakes before anything is written. `items` has a waiting one of each form."""
        if self.photos is not None:
            self.photos.first()

    def needs(self, items: Iterator[Item]) -> Sequence[Task[Any]]:
        """The tasks whose runs it reads for these items. The runner does them first."""
        return []

    def tell(self) -> None:
        """Say on the console what it has found, once that is stored."""

    def follow_ups(self) -> Sequence[Task[Any]]:
        """The tasks that fill in what its stored records link to."""
        return []

    def tell_last(self) -> None:
        """What the console ends with, if this is the task that a command asked for."""


class UnitTask(Task[Item]):
    """A task over units of a live model, whose records' `activation` can be measured again."""

    net: Network
    units: Iterable[Unit]

    @abstractmethod
    def score_again(self, item: Item, record: Any) -> float:
        """What the live model and objective now give in place of the record's `activation`."""

    def score_on_photos(self, unit: Unit, *indices: int) -> float:
        assert self.photos is not None
        return mean_score(self.net, unit, self.photos.pictures(list(indices)))

    def items(self) -> Iterator[Any]:
        return iter({(unit.layer, unit.key): unit for unit in self.units}.values())

    def still_holds(self, samples: Sequence[tuple[Item, Any]]) -> bool:
        def score() -> torch.Tensor:
            return torch.tensor([self.score_again(*sample) for sample in samples])

        figures = [[record.activation or 0.0, record.baseline or 0.0] for _, record in samples]
        stored = torch.tensor(figures).view(-1, 2)
        sizes = stored.abs().amax(1).clamp(min=_SMALLEST_SCORE)
        return agrees(self.net, score(), stored[:, 0], sizes, score)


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
