"""Lasting changes to what layers put out, on a copy of the model and never on the user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import FeatvizError
from featviz.network.layer import Place
from featviz.network.outputs import INPUT, UNPROJECTED, floats_in, with_tensor

Change = Callable[[Tensor], object]  # changes a tensor in place


@dataclass(eq=False)
class Edit:
    """A hook that changes one tensor of one call of its module, in every forward pass."""

    place: Place
    calls: int  # how often a pass calls that module
    change: Change
    seen: int = 0

    def __call__(self, _module: nn.Module, args: Any, output: Any = None) -> Any:
        is_due, self.seen = self.seen % self.calls == self.place[1], self.seen + 1
        if not is_due:
            return None
        whole = args if self.place[2] == INPUT else output
        tensor = args[0] if self.place[2] == INPUT else floats_in(output)[self.place[2]]
        # To the probe and the backward rules, an edit is this one product and nothing more.
        edited = tensor * 1
        with torch._C.DisableTorchFunction():
            self.change(edited)
        return with_tensor(whole, tensor, edited)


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
    for edit in edits:
        part = parts[edit.place[0]]
        if edit.place[2] == UNPROJECTED:
            _edit_the_values(part, edit)
        elif edit.place[2] == INPUT:
            part.register_forward_pre_hook(edit)
        else:
            part.register_forward_hook(edit)
    restart = Restart(edits)
    if is_called_whole:
        module.register_forward_pre_hook(restart, prepend=True)
    return restart


@torch.no_grad()
def _edit_the_values(attention: Any, edit: Edit) -> None:
    """No hook reaches nn.MultiheadAttention's heads. A head whose values are zero gives zero."""
    if edit.calls > 1:
        raise FeatvizError(
            f"'{edit.place[0]}' is called {edit.calls} times with the same weights, so the head of "
            "one call can't be removed alone."
        )
    for name in ("in_proj_weight", "v_proj_weight", "in_proj_bias", "bias_v"):
        if (old := getattr(attention, name)) is not None:
            new = old.detach().clone()
            rows = (new.flatten() if name == "bias_v" else new)[-attention.embed_dim :]
            edit.change(rows.reshape(len(rows), -1).T[None])
            setattr(attention, name, nn.Parameter(new, old.requires_grad))
