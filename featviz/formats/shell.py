"""Commands that mean the same in sh, PowerShell and cmd.exe."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

_PLAIN = re.compile(r"[\w@+=:./-]+", re.ASCII)
_ACTIVE_IN_DOUBLE_QUOTES = re.compile(r'["$`!]|\\\\|\\$')


def command(words: Iterable[str]) -> str:
    """The command that runs featviz with these arguments."""
    return " ".join(["python -m featviz", *map(quoted, words)])


def quoted(word: str) -> str:
    """cmd.exe knows only double quotes. It passes single ones on, and featviz takes them off."""
    if _PLAIN.fullmatch(word):
        return word
    return shlex.quote(word) if _ACTIVE_IN_DOUBLE_QUOTES.search(word) else f'"{word}"'
