"""How single operations move the axis on which a tensor's features lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from featviz.network.layer import ASSUMED, Mark
from featviz.network.outputs import tensors_in


def measured_axis(
    func: Callable[..., Any], args: Any, kwargs: Any, operand: Tensor, axis: int, out: Tensor
) -> int | None:
    """Run an operation again with one feature nudged, and see which one slice of `out` moves."""
    width, nudged = operand.shape[axis], operand.clone()
    feature = nudged.select(axis, width // 2)
    pattern = torch.arange(feature.numel(), device=feature.device).view(feature.shape) * 7 % 11 + 1
    feature += pattern * (1 + operand.nan_to_num(0, 0, 0).abs().max())
    args, kwargs = tree_map_only(Tensor, lambda x: nudged if x is operand else x, (args, kwargs))
    again = func(*args, **kwargs)
    if not isinstance(again, Tensor) or again.shape != out.shape:
        return None
    moved = again.nan_to_num() != out.nan_to_num()
    found = [
        candidate
        for candidate, length in enumerate(out.shape)
        if length == width > 1 and moved.movedim(candidate, 0).reshape(width, -1).any(1).sum() == 1
    ]
    return found[0] if len(found) == 1 else None


def _lone_feature(mark: Mark, old: Any, new: Any) -> Mark:
    """An axis of length 1 leaves no trace in the strides."""
    ones = [axis for axis in range(1, len(new)) if new[axis] == 1]
    if mark.axis in ones or (not ones and len(old) == len(new)):
        return mark
    return replace(mark, axis=ones[-1] if ones else None)


def reshaped(mark: Mark, old: Any, new: Any) -> Mark:
    if mark.axis is None:
        return mark
    if old[mark.axis] == 1:
        return _lone_feature(mark, old, new)
    stride, width = math.prod(old[mark.axis + 1 :]) * mark.inner, mark.width or old[mark.axis]
    for axis, length in enumerate(new):
        step = math.prod(new[axis + 1 :])
        if not (step <= stride < step * length and stride % step == 0):
            continue
        inner, grew = stride // step, length > old[mark.axis]
        rejoined = grew and not mark.whole and mark.moved  # heads, or the groups of a shuffle
        # The other part of the split, such as a detector's anchors, has joined the positions.
        parted = (
            mark.moved and not grew and len(old) > len(new) == axis + 1 == 3 and new[0] == old[0]
        )
        if (inner == 1 and (length == width or rejoined or parted)) or (
            rejoined and length == width
        ):
            return replace(mark, axis=axis, whole=True, inner=1, width=None, moved=False)
        whole = mark.whole and length >= min(old[mark.axis], inner * width)
        return replace(mark, axis=axis, whole=whole, inner=inner, width=width)
    return replace(mark, axis=None)


def viewed(mark: Mark, old: Tensor, new: Tensor) -> Mark:
    """A permutation or a slice keeps the stride of the feature axis."""
    if mark.axis is None:
        return mark
    if old.shape[mark.axis] == 1:
        return _lone_feature(mark, old.shape, new.shape)
    stride = old.stride(mark.axis)
    same = [axis for axis in range(new.ndim) if new.stride(axis) == stride and new.shape[axis] > 1]
    if not same:  # a slice with a step, or down to one feature
        sliced = new.ndim == old.ndim and new.shape[mark.axis] < old.shape[mark.axis]
        return mark if sliced else replace(mark, axis=None)
    if mark.across and same[0] != new.ndim - 1:  # positions were mixed, and are now put back
        return replace(mark, axis=2 if new.ndim == 3 else None, across=False)
    return replace(mark, axis=same[0])


def equation(args: Any) -> tuple[list[str], str]:
    """An einsum's operands and result, or nothing where they aren't spelled out."""
    if not isinstance(args[0], str) or "->" not in args[0] or "." in args[0]:
        return [], ""
    terms, result = args[0].replace(" ", "").split("->")
    return terms.split(","), result


def einsum_axis(args: Any, known: list[tuple[Tensor, Mark]]) -> int | None:
    terms, result = equation(args)
    for term, (_, operand) in zip(terms, tensors_in(args), strict=False):
        for tensor, mark in known:
            evident = mark.axis is not None and mark.age != ASSUMED
            if tensor is operand and evident and term[mark.axis or 0] in result:
                return result.index(term[mark.axis or 0])
    return None
