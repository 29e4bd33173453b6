"""Lays one gray thumbnail over another, and says how much of their detail differs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.features.audit.likeness import SIDE

_MIDDLE = 0.7  # of a side. This much of one photo is looked for in the other
_ZOOMS = 1, 0.89, 0.79, 0.7  # the crop's side, as a share of the whole photo's
_CELLS = 8  # along a side of a window
_FAINT = 2.0  # gray levels. Detail below this is what saving a photo changes
_LEAST_DETAIL = 0.04  # of the area


@dataclass(frozen=True)
class Fit:
    """How a photo lies on one of several others."""

    row: int  # of that other
    is_crop: bool  # or else the other is a crop of it
    is_mirrored: bool
    zoom: float
    left: float  # where the crop's centre lies in the whole photo, from 0 to 1
    top: float


def coarse_fits(photo: Tensor, others: Tensor) -> list[Fit]:
    """The best fit to each of the others, and the best of those first."""
    both = torch.cat([photo[None], others]).float()
    both -= both.mean((1, 2), keepdim=True)
    middle = _averaging(_MIDDLE, torch.tensor([0.5]))
    middles = _windows(both, middle)[:, 0]
    middles = torch.stack([middles, middles.view(-1, _CELLS, _CELLS).flip(2).flatten(1)], 2)
    scores, places = [], []
    for zoom in _ZOOMS:
        averaging, centres = _grid(zoom)
        windows = _windows(both, averaging)
        scores.append(torch.stack([windows[0] @ middles[1:], windows[1:] @ middles[0]], 2))
        places += [(zoom, left, top) for top in centres for left in centres]
    best, where = torch.cat(scores, 1).flatten(1).max(1)  # of places, which is the crop, mirrors
    order = best.argsort(descending=True, stable=True)
    return [
        Fit(row, bool(x & 2), bool(x & 1), *places[x // 4])
        for row, x in zip(order.tolist(), where[order].tolist(), strict=True)
    ]


@functools.cache
def _grid(zoom: float) -> tuple[Tensor, list[float]]:
    """The windows of one size lie half a cell apart."""
    width = zoom * _MIDDLE
    steps = int((1 - width) * _CELLS / width)
    centres = 0.5 + torch.arange(-steps, steps + 1) * width / (2 * _CELLS)
    return _averaging(width, centres), centres.tolist()


def _averaging(width: float, centres: Tensor) -> Tensor:
    """`(windows × cells, pixels)`: the weights that shrink windows along one axis."""
    cells = centres[:, None] + width * ((torch.arange(_CELLS) + 0.5) / _CELLS - 0.5)
    distances = (torch.arange(SIDE) + 0.5) / SIDE - cells.view(-1, 1)
    return F.normalize((1 - distances.abs() * _CELLS / width).clamp(min=0), p=1)


def _windows(photos: Tensor, averaging: Tensor) -> Tensor:
    """`(photos, windows, cells²)`, such that the product of two is their correlation."""
    count = len(averaging) // _CELLS
    cells = (averaging @ photos @ averaging.T).view(-1, count, _CELLS, count, _CELLS)
    windows = cells.transpose(2, 3).reshape(len(photos), count**2, -1)
    return F.normalize(windows - windows.mean(2, keepdim=True), dim=2)


def mismatch(photo: Tensor, other: Tensor, fit: Fit) -> float:
    """From 0 for the same detail everywhere to about 1 for unrelated detail.

    The fit is first refined to an affine map (Evangelidis and Psarakis 2008).
    """
    import cv2

    crop, whole = (photo, other) if fit.is_crop else (other, photo)
    crop = crop.flip(1) if fit.is_mirrored else crop
    margin = SIDE // 8  # frames lie there, and the corners that turning leaves empty
    inner = crop[margin:-margin, margin:-margin].float().numpy()
    around = whole.float().numpy()
    left, top = (SIDE * x - 0.5 - fit.zoom * (len(inner) - 1) / 2 for x in (fit.left, fit.top))
    warp = np.array([[fit.zoom, 0, left], [0, fit.zoom, top]], np.float32)
    for blur, steps in ((7, 10), (1, 5)):
        until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, steps, 1e-3
        try:
            _, warp = cv2.findTransformECC(
                inner, around, warp, cv2.MOTION_AFFINE, until, None, blur
            )
        except cv2.error:  # they have nothing in common, or one is flat
            return 1
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(around, warp, inner.shape, flags=flags, borderValue=np.nan)
    shared = np.isfinite(laid)
    laid = cv2.warpAffine(around, warp, inner.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _differing(inner, laid, shared)


def _differing(first: np.ndarray, second: np.ndarray, shared: np.ndarray) -> float:
    """Every place with detail counts alike, so the hard edges of a stamp don't drown the rest.

    The square forgives a slight difference everywhere, as from saving, but no stark one in a part.
    """
    import cv2

    def blurred(values: np.ndarray, deviation: float) -> np.ndarray:
        return cv2.GaussianBlur(values, (0, 0), deviation)

    one, two = (blurred(x, 0.7) - blurred(x, 1.6) for x in (first, second))
    energy = blurred(one**2 + two**2, 2)
    differences = blurred((one - two) ** 2, 2) / (energy + _FAINT**2)
    weights = shared * energy / (energy + _FAINT**2)
    if weights.mean() < _LEAST_DETAIL:
        return 1
    return float((weights * differences**2).sum() / weights.sum())
