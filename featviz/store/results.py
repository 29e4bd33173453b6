"""A `Result` as a record and files, and back."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageSequence
from torch import Tensor

from featviz.errors import FeatvizError, closest, warn
from featviz.features.render.record import PictureRecord
from featviz.images import pictures
from featviz.images.encoding import encode
from featviz.images.resampling import middle, resize
from featviz.network.inputs import Normalization
from featviz.records.record import Record
from featviz.result import Origin, Result, Results
from featviz.store.run import Run, runs_in

_NORMALIZATION = "_input.safetensors"
_GAP, _TILE = 4, 112
_SHARED_FIELDS = [
    field.name
    for field in dataclasses.fields(Result)
    if field.name in PictureRecord.model_fields and field.name != "image"
]


def normalization_file(normalize: Normalization) -> dict[str, bytes]:
    """The file of a run from which `read_results` rebuilds the model's inputs."""
    parts = {"gain": normalize.gain.contiguous(), "offset": normalize.offset.contiguous()}
    if normalize.reversed_channels:
        parts["reversed"] = torch.ones(())
    return {_NORMALIZATION: safetensors.torch.save(parts)}


def record_of(result: Result, kind: type[PictureRecord] = PictureRecord, **more: Any) -> Any:
    return kind(
        **more,
        **{name: getattr(result, name) for name in _SHARED_FIELDS},
        fragile=result.fragile,
        input_shape=list(result.input.shape),
        input_dtype=str(result.input.dtype).removeprefix("torch."),
    )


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


def read_results(folder: str | os.PathLike[str], layer: str | None = None) -> list[Result]:
    """Load the pictures that `survey` or the command line has stored. It needs no model.

    Each run's come in the order of their layers and channels, and know their `model`, `method` and
    `seed`. The list's `table()` has a row for each.

    Args:
        folder: An `out` folder, one model's folder in it, or one run's.
        layer: Load only the pictures of this layer.
    """
    every = runs_in(Path(folder).expanduser())
    runs = [run for run in every if run.record_type is PictureRecord]
    if every and not runs:
        raise FeatvizError(
            f"'{folder}' holds results of task={every[0].info.task}, but no drawn pictures.",
            "Browse them in its index.html. In Python, fv.exemplars(..., out=) loads its own.",
        )
    if not runs:
        raise FeatvizError(f"there are no stored pictures in '{folder}'.")
    results, seen = Results(), []
    for run in runs:
        wanted = run.info.aliases.get(layer or "", layer)
        normalize = _normalization(run)
        seen += run.filled_layers()
        for name in (name for name in run.filled_layers() if wanted in (None, name)):
            for record in sorted(run.records(name), key=lambda x: x.order):
                if isinstance(record, PictureRecord) and run.intact(record):
                    results.append(_result(run, record, normalize))
                else:
                    warn(f"left out {name}/{record.key}, which is damaged. A rerun redraws it.")
    if len({(run.path.parent, run.info.subject) for run in runs}) == 1:
        results.facts = runs[0].info.facts
    if layer is not None and not results:
        raise FeatvizError(f"'{folder}' has no pictures of '{layer}'.", closest(layer, seen))
    return results


def _normalization(run: Run) -> Normalization:
    if not (run.path / _NORMALIZATION).is_file():
        raise FeatvizError(f"'{run.path}' lacks {_NORMALIZATION}.", "Run its command again.")
    parts = safetensors.torch.load_file(run.path / _NORMALIZATION)
    return Normalization(parts["gain"], parts["offset"], "reversed" in parts)


def read_picture(run: Run, record: Record) -> Tensor:
    """The whole picture, in 0..1."""
    if ".npy" in record.files:
        array = torch.from_numpy(np.load(run.file(record, ".npy")))
        return array if record.figure("norm") is None else _normalization(run).undo(array[None])[0]
    suffix = ".whole.png" if ".whole.png" in record.files else ".png"
    with Image.open(run.file(record, suffix)) as file:
        return pictures.from_image(file)


def _result(run: Run, record: PictureRecord, normalize: Normalization) -> Result:
    transparency = frames = None
    blank_shape = record.input_shape[0], *run.info.settings["size"]
    image = read_picture(run, record) if record.files else torch.zeros(blank_shape)
    if ".alpha.png" in record.files:
        with Image.open(run.file(record, ".alpha.png")) as file:
            transparency = pictures.from_image(file)[3]
    if ".gif" in record.files:
        with Image.open(run.file(record, ".gif")) as file:
            mode = "L" if len(image) == 1 else "RGB"
            stills = [pictures.from_image(x.convert(mode)) for x in ImageSequence.Iterator(file)]
            frames = torch.stack(stills)
    inputs = normalize(resize(middle(image[None], record.crop), record.input_shape[1:]))
    if record.norm is not None and record.files:
        inputs = torch.from_numpy(np.load(run.file(record, ".npy")))[None]
    return Result(
        origin=Origin.of(run.info.model_title, run.info.method, run.info.settings),
        **{name: getattr(record, name) for name in _SHARED_FIELDS},
        image=image,
        input=inputs[0].to(getattr(torch, record.input_dtype)),
        transparency=transparency,
        frames=frames,
    )
