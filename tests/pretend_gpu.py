"""A pretend GPU. Its tensors claim the `meta` device, and keep real values on the CPU.

Like CUDA, it refuses to mix devices. It counts operations, the bytes they move, and each place
where the host would wait for it. Its graphs replay on the memory they were recorded on.
Its memory may be small: then a convolution of too many pictures fails.
"""

import contextlib
import importlib
import math
import sys
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from featviz.accelerate import graphs
from featviz.cli.settings import BUILDERS
from featviz.network.devices import choice as devices
from featviz.network.devices.placement import MissingKernelsOnHost
from featviz.optimize.step import Step

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
_READS_BACK = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "allclose")
_TAKES_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "resize")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        geometry = local.shape, local.stride(), local.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *geometry, dtype=local.dtype, device=DEVICE)
        torch._C._set_conj(remote, local.is_conj())
        torch._C._set_neg(remote, local.is_neg())
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return PretendGpu.active.run(op, args, kwargs or {})

    def untyped_storage(self):
        return self.local.untyped_storage()

    def data_ptr(self):
        return self.local.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __getitem__(self, index):
        return super().__getitem__(_listless(index))


def _listless(index):
    """torch would make a list into a true meta tensor, which has no values."""
    if isinstance(index, tuple):
        return tuple(map(_listless, index))
    return torch.tensor(index) if isinstance(index, list) else index


class _MadeOnHost(TorchFunctionMode):
    """torch.tensor fills its result below the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": CPU}).to(DEVICE)
        return func(*args, **kwargs)


@dataclass
class Cost:
    """Of one step. `made` refers weakly to every tensor that the step made on the device."""

    rescuing: bool = False
    operations: int = 0
    bytes: int = 0
    waits: list = field(default_factory=list)
    made: list = field(default_factory=list)


class PretendGpu(TorchDispatchMode):
    active, is_mps = None, False

    def __init__(self, room, backward_room):
        super().__init__()
        self.rooms = {"convolution": room, "convolution_backward": backward_room}
        self.overflows = 0
        self.steps, self.outside = [], Cost()
        self.cost = self.outside
        self.lacks, self.tape, self.captures, self.replays = (), None, 0, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would be paid at each operation

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        target = kwargs.get("device")
        tensors = _tensors([*args, *kwargs.values()])
        remote = [x for x in tensors if isinstance(x, Remote)]
        if not remote and target != DEVICE:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in self.lacks:
            raise NotImplementedError(f"{op} has no kernel on the pretend GPU")
        if name in self.rooms and len(args[0]) > self.rooms[name]:
            self.overflows += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if self.is_mps:
            _refuse_as_mps(name, args, kwargs, remote, target)
        stays = isinstance(args[0], Remote) if name == "copy_" else target in (None, DEVICE)
        self._check_devices(name, tensors, stays)

        args = _mapped(args, _local)
        kwargs = {key: CPU if key == "device" else _mapped(x, _local) for key, x in kwargs.items()}
        result = _computed(op, args, kwargs)
        outputs = _tensors([result])
        if not op.is_view and not name.startswith(_FREE):
            read = [] if name.endswith("_like") or name.startswith("new_") else remote
            self.cost.operations += 1
            self.cost.bytes += sum(map(_bytes, [*read, *outputs]))
            if self.tape is not None:
                self.tape.append((op, args, kwargs, outputs))
        if torch.Tag.inplace_view in op.tags:
            with torch._C._DisableTorchDispatch():
                remote[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        changed = {id(x.local): x for x in remote if op._schema.is_mutable}

        def wrapped(local):
            if id(local) in changed:
                return changed[id(local)]
            self.cost.made.append(weakref.ref(local))
            return Remote(local)

        return _mapped(result, wrapped) if stays else result

    def _check_devices(self, name, tensors, stays):
        strays = [x for x in tensors if not isinstance(x, Remote) and x.ndim]
        is_copy = name in ("_to_copy", "copy_")
        is_indexed = name in _TAKES_HOST_INDICES and isinstance(tensors[0], Remote)
        if strays and not (is_copy or is_indexed) and len(strays) < len(tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        masked = is_indexed and any(x.dtype == torch.bool for x in tensors[1:])
        crosses = (is_copy and not stays) or ((is_copy or is_indexed) and strays)
        if name in _READS_BACK or masked or crosses:
            self.cost.waits.append(f"{name} at {_caller()}")
            if self.tape is not None:
                raise RuntimeError("operation not permitted when stream is capturing")

    def capture(self, step):
        """Stands in for the capture of a CUDA graph."""
        tape = self.tape = []
        try:
            step()
        finally:
            self.tape = None
        self.captures += 1

        @torch.no_grad()
        def replay():
            self.replays += 1
            for op, args, kwargs, outputs in tape:
                fresh = _tensors([_computed(op, args, kwargs)])
                for old, new in zip(outputs, fresh, strict=True):
                    old.copy_(new)

        return replay


def _refuse_as_mps(name, args, kwargs, remote, target):
    if name.startswith("_adaptive_avg_pool") and remote:
        lengths = args[1].shape[-2:] if "backward" in name else args[1]
        if any(
            max(pair) % min(pair) for pair in zip(args[0].shape[::-1], lengths[::-1], strict=False)
        ):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
    dtype = kwargs.get("dtype") or (target == DEVICE and getattr(args[0], "dtype", None))
    if dtype == torch.float64 and target in (None, DEVICE):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")


def _computed(op, args, kwargs):
    """Convolutions of 16 bits sum in 32, as on a GPU. Most CPUs take far longer for them in 16."""
    if op.overloadpacket.__name__.startswith("convolution") and args[0].element_size() == 2:
        result = op(*_mapped(args, torch.Tensor.float), **kwargs)
        return _mapped(result, lambda x: x.to(args[0].dtype))
    return op(*args, **kwargs)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _mapped(value, change):
    """Like torch's tree_map, which would take most of these tests' time."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(item, change) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _local(tensor):
    return tensor.local if isinstance(tensor, Remote) else tensor


def _bytes(tensor):
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _caller():
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals["__name__"].startswith("featviz."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class RealGpu(TorchDispatchMode):
    """A real card, with as little memory as a test asks for. This has never run on one."""

    in_use = False

    def __init__(self, room, backward_room):
        super().__init__()
        self.rooms, self.overflows = {"convolution": room, "convolution_backward": backward_room}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        room = self.rooms.get(op.overloadpacket.__name__)
        if room is not None and args[0].is_cuda and len(args[0]) > room:
            self.overflows += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return op(*args, **(kwargs or {}))


def gpu_device():
    return torch.device("cuda") if RealGpu.in_use else DEVICE


def slack(tolerance):
    """A real GPU sums in another order, and steps grow that."""
    return 25 * tolerance if RealGpu.in_use else tolerance


def assert_steps_never_wait(gpu):
    if not RealGpu.in_use:
        assert gpu.steps
        assert [wait for step in gpu.steps for wait in step.waits] == []


def a_gpu(*, mps=False, room=math.inf, backward_room=math.inf):
    """The pretend GPU, or a real one in the second run of a test that uses `either_gpu`."""
    if RealGpu.in_use:
        return RealGpu(room, backward_room)
    return pretending(mps=mps, room=room, backward_room=backward_room)


@contextlib.contextmanager
def pretending(*, mps=False, room=math.inf, backward_room=math.inf):
    """Within this, `device="cuda"` is the pretend GPU, perhaps with the limits of Apple's.

    It has `room` for so many pictures in a pass, and `backward_room` for so many on the way back.
    """
    gpu, take_step, choose_device = (
        PretendGpu(room, backward_room),
        Step.__call__,
        devices.choose_device,
    )

    def counted(step):
        gpu.cost = Cost(step.helping)
        try:
            take_step(step)
        finally:
            gpu.steps += [gpu.cost] * (step.leaf.device == DEVICE)
            gpu.cost = gpu.outside

    replacements = {
        choose_device: lambda wanted: (
            DEVICE if wanted in ("cuda", DEVICE) else choose_device(wanted)
        ),
        devices.has_graphs: lambda device: device == DEVICE,
        devices.free_memory: lambda device: 80 << 30 if device == DEVICE else None,
    }
    for builder in BUILDERS.values():  # and with them, all that imports those by name
        importlib.import_module(builder)

    with contextlib.ExitStack() as stack:
        for module in [x for name, x in sys.modules.items() if name.startswith("featviz.")]:
            for real, pretended in replacements.items():
                if vars(module).get(real.__name__) is real:
                    stack.enter_context(mock.patch.object(module, real.__name__, pretended))
        for owner, name, value in (
            (PretendGpu, "active", gpu),
            (Step, "__call__", counted),
            (graphs, "_capture", gpu.capture),
            (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: 0),
            (sys.modules["torch.optim.nadam"], "_get_capturable_supported_devices", _meta_alone),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(_MadeOnHost())
        gpu.is_mps = mps
        stack.enter_context(gpu)
        if mps:
            stack.enter_context(MissingKernelsOnHost())
        yield gpu


def _meta_alone(*_, **__):
    return [DEVICE.type]
