"""Digests by content. A dataclass counts by the fields that it compares."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def digest(*values: object, length: int = 12) -> str:
    """Hex digits for plain values, containers, dataclasses, tensors, files and functions."""
    hashed = hashlib.sha256()
    for part in _parts(values, frozenset()):
        hashed.update(part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part)
        hashed.update(b"\0")
    return hashed.hexdigest()[:length]


def _parts(value: Any, open_ids: frozenset[int]) -> Iterator[str | bytes]:
    if id(value) in open_ids:
        return
    open_ids |= {id(value)}
    if isinstance(value, Path):
        yield value.read_bytes()
    elif isinstance(value, bytes):
        yield value
    elif hasattr(type(value), "detach"):
        yield from _tensor_parts(value)
    elif hasattr(type(value), "tobytes"):
        yield value.tobytes()
    elif (children := _children(value)) is not None:
        yield f"[{len(children)}"
        for child in children:
            yield from _parts(child, open_ids)
    else:
        yield re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _tensor_parts(tensor: Any) -> Iterator[str | bytes]:
    import torch

    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    yield f"{tensor.dtype}{tuple(tensor.shape)}"
    yield tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _children(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.isfunction(value):
        return _function_children(value)
    if hasattr(type(value), "state_dict"):
        return [repr(value), value.state_dict()]
    if callable(value) and inspect.isfunction(type(value).__call__) and hasattr(value, "__dict__"):
        return [type(value).__call__, vars(value)]
    return None


def _function_children(function: Any) -> list[Any]:
    """A function's code and the values that it reads, but not the libraries that it calls."""
    used = inspect.getclosurevars(function)
    own = {
        name: value
        for name, value in used.globals.items()
        if not inspect.ismodule(value)
        and not (inspect.isfunction(value) and value.__module__ != function.__module__)
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used.nonlocals, own]
