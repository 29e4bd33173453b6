"""The files in a folder of photos, each once, and under the name of its real folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from featviz.errors import FeatvizError

Location = str | os.PathLike[str]
Skip = Callable[[Path], bool]  # whether to pass over a file or a whole folder
# What Synology, macOS, Windows and Linux leave in people's folders, beside the names with a dot.
_SYSTEMS_OWN = {"@eaDir", "#recycle", "#snapshot", "__MACOSX", "__pycache__", "lost+found"}
_SYSTEMS_OWN |= {"$RECYCLE.BIN", "System Volume Information"}


class File(NamedTuple):
    name: str
    path: str
    label: str | None = None
    fault: str | None = None  # why it isn't read, if that is known without opening it


def is_hidden(folder: str) -> bool:
    return folder.startswith(".") or folder in _SYSTEMS_OWN


def walk(source: Location, skip: Skip) -> Iterator[File]:
    """Every file in or under `source`, in a fixed order. Its first folder is its label."""
    root = Path(source).expanduser()
    if not os.path.exists(root):
        raise FeatvizError(f"images: there is no file or folder at '{source}'.")
    real_root, linked = Path(os.path.realpath(root)), dict[Path, str]()

    def other_name(path: Path, name: str) -> str | None:
        """The name under which what this link leads to is read."""
        real = Path(os.path.realpath(path))
        if real.is_relative_to(real_root):
            inside = real.relative_to(real_root)
            if not any(map(is_hidden, inside.parts)):  # git-annex keeps the real files hidden
                return inside.as_posix()
        first = linked.setdefault(real, name)
        return "." if real_root.is_relative_to(real) else first if first != name else None

    def under(path: Path, name: str) -> Iterator[File]:
        shown = (name or path.name).encode(errors="replace").decode()
        label, fault, children = shown.partition("/")[0] if "/" in name else None, None, None
        if name and os.path.islink(path) and os.path.exists(path):
            other = other_name(path, name)
            fault = other and f"a link to '{other}', which is read under that name alone"
        if not fault and os.path.isdir(path):
            fault = "a folder that can't be opened"
            with contextlib.suppress(OSError):
                children = sorted(os.listdir(path))
        if children is None:
            yield File(shown, os.fspath(path), None if fault else label, fault)
        for child in children or ():
            if not (is_hidden(child) and os.path.isdir(path / child)) and not skip(path / child):
                yield from under(path / child, f"{name}/{child}" if name else child)

    return under(root, "")
