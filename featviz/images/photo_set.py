"""A folder, a table or a dataset, as numbered pictures in 0..1 with their classes."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.images import photo_table, photos
from featviz.images.arrays import Array, UnreadablePhoto
from featviz.images.class_names import NameIndex, check_classes, mismatch, numbers_of
from featviz.images.datasets import Items
from featviz.images.deep_scale import DeepScale
from featviz.images.folders import File, Location, Skip, walk
from featviz.images.preparation import Preparation, Rescaled
from featviz.images.skipped import report_skipped, summary_of
from featviz.records import facts
from featviz.records.privacy import publishable

Photos = (
    Location | Dataset[Any] | DataLoader[Any] | Sequence[Any] | Tensor | np.ndarray | Image.Image
)
Item = Tensor | str  # a picture, or the reason why there is none
SAMPLED = 48


@dataclass(frozen=True)
class PhotoSample:
    """Some photos of a collection, each with its class's name if it has one."""

    pictures: Tensor
    folders: list[str | None]
    classes: list[str]  # all such names of the command's first set, in ImageFolder's order


class PhotoSet:
    """`undo` turns a dataset's tensors back into pictures, if they are the model's inputs.

    `labels` are the model's, which name the classes of photos that come with bare numbers.
    `own_labels` are its hub's. A command's `first` set decides the scale of deep images and the
    order of the classes for any other that it reads.
    """

    def __init__(
        self,
        images: Photos,
        shape: tuple[int, ...],
        preparation: Preparation,
        skip: Skip,
        undo: photos.Undo | None = None,
        labels: Sequence[str] | None = None,
        label_numbers: Sequence[int] | None = None,
        own_labels: Sequence[str] | None = None,
        first: PhotoSet | None = None,
    ) -> None:
        self.first_set = first or self
        self.shape, self.preparation, self.undo, self.labels = shape, preparation, undo, labels
        self.data: Any = images
        self.files: list[File] | None = None
        states_classes = True  # false for folders, which may only group the photos
        self._items = Items([])
        if not isinstance(images, str | os.PathLike):
            self._items = Items.of(images, shape)
        elif photo_table.is_table(path := Path(images).expanduser()):
            self.files = photo_table.read_table(path, skip)
        elif (stack := _stack_in(path, shape)) is not None:
            self._items = Items(stack)
        else:
            self.files, states_classes = list(walk(images, skip)), False
        names = sorted({x.label for x in self.files or () if x.label}) or self._items.classes
        numerals = [str(x) for x in label_numbers or range(len(labels or ()))]
        if len(names) == 1 and not (states_classes or first):
            is_label = numbers_of(names, labels or own_labels or ()) != [None]
            if not (is_label or names[0] in numerals):
                names = []  # a lone subfolder may just hold the photos
        self.classes = {name: number for number, name in enumerate(names)}
        self._names: list[str] = []  # of the classes, in their order
        self._numbered: dict[str, str] = {}
        if labels:
            check_classes(self.classes, labels, label_numbers, states_classes)
            if self.files is not None and states_classes and not self.classes.keys() & labels:
                self._numbered = dict(zip(numerals, labels, strict=False))
        self._numbers: dict[int, int] = {}  # the class of each item that has been read
        self._prints: dict[int, int] = {}  # a checksum of each item, as the scan saw it
        self.room = 0  # bytes for decoded files, where each is read several times
        self._decoded: dict[int, Tensor] = {}
        first_scale = first._scale if first else None
        self._scale: DeepScale = DeepScale(self._deep_arrays, preparation.ends, first_scale)
        self._reasons: dict[int, str] = {}  # why each item that a scan has skipped can't be read
        self.left_out: str | None = None  # how many photos its last scan skipped, and why

    def seen_as(self, shape: tuple[int, ...]) -> PhotoSet:
        """The same photos, with the same scale and classes, for a model of another shape."""
        other = copy.copy(self)
        other.shape, other._prints, other._decoded, other._reasons = shape, {}, {}, {}
        return other

    def rescaled(self, side: int) -> PhotoSet:
        """What the model sees of each photo, with this many pixels along its longer side."""
        channels, *space = self.shape
        other = self.seen_as((channels, *(max(x * side // max(space), 1) for x in space)))
        other.preparation = Rescaled(own=self.preparation, space=tuple(space))
        return other

    @property
    def title(self) -> str:
        """What pages call it."""
        is_path = isinstance(self.data, str | os.PathLike)
        return publishable("images", self.data) if is_path else type(self.data).__name__

    @property
    def facts(self) -> dict[str, facts.Fact]:
        """What reading it has shown so far. An empty value takes back an earlier scan's."""
        found = {facts.DEPTH: self._scale.summary or None, facts.LEFT_OUT: self.left_out}
        return {k: facts.Fact(x, facts.MEASURED) for k, x in found.items() if x is not None}

    @property
    def count(self) -> int | None:
        return self._items.count if self.files is None else len(self.files)

    @property
    def is_single(self) -> bool:
        """Whether one photo was given as itself, and not in a folder or a list."""
        if isinstance(self.data, str | os.PathLike):
            return self.count == 1 and Path(self.data).expanduser().is_file()
        is_array = getattr(self.data, "ndim", len(self.shape) + 1) <= len(self.shape)
        return self.count == 1 and (is_array or isinstance(self.data, Image.Image))

    def name(self, index: int) -> str:
        return self._items.name(index) if self.files is None else self.files[index].name

    def class_of(self, index: int) -> int:
        """-1 for a photo without one. A dataset's is known once that item has been read."""
        if self.files is None:
            return self._numbers.get(index, -1)
        return self.classes.get(self.files[index].label or "", -1)

    def class_name(self, number: int) -> str:
        """A table's bare number is the one that the class has in the model's file of labels."""
        if not self.classes:
            return self.labels[number] if self.labels else str(number)
        if len(self._names) != len(self.classes):  # a dataset's turn up as it is read
            self._names = list(self.classes)
        name = self._names[number] if number < len(self._names) else str(number)
        return self._numbered.get(name, name)

    def again(self, indices: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Photos that could be read before, in any order."""
        missing = set(indices)
        for index, picture in self._scanned(indices):
            if isinstance(picture, str):
                raise FeatvizError(f"'{self.name(index)}' is now {picture}.", "Run it again.")
            if self._prints.get(index) in (None, _print_of(picture)):
                missing.discard(index)
                yield index, picture
        if missing:
            raise FeatvizError(
                f"the dataset no longer gives the picture that was '{self.name(min(missing))}'.",
                "It must give the same items each time, so take out its random transforms.",
            )

    def pictures(self, indices: Sequence[int]) -> Tensor:
        found = dict(self.again(indices))
        return torch.stack([found[index] for index in indices])

    def readable(self) -> Iterator[photos.Photo]:
        """All photos. Other files are reported at the end."""
        skipped, found = [], 0
        for index, item in self._every():
            if isinstance(item, str):
                skipped.append((self.name(index), item))
            else:
                found += 1
                yield photos.Photo(self.name(index), item)
        report_skipped(skipped, found)

    def finish_scan(self, skipped: Sequence[int], count: int) -> None:
        """Report the items that a scan of all `count` has skipped, and keep that for its pages."""
        before_resuming = [x for x in skipped if x not in self._reasons]
        self._reasons |= {
            x: item for x, item in self._pick(before_resuming) if isinstance(item, str)
        }
        listed = [(self.name(x), self._reasons.get(x, "unreadable earlier")) for x in skipped]
        report_skipped(listed, count - len(listed))
        self.left_out = summary_of(listed, count - len(listed), self.title)

    def first(self) -> Tensor:
        """The first photo that can be read. If none can, the error gives the reasons."""
        return next(self.readable()).picture

    def sample(self) -> PhotoSample:
        """Photos from all over the collection."""
        found = {
            x: item for x, item in self._pick(self._spread(SAMPLED)) if isinstance(item, Tensor)
        }
        numbers = [self.class_of(index) for index in found]
        names = [self.class_name(number) if number >= 0 else None for number in numbers]
        pictures = torch.stack([*found.values()]) if found else torch.zeros(0, *self.shape)
        return PhotoSample(pictures, names, list(self.first_set.classes))

    @property
    def identity(self) -> str:
        """Which collection this is: a folder whatever it holds today, and a dataset by that."""
        if self.files is None:
            return self.contents
        typed, here = Path(os.path.normpath(os.path.expanduser(self.data))), Path.cwd()
        # What moves with the working folder is known by its place in that.
        inside = (x.relative_to(here) for x in (typed, typed.resolve()) if x.is_relative_to(here))
        return digest(next(inside, typed).as_posix())

    @cached_property
    def listing(self) -> str | None:
        """Changes with any file's name, size or time. A dataset has none."""
        return digest([(x.name, *_stamp(x.path)) for x in self.files]) if self.files else None

    @cached_property
    def contents(self) -> str:
        """Changes with any file's name, label, size or time, and with any item of a dataset."""
        if self.files is not None:
            own = digest([(x.name, x.label, *_stamp(x.path)) for x in self.files], self.labels)
        else:
            items = [digest(item, self.name(x), self.class_of(x)) for x, item in self._every()]
            own = digest(items, self.classes, self.labels)
        return own if self.first_set is self else digest(own, self.first_set.contents)

    def __getitem__(self, index: int) -> Item:
        return self._read(index, in_thread=False)

    def batches(self, start: int, size: int, workers: int) -> Iterator[Sequence[Item]]:
        """The items from `start` on. With `workers`, threads decode them a little ahead."""
        if workers and self.count is not None:
            items = self._ahead(range(start, self.count), workers, 2 * max(size, workers))
        else:
            items = self._every(start)
        while batch := list(itertools.islice(items, size)):
            if self.files is None:
                self._prints |= {
                    x: _print_of(item) for x, item in batch if isinstance(item, Tensor)
                }
            self._reasons |= {x: item for x, item in batch if isinstance(item, str)}
            yield [item for _, item in batch]

    def _spread(self, most: int) -> list[int]:
        every: Sequence[int] = range(most if self.count is None else self.count)
        if self.files is not None:
            every = [x for x in every if photos.looks_like_photo(self.files[x].path)] or every
        return sorted({every[x * len(every) // most] for x in range(most) if every})

    def _every(self, start: int = 0) -> Iterator[tuple[int, Item]]:
        if self.count is not None:
            return self._pick(range(start, self.count))
        numbered = itertools.islice(enumerate(self._items), start, None)
        return ((index, self._of_item(index, *item)) for index, item in numbered)

    def _ahead(self, indices: range, workers: int, lead: int) -> Iterator[tuple[int, Item]]:
        with ThreadPoolExecutor(workers) as pool:
            futures = ((x, pool.submit(self._read, x, in_thread=True)) for x in indices)
            waiting = deque(itertools.islice(futures, lead))
            while waiting:
                waiting.extend(itertools.islice(futures, 1))
                index, future = waiting.popleft()
                is_large = isinstance(future.exception(), photos.Deferred)
                yield index, self[index] if is_large else future.result()

    def _pick(self, indices: Sequence[int]) -> Iterator[tuple[int, Item]]:
        if self.count is not None:
            return ((index, self[index]) for index in indices)
        wanted, items = set(indices), itertools.islice(self._items, max(indices, default=-1) + 1)
        return ((x, self._of_item(x, *item)) for x, item in enumerate(items) if x in wanted)

    def _scanned(self, indices: Sequence[int]) -> Iterator[tuple[int, Item]]:
        """The items that had these numbers in the scan. A stream may have been shuffled since."""
        if self.count is not None or not self._prints.keys() >= set(indices):
            yield from self._pick(indices)
            return
        wanted = defaultdict(list)
        for index in indices:
            wanted[self._prints[index]].append(index)
        for image, _ in itertools.takewhile(lambda _: wanted, self._items):
            if isinstance(picture := self._picture(image), Tensor):
                yield from ((index, picture) for index in wanted.pop(_print_of(picture), ()))

    def _read(self, index: int, *, in_thread: bool) -> Item:
        if self.files is None:
            return self._of_item(index, *self._items.get(index, repeatably=not in_thread))
        if index in self._decoded:
            return self._decoded[index] / 255
        item = self.files[index].fault or self._picture(self.files[index].path, in_thread)
        if isinstance(item, Tensor) and (len(self._decoded) + 1) * item.numel() <= self.room:
            levels = (item * 255).round().byte()
            if torch.equal(levels / 255, item):
                self._decoded[index] = levels
        return item

    @functools.cached_property
    def _index(self) -> NameIndex:
        """The model's classes by their names and by their numbers."""
        labels = self.labels or ()
        return NameIndex([*labels, *map(str, range(len(labels)))])

    def _of_item(self, index: int, image: Any, label: int | str | None) -> Item:
        if isinstance(label, str):
            if self.labels and label not in self.classes and self._index.number(label) is None:
                check_classes([label], self.labels, None, True)
            label = self.classes.setdefault(label, len(self.classes))
        elif label is not None and self.labels and not self.classes and label >= len(self.labels):
            raise mismatch([str(label)], [f"{n} ({name})" for n, name in enumerate(self.labels)])
        if label is not None and label < limits.MAX_CLASSES:
            self._numbers[index] = label
        return self._picture(image)

    def _picture(self, image: Any, in_thread: bool = False) -> Item:
        try:
            parts = self.shape, self.preparation, self._scale, self.undo
            return photos.picture_of(image, *parts, defer_large=in_thread)
        except UnreadablePhoto as reason:
            if isinstance(image, str | os.PathLike):
                return str(reason)
            raise FeatvizError(f"the dataset has an item that is {reason}.") from None

    def _deep_arrays(self) -> Iterator[Array]:
        if self.files is None:
            return photos.deep_arrays((image for image, _ in self._items), self.shape)
        return photos.deep_arrays((x.path for x in self.files if not x.fault), self.shape)


def _stack_in(path: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    """The images of one `.npy` file that holds several."""
    if path.suffix.lower() == ".npy":
        with contextlib.suppress(OSError, ValueError, EOFError):
            values = np.load(path, mmap_mode="r", allow_pickle=False)
            return values if Items.of(values, shape).dataset is values and len(values) > 1 else None
    return None


def _print_of(picture: Tensor) -> int:
    return zlib.crc32(picture.contiguous().numpy().data)


def _stamp(path: str) -> tuple[int, ...]:
    if not os.path.isfile(path):
        return ()
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
