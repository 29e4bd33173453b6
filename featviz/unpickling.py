"""Read a checkpoint's file without running its code, or say truly why that can't be done."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from featviz.errors import FeatvizError, brief

# Training scripts keep data of these packages beside the weights. None of it is needed.
_BYSTANDERS = ("numpy", "pathlib", "argparse", "datetime", "omegaconf", "easydict", "typing")
_PLAIN_TYPES = re.compile(
    r"(builtins|__builtin__)\.(dict|list|int|long|float|str|bool|tuple|range|slice|frozenset)"
    r"|collections\.(defaultdict|deque)|types\.SimpleNamespace"
)
_MOST_STAND_INS = 200
_TRUST = "If you trust its source, add trust_pickle=true."
_RESAVE = "Otherwise ask for a state dict: torch.save(model.state_dict(), path)."


class _Inert:
    """Stands in for an object of a checkpoint, and does nothing with what it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def read_checkpoint(
    path: Path,
    trust_pickle: bool | None,
    module: nn.Module | None,
    bystanders: tuple[str, ...] = (),
) -> Any:
    """The file's contents. Without a `module`, a whole pickled model is expected.

    Objects of the packages in `bystanders` are passed over, like those of NumPy.
    `trust_pickle` is None for a file that the user has no way to trust, so that none is advised.
    """
    with path.open("rb") as file:
        head = file.read(64)
    _refuse_other_formats(path, head)
    try:
        if path.suffix.lower() == ".json":
            return _read_shards(path, trust_pickle, module)
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path)
        return _read_trusted(path, module) if trust_pickle else _read_safely(path, bystanders)
    except FeatvizError as error:
        if trust_pickle is None and "trust_pickle" in str(error):
            advice = "Save its tensors alone, as a dict with torch.save, or as safetensors."
            raise FeatvizError(str(error).splitlines()[0], advice) from error
        raise
    except Exception as error:
        raise _unreadable(path, error) from error


def _refuse_other_formats(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise FeatvizError(f"'{path}' is a Git LFS pointer, not the weights.", "Run: git lfs pull")
    if head.startswith(b"\x1f\x8b") and head[8:9] != b"{":
        raise FeatvizError(f"'{path}' is compressed with gzip.", "Unpack it first.")
    if any(name.endswith("/constants.pkl") for name in _members(path)):
        raise FeatvizError(
            f"'{path}' is a TorchScript archive, whose layers can't be hooked.",
            "Save its state dict, and load that into the model's Python class.",
        )


def _members(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []


def _read_shards(
    index: Path, trust_pickle: bool | None, module: nn.Module | None
) -> dict[str, Any]:
    names = sorted(set(json.loads(index.read_bytes()).get("weight_map", {}).values()))
    missing = [name for name in names if not (index.parent / name).is_file()]
    if missing or not names:
        raise FeatvizError(
            f"'{index}' needs the shard '{missing[0]}' beside it."
            if missing
            else f"'{index}' lists no shards of weights.",
            "Give the checkpoint itself, or the index of a sharded one with all its shards.",
        )
    shards = (read_checkpoint(index.parent / name, trust_pickle, module) for name in names)
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _read_safely(path: Path, bystanders: tuple[str, ...] = ()) -> Any:
    """PyTorch's own safe reader, with stand-ins for what is harmless, or isn't installed."""
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if not needed:
                raise _refusal(path, error, [name for _, name in stand_ins]) from error
            name, package = needed[1], needed[1].partition(".")[0]
            harmless = (
                package in _BYSTANDERS + bystanders
                or _PLAIN_TYPES.fullmatch(name)
                or _is_absent(package)
            )
            if not harmless or len(stand_ins) > _MOST_STAND_INS:
                raise FeatvizError(
                    f"'{path}' is a pickle that runs code when it is loaded (it needs {name}).",
                    _TRUST,
                    _RESAVE,
                ) from error
            stand_ins.append((_stand_in(name), name))


def _stand_in(name: str) -> type:
    """A class of its own for each name. The safe reader sets items only on true dictionaries."""
    if "dict" in name.rpartition(".")[2].lower() and "omegaconf" not in name:
        return type("Mapping", (), {"__new__": lambda *_: OrderedDict()})
    return type("Inert", (_Inert,), {})


def _is_absent(package: str) -> bool:
    known = package in sys.modules or package in ("__builtin__", "posix", "nt")
    return not known and importlib.util.find_spec(package) is None


def _refusal(path: Path, error: Exception, stood_in: list[str]) -> FeatvizError:
    """Why the safe reader stopped at something that isn't a class."""
    if absent := [x for x in (name.partition(".")[0] for name in stood_in) if _is_absent(x)]:
        return _needs_package(path, absent[0])
    pickles = [name for name in _members(path) if name.endswith("/data.pkl")]
    with (zipfile.Path(path, pickles[0]) if pickles else path).open("rb") as file:
        start = file.read(2)
    if start[:1] == pickle.PROTO and start[1:] > b"\2":
        cause = f"was saved with pickle protocol {start[1]}, which PyTorch can't read safely"
    elif pickles or stood_in:
        cause = "holds objects that PyTorch can't read safely"
    else:
        return _unreadable(path, error)
    return FeatvizError(f"'{path}' {cause}.", _TRUST, _RESAVE)


def _needs_package(path: Path, package: str) -> FeatvizError:
    return FeatvizError(
        f"'{path}' holds objects of the module '{package}', which isn't installed here.",
        "Install it or put its file beside the checkpoint, and add trust_pickle=true.",
        "Or save the weights alone where it is: torch.save(model.state_dict(), path).",
    )


def _unreadable(path: Path, error: Exception) -> FeatvizError:
    detail = "" if isinstance(error, pickle.UnpicklingError) else brief(error)
    if _members(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                return FeatvizError(f"'{path}' is intact, but PyTorch can't load it.", detail)
    return FeatvizError(
        f"'{path}' is truncated, damaged or not a checkpoint ({path.stat().st_size:,} bytes).",
        detail,
        "Copy or download it again.",
    )


def _read_trusted(path: Path, module: nn.Module | None) -> Any:
    """Unpickle it. If objects beside the weights can't be made here, they get stand-ins."""
    try:
        return _unpickle(path, module)
    except Exception as error:
        if module is not None:
            with contextlib.suppress(Exception):
                return _read_safely(path)
        if isinstance(error, ImportError):
            raise _needs_package(path, error.name or brief(error)) from error
        if isinstance(error, AttributeError):
            raise FeatvizError(
                f"'{path}' needs a class that can't be found ({brief(error)}).",
                f"Name its file: model=path/file.py:Name weights={path} trust_pickle=true"
                if module is None
                else "Define it where it was, or save the weights alone: model.state_dict().",
            ) from error
        raise


def _unpickle(path: Path, module: nn.Module | None) -> Any:
    """A model saved by its training script has its classes in `__main__`; lend them to it."""
    main, folder = vars(sys.modules["__main__"]), os.fspath(path.resolve().parent)
    lent = {type(part).__name__: type(part) for part in (module.modules() if module else ())}
    lent = {name: kind for name, kind in lent.items() if name not in main}
    main.update(lent)
    sys.path.append(folder)
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except RuntimeError as error:
        if "magic number" not in str(error):
            raise
        return pickle.loads(path.read_bytes())  # saved by pickle.dump, not by torch.save
    finally:
        sys.path.remove(folder)
        for name in lent:
            del main[name]
