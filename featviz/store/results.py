"""Pictures as the files of a run, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.images import pictures
from featviz.images.encoding import encode
from featviz.network.inputs import Normalization
from featviz.records.record import Record
from featviz.result import Result
from featviz.store.run import Run

_NORMALIZATION = "_input.safetensors"
_GAP, _TILE = 4, 112


def normalization_file(normalize: Normalization) -> dict[str, bytes]:
    """The file of a run from which `read_results` rebuilds the model's inputs."""
    parts = {"gain": normalize.gain.contiguous(), "offset": normalize.offset.contiguous()}
    if normalize.reversed_channels:
        parts["reversed"] = torch.ones(())
    return {_NORMALIZATION: safetensors.torch.save(parts)}


def picture_files(picture: Tensor) -> dict[str, bytes]:
    """A PNG, and the array too where that can only be a preview."""
    files = {".png": encode(pictures.to_image(picture))}
    fits = pictures.fits_png(picture.shape)
    return files if fits else files | {".npy": pictures.encode_array(picture)}


def side_by_side(stored: Sequence[tuple[Run, Record]]) -> dict[str, bytes]:
    """One PNG of these stored pictures, at the size of the last."""
    images = [pictures.to_image(read_picture(*pair)) for pair in stored]
    wide, high = images[-1].size
    sheet = Image.new("RGB", (len(images) * (wide + _GAP) - _GAP, high), "white")
    for place, image in enumerate(images):
        sheet.paste(image.resize((wide, high)), (place * (wide + _GAP), 0))
    return {".png": encode(sheet)}


def mosaic(stored: Sequence[tuple[Run, Record]]) -> dict[str, bytes]:
    """One square PNG of these stored pictures, row by row."""
    columns = math.ceil(math.sqrt(len(stored))) or 1
    sheet = Image.new("RGB", (columns * (_TILE + _GAP) - _GAP,) * 2, "white")
    for place, pair in enumerate(stored):
        row, column = (x * (_TILE + _GAP) for x in divmod(place, columns))
        sheet.paste(pictures.to_image(read_picture(*pair)).resize((_TILE, _TILE)), (column, row))
    return {".png": encode(sheet)}


def files_of(result: Result) -> dict[str, bytes]:
    files = picture_files(result.image)
    if result.is_close_up:
        if result.norm is not None:
            files[".npy"] = pictures.encode_array(result.array())
        elif ".npy" not in files:
            files[".whole.png"] = files[".png"]
        files[".png"] = encode(result.to_pil())
    if ".npy" not in files and result.transparency is not None:
        faded = pictures.with_transparency(result.image, result.transparency)
        files[".alpha.png"] = encode(faded)
    if result.frames is not None:
        files[".gif"] = pictures.encode_animation(result.frames)
    return files


def read_normalization(run: Run) -> Normalization:
    if not (run.path / _NORMALIZATION).is_file():
        raise FeatvizError(f"'{run.path}' lacks {_NORMALIZATION}.", "Run its command again.")
    parts = safetensors.torch.load_file(run.path / _NORMALIZATION)
    return Normalization(parts["gain"], parts["offset"], "reversed" in parts)


def read_picture(run: Run, record: Record) -> Tensor:
    """The whole picture, in 0..1."""
    if ".npy" in record.files:
        array = torch.from_numpy(np.load(run.file(record, ".npy")))
        return (
            array if record.figure("norm") is None else read_normalization(run).undo(array[None])[0]
        )
    suffix = ".whole.png" if ".whole.png" in record.files else ".png"
    with Image.open(run.file(record, suffix)) as file:
        return pictures.from_image(file)
