"""Images that Pillow would flatten: several bands, more than 8 bits, signals and volumes."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from featviz.limits import MAX_INPUT_NUMBERS

Reserve = Callable[[int], None]  # is told how many numbers are about to be decoded
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns RGB gray
_GDAL_NO_DATA, _ORIENTATION, _PALETTE = 42113, 274, 3
_MASK_SHARE = 0.8  # a true alpha band is fully on or off on this share of its pixels


class UnreadablePhoto(Exception):
    """The reason why a file is skipped."""


@dataclass(frozen=True)
class Array:
    values: np.ndarray
    band_axis: int | None = None  # 0 or -1, where the file says which it is
    has_alpha: bool = False  # in its last band
    is_inverted: bool = False  # its least value is white
    no_data: float | None = None
    bits: int | None = None  # that it uses, where its file says that its type has more
    is_rescaled: bool = False  # to physical units, which are no picture even if they lie in 0..1

    def __post_init__(self) -> None:
        if self.values.dtype.kind not in "buif" or not self.values.size:
            raise UnreadablePhoto(f"an array of {self.values.dtype} {list(self.values.shape)}")

    @property
    def is_deep(self) -> bool:
        return bool(self.bits) or self.is_rescaled or self.values.dtype not in (np.uint8, bool)

    def bands(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        """`(bands, *space)` for an input of this shape, and the alpha band if there is one."""
        values, channels = self.values, shape[0]
        while values.ndim > len(shape) and 1 in values.shape:
            values = values.squeeze(values.shape.index(1))
        wrong = f"of the shape {list(self.values.shape)}, where the model takes {list(shape)}"
        if values.ndim == len(shape) - 1:
            values = values[None]
        elif values.ndim == len(shape):
            ends = sorted((0, -1), key=lambda x: (values.shape[x] != channels, values.shape[x]))
            values = np.moveaxis(values, ends[0] if self.band_axis is None else self.band_axis, 0)
        else:
            raise UnreadablePhoto(wrong)
        alpha = None
        if self.has_alpha and len(values) != channels:
            values, alpha = values[:-1], values[-1]
        if len(values) != channels and not {len(values), channels} <= {1, 3}:
            raise UnreadablePhoto(f"{wrong}: save it with the model's {channels} bands")
        return values, alpha

    def floats(self, band: np.ndarray) -> np.ndarray:
        """With NaN wherever it has no data."""
        values = band.astype(np.float32, order="C")
        values[~np.isfinite(values) | (band == self.no_data)] = np.nan
        return values

    def shares(self, shape: tuple[int, ...], black: float, white: float) -> Iterator[np.ndarray]:
        """Each of the model's channels in 0..1, at the array's own size."""
        values, alpha = self.bands(shape)

        def share(band: np.ndarray) -> np.ndarray:
            scaled = (self.floats(band) - black) / (white - black)
            own = np.nan_to_num(scaled, copy=False).clip(0, 1)
            own = 1 - own if self.is_inverted else own
            return own if alpha is None else 1 - (1 - own) * self.floats(alpha) / _full(alpha)

        if len(values) > shape[0]:
            yield sum(share(band) * weight for band, weight in zip(values, _LUMA, strict=True))  # type: ignore[misc]
        else:
            yield from (share(values[x % len(values)]) for x in range(shape[0]))


def reader_of(path: Path) -> Callable[[Path, Reserve, int], Array | None] | None:
    """What reads this file, if it may be more than Pillow can hold."""
    with path.open("rb") as file:
        head = file.read(132)
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")) and head[128:] != b"DICM":
        return _read_tiff
    if head[128:] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom"):
        return _read_dicom
    if path.name.lower().endswith((".nii", ".nii.gz")):
        return _read_nifti
    return _read_npy if head.startswith(b"\x93NUMPY") else None


def _read_npy(path: Path, reserve: Reserve, _channels: int) -> Array:
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    _reserve(values.shape, reserve)
    return Array(values)


def _read_tiff(path: Path, reserve: Reserve, channels: int) -> Array | None:
    """None for an ordinary photo, which Pillow reads with its profile or palette."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.series[0].keyframe
        if page.photometric == _PALETTE and page.colormap.max() < 256:  # Pillow would show black
            _reserve((3, *page.shape), reserve)
            return Array(page.colormap.astype(np.uint8)[:, page.asarray()], 0)
        is_plain = series.axes in ("YX", "YXS", "SYX") and series.dtype in (np.uint8, bool)
        has_usual_bands = page.samplesperpixel == 1 or page.photometric > 1
        if is_plain and has_usual_bands and not page.extrasamples and channels in (1, 3):
            return None
        _reserve(series.shape, reserve)
        values, axes, tags = series.asarray(), series.axes, {x.code: x for x in page.tags}
        no_data = float(tags[_GDAL_NO_DATA].value) if _GDAL_NO_DATA in tags else None
        turn = int(tags[_ORIENTATION].value) if _ORIENTATION in tags else 1
    rows, columns = axes.index("Y"), axes.index("X")
    values = values.swapaxes(rows, columns) if turn > 4 else values
    values = np.flip(values, rows) if turn in (3, 4, 7, 8) else values
    values = np.flip(values, columns) if turn in (2, 3, 6, 7) else values
    band = next((axes.index(x) for x in "SC" if x in axes), None)
    values = values if band is None else np.moveaxis(values, band, 0)
    has_one_more = len(page.extrasamples) == 1 and len(values) != channels
    # A band that isn't marked as alpha, and is full everywhere, only fills the pixel up.
    has_alpha = has_one_more and bool(page.extrasamples[0] or (values[-1] == _full(values)).all())
    if has_alpha and np.isin(values[-1], (0, _full(values))).mean() < _MASK_SHARE:
        raise UnreadablePhoto(
            f"a TIFF of {len(values)} bands, for a model that takes {channels}. Its last band is "
            "marked as alpha, but looks like data, such as infrared: save it without that band"
        )
    return Array(values, None if band is None else 0, has_alpha, page.photometric == 0, no_data)


def _read_dicom(path: Path, reserve: Reserve, _channels: int) -> Array:
    pydicom = _medical("pydicom", "DICOM")
    scan = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if "Rows" not in scan:
        raise UnreadablePhoto("a DICOM file without an image")
    _reserve(
        [scan.Rows, scan.Columns, scan.SamplesPerPixel, scan.get("NumberOfFrames") or 1], reserve
    )
    try:
        values = scan.pixel_array
    except RuntimeError as error:  # pydicom's, when it has no decoder or each has failed
        raise UnreadablePhoto(
            "a compressed DICOM file that no installed decoder reads. "
            "For more decoders, run: pip install pylibjpeg[all]"
        ) from error
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return Array(pydicom.pixels.apply_color_lut(values, scan), -1)
    has_spare_bits = values.dtype.kind == "u" and scan.BitsStored < 8 * values.itemsize
    bits = scan.BitsStored if has_spare_bits else None
    if scan.SamplesPerPixel > 1:
        return Array(values, -1, bits=bits)
    frames = values.reshape(-1, scan.Rows, scan.Columns)
    real = np.stack(  # Hounsfield units, in a CT
        [pydicom.pixels.apply_modality_lut(x, _rescaling(scan, n)) for n, x in enumerate(frames)]
    )
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    if np.array_equal(real, frames):
        return Array(values, is_inverted=is_inverted, bits=bits)
    return Array(real.reshape(values.shape), is_inverted=is_inverted, is_rescaled=True)


def _rescaling(scan: Any, frame: int) -> Any:
    """The part of a DICOM file that says what a frame's values stand for (PS3.3 C.7.6.16.2.9)."""
    own = list(scan.get("PerFrameFunctionalGroupsSequence") or ())[frame : frame + 1]
    for group in [*own, *(scan.get("SharedFunctionalGroupsSequence") or ())]:
        if transformations := group.get("PixelValueTransformationSequence"):
            return transformations[0]
    return scan


def _read_nifti(path: Path, reserve: Reserve, _channels: int) -> Array:
    scan = _medical("nibabel", "NIfTI").load(path)
    _reserve(scan.shape, reserve)
    return Array(np.asanyarray(scan.dataobj), -1 if len(scan.shape) == 4 else None)


def _medical(package: str, kind: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UnreadablePhoto(
            f"a {kind} file. In featviz's folder, run: pip install '.[medical]'"
        ) from None


def _reserve(shape: Any, reserve: Reserve) -> None:
    if (count := math.prod(map(int, shape))) > MAX_INPUT_NUMBERS:
        raise UnreadablePhoto(f"past the limit of {MAX_INPUT_NUMBERS:,} numbers")
    reserve(count)


def _full(values: np.ndarray) -> float:
    return float(np.iinfo(values.dtype).max) if values.dtype.kind in "iu" else 1.0
