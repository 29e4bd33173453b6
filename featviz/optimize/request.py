"""How the user wants the pictures drawn, checked against the model."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from torch import Tensor

from featviz import limits, methods
from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.images.photo_set import Photos, PhotoSet
from featviz.images.photos import Photo, looks_like_photo
from featviz.methods import Method
from featviz.methods.mask import Mask, read_mask
from featviz.network import Network, check_network
from featviz.objectives import Unit
from featviz.objectives.terms import Caricature, Match
from featviz.optimize.lifelike_photos import LifelikePhotos
from featviz.result import Origin
from featviz.scan.photo_scan import PhotoScan
from featviz.schema import OR_AUTO, Flag, checked, unusual
from featviz.store import is_own

_MOST_ENLARGED = 3
_WHOLE_LAYER_TERMS = {"match": Match, "exaggerate": Caricature}

Group = list[Unit]  # units that must be optimized together


@dataclass(frozen=True)
class Request:
    net: Network
    method: Method
    space: tuple[int, ...]  # the finished pictures' lengths
    steps: int | None
    seed: int
    photos: list[Photo]
    batch_size: int | str
    animate: bool
    lifelike_photos: LifelikePhotos | None = None
    mask: Tensor | None = None

    @classmethod
    def of(
        cls,
        net: Network,
        method: Method,
        size: limits.Size | None = None,
        steps: int | None = None,
        seed: int = 0,
        images: Photos | None = None,
        batch_size: int | str = "auto",
        animate: bool = False,
        normalized: bool = False,
        mask: Mask | None = None,
    ) -> Request:
        if len(check_network(net).shape) == 1:
            raise FeatvizError(
                f"an input of the shape {list(net.shape)} is not a picture.",
                "Give a shape such as [1,28,28], and flatten it in a forward= function.",
            )
        if method.photo != "none" and images is None:
            raise FeatvizError(
                f"method={method.name} works from photos.", "Add images=FILE_OR_FOLDER."
            )
        if method.photo == "none" and images is not None:
            raise FeatvizError(
                f"method={method.name} starts from noise, and would ignore images=.",
                "Choose method=lifelike, dream, accentuate, caricature or invert,",
                "or task=gradients or exemplars.",
            )
        space = (
            _usual_space(net, method)
            if size is None
            else limits.lengths("size", size, len(net.shape) - 1)
        )
        if mask is not None and method.settings.get("canvas") != "budget":
            raise FeatvizError(f"method={method.name} would ignore the mask.", "Choose method=mei.")
        lifelike_photos = None
        if method.photo == "guide" and images is not None:
            scan = PhotoScan.of(net, images, None, batch_size, "auto", normalized)
            lifelike_photos, images = LifelikePhotos(scan), None
        elif checked("normalized", normalized, Flag):
            raise FeatvizError(
                "only method=lifelike takes normalized photos.", "Give pictures in 0..1."
            )
        request = cls(
            net,
            method,
            space,
            steps=checked("steps", steps, limits.Steps | None),
            seed=checked("seed", seed, limits.Seed),
            batch_size=checked("batch_size", batch_size, Annotated[limits.BatchSize, OR_AUTO]),
            animate=checked("animate", animate, Flag),
            photos=[] if images is None else _read(images, net, (net.shape[0], *space)),
            lifelike_photos=lifelike_photos,
            mask=None if mask is None else read_mask(mask, space),
        )
        if isinstance(images, str | os.PathLike):
            net.check_input(net.photos(images, is_own))
        net.check_input()
        return request

    def settings(self) -> dict[str, object]:
        """All that changes its pictures, apart from the model and the units."""
        guiding = self.lifelike_photos
        return self.method.resolved() | {
            "recipe_version": methods.RECIPE_VERSION,
            "size": self.space,
            "steps": self.steps,
            "seed": self.seed,
            "precision": self.net.precision,
            "photos": asdict(self.net.preparation) if self.photos or guiding else None,
            "guides": guiding and guiding.scan.photos.contents,
            "mask": None if self.mask is None else digest(self.mask, length=6),
        }

    @property
    def origin(self) -> Origin:
        return Origin.of(self.net.title, self.method.name, self.settings())

    def about(self) -> dict[str, object]:
        """Those of them that aren't the usual ones."""
        method = self.method
        usual = methods.load(method.name) if method.name in methods.names() else method
        size = self.space, _usual_space(self.net, usual, is_checked=False)
        own = unusual(steps=(self.steps, None), seed=(self.seed, 0), size=size)
        if self.lifelike_photos:
            own["images"] = self.lifelike_photos.scan.photos.title
        return method.differences(usual) | own | unusual(precision=(self.net.precision, "auto"))

    def groups(self, selection: Iterable[Unit]) -> Iterator[Group]:
        """The units, each with each photo if the method works from photos. They are read twice."""
        units = iter(selection)
        if self.photos:
            limits.selection(len(self.photos) * sum(1 for _ in selection))
        if self.lifelike_photos:
            self.lifelike_photos.expect(selection)
        for first in units:
            group = [first, *itertools.islice(units, first.together - 1)]
            if kind := _WHOLE_LAYER_TERMS.get(self.method.photo):
                if first.index is not None:
                    raise FeatvizError(
                        f"method={self.method.name} matches a whole layer, and not one channel.",
                        "Leave the channel out (fv.layer in Python), or use method=accentuate.",
                    )
                group = [replace(u, parts=((1.0, (kind(u.layer),)),), label=None) for u in group]
            if not self.photos:
                yield group
            for photo in self.photos:
                yield [replace(unit, photo=photo) for unit in group]


def _usual_space(net: Network, method: Method, *, is_checked: bool = True) -> tuple[int, ...]:
    """The picture's lengths when no size is given."""
    recipe, own = method.choose_recipe("deep"), net.shape[1:]
    space = recipe.usual_space(own)
    if is_checked:
        limits.lengths("size", space, len(own))
    scale = min((recipe.smallest_size or 0) / max(space), _MOST_ENLARGED)
    if scale <= 1 or len(own) != 2:
        return space
    larger = tuple(round(length * scale) for length in space)
    with net.borrow():
        last = [x for x in net.probe.layers.values() if x.mark and x.layout][-1]
        return larger if net.reader.space_for([last], larger) == larger else space


def _read(images: Photos, net: Network, shape: tuple[int, ...]) -> list[Photo]:
    photos, most = list[Photo](), limits.MAX_PHOTOS_TO_DRAW_FROM
    for source in _sets(images, net, shape):
        if sum(looks_like_photo(file.path) for file in source.files or ()) > most:
            raise _too_many_photos()
        photos += itertools.islice(source.readable(), most + 1)
        if len(photos) > most:
            raise _too_many_photos()
    return photos


def _sets(images: Photos, net: Network, shape: tuple[int, ...]) -> list[PhotoSet]:
    """One for each folder or batch that is listed, all on the scale of the first."""
    listed: Any = images if _is_several(images) else [images]
    first, *others = listed
    own = net.photos(first, is_own, shape)
    return [own, *(net.photos(x, is_own, shape, first=own) for x in others)]


def _is_several(images: Photos) -> bool:
    """Whether this lists folders or batches, and not single photos."""
    return isinstance(images, list | tuple) and any(
        os.path.isdir(x) if isinstance(x, str | os.PathLike) else getattr(x, "ndim", 0) > 3
        for x in images
    )


def _too_many_photos() -> FeatvizError:
    return FeatvizError(
        f"images: more than the limit of {limits.MAX_PHOTOS_TO_DRAW_FROM:,} photos to draw from.",
        "Choose a smaller folder. To find a unit's best photos, use task=exemplars.",
    )
