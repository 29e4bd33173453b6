"""The one reader of people's photos: as a viewer shows them, then as the model expects them."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from featviz.digest import Identified
from featviz.errors import FeatvizError, brief, plural, warn
from featviz.images.pictures import fits_png, from_image
from featviz.limits import MAX_PHOTO_PIXELS

# Formats that Pillow decodes by itself. Others, such as EPS, would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
Location = str | os.PathLike[str]
Skip = Callable[[Path], bool]  # whether to pass over a file or a whole folder
_MOST_LISTED = 10
_LONGEST_ASPECT = 32


@dataclass(frozen=True)
class Preparation:
    """How a model's own evaluation brings a photo to its input size."""

    crop: float = 1.0  # the share of the resized photo's shorter side that is kept
    interpolation: str = "bilinear"
    squash: bool = False  # ignore the aspect ratio
    crop_rounds_down: bool = False  # transformers floors an odd margin; torchvision rounds it


@dataclass(frozen=True)
class Photo(Identified):
    name: str
    picture: Tensor

    def identity(self) -> list[object]:
        return [self.name, self.picture]


class UnreadablePhoto(Exception):
    """The reason why a file is skipped."""


def walk(source: Location, skip: Skip) -> Iterator[tuple[str, Path]]:
    """Every file in or under `source`, in a fixed order, with its name relative to `source`.

    Each folder is entered once. One that is reached again, or can't be listed, comes out like
    a file, so that reading it reports it.
    """
    root = Path(source).expanduser()
    if not root.exists():
        raise FeatvizError(f"images: there is no file or folder at '{source}'.")
    entered: set[str] = set()

    def under(path: Path, name: str) -> Iterator[tuple[str, Path]]:
        children = None
        if os.path.isdir(path) and (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            with contextlib.suppress(OSError):
                children = sorted(os.listdir(path))
        if children is None:
            yield (name or path.name).encode(errors="replace").decode(), path
        for child in children or ():
            if not skip(path / child):
                yield from under(path / child, f"{name}/{child}" if name else child)

    return under(root, "")


def looks_like_photo(path: Path) -> bool:
    """Judged by the name alone, for counting photos without opening them."""
    return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


def open_photo(path: Path) -> Image.Image:
    """An 8-bit RGB image: upright, in sRGB, and on white where it was transparent."""
    if not os.path.isfile(path):
        looped = os.path.isdir(path)
        raise UnreadablePhoto("a folder seen before, or locked" if looped else "not a plain file")
    too_large = f"past the limit of {MAX_PHOTO_PIXELS:,} pixels"
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(
                path, formats=[kind for kind in _FORMATS if kind in Image.OPEN]
            ) as file:
                if file.width * file.height > MAX_PHOTO_PIXELS:
                    raise UnreadablePhoto(too_large)
                file.load()
                ImageOps.exif_transpose(file, in_place=True)
                return as_viewed(file)
    except Image.DecompressionBombError:
        raise UnreadablePhoto(too_large) from None
    except UnidentifiedImageError:
        raise UnreadablePhoto("not an image" if path.stat().st_size else "empty") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadablePhoto(f"damaged ({brief(error).replace(str(path), path.name)})") from None


def as_viewed(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = max(values.max(), 1 if image.mode == "F" else 65535)
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white_page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_page, image.convert("RGBA")).convert("RGB")
    if profile:
        # Like a viewer, ignore a profile that is damaged or doesn't fit the pixels.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            coloured = image.convert("RGB") if image.mode == "P" else image
            image = ImageCms.profileToProfile(coloured, source, target, outputMode="RGB") or image
    return image.convert("RGB")


def check_takes_photos(shape: tuple[int, ...]) -> None:
    if not fits_png(shape):
        raise FeatvizError(
            f"photos are gray or RGB, but this model's input has the shape {list(shape)}.",
            "From Python, pass tensors of that shape in 0..1 instead of files.",
        )


def prepare(image: Image.Image, shape: tuple[int, ...], preparation: Preparation) -> Tensor:
    """A picture of this `(channels, height, width)`, in 0..1."""
    check_takes_photos(shape)
    channels, height, width = shape
    high, wide = int(height / preparation.crop), int(width / preparation.crop)
    if not preparation.squash:
        # A sliver would grow to gigabytes before its ends were cropped off.
        longest = _LONGEST_ASPECT * min(image.size) * max(height, width) // min(height, width)
        if max(image.size) > longest:
            image = _centre(image, min(image.width, longest), min(image.height, longest), True)
        if image.width * high >= image.height * wide:
            wide = high * image.width // image.height
        else:
            high = wide * image.height // image.width
    image = image.convert("L") if channels == 1 else image
    image = image.resize((wide, high), Image.Resampling[preparation.interpolation.upper()])
    return from_image(_centre(image, width, height, preparation.crop_rounds_down))


def _centre(image: Image.Image, width: int, height: int, rounds_down: bool) -> Image.Image:
    margins = ((image.width - width) / 2, (image.height - height) / 2)
    left, top = (int(margin) if rounds_down else round(margin) for margin in margins)
    return image.crop((left, top, left + width, top + height))


def read_photos(
    files: Iterable[tuple[str, Path]], shape: tuple[int, ...], preparation: Preparation
) -> Iterator[Photo]:
    """The readable photos among these named files. The others are reported at the end."""
    skipped, found = [], 0
    for name, path in files:
        try:
            picture = prepare(open_photo(path), shape, preparation)
        except UnreadablePhoto as reason:
            skipped.append((name, str(reason)))
        else:
            found += 1
            yield Photo(name, picture)
    report_skipped(skipped, len(skipped), found)


def report_skipped(listed: list[tuple[str, str]], count: int, found: int) -> None:
    lines = [f"{name}: {reason}" for name, reason in listed[:_MOST_LISTED]]
    if count > len(lines):
        lines.append(f"and {count - len(lines)} more")
    if not found:
        raise FeatvizError(
            "images: found no photo that can be read.",
            *lines,
            "Give a JPEG, PNG, WebP, TIFF, BMP or GIF file, or a folder of them.",
        )
    if count:
        warn("\n  ".join([f"skipped {plural(count, 'file')}:", *lines]))
