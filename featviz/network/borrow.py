"""Borrow a user's module, and hand it back as it was."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from featviz.errors import FeatvizError, brief, culprit_of, out_of_memory
from featviz.network.devices.choice import current
from featviz.network.devices.placement import standing_in


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside `DataParallel` and `torch.compile`, whose layers have their own names."""
    if not isinstance(module, nn.Module):
        raise FeatvizError(
            f"expected a torch.nn.Module, not {type(module).__name__}.",
            "For a model's name, use featviz.load(name).",
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise FeatvizError(
            "this is a TorchScript model, whose layers can't be hooked.",
            "Build the model from its Python class, and load the state dict into that.",
        )
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller has set, and their RNG untouched."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield


@contextlib.contextmanager
def borrowed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the module as featviz needs it, and turn its faults into featviz's own errors."""
    try:
        with current(device), _in_eval_mode(module):
            yield
    except Exception as error:
        if out_of_memory(error):
            raise FeatvizError(
                f"out of memory on {device}, even for the smallest batch.",
                "Free some of it, or choose a smaller size, an earlier layer or the CPU.",
            ) from error
        if isinstance(error, FeatvizError) or not culprit_of(error):
            raise
        raise FeatvizError(
            f"{culprit_of(error)} raised {brief(error)}",
            "For the traceback on the command line, set HYDRA_FULL_ERROR=1.",
        ) from error


@contextlib.contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Eval mode, eager execution and one device, all undone on the way out."""
    with plain_torch(), contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # compiled code doesn't see new hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(standing_in(module, _is_inference, Tensor.clone))
        stack.enter_context(_without_checkpointing())
        modes = [(part, part.training) for part in module.modules()]
        buffers = [
            (part, name, buffer, buffer.clone())
            for part in module.modules()
            for name, buffer in part.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]
        versions = [buffer._version for _, _, buffer, _ in buffers]
        spread = [(p, p.device_ids) for p in module.modules() if isinstance(p, nn.DataParallel)]
        try:
            set_mode(module, training=False)
            for generator in _generators():  # for models that sample in eval mode
                generator.manual_seed(0)
            for parallel, device_ids in spread:
                parallel.device_ids = device_ids[:1]
            yield
        finally:
            set_mode(module, training=modes[0][1])
            for part, training in modes:
                part.training = training
            for parallel, device_ids in spread:
                parallel.device_ids = device_ids
            for (part, name, buffer, saved), version in zip(buffers, versions, strict=True):
                part._buffers[name] = buffer
                if buffer._version != version or not torch.equal(buffer, saved):
                    buffer.data = saved


def _generators() -> list[torch.Generator]:
    """The CPU's, and that of the GPU in use. `plain_torch` puts both back."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *(torch.cuda.default_generators[x] for x in gpus)]


@contextlib.contextmanager
def frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Within this, none of these has a gradient, so a tensor that has one comes from the input."""
    learning = [weight for weight in weights if weight.requires_grad]
    try:
        for weight in learning:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in learning:
            weight.requires_grad_(True)


def set_mode(module: nn.Module, *, training: bool) -> None:
    """`module.train(training)`, past any `train` that has another meaning, as ultralytics' has.

    One that takes the mode is called, since it may do more than set the flag.
    """

    def takes_mode(part: nn.Module) -> bool:
        given = list(inspect.signature(type(part).train).parameters.values())[1:2]
        return any(x.name == "mode" or isinstance(x.default, bool) for x in given)

    overriding = [part for part in module.modules() if type(part).train is not nn.Module.train]
    with contextlib.ExitStack() as stack:
        for part in (x for x in overriding if not takes_mode(x) and "train" not in vars(x)):
            vars(part)["train"] = functools.partial(nn.Module.train, part)
            stack.callback(vars(part).pop, "train")
        with contextlib.suppress(NotImplementedError):  # torch.export has fixed the mode
            module.train(training)


def _without_checkpointing() -> contextlib.AbstractContextManager[Any]:
    """Run checkpointed blocks plainly. Hooks would miss their gradient, or their second run."""

    def plainly(function: Callable[..., Any], _keeps_rng: bool, *args: Any) -> Any:
        return function(*args)

    def no_recomputing(*_: Any, **__: Any) -> Iterator[None]:
        yield

    checkpoint = torch.utils.checkpoint
    generators = [x for x in dir(checkpoint) if x.startswith("_checkpoint_without_reentrant_gen")]
    changes: dict[str, Any] = dict.fromkeys(generators, no_recomputing)
    return mock.patch.multiple(
        checkpoint, CheckpointFunction=SimpleNamespace(apply=plainly), **changes
    )


def _is_inference(tensor: Tensor) -> bool:
    """Autograd refuses weights that were made under `inference_mode`."""
    return not nn.parameter.is_lazy(tensor) and tensor.is_inference()
