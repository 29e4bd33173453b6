"""The allocator, the threads and the batch size that suit this machine."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from featviz.network import Layer, Network
from featviz.network.devices.choice import free_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_MMAP_THRESHOLD = 32 << 20
_CPU_POSITIONS = 8 * 224 * 224  # a CPU gains nothing from more in one batch
_LARGEST_CPU_BATCH, _LARGEST_GPU_BATCH = 32, 256
_MOST_WRITERS = 16


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    """Stop glibc from returning each step's tensors to the system and faulting them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        # The old values can't be read. These are where glibc's own adjustment ends up.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


def respect_cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> None:
    """PyTorch starts a thread for each of the host's cores, however few a container may use."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                torch.set_num_threads(min(torch.get_num_threads(), math.ceil(quota / period)))


def writer_threads() -> int:
    """How many results to store at once: one for each core, and as many that wait for the disk."""
    return min(2 * (os.cpu_count() or 1), _MOST_WRITERS)


def batch_size(net: Network, last: Layer, space: tuple[int, ...], views: int) -> int:
    """How many pictures to optimize at once, when each is seen in `views` views of this size."""
    if not last.batched:
        return 1
    positions = math.prod(space) * views
    free = free_memory(net.weight.device)
    if free is None:
        return max(1, min(_LARGEST_CPU_BATCH, _CPU_POSITIONS // positions))
    names = list(net.probe.layers)
    kept = sum(math.prod(net.probe.layers[x].shape) for x in names[: names.index(last.base) + 1])
    # Every output is counted as kept for the backward pass, and a captured graph doubles that.
    needed = 2 * kept * net.weight.dtype.itemsize * positions / math.prod(net.shape[1:])
    return max(1, min(_LARGEST_GPU_BATCH, int(free / 2 / (needed + 256 * positions))))
