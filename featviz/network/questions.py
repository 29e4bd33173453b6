"""Questions about a model, gathered so that the user gets all of them in one message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from featviz.errors import FeatvizError

_asked: ContextVar[list[str] | None] = ContextVar("asked", default=None)


def ask(*lines: str) -> None:
    """Say what is unknown, and the text to type for each answer.

    Within `gathering` this returns, and the caller goes on with any of the answers, so that the
    other questions are found too. Nothing that is made after that reaches the user.
    """
    if (asked := _asked.get()) is None:
        raise FeatvizError(*lines)
    asked.append(str(FeatvizError(*lines)))


def are_open() -> bool:
    return bool(_asked.get())


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """At the end of the outermost of these, raise one error with all that was asked."""
    if _asked.get() is not None:
        yield
        return
    asked: list[str] = []
    token = _asked.set(asked)
    try:
        yield
    except FeatvizError as error:
        if not asked:
            raise
        asked.append(str(error))
    finally:
        _asked.reset(token)
    asked = list(dict.fromkeys(asked))
    if len(asked) == 1:
        raise FeatvizError(asked[0])
    if asked:
        listed = (f"{n}. {text}".replace("\n", "\n   ") for n, text in enumerate(asked, 1))
        raise FeatvizError(f"featviz has {len(asked)} questions about this model.", *listed)
