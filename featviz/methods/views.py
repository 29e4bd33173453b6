"""The random views that a picture must work under.

Pictures are `(batch, channels, *space)` with one, two or three axes of space.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.images.resampling import resize
from featviz.methods.recipe import REFERENCE_SIZE, Distortions

# Xplique's spread of a MACO crop's centre and side, as shares of the picture.
CROP_CENTRE_DEVIATION = 0.15
CROP_SIDE_DEVIATION = 0.05


@dataclass(frozen=True, eq=False)
class Backgrounds:
    """The photos on which a patch is pasted."""

    photos: Tensor
    share: float  # of a photo's side, which the patch takes up

    def placed(self, table: dict[str, Tensor], generator: torch.Generator) -> dict[str, Tensor]:
        """One picture's random numbers, with a photo and a place on it for each view."""
        linear = table["matrix"][..., :-1] / self.share
        centres = torch.rand(*linear.shape[:-1], 1, generator=generator) * 2 - 1
        return table | {
            "matrix": torch.cat([linear, linear @ centres * (self.share - 1)], -1),
            "photo": torch.randint(len(self.photos), linear.shape[:2], generator=generator),
        }


class Views:
    """The random views of one stage, all drawn ahead so that a step never waits for the host.

    Each picture draws from its own generator, so it doesn't depend on its neighbours.
    `progress` is `(steps,)`: how far through the whole run each step lies, in 0..1.
    With `backgrounds`, a view is one of those with the picture pasted on it, somewhere.
    """

    def __init__(
        self,
        distortions: Distortions,
        generators: Sequence[torch.Generator],
        progress: Tensor,
        shape: tuple[int, ...],
        device: torch.device,
        backgrounds: Backgrounds | None = None,
    ) -> None:
        self.distortions, self.progress, self.space = distortions, progress, shape[1:]
        tables = [_draw(distortions, generator, progress, shape) for generator in generators]
        self._photos = backgrounds.photos.to(device) if backgrounds else None
        if backgrounds:
            tables = [backgrounds.placed(*pair) for pair in zip(tables, generators, strict=True)]
        self._tables = {
            name: torch.stack([table[name] for table in tables], 1).to(device) for name in tables[0]
        }
        self._centres = [(torch.arange(n, device=device) * 2 + 1) / n - 1 for n in self.space]
        self._noise: Tensor | None = None
        if distortions.noise or distortions.uniform_noise:
            # One long strip for each picture; a view reads it from a random place.
            count = math.prod(shape)
            strips = [
                distortions.noise * torch.randn(2 * count, generator=generator)
                + distortions.uniform_noise * (torch.rand(2 * count, generator=generator) - 0.5)
                for generator in generators
            ]
            self._noise = torch.stack(strips).to(device).unfold(1, count, 1)

    def __call__(self, pictures: Tensor, step: Tensor) -> Tensor:
        """`(batch * views, channels, *space)` for the step whose index is in `step`, `(1,)`."""
        zooms = self.distortions.crop or self.distortions.zoom > 1
        if math.prod(pictures.shape[2:]) > math.prod(self.space) and not zooms:
            pictures = resize(pictures, self.space)  # as the final measurement shrinks them
        drawn = {name: table.index_select(0, step)[0] for name, table in self._tables.items()}
        if self._photos is not None:
            layers = self._warp(torch.cat([pictures, torch.ones_like(pictures[:, :1])], 1), drawn)
            views = layers[:, :, :-1] + (1 - layers[:, :, -1:]) * self._photos[drawn["photo"]]
        elif self.distortions.moves:
            views = self._warp(pictures, drawn)
        else:
            views = resize(pictures, self.space)[:, None]
            views = views.expand(-1, self.distortions.views, *views.shape[2:])
        spread = (..., *[None] * len(self.space))
        if self.distortions.colour_shift:
            views = (views - 0.5) * drawn["gain"][spread] + (0.5 + drawn["offset"][spread])
        if self._noise is not None:
            rows = torch.arange(len(pictures), device=pictures.device)[:, None]
            noise = self._noise[rows, drawn["place"]].view(views.shape)
            views = views + noise * drawn["level"][spread]
        return views.flatten(0, 1)

    def _warp(self, pictures: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """One `grid_sample` for all views, which lie end to end along the first axis of space."""
        axes = len(self.space)
        spread = (..., *[None] * axes)
        columns = drawn["matrix"].transpose(1, 2)  # (batch, coordinate, views, axes + 1)
        grid = columns[..., axes][spread]
        for axis, centres in enumerate(self._centres):
            along = centres.view(-1, *[1] * (axes - 1 - axis))
            grid = grid + columns[..., axes - 1 - axis][spread] * along
        grid = grid.flatten(2, 3).movedim(1, -1)
        if axes == 1:
            pictures, grid = pictures[:, :, None], F.pad(grid, (0, 1))[:, None]
        if self._photos is not None:
            views = F.grid_sample(pictures, grid, align_corners=False)
        elif self.distortions.border == "gray":
            views = F.grid_sample(pictures - 0.5, grid, align_corners=False) + 0.5
        else:
            views = F.grid_sample(pictures, grid, padding_mode="reflection", align_corners=False)
        return views.reshape(*pictures.shape[:2], -1, *self.space).transpose(1, 2)


def _draw(
    distortions: Distortions, generator: torch.Generator, progress: Tensor, shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """One picture's random numbers, each `(steps, views, ...)`."""
    channels, *space = shape
    axes, lead = len(space), (len(progress), distortions.views)

    def uniform(*trailing: int) -> Tensor:
        return torch.rand(*lead, *trailing, generator=generator) * 2 - 1

    def normal(*trailing: int) -> Tensor:
        return torch.randn(*lead, *trailing, generator=generator)

    linear = torch.eye(axes).repeat(*lead, 1, 1)
    if axes > 1:
        angle, aspect = uniform() * math.radians(distortions.rotate), space[-2] / space[-1]
        linear[..., 0, 0] = linear[..., 1, 1] = angle.cos()
        linear[..., 0, 1], linear[..., 1, 0] = -angle.sin() * aspect, angle.sin() / aspect
    linear = linear / (1 + uniform(1, 1) * distortions.scale)
    shift = uniform(axes, 1) * distortions.jitter
    shift = (shift + linear @ uniform(axes, 1) * distortions.jitter_after) / REFERENCE_SIZE
    linear = linear * distortions.padding
    if distortions.zoom > 1:
        side = distortions.zoom ** -uniform(1, 1).abs()
        linear, shift = linear * side, shift * side + uniform(axes, 1) * (1 - side)
    if distortions.crop:
        first, last = distortions.crop
        side = (first + (last - first) * progress).view(-1, 1, 1, 1)
        side = (side + normal(1, 1) * CROP_SIDE_DEVIATION).clamp(min(first, last), 1)
        linear, shift = linear * side, shift + normal(axes, 1) * 2 * CROP_CENTRE_DEVIATION
    level = 1 - progress if distortions.noise_fades else torch.ones_like(progress)
    table = {"matrix": torch.cat([linear, shift], -1)}
    if distortions.colour_shift:
        table["gain"] = (uniform(channels) * distortions.colour_shift * 2).exp()
        table["offset"] = uniform(channels) * distortions.colour_shift
    if distortions.noise or distortions.uniform_noise:
        table["place"] = torch.randint(math.prod(shape), lead, generator=generator)
        table["level"] = level.view(-1, 1, 1).expand(*lead, 1)
    return table
