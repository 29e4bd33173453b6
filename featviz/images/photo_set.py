"""A folder or a `Dataset`, as numbered pictures in 0..1."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.images import photos
from featviz.images.pictures import fits_png, to_image
from featviz.images.resampling import resize
from featviz.privacy import publishable

Photos = photos.Location | Dataset[Any] | Sequence[Any] | Tensor
Item = Tensor | str  # a picture, or the reason why there is none
SAMPLED = 48
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Sample:
    """Some photos of a collection, each with its class's folder if it has one."""

    pictures: Tensor
    folders: list[str | None]
    classes: list[str]  # all such folders, in ImageFolder's order


class PhotoSet:
    """`undo` turns a dataset's tensors back into pictures, if they are the model's inputs."""

    def __init__(
        self,
        images: Photos,
        shape: tuple[int, ...],
        preparation: photos.Preparation,
        skip: photos.Skip,
        undo: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.shape, self.preparation, self.undo = shape, preparation, undo
        self.data: Any = images
        self.root, self.files = Path(), None
        self.streams = isinstance(images, IterableDataset)
        self._labels: dict[int, int] = {}
        self._scale = photos.DeepScale(self._every_image)
        if isinstance(images, str | os.PathLike):
            photos.check_takes_photos(shape)
            self.root = Path(images).expanduser().resolve()
            self.files = [(name, os.fspath(path)) for name, path in photos.walk(images, skip)]
        elif not self.streams and not (
            hasattr(images, "__getitem__") and hasattr(images, "__len__")
        ):
            raise FeatvizError(
                f"images must be a folder or a Dataset, not {type(images).__name__}."
            )

    @property
    def title(self) -> str:
        """What pages call it."""
        return type(self.data).__name__ if self.files is None else publishable("images", self.data)

    @property
    def count(self) -> int | None:
        if self.files is not None:
            return len(self.files)
        return None if self.streams else len(self.data)

    def name(self, index: int) -> str:
        return f"item {index}" if self.files is None else self.files[index][0]

    @cached_property
    def classes(self) -> dict[str, int]:
        """The names of the classes with their numbers: a dataset's own, or several subfolders."""
        names = sorted({name.partition("/")[0] for name, _ in self.files or () if "/" in name})
        names = getattr(self.data, "classes", []) if self.files is None else names
        return {str(name): number for number, name in enumerate(names) if len(names) > 1}

    def class_of(self, index: int) -> int:
        """-1 for a photo without one. A dataset's is known once that item has been read."""
        if self.files is None:
            return self._labels.get(index, -1)
        folder, slash, _ = self.name(index).partition("/")
        return self.classes.get(folder, -1) if slash else -1

    def class_name(self, number: int) -> str:
        return self._class_names[number] if number < len(self._class_names) else str(number)

    @cached_property
    def _class_names(self) -> list[str]:
        return list(self.classes)

    def again(self, indices: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Photos that could be read before, in any order."""
        for index, picture in self.pick(indices):
            if isinstance(picture, str):
                raise FeatvizError(f"'{self.name(index)}' is now {picture}.", "Run it again.")
            yield index, picture

    def pictures(self, indices: Sequence[int]) -> Tensor:
        found = dict(self.again(indices))
        return torch.stack([found[index] for index in indices])

    def first(self) -> Tensor:
        """The first photo that can be read. If none can, the error gives the reasons."""
        skipped = []
        for index, (item,) in enumerate(self.batches(0, 1, 0)):
            if isinstance(item, Tensor):
                return item
            skipped.append((self.name(index), item))
        raise photos.none_readable(skipped, len(skipped))

    def sample(self) -> Sample:
        """Photos from all over the collection."""
        every: Sequence[int] = range(SAMPLED if self.count is None else self.count)
        if self.files is not None:
            every = [x for x in every if photos.looks_like_photo(Path(self.files[x][1]))] or every
        chosen = sorted({every[x * len(every) // SAMPLED] for x in range(SAMPLED) if every})
        found = {index: x for index, x in self.pick(chosen) if isinstance(x, Tensor)}
        numbers = [self.class_of(index) for index in found]
        names = [self.class_name(number) if number >= 0 else None for number in numbers]
        pictures = torch.stack([*found.values()]) if found else torch.zeros(0, *self.shape)
        return Sample(pictures, names, list(self.classes))

    @property
    def identity(self) -> str:
        """Which collection this is: a folder whatever it holds today, and a dataset by that."""
        if self.files is None:
            return self.contents
        typed, here = Path(os.path.normpath(os.path.expanduser(self.data))), Path.cwd()
        # What moves with the working folder is known by its place in that.
        inside = (x.relative_to(here) for x in (typed, self.root) if x.is_relative_to(here))
        return digest(next(inside, typed).as_posix())

    @cached_property
    def contents(self) -> str:
        """Changes with any file's name, size or time, and with any item of a dataset."""
        if self.files is not None:
            return digest([(name, *_stamp(path)) for name, path in self.files])
        items = enumerate(self.batches(0, 1, 0))
        return digest([digest(item, self.class_of(index)) for index, item in items], self.classes)

    def _every_image(self) -> Iterator[object]:
        if self.files is not None:
            return (path for _, path in self.files)
        items = self.data if self.streams else map(self.data.__getitem__, range(len(self.data)))
        return map(_image_in, items)

    def __getitem__(self, index: int) -> Item:
        item = self.data[index] if self.files is None else Path(self.files[index][1])
        return self._picture(index, item)

    def batches(self, start: int, size: int, workers: int) -> Iterator[Sequence[Item]]:
        """The items from `start` on. With `workers`, threads decode them a little ahead."""
        if self.count is None:
            numbered = itertools.islice(enumerate(self.data), start, None)
            items: Iterator[Item] = itertools.starmap(self._picture, numbered)
        elif workers:
            items = self._ahead(range(start, self.count), workers, 2 * max(size, workers))
        else:
            items = map(self.__getitem__, range(start, self.count))
        return iter(lambda: list(itertools.islice(items, size)), [])

    def _ahead(self, indices: range, workers: int, lead: int) -> Iterator[Item]:
        with ThreadPoolExecutor(workers) as pool:
            futures = (pool.submit(self.__getitem__, index) for index in indices)
            waiting = deque(itertools.islice(futures, lead))
            while waiting:
                waiting.extend(itertools.islice(futures, 1))
                yield waiting.popleft().result()

    def pick(self, indices: Sequence[int]) -> Iterator[tuple[int, Item]]:
        if not self.streams:
            return ((index, self[index]) for index in indices)
        wanted, items = set(indices), itertools.islice(self.data, max(indices, default=-1) + 1)
        return ((x, self._picture(x, item)) for x, item in enumerate(items) if x in wanted)

    def _picture(self, index: int, item: Any) -> Item:
        if (label := _label_in(item)) is not None:
            self._labels[index] = label
        item = _image_in(item)
        if isinstance(item, str | os.PathLike):
            try:
                image = photos.open_photo(Path(item), self._scale)
                return photos.prepare(image, self.shape, self.preparation)
            except photos.UnreadablePhoto as reason:
                return str(reason)
        if isinstance(item, Image.Image):
            return photos.prepare(photos.as_viewed(item, self._scale), self.shape, self.preparation)
        if (
            not isinstance(item, Tensor)
            or item.ndim != len(self.shape)
            or len(item) != self.shape[0]
        ):
            got = list(item.shape) if hasattr(item, "shape") else type(item).__name__
            raise FeatvizError(
                f"a dataset must give PIL images or tensors like {list(self.shape)}, not {got}."
            )
        picture = (
            item.detach().cpu() / 255 if item.dtype == torch.uint8 else item.detach().cpu().float()
        )
        if self.undo is not None:
            return self.undo(resize(picture[None], self.shape[1:]))[0]
        if picture.min() < -1e-3 or picture.max() > 1 + 1e-3:
            raise FeatvizError(
                "the dataset's tensors aren't in 0..1.",
                "If its transform already prepares them for the model, pass normalized=True.",
            )
        if picture.shape != self.shape and fits_png(self.shape):
            return photos.prepare(to_image(picture).convert("RGB"), self.shape, self.preparation)
        return resize(picture[None], self.shape[1:])[0]


def _image_in(item: Any) -> Any:
    """A dataset's item without its label."""
    if isinstance(item, Mapping):
        item = next((item[key] for key in ("image", "img", "pixel_values") if key in item), None)
    return item[0] if isinstance(item, list | tuple) else item


def _label_in(item: Any) -> int | None:
    """The class number that comes with a dataset's item, if one does."""
    if isinstance(item, Mapping):
        item = None, item.get("label", item.get("labels"))
    label: Any = item[1] if isinstance(item, list | tuple) and item[1:] else None
    with contextlib.suppress(TypeError):
        return number if 0 <= (number := operator.index(label)) < _MOST_CLASSES else None
    return None


def _stamp(path: str) -> tuple[int, ...]:
    if not os.path.isfile(path):
        return ()
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
