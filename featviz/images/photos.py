"""The one reader of people's photos: as a viewer shows them, then as the model expects them."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from featviz.digest import Identified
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
# The warning names a folder's first such file each time, so that Python shows it only once.
_first_stretched: dict[tuple[Path | None, str], str] = {}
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
class Letterbox(Preparation):
    """The whole photo, at the top left, with the rest of the input in one colour."""

    fill: tuple[float, ...] = (0.0,)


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
        with Image.open(path, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as file:
            if file.width * file.height > MAX_PHOTO_PIXELS:
                raise UnreadablePhoto(too_large)
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            return as_viewed(file, path)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadablePhoto(too_large) from None
    except UnidentifiedImageError:
        reason = _OTHER_FORMATS.get(path.suffix.lower(), "not an image")
        raise UnreadablePhoto(reason if path.stat().st_size else "empty") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadablePhoto(f"damaged ({brief(error).replace(str(path), path.name)})") from None


def as_viewed(image: Image.Image, path: Path | None = None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _in_eight_bits(image, path)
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


def _in_eight_bits(image: Image.Image, path: Path | None) -> Image.Image:
    """A deep gray image. One that would come out black, or clipped, is stretched with a warning."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high, full = float(values.min()), float(values.max()), 1 if image.mode == "F" else 65535
    black, white, how = 0.0, float(full), ""
    if low < 0 or high > full:
        black, white, how = (
            min(low, 0),
            max(high, low + 1e-6),
            "from its own least to its greatest value",
        )
    elif 0 < high < 2**12 and full > 1:
        bits = next(bits for bits in (8, 10, 12) if high < 2**bits)
        white, how = 2**bits - 1, f"as {bits}-bit values"
    if how:
        folder, name = (path.parent, path.name) if path else (None, "an image")
        warn(
            f"{_first_stretched.setdefault((folder, how), name)}, and any like it, is read {how}. "
            "For another scale, convert the files to 8 bits, or pass tensors in 0..1 from Python."
        )
    shares = (values - black) / (white - black)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        shares = 1 - shares  # Pillow inverts a min-is-white TIFF only up to 8 bits
    return Image.fromarray((shares * 255).round().clip(0, 255).astype(np.uint8))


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
