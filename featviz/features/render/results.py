"""A `Result` as a record, and back."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageSequence

from featviz.errors import FeatvizError, closest, warn
from featviz.features.render.record import PictureRecord
from featviz.images import pictures
from featviz.images.resampling import middle, resize
from featviz.network.inputs import Normalization
from featviz.result import Origin, Result, Results
from featviz.store.results import read_normalization, read_picture
from featviz.store.run import Run, runs_in

_SHARED_FIELDS = [
    field.name
    for field in dataclasses.fields(Result)
    if field.name in PictureRecord.model_fields and field.name != "image"
]


def record_of(result: Result, kind: type[PictureRecord] = PictureRecord, **more: Any) -> Any:
    return kind(
        **more,
        **{name: getattr(result, name) for name in _SHARED_FIELDS},
        fragile=result.fragile,
        input_shape=list(result.input.shape),
        input_dtype=str(result.input.dtype).removeprefix("torch."),
    )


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
        normalize = read_normalization(run)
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
