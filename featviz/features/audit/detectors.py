"""A suspect as a unit of the layer that is split, which is what removal switches off."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.objectives.mixture import Detector, Mixture

_USUAL = 0.95  # a detector rejects this share of the positions that lack its thing
_RAMP = 0.5  # of the way from the usual reading to the threshold


def local_detector(values: Tensor, weights: Tensor, usual: Tensor) -> Mixture:
    """It tells the places that have weight from the `usual` ones, `(count, channels)`."""
    typical = weights.flatten() @ values.flatten(0, 1) / weights.sum().clamp(min=1e-30)
    difference = typical - usual.mean(0)
    vector, test = _discriminant(difference, usual)
    readings = (usual @ test).sort().values
    threshold = readings[int(_USUAL * (len(readings) - 1))]
    ramp = (_RAMP * (threshold - readings.median())).clamp(min=1e-3 * difference.norm() + 1e-12)
    return Detector(vector[None], usual.mean(0), usual.mean(0), test[None], threshold[None], ramp)


def photo_wide_detector(plain: Tensor, given: Tensor, usual: Tensor) -> Mixture:
    """It reads from a photo's mean response how far that has moved as `given` has from `plain`."""
    means = usual.mean(1)
    vector, test = _discriminant((given - plain).mean((0, 1)), means)
    centre = means.mean(0)
    return Mixture(vector[None], centre, centre.clone(), test[None], (centre @ test)[None])


def strongest_reading(detector: Mixture, values: Tensor) -> Tensor:
    """For each photo. Unlike a code, it also tells apart the photos that lack the thing."""
    readings = values @ detector.detectors[0].to(values) - detector.thresholds.to(values)
    return readings.amax(1).nan_to_num()


def _discriminant(difference: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
    """The difference's direction, and Fisher's test, which reads 1 for each step that way."""
    spread = torch.atleast_2d(usual.double().T.cov(correction=0))
    spread.diagonal().add_(spread.diagonal().mean() + 1e-12)
    vector = F.normalize(difference.double(), dim=0)
    test = torch.linalg.solve(spread, vector)
    return vector.float(), (test / (test @ vector).clamp(min=1e-30)).float()
