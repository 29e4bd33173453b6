"""Jobs take turns at the gallery, so that the last one to build has seen every other's results."""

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
def turn(out: Path) -> Iterator[None]:
    """Many clusters' file systems have no flock. There a lease, which a kill ends, stands in."""
    with contextlib.ExitStack() as held:
        for lock in (
            filelock.FileLock(out / LOCK, fallback_to_soft=False),
            filelock.SoftFileLease(out / LEASE, lease_duration=_LEASE_SECONDS),
        ):
            with contextlib.suppress(NotImplementedError, OSError):
                _wait_for(lock, held)
                break
        yield


def _wait_for(lock: filelock.BaseFileLock, held: contextlib.ExitStack) -> None:
    try:
        held.enter_context(lock.acquire(_QUIET_SECONDS))
    except filelock.Timeout:
        log.info(
            f"waiting for another job that is updating the gallery, and holds {lock.lock_file}"
        )
        with contextlib.suppress(filelock.Timeout):  # each page is written whole in any case
            held.enter_context(lock.acquire(_MOST_SECONDS))
