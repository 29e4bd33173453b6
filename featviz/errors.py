"""How featviz tells a user about a mistake, a doubt or a choice that it made."""

from __future__ import annotations

import contextlib
import difflib
import logging
import re
import signal
import warnings
from collections.abc import Iterable, Iterator, Sequence


class FeatvizError(Exception):
    """A user's mistake. The lines say what was wrong, what is valid, and what to do next."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n  ".join(line for line in lines if line))


class FeatvizWarning(UserWarning):
    """The run goes on, but its pictures may not be what the user expects."""


class Terminated(SystemExit):
    """The process got SIGTERM, and stops once its finished work is stored."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc"
    "|_alloc_failed|unable to find (an engine|a valid cudnn)"  # cuFFT, cuBLAS and cuDNN
    "|invalid buffer size",  # MPS
    re.IGNORECASE,
)
log = logging.getLogger("featviz")
BACKWARD = "the model's backward pass"  # a culprit for `running`


def warn(message: str) -> None:
    warnings.warn(message, FeatvizWarning, stacklevel=2)


class Notices:
    """Tells the user each thing only once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self.warnings: list[str] = []

    def __call__(self, message: str, *, warning: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            if warning:
                self.warnings.append(message)
            (warn if warning else log.info)(message)


def closest(word: str, choices: Iterable[str]) -> str:
    """An error line with the likeliest meant choices, or nothing."""
    spelled = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), spelled, n=4, cutoff=0.5)
    return f"Closest: {', '.join(spelled[match] for match in near)}" if near else ""


def brief(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def causes_of(error: BaseException | None) -> list[BaseException]:
    """The exception, and each one that led to it."""
    return [error, *causes_of(error.__cause__ or error.__context__)] if error else []


@contextlib.contextmanager
def running(culprit: str) -> Iterator[None]:
    """Wrap the user's own code in this, so that its exceptions can be told from featviz's."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("featviz_culprit", culprit)
        raise


def culprit_of(error: BaseException) -> str | None:
    """Whose code raised this, such as "the model". None means a fault of featviz's own."""
    return getattr(error, "featviz_culprit", None)


def out_of_memory(error: BaseException) -> bool:
    """Each allocator has its own words, and only CUDA's has an exception type."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
    )


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
