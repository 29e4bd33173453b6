"""What is kept outside a gallery, which is published: embeddings, and where scanned photos lie."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import cached_assets_path, constants

from featviz.errors import FeatvizError
from featviz.images.photo_set import PhotoSet
from featviz.images.preparation import Preparation
from featviz.store.run import is_own


def cache_folder(name: str) -> Path:
    return cached_assets_path("featviz", subfolder=name, assets_dir=constants.HF_ASSETS_CACHE)


def remember_place(photos: PhotoSet) -> None:
    """Where the cache can't be written, the photos can still be named again with `images=`."""
    if photos.listing:
        with contextlib.suppress(OSError):
            _file(photos.listing).write_bytes(
                os.fsencode(Path(photos.data).expanduser().absolute())
            )


def found_again(
    listing: str, guesses: Iterable[str | None], shape: tuple[int, ...]
) -> PhotoSet | None:
    """The scanned photos, if one of these places or the remembered one still has just those."""
    remembered = [os.fsdecode(x.read_bytes()) for x in [_file(listing)] if x.is_file()]
    for place in filter(None, [*guesses, *remembered]):
        with contextlib.suppress(FeatvizError):
            if (photos := PhotoSet(place, shape, Preparation(), is_own)).listing == listing:
                return photos
    return None


def _file(listing: str) -> Path:
    return cache_folder("places") / listing
