"""The one reader of people's photos: as a viewer shows them, then as the model expects them."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from featviz.errors import FeatvizError, brief, plural, warn
from featviz.images.pictures import fits_png, from_image
from featviz.limits import MAX_PHOTO_PIXELS

# Formats that Pillow decodes by itself. Others, such as EPS, would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
Location = str | os.PathLike[str]
Skip = Callable[[Path], bool]  # whether to pass over a file or a whole folder
_CONVERT = "which featviz can't read: convert it to JPEG or PNG"
_OTHER_FORMATS = dict.fromkeys((".heic", ".heif"), f"a HEIC photo, {_CONVERT}")
_OTHER_FORMATS |= dict.fromkeys((".dcm", ".nii"), f"a medical scan, {_CONVERT}")
_OTHER_FORMATS |= dict.fromkeys((".tif", ".tiff"), f"damaged, or a kind of TIFF {_CONVERT}")
_OTHER_FORMATS[".npy"] = "a NumPy array: save it as a PNG, or pass it as a tensor from Python"
MOST_LISTED = 10
_LONGEST_ASPECT = 32


@dataclass(frozen=True)
class Preparation:
    """How a model's own evaluation brings a photo to its input size."""

    crop: float = 1.0  # the share of the resized photo's shorter side that is kept
    interpolation: str = "bilinear"
    squash: bool = False  # ignore the aspect ratio
    crop_rounds_down: bool = False  # transformers floors an odd margin; torchvision rounds it

    def summary(self) -> str:
        fitted = "squashed to the input's shape" if self.squash else "resized by the shorter side"
        kept = "the centre" if self.crop == 1 else f"the central {self.crop:.1%}"
        return fitted if self.squash and self.crop == 1 else f"{fitted}, and {kept} is kept"


@dataclass(frozen=True)
class Letterbox(Preparation):
    """The whole photo, at the top left, with the rest of the input in one colour."""

    fill: tuple[float, ...] = (0.0,)

    def summary(self) -> str:
        return "shrunk to fit, and padded"


@dataclass(frozen=True)
class Photo:
    name: str
    picture: Tensor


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


def open_photo(path: Path, scale: DeepScale | None = None) -> Image.Image:
    """An 8-bit RGB image: upright, in sRGB, and on white where it was transparent."""
    with _opened(path) as file:
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        return as_viewed(file, scale or DeepScale(lambda: [path]))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if not os.path.isfile(path):
        looped = os.path.isdir(path)
        raise UnreadablePhoto("a folder seen before, or locked" if looped else "not a plain file")
    too_large = f"past the limit of {MAX_PHOTO_PIXELS:,} pixels"
    Image.init()
    try:
        with Image.open(path, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as file:
            if file.width * file.height > MAX_PHOTO_PIXELS:
                raise UnreadablePhoto(too_large)
            yield file
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadablePhoto(too_large) from None
    except UnidentifiedImageError:
        reason = _OTHER_FORMATS.get(path.suffix.lower(), "not an image")
        raise UnreadablePhoto(reason if path.stat().st_size else "empty") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadablePhoto(f"damaged ({brief(error).replace(str(path), path.name)})") from None


def as_viewed(image: Image.Image, scale: DeepScale) -> Image.Image:
    profile = image.info.get("icc_profile")
    if _is_deep(image):
        image = scale.in_eight_bits(image)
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


class DeepScale:
    """One scale for all the deep gray images of a collection, so that they keep their order.

    It is their type's full range, unless they would all come out black or some be clipped.
    `images` gives the collection's paths or PIL images, and is read at the first deep one.
    """

    def __init__(self, images: Callable[[], Iterable[object]]) -> None:
        self._images, self._lock = images, threading.Lock()
        self._ends: dict[bool, tuple[float, float]] = {}  # for floats, and for integers

    def in_eight_bits(self, image: Image.Image) -> Image.Image:
        with self._lock:
            if (is_float := image.mode == "F") not in self._ends:
                self._ends[is_float] = self._measured(is_float)
        black, white = self._ends[is_float]
        shares = (_values(image) - black) / (white - black)
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            shares = 1 - shares  # Pillow inverts a min-is-white TIFF only up to 8 bits
        return Image.fromarray((shares * 255).round().clip(0, 255).astype(np.uint8))

    def _measured(self, is_float: bool) -> tuple[float, float]:
        low, high, full = 0.0, -np.inf, 1 if is_float else 65535
        for item in self._images():
            is_path = isinstance(item, str | os.PathLike)
            opened: Any = _opened(Path(str(item))) if is_path else contextlib.nullcontext(item)
            with contextlib.suppress(UnreadablePhoto), opened as image:
                if _is_deep(image) and (image.mode == "F") == is_float:
                    values = _values(image)
                    low, high = min(low, float(values.min())), max(high, float(values.max()))
        if low < 0 or high > full:
            high = max(high, low + 1e-6)
        elif 0 < high < 2**12 and not is_float:
            high = next(2**bits - 1 for bits in (8, 10, 12) if high < 2**bits)
        else:
            return 0, full
        warn(
            f"the deep images are all read with {low:g} as black and {high:g} as white. "
            "For another scale, convert the files to 8 bits, or pass tensors in 0..1 from Python."
        )
        return low, high


def _is_deep(image: object) -> bool:
    return isinstance(image, Image.Image) and (image.mode.startswith("I") or image.mode == "F")


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)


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
    if isinstance(preparation, Letterbox):
        scale = min(height / image.height, width / image.width)
        inner = channels, max(round(image.height * scale), 1), max(round(image.width * scale), 1)
        picture = Tensor(preparation.fill)[:, None, None].expand(shape).clone()
        whole = Preparation(1.0, preparation.interpolation, squash=True)
        picture[:, : inner[1], : inner[2]] = prepare(image, inner, whole)
        return picture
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
    skipped, found, files = [], 0, list(files)
    scale = DeepScale(lambda: (path for _, path in files))
    for name, path in files:
        try:
            picture = prepare(open_photo(path, scale), shape, preparation)
        except UnreadablePhoto as reason:
            skipped.append((name, str(reason)))
        else:
            found += 1
            yield Photo(name, picture)
    report_skipped(skipped, len(skipped), found)


def report_skipped(listed: list[tuple[str, str]], count: int, found: int) -> None:
    """Only the console names them, since a gallery is published."""
    if not found:
        raise none_readable(listed, count)
    if count:
        warn("\n  ".join([f"skipped {plural(count, 'file')}:", *_reasons(listed, count)]))


def none_readable(listed: list[tuple[str, str]], count: int) -> FeatvizError:
    return FeatvizError(
        "images: found no photo that can be read.",
        *_reasons(listed, count),
        "Give a JPEG, PNG, WebP, TIFF, BMP or GIF file, or a folder of them.",
    )


def _reasons(listed: list[tuple[str, str]], count: int) -> list[str]:
    lines = [f"{name}: {reason}" for name, reason in listed[:MOST_LISTED]]
    return lines + [f"and {count - len(lines)} more"] * (count > len(lines))
