"""Bring tensors and operations to a device that they weren't written for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from featviz.errors import out_of_memory
from featviz.network.modes import argument


@contextlib.contextmanager
def standing_in(
    module: nn.Module, is_unfit: Callable[[Tensor], bool], convert: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Converted copies stand in for some of the module's tensors, which are not touched."""
    found = [place for place in _tensors_of(module) if is_unfit(place[2])]
    copies: dict[int, Tensor] = {}  # tied weights stay tied
    try:
        for table, name, tensor in found:
            if id(tensor) not in copies:
                copy = convert(tensor.detach())
                is_parameter = isinstance(tensor, nn.Parameter)
                copies[id(tensor)] = nn.Parameter(copy, False) if is_parameter else copy
            table[name] = copies[id(tensor)]
        yield
    finally:
        for table, name, tensor in found:
            table[name] = tensor


def placed(module: nn.Module, device: torch.device) -> contextlib.AbstractContextManager[None]:
    return standing_in(module, lambda x: x.device != device, lambda x: x.to(device))


def move(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)`, and the tensors that it keeps as plain attributes too."""
    for table, name, tensor in _tensors_of(module.to(device)):
        if tensor.device != device:
            table[name] = tensor.to(device)


def _tensors_of(module: nn.Module) -> list[tuple[Any, str, Tensor]]:
    tables: Any = (x for p in module.modules() for x in (p._parameters, p._buffers, vars(p)))
    return [
        (table, name, x) for table in tables for name, x in table.items() if isinstance(x, Tensor)
    ]


class StraysMoved(TorchFunctionMode):
    """Lets a user's function mix tensors of its own with those on `device`. Each is copied once."""

    _copies: ClassVar[Any] = WeakIdKeyDictionary()  # tensor -> the device and version, and its copy

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        if len(devices) > 1:
            args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _moved(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device or tensor.grad_fn is not None:
            return tensor.to(self.device)
        wanted = self.device, tensor.data_ptr(), tensor.is_inference() or tensor._version
        if self._copies.get(tensor, [None])[0] != wanted:
            self._copies[tensor] = wanted, tensor.detach().to(self.device)
        return self._copies[tensor][1]


class MissingKernelsOnHost(TorchDispatchMode):
    """Runs on the CPU what the device has no kernel for, as MPS has none for some gradients.

    PYTORCH_ENABLE_MPS_FALLBACK does the same, but only if it is set before torch is imported.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            # MPS also refuses some sizes, as of an adaptive pool, and then names itself.
            is_missing = isinstance(error, NotImplementedError) or "MPS" in str(error)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            device = next((x.device for x in tensors if x.device.type != "cpu"), None)
            if not is_missing or out_of_memory(error) or not device:
                raise
        copies = tree_map_only(Tensor, lambda x: x.cpu(), (args, kwargs or {}))
        result = func(*copies[0], **copies[1])
        changed: dict[int, Tensor] = {}
        for own, copy in zip(_written(func, args, kwargs), _written(func, *copies), strict=True):
            changed[id(copy)] = own.copy_(copy)
        return tree_map_only(
            Tensor, lambda x: changed[id(x)] if id(x) in changed else x.to(device), result
        )


def _written(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that this operation changes in place."""
    given = [
        argument(args, kwargs or {}, index, parameter.name)
        for index, parameter in enumerate(operation._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [x for x in tree_leaves(given) if isinstance(x, Tensor)]
