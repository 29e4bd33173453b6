"""Canvases: what the optimizer's leaf tensor means.

    leaf ──field()──► field ──picture()──► picture in 0..1

A field is what a canvas carries from stage to stage. For most it is `(batch, channels, *space)` and
unbounded, and is resampled as the picture grows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# The square root of ImageNet's colour covariance, from lucid (Olah et al. 2017).
COLOUR_BASIS = ((0.26, 0.09, 0.02), (0.27, 0.00, -0.05), (0.27, -0.09, 0.03))
LUCID_DIVISOR = 4.0
LUCID_START_DEVIATION = 0.01
_BURNT_LOGIT = 4.5  # past this, a value is within three levels of black or white
_SAMPLE = 8192
_LOGIT_MARGIN = 0.4 / 255  # black and white still round back to themselves


@dataclass(frozen=True, eq=False)
class Canvas(ABC):
    channels: int
    space: tuple[int, ...]
    device: torch.device

    @abstractmethod
    def noise(self, generator: torch.Generator) -> Tensor:
        """A starting field for one picture, `(1, channels, *space)`."""

    def leaf(self, field: Tensor) -> Tensor:
        return field

    def field(self, leaf: Tensor) -> Tensor:
        return leaf

    @abstractmethod
    def picture(self, field: Tensor) -> Tensor: ...

    @abstractmethod
    def from_picture(self, picture: Tensor) -> Tensor:
        """The field that shows this picture."""

    def limit(self, leaf: Tensor, field: Tensor) -> None:  # noqa: B027 (most have no limit)
        """Before a step, lower in place the contrast of a leaf whose `field` has too much."""

    def confine(self, leaf: Tensor) -> None:  # noqa: B027 (most canvases are always valid)
        """Bring the leaf back to valid values after a step, in place."""


@dataclass(frozen=True, eq=False)
class Pixels(Canvas):
    """The leaf is `picture * gain + offset`: plain pixels, or the model's normalized ones."""

    gain: Tensor
    offset: Tensor
    start: tuple[float, ...]
    clip: bool

    def noise(self, generator: torch.Generator) -> Tensor:
        low, high = self.start
        uniform = torch.rand(1, self.channels, *self.space, generator=generator)
        return self.from_picture(((low + (high - low) * uniform) / 255).to(self.device))

    def picture(self, field: Tensor) -> Tensor:
        return (field - self.offset) / self.gain

    def from_picture(self, picture: Tensor) -> Tensor:
        return picture * self.gain + self.offset

    def confine(self, leaf: Tensor) -> None:
        if self.clip:
            leaf.copy_(self.from_picture(self.picture(leaf).clamp(0, 1)))


@dataclass(frozen=True, eq=False)
class _Fourier(Canvas):
    """A field in decorrelated colours, squashed by a sigmoid.

    `chroma` strengthens the two colour axes, which otherwise take many steps to catch up
    with brightness.
    """

    decay: float
    chroma: float
    knee: float
    rolloff: float

    @property
    def _envelope(self) -> Tensor:
        """`frequency ** -decay`, flat below the knee and falling faster above the rolloff."""
        frequency = frequencies(self.space)
        envelope = frequency.clamp(min=max(self.knee, 1 / max(self.space))) ** -self.decay
        return envelope / (1 + (frequency / self.rolloff) ** 4).sqrt() if self.rolloff else envelope

    @cached_property
    def _basis(self) -> Tensor:
        basis = torch.tensor(COLOUR_BASIS)
        gains = torch.tensor([1, self.chroma, self.chroma]) / basis.norm(dim=0).max()
        return (basis * gains).to(self.device)

    @cached_property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.space), 0))

    def _mix(self, basis: Tensor, values: Tensor) -> Tensor:
        if self.channels != len(COLOUR_BASIS):
            return values
        return torch.bmm(basis.expand(len(values), -1, -1), values.flatten(2)).view(values.shape)

    def picture(self, field: Tensor) -> Tensor:
        return self._mix(self._basis, field).sigmoid()

    def from_picture(self, picture: Tensor) -> Tensor:
        return self._mix(self._basis.inverse(), picture.logit(_LOGIT_MARGIN))

    def _spectrum(self, field: Tensor) -> Tensor:
        return torch.fft.rfftn(field, dim=self._axes, norm="ortho")

    def _synthesize(self, spectrum: Tensor) -> Tensor:
        """For the spectrum of a real picture."""
        return torch.fft.irfftn(spectrum, s=self.space, dim=self._axes, norm="ortho")

    @cached_property
    def _free_parts(self) -> Tensor:
        """0 for the imaginary parts that a real signal lacks along its last axis, and else 1."""
        free = torch.ones(self.space[-1] // 2 + 1, 2)
        free[[0, -1] if self.space[-1] % 2 == 0 else 0, 1] = 0
        return free.to(self.device)

    def _synthesize_any(self, spectrum: Tensor) -> Tensor:
        """The nearest real picture. cuFFT leaves `irfftn` of such a spectrum undefined."""
        if self._axes[:-1]:
            spectrum = torch.fft.ifftn(spectrum, dim=self._axes[:-1], norm="ortho")
        spectrum = torch.view_as_complex(torch.view_as_real(spectrum) * self._free_parts)
        return torch.fft.irfft(spectrum, self.space[-1], norm="ortho")


@dataclass(frozen=True, eq=False)
class Spectrum(_Fourier):
    """The leaf holds Fourier coefficients, scaled by the envelope."""

    burnt: float = 1  # the most of a picture's values that may be at an end of the range

    @cached_property
    def _scale(self) -> Tensor:
        return torch.stack([self._envelope / LUCID_DIVISOR] * 2, -1).to(self.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        leaf = torch.randn(1, self.channels, *self._scale.shape, generator=generator)
        scaled = leaf.to(self.device) * LUCID_START_DEVIATION * self._scale
        return self._synthesize_any(torch.view_as_complex(scaled))

    def leaf(self, field: Tensor) -> Tensor:
        return torch.view_as_real(self._spectrum(field)) / self._scale

    def field(self, leaf: Tensor) -> Tensor:
        return self._synthesize(torch.view_as_complex(leaf * self._scale))

    def limit(self, leaf: Tensor, field: Tensor) -> None:
        if self.burnt < 1:
            logits = self._mix(self._basis, field).flatten(1)
            sample = logits[:, :: logits.shape[1] // _SAMPLE | 1].abs()
            edge = sample.topk(int(self.burnt * sample.shape[1]) + 1).values[:, -1]
            leaf *= (_BURNT_LOGIT / edge).clamp(max=1).view(-1, *[1] * (leaf.ndim - 1))


@dataclass(frozen=True, eq=False)
class Phase(_Fourier):
    """The leaf is the phase alone, under a natural magnitude (MACO, Fel et al. 2023)."""

    contrast: float

    @cached_property
    def magnitude(self) -> Tensor:
        magnitude = self._envelope * (frequencies(self.space) > 0)
        deviation = torch.fft.irfftn(magnitude, s=self.space, norm="ortho").square().mean().sqrt()
        return (magnitude * self.contrast / deviation.clamp(min=1e-12)).to(self.device)

    @cached_property
    def _has_phase(self) -> Tensor:
        """False for the few real coefficients, whose gradient is only the device's rounding."""
        is_real = [2 * torch.arange(length) % length == 0 for length in self.space]
        is_real[-1] = is_real[-1][: self.space[-1] // 2 + 1]
        return ~torch.stack(torch.meshgrid(*is_real, indexing="ij")).all(0).to(self.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        white = torch.randn(1, self.channels, *self.space, generator=generator)
        return self.field(self.leaf(white.to(self.device)))

    def leaf(self, field: Tensor) -> Tensor:
        return self._spectrum(field).angle()

    def field(self, leaf: Tensor) -> Tensor:
        # Some coefficients of a real picture are tied to their mirror images, and the inverse
        # transform would average each pair. Taking the phase of that keeps the magnitude exact.
        leaf = leaf.where(self._has_phase, leaf.detach())
        tied = self._spectrum(self._synthesize_any(torch.complex(leaf.cos(), leaf.sin())))
        return self._synthesize(tied / tied.abs().clamp(min=1e-6) * self.magnitude)


def frequencies(space: tuple[int, ...]) -> Tensor:
    """Cycles a pixel for each coefficient of a real FFT."""
    axes = [torch.fft.fftfreq(length) for length in space[:-1]] + [torch.fft.rfftfreq(space[-1])]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).square().sum(0).sqrt()
