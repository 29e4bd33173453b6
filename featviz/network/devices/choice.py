"""The one place where a device and a precision are chosen.

`auto` tries one kernel on each device, so a full card gives way to the next. A unit that overflows
float16 is drawn again in float32.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from featviz.errors import FeatvizError, brief, out_of_memory, warn
from featviz.network.devices.placement import MissingKernelsOnHost

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items()} | {torch.float64: "fp64"}
_OTHER_BUILD = "Install a build of PyTorch that supports the GPU, or set device=cpu."


def choose_device(wanted: str | torch.device) -> torch.device:
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    try:
        device = torch.device(present[0] if wanted == "auto" else wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in counts:
        raise FeatvizError(
            f"unknown device {wanted!r}.", "Choose from: auto, cpu, cuda, cuda:N, mps"
        )
    if (device.index or 0) >= counts[device.type]:
        raise FeatvizError(
            f"device={wanted} was asked for, but PyTorch finds no such GPU on this machine.",
            _why_no_cuda(),
            f"Use device=auto, or one of: {', '.join(present)}",
        )
    choices = [device]
    if device.type != "cpu" and device.index is None:
        first = torch.cuda.current_device() if device.type == "cuda" else 0
        indices = sorted(range(counts[device.type]), key=lambda index: index != first)
        choices = [torch.device(device.type, index) for index in indices]
    faults = []
    for device in choices:
        if (fault := _fault(device)) is None:
            if wanted == "auto" and is_host(device) and (why := _why_no_cuda()):
                warn(f"running on the CPU. {why} {_OTHER_BUILD}")
            return device
        faults.append(fault)
    if wanted != "auto":
        raise FeatvizError(*faults[0])
    warn(" ".join(["running on the CPU.", *faults[0]]))
    return torch.device("cpu")


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Reduced precision only where the hardware computes in it; emulation is slower."""
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    native = device.type == "cpu" and any(getattr(torch.cpu, check, bool)() for check in checks)
    return torch.bfloat16 if native else torch.float32


def is_host(device: torch.device) -> bool:
    """Whether reading a value from this device costs no wait."""
    return device.type == "cpu"


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def free_memory(device: torch.device) -> int | None:
    """In bytes, for a device with memory of its own."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def share_gpus(job: int) -> str:
    """The device for one of several jobs that run side by side on this machine."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return f"cuda:{job % count}" if count else "auto"


@contextlib.contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Compute on this device, in true float32, and leave PyTorch's settings as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_true_float32())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type == "mps":
            stack.enter_context(MissingKernelsOnHost())
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(0)
        yield


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    """Switch off TF32, whose 10 bits would fail the checks that float32 values must pass."""
    cudnn = torch.backends.cudnn
    # PyTorch 2.9 added a switch for each operation. The older two set them all, but can't be read
    # once a program has set the newer ones apart.
    owners: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    owners += [getattr(cudnn, name, None) for name in ("conv", "rnn")]
    newer = [owner for owner in owners if hasattr(cudnn, "conv")]
    with contextlib.ExitStack() as stack:
        for owner in newer:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for owner in newer:
            owner.fp32_precision = "ieee"
        yield


def _fault(device: torch.device) -> tuple[str, str] | None:
    """Why it can't compute, and what to do. PyTorch lists cards that it has no kernels for."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if out_of_memory(error):
            return f"The memory of {device} is full.", "Stop what is using it, or set device=cpu."
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        fault = f"PyTorch {torch.__version__} can't run on this GPU, {name} ({brief(error)})."
        return fault, _OTHER_BUILD
    return None


def _why_no_cuda() -> str:
    """A line for a machine that has NVIDIA's driver, while PyTorch was built without CUDA."""
    if torch.backends.cuda.is_built() or not shutil.which("nvidia-smi"):
        return ""
    return f"This machine has NVIDIA's driver, but PyTorch {torch.__version__} is a CPU-only build."
