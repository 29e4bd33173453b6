"""Follow each number's place in the picture through every operation of one forward pass.

Beside each tensor go its shadows, one for each axis of the picture, which hold the centre of
what each number sees. Whatever moves numbers about is run on the shadows too, so windows, rolls,
flips and class tokens need no rule of their own. A number that sees no one place has none.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from featviz.network.modes import RECURRENT, argument
from featviz.network.outputs import tensors_in
from featviz.network.probing.products import Product, as_product, name_of

_ORIGIN = 4.0  # a shadow holds this plus a share of the picture, so that padding's 0 is no place
_WIDEST = 0.55  # numbers that lie further apart than this share have no common place
_RESHAPES = re.compile(r"(view|reshape)(_as)?|(un)?flatten|(un)?squeeze")
_MOVES = re.compile(
    r"permute|transpose|m?T|t|move(dim|axis)|swap(axes|dims)|expand(_as)?|broadcast_to|tile|roll"
    r"|repeat(_interleave)?|flip(lr|ud)?|rot90|[gs]etitem|narrow|select|chunk|(tensor_)?split|pad"
    r"|split_with_sizes|unbind|(con)?cat(enate)?|[hv]?stack|gather|index_(select|copy|put)|scatter"
    r"|take_along_dim|unfold|pixel_(un)?shuffle|channel_shuffle"
)
_SCRAMBLES = re.compile(r".*fft.*|sort|topk|grid_sample|fold|as_strided|.*_like|new_.*")
_REDUCTIONS = re.compile(r"mean|sum|a?max|a?min|(linalg_)?(vector_)?norm|std|var|logsumexp")
_WINDOWED = re.compile(r"(conv|conv_transpose|max_pool|avg_pool)(\d)d(_with_indices)?")
_STRETCHED = re.compile(r"interpolate|adaptive_(avg|max)_pool\dd.*")
_ATTENDS = {"scaled_dot_product_attention", "multi_head_attention_forward", *RECURRENT}


@dataclass(frozen=True)
class _Shadows:
    axes: list[Tensor]
    age: int


class CentreTracer(TorchFunctionMode):
    """`inputs` are `(batch, channels, *space)`."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        lines = [(torch.arange(n).double() + 0.5) / n + _ORIGIN for n in inputs.shape[2:]]
        grids = [x.expand(inputs.shape) for x in torch.meshgrid(*lines, indexing="ij")]
        self._shadows: Any = WeakIdKeyDictionary({inputs: _Shadows(grids, 0)})
        self._clock, self._axes = itertools.count(1), range(len(lines))

    def shadows_of(self, tensor: Tensor) -> list[Tensor]:
        known = self._shadows.get(tensor)
        return known.axes if known else [_nowhere(tensor)] * len(self._axes)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        given = [x for _, x in tensors_in((args, kwargs))]
        given = given[:1] if name.endswith("_as") or name == "to" else given
        given = given[1:] if name == "copy" else given
        known = [self._shadows[x] for x in given if x in self._shadows]
        result = func(*args, **kwargs)
        outputs = [x for _, x in tensors_in(args[0] if name == "setitem" else result)]
        if not (known and outputs and outputs[0].is_floating_point()):
            return result
        try:
            found = self._follow(func, args, kwargs, known, outputs)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            found = []  # a form of the call that no rule foresees leaves its result without a place
        for output, shadows in itertools.zip_longest(outputs, found):
            self._shadows.pop(output, None)
            if shadows and all(_fits(x, output) for x in shadows.axes):
                axes = [x.expand(output.shape) for x in shadows.axes]
                self._shadows[output] = _Shadows(axes, shadows.age)
        if name == "copy" and (whole := result._base) is not None and whole.is_contiguous():
            self._copy_into(whole, result)
        return result

    def _copy_into(self, whole: Tensor, part: Tensor) -> None:
        """As a detector pads a picture, by copying it into a corner of a new tensor."""
        axes = [x.clone(memory_format=torch.contiguous_format) for x in self.shadows_of(whole)]
        start = part.storage_offset() - whole.storage_offset()
        for shadow, own in zip(axes, self.shadows_of(part), strict=True):
            shadow.as_strided(part.shape, part.stride(), start).copy_(own)
        self._shadows[whole] = _Shadows(axes, next(self._clock))

    def _follow(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        known: list[_Shadows],
        outputs: list[Tensor],
    ) -> list[_Shadows]:
        """The shadows of the first outputs, in shapes that broadcast to theirs."""
        name, out, first = name_of(func), outputs[0], known[0]
        if _SCRAMBLES.fullmatch(name):
            return []
        if _RESHAPES.fullmatch(name):
            return [_Shadows([x.reshape(out.shape) for x in first.axes], first.age)]
        if _MOVES.fullmatch(name):
            moved = zip(*(self._moved(func, args, kwargs, x) for x in self._axes), strict=True)
            return [_Shadows(list(axes), first.age) for axes in moved]
        if product := as_product(name, args, kwargs):
            axes = self._of_product(product)
        elif name in _ATTENDS:  # its result lies where its query does
            query = self.shadows_of(argument(args, kwargs, 0, "query"))
            axes = [common_place(x, [-1])[0] for x in query]
        elif _WINDOWED.fullmatch(name) or _STRETCHED.fullmatch(name):
            axes = [_resampled(name, args, kwargs, x, out.shape) for x in first.axes]
        elif _REDUCTIONS.fullmatch(name) and out.numel() < first.axes[0].numel():
            dims = argument(args, kwargs, 2 if name.endswith("norm") else 1, "dim")
            dims = [dims] if isinstance(dims, int) else list(dims)
            axes = [common_place(x, dims)[0] for x in first.axes]
            axes = [x if x.ndim == out.ndim else x.squeeze(dims) for x in axes]
        elif alike := [x for x in known if _fits(x.axes[0], out)]:
            return [_finest(alike)]
        else:  # such as a deformable convolution; it holds only if the map keeps its size
            axes = [common_place(x, [1])[0] for x in first.axes if x.ndim == out.ndim > 3]
        return [_Shadows(axes, next(self._clock))] if axes else []

    def _moved(self, func: Callable[..., Any], args: Any, kwargs: Any, axis: int) -> list[Tensor]:
        def shadow(tensor: Tensor) -> Tensor:
            return self.shadows_of(tensor)[axis] if tensor.is_floating_point() else tensor.cpu()

        args, kwargs = tree_map_only(Tensor, shadow, (args, kwargs))
        if func.__name__.endswith("_") and not func.__name__.startswith("__get"):  # in place
            args = (args[0].clone(), *args[1:])
        if name_of(func) == "pad":
            args, kwargs = args[:3], kwargs | {"value": None}
        result = func(*args, **kwargs)
        return [x for _, x in tensors_in(args[0] if result is None else result)]

    def _of_product(self, product: Product) -> list[Tensor]:
        """It lies where that operand does whose summed numbers lie closest together."""
        choices = []
        for number, (term, operand) in enumerate(zip(product.terms, product.operands, strict=True)):
            if operand in self._shadows:
                summed = product.summed(number)
                pairs = [common_place(x, summed) for x in self.shadows_of(operand)]
                kept = "".join(x for x in product.result if x in term)
                spread = tuple(slice(None) if x in term else None for x in product.result)
                axes = [torch.einsum(f"{term}->{kept}", x)[spread] for x, _ in pairs]
                width = round(max(width for _, width in pairs), 6)
                choices.append((width, not any(x.any() for x in axes), number, axes))
        return min(choices)[-1]


def common_place(shadow: Tensor, dims: list[int]) -> tuple[Tensor, float]:
    """The mean over these axes, which stay with a length of 1, and the widest spread in it."""
    shadow = _compact(shadow)
    if not dims or not shadow.numel():
        return shadow, 0.0
    known = shadow > 0
    widths = shadow.amax(dims, True) - shadow.where(known, math.inf).amin(dims, True)
    means = shadow.sum(dims, True) / known.sum(dims, True).clamp(min=1)
    return means.where(widths <= _WIDEST, 0), max(float(widths.max()), 0.0)


def as_shares(shadow: Tensor) -> Tensor:
    """Shares of the picture's length, with NaN for no place."""
    return (shadow - _ORIGIN).where(shadow > 0, math.nan)


def _nowhere(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.float64).expand(tensor.shape)


def _compact(shadow: Tensor) -> Tensor:
    """With a length of 1 along each axis over which it is only repeated."""
    return shadow[tuple(slice(None if stride else 1) for stride in shadow.stride())]


def _fits(shadow: Tensor, out: Tensor) -> bool:
    pairs = zip(shadow.shape[::-1], out.shape[::-1], strict=False)
    return shadow.ndim <= out.ndim and all(own in (1, length) for own, length in pairs)


def _finest(operands: list[_Shadows]) -> _Shadows:
    """Of those that tell places apart about best, the oldest: in a sum, the skip connection."""
    if len(operands) == 1:
        return operands[0]

    def variance(shadows: _Shadows) -> float:
        known = (x[x > 0] for x in map(_compact, shadows.axes))
        return sum(float(x.var(correction=0)) for x in known if len(x))

    variances = [variance(x) for x in operands]
    fine = (x for x, own in zip(operands, variances, strict=True) if own >= 0.8 * max(variances))
    return min(fine, key=lambda shadows: shadows.age)


def _resampled(name: str, args: Any, kwargs: Any, shadow: Tensor, shape: Any) -> Tensor:
    """After a convolution, a pool or a resize, each position lies at the centre of its window."""
    lengths, windowed = shadow.shape, _WINDOWED.fullmatch(name)
    count = int(windowed[2]) if windowed else 0
    axes = (
        range(-count, 0) if windowed else [x for x in range(len(shape)) if lengths[x] != shape[x]]
    )
    shadow = common_place(shadow, [-count - 1] * name.startswith("conv"))[0]
    for axis in axes:
        index, old = torch.arange(shape[axis]).double(), lengths[axis]
        if len(index) == 1 or shadow.shape[axis] == 1:
            shadow = common_place(shadow, [axis])[0]
            continue
        if windowed:
            sources = _window_centres(windowed[1], args, kwargs, axis, index)
        elif kwargs.get("align_corners"):
            sources = index * (old - 1) / (len(index) - 1)
        else:
            sources = (index + 0.5) * old / len(index) - 0.5
        below = sources.floor().clamp(0, old - 2).long()
        low, high = (shadow.movedim(axis, -1)[..., below + x] for x in (0, 1))
        share = sources - below
        between = low.lerp(high, share).where((low > 0) & (high > 0), 0)
        shadow = torch.where(share == 0, low, torch.where(share == 1, high, between))
        shadow = shadow.movedim(-1, axis)
    return shadow


def _window_centres(kind: str, args: Any, kwargs: Any, axis: int, index: Tensor) -> Tensor:
    """Where these outputs lie among the inputs, along an axis that is counted from the end."""

    def setting(place: int, name: str, default: Any) -> Any:
        value = argument(args, kwargs, place, name) or default
        return value[max(axis, -len(value))] if isinstance(value, list | tuple) else value

    if kind.startswith("conv"):
        size = argument(args, kwargs, 1, "weight").shape[axis]
        stride, padding = setting(3, "stride", 1), setting(4, "padding", 0)
        dilation = setting(5 if kind == "conv" else 7, "dilation", 1)
    else:
        size = setting(1, "kernel_size", 1)
        stride, padding = setting(2, "stride", size), setting(3, "padding", 0)
        dilation = setting(4, "dilation", 1) if kind == "max_pool" else 1
    reach = dilation * (size - 1)
    start = reach / 2 - {"same": reach // 2, "valid": 0}.get(padding, padding)
    return (index - start) / stride if kind == "conv_transpose" else index * stride + start
