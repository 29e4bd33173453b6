"""Real architectures with random weights: python -m benchmarks.architectures [MODEL ...]

With --readings, only heads, class tokens, token places and crops are judged, on the models with
attention and the odd convolutions. `benchmarks.readings` has their judge.

The judge of layouts shares no code with featviz. It finds a layer's feature axis from the widths
that its modules declare, and its special tokens from what is left over a square grid.
"""

from __future__ import annotations

import contextlib
import math
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn

import featviz as fv
from benchmarks import families, readings
from featviz.images.preparation import prepare

STEPS, CHANNEL = 8, 1


def enliven(net: fv.Network) -> None:
    """Untrained norms and zeroed layers would let no signal through.

    The norms only learn a scale: centring them too makes a random network chaotic.
    """

    def rescale(norm: Any, args: Any) -> None:
        norm.running_var.fill_(args[0].square().mean())

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for part in net.module.modules():
            weight = getattr(part, "weight", None)
            if isinstance(weight, nn.Parameter) and weight.abs().max() < 1e-4:
                nn.init.normal_(weight, std=0.05)
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                hooks.enter_context(part.register_forward_pre_hook(rescale))
        run(net.module, torch.randn(1, *net.shape))


def run(module: nn.Module, inputs: Tensor) -> None:
    if hasattr(module, "encode_image"):
        module.encode_image(inputs)
    elif hasattr(module, "get_image_features"):
        module.get_image_features(pixel_values=inputs)
    else:  # transformers takes a video's frames before its colours
        module(inputs.transpose(1, 2) if inputs.ndim == 5 and hasattr(module, "config") else inputs)


def outputs(module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """The output of each module that is called once and returns a tensor, in call order."""
    kept: dict[str, Any] = {}
    calls: Counter[str] = Counter()

    def keep(name: str, output: Any) -> None:
        calls[name] += 1
        kept[name] = output.clone() if isinstance(output, Tensor) else None

    hooks = [
        part.register_forward_hook(lambda _part, _args, output, name=name: keep(name, output))
        for name, part in module.named_modules()
        if name
    ]
    with torch.no_grad():
        run(module, inputs)
    for hook in hooks:
        hook.remove()
    return {name: x for name, x in kept.items() if calls[name] == 1 and x is not None}


def feature_axis(part: nn.Module, output: Tensor) -> int | None:
    """None where this judge can't be sure."""
    if isinstance(part, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d):
        return 1
    if isinstance(part, nn.Linear):
        return output.ndim - 1
    widths = [getattr(x, "out_channels", getattr(x, "out_features", None)) for x in part.modules()]
    widths += [x.normalized_shape[-1] for x in part.modules() if isinstance(x, nn.LayerNorm)]
    if any("shufflenet" in type(x).__module__ and hasattr(x, "branch2") for x in part.modules()):
        widths = [2 * max(filter(None, widths))]  # each of its two branches makes half
    axes = [axis for axis in range(1, output.ndim) if output.shape[axis] in widths]
    return axes[0] if len(axes) == 1 else None


def reading(output: Tensor, axis: int, module: nn.Module) -> tuple[float, int]:
    """The unit's mean, and how many special tokens were left out of it."""
    values, special = output.select(axis, CHANNEL), 0
    if output.ndim == 3 and axis == 2 and len(output) == 1:
        special = output.shape[1] - math.isqrt(output.shape[1]) ** 2
        special = special if special <= 5 < output.shape[1] else 0  # not a grid at all
    config = getattr(module, "config", None)
    kind, last = getattr(config, "model_type", ""), None
    if kind == "yolos" and output.ndim == 3 and output.shape[1] > config.num_detection_tokens + 1:
        special, last = 1, -config.num_detection_tokens
    elif kind in ("yolos", "detr", "videomae") or "detection" in type(module).__module__:
        special = 0  # queries, anchors and frames fill no square
    chosen = values[:, special:last] if special else values
    return chosen.double().mean().item(), special - (last or 0)


def has_processors_input(net: fv.Network, processor: Any) -> bool:
    """Whether a photo reaches the model as its processor would give it, but for resampling."""
    photo = Image.fromarray(data.chelsea())
    wanted = processor(images=photo, return_tensors="pt")["pixel_values"]
    if wanted.shape[-2:] != net.shape[-2:]:  # it keeps the aspect, where featviz crops to a square
        photo = Image.fromarray(data.astronaut())
        wanted = processor(images=photo, return_tensors="pt")["pixel_values"]
    picture = prepare(photo, (3, *net.shape[-2:]), net.preparation)
    frames = picture if len(net.shape) == 3 else picture[:, None]
    own = net.normalize(frames[None]).reshape(wanted.shape)
    return bool((own - wanted).abs().mean() < 0.01 * wanted.std())


def examine(spec: str, *, only_readings: bool = False) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        net, processor = families.load(spec, Path(folder))
    enliven(net)
    tally = Counter[str]() if only_readings else examine_layouts(net, processor)
    if spec in families.with_readings():
        for what, name, (verdict, detail) in readings.judge(net, lambda x: run(net.module, x)):
            tally[f"{what} {verdict}"] += 1
            if verdict != "right":
                print(f"  {what} {verdict}: {name}: {detail}")
    return tally


def examine_layouts(net: fv.Network, processor: Any) -> Counter[str]:
    seen = outputs(net.module, torch.randn(1, *net.shape))
    axes = {name: feature_axis(net.module.get_submodule(name), x) for name, x in seen.items()}
    layers, tally = {layer.name: layer for layer in net.layers()}, Counter[str]()
    if processor is not None:
        tally["input right" if has_processors_input(net, processor) else "input wrong"] += 1
    judged = [name for name, axis in axes.items() if axis is not None and layers[name].mark]
    for name in judged:  # every layer's layout, without drawing
        layout, axis = layers[name].layout, axes[name] or 0
        right = layout and (layout.channel, layout.special) == (
            axis,
            reading(seen[name], axis, net.module)[1],
        )
        verdict = "layout right" if right else "layout wrong" if layout else "layout asked"
        tally[verdict] += 1
        if not right and tally[verdict] <= 2:
            print(f"  {verdict}: {name} {list(seen[name].shape)} {layout}")
    blocks = [name for name in judged if any(net.module.get_submodule(name).children())]
    for name in (
        judged[len(judged) // 8],
        (blocks or judged)[len(blocks or judged) // 2],
        judged[-1],
    ):
        try:
            (result,) = fv.render(net, fv.channel(name, CHANNEL), steps=STEPS)
        except fv.FeatvizError as error:
            verdict, detail = "asked", str(error)
        else:
            wanted, _ = reading(
                outputs(net.module, result.input[None])[name], axes[name] or 0, net.module
            )
            equal = math.isclose(result.activation or 0, wanted, rel_tol=1e-3, abs_tol=1e-6)
            verdict = "wrong" if not equal else "right" if result.status == "ok" else "did not rise"
            detail = f"{result.baseline} -> {result.activation}, judge {wanted}"
        tally[verdict] += 1
        if verdict != "right":
            print(f"  {verdict}: {name}: {detail}")
    return tally


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    total: Counter[str] = Counter()
    quick, named = "--readings" in sys.argv, [x for x in sys.argv[1:] if x != "--readings"]
    for spec in named or (families.with_readings() if quick else families.every_spec()):
        torch.manual_seed(0)
        total += (found := examine(spec, only_readings=quick))
        print(spec, dict(found), flush=True)
    print("total", dict(total))
    sys.exit(any(verdict.endswith("wrong") for verdict in total))
