"""Faster 2-D convolutions and linear layers on a CPU, for weights that are frozen.

The algorithm follows from the shapes, never from a timing, so a command gives the same bytes
every time.
"""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Winograd's F(4×4, 3×3), from Lavin and Gray 2016: 36 multiplications in place of 144.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # over 24
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_REACHES_EVERY_OUTPUT = 7  # the point (1, 1) of the 6×6, where the bias is added
# With 512-bit vectors a plain convolution is twice as fast, while the transforms wait for memory.
_IS_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_WIDE_FEWEST_CHANNELS, _WIDE_FEWEST_POSITIONS, _WIDE_MOST_PADDING = 256, 512, 1.35
_WINOGRAD_CHANNELS = range(128, 1025)  # below, the transforms cost more than they save
_WINOGRAD_MOST_PADDING = 1.6
_VECTOR_CHANNELS = 16
# Two more copies of larger matrices would take too much memory.
_PACKED_WEIGHTS = range(64, 3 << 20)


def faster(conv: nn.Conv2d | nn.Linear) -> nn.Module:
    """A module that computes the same. A linear layer counts as a 1×1 convolution."""
    packs = conv.weight.dtype == torch.float32 and conv.weight.numel() in _PACKED_WEIGHTS
    if isinstance(conv, nn.Linear):
        return _Packed(conv) if packs and _can_pack() else conv
    simple = conv.padding_mode == "zeros" and conv.groups == 1 and conv.dilation == (1, 1)
    if not simple or isinstance(conv.padding, str):
        return conv
    if (conv.kernel_size, conv.padding) == ((1, 1), (0, 0)) and packs and _can_pack():
        return _Pointwise(conv)
    square = len(set(conv.kernel_size)) == len(set(conv.padding)) == 1
    if square and conv.stride == (2, 2) and 4 * conv.in_channels <= _VECTOR_CHANNELS:
        return _Stem(conv)
    same = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
    wide = conv.in_channels in _WINOGRAD_CHANNELS and conv.out_channels in _WINOGRAD_CHANNELS
    return _Winograd(conv) if same and wide and conv.weight.dtype == torch.float32 else conv


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, conv: Any) -> Tensor:
        ctx.conv, ctx.shape = conv, inputs.shape
        return conv.convolve(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.conv.adjoint(gradients[0], ctx.shape), None


def _both_axes(matrix: Any) -> Tensor:
    return torch.kron(*[torch.tensor(matrix, dtype=torch.float32)] * 2)


def _channels_last(values: Tensor) -> Tensor:
    """From `(batch, H, W, channels)`. Detached, since a view may not be changed in place."""
    return values.contiguous().permute(0, 3, 1, 2).detach()


@cache
def _can_pack() -> bool:
    """These operators are private to PyTorch, and were measured only on x86."""
    names = "_reorder_linear_weight", "_linear_pointwise"
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and all(hasattr(torch.ops.mkldnn, name) for name in names)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. On AMD's processors, only oneDNN's product uses 512-bit vectors."""
    if not (_IS_WIDE and _can_pack()):
        return left @ right
    if left.ndim == 3:
        return torch.stack([_times(*pair) for pair in zip(left, right, strict=True)])
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


class _Packed(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, and not at every call."""

    def __init__(self, plain: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.plain, self.weight, self.bias = plain, plain.weight, plain.bias

    @cached_property
    def packed(self) -> list[Tensor]:
        matrix = self.weight.flatten(1)
        return [torch.ops.mkldnn._reorder_linear_weight(x.contiguous()) for x in (matrix, matrix.T)]

    def forward(self, inputs: Tensor) -> Tensor:
        return _Frozen.apply(inputs, self) if inputs.ndim > 2 else self.plain(inputs)

    def convolve(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, self.packed[0], self.bias)

    def adjoint(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self._product(gradient, self.packed[1], None)

    @staticmethod
    def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "").detach()


class _Pointwise(_Packed):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self.sampled = (slice(None), *(slice(None, None, stride) for stride in conv.stride))

    def forward(self, inputs: Tensor) -> Tensor:
        return _Frozen.apply(inputs, self) if inputs.ndim == 4 else self.plain(inputs)

    def convolve(self, inputs: Tensor) -> Tensor:
        return _channels_last(super().convolve(inputs.permute(0, 2, 3, 1)[self.sampled]))

    def adjoint(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        total = sampled = super().adjoint(gradient.permute(0, 2, 3, 1), shape)
        if gradient.shape[2:] != shape[2:]:
            total = gradient.new_zeros(shape[0], *shape[2:], shape[1])
            total[self.sampled] = sampled
        return _channels_last(total)


class _Winograd(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.into, self.back = conv, _both_axes(_INPUT), _both_axes(_OUTPUT)

    @cached_property
    def kernels(self) -> Tensor:
        """`(36, in, out)`, which serves both directions."""
        taps = self.conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return (_both_axes(_KERNEL) / 24**2 @ taps).view(36, self.conv.in_channels, -1)

    def forward(self, inputs: Tensor) -> Tensor:
        height, width = inputs.shape[-2:]
        padded = -(-height // 4) * -(-width // 4) * 16
        # With one tile an image, reading the four times larger kernels is all the cost.
        pays = inputs.ndim == 4 and 16 < padded <= _WINOGRAD_MOST_PADDING * height * width
        if pays and _IS_WIDE:
            is_large = len(inputs) * padded >= _WIDE_FEWEST_POSITIONS
            is_large = is_large and min(self.conv.weight.shape[:2]) >= _WIDE_FEWEST_CHANNELS
            pays = is_large and padded <= _WIDE_MOST_PADDING * height * width
        return _Frozen.apply(inputs, self) if pays else self.conv(inputs)

    def convolve(self, inputs: Tensor) -> Tensor:
        count, channels, height, width = inputs.shape
        padded = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        rows, columns = tiles.shape[3:5]
        points = _times(self.into, tiles.reshape(36, -1)).view(36, -1, channels)
        products = _times(points, self.kernels)
        if self.conv.bias is not None:
            products[_REACHES_EVERY_OUTPUT] += self.conv.bias
        blocks = _times(self.back, products.view(36, -1)).view(4, 4, count, rows, columns, -1)
        grid = blocks.permute(2, 3, 0, 4, 1, 5).reshape(count, 4 * rows, 4 * columns, -1)
        return _channels_last(grid[:, :height, :width])

    def adjoint(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        count, channels, height, width = shape
        rows, columns = -(-height // 4), -(-width // 4)
        grid = gradient.permute(0, 2, 3, 1)
        if height % 4 or width % 4:
            grid = F.pad(grid, (0, 0, 0, -width % 4, 0, -height % 4))
        blocks = grid.reshape(count, rows, 4, columns, 4, -1).permute(2, 4, 0, 1, 3, 5)
        products = _times(self.back.T, blocks.reshape(16, -1)).view(36, count * rows * columns, -1)
        tiles = _times(self.into.T, _times(products, self.kernels.mT).view(36, -1))
        tiles = tiles.view(6, 6, count, rows, columns, channels).permute(2, 3, 0, 4, 1, 5)
        # Each 6×6 tile overlaps the next ones by two.
        total = gradient.new_zeros(count, rows + 1, 4, columns + 1, 4, channels)
        total[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
        total[:, 1:, :2, :-1] += tiles[:, :, 4:, :, :4]
        total[:, :-1, :, 1:, :2] += tiles[:, :, :4, :, 4:]
        total[:, 1:, :2, 1:, :2] += tiles[:, :, 4:, :, 4:]
        total = total.view(count, 4 * rows + 4, 4 * columns + 4, channels)
        return total[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2)


class _Stem(nn.Module):
    """A first convolution of stride 2, whose gradient has too few channels to fill a vector.

    The four phases of the input grid become channels of one convolution of stride 1.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, odd = conv, conv.kernel_size[0] % 2
        even = F.pad(conv.weight, (0, odd, 0, odd))
        phases = F.pixel_unshuffle(even, 2).flip(2, 3).transpose(0, 1)
        phases = F.pad(phases, (0, 0, 0, 0, 0, 0, 0, _VECTOR_CHANNELS - len(phases)))
        self.phases = phases.contiguous(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor) -> Tensor:
        return _Frozen.apply(inputs, self) if inputs.ndim == 4 else self.conv(inputs)

    def convolve(self, inputs: Tensor) -> Tensor:
        return self.conv(inputs.contiguous(memory_format=torch.channels_last))

    def adjoint(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        phases = F.conv2d(gradient, self.phases, padding=self.phases.shape[-1] - 1)
        whole = F.pixel_shuffle(phases[:, : 4 * shape[1]].contiguous(), 2)
        margin = int(self.conv.padding[0])
        below, right = (shape[axis] + margin - whole.shape[axis] for axis in (2, 3))
        return F.pad(whole, (-margin, right, -margin, below))
