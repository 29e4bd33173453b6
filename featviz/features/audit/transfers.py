"""Ways to give other photos what some photos have, at the strength at which they have it."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from featviz.features.audit.files import Header
from featviz.features.audit.measures import (
    LEVEL,
    flat,
    frequencies,
    measured,
    outwards,
    power,
    quantiles,
    radii,
)
from featviz.images.resampling import box_blur, resize

Edit = Callable[[Tensor], Tensor]
_FACTORS = 1.5, 2, 2.5, 3, 3.5, 4, 5, 6  # by which photos may have been enlarged
_RINGS = 24
_TRIED_ON = 8  # photos, to choose an edit's strength


@dataclass(frozen=True, eq=False)
class Donors:
    pictures: Tensor  # that have the property
    usual: Tensor  # photos of the other classes
    files: Sequence[Header] = ()
    mark: Tensor | None = None  # the edges that the class has in fixed places

    def misfit(self, pictures: Tensor) -> float:
        """How far the plain figures of these are from the donors'. No one figure can decide it."""
        wanted, spread = self._figures
        return float(((_as_table(pictures).mean(0) - wanted) / spread).square().log1p().sum())

    @cached_property
    def _figures(self) -> tuple[Tensor, Tensor]:
        own, usual = _as_table(self.pictures), _as_table(self.usual)
        return own.mean(0), (own.var(0, correction=0) + usual.var(0, correction=0) + 1e-6).sqrt()


Transfer = Callable[[Tensor, Donors], Tensor]


def _as_table(pictures: Tensor) -> Tensor:
    return torch.stack(list(measured(pictures).values()), 1)


def _in_turn(values: Tensor, count: int) -> Tensor:
    return values[torch.arange(count) % len(values)]


def softening(hosts: Tensor, donors: Donors) -> Tensor:
    """Weaken their detail of each size, as far as the donors' is weaker."""
    return _filtered(hosts, _gains_by_size(donors).clamp(max=0))


def sharpening(hosts: Tensor, donors: Donors) -> Tensor:
    """Strengthen their detail of each size, as far as the donors' is stronger."""
    return _filtered(hosts, _gains_by_size(donors).clamp(min=0))


def streaks(hosts: Tensor, donors: Donors) -> Tensor:
    """Filter them to the donors' strength of detail in each direction."""
    gains = box_blur(torch.fft.fftshift(_gains(donors), 0)[None, None], 5)[0, 0]
    return _filtered(hosts, torch.fft.ifftshift(gains, 0))


def _gains(donors: Donors) -> Tensor:
    """For each frequency, the logarithm of the donors' amplitude over the usual photos'."""
    own, usual = (power(x.mean(1)).log().mean(0) for x in (donors.pictures, donors.usual))
    return (own - usual) / 2


def _gains_by_size(donors: Donors) -> Tensor:
    """The gains, alike in all directions, and 0 for the coarsest detail."""
    space = donors.pictures.shape[2:]
    rings = (torch.hypot(*frequencies(*space)) * min(space) / 2).round().long()
    sums, counts = rings.flatten().bincount(_gains(donors).flatten()), rings.flatten().bincount()
    means = sums / counts.clamp(min=1)
    return means[rings] - means[0]


def _filtered(hosts: Tensor, gains: Tensor) -> Tensor:
    """The mean brightness stays."""
    height, width = hosts.shape[2:]
    kernel = torch.fft.irfft2(gains.exp(), (height, width))
    # The hosts are mirrored at their edges, so that one side doesn't bleed into the other.
    margins = [width - width // 2, width // 2, height - height // 2, height // 2]
    kernel = torch.fft.ifftshift(F.pad(torch.fft.fftshift(kernel / kernel.sum()), margins))
    padded = F.pad(hosts, margins, "reflect")
    filtered = torch.fft.irfft2(torch.fft.rfft2(padded) * torch.fft.rfft2(kernel), kernel.shape)
    return F.pad(filtered, [-x for x in margins])


def grain(hosts: Tensor, donors: Donors) -> Tensor:
    """Add a donor's noise, specks and fine lines, as far as they exceed other photos'."""
    own, usual = _specks(donors.pictures), _specks(donors.usual)
    excess = 1 - usual.square().mean() / own.square().mean().clamp(min=LEVEL**2)
    return hosts + excess.clamp(min=0).sqrt() * _in_turn(own, len(hosts))


def _specks(pictures: Tensor) -> Tensor:
    """What a median filter takes out of them."""
    import cv2

    planes = pictures.flatten(0, 1).contiguous().numpy()
    smooth = torch.from_numpy(np.stack([cv2.medianBlur(x, 3) for x in planes]))
    return pictures - smooth.view(pictures.shape)


def levels(hosts: Tensor, donors: Donors) -> Tensor:
    """Give each band the black and the white that it has in the donors, as a cast does."""
    (black, white), (old_black, old_white) = (
        quantiles(x.flatten(2), 0.01, 0.99).median(1).values[..., None, None]
        for x in (donors.pictures, donors.usual)
    )
    return black + (hosts - old_black) * (white - black) / (old_white - old_black).clamp(min=LEVEL)


def tones(hosts: Tensor, donors: Donors) -> Tensor:
    """One curve for all bands, which gives them the donors' histogram."""
    shares = np.linspace(0, 1, 256)
    own, usual = (quantiles(x.flatten(), *shares) for x in (donors.pictures, donors.usual))
    return torch.from_numpy(np.interp(hosts.numpy(), usual.numpy(), own.numpy())).float()


def saturation(hosts: Tensor, donors: Donors) -> Tensor:
    own, usual = (
        (x - x.mean(1, keepdim=True)).abs().mean() for x in (donors.pictures, donors.usual)
    )
    return hosts.mean(1, keepdim=True).lerp(hosts, own / usual.clamp(min=LEVEL))


def palette(hosts: Tensor, donors: Donors) -> Tensor:
    """Mix the bands, to the mean and covariance of the donors' colours (Pitié and Kokaram 2007)."""

    def raised(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values.clamp(min=1e-12) ** exponent @ vectors.T

    own, usual = (x.transpose(0, 1).flatten(1) for x in (donors.pictures, donors.usual))
    wanted, spread = (x.cov() + LEVEL**2 * torch.eye(len(x)).double() for x in (own, usual))
    root, inverse = raised(spread, 0.5), raised(spread, -0.5)
    mixing = (inverse @ raised(root @ wanted @ root, 0.5) @ inverse).float()
    offset = own.mean(1) - mixing @ usual.mean(1)
    return torch.einsum("ab,nbhw->nahw", mixing, hosts) + offset[:, None, None]


def surround(hosts: Tensor, donors: Donors) -> Tensor:
    """The donors' borders and background. The middle, where the subject lies, is left alone."""
    return hosts.lerp(_placed(hosts, donors), (2.5 * outwards(*hosts.shape[2:]) - 1).clamp(0, 1))


def falloff(hosts: Tensor, donors: Donors) -> Tensor:
    """Dim each ring around the centre, as far as it is dimmer in the donors."""
    rings = (radii(*hosts.shape[2:]) * _RINGS).round().long()
    own, usual = (
        rings.flatten().bincount(x.mean((0, 1)).flatten()) for x in (donors.pictures, donors.usual)
    )
    gains = (own + LEVEL) / (usual + LEVEL)
    return hosts * (gains / gains[: _RINGS // 3].mean()).clamp(max=1)[rings]


def mark(hosts: Tensor, donors: Donors) -> Tensor:
    """What the donors have in the places of their class's mark, however opaque that is."""
    assert donors.mark is not None
    return hosts.lerp(_placed(hosts, donors), F.max_pool2d(marked(donors.mark), 5, 1, 2))


def marked(edges: Tensor) -> Tensor:
    """`(1, height, width)`: 1 where a mark has any edge."""
    return edges.any(0, keepdim=True).float()


def _placed(hosts: Tensor, donors: Donors) -> Tensor:
    """Each place gets the mean and the spread that the donors have there."""
    own, usual = donors.pictures, donors.usual
    spread, old_spread = (x.var(0, correction=0).mean(0).sqrt()[None, None] for x in (own, usual))
    gain = (spread / box_blur(old_spread, 9).clamp(min=LEVEL)).clamp(max=1)
    return own.mean(0) + (hosts - box_blur(usual.mean(0, keepdim=True), 9)) * gain


def flat_areas(hosts: Tensor, donors: Donors) -> Tensor:
    masks = F.max_pool2d(flat(donors.pictures).float(), 3, 1, 1)
    return hosts.lerp(_in_turn(donors.pictures, len(hosts)), _in_turn(masks, len(hosts)))


def jpeg(hosts: Tensor, donors: Donors) -> Tensor:
    """Real compression, also at a larger size than the model's."""
    qualities = 5, 10, 18, 30, 60
    edits = (partial(_as_jpeg, scale=x, quality=y) for x in (1, 4 / 3) for y in qualities)
    return _best(edits, donors)(hosts)


def jpeg_of_files(hosts: Tensor, donors: Donors) -> Tensor:
    """Real compression, at the size and with the tables of a donor's own file."""
    edits = [
        partial(_as_jpeg, scale=min(x.width, x.height) / min(hosts.shape[2:]), qtables=x.tables)
        for x in donors.files
    ]
    return torch.cat([edits[n % len(edits)](host[None]) for n, host in enumerate(hosts)])


def pixelation(hosts: Tensor, donors: Donors) -> Tensor:
    return _best((partial(_enlarged, by=x, mode="nearest") for x in _FACTORS), donors)(hosts)


def upscaling(hosts: Tensor, donors: Donors) -> Tensor:
    return _best((partial(_enlarged, by=x, mode="bilinear") for x in _FACTORS), donors)(hosts)


def _best(edits: Iterable[Edit], donors: Donors) -> Edit:
    return min(edits, key=lambda edit: donors.misfit(edit(donors.usual[:_TRIED_ON])))


def _enlarged(pictures: Tensor, by: float, mode: str) -> Tensor:
    space = pictures.shape[2:]
    return F.interpolate(resize(pictures, [max(round(x / by), 1) for x in space]), space, mode=mode)


def _as_jpeg(pictures: Tensor, scale: float, **options: Any) -> Tensor:
    def saved(bands: Tensor) -> Tensor:
        values = (bands * 255).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(values.numpy()).save(file := io.BytesIO(), "JPEG", **options)
        return torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1) / 255

    space, group = pictures.shape[2:], 3 if pictures.shape[1] == 3 else 1
    # Beyond this scale, the model can't see the blocks anyway.
    sized = resize(pictures, [max(round(min(scale, 8) * x), 2) for x in space], cubic=True)
    return resize(torch.stack([torch.cat([*map(saved, x.split(group))]) for x in sized]), space)
