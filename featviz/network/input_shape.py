"""The shape of a model's input, if none is given: the stated one, or the one that fits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import FeatvizError, brief
from featviz.network import questions
from featviz.network.outputs import floats_in
from featviz.records.facts import MEASURED, STATED

Shape = tuple[int, ...]
_SIZE_ATTRIBUTES = ("input_shape", "input_size", "img_size", "image_size")
_COMMON_SIZES = {
    1: (1024, 1000, 512, 256, 128, 100, 64, 32, 2048, 4096, 16000),
    2: (224, 32, 28, 64, 96, 128, 256, 299, 384, 48, 16, 8, 112, 227, 512),
    3: (32, 16, 64, 8),
}


@torch.no_grad()
def find_shape(module: nn.Module, call: Callable[[Tensor], Any]) -> tuple[Shape, str, str]:
    """The shape, with the basis and the evidence for it. If several fit, the user is asked."""
    failures: list[Exception] = []

    def fits(shape: Shape) -> bool:
        """Whether the model takes it, and keeps the batch apart."""
        for count in (1, 2):
            try:
                main = next(iter(floats_in(call(torch.zeros(count, *shape))).values()), None)
            except Exception as error:
                failures.append(error)
            else:
                if main is None or main.ndim != 2 or len(main) == count:
                    return True
        return False

    name, likely = type(module).__name__, list(dict.fromkeys(_likely_shapes(module)))
    for shape, attribute in _stated_shapes(module, likely[0][0]):
        if fits(shape):
            return shape, STATED, f"in its {attribute}"
    fitting = list(itertools.islice(filter(fits, likely), 2))
    if not fitting:
        raise FeatvizError(
            f"can't tell the input shape of {name}.",
            f"The first try gave {brief(failures[0])}" if failures else "",
            "Set input.shape=[channels,height,width] (shape= in Python).",
            "If the model takes more than one tensor, give forward= a method's name or a function.",
        )
    if fitting[1:]:
        one, other = (str(list(shape)).replace(" ", "") for shape in fitting)
        questions.ask(
            f"{name} runs on inputs of several shapes, such as {one} and {other}.",
            f"Give the one that it was trained on, as in input.shape={other} (shape= in Python).",
        )
    return fitting[0], MEASURED, "the only usual size that it runs on"


def _stated_shapes(module: nn.Module, channels: int) -> Iterator[tuple[Shape, str]]:
    """What Lightning, timm, transformers and many a constructor keep of the input's size."""
    if isinstance(example := getattr(module, "example_input_array", None), Tensor):
        yield tuple(example.shape[1:]), "example_input_array"
    owners = module, getattr(module, "config", None), getattr(module, "patch_embed", None)
    stated = [(getattr(x, name, None), name) for x in owners for name in _SIZE_ATTRIBUTES]
    stated.append((getattr(module, "pretrained_cfg", {}).get("input_size"), "pretrained_cfg"))
    for size, name in stated:
        # A lone input_size is as often the count of a flat input's numbers.
        size = (size, size) if type(size) is int and name.startswith("im") else size
        if isinstance(size, list | tuple) and size[1:] and all(type(x) is int for x in size):
            yield ((channels, *size) if len(size) == 2 and "shape" not in name else (*size,)), name


def _likely_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    """Input shapes to try, from the first layers' own sizes and the field's habits."""
    convs = [m for m in module.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    # Modules are registered in any order, and the one that sees the input is the narrowest.
    first = min(convs, key=lambda conv: conv.in_channels, default=None)
    if first is not None:
        axes = len(first.kernel_size)
        for channels in dict.fromkeys([convs[0].in_channels, first.in_channels]):
            if channels == first.in_channels or channels <= 32:
                yield from ((channels, *[size] * axes) for size in _COMMON_SIZES[axes])
        return
    for linear in module.modules():
        if isinstance(linear, nn.Linear):
            for channels in (1, 3):
                side = round((linear.in_features / channels) ** 0.5)
                if channels * side * side == linear.in_features:
                    yield channels, side, side
            yield 1, linear.in_features
            break
    yield from ((channels, size, size) for channels in (3, 1) for size in _COMMON_SIZES[2][:4])
