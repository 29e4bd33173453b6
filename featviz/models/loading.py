"""`load`: choose the source, load the weights, and apply the user's overrides."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from featviz.digest import digest
from featviz.errors import FeatvizError, brief, closest, log, warn
from featviz.models import checkpoints, glyphs, hubs, own
from featviz.models.built import Built
from featviz.models.checkpoints import Checkpoint
from featviz.models.fitting import fitted
from featviz.models.labels import in_order, read_numbered
from featviz.network import Network
from featviz.network.borrow import plain_torch, set_mode, unwrap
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
    weights_key: str | None = None,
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
        labels: The classes' names in order, a file of them, or a folder with one for each.
        forward: A method's name, a function `(module, inputs)`, or `file.py:function`.
        layouts: Maps layer names or globs to layouts such as `"BTC:1"`.
        trust_pickle: Let the checkpoint run code as it loads, which a whole pickled model needs.
        weights_key: Which of the checkpoint's networks to load, such as `"teacher"` or `"ema"`.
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
    numbered = read_numbered(labels) if isinstance(labels, str | os.PathLike) else None
    spec, arguments = os.fspath(model), dict(model_args or {})
    file = (
        None if weights is None or str(weights).lower() == "none" else checkpoints.locate(weights)
    )
    is_whole = spec.lower().endswith(checkpoints.SUFFIXES)
    if weights_key is not None and file is None and not is_whole:
        raise FeatvizError("weights_key chooses a part of a checkpoint.", "Add weights=FILE.")

    def build(arguments: dict[str, Any]) -> Built:
        torch.default_generator.manual_seed(0)  # random weights are the same at every run
        return _build(spec, arguments, weights is None, None if file else weights_key, trust_pickle)

    with plain_torch():
        if file is not None:
            arguments = hubs.for_fine_tune(spec, arguments)
        built = build(arguments)
        if file is not None:
            checkpoint = Checkpoint.read(file, unwrap(built.module), weights_key, trust_pickle)
            built, arguments = fitted(built, arguments, checkpoint, build)
            checkpoint.load_into(unwrap(built.module))
        elif weights is not None:
            log.info(f"{built.name} has random weights (weights=none)")
        elif not built.users_own:
            log.info(f"weights: the pretrained ones of {built.name}")
        elif not is_whole:
            warn(
                f"no weights were loaded: unless its own code loads some, {built.name} is random. "
                "Add weights=FILE."
            )
        module = unwrap(built.module).to(chosen)
        set_mode(module, training=False)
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
        labels=None if isinstance(labels, str | os.PathLike) else labels,
        forward=forward or built.forward,
        layouts=layouts,
    )
    net.name, net.spec = spec if spec in PRESETS else built.name, spec
    net.source, net.preparation = digest(built.source, arguments), built.preparation
    net.own_labels = built.labels
    if weights is not None:
        net.weights_name = ":".join(filter(None, [_short_name(file), weights_key]))
    net.normalize = dataclasses.replace(net.normalize, reversed_channels=built.reversed_channels)
    if numbered is not None:
        from_zero = min(numbered) == 0 and max(numbered) == len(numbered) - 1
        net.labels = in_order(numbered, None if from_zero else _count_classes(net))
    assumed = built.users_own and range is None and mean is None and std is None
    log.info(
        f"input: {'×'.join(map(str, net.shape))}, "
        + (
            "assuming range [0,1], mean 0, std 1 (input.range, .mean and .std set them)"
            if assumed
            else net.normalize.summary()
        )
    )
    return net


def _short_name(file: Path | None) -> str:
    """A checkpoint as pages name it, without showing the folders outside the working one."""
    if file is None:
        return "none"
    path = Path(os.path.abspath(file))
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name


def _count_classes(net: Network) -> int | None:
    with net.borrow():
        return net.catalog.logits().channels


def _build(
    spec: str, arguments: dict[str, Any], pretrained: bool, key: str | None, trust_pickle: bool
) -> Built:
    kind, _, name = PRESETS.get(spec, spec).partition(":")
    if spec.lower().endswith(checkpoints.SUFFIXES) and kind not in _HUBS:
        module = checkpoints.whole_model(checkpoints.locate(spec), key, trust_pickle)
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
