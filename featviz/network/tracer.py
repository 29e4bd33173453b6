"""Follow the feature axis through every operation of one forward pass.

A shape can't tell `(B, T, C)` from `(B, C, T)`. Its history can: a convolution puts features
on axis 1, a linear layer on the last axis, and every later operation moves them in a known
way. Where that trail ends, the axis is `None`, and the user is asked.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from featviz.network.modes import RECURRENT, argument
from featviz.network.outputs import tensors_in

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"}
_RESHAPES |= {"reshape_as"}
_COPIES = {"clone", "contiguous", "to", "float", "double", "half", "bfloat16", "type", "type_as"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "norm", "std", "var", "logsumexp"}
_LAST_AXIS_MAKERS = {"linear", "addmm", "multi_head_attention_forward", "embedding", *RECURRENT}
_PRODUCTS = {"matmul", "rmatmul", "bmm", "mm", "baddbmm"}
_CHANNEL_NORMS = {"batch_norm", "group_norm", "instance_norm"}
_ASSUMED = sys.maxsize  # the age of the input's axis, which any layer's evidence overrules
_MOST_SPECIAL_TOKENS = 8
_SMALLEST_PATCH = 8


@dataclass(frozen=True)
class Mark:
    """What is known of a tensor that depends on the input."""

    axis: int | None
    age: int = _ASSUMED  # when the axis was made; in a sum, the skip connection is the older
    whole: bool = True  # false while the features are split into heads or groups
    width: int | None = None  # how many features there were, while they are split or merged
    inner: int = 1  # how many entries each feature has in an axis that was merged with others
    moved: bool = False  # permuted or multiplied while split, as heads are; merging mends it
    across: bool = False  # made by a linear layer that ran across positions (MLP-Mixer)
    source: int = 0  # shared by tensors that hold the same units: a conv, its norm, its ReLU
    values: int = 0  # shared by tensors that hold the same numbers
    softmax_of: int | None = None


class Tracer(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.marks: Any = WeakIdKeyDictionary()
        self.marks[inputs] = Mark(axis=1)
        self.uses: Counter[int] = Counter()
        # Sequence length -> the class and register tokens at its start and end, or None
        # where some lie in the middle.
        self.special_tokens: dict[int, tuple[int, int] | None] = {}
        self.cut_into_patches = False
        self.called: set[str] = set()  # the functions that the input went through
        self.paused = False
        self._clock = itertools.count(1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        if name.endswith("_like") or name.startswith("new_"):
            tensors = []
        elif name.endswith("_as") or name == "to":  # the other tensor only lends a shape or type
            tensors = tensors[:1]
        known = [(tensor, self.marks[tensor]) for tensor in tensors if tensor in self.marks]
        # In-place operations change these, so note them first.
        before = [(tensor.shape, tensor._version) for tensor, _ in known[:1]]
        result = func(*args, **kwargs)
        outputs = [out for _, out in tensors_in(args[0] if name == "setitem" else result)]
        if known and outputs:
            self.called.add(name)
            self.uses.update(mark.values for _, mark in known)
            for out in outputs:
                self.marks[out] = self._follow(name, args, kwargs, known, before[0], out)
        return result

    def _follow(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        known: list[tuple[Tensor, Mark]],
        before: tuple[Any, int],
        out: Tensor,
    ) -> Mark:
        (first, mark), (shape, version) = known[0], before
        if name in _RESHAPES:
            return _reshaped(mark, shape, out.shape)
        if name in _COPIES:
            return mark
        now = next(self._clock)
        if first._version == version and _shares_memory(first, out):
            mark = replace(_viewed(mark, first, out), moved=not mark.whole)
            if out.numel() == first.numel():
                return mark
            return replace(mark, values=now, softmax_of=None)

        made = self._made_axis(name, args, kwargs, known, out)
        if made is not None:
            across = name == "linear" and mark.age != _ASSUMED and mark.axis not in (None, made)
            return Mark(made, age=now, across=across, source=now, values=now)
        kept = self._kept(name, args, kwargs, known, out)
        if name in ("cat", "concat", "concatenate"):
            self._note_tokens(args, kwargs, kept, out)
        sources = {other.source for _, other in known}
        return replace(
            kept,
            source=mark.source if len(sources) == 1 else now,
            values=now,
            softmax_of=mark.values if name in ("softmax", "log_softmax") else None,
        )

    def _made_axis(
        self, name: str, args: Any, kwargs: Any, known: list[tuple[Tensor, Mark]], out: Tensor
    ) -> int | None:
        """The axis of the new features, if this operation makes any."""
        first, mark = known[0]
        last = out.ndim - 1
        if name.startswith("conv") or name == "deform_conv2d":
            weight = argument(args, kwargs, 2 if name == "deform_conv2d" else 1, "weight")
            if mark.source == 0 and first.shape[-1] >= _SMALLEST_PATCH * out.shape[-1] > 8:
                self.cut_into_patches = True
            return out.ndim - weight.ndim + 1
        if name in _LAST_AXIS_MAKERS:
            if mark.source == 0 and first.ndim > 2 and first.shape[-1] >= 3 * _SMALLEST_PATCH**2:
                self.cut_into_patches = True
            return last
        if name in _PRODUCTS and len(known) == 1 and first.ndim > 1:
            on_left = (first is args[0]) != (name == "rmatmul")
            contracted = first.ndim - (1 if on_left else 2)
            if mark.axis in (None, contracted) or mark.age == _ASSUMED:
                return last if on_left else last - 1
        if name == "einsum":
            terms, result = _equation(args)
            operands = [tensor for _, tensor in tensors_in(args)]
            live = "".join(t for t, x in zip(terms, operands, strict=False) if x in self.marks)
            new = [axis for axis, letter in enumerate(result) if letter not in live]
            if len(new) == 1 and _einsum_axis(args, known) is None:
                return new[0]
        if mark.axis is None or mark.age == _ASSUMED:
            if name in _CHANNEL_NORMS:
                return 1
            if name in ("layer_norm", "rms_norm"):
                normalized = argument(args, kwargs, 1, "normalized_shape")
                return last if isinstance(normalized, int) or len(normalized) == 1 else None
        return None

    def _kept(
        self, name: str, args: Any, kwargs: Any, known: list[tuple[Tensor, Mark]], out: Tensor
    ) -> Mark:
        """The mark of an operation that passes features on."""
        first, mark = known[0]
        if name == "scaled_dot_product_attention":
            return replace(mark, axis=out.ndim - 1, whole=out.ndim == 3, moved=True, across=False)
        if name == "einsum":
            return replace(mark, axis=_einsum_axis(args, known), moved=True)
        if name in _PRODUCTS:
            left, right = args[1:3] if name == "baddbmm" else (*args, None)[:2]
            for tensor, from_end in ((right, 1), (left, 2)):
                other = self.marks.get(tensor) if isinstance(tensor, Tensor) else None
                if tensor is not None and other and other.axis == tensor.ndim - from_end:
                    return replace(other, axis=out.ndim - from_end, moved=True)
            return replace(mark, axis=None)
        if name in ("tensordot", "cdist", "outer", "inner"):
            return replace(mark, axis=None)
        alike = [(x, m) for x, m in known if x.ndim == out.ndim and m.axis is not None]
        if alike:
            return min(alike, key=lambda pair: (pair[0].shape != out.shape, pair[1].age))[1]
        if mark.axis is None or name in ("unfold", "fold"):
            return mark
        dims = argument(args, kwargs, 2 if name == "norm" else 1, "dim", kwargs.get("axis"))
        if name in _REDUCTIONS and isinstance(dims, int | tuple | list):
            gone = [dim % first.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
            axis = None if mark.axis in gone else mark.axis - sum(d < mark.axis for d in gone)
            return replace(mark, axis=axis, whole=True, width=None)
        same = [axis for axis in range(1, out.ndim) if out.shape[axis] == first.shape[mark.axis]]
        return replace(mark, axis=same[0] if len(same) == 1 else None)

    def _note_tokens(self, args: Any, kwargs: Any, mark: Mark, out: Tensor) -> None:
        """Tokens joined to the patches are special if they are learned, or only a few."""
        dim = argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
        if out.ndim != 3 or dim % 3 == mark.axis:
            return
        parts = [part for part in argument(args, kwargs, 0, "tensors") if part.ndim == 3]
        few = min(_MOST_SPECIAL_TOKENS, max(part.shape[dim] for part in parts) // 4)
        flags = ""
        for part in parts:
            length = part.shape[dim]
            lead, trail = self.special_tokens.get(length) or (0, 0)
            special = part not in self.marks or length <= few
            flags += (
                "s" * length
                if special
                else "s" * lead + "p" * (length - lead - trail) + "s" * trail
            )
        if "s" in flags and "p" in flags:
            ends = flags.index("p"), len(flags) - 1 - flags.rindex("p")
            self.special_tokens[len(flags)] = None if "s" in flags.strip("s") else ends


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    if one.layout != other.layout or one.is_sparse:
        return False
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _lone_feature(mark: Mark, old: Any, new: Any) -> Mark:
    """An axis of length 1 leaves no trace in the strides."""
    ones = [axis for axis in range(1, len(new)) if new[axis] == 1]
    if mark.axis in ones or (not ones and len(old) == len(new)):
        return mark
    return replace(mark, axis=ones[-1] if ones else None)


def _reshaped(mark: Mark, old: Any, new: Any) -> Mark:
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
        if inner == 1 and (length == width or (grew and not mark.whole and mark.moved)):
            return replace(mark, axis=axis, whole=True, inner=1, width=None, moved=False)
        whole = mark.whole and length >= min(old[mark.axis], inner * width)
        return replace(mark, axis=axis, whole=whole, inner=inner, width=width)
    return replace(mark, axis=None)


def _viewed(mark: Mark, old: Tensor, new: Tensor) -> Mark:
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


def _equation(args: Any) -> tuple[list[str], str]:
    """An einsum's operands and result, or nothing where they aren't spelled out."""
    if not isinstance(args[0], str) or "->" not in args[0] or "." in args[0]:
        return [], ""
    terms, result = args[0].replace(" ", "").split("->")
    return terms.split(","), result


def _einsum_axis(args: Any, known: list[tuple[Tensor, Mark]]) -> int | None:
    terms, result = _equation(args)
    for term, (_, operand) in zip(terms, tensors_in(args), strict=False):
        for tensor, mark in known:
            evident = mark.axis is not None and mark.age != _ASSUMED
            if tensor is operand and evident and term[mark.axis or 0] in result:
                return result.index(term[mark.axis or 0])
    return None
