"""Replay steps as CUDA graphs, since launching a kernel can take longer than running it.

This has never run on a GPU, so it is off unless FEATVIZ_FAST_PATHS=graphs is set.

A graph is bound to the memory that it was captured on. A later batch's step reuses it if it is
seen to run the same operations: its tensors are copied into that memory, and its state back out.

A graph must match plain steps as closely as those match each other. A capture that fails is
reported once, and not tried again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from featviz.errors import brief
from featviz.network import Network
from featviz.network.outputs import tensors_in

Repeat = Callable[[int], None]  # takes this many steps
_SPREADS_ALLOWED = 3  # the gradient of grid_sample isn't deterministic
_ROUNDING = 1e-3
_given_up: weakref.WeakSet[Network] = weakref.WeakSet()


class Capturable(Protocol):
    def __call__(self) -> None: ...
    def state(self) -> list[Tensor]: ...


def plainly(step: Callable[[], None]) -> Repeat:
    def repeat(count: int) -> None:
        for _ in range(count):
            step()

    return repeat


@dataclass
class Graphs:
    """The graphs of one form of unit, each captured once for all steps of its shape."""

    net: Network
    _captured: dict[str, tuple[Callable[[], None], list[UntypedStorage]]] = field(
        default_factory=dict
    )

    @property
    def used(self) -> bool:
        return bool(self._captured) and self.net not in _given_up

    def repeater(self, step: Capturable, restore: Callable[[], None]) -> Repeat:
        """A way to repeat this step: by a graph if one agrees. `restore` takes the trials back."""
        if self.net in _given_up:
            return plainly(step)
        try:
            key, own = _traced(step)
            if key not in self._captured:
                if _traced(step)[0] != key:
                    raise RuntimeError("the model doesn't run the same operations at each step")
                self._captured[key] = _checked_capture(step, restore), own
        except Exception as error:
            _given_up.add(self.net)
            self._captured.clear()
            self.net.say(f"steps run without CUDA graphs ({brief(error)}).", warning=True)
            return plainly(step)
        finally:
            restore()
        replay, bound = self._captured[key]
        pairs = [(x, y) for x, y in zip(bound, own, strict=True) if x.data_ptr() != y.data_ptr()]
        changing = {tensor.untyped_storage().data_ptr() for tensor in step.state()}

        def repeat(count: int) -> None:
            for there, here in pairs:
                there.copy_(here)
            plainly(replay)(count)
            for there, here in pairs:
                if here.data_ptr() in changing:
                    here.copy_(there)

        return repeat


def _traced(step: Capturable) -> tuple[str, list[UntypedStorage]]:
    """Take a step. Return its operations, and the memory that they read but didn't make."""
    with _Trace(step.state()[0].device) as trace:
        step()
    return repr(trace.operations), list(trace.inputs.values())


class _Trace(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operations: list[object] = []
        self.inputs: dict[int, UntypedStorage] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "profiler":
            self.operations.append((str(func), self._described([args, kwargs or {}])))
        result = func(*args, **(kwargs or {}))
        self._made.update(x.untyped_storage().data_ptr() for _, x in tensors_in(result))
        return result

    def _described(self, value: Any) -> object:
        if isinstance(value, list | tuple | dict):
            return list(map(self._described, value.items() if isinstance(value, dict) else value))
        if not isinstance(value, Tensor):
            return value
        if value.device != self.device:  # a graph freezes a number that comes from the host
            return value.tolist()
        storage = value.untyped_storage()
        if storage.data_ptr() not in self._made and storage.data_ptr() not in self.inputs:
            self.inputs[storage.data_ptr()] = storage
            self.operations.append(storage.nbytes())
        return value.shape, value.stride(), value.storage_offset(), value.dtype


def _checked_capture(step: Capturable, restore: Callable[[], None]) -> Callable[[], None]:
    """A replay that differs from plain steps by no more than they differ from each other."""

    def outcome(action: Callable[[], None], count: int = 2) -> Tensor:
        restore()
        plainly(action)(count)  # the second step shows a value that was frozen into the graph
        return step.state()[0].clone()

    start, wanted, again = outcome(step, 0), outcome(step), outcome(step)
    restore()
    replay = _capture(step)
    allowed = _SPREADS_ALLOWED * (again - wanted).norm() + _ROUNDING * (wanted - start).norm()
    if not (outcome(replay) - wanted).norm() <= allowed:
        raise RuntimeError("a replayed step differs from a plain one")
    return replay


def _capture(step: Callable[[], None]) -> Callable[[], None]:
    graph, usual, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(usual)
    try:
        torch.cuda.set_stream(side)
        step()  # libraries make their workspaces for each stream
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            step()
    finally:
        torch.cuda.set_stream(usual)  # torch.cuda.graph doesn't, when ending the capture fails
    usual.wait_stream(side)
    return graph.replay
