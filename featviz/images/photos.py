"""The one reader of people's photos: as a viewer shows them, then as the model expects them.

A JPEG is always decoded at full size, since a quicker, smaller decoding would change the model's
answer.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from featviz.errors import FeatvizError, brief, out_of_memory
from featviz.images.arrays import Array, UnreadablePhoto, reader_of
from featviz.images.deep_scale import DeepScale
from featviz.images.pictures import fits_png
from featviz.images.preparation import Preparation, fit_bands, prepare
from featviz.images.resampling import resize
from featviz.limits import MAX_PHOTO_PIXELS

# Formats that Pillow decodes by itself. Others, such as EPS, would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_ARRAYS = (".npy", ".dcm", ".dicom", ".nii", ".nii.gz")
_CONVERT = "which featviz can't read: convert it to JPEG or PNG"
_OTHER_FORMATS = dict.fromkeys((".heic", ".heif"), f"a HEIC photo, {_CONVERT}")
_OTHER_FORMATS[".npz"] = "an archive of arrays: save each as a .npy file"
NO_IMAGE, TABLE = "not an image", "a table. If it lists the photos, give it as images="
_OTHER_FORMATS |= dict.fromkeys((".csv", ".tsv"), TABLE)
# By EXIF's orientation. Pillow's exif_transpose also writes the tags again, and fails on a bad one.
_TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))
_LARGE = 100_000_000  # numbers

Content = Image.Image | Array
Undo = Callable[[Tensor], Tensor]  # from the model's inputs back to pictures


@dataclass(frozen=True)
class Photo:
    name: str
    picture: Tensor


class Deferred(Exception):
    """An image is too large to decode beside others, and each thread would keep its memory."""


def looks_like_photo(path: str) -> bool:
    """Judged by the name alone, for counting photos without opening them."""
    suffix = os.path.splitext(path)[1].lower()
    return Image.registered_extensions().get(suffix) in _FORMATS or path.lower().endswith(_ARRAYS)


def picture_of(
    image: Any,
    shape: tuple[int, ...],
    preparation: Preparation,
    scale: DeepScale,
    undo: Undo | None,
    *,
    defer_large: bool,
) -> Tensor:
    """A file, an image, an array or a tensor, as a picture of this shape in 0..1."""
    with _content(image, shape[0], defer_large=defer_large) as content:
        assert content is not None
        if isinstance(content, Array) and _is_picture(image):
            return _of_floats(content, shape, preparation, undo)
        return _fitted(content, shape, preparation, scale)


def deep_arrays(images: Iterable[Any], shape: tuple[int, ...]) -> Iterator[Array]:
    """Those of these that need a scale, each as `(bands, *space)`."""
    for image in itertools.filterfalse(_is_picture, images):
        with (
            contextlib.suppress(UnreadablePhoto),
            _content(image, shape[0], only_deep=True) as found,
        ):
            if isinstance(found, Array) and found.is_deep:
                yield replace(found, values=found.bands(shape)[0])


def _content(image: Any, channels: int, **options: bool) -> Any:
    if isinstance(image, str | os.PathLike):
        return opened(Path(image), channels, **options)
    if isinstance(image, Image.Image):
        return contextlib.nullcontext(_content_of(image, channels))
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise UnreadablePhoto(f"a {type(image).__name__}, and no image, array or tensor")
    return contextlib.nullcontext(Array(image))


@contextlib.contextmanager
def opened(
    path: Path, channels: int, *, only_deep: bool = False, defer_large: bool = False
) -> Iterator[Content | None]:
    """A file's upright image. With `only_deep`, an ordinary photo isn't decoded, and is None."""
    if not os.path.isfile(path):
        raise UnreadablePhoto("not a plain file" if os.path.lexists(path) else "not there")
    too_large = f"past the limit of {MAX_PHOTO_PIXELS:,} pixels"
    with contextlib.ExitStack() as stack:

        def reserve(numbers: int) -> None:
            if defer_large and numbers > _LARGE:
                raise Deferred

        try:
            read = reader_of(path)
            content: Content | None = read and read(path, reserve, channels)
            if content is None:
                Image.init()
                formats = [kind for kind in _FORMATS if kind in Image.OPEN]
                file = stack.enter_context(contextlib.closing(Image.open(path, formats=formats)))
                if file.width * file.height > MAX_PHOTO_PIXELS:
                    raise UnreadablePhoto(too_large)
                reserve(4 * file.width * file.height)
                content = _deep_colour(path, file)
                if content is None and (_is_deep(file) or not only_deep):
                    content = _content_of(_upright(file), channels)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise UnreadablePhoto(too_large) from None
        except UnidentifiedImageError:
            reason = _OTHER_FORMATS.get(path.suffix.lower(), NO_IMAGE)
            raise UnreadablePhoto(reason if path.stat().st_size else "empty") from None
        except Exception as error:  # each library has its own for a file that it can't decode
            if isinstance(error, UnreadablePhoto | Deferred) or out_of_memory(error):
                raise
            detail = brief(error).replace(str(path), path.name)
            raise UnreadablePhoto(f"damaged ({detail})") from None
        yield content


def _content_of(image: Image.Image, channels: int) -> Content:
    """The image itself, unless it is deep, or the model takes its bands as they are."""
    if _is_deep(image) or (channels not in (1, 3) and len(image.getbands()) == channels):
        values = np.asarray(image)
        return Array(values, -1 if values.ndim == 3 else None)
    return image


def _fitted(
    content: Content, shape: tuple[int, ...], preparation: Preparation, scale: DeepScale
) -> Tensor:
    if isinstance(content, Image.Image):
        if fits_png(shape):
            return prepare(content, shape, preparation)
        raise UnreadablePhoto(f"a photo, where the model takes bands of the shape {list(shape)}")
    bands, alpha = content.bands(shape)
    if bands.dtype == np.uint8 and fits_png(shape) and alpha is None and not content.is_inverted:
        planes = [Image.fromarray(np.ascontiguousarray(band)) for band in bands]
        return prepare(Image.merge("RGB" if planes[1:] else "L", planes), shape, preparation)
    return fit_bands(content.shares(shape, *scale.ends_of(content)), shape, preparation)


def _of_floats(
    array: Array, shape: tuple[int, ...], preparation: Preparation, undo: Undo | None
) -> Tensor:
    """Floats in memory are pictures in 0..1, or else the model's own inputs."""
    if undo is None and (array.values.min() < -1e-3 or array.values.max() > 1 + 1e-3):
        raise FeatvizError(
            "the dataset's tensors aren't in 0..1.",
            "If its transform already prepares them for the model, pass normalized=True.",
        )
    bands = array.bands(shape)[0]
    if undo is not None:
        inputs = torch.tensor(bands.astype(np.float32)).expand(shape[0], *bands.shape[1:])
        return undo(resize(inputs[None], shape[1:]))[0]
    if bands.shape == shape:
        return torch.from_numpy(bands.astype(np.float32, order="C"))
    return fit_bands(array.shares(shape, 0, 1), shape, preparation)


def _is_picture(image: Any) -> bool:
    """Whether these are floats in memory. Those of a file, mapped or not, may have any scale."""
    if isinstance(image, Tensor):
        return image.is_floating_point()
    return type(image) is np.ndarray and image.dtype.kind == "f"


def _upright(file: Image.Image) -> Image.Image:
    file.load()  # which turns a TIFF, and takes its tag away
    turn = _TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return file if turn is None else file.transpose(turn)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _deep_colour(path: Path, file: Any) -> Array | None:
    """Pillow keeps only the upper 8 of a colour PNG's 16 bits."""
    if file.format != "PNG" or _is_deep(file) or ";16" not in str(file.tile[0][3]):
        return None
    import imagecodecs

    return Array(imagecodecs.png_decode(path.read_bytes()), -1, file.has_transparency_data)
