"""Priors on the picture itself. Each adds its gradient, written out, at about 1 a pixel."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from featviz.images.resampling import box_blur

PicturePrior = Callable[[Tensor, Tensor, float], object]  # changes the gradient in place


def total_variation(gradient: Tensor, picture: Tensor, weight: float) -> None:
    for axis in range(2, picture.ndim):
        slopes = picture.diff(dim=axis).sign_().mul_(weight)
        gradient.narrow(axis, 1, slopes.shape[axis]).add_(slopes)
        gradient.narrow(axis, 0, slopes.shape[axis]).sub_(slopes)


def distance_from_gray(gradient: Tensor, picture: Tensor, weight: float) -> None:
    gradient.add_(picture - 0.5, alpha=2 * weight)


def distance_from_blur(gradient: Tensor, picture: Tensor, weight: float) -> None:
    gradient.add_(picture - box_blur(picture, 3), alpha=2 * weight)


# By the method's setting that weighs each.
PICTURE_PRIORS: dict[str, PicturePrior] = {
    "tv": total_variation,
    "l2": distance_from_gray,
    "blur": distance_from_blur,
}
