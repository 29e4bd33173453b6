"""`load`: choose the source, load the weights, and apply the user's overrides."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from featviz.digest import digest
from featviz.errors import FeatvizError, brief, closest, log, warn
from featviz.models import checkpoints, glyphs, hubs, own
from featviz.models.built import Built
from featviz.models.labels import read_labels
from featviz.network import Network
from featviz.network.borrow import plain_torch, unwrap
from featviz.network.devices import PRECISIONS, choose_device
from featviz.network.inputs import PerInput
from featviz.schema import choice

PRESETS = {
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "vit": "hf:google/vit-base-patch16-224",
    "glyphs": "glyphs",
}
_HUBS = {"timm": hubs.from_timm, "torchvision": hubs.from_torchvision, "hf": hubs.from_transformers}
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".safetensors")


def load(
    model: str | os.PathLike[str] = "resnet18",
    *,
    weights: str | os.PathLike[str] | None = None,
    model_args: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    shape: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    mean: PerInput | None = None,
    std: PerInput | None = None,
    labels: str | os.PathLike[str] | Sequence[str] | None = None,
    forward: str | Callable[..., Any] | None = None,
    layouts: Mapping[str, str] | None = None,
    trust_pickle: bool = False,
) -> Network:
    """Build a model by its name, with its own preprocessing and labels where it has some.

    Args:
        model: A preset (`resnet18`, `resnet50`, `vit`, `glyphs`), `timm:NAME`,
            `torchvision:NAME`, `hf:REPO`, `file.py:Name` or `package.module:Name`.
        weights: A checkpoint file, or `"none"` for random weights. By default, the model's own.
        model_args: Arguments for the model's constructor.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: What the steps run in: `auto`, `fp32`, `bf16` or `fp16`.
        shape: One input's shape, `(channels, *space)`, in place of the model's own.
        range: The values of black and white, in place of the model's own.
        mean: What is subtracted from the input, in place of the model's own.
        std: What the input is then divided by, in place of the model's own.
        labels: The classes' names in order, or a text or JSON file of them.
        forward: A method's name, a function `(module, inputs)`, or `file.py:function`.
        layouts: Maps layer names or globs to layouts such as `"BTC:1"`.
        trust_pickle: Let the checkpoint run code as it loads, which a whole pickled model needs.
    """
    if not isinstance(model, str | os.PathLike):
        raise FeatvizError(
            f"load() takes a model's name, not {type(model).__name__}.",
            "Wrap a module with fv.Network(module, shape=...).",
        )
    if not isinstance(model_args or {}, Mapping):
        raise FeatvizError("model_args must map names to values, as in model_args.num_classes=10.")
    chosen = choose_device(device)
    choice("precision", precision, ["auto", *PRECISIONS])
    names = read_labels(labels) if isinstance(labels, str | os.PathLike) else labels
    spec, arguments = os.fspath(model), dict(model_args or {})
    file = (
        None if weights is None or str(weights).lower() == "none" else checkpoints.locate(weights)
    )
    with plain_torch():
        torch.default_generator.manual_seed(0)  # random weights are the same at every run
        built = _build(spec, arguments, weights is None, trust_pickle)
        module = unwrap(built.module)
        if file is not None:
            checkpoints.load_into(module, file, trust_pickle)
        elif weights is not None:
            log.info(f"{built.name} has random weights (weights=none)")
        elif built.users_own and not spec.lower().endswith(_CHECKPOINT_SUFFIXES):
            warn(
                f"no weights were loaded: unless its own code loads some, {built.name} is random. "
                "Add weights=FILE."
            )
        module = module.eval().to(chosen)
    if built.users_own and range is None and mean is None and std is None:
        log.info(
            "input: assuming range [0,1], mean 0, std 1 (input.range, .mean and .std set them)"
        )
    if isinstance(forward, str) and ":" in forward:
        forward = own.find(forward)[0]
    net = Network(
        module,
        built.shape if shape is None else shape,
        range=built.range if range is None else range,
        mean=_for_channels(built.mean, shape) if mean is None else mean,
        std=_for_channels(built.std, shape) if std is None else std,
        device=chosen,
        precision=precision,
        labels=names,
        forward=forward or built.forward,
        layouts=layouts,
    )
    net.name, net.spec = spec if spec in PRESETS else built.name, spec
    net.source, net.preparation = digest(built.source, arguments), built.preparation
    net.own_labels = built.labels
    return net


def _build(spec: str, arguments: dict[str, Any], pretrained: bool, trust_pickle: bool) -> Built:
    kind, _, name = PRESETS.get(spec, spec).partition(":")
    if spec.lower().endswith(_CHECKPOINT_SUFFIXES) and kind not in _HUBS:
        module = checkpoints.whole_model(checkpoints.locate(spec), trust_pickle)
        return Built(module, type(unwrap(module)).__name__, Path(spec).expanduser(), users_own=True)
    if spec != "glyphs" and not name and not spec.endswith(".py"):
        raise FeatvizError(
            f"unknown model '{spec}'.",
            closest(spec, PRESETS),
            f"Give a preset ({', '.join(PRESETS)}), timm:NAME, torchvision:NAME, hf:REPO,",
            "path/file.py:Name or package.module:Name.",
        )
    try:
        if spec == "glyphs":
            return glyphs.build(pretrained, arguments)
        return (
            _HUBS[kind](name, pretrained, arguments)
            if kind in _HUBS
            else own.build(spec, arguments)
        )
    except FeatvizError:
        raise
    except Exception as error:
        raise FeatvizError(
            f"'{spec}' can't be built ({brief(error)}).",
            "Give its constructor's arguments as model_args.NAME=VALUE.",
        ) from error


def _for_channels(values: Any, shape: Any) -> Any:
    """A hub's RGB statistics, averaged for a model that was rebuilt with other channels."""
    differs = isinstance(values, Sequence) and isinstance(shape, Sequence) and shape
    return sum(values) / len(values) if differs and len(values) != shape[0] else values
