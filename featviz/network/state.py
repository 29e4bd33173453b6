"""Start every forward pass from the same state, whatever the model keeps from the last one."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from featviz.network.outputs import tensors_in

_PYTORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}
_CONTAINERS = {dict, list, types.SimpleNamespace}
_CONTAINERS |= {collections.deque, collections.defaultdict, collections.OrderedDict}


class Forgetting:
    """Wrap each pass in `of(module)`. It serves one model and its copies."""

    def __init__(self) -> None:
        # The keys of the tensors that a pass changes in place, once a pass has shown them.
        self._overwritten: set[Any] | None = None

    @contextlib.contextmanager
    def of(self, module: nn.Module) -> Iterator[None]:
        """A module that has kept a new tensor is put back whole, as a cache needs its key."""
        saved = [[(x, x.copy()) for x in _holders(part)] for part in module.modules()]
        every = itertools.chain.from_iterable(saved)
        watched = self._watch(every) if self._overwritten != set() else []
        try:
            yield
            if self._overwritten is None:
                self._overwritten = {key for key, x, _, version in watched if x._version != version}
        finally:
            for _, tensor, before, version in watched:
                if tensor._version != version:
                    tensor.data = before
            for holders in saved:
                for holder, before in holders if any(_has_new_tensors(*x) for x in holders) else ():
                    holder.clear()
                    (holder.update if isinstance(holder, dict) else holder.extend)(before)

    def _watch(self, saved: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Tensor, Tensor, int]]:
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


def _holders(part: nn.Module) -> Iterator[Any]:
    """A module's attributes and buffers, and the containers among those."""
    yield vars(part)
    for name, value in vars(part).items():
        if type(value) in _CONTAINERS and name not in _PYTORCHS_OWN:
            yield vars(value) if type(value) is types.SimpleNamespace else value


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _has_new_tensors(holder: Any, before: Any) -> bool:
    values = (x.values() if isinstance(x, dict) else x for x in (holder, before))
    if len(holder) == len(before) and all(map(operator.is_, *values)):
        return False
    old = dict(_items(before))
    new = [value for key, value in _items(holder) if old.get(key) is not value]
    return any(True for _ in tensors_in(new))
