"""Notes on standard output; warnings and errors on standard error; none through a progress bar."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from featviz.errors import FeatvizWarning, log

_HYDRAS_PREFACE = "Error executing job with overrides"
# Python puts a warning between its place in the code and that line of code.
_OWN_WARNING = re.compile(r"\A.*?: FeatvizWarning: (.*)\n  .*", re.DOTALL)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        encoding = stream.encoding or "utf-8"
        text = _OWN_WARNING.sub(r"warning: \1", record.getMessage()).rstrip("\n")
        tqdm.write(text.encode(encoding, "replace").decode(encoding), stream)
        stream.flush()


class _Stream:
    """Lets the work go on when its reader has gone, as `head` does, and drops Hydra's preface."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            if not text.startswith(_HYDRAS_PREFACE):
                self._stream.write(text)
                self._stream.flush()
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    out: Any = _Stream(sys.stdout)
    err: Any = _Stream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def connected(verbose: bool) -> Iterator[None]:
    """Show featviz's messages, and other libraries' if `verbose`. Each job needs its own."""
    root, console = logging.getLogger(), _Console()
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for logger in [root] if verbose else [log, logging.getLogger("py.warnings")]:
            logger.addHandler(console)
            undo.callback(logger.removeHandler, console)
        undo.callback(log.setLevel, log.level)
        undo.callback(root.setLevel, root.level)
        undo.callback(setattr, log, "propagate", log.propagate)
        undo.callback(logging.captureWarnings, False)
        log.setLevel(logging.DEBUG if verbose else logging.INFO)
        root.setLevel(logging.INFO if verbose else root.level)
        log.propagate = verbose
        log.disabled = logging.getLogger("py.warnings").disabled = False
        warnings.simplefilter("default", FeatvizWarning)
        warnings.filterwarnings("default" if verbose else "ignore", module="PIL")
        logging.captureWarnings(True)
        yield
