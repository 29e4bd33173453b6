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
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from featviz.errors import FeatvizError, brief
from featviz.formats.text_files import read_text

# Training scripts keep data of these packages beside the weights. None of it is needed.
_BYSTANDERS = ("numpy", "pathlib", "omegaconf", "typing", "pandas", "copyreg", "copy_reg")
_PLAIN_DATA = re.compile(
    r"(builtins|__builtin__)\.(dict|list|int|long|float|str|unicode|bool|bytes|tuple|range|xrange"
    r"|slice|frozenset|object)|(collections|datetime|array)\.\w+|functools\.partial"
    r"|(?!torch\.nn\.|subprocess\.)[\w.]+\._?[A-Z]\w*"  # a class, other than a model's
)
# What PyTorch's safe reader knows, for files from before 1.6, in which it can't list the rest.
_PYTORCHS = re.compile(
    r"torch\.(_utils\._rebuild\w+|\w+|nn\.parameter\.Parameter|_tensor\.\w+|serialization\.\w+)"
    r"|collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(set|bytearray|complex)"
)
_PICKLES_IN_AN_OLD_FILE = 4  # three of them are its header
_TRUST = "If you trust its source, add trust_pickle=true."
_RESAVE = "Otherwise ask for a state dict: torch.save(model.state_dict(), path)."


class StandIn:
    """Stands in for an object of a checkpoint. It keeps its attributes, and does nothing else."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def read_checkpoint(path: Path, trust_pickle: bool | None, module: nn.Module | None) -> Any:
    """The file's contents. Without a `module`, a whole pickled model is expected.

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
        return _read_trusted(path, module) if trust_pickle else _read_safely(path)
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
    names = sorted(set(json.loads(read_text(index)).get("weight_map", {}).values()))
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


def _read_safely(path: Path) -> Any:
    """PyTorch's own safe reader, with stand-ins for what is plain data, or isn't installed."""
    kinds = _kinds_of_objects(path)
    with _open_pickle(path) as file:
        is_newer = file.read(2) > pickle.PROTO + b"\2"
    if _members(path) and not is_newer:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    else:
        names = [name for name in kinds if not _PYTORCHS.fullmatch(name)]
    for name in sorted(names):
        package = name.partition(".")[0]
        if not (package in _BYSTANDERS or _PLAIN_DATA.fullmatch(name) or _is_absent(package)):
            raise FeatvizError(
                f"'{path}' is a pickle that runs code when it is loaded (it needs {name}).",
                _TRUST,
                _RESAVE,
            )
    stand_ins: list[Any] = [(_stand_in(kinds.get(name)), name) for name in names]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _refusal(path, error, names) from error


def _kinds_of_objects(path: Path) -> dict[str, type | None]:
    """Each name in the pickle, with `dict` or `list` where its objects are filled like those.

    It is a dry run, in which every name stands for a class that does nothing.
    """
    kinds: dict[str, type | None] = {}

    class DryRun(pickle.Unpickler):
        def persistent_load(self, _: object) -> None:
            return None

        def find_class(self, module: str, name: str) -> type:
            module, name = NAME_MAPPING.get(
                (module, name), (IMPORT_MAPPING.get(module, module), name)
            )
            kinds.setdefault(full := f"{module}.{name}", None)
            uses = {"__setitem__": dict, "append": list, "extend": list}
            notes = {use: lambda *_, x=x: kinds.update({full: x}) for use, x in uses.items()}
            return type("Dry", (StandIn,), notes | {"__setstate__": lambda *_: None})

    with _open_pickle(path) as file:
        for _ in range(1 if _members(path) else _PICKLES_IN_AN_OLD_FILE):
            try:
                DryRun(file, encoding="latin1").load()
            except (pickle.UnpicklingError, EOFError, ValueError, TypeError):
                break  # the real run says what is wrong
    return kinds


def _open_pickle(path: Path) -> Any:
    pickles = [name for name in _members(path) if name.endswith("/data.pkl")]
    return (zipfile.Path(path, pickles[0]) if pickles else path).open("rb")


def _stand_in(kind: type | None) -> type:
    """A class of its own for each name. The safe reader fills only true dictionaries and lists."""
    if kind is None:
        return type("StandIn", (StandIn,), {})
    return type("Filled", (), {"__new__": lambda *_: OrderedDict() if kind is dict else []})


def _is_absent(package: str) -> bool:
    known = package in sys.modules or package in ("__builtin__", "posix", "nt")
    return not known and importlib.util.find_spec(package) is None


def _refusal(path: Path, error: Exception, stood_in: list[str]) -> FeatvizError:
    """Why the safe reader stopped at something that isn't a class."""
    if absent := [x for x in (name.partition(".")[0] for name in stood_in) if _is_absent(x)]:
        return _needs_package(path, absent[0])
    with _open_pickle(path) as file:
        start = file.read(2)
    if start[:1] == pickle.PROTO and start[1:] > b"\2":
        cause = f"was saved with pickle protocol {start[1]}, which PyTorch can't read safely"
    elif _members(path) or stood_in:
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
