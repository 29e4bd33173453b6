"""The signs by which a concept may be a shortcut, and what they add up to."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.features.audit.record import Signs
from featviz.images.resampling import resize

# Each lies between what planted artefacts and flowers reach on the tuning cases of the benchmark.
_LEAST_EFFECT = 0.15
_DENSE = 4.5  # times the effect that its area would have by proportion
_REPEATS, _ABOVE_CHANCE = 0.27, 0.12
_FIXED = 0.8
_RARE_ELSEWHERE, _LOOK_RARE_ELSEWHERE = 0.1, 0.33  # of its share of the class's own photos
_LOOK = 1.3  # the strength that a look counts with, which has no area and no crops

_LARGEST, _WINDOW, _SMALLEST_WINDOW = 128, 0.19, 6  # pixels, a share of the side, and pixels
_FAINT_EDGE = 0.1
_ROWS, _COLUMNS = ("top", "", "bottom"), ("left", "", "right")


def repetition(pictures: Tensor, places: Tensor) -> float:
    """How well the edges around one place of each picture match another picture's.

    It is the median over pairs, of the correlation at their best shift. Edges are compared, and not
    colours, so that the photo behind a thin or faint mark matters little.
    """
    scale = min(_LARGEST / max(pictures.shape[2:]), 1)
    pictures = resize(pictures, [max(round(scale * n), 2) for n in pictures.shape[2:]])
    edges = torch.cat([pictures.diff(dim=2)[..., 1:], pictures.diff(dim=3)[:, :, 1:]], 1)
    edges /= edges.square().sum(1, keepdim=True).sqrt() + _FAINT_EDGE
    half = max(round(_WINDOW * max(pictures.shape[2:])), _SMALLEST_WINDOW) // 2
    corners = (places * torch.tensor(edges.shape[2:])).long().tolist()
    padded = zip(F.pad(edges, (2 * half,) * 4), corners, strict=True)
    around = torch.stack(
        [x[:, top : top + 4 * half, left : left + 4 * half] for x, (top, left) in padded]
    )
    windows, best = around[:, :, half:-half, half:-half], []
    for others in (around.roll(shift, 0) for shift in (1, 2)):
        dots = F.conv2d(others.flatten(0, 1)[None], windows, groups=len(windows))[0]
        energies = F.avg_pool2d(others.square().sum(1), 2 * half, 1, divisor_override=1)
        energies *= windows.square().sum((1, 2, 3))[:, None, None]
        best.append((dots / (energies + 1).sqrt()).flatten(1).amax(1))
    return float(torch.cat(best).median())


def fixedness(maps: Tensor) -> float:
    """The mean correlation between the maps of different photos."""
    flat = F.normalize(maps.flatten(1) - maps.flatten(1).mean(1, keepdim=True))
    products = flat @ flat.T
    return float((products.sum() - products.trace()) / (len(flat) * (len(flat) - 1)))


def _strengths(signs: Signs) -> dict[str, float]:
    """Each sign, scaled so that it is worth a flag from 1 on."""
    elsewhere = signs.elsewhere / max(signs.own, 1e-9)
    if signs.is_look:
        return {"look": _LOOK * (1 if elsewhere <= _LOOK_RARE_ELSEWHERE else 0.5)}
    repeats = min(signs.repeats / _REPEATS, (signs.repeats - signs.chance) / _ABOVE_CHANCE)
    found = {
        "dense": signs.effect / max(signs.area, 0.01) / _DENSE,
        "repeats": repeats,
        "fixed": signs.fixed / _FIXED * (1 if elsewhere <= _RARE_ELSEWHERE else 0.5),
    }
    matters = 1 if signs.effect >= _LEAST_EFFECT else max(signs.effect, 0) / _LEAST_EFFECT / 2
    return {name: matters * (x if matters == 1 else min(x, 1)) for name, x in found.items()}


def oddness(signs: Signs) -> float:
    """What suspects are ranked by. It is 1 or more exactly if there is a flag."""
    strongest, *others = sorted(_strengths(signs).values(), reverse=True)
    return strongest + 0.25 * sum(x for x in others if x >= 1)


def flags(signs: Signs, name: str) -> list[str]:
    """The reasons to look at a concept of the class with this name, the strongest first."""
    row, column = (min(int(3 * x), 2) for x in signs.centre)
    where = f"{_ROWS[row]} {_COLUMNS[column]}".strip()
    words = {
        "dense": f"It covers only {signs.area:.0%} of a photo, yet pasting it moves other photos "
        f"{signs.effect:.0%} of the way to {name}.",
        "repeats": "It looks nearly the same in each photo, as a stamp does. Its crops' edges "
        f"correlate {signs.repeats:.2f}, and those of other parts only {signs.chance:.2f}.",
        "fixed": "It lies in the same place in nearly every photo"
        + (f", at the {where}" if where else "")
        + ".",
        "look": "It is a look of whole photos, such as a colour cast or a blur, which sets some "
        f"photos of {name} clearly apart from the rest.",
    }
    ranked = sorted(_strengths(signs).items(), key=lambda pair: -pair[1])
    found = [words[sign] for sign, strength in ranked if strength >= 1]
    if found and signs.elsewhere <= _LOOK_RARE_ELSEWHERE * signs.own:
        found.append(
            f"It goes with this class alone: {signs.own:.0%} of its photos show it strongly, "
            f"and {signs.elsewhere:.0%} of the others."
        )
    return found
