"""Read the mask that says how much each pixel of a stimulus may change."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from featviz.errors import FeatvizError, brief

Mask = Tensor | np.ndarray | str | os.PathLike[str]
_UNREADABLE = (OSError, ValueError, TypeError, RuntimeError, EOFError, Image.DecompressionBombError)


def read_mask(mask: Mask, space: tuple[int, ...]) -> Tensor:
    """An array, a `.npy` file or a gray image, with a weight in 0..1 for each place."""
    try:
        values = torch.as_tensor(_numbers(mask, space)).detach().to("cpu", torch.float32, copy=True)
    except _UNREADABLE as error:
        raise FeatvizError(
            f"the mask can't be read ({brief(error)}).", "Give an array, a .npy file or an image."
        ) from error
    if not (values.min() >= 0 and 0 < values.max() <= 1):
        raise FeatvizError(
            "the mask's values must lie in 0..1, and some must be above 0.",
            "1 lets a pixel change, and 0 keeps it gray.",
        )
    return values


def _numbers(mask: Mask, space: tuple[int, ...]) -> Tensor | np.ndarray:
    """A file is read only if its header has the right shape."""
    if not isinstance(mask, str | os.PathLike):
        _check_shape(np.shape(mask), space)
        return mask
    path = Path(mask).expanduser()
    if path.suffix.lower() == ".npy":
        mapped = np.load(path, mmap_mode="r")
        _check_shape(np.shape(mapped), space)
        return np.array(mapped)
    with Image.open(path) as image:
        _check_shape((image.height, image.width), space)
        return np.array(image.convert("L")) / 255


def _check_shape(shape: Sequence[int], space: tuple[int, ...]) -> None:
    if tuple(shape) != space:
        raise FeatvizError(
            f"the mask has the shape {list(shape)}, but the picture's is {list(space)}.",
            "Give one value for each pixel, as (height, width), without channels.",
        )
