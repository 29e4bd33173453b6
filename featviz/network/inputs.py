"""The shape of the model's input, and how a picture in 0..1 becomes that input."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError, brief
from featviz.images.resampling import resize
from featviz.schema import Real, Whole, checked

PerInput = float | Sequence[float] | Tensor | np.ndarray | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Normalization:
    """The model receives `picture * gain + offset`. Both are `(channels, *space or ones)`.

    With `reversed_channels`, it receives the channels of that in reverse order, as BGR.
    """

    gain: Tensor
    offset: Tensor
    reversed_channels: bool = False
    _placed: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict, compare=False)

    def summary(self) -> str:
        """What black and white become, in a few words."""
        black, white = (
            ", ".join(f"{value:.3g}" for value in end.reshape(len(end), -1).mean(1)[:4].tolist())
            for end in (self.offset, self.gain + self.offset)
        )
        order = ", then BGR" if self.reversed_channels else ""
        return f"black is ({black}) and white ({white}){order}"

    @classmethod
    def of(
        cls, shape: tuple[int, ...], span: Sequence[float], mean: PerInput, std: PerInput
    ) -> Normalization:
        if isinstance(span, str) or not isinstance(span, Sequence) or len(span) != 2:
            raise FeatvizError(f"input.range must be two numbers, such as [0,255], not {span!r}.")
        low, high = (checked("input.range", end, Real) for end in span)
        means = _per_input("input.mean", mean, shape)
        deviations = _per_input("input.std", std, shape)
        if low == high or not deviations.all():
            raise FeatvizError("the ends of input.range must differ, and input.std can't be 0.")
        return cls((high - low) / deviations, (low - means) / deviations)

    def _for(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        space = tuple(pictures.shape[2:])
        key = (space, pictures.device, pictures.dtype)
        if key not in self._placed:
            gain, offset = (
                (resize(part[None], space) if part[0].numel() > 1 else part[None]).to(pictures)
                for part in (self.gain, self.offset)
            )
            self._placed[key] = gain, offset
        return self._placed[key]

    def __call__(self, pictures: Tensor) -> Tensor:
        gain, offset = self._for(pictures)
        inputs = torch.addcmul(offset, pictures, gain)
        return inputs.flip(1) if self.reversed_channels else inputs

    def gain_at(self, space: Sequence[int]) -> Tensor:
        """How far the input moves from black to white, `(channels, *space)`."""
        gain = self._for(torch.empty(0, 0, *space))[0][0]
        return gain.abs().expand(-1, *space)

    def undo(self, inputs: Tensor) -> Tensor:
        gain, offset = self._for(inputs)
        return ((inputs.flip(1) if self.reversed_channels else inputs) - offset) / gain


def _per_input(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """One number, one for each channel, or a whole image (as an array or a `.npy` file)."""
    try:
        if isinstance(value, str | os.PathLike):
            value = np.load(Path(value).expanduser(), mmap_mode="r")
            if np.size(value) > math.prod(shape):
                raise _wrong_shape(name, np.shape(value), shape)
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value, dtype=np.float64))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise FeatvizError(
            f"{name} can't be read ({brief(error)}).",
            "Give a number, a list with one number for each channel, or a .npy image.",
        ) from error
    values = value.detach().to("cpu", torch.float64, copy=True)
    channels, *space = shape
    if not values.isfinite().all():
        raise FeatvizError(f"{name} holds values that aren't finite.")
    if values.numel() in (1, channels) and values.squeeze().ndim <= 1:
        return values.reshape(-1, *[1] * len(space)).expand(channels, *[1] * len(space))
    if values.shape in (shape, (1, *shape)):
        return values.reshape(shape)
    if values.shape == (*space, channels):
        return values.movedim(-1, 0)
    if values.shape in (tuple(space), (1, *space)):
        return values.expand(shape)
    raise _wrong_shape(name, values.shape, shape)


def _wrong_shape(name: str, given: tuple[int, ...], shape: tuple[int, ...]) -> FeatvizError:
    return FeatvizError(
        f"{name} has the shape {list(given)}, but the input's is {list(shape)}.",
        f"Give one number, {shape[0]} (one for each channel), or an image of the input's shape.",
    )


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence) or not 1 <= len(shape) <= 4:
        raise FeatvizError(
            f"input.shape must be the channels and 1 to 3 lengths, such as [3,224,224]: {shape!r}.",
            "Leave out the batch.",
        )
    channels = checked("input.shape", shape[0], Whole, ge=1)
    space = limits.lengths("input.shape", shape[1:])
    if channels * math.prod(space) > limits.MAX_INPUT_NUMBERS:
        raise FeatvizError(
            f"input.shape {list(shape)} is past the limit of {limits.MAX_INPUT_NUMBERS:,} numbers.",
            "Give one input's shape, channels first, without the batch.",
        )
    return (channels, *space)
