"""A suspect as a unit of the layer that is split, which is what removal switches off."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.objectives.mixture import Detector, Mixture

_USUAL = 0.95  # a detector rejects this share of the positions that lack its thing
_LEAST_SPREAD = 0.3  # of the mean channel's, so that one that seldom fires counts no more
_MOST_NATURAL = 1.5  # the sameness of an ordinary place in a photo of a real thing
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


def sameness(detector: Mixture, donors: Tensor, others: Tensor) -> float:
    """How much nearer a part is to its twins in the other donors than to anything in the others.

    It is near 1 for a real part, which differs from photo to photo. An artefact hardly does.
    That says less where the rest of the photos is the same each time too, as in drawings.
    """
    spread, mean = torch.std_mean(others.flatten(0, 1), 0, correction=0)
    scale = spread + _LEAST_SPREAD * spread.mean() + 1e-12
    own, usual = (F.normalize((x - mean) / scale, dim=2) for x in (donors, others))

    def at(places: Tensor) -> float:
        chosen = own[range(len(own)), places]
        twins, strangers = (1 - (x @ chosen.T).amax(1) for x in (own, usual))
        apart = twins.fill_diagonal_(torch.nan).nanmedian(0).values.median().clamp(min=0.01)
        return float((strangers.median(0).values.median() / apart).nan_to_num(1))

    readings = donors @ detector.detectors[0].to(donors)
    return at(readings.argmax(1)) / max(at(readings.median(1).indices) / _MOST_NATURAL, 1)


def _discriminant(difference: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
    """The difference's direction, and Fisher's test, which reads 1 for each step that way."""
    spread = torch.atleast_2d(usual.double().T.cov(correction=0))
    spread.diagonal().add_(spread.diagonal().mean() + 1e-12)
    vector = F.normalize(difference.double(), dim=0)
    test = torch.linalg.solve(spread, vector)
    return vector.float(), (test / (test @ vector).clamp(min=1e-30)).float()
