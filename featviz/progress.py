"""The progress bar."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

Advance = Callable[[float], object]  # is told how much more of the work is done
_FORMAT = "{desc}{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}, {remaining} left]"


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str) -> Iterator[Advance]:
    """Gives the function that moves a bar, which appears at its first call.

    So work that comes first can show a bar of its own. In a log file, a bar is redrawn rarely.
    """
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    options: dict[str, Any] = {"mininterval": interval, "maxinterval": 2 * interval, "miniters": 0}
    options |= {"bar_format": _FORMAT if total else None, "smoothing": 0.05, "dynamic_ncols": True}
    with contextlib.ExitStack() as shown:

        @functools.cache
        def bar() -> Any:
            return shown.enter_context(tqdm(total=total, unit=unit, disable=total == 0, **options))

        yield lambda amount: bar().update(amount if total is None else min(amount, total - bar().n))
        if total and math.isclose(bar().n, total):  # the shares of many steps sum to just under it
            bar().update(total - bar().n)
