"""Pictures with the statistics of photos, for measuring a model when there are none."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset

from featviz.images.resampling import resize

_LEAVES, _TRIAL_PICTURES = 48, 8


def dead_leaves(shape: tuple[int, ...], index: int) -> Tensor:
    """Overlapping shapes of all sizes, plain, striped or mottled, in 0..1 (Lee et al. 2001)."""
    generator, (channels, *space) = torch.Generator().manual_seed(index), shape
    axes, ones = len(space), [1] * len(space)

    def random(*size: int) -> Tensor:
        return torch.rand(size, generator=generator)

    places = torch.stack(torch.meshgrid(*(torch.linspace(0, 1, n) for n in space), indexing="ij"))
    colourful, count = random(1), int(3 + random(1) ** 2 * _LEAVES)
    picture = random(channels, *ones).round().expand(shape) * 0.8 + 0.1 * random(1)
    for radius in (0.03 + 0.4 * random(count) ** 3).sort(descending=True).values:
        across = ((random(axes, axes) - 0.5) * 2 + torch.eye(axes)) @ (
            places - random(axes, *ones)
        ).flatten(1)
        distance = across.square().sum(0).sqrt() if random(1) < 0.5 else across.abs().amax(0)
        colour = random(1, *ones) + colourful * (random(channels, *ones) - 0.5)
        stripes = (across[0] * 20 * 12 ** random(1)).sin().view(space) * 0.4 * (random(1) < 0.3)
        picture = torch.where(distance.view(space) < radius, colour + stripes, picture)
    grain = resize(random(1, channels, *[int(4 * 16 ** random(1))] * axes), space)[0] - 0.5
    return (picture + 0.4 * random(1) * grain).clamp(0, 1)


def trial_pictures(shape: tuple[int, ...]) -> Tensor:
    return torch.stack([dead_leaves(shape, index) for index in range(_TRIAL_PICTURES)])


@dataclass(frozen=True)
class DeadLeaves(Dataset[Tensor]):
    shape: tuple[int, ...]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        return dead_leaves(self.shape, index)
