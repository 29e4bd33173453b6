"""A user's own model, from `path/file.py:Name` or `package.module:Name`."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from featviz.digest import digest
from featviz.errors import FeatvizError, brief, closest
from featviz.models.built import Built

_neighbours: dict[Path, list[str]] = {}  # a model's folder -> the modules imported from it


def build(spec: str, arguments: dict[str, Any]) -> Built:
    maker, files = find(spec)
    if not callable(maker):
        raise FeatvizError(f"'{spec}' is {type(maker).__name__}, not a class or a function.")
    module = maker if isinstance(maker, nn.Module) else maker(**arguments)
    if not isinstance(module, nn.Module):
        raise FeatvizError(f"'{spec}' returned {type(module).__name__}, not a torch.nn.Module.")
    name = spec.rpartition(":")[2]
    source = [name, sorted(digest(file) for file in files)]
    counts = _whole_number_arguments(maker)
    return Built(module, name, source, class_arguments=counts, users_own=True, code=files)


def _whole_number_arguments(maker: Any) -> list[str]:
    """Any of them may be the number of classes. Those that are named so come first."""
    declared = inspect.signature(maker).parameters.values()
    names = [x.name for x in declared if type(x.default) is int]
    if any(x.kind is x.VAR_KEYWORD for x in declared):
        names.append("num_classes")
    return [] if isinstance(maker, nn.Module) else sorted(names, key=lambda x: "class" not in x)


def find(spec: str) -> tuple[Any, list[Path]]:
    """The named object, and the user's source files behind it."""
    place, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    argv, sys.argv = sys.argv, [place]  # training scripts parse their arguments on import
    try:
        module, files = _from_file(Path(place)) if place.endswith(".py") else _from_package(place)
    except FeatvizError:
        raise
    except (Exception, SystemExit) as error:
        raise FeatvizError(
            f"'{place}' can't be imported ({brief(error)}).",
            "Code that should only run as a script belongs under if __name__ == '__main__'.",
        ) from error
    finally:
        sys.argv = argv
    try:
        return functools.reduce(getattr, name.split("."), module), files
    except AttributeError:
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", "") == module.__name__
        ]
        raise FeatvizError(
            f"'{place}' defines no '{name}'."
            if name
            else f"say which model of '{place}' to build.",
            closest(name, defined),
            f"Write {place}:Name. It defines: {', '.join(defined) or 'no class or function'}",
        ) from None


def _from_file(path: Path) -> tuple[ModuleType, list[Path]]:
    if not path.expanduser().is_file():
        raise FeatvizError(f"there is no file at '{path}'.")
    path = path.expanduser().resolve()
    # Two projects may each have a `layers.py`, and a file may have changed since its last load.
    for folder, names in _neighbours.items():
        for name in names:
            sys.modules.pop(name, None)
        if str(folder) in sys.path and folder != Path.cwd():
            sys.path.remove(str(folder))
    _neighbours.clear()
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    before = set(sys.modules)
    # A package of the file's folder, so that `from .blocks import X` works as well.
    package = ModuleType(f"_featviz_model_{digest(str(path.parent))}")
    package.__path__ = [str(path.parent)]
    module = ModuleType(f"{package.__name__}.{path.stem.replace('.', '_')}")
    module.__file__, module.__package__ = str(path), package.__name__
    sys.modules.update({package.__name__: package, module.__name__: module})
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        found = {name: _source_under(name, path.parent) for name in set(sys.modules) - before}
        _neighbours[path.parent] = [package.__name__, *(name for name in found if found[name])]
    return module, [file for file in found.values() if file]


def _from_package(name: str) -> tuple[ModuleType, list[Path]]:
    if os.getcwd() not in sys.path:  # `python -m` adds it, the `featviz` script doesn't
        sys.path.append(os.getcwd())
    module = importlib.import_module(name)
    used = {module} | {inspect.getmodule(value) for value in vars(module).values()}
    own = [m for m in used if m and m.__name__.split(".")[0] == name.split(".")[0]]
    return module, [Path(file) for m in own if (file := getattr(m, "__file__", None))]


def _source_under(name: str, folder: Path) -> Path | None:
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or name.split(".")[0] == "featviz":
        return None
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts[len(folder.parts) :])
    standard = name.split(".")[0] in sys.stdlib_module_names
    return path if path.is_relative_to(folder) and not (installed or standard) else None
