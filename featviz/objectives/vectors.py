"""Directions from an array or a file: a probe's weights, or a sparse autoencoder's dictionary."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featviz.errors import FeatvizError, brief
from featviz.formats.unpickling import read_checkpoint
from featviz.network.outputs import tensors_in

Vectors = Tensor | np.ndarray | Sequence[Any] | str | os.PathLike[str]


def read_vectors(given: Vectors) -> Tensor:
    """`(units, channels)` in float32. `file.pt:name` picks one tensor of several."""
    source: Any = given
    try:
        if isinstance(source, str | os.PathLike):
            source = _read_file(os.fspath(source))
        if not isinstance(source, Tensor):
            rows = isinstance(source, list | tuple) and source and isinstance(source[0], Tensor)
            source = torch.stack(list(source)) if rows else np.array(source, dtype=np.float32)
        vectors = torch.as_tensor(source).detach().to("cpu", torch.float32, copy=True)
    except FeatvizError:
        raise
    except Exception as error:
        raise FeatvizError(
            f"the directions can't be read ({brief(error)}).",
            "Give an array of the shape (units, channels), or a .npy, .pt or .safetensors file.",
        ) from error
    vectors = torch.atleast_2d(vectors)
    if vectors.shape[2:].numel() != 1 or not vectors.numel() or not vectors.isfinite().all():
        raise FeatvizError(
            "directions must be finite numbers of the shape (units, channels).",
            f"These have the shape {list(vectors.shape)}.",
        )
    return vectors.flatten(1)


def _read_file(text: str) -> Any:
    is_whole = os.path.exists(text) or ":" not in text
    file, name = (text, "") if is_whole else text.rsplit(":", 1)
    path = Path(file).expanduser()
    if not path.is_file():
        raise FeatvizError(f"directions: there is no file at '{file}'.")
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False)
    found = dict(tensors_in(read_checkpoint(path, None, None)))
    if name in found or (not name and len(found) == 1):
        return found[name or next(iter(found))]
    raise FeatvizError(
        f"'{file}' holds {len(found)} tensors. Choose one:",
        *(f"directions={file}:{key}  {list(tensor.shape)}" for key, tensor in found.items()),
    )
