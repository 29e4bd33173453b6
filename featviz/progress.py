"""The progress bar."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

Advance = Callable[[float], object]  # is told how much more of the work is done
_FORMAT = "{desc}{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}, {remaining} left]"


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str) -> Iterator[Advance]:
    """Show a bar, and give the function that moves it. In a log file, it is redrawn rarely."""
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    with tqdm(
        total=total,
        unit=unit,
        bar_format=_FORMAT if total else None,
        mininterval=interval,
        maxinterval=2 * interval,
        miniters=0,
        smoothing=0.05,
        dynamic_ncols=True,
        disable=total == 0,
    ) as bar:
        yield lambda amount: bar.update(amount if total is None else min(amount, total - bar.n))
        if total and math.isclose(bar.n, total):  # the shares of many steps sum to just under it
            bar.update(total - bar.n)
