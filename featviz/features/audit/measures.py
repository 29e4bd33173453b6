"""Plain figures of whole photos, of the kind that a camera or a pipeline leaves its mark on."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVEL = 1 / 255  # the least that a photo can show. It keeps logarithms finite
_DETAIL = 0.03, 0.1, 0.22, 0.5  # cycles a pixel: the ends of coarse, middling and fine detail


def measured(pictures: Tensor) -> dict[str, Tensor]:
    """Each figure has one number for each of the `(photos, bands, height, width)`."""
    gray, colours = pictures.mean(1), pictures[:, torch.arange(3) % pictures.shape[1]]
    found = _of_detail(gray) | _of_levels(gray, colours) | _of_edge(gray, _hues(colours))
    found["flat"] = (flat(pictures).float().mean((1, 2, 3)) + LEVEL).log()
    return {name: x.nan_to_num() for name, x in found.items()}


def power(planes: Tensor) -> Tensor:
    """The spectrum of each plane, through a window, since its edges would count as detail."""
    rows, columns = (torch.hann_window(n + 2, periodic=False)[1:-1] for n in planes.shape[-2:])
    centred = planes - planes.mean((-2, -1), keepdim=True)
    spectrum = torch.fft.rfft2(centred * rows[:, None] * columns, norm="ortho")
    return spectrum.real.square() + spectrum.imag.square() + LEVEL**2 / 100


def frequencies(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Down and across, for each number of a spectrum."""
    return torch.broadcast_tensors(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))


def flat(pictures: Tensor) -> Tensor:
    """`(photos, 1, height, width)`: whether each pixel is just like all of its neighbours."""
    padded = F.pad(pictures, (1, 1, 1, 1), "replicate")
    down, across = padded.diff(dim=2)[..., 1:-1].abs(), padded.diff(dim=3)[:, :, 1:-1].abs()
    steps = down[:, :, 1:] + down[:, :, :-1] + across[..., 1:] + across[..., :-1]
    return steps.sum(1, keepdim=True) < LEVEL / 2


def outwards(height: int, width: int) -> Tensor:
    """How far each pixel lies on the way from the centre to the nearest edge, in 0..1."""
    rows, columns = (torch.linspace(-1, 1, n).abs() for n in (height, width))
    return rows[:, None].maximum(columns)


def radii(height: int, width: int) -> Tensor:
    """How far each pixel lies on the way from the centre to a corner, in 0..1."""
    rows, columns = (torch.linspace(-1, 1, n) for n in (height, width))
    return rows[:, None].hypot(columns) / 2**0.5


def edges(pictures: Tensor) -> Tensor:
    """Each band's steps down and across. Faint and strong ones count nearly alike."""
    padded = F.pad(pictures, (1, 0, 1, 0), "replicate")
    steps = torch.cat([padded.diff(dim=2)[..., 1:], padded.diff(dim=3)[:, :, 1:]], 1)
    return steps / (steps.square().sum(1, keepdim=True).sqrt() + 12 * LEVEL)


def quantiles(values: Tensor, *shares: float) -> Tensor:
    """Along the last axis, which becomes the first. NumPy sorts many times faster than torch."""
    rising = torch.from_numpy(np.sort(values[..., :: values.shape[-1] // 4096 | 1].numpy()))
    return rising[..., [round(x * (rising.shape[-1] - 1)) for x in shares]].movedim(-1, 0)


def _hues(colours: Tensor) -> Tensor:
    """Red against green, and blue against yellow, in place of the second axis."""
    red, green, blue = colours.unbind(1)
    return torch.stack([red - green, blue - (red + green) / 2], 1)


def _of_detail(gray: Tensor) -> dict[str, Tensor]:
    logs, (down, across) = power(gray).log(), frequencies(*gray.shape[1:])
    ring = torch.bucketize(down.hypot(across), torch.tensor(_DETAIL))
    coarse, middling, fine = (logs[:, ring == x].mean(1) for x in (1, 2, 3))
    is_upright = across > down.abs()
    upright, level = (logs[:, (ring > 1) & x].mean(1) for x in (is_upright, ~is_upright))
    checks = gray.diff(2, dim=1).diff(2, dim=2).abs()[:, None]
    patches = F.avg_pool2d(checks, 6, ceil_mode=True).flatten(1)
    # Where a photo is flat, as in a clipped sky, it tells nothing of its noise.
    patches = patches.where(patches > LEVEL / 2, patches.mean(1, keepdim=True))
    return {
        "fine detail": fine - coarse,
        "middling detail": middling - coarse,
        "streaks": (upright - level).abs(),
        "noise": (quantiles(patches, 0.15)[0] + LEVEL).log(),
        "grid": (_grid(gray) + _grid(gray.mT)) / 2,
    }


def _grid(gray: Tensor) -> Tensor:
    """How clearly the bends along a row come at even steps, as at the ends of JPEG's blocks."""
    bends = gray.diff(2, dim=2).abs()
    usual = F.avg_pool1d(bends, 9, 1, 4, count_include_pad=False)
    profile = (bends / (usual + LEVEL)).mean(1)
    strengths = torch.fft.rfft(profile - profile.mean(1, keepdim=True), norm="forward").abs()
    return (strengths.topk(min(3, strengths.shape[1])).values.mean(1) + LEVEL).log()


def _of_levels(gray: Tensor, colours: Tensor) -> dict[str, Tensor]:
    black, middle, white = quantiles(gray.flatten(1), 0.01, 0.5, 0.99)
    hues = _hues(colours).flatten(2)
    least, most = quantiles(hues, 0.1, 0.9)
    # Whatever a photo shows, its bands mostly share their black and their white. A cast parts them.
    shadows, highlights = map(_hues, quantiles(colours.flatten(2), 0.01, 0.99))
    return {
        "brightness": middle,
        "black": black,
        "white": white,
        "contrast": white - black,
        "red cast": (shadows + highlights)[:, 0],
        "blue cast": (shadows + highlights)[:, 1],
        "saturation": (hues.abs().mean((1, 2)) + LEVEL).log(),
        "range of hues": ((most - least).mean(1) + LEVEL).log(),
    }


def _of_edge(gray: Tensor, hues: Tensor) -> dict[str, Tensor]:
    way = outwards(*gray.shape[1:])
    edge, centre = way > 0.8, way <= way.median()
    corners = gray[:, radii(*gray.shape[1:]) > 0.8].mean(1)
    return {
        "corner light": (corners + LEVEL).log() - (gray[:, centre].mean(1) + LEVEL).log(),
        "edge light": gray[:, edge].mean(1) - gray[:, centre].mean(1),
        "edge red": hues[:, 0, edge].mean(1),
        "edge blue": hues[:, 1, edge].mean(1),
        "edge contrast": (gray[:, edge].std(1) + LEVEL).log(),
    }
