"""Resize and blur pictures, `(batch, channels, *space)` with one to three axes of space."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_MOST_SHRINK = 48  # CUDA's antialiasing refuses to shrink by more than about 94 at once


def resize(pictures: Tensor, space: Sequence[int], *, cubic: bool = False) -> Tensor:
    if tuple(pictures.shape[2:]) == tuple(space):
        return pictures
    flat = len(space) == 2
    mode = "bicubic" if cubic and flat else _LINEAR_MODES[len(space)]
    pairs = list(zip(space, pictures.shape[2:], strict=True))
    if flat and any(old > _MOST_SHRINK * new for new, old in pairs):
        nearer = [
            math.ceil(old / _MOST_SHRINK) * 2 if old > _MOST_SHRINK * new else old
            for new, old in pairs
        ]
        return resize(resize(pictures, nearer), space, cubic=cubic)
    shrinks = any(new < old for new, old in pairs)
    return F.interpolate(pictures, tuple(space), mode=mode, antialias=flat and shrinks)


def middle(pictures: Tensor, share: float | None) -> Tensor:
    """The central part that has this share of each side, or with None the whole."""
    for axis in range(2, pictures.ndim):
        length = pictures.shape[axis]
        kept = max(round(length * (share or 1)), 1)
        pictures = pictures.narrow(axis, (length - kept) // 2, kept)
    return pictures


def box_blur(pictures: Tensor, width: int) -> Tensor:
    """The mean over an odd `width` along each axis, with the edges repeated."""
    for axis in range(2, pictures.ndim):
        length = pictures.shape[axis]
        index = torch.arange(-(width // 2), length + width // 2, device=pictures.device)
        padded = pictures.index_select(axis, index.clamp(0, length - 1))
        pictures = padded.unfold(axis, width, 1).mean(-1)
    return pictures
