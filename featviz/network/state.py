"""Start every forward pass from the same state, whatever the model keeps from the last one."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from featviz.network.outputs import tensors_in

_PYTORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}
_CONTAINERS = (dict, list, collections.deque, types.SimpleNamespace)


class Forgetting:
    """Wrap each pass in `of(module)`. It serves one model and its copies."""

    def __init__(self) -> None:
        # The keys of the tensors that a pass changes in place, once a pass has shown them.
        self._overwritten: set[Any] | None = None

    @contextlib.contextmanager
    def of(self, module: nn.Module) -> Iterator[None]:
        """A container that has got a new tensor is put back whole, since a cache and its key
        belong together.
        """
        saved = [(holder, holder.copy()) for holder in _holders(module)]
        watched = self._watch(saved) if self._overwritten != set() else []
        try:
            yield
            if self._overwritten is None:
                self._overwritten = {key for key, x, _, version in watched if x._version != version}
        finally:
            for _, tensor, before, version in watched:
                if tensor._version != version:
                    tensor.data = before
            for holder, before in saved:
                if _has_new_tensors(holder, before):
                    holder.clear()
                    (holder.update if isinstance(holder, dict) else holder.extend)(before)

    def _watch(self, saved: list[tuple[Any, Any]]) -> list[tuple[Any, Tensor, Tensor, int]]:
        """Copies of all tensors for the first pass. Later ones get copies of what it overwrote."""
        watched = []
        for holder, before in saved:
            for key, tensor in _items(before):
                if type(tensor) is not Tensor or tensor.is_inference():
                    continue
                if self._overwritten is None:
                    watched.append((key, tensor, tensor.detach().clone(), tensor._version))
                elif key in self._overwritten:
                    holder[key] = tensor.detach().clone()
        return watched


def _holders(module: nn.Module) -> Iterator[Any]:
    """Each module's attributes and buffers, and the containers among those."""
    for part in module.modules():
        yield vars(part)
        for name, value in vars(part).items():
            if name not in _PYTORCHS_OWN and isinstance(value, _CONTAINERS):
                is_namespace = isinstance(value, types.SimpleNamespace)
                if is_namespace or type(value).__module__ in ("builtins", "collections"):
                    yield vars(value) if is_namespace else value


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _has_new_tensors(holder: Any, before: Any) -> bool:
    if not holder:
        return False
    old = dict(_items(before))
    new = [value for key, value in _items(holder) if old.get(key) is not value]
    return any(True for _ in tensors_in(new)) if new else False
