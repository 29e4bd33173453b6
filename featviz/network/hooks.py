"""The forward hooks: the only ones in featviz, and never left behind."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Listener = Callable[[str, int, Any, Any], Any]


class Reached(BaseException):
    """Ends a pass at the last wanted layer. No `except Exception` in a model can swallow it."""


def hookable(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: part
        for name, part in module.named_modules()
        if name and not isinstance(part, torch.jit.ScriptModule)
    }


@contextlib.contextmanager
def listening(module: nn.Module, names: Iterable[str], listener: Listener) -> Iterator[None]:
    """Call `listener(name, call, args, output)` after each call of the named submodules.

    The output is live, and whatever the listener returns takes its place.
    """
    calls: Counter[str] = Counter()

    def hook(name: str, _part: nn.Module, args: Any, output: Any) -> Any:
        calls[name] += 1
        return listener(name, calls[name] - 1, args, output)

    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                part = module.get_submodule(name)
            except AttributeError:  # a dot within one module's own name
                part = hookable(module)[name]
            stack.enter_context(part.register_forward_hook(functools.partial(hook, name)))
        try:
            yield
        except Reached as reached:
            # From Python 3.12 its frames form a cycle, which would keep this whole pass alive.
            reached.__traceback__ = None


@dataclass(frozen=True, eq=False)
class Call:
    key: tuple[str, int]  # a module's name, and which call of it this is
    module: nn.Module
    args: tuple[Any, ...] = ()


@contextlib.contextmanager
def calls_under_way(module: nn.Module) -> Iterator[list[Call]]:
    """A list that holds, at each moment of a pass, the calls that have begun and not yet ended."""
    calls: Counter[str] = Counter()
    under_way = [Call(("", 0), module)]

    def begin(name: str, part: nn.Module, args: Any) -> None:
        under_way.append(Call((name, calls[name]), part, args))
        calls[name] += 1

    def end(*_: object) -> None:
        under_way.pop()

    with contextlib.ExitStack() as stack:
        for name, part in hookable(module).items():
            stack.enter_context(part.register_forward_pre_hook(functools.partial(begin, name)))
            stack.enter_context(part.register_forward_hook(end, always_call=True))
        yield under_way
