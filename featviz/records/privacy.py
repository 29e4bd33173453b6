"""What a gallery, which people publish, may say of the command and the computer that made it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

SOME_FOLDER, SOME_TEXT = "/PATH/TO", "FILL_IN"  # they stand for what the reader must fill in
_NAMES = ("layer", "channel", "only", "text", "name", "label")  # never paths, whatever they hold
_SHORTEST_SECRET = 4  # a shorter one is replaced only where it is a word of its own
_VARIABLE = re.compile(r"\$\{oc\.env:\w+\}")
_LOCATION = re.compile(r"(hf:|timm:local-dir:|)(.*?)(:[^/\\]*|)", re.DOTALL)
_FILE_IN_A_SUM = re.compile(
    r"""((?:(?:direction|feature|custom)\([^,()]*|concept\([^()]*),[\s'"]*)([^,()'"]*)"""
)
_PATH_IN_A_MESSAGE = re.compile(r"""(?<![\w}])(~|\.\.|[A-Za-z]:)?[/\\][^\s'"][^'"\n,()]*""")

_stand_ins: ContextVar[Mapping[str, str] | None] = ContextVar("stand_ins", default=None)


@contextlib.contextmanager
def hiding(stand_ins: Mapping[str, str]) -> Iterator[None]:
    """Within this, each of these texts is published as its stand-in."""
    token = _stand_ins.set(stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)


def publishable(key: str, value: Any, in_code: Callable[[str], bool] = lambda _: False) -> Any:
    """What may be written of a setting. All that comes from a command must pass through here.

    A value from the environment becomes its `${oc.env:NAME}` again. A path is relative to the
    working folder, or else is masked, its last name too. Text in `model_args` may be a key or a
    client's name, so it is masked unless it names a file here or stands `in_code` of the model.
    The key `message` is for prose, such as an exception's, that may have any of those in it.
    """
    if isinstance(value, Mapping):
        return {name: publishable(f"{key}.{name}", x, in_code) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [publishable("label" if key == "labels" else key, x, in_code) for x in value]
    is_argument = key.startswith("model_args") and not key.endswith("._target_")
    if not isinstance(value, str | os.PathLike):
        if is_argument and _VARIABLE.fullmatch(typed := _unresolved(str(value))):
            return f"${{oc.decode:{typed}}}"
        is_plain = value is None or isinstance(value, int | float)
        return SOME_TEXT if is_argument and not is_plain else value
    text = os.fspath(value)
    if key == "message":
        return _PATH_IN_A_MESSAGE.sub(f"{SOME_FOLDER}/file", _hidden(text, _stand_ins.get() or {}))
    if key in _NAMES or _VARIABLE.fullmatch(_unresolved(text)):
        return _unresolved(text)
    if key in ("objective", "towards", "remove"):
        return _unresolved(_FILE_IN_A_SUM.sub(lambda x: x[1] + _location("file", x[2]), text))
    if is_argument and not os.path.exists(os.path.expanduser(text)):
        return text if in_code(text) and _location(key, text) == text else SOME_TEXT
    return _location(key, text)


def _location(key: str, text: str) -> str:
    """Text that may be a path, with a hub's prefix before it or a name in the file after it."""
    parts = _LOCATION.fullmatch(text)
    assert parts is not None
    before, typed, after = ("", text, "") if os.path.exists(text) else parts.groups()
    path = Path(os.path.expanduser(typed))
    if not (path.anchor or ".." in path.parts):
        return _unresolved(text)
    here = Path.cwd()
    is_above_homes = here == here.parent or here in Path.home().parents
    for whole in () if is_above_homes else (Path(os.path.abspath(path)), path.resolve()):
        if whole.is_relative_to(here):
            relative = before + whole.relative_to(here).as_posix() + after
            return _unresolved(text if _VARIABLE.match(_unresolved(typed)) else relative)
    suffix = path.suffix if path.is_file() and re.fullmatch(r"\.[a-z]{1,11}", path.suffix) else ""
    return f"{before}{SOME_FOLDER}/{key.rpartition('.')[2]}{suffix}{_unresolved(after)}"


def _unresolved(text: str) -> str:
    return _hidden(text, {k: x for k, x in (_stand_ins.get() or {}).items() if x != SOME_TEXT})


def _hidden(text: str, stand_ins: Mapping[str, str]) -> str:
    forms = [
        re.escape(secret) if len(secret) >= _SHORTEST_SECRET else rf"\b{re.escape(secret)}\b"
        for secret in sorted(filter(None, stand_ins), key=len, reverse=True)
    ]
    return re.sub("|".join(forms), lambda found: stand_ins[found[0]], text) if forms else text
