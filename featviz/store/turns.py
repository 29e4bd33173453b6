"""Jobs take turns at what they share: the gallery's pages, or a result of a whole run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from featviz.errors import log
from featviz.store.run import LEASE, LOCK

_QUIET_SECONDS, _MOST_SECONDS = 2, 600
_LEASE_SECONDS = 15  # a holder that hasn't renewed its lease for this long is dead


@contextlib.contextmanager
def turn(folder: Path, work: str, *, patient: bool = False) -> Iterator[None]:
    """Many clusters' file systems have no flock. There a lease, which a kill ends, stands in.

    Unless it is `patient`, a job that has waited very long goes on without its turn.
    """
    with contextlib.ExitStack() as held:
        for lock in (
            filelock.FileLock(folder / LOCK, fallback_to_soft=False),
            filelock.SoftFileLease(folder / LEASE, lease_duration=_LEASE_SECONDS),
        ):
            with contextlib.suppress(NotImplementedError, OSError):
                _wait_for(lock, held, work, -1 if patient else _MOST_SECONDS)
                break
        yield


def _wait_for(
    lock: filelock.BaseFileLock, held: contextlib.ExitStack, work: str, seconds: float
) -> None:
    try:
        held.enter_context(lock.acquire(_QUIET_SECONDS))
    except filelock.Timeout:
        log.info(f"waiting for another job that is {work}, and holds {lock.lock_file}")
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(lock.acquire(seconds))
