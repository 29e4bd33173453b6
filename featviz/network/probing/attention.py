"""Find each attention in a forward pass by what it does, and follow its heads to their projection.

Attention is a product of values with scores, both of which come from the picture. Its heads are
the slices of that product that are multiplied apart. Its projection is the first layer with weights
that it then reaches, and gradients show which head each channel that enters there comes from.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from featviz.network.hooks import Call, calls_under_way, hookable, listening
from featviz.network.layer import Place
from featviz.network.modes import GATES, argument, is_part_of, named_arguments
from featviz.network.outputs import INPUT, UNPROJECTED, floats_in, tensors_in
from featviz.network.probing.products import Product, as_product, name_of

_NORM = re.compile(r"(layer|rms|group|batch|instance)_norm")


@dataclass(frozen=True)
class Attention:
    modules: list[tuple[str, int]]  # the calls that hold it, out to the one with its projection
    place: Place | None = None  # of its heads side by side. None if they can't be followed
    axis: int = 0  # their channels
    heads: list[list[int]] = field(default_factory=list)  # each one's channels
    # To remove the last head at its source: a product's number, and which of its entries go.
    last_head: Mapping[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Flow:
    """What a tensor that depends on the input is made of, since the last layer with weights."""

    oldest: int  # when the earliest of those layers ran
    scores: bool = False
    mixes: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Mix:
    """One product of scores and values."""

    leaf: Tensor
    slices: Tensor  # the number of each entry's slice, in a shape that broadcasts
    oldest: int
    stack: list[Call]


def find_attention(
    module: nn.Module, forward: Callable[[Tensor], Any], inputs: Tensor
) -> list[Attention]:
    """Each attention of one pass, in call order."""
    with torch.no_grad(), calls_under_way(module) as stack:
        tracer = AttentionTracer(inputs, stack)
        with listening(module, hookable(module), tracer.note_output), tracer:
            forward(inputs)
    return tracer.result()


class AttentionTracer(TorchFunctionMode):
    """With `removed`, it measures nothing, and sets those entries of the products to zero."""

    def __init__(
        self, inputs: Tensor, stack: list[Call], removed: Mapping[int, Tensor] | None = None
    ) -> None:
        super().__init__()
        self._flows: Any = WeakIdKeyDictionary({inputs: _Flow(0)})
        self._stack, self._removed, self._clock = stack, removed, itertools.count(1)
        self._mixes: list[_Mix] = []
        self._found: dict[frozenset[int], Attention] = {}
        self._returned: dict[frozenset[int], tuple[Place, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        given = [x for _, x in tensors_in((args, kwargs))]
        given = given[:1] if name.endswith("_as") or name == "to" else given
        live = [x for x in given if x in self._flows]
        if not live or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        flows = [self._flows[x] for x in live]
        flow = _Flow(
            min(x.oldest for x in flows),
            any(x.scores for x in flows),
            frozenset().union(*(x.mixes for x in flows)),
        )
        product = as_product(name, args, kwargs)
        own = [n for n, x in enumerate(product.operands) if x in self._flows] if product else []
        is_dense = name.startswith("conv") and argument(args, kwargs, 6, "groups", 1) == 1
        if func is F.multi_head_attention_forward:
            return self._fused(func, args, kwargs)
        if name == "scaled_dot_product_attention" or (own[1:] and (flow.scores or flow.mixes)):
            return self._mixed(func(*args, **kwargs), product, flow)
        if own[1:] or name == "softmax":
            result, flow = func(*args, **kwargs), _Flow(flow.oldest, scores=True)
        elif own or is_dense:
            entering = product.operands[own[0]] if product else live[0]
            self._note_projection(entering, product.summed(own[0]) if product else [1], given)
            result = func(*args, **kwargs)
            # Talking heads pass their scores through a small linear layer.
            talks = flow.scores and not flow.mixes and entering.ndim > 3
            flow = flow if talks else _Flow(next(self._clock))
        else:
            with torch.set_grad_enabled(bool(flow.mixes) and self._removed is None):
                is_passed = flow.mixes and (name in GATES or _NORM.fullmatch(name))
                result = _straight(func, args, kwargs) if is_passed else func(*args, **kwargs)
        for _, output in tensors_in(args[0] if name == "setitem" else result):
            self._flows[output] = flow
        return result

    def note_output(self, name: str, call: int, _args: Any, output: Any) -> None:
        """An attention without a projection hands its heads to whatever called it."""
        for path, tensor in itertools.islice(floats_in(output).items(), 1):
            if mixes := self._without_residual(tensor):
                self._returned.setdefault(mixes, ((name, call, path), tensor))

    def result(self) -> list[Attention]:
        for mixes, (place, tensor) in self._returned.items():
            owner = self._mixes[min(mixes)].stack[-1]
            if not any(mixes & known for known in self._found) and place[:2] == owner.key:
                tries = (self._measured(mixes, [owner], place, tensor, x) for x in (-1, 1))
                self._found[mixes] = next((x for x in tries if x.place), Attention([owner.key]))
        known = {key for attention in self._found.values() for key in attention.modules}
        lost = dict.fromkeys(mix.stack[-1].key for mix in self._mixes)
        return [*self._found.values(), *(Attention([key]) for key in lost if key not in known)]

    def _mixed(self, result: Tensor, product: Product | None, flow: _Flow) -> Tensor:
        apart = [axis < result.ndim - 2 for axis in range(result.ndim)]
        if product:
            apart = [all(x in term for term in product.terms) for x in product.result]
        lengths = [n if own else 1 for n, own in zip(result.shape, apart, strict=True)]
        number, slices = len(self._mixes), torch.arange(math.prod(lengths)).view(lengths)
        leaf = result.detach().requires_grad_(self._removed is None)
        self._mixes.append(_Mix(leaf, slices, flow.oldest, list(self._stack)))
        with torch.enable_grad():
            result = leaf.clone()
        if self._removed and number in self._removed:
            result.masked_fill_(self._removed[number].to(result.device), 0)
        self._flows[result] = _Flow(flow.oldest, mixes=frozenset([number]))
        return result

    def _fused(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """PyTorch's own function, which states its heads and lays them side by side."""
        named, result = named_arguments(func, args, kwargs), func(*args, **kwargs)
        weight, now = named["out_proj_weight"], next(self._clock)
        heads = torch.arange(weight.shape[1]).view(named["num_heads"], -1).tolist()
        for holder in self._stack[-1:]:
            place, axis = _before_weight(holder, [weight]), result[0].ndim - 1
            self._found[frozenset([-now])] = Attention([holder.key], place, axis, heads)
        self._flows[result[0]] = _Flow(now)
        return result

    def _without_residual(self, tensor: Tensor) -> frozenset[int]:
        """The products in this tensor, unless something older than their operands is added in."""
        flow = self._flows.get(tensor)
        is_pure = flow and all(flow.oldest >= self._mixes[x].oldest for x in sorted(flow.mixes)[:1])
        return flow.mixes if is_pure and self._removed is None else frozenset()

    def _note_projection(self, entering: Tensor, axes: list[int], given: list[Tensor]) -> None:
        mixes = self._without_residual(entering)
        if not mixes or mixes in self._found or len(axes) != 1:
            return
        made = self._mixes[max(mixes)]
        shared = sum(x is y for x, y in zip(made.stack, self._stack, strict=False))
        if shared < len(made.stack) and entering.numel() < made.leaf.numel():
            return  # the heads have left their module, and were pooled
        axis, place = axes[0] - entering.ndim, None
        # The outermost module that takes the heads, since an adapter may lie beside the layer.
        for call in self._stack[shared:]:
            taken = call.args[0] if call.args and isinstance(call.args[0], Tensor) else None
            if taken is not None and taken in self._flows and taken.numel() == entering.numel():
                is_flattened = axis == -1 and taken.shape[-1] == entering.shape[-1]
                if taken.shape == entering.shape or is_flattened:
                    place, entering = (*call.key, INPUT), taken
                    break
        if place is None and given[0] is entering:
            place = _before_weight(made.stack[shared - 1], given[1:2])
        self._found[mixes] = self._measured(mixes, made.stack[shared - 1 :], place, entering, axis)

    def _measured(
        self,
        mixes: frozenset[int],
        calls: list[Call],
        place: Place | None,
        tensor: Tensor,
        axis: int,
    ) -> Attention:
        modules = [call.key for call in calls[::-1]]
        if place is None or not tensor.requires_grad:
            return Attention(modules)
        slices = defaultdict(list)  # by the channels that they feed
        for number in sorted(mixes):
            mix = self._mixes[number]
            channels = _channels_fed(mix.leaf, tensor, axis)
            width, fed = tensor.shape[axis], defaultdict(list)
            for pair in (mix.slices * width + channels)[channels >= 0].unique().tolist():
                fed[pair // width].append(pair % width)
            for one, own in fed.items():
                slices[tuple(own)].append((number, one))
        heads = sorted(slices)
        if sorted(itertools.chain(*heads)) != list(range(tensor.shape[axis])):
            return Attention(modules)
        last = {
            number: torch.isin(
                self._mixes[number].slices,
                torch.tensor([one for x, one in slices[heads[-1]] if x == number]),
            )
            for number, _ in slices[heads[-1]][-1:]
        }
        return Attention(modules, place, axis % tensor.ndim, [list(x) for x in heads], last)


def _straight(func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    """A norm's or a gate's values, with a gradient that leaves each channel to itself."""
    values, *rest = args
    result = func(values.detach().clone(), *rest, **kwargs)
    if not result.is_floating_point() or result.shape != values.shape:
        return result
    return result.detach() + (values - values.detach())


def _before_weight(holder: Call, weights: list[Tensor]) -> Place | None:
    """The place of what a function multiplies with this weight, where no module takes it."""
    named = holder.module.named_parameters()
    name = next((name for name, own in named if any(is_part_of(x, own) for x in weights)), None)
    return None if name is None else (*holder.key, UNPROJECTED + name)


def _channels_fed(leaf: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """The one channel of `tensor` that each entry of `leaf` reaches, or -1, bit by bit."""
    numbers = torch.arange(tensor.shape[axis]).view(-1, *[1] * (-1 - axis % -tensor.ndim))
    channels, is_clear = torch.zeros(leaf.shape, dtype=torch.long), torch.tensor(True)
    for bit in range(len(numbers).bit_length()):
        reached = []
        for value in (0, 1):
            chosen = (numbers >> bit & 1 == value).to(tensor).expand(tensor.shape)
            (found,) = torch.autograd.grad(tensor, leaf, chosen, True, materialize_grads=True)
            reached.append((found != 0).cpu())
        channels, is_clear = (
            channels | reached[1].long() << bit,
            is_clear & (reached[0] ^ reached[1]),
        )
    return channels.where(is_clear, -1)
