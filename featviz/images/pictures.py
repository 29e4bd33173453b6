"""Pictures, `(channels, *space)` in 0..1, as files that people can look at."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_PLOT_WIDTH, _PLOT_HEIGHT = 448, 224
_MOST_PANELS, _CLOSE_UP = 64, 224
_CLIPPED = 0.005  # of a stretched picture's values, so that a few spikes leave the rest visible
_FRAME_MILLISECONDS, _LAST_FRAME_MILLISECONDS = 80, 1500
_HEAT_COLOURS = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))


def fits_png(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def as_saved(pictures: Tensor, *, rounded: bool = True) -> Tensor:
    """A batch with exactly the values that its files will hold."""
    pictures = pictures.detach().float().nan_to_num(0.5).clamp(0, 1)
    return (pictures * 255).round() / 255 if rounded and fits_png(pictures.shape[1:]) else pictures


def to_image(picture: Tensor) -> Image.Image:
    """The picture itself where a PNG can hold it, else a plot or a grid of planes."""
    if picture.ndim == 2:
        return _plot(picture)
    if not fits_png(picture.shape):
        picture = _tile(picture)
    # In NumPy, since torch would start a team of threads for each thread that stores pictures.
    levels = (picture.numpy(force=True).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.merge("RGB" if len(levels) == 3 else "L", [Image.fromarray(x) for x in levels])


def close_up(picture: Tensor, box: Sequence[float] | None, *, stretched: bool) -> Image.Image:
    """A part of a picture with each pixel as a square. If `stretched`, it has full contrast."""
    part = cropped(picture, box)
    if stretched:
        sizes = (part - 0.5).abs().flatten()
        full = sizes.topk(max(int(_CLIPPED * int(sizes.count_nonzero())), 1)).values[-1]
        part = 0.5 + (part - 0.5) / (2 * full).clamp(min=1e-6)
    image = to_image(part)
    factor = max(_CLOSE_UP // max(image.size), 1)
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def viewable(picture: Tensor) -> Tensor:
    """A photo with other bands than gray or RGB, as its first three, or else its first."""
    return picture[: 3 if len(picture) >= 3 else 1] if picture.ndim == 3 else picture


def from_image(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255


def encode_array(values: Tensor) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values.cpu().numpy())
    return buffer.getvalue()


def encode_animation(frames: Tensor) -> bytes:
    first, *rest = (to_image(frame) for frame in frames)
    durations = [_FRAME_MILLISECONDS] * len(rest) + [_LAST_FRAME_MILLISECONDS]
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()


def with_transparency(picture: Tensor, alpha: Tensor) -> Image.Image:
    image = to_image(picture).convert("RGBA")
    image.putalpha(to_image(alpha[None]))
    return image


def cropped(picture: Tensor, box: Sequence[float] | None) -> Tensor:
    """The part within `(top, left, bottom, right)`, given as shares. None stands for all of it."""
    if box is None:
        return picture
    top, left, bottom, right = (
        round(x * n) for x, n in zip(box, 2 * picture.shape[1:], strict=True)
    )
    return picture[:, top : max(bottom, top + 1), left : max(right, left + 1)]


def heat_map(gradient: Tensor) -> Tensor:
    """`(3, H, W)` colours for the largest magnitude over channels, capped at its 99.5th centile."""
    size = gradient.detach().abs().amax(0).float().cpu().numpy()
    cap = np.percentile(size, 99.5) or size.max() or 1
    stops = np.linspace(0, cap, len(_HEAT_COLOURS))
    planes = [np.interp(size, stops, plane) for plane in zip(*_HEAT_COLOURS, strict=True)]
    return torch.from_numpy(np.stack(planes)).float() / 255


def beside_its_heat_map(photo: Tensor, gradient: Tensor) -> Tensor:
    """For a signal or a volume, the gradient's size is shown as further channels."""
    if photo.ndim != 3:
        size = gradient.detach().abs().float().cpu()
        return torch.cat([photo, size / size.max().clamp(min=1e-30)])
    return torch.cat([viewable(photo).expand(3, -1, -1), heat_map(gradient)], 2)


def _tile(picture: Tensor) -> Tensor:
    """Channels, or slices of a volume, side by side."""
    from torchvision.utils import make_grid

    if picture.ndim == 4 and len(picture) == 3:
        panels = picture.transpose(0, 1)
    else:
        panels = picture.reshape(-1, 1, *picture.shape[-2:])
    panels = panels[:: math.ceil(len(panels) / _MOST_PANELS)]
    return make_grid(panels, math.ceil(math.sqrt(len(panels))), 1, pad_value=1)[: panels.shape[1]]


def _plot(signal: Tensor) -> Image.Image:
    """One strip for each channel of a signal."""
    signal = signal[:_MOST_PANELS].expand(-1, max(signal.shape[1], 2))
    strip = max(_PLOT_HEIGHT // len(signal), 24)
    image = Image.new("RGB", (_PLOT_WIDTH, strip * len(signal)), "white")
    pen = ImageDraw.Draw(image)
    across = np.linspace(0, _PLOT_WIDTH - 1, signal.shape[1]).tolist()
    for row, values in enumerate(signal):
        middle = (row + 0.5) * strip
        pen.line([(0, middle), (_PLOT_WIDTH, middle)], "#d0d0d0")
        down = (middle + (0.5 - values) * (strip - 6)).tolist()
        pen.line(list(zip(across, down, strict=True)), "#1f4fa3", 2)
    return image
