"""Backward rules: one scope in which some functions get another gradient than their own.

Calls are caught as functions, so it makes no difference whether the model wrote one as a module,
a function or in place. The forward pass is never changed.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featviz.network.modes import argument

_GATE = re.compile(
    r"relu6?|threshold|hardtanh|clamp(_min)?|clip|maximum|(hard)?sigmoid|tanh|softplus|[cg]?elu"
    r"|silu|mish|hardswish"
)
_RECTIFYING = {"mul", "imul", "rmul", "where", "max", "maximum", "fmax", "masked_fill", "setitem"}
_SUMS = ("add", "iadd", "radd")
STAIRS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}  # their gradient is zero

Gradient = Callable[[Tensor], Tensor]  # from the gradient of a gate's output to that of its input


@dataclass(frozen=True)
class Gate:
    """One call of an activation function, not yet made."""

    name: str
    inputs: Tensor
    ceiling: float | None  # where a ReLU levels off: 6 or infinity. None for other gates
    function: Callable[[Tensor], Tensor]

    def run(self) -> Tensor:
        return self.function(self.inputs)

    def run_with(self, gradient: Gradient) -> Tensor:
        return with_gradient(self.inputs, self.function, gradient)


@dataclass(frozen=True)
class Call:
    """One call of any other function whose first tensor depends on the input, not yet made."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any

    @property
    def is_in_place(self) -> bool:
        return self.name == "imul" or self.function.__name__ == f"{self.name}_"

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return argument(self.args, self.kwargs, index, name, default)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Rule:
    """Overrides some of these methods. As it stands, it changes nothing."""

    calls: ClassVar[frozenset[str]] = frozenset()  # the functions for `at_call`, no other rule's

    def at_call(self, call: Call) -> Any:
        return call.run()

    def at_gate(self, gate: Gate) -> Tensor:
        return gate.run()

    def before_sum(self, left: Tensor, right: Tensor) -> None:
        """Called with two tensors of one shape that both depend on the input."""


class BackwardRules(TorchFunctionMode):
    """Wrap a forward pass in this. A later rule sees each gate as the earlier ones have made it."""

    def __init__(self, *rules: Rule) -> None:
        super().__init__()
        self.rules, self._takers = rules, {name: rule for rule in rules for name in rule.calls}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if not (name in self._takers or _is_gate_or_sum(name)) or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        if not (args and (is_live(args[0]) or name == "einsum")):
            return func(*args, **kwargs)
        if name in self._takers:
            return self._takers[name].at_call(Call(name, func, args, kwargs))
        if name in _SUMS:
            other = argument(args, kwargs, 1, "other")
            for rule in self.rules if is_live(other) and other.shape == args[0].shape else ():
                rule.before_sum(args[0], other)
            return func(*args, **kwargs)
        ceiling = _ceiling(name, args, kwargs)
        gate = Gate(name, args[0], ceiling, lambda inputs: func(inputs, *args[1:], **kwargs))
        for rule in self.rules:
            gate = replace(gate, function=functools.partial(_under, rule, gate))
        return gate.run()


class Guided(Rule):
    """Guided backprop (Springenberg et al. 2015): no negative gradient passes a ReLU."""

    used = False  # whether a backward pass has gone through one

    def at_gate(self, gate: Gate) -> Tensor:
        if gate.ceiling is None:
            return gate.run()
        is_open = (gate.inputs > 0) & (gate.inputs < gate.ceiling)

        return gate.run_with(lambda arrived: self.without_negatives(arrived).where(is_open, 0))

    def without_negatives(self, arrived: Tensor) -> Tensor:
        self.used = True
        return arrived.clamp(min=0)


class HandWrittenRelus(TorchFunctionMode):
    """Guides the ReLUs that no name gives away, such as `x * (x > 0)` or a custom Function's.

    They are told by what they do: the result is an operand with its negative values at zero.
    """

    def __init__(self, rule: Guided) -> None:
        super().__init__()
        self.rule = rule
        self._waiting: list[Tensor] = []  # made in a Function, which gives them a gradient later

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled():
            self._guide_the_waiting()
        name = getattr(func, "__name__", "").strip("_")
        may_rectify = name in _RECTIFYING or not torch.is_grad_enabled()
        live = [x.detach().clone() for x in args if may_rectify and is_live(x)]
        result = func(*args, **(kwargs or {}))
        made = args[0] if name == "setitem" else result
        if isinstance(made, Tensor) and any(
            x.shape == made.shape and (x < 0).any() and torch.equal(made, x.clamp(min=0).to(made))
            for x in live
        ):
            self._waiting.append(made)
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._guide_the_waiting()

    def _guide_the_waiting(self) -> None:
        while self._waiting:
            if (made := self._waiting.pop()).requires_grad:
                made.register_hook(self.rule.without_negatives)


class StraightThrough(Rule):
    """Rounding passes the gradient on unchanged (Bengio et al. 2013)."""

    def at_gate(self, gate: Gate) -> Tensor:
        return gate.run_with(lambda arrived: arrived) if gate.name in STAIRS else gate.run()


def with_gradient(
    inputs: Tensor, function: Callable[[Tensor], Tensor], gradient: Gradient
) -> Tensor:
    """The function's own result, with this gradient in place of its own."""
    return _Ruled.apply(inputs, function, gradient)


def hooked(values: Tensor, gradient: Gradient) -> Tensor:
    """A view whose gradient is changed. Other uses of the same tensor keep their own."""
    if not is_live(values):
        return values
    own = values.view_as(values)
    own.register_hook(gradient)
    return own


class _Ruled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, function: Callable[[Tensor], Tensor], gradient: Gradient
    ) -> Tensor:
        ctx.gradient, result = gradient, function(inputs)
        if result is inputs:
            ctx.mark_dirty(inputs)
        return result

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(arrived[0]), None, None


def _under(rule: Rule, gate: Gate, inputs: Tensor) -> Tensor:
    return rule.at_gate(replace(gate, inputs=inputs))


@functools.cache
def _is_gate_or_sum(name: str) -> bool:
    return name in _SUMS or name in STAIRS or bool(_GATE.fullmatch(name))


def is_live(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _ceiling(name: str, args: Any, kwargs: Any) -> float | None:
    """A clamp to 0..1 is preprocessing, not a ReLU."""

    def pair(first: str, second: str) -> tuple[Any, ...]:
        values = argument(args, kwargs, 1, first), argument(args, kwargs, 2, second)
        return () if any(isinstance(value, Tensor) for value in values) else values

    bounds = pair("min_val", "max_val") if name == "hardtanh" else pair("min", "max")
    clamps = name in ("clamp", "clip", "clamp_min", "hardtanh")
    if name == "relu6" or (clamps and bounds == (0, 6)):
        return 6
    is_threshold = name == "threshold" and pair("threshold", "value") == (0, 0)
    return math.inf if name == "relu" or is_threshold or (clamps and bounds == (0, None)) else None
