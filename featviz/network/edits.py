"""Lasting changes to what layers put out, on a copy of the model and never on the user's own."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from featviz.network.layer import Place
from featviz.network.modes import BeforeWeight
from featviz.network.outputs import INPUT, UNPROJECTED, floats_in, with_tensor

Change = Callable[[Tensor], object]  # changes a tensor in place


@dataclass(eq=False)
class Edit:
    """A hook that changes one tensor of one call of its module, in every forward pass."""

    is_suspended: ClassVar[bool] = False

    place: Place
    calls: int  # how often a pass calls that module
    change: Change
    seen: int = 0

    def __call__(self, _module: nn.Module, args: Any, output: Any = None) -> Any:
        if not self.is_due():
            return None
        whole = args if self.place[2] == INPUT else output
        tensor = args[0] if self.place[2] == INPUT else floats_in(output)[self.place[2]]
        return with_tensor(whole, tensor, self.edited(tensor))

    def is_due(self) -> bool:
        """Ask once at each call of the module."""
        is_due, self.seen = self.seen % self.calls == self.place[1], self.seen + 1
        return is_due and not self.is_suspended

    def edited(self, tensor: Tensor) -> Tensor:
        # To the probe and the backward rules, an edit is this one product and nothing more.
        edited = tensor * 1
        with torch._C.DisableTorchFunction():
            self.change(edited)
        return edited


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Within this, edited models run as they did before, so that their build can be measured."""
    before, Edit.is_suspended = Edit.is_suspended, True
    try:
        yield
    finally:
        Edit.is_suspended = before


@dataclass(frozen=True, eq=False)
class Restart:
    """Call it as a pass starts, since the last one may have stopped between two calls."""

    edits: Sequence[Edit] = ()

    def __call__(self, *_: object) -> None:
        for edit in self.edits:
            edit.seen = 0


def install(module: nn.Module, edits: Sequence[Edit], *, is_called_whole: bool) -> Restart:
    """Put these edits on a copy of a model, in place of any that it had."""
    parts = dict(module.named_modules())
    for hooks in (
        x for part in parts.values() for x in (part._forward_hooks, part._forward_pre_hooks)
    ):
        for key in [key for key, hook in hooks.items() if isinstance(hook, Edit | Restart)]:
            del hooks[key]
    for part in parts.values():
        while getattr(vars(part).get("forward"), "func", None) is _edited_within:
            part.forward = vars(part)["forward"].args[1]
    for edit in edits:
        part = parts[edit.place[0]]
        if edit.place[2].startswith(UNPROJECTED):
            own = vars(part).get("forward") or functools.partial(type(part).forward, part)
            part.forward = functools.partial(_edited_within, part, own, edit)
            part.register_forward_pre_hook(Restart())  # any hook turns PyTorch's fused layer off
        elif edit.place[2] == INPUT:
            part.register_forward_pre_hook(edit)
        else:
            part.register_forward_hook(edit)
    restart = Restart(edits)
    if is_called_whole:
        module.register_forward_pre_hook(restart, prepend=True)
    return restart


def _edited_within(
    part: nn.Module, forward: Callable[..., Any], edit: Edit, /, *args: Any, **kwargs: Any
) -> Any:
    """No hook reaches a tensor that a module hands straight to a function."""
    if not edit.is_due():
        return forward(*args, **kwargs)
    with BeforeWeight(weight_at(part, edit.place), edit.edited):
        return forward(*args, **kwargs)


def weight_at(part: nn.Module, place: Place) -> Tensor:
    return operator.attrgetter(place[2].removeprefix(UNPROJECTED))(part)
