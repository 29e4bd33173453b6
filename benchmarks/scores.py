"""Strength and roughness of pictures, read on the plain models."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from benchmarks.subjects import Subject

_WARPS = 8
_DEAD_BELOW = 1e-3


def warped_activation(on: Subject, layer: str, channels: Sequence[int], pictures: Tensor) -> Tensor:
    """Each unit's mean over 8 fixed affine warps (±8°, ±8% scale, ±4% shift) of its picture."""
    draws = torch.rand(_WARPS, 4, generator=torch.Generator().manual_seed(1234)) * 2 - 1
    angle, scale, shift = (
        torch.deg2rad(draws[:, 0] * 8),
        1 + draws[:, 1] * 0.08,
        draws[:, 2:] * 0.08,
    )
    cos, sin = angle.cos() * scale, angle.sin() * scale
    matrices = torch.stack([cos, -sin, shift[:, 0], sin, cos, shift[:, 1]], 1).view(-1, 2, 3)
    means = []
    for channel, picture in zip(channels, pictures, strict=True):
        copies = picture.expand(_WARPS, -1, -1, -1)
        grid = F.affine_grid(matrices, list(copies.shape), align_corners=False)
        warped = F.grid_sample(copies, grid, padding_mode="reflection", align_corners=False)
        means.append(on.read(layer, warped)[:, channel].mean())
    return torch.tensor([float(mean) for mean in means])


def strengths(own: Tensor, lucents: Tensor) -> list[float]:
    """Warped activations over lucent's. Units that lucent leaves dead have no strength."""
    alive = lucents > _DEAD_BELOW
    return (own[alive] / lucents[alive]).tolist()


def roughness(pictures: Tensor) -> float:
    """The share of the pictures' variance above a quarter of a cycle a pixel."""
    power = torch.fft.fft2(pictures - pictures.mean((2, 3), keepdim=True)).abs().square().sum(1)
    along = torch.fft.fftfreq(pictures.shape[-1])
    high = torch.hypot(along[:, None], along) > 0.25
    return float(((power * high).sum((1, 2)) / power.sum((1, 2)).clamp(min=1e-9)).median())


def burnt(pictures: Tensor) -> float:
    """The share of values within 2 levels of 0 or 255."""
    return float(((pictures - 0.5).abs() > 0.5 - 2.5 / 255).float().mean())


def contact_sheet(
    rows: Sequence[tuple[str, Sequence[Tensor]]], path: Path, side: int = 160
) -> None:
    caption, columns = 16, max(len(pictures) for _, pictures in rows)
    sheet = Image.new("RGB", (columns * (side + 2), len(rows) * (side + caption)), "white")
    for row, (title, pictures) in enumerate(rows):
        top = row * (side + caption)
        ImageDraw.Draw(sheet).text((2, top + 1), title, "black", font_size=12)
        for column, picture in enumerate(pictures):
            pixels = (picture.expand(3, -1, -1) * 255).round().byte().permute(1, 2, 0).numpy()
            tile = Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS)
            sheet.paste(tile, (column * (side + 2), top + caption))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path, quality=85)
