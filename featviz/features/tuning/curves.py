"""From one unit's responses to the stimuli, its curves and where each has its peak."""

from __future__ import annotations

import torch
from torch import Tensor

from featviz.features.tuning.stimuli import DIRECTIONS, HUES, ORIENTATIONS, Stimuli

Measured = tuple[Tensor, Tensor, float | None]  # x, the rise over mid-gray, and the preferred x
_FLAT = 0.02  # a curve that varies by less than this share of its peak prefers nothing
_NEAR_THE_PEAK, _NEIGHBOURS = 0.6, 3


def curves_of(stimuli: Stimuli, rises: dict[str, Tensor]) -> dict[str, Measured]:
    """Each curve runs through the unit's best stimulus of its family."""
    gratings, arcs = rises["gratings"], rises["arcs"][:-1].amax(2)
    # Over phases a quarter turn apart, this is the same wherever the bars of a simple cell lie.
    strengths = gratings.relu().square().sum(3).sqrt()
    period, angle, axis = map(int, torch.unravel_index(strengths.argmax(), strengths.shape))
    orientation = _vertex(ORIENTATIONS, strengths[period, :, axis], 180)
    frequency = _vertex(1 / stimuli.periods, strengths[:, angle, axis])
    by_radius = arcs[:, int(arcs.amax(0).argmax())]
    found = {
        "orientation": (ORIENTATIONS, gratings[period, :, axis].amax(1), orientation),
        "period": (stimuli.periods, gratings[:, angle, axis].amax(1), frequency and 1 / frequency),
        "arc_orientation": (DIRECTIONS, arcs.amax(0), _middle(DIRECTIONS, arcs.amax(0))),
        "arc_radius": (stimuli.radii, by_radius, _vertex(stimuli.radii, by_radius)),
    }
    if len(hues := rises["hues"]):
        found["hue"] = HUES, hues.amax(1), _middle(HUES, hues.amax(1))
    return found


def curvature(rises: dict[str, Tensor]) -> float:
    """By how much its best arc beats every straight line and the arcs that bulge the other way."""
    arcs, lines = rises["arcs"][:-1].amax((0, 2)), rises["arcs"][-1]
    rival = arcs.roll(len(arcs) // 2)[arcs.argmax()].maximum(lines.max()).relu()
    best = torch.cat([x.flatten() for x in rises.values()]).max()
    return float((arcs.max().relu() - rival) / best) if best > 0 else 0.0


def is_flat(y: Tensor) -> bool:
    return not (y.max() > 0 and y.max() - y.min() > _FLAT * y.max())


def _vertex(x: Tensor, y: Tensor, cycle: float | None = None) -> float | None:
    """The peak of the Gaussian through the best sample and its two neighbours."""
    if is_flat(y):
        return None
    best = int(y.argmax())
    if cycle is None and best in (0, len(y) - 1):
        return float(x[best])
    near = torch.arange(best - 1, best + 2)
    places = x[near] if cycle is None else near * (cycle / len(x))
    slopes = y[near % len(y)].clamp(min=1e-3 * y.max()).log().diff() / places.diff()
    middles = places[:2] + places.diff() / 2
    peak = float(middles[0].lerp(middles[1], (slopes[0] / (slopes[0] - slopes[1])).nan_to_num(0.5)))
    return peak if cycle is None else round(peak, 2) % cycle


def _middle(x: Tensor, y: Tensor) -> float | None:
    """The centre of the top of a peak over angles, which may be flat or jagged."""
    if is_flat(y):
        return None
    near = torch.arange(-_NEIGHBOURS, _NEIGHBOURS + 1) + int(y.argmax())
    weights = (y[near % len(y)] - y.min().lerp(y.max(), _NEAR_THE_PEAK)).relu()
    return round(float((weights * near).sum() / weights.sum()) * 360 / len(x), 2) % 360
