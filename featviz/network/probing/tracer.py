"""Follow the feature axis through every operation of one forward pass.

A shape can't tell `(B, T, C)` from `(B, C, T)`. Its history can: a convolution puts features
on axis 1, a linear layer on the last axis, and most later operations move them in a known
way. The others are run again with one feature nudged. Where that trail ends, the axis is `None`,
and the user is asked.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from featviz.network.layer import ASSUMED, Mark
from featviz.network.modes import GATES, RECURRENT, argument
from featviz.network.outputs import tensors_in
from featviz.network.probing.marks import (
    einsum_axis,
    equation,
    measured_axis,
    reshaped,
    viewed,
)

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"}
_RESHAPES |= {"reshape_as"}
_COPIES = {"clone", "contiguous", "to", "float", "double", "half", "bfloat16", "type", "type_as"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "norm", "std", "var", "logsumexp"}
_LAST_AXIS_MAKERS = {"linear", "addmm", "multi_head_attention_forward", "embedding", *RECURRENT}
_PRODUCTS = {"matmul", "rmatmul", "bmm", "mm", "baddbmm"}
_CHANNEL_NORMS = {"batch_norm", "group_norm", "instance_norm"}
_CONTRACTIONS = {"einsum", "tensordot", "cdist", "outer", "inner"}
_MOVING = {"getitem", "gather", "index_select", "take_along_dim", "rot90"}
_JOINS = {"cat", "concat", "concatenate", "stack"}
_SELECTIONS = {"nms", "nonzero", "argwhere", "masked_select", "unique"}
_SQUASHES = {"softmax": "softmax", "log_softmax": "softmax", "sigmoid": "sigmoid"}
_KEEPS_RANKS = re.compile(r"mean|sum|a?max|logsumexp|.*pool\dd|interpolate|dropout.*|relu|tanh")
_SMALLEST_PATCH = 8


@dataclass(frozen=True)
class GateCall:
    """A call of an activation function on a tensor that depends on the input."""

    name: str
    number: int  # among all calls of such functions in the pass
    mark: Mark  # of its output
    shape: tuple[int, ...]


class Tracer(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.marks: Any = WeakIdKeyDictionary()
        self.marks[inputs] = Mark(axis=1)
        self.uses: Counter[int] = Counter()
        # Sequence length -> the class and register tokens at its start, at its end and between.
        self.special_tokens: dict[int, tuple[int, int, int]] = {}
        self.cut_into_patches = False
        self.first_width: int | None = None  # the channels that the first convolution takes
        self.called: set[str] = set()  # the functions that the input went through
        self.gates: list[GateCall] = []
        self.consumed: set[int] = set()  # the sources that new features were made from
        self.softmaxed: list[int] = []  # values that a softmax ran over the features of
        self.merged: dict[int, set[int]] = {}  # a sum's or a join's source -> those of its parts
        self.joined_rows = False  # fixed rows were joined to the batch
        self.ragged = False  # from here on, shapes may depend on the picture
        self.paused = False
        self._totals: dict[int, tuple[str, int]] = {}  # by their values: how, and of which values
        self._learned: Any = WeakIdKeyDictionary()  # made of parameters alone
        self._clock, self._gate_calls = itertools.count(1), itertools.count()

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
        known.sort(key=lambda pair: not pair[0].is_floating_point())  # values before indices
        # In-place operations change these, so note them first.
        before = [(tensor.shape, tensor._version) for tensor, _ in known[:1]]
        result = func(*args, **kwargs)
        outputs = [out for _, out in tensors_in(args[0] if name == "setitem" else result)]
        if known and outputs:
            self._note_call(name, args, known)
            for out in outputs:
                mark = self.marks[out] = self._follow(func, args, kwargs, known, before[0], out)
                base = out._base
                if base is not None and base not in self.marks:  # copied into part of a new tensor
                    self.marks[base] = viewed(mark, out, base)
        elif any(map(self._is_learned, tensors)):
            self._learned.update((out, True) for out in outputs)
        if name in GATES:
            number = next(self._gate_calls)
            if known and isinstance(result, Tensor):
                self.gates.append(GateCall(name, number, self.marks[result], tuple(result.shape)))
        return result

    def _is_learned(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._learned

    def _note_call(self, name: str, args: Any, known: list[tuple[Tensor, Mark]]) -> None:
        self.called.add(name)
        self.uses.update(mark.values for _, mark in known)
        masked = name == "getitem" and any(
            x.dtype == torch.bool for x, _ in known if x is not args[0]
        )
        self.ragged |= masked or name in _SELECTIONS or (name == "where" and len(args) == 1)

    def _follow(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        known: list[tuple[Tensor, Mark]],
        before: tuple[Any, int],
        out: Tensor,
    ) -> Mark:
        name, (first, mark), (shape, version) = func.__name__.strip("_"), known[0], before
        if name in _RESHAPES:
            return reshaped(mark, shape, out.shape)
        if name in _COPIES:
            return mark
        now = next(self._clock)
        if first._version == version and _shares_memory(first, out):
            mark = replace(viewed(mark, first, out), moved=not mark.whole)
            return (
                mark if out.numel() == first.numel() else replace(mark, values=now, squashed=None)
            )

        axis = None
        if mark.axis is not None and self._is_doubtful(name, args, known, out):
            axis = measured_axis(func, args, kwargs, first, mark.axis, out)
        made = self._made_axis(name, args, kwargs, known, out) if axis is None else None
        if made is not None:
            self.consumed.add(mark.source)
            across = name == "linear" and mark.age != ASSUMED and mark.axis not in (None, made)
            return Mark(made, age=now, across=across, source=now, values=now, ranking=now)
        kept = (
            self._kept(name, args, kwargs, known, out) if axis is None else replace(mark, axis=axis)
        )
        if name in _JOINS:
            self._note_join(name, args, kwargs, kept, out)
        if _SQUASHES.get(name) == "softmax" and mark.whole and mark.axis is not None:
            dim = argument(args, kwargs, 1, "dim")
            self.softmaxed += [mark.values] * (isinstance(dim, int) and dim % out.ndim == mark.axis)
        sources = {other.source for _, other in known}
        self.merged[now] = sources
        return replace(
            kept,
            source=mark.source if len(sources) == 1 else now,
            values=now,
            ranking=mark.ranking if _keeps_ranks(name, args, known) else now,
            squashed=self._squash(name, known, now),
        )

    def _squash(
        self, name: str, known: list[tuple[Tensor, Mark]], now: int
    ) -> tuple[str, Mark] | None:
        """PyTorch's distributions write their softmax out, or normalize its result once more."""
        (_, mark), (_, last) = known[0], known[-1]
        if name in ("sum", "logsumexp"):
            self._totals[now] = name, mark.values
        total = self._totals.get(last.values)
        if name in _SQUASHES or (name == "sub" and total == ("logsumexp", mark.values)):
            return _SQUASHES.get(name, "softmax"), mark.squashed[1] if mark.squashed else mark
        is_kept = name == "log" or (name in ("div", "truediv") and total == ("sum", mark.values))
        return mark.squashed if is_kept else None

    def _is_doubtful(
        self, name: str, args: Any, known: list[tuple[Tensor, Mark]], out: Tensor
    ) -> bool:
        """Whether no rule tells where this operation puts the features, so it must be measured."""
        first, mark = known[0]
        if not (first.is_floating_point() and out.is_floating_point() and first.numel()):
            return False
        if name in _PRODUCTS or name in _CONTRACTIONS:
            learned = any(self._is_learned(tensor) for _, tensor in tensors_in(args))
            return len(known) == 1 and not (learned and mark.age == ASSUMED)
        ruled = name in _REDUCTIONS or name in _LAST_AXIS_MAKERS or name.startswith("conv")
        in_place = name == "setitem" or any(out is tensor for _, tensor in tensors_in(args))
        other_axes = all(tensor.ndim != out.ndim for tensor, _ in known)
        moves = name in _MOVING or name.endswith("_copy")
        return not (ruled or in_place) and (moves or other_axes)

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
            axes = (
                weight.ndim - 1 if isinstance(weight, Tensor) else out.ndim - 1
            )  # packed, in int8
            if mark.age == ASSUMED and self.first_width is None:
                self.first_width = first.shape[-axes]
            return out.ndim - axes
        if name in _LAST_AXIS_MAKERS:
            if mark.source == 0 and first.ndim > 2 and first.shape[-1] >= 3 * _SMALLEST_PATCH**2:
                self.cut_into_patches = True
            return last
        if name in _PRODUCTS and len(known) == 1 and first.ndim > 1:
            on_left = (first is args[0]) != (name == "rmatmul")
            contracted = first.ndim - (1 if on_left else 2)
            if mark.axis in (None, contracted) or mark.age == ASSUMED:
                return last if on_left else last - 1
        if name == "einsum":
            terms, result = equation(args)
            operands = [tensor for _, tensor in tensors_in(args)]
            live = "".join(t for t, x in zip(terms, operands, strict=False) if x in self.marks)
            new = [axis for axis, letter in enumerate(result) if letter not in live]
            if len(new) == 1 and einsum_axis(args, known) is None:
                return new[0]
        if mark.axis is None or mark.age == ASSUMED:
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
            return replace(mark, axis=einsum_axis(args, known), moved=True)
        if name in _PRODUCTS:
            left, right = args[1:3] if name == "baddbmm" else (*args, None)[:2]
            for tensor, from_end in ((right, 1), (left, 2)):
                other = self.marks.get(tensor) if isinstance(tensor, Tensor) else None
                if tensor is not None and other and other.axis == tensor.ndim - from_end:
                    return replace(other, axis=out.ndim - from_end, moved=True)
            return replace(mark, axis=None)
        resized = sum(old != new for old, new in zip(first.shape, out.shape, strict=False))
        if name in _CONTRACTIONS or (name == "getitem" and resized > 1):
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
        axis = mark.axis + out.ndim - first.ndim  # as in broadcasting
        fits = name == "setitem" and axis >= 0 and out.shape[axis] == first.shape[mark.axis]
        return replace(mark, axis=axis if fits else None)

    def _note_join(self, name: str, args: Any, kwargs: Any, mark: Mark, out: Tensor) -> None:
        """Note what is joined to the picture's own rows or tokens, but doesn't come from it."""
        dim = argument(args, kwargs, 1, "dim", kwargs.get("axis", 0)) % out.ndim
        parts = [part for part in argument(args, kwargs, 0, "tensors") if part.numel()]
        self.joined_rows |= dim == 0 and not all(part in self.marks for part in parts)
        if name == "stack" or out.ndim != 3 or dim == mark.axis or not parts:
            return
        # A class token may have passed through layers on its own, and is then joined again.
        own = [count for ends in self.special_tokens.values() for count in ends]
        few = min(max(own, default=0), max(part.shape[dim] for part in parts) // 4)
        # Constants along the last axis, or beside the raw input, are a signal's padding.
        pads = dim == 2 or mark.age == ASSUMED
        flags = ""
        for part in parts:
            length = part.shape[dim]
            lead, trail, _ = self.special_tokens.get(length, (0, 0, 0))
            special = (
                length <= few or _is_mean_of(part, parts, dim)
                if part in self.marks
                else self._is_learned(part) or not pads
            )
            flags += (
                "s" * length
                if special
                else "s" * lead + "p" * (length - lead - trail) + "s" * trail
            )
        if "s" in flags and "p" in flags:
            ends = flags.index("p"), len(flags) - 1 - flags.rindex("p")
            self.special_tokens[len(flags)] = (*ends, flags.strip("s").count("s"))


def _is_mean_of(part: Tensor, parts: list[Tensor], dim: int) -> bool:
    """CLIP's attention pool has the mean of its tokens in the place of a class token."""
    longest = max(parts, key=lambda x: x.shape[dim])
    is_one = part.shape[dim] == 1 < longest.shape[dim] and part.dtype == longest.dtype
    return is_one and part.is_floating_point() and torch.equal(part, longest.mean(dim, True))


def _keeps_ranks(name: str, args: Any, known: list[tuple[Tensor, Mark]]) -> bool:
    """Whether more of a unit going in is more of that same unit coming out."""
    if name in ("mul", "rmul", "imul", "div", "truediv", "itruediv") and len(known) == 1:
        factors = [x for x in args if x is not known[0][0]]
        is_dividend = "mul" in name or args[0] is known[0][0]
        return is_dividend and all(torch.as_tensor(x).numel() == 1 and x > 0 for x in factors)
    return bool(_KEEPS_RANKS.fullmatch(name))


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    if one.layout != other.layout or one.is_sparse or one.is_quantized or other.is_quantized:
        return False
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
