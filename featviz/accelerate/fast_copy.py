"""Choose the fastest version of a network that still agrees with the user's own."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from featviz.accelerate.convolutions import faster
from featviz.accelerate.copies import Narrowed, frozen_copy, is_plain
from featviz.accelerate.folding import fold_norms
from featviz.accelerate.response import Response, measure_response
from featviz.errors import brief, log
from featviz.network import Layer, Network
from featviz.network.devices.choice import PRECISION_NAMES, choose_dtype, is_host
from featviz.network.probing.probe import probe_pictures
from featviz.schema import choice

# The largest relative error of a layer's values and of its gradient. One ReLU that rounding
# flips changes a gradient far more than it changes a value.
_FULL_TOLERANCE, _REDUCED_TOLERANCE = (2e-3, 0.1), (0.1, 0.7)


@dataclass(frozen=True)
class FastCopy:
    net: Network
    narrowed: Narrowed | None = None
    paths: Sequence[str] = ()  # the fast paths that it takes, as docs/gpu.md names them

    @property
    def precision(self) -> str:
        return PRECISION_NAMES.get(self.net.weight.dtype, "fp32")

    def choose(self, channels: Sequence[int]) -> None:
        """Promise to read only these channels of the target, until the next call."""
        if self.narrowed is not None:
            self.narrowed.choose(channels)


def allowed_paths() -> str:
    """Which fast paths the environment allows: `none`, `tuned`, or `graphs` as well."""
    name = "FEATVIZ_FAST_PATHS"
    return choice(name, os.environ.get(name) or "tuned", ["none", "tuned", "graphs"])


def fastest_copy(
    net: Network,
    responses: Sequence[Response],
    *,
    channels_only: bool,
    precision: str | None = None,
    plain_strides: bool = False,
) -> FastCopy:
    """`responses` are the original's, for the layers that will be read.

    With `plain_strides`, strided convolutions stay calls that a backward rule can see.
    """
    wanted = choose_dtype(precision or net.precision, net.weight.device)
    layers, chosen = [response.layer for response in responses], FastCopy(net)
    forms = ["rewritten", "frozen"]  # the fastest first
    if channels_only and len(layers) == 1:
        forms.insert(0, "narrowed")
    if allowed_paths() == "none" or net.members:
        forms = []
    for dtype, form in itertools.product(dict.fromkeys([wanted, torch.float32]), forms):
        try:
            copy = _build(net, layers, dtype, form, plain_strides=plain_strides)
            if all(_agrees(copy, response, net.weight.dtype) for response in responses):
                chosen = copy
                break
            reason = "its values or gradient differ from the model's"
        except Exception as error:
            reason = brief(error)
        log.debug(f"dropped the {form} copy in {PRECISION_NAMES[dtype]}: {reason}")
    paths = ", ".join(chosen.paths) or "none"
    log.debug(f"fast paths for {layers[-1].name}, in {chosen.precision}: {paths}")
    if not net.members and (precision or net.precision) not in ("auto", chosen.precision):
        net.say(
            f"{net.name} gives other results in {net.precision}, so it runs in {chosen.precision}.",
            warning=True,
        )
    return chosen


def _build(
    net: Network, layers: Sequence[Layer], dtype: torch.dtype, form: str, *, plain_strides: bool
) -> FastCopy:
    device, paths = net.weight.device, ["frozen"]
    if form == "frozen":
        model = frozen_copy(net.module, device, dtype, channels_last=False)
        return FastCopy(net.twin(model), paths=paths)
    order = [layer.place[0] for layer in net.probe.layers.values()]
    path = order[: list(net.probe.layers).index(layers[-1].base) + 1]
    model = frozen_copy(net.module, device, torch.float32, channels_last=False)
    pairs = {conv: norm for conv, norm in net.probe.conv_norms.items() if norm in path}
    if fold_norms(model, pairs, {layer.place[0] for layer in layers} - {""}):
        paths.append("folded")
    model = frozen_copy(model, device, dtype, channels_last=True)
    paths.append("channels_last")
    parts: dict[str, Any] = {name: model.get_submodule(name) for name in path if name}
    parts = {name: part for name, part in parts.items() if type(part) in (nn.Conv2d, nn.Linear)}
    narrowed = None
    if form == "narrowed":
        name, last = parts.popitem()
        whole = getattr(last, "groups", 1) == 1 and len(last.weight) == layers[0].channels
        if not (whole and is_plain(last)):
            raise ValueError("the last layer doesn't make the target's channels")
        model.set_submodule(name, narrowed := Narrowed(last))
        paths.append("narrowed")
    for name, part in parts.items():
        if plain_strides and max(getattr(part, "stride", [1])) > 1:
            continue
        if is_host(device) and is_plain(part) and (fast := faster(part)) is not part:
            model.set_submodule(name, fast)
            paths.append("cpu_kernels")
    return FastCopy(net.twin(model), narrowed, list(dict.fromkeys(paths)))


def _agrees(copy: FastCopy, original: Response, own: torch.dtype) -> bool:
    reduced = min(own.itemsize, copy.net.weight.dtype.itemsize) < 4
    value_limit, gradient_limit = _REDUCED_TOLERANCE if reduced else _FULL_TOLERANCE
    layer = original.layer
    if copy.narrowed is not None:
        # No channel may need another: half of them, and then the rest, must come out alone.
        order = torch.randperm(original.values.shape[1], generator=torch.Generator().manual_seed(0))
        inputs = copy.net.normalize(probe_pictures(copy.net.shape)[:1])
        for half in order.chunk(2):
            copy.choose(half.tolist())
            with torch.no_grad():
                values = copy.net.reader.activations(inputs, [layer])[layer.name].cpu().double()
            wanted = original.values[:1, half]
            if not wanted.any() or not _close(values[:, half], wanted, value_limit):
                return False
        copy.choose(order.tolist())
    fast = measure_response(copy.net, layer)
    # A large constant would hide an error in the part that depends on the picture.
    varying = [values[0] - values[1] for values in (fast.values, original.values)]
    return (
        _close(fast.values, original.values, value_limit)
        and _close(varying[0], varying[1], gradient_limit)
        and _close(fast.gradient, original.gradient, gradient_limit)
    )


def _close(values: Tensor, wanted: Tensor, tolerance: float) -> bool:
    finite = wanted.isfinite()
    return bool((values - wanted)[finite].norm() <= tolerance * wanted[finite].norm())
