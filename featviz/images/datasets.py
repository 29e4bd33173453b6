"""What PyTorch's users hold their photos in: datasets, loaders, lists, arrays and single images.

A loader's order and a transform's random numbers make no difference: the photos that are shown are
the ones that were ranked. To store results, a dataset is known by all of its items, which takes one
more pass over it.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import numbers
import os
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from featviz.errors import FeatvizError

_IMAGE_KEYS = ("image", "img", "pixel_values", "x", "input", "data")
_LABEL_KEYS = ("label", "labels", "target", "y", "class")
_DRAWS_FROM_ALL = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)


@dataclass(frozen=True)
class Items:
    """A dataset's images, each with its label if it has one."""

    dataset: Any
    collate: Any = None  # a loader's own function, which may be where its transform is
    _names: dict[int, dict[Any, str]] = field(default_factory=dict)  # of each part's classes

    @classmethod
    def of(cls, images: Any, shape: tuple[int, ...]) -> Items:
        if isinstance(images, data.DataLoader):
            is_usual = images.collate_fn is data.default_collate or images.batch_sampler is None
            return cls(_drawn_from(images), None if is_usual else images.collate_fn)
        is_array = isinstance(images, Tensor | np.ndarray)
        is_gray_batch = (
            is_array and shape[0] == 1 and images.shape[1:] == shape[1:] and len(images) > 1
        )
        if isinstance(images, Image.Image) or (
            is_array and images.ndim <= len(shape) and not is_gray_batch
        ):
            return cls([images])
        is_indexed = hasattr(images, "__getitem__") and hasattr(images, "__len__")
        if isinstance(images, Mapping) or not (
            is_indexed or isinstance(images, data.IterableDataset)
        ):
            raise FeatvizError(
                f"images can't be a {type(images).__name__}.",
                "Give a folder, a CSV file, a Dataset, a DataLoader, an image, or a list of them.",
            )
        return cls(images)

    @property
    def count(self) -> int | None:
        """None for a stream."""
        return None if isinstance(self.dataset, data.IterableDataset) else len(self.dataset)

    @property
    def classes(self) -> list[str]:
        names = (x for own in _parts(self.dataset) for x in _class_names(own).values())
        return list(dict.fromkeys(names))

    def name(self, index: int) -> str:
        own, place = _located(self.dataset, index)
        listed, root = getattr(own, "samples", own), getattr(own, "root", None)
        image = _split(listed[place])[0] if isinstance(listed, list | tuple) and listed else None
        path = getattr(image, "filename", image)
        if not (isinstance(path, str | os.PathLike) and path):
            return f"item {index}"
        is_inside = root is not None and Path(path).is_relative_to(root)
        return Path(path).relative_to(str(root)).as_posix() if is_inside else Path(path).name

    def get(self, index: int, *, repeatably: bool = True) -> tuple[Any, int | str | None]:
        """A random transform gives the same picture each time, unless threads are reading."""
        is_seeded = repeatably and isinstance(self.dataset, data.Dataset)
        with _seeded(index) if is_seeded else contextlib.nullcontext():
            image, label = self._unpacked(self.dataset[index])
        own, place = _located(self.dataset, index)
        if getattr(own, "target_transform", None) and hasattr(own, "targets"):
            label = _as_label(own.targets[place])  # from before it was renumbered
        return image, self._named(own, label)

    def _named(self, own: Any, label: int | str | None) -> int | str | None:
        if id(own) not in self._names:
            self._names[id(own)] = _class_names(own)
        return self._names[id(own)].get(label, label)

    def __iter__(self) -> Iterator[tuple[Any, int | str | None]]:
        if self.count is None:
            items = map(self._unpacked, self.dataset)
            return ((image, self._named(self.dataset, label)) for image, label in items)
        return map(self.get, range(self.count))

    def _unpacked(self, item: Any) -> tuple[Any, int | str | None]:
        image, label = _split(item if self.collate is None else self.collate([item]))
        if self.collate is not None:
            image, label = (None if x is None else x[0] for x in (image, label))
        return image, _as_label(label)


def _as_label(label: Any) -> int | str | None:
    if isinstance(label, Tensor | np.ndarray):
        label = label.item() if label.reshape(-1).shape == (1,) else None
    if isinstance(label, numbers.Real) and float(label).is_integer():
        return int(float(label)) if float(label) >= 0 else None
    return label if isinstance(label, str) else None


def _class_names(dataset: Any) -> dict[Any, str]:
    """By their numbers, as torchvision's and Hugging Face's datasets state them."""
    if isinstance(numbered := getattr(dataset, "class_to_idx", None), Mapping):
        return dict(sorted((number, str(name)) for name, number in numbered.items()))
    features = getattr(dataset, "features", None)
    stated = [features.get(key) for key in _LABEL_KEYS] if isinstance(features, Mapping) else []
    found = (getattr(dataset, "classes", None), *(getattr(x, "names", None) for x in stated))
    return dict(enumerate(map(str, next((x for x in found if isinstance(x, list | tuple)), ()))))


def _drawn_from(loader: Any) -> Any:
    """A loader's dataset, or the part of it that its sampler draws from."""
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(loader.dataset, data.IterableDataset) or isinstance(sampler, _DRAWS_FROM_ALL):
        return loader.dataset
    with torch.random.fork_rng([]):
        drawn = itertools.chain.from_iterable(batches) if sampler is None else sampler
        return data.Subset(loader.dataset, sorted({int(index) for index in drawn}))


def _located(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that holds this item, under any subsets and joins, and its place in that."""
    if isinstance(dataset, data.Subset):
        return _located(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, data.ConcatDataset):
        part = bisect.bisect(dataset.cumulative_sizes, index)
        return _located(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, data.ConcatDataset):
        return [part for joined in dataset.datasets for part in _parts(joined)]
    return _parts(dataset.dataset) if isinstance(dataset, data.Subset) else [dataset]


def _split(item: Any) -> tuple[Any, Any]:
    """An item's image, and its label or None."""
    if isinstance(item, Mapping):
        image = next((item[key] for key in _IMAGE_KEYS if key in item), None)
        label = next((item[key] for key in _LABEL_KEYS if key in item), None)
        return item if image is None else image, label
    if isinstance(item, list | tuple) and item:
        return item[0], item[1] if item[1:] else None
    return item, None


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
