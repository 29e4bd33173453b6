"""`gradient` and `jacobian`, on autograd alone: no backward hook, and no `.grad` is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from featviz import limits
from featviz.errors import BACKWARD, FeatvizError, brief, log, out_of_memory, running
from featviz.network import Layer, Network
from featviz.network.backward.lost_gradient import differentiating, no_gradient
from featviz.network.backward.rules import BackwardRules, Guided, HandWrittenRelus
from featviz.network.batching import Batching
from featviz.network.borrow import unwrap
from featviz.network.devices.choice import is_host
from featviz.network.devices.placement import StraysMoved
from featviz.network.outputs import WHOLE, floats_in
from featviz.objectives import Objective, Unit, channel
from featviz.objectives.channels import Channels, select
from featviz.objectives.scorer import means_on, read_layers, scores_of
from featviz.objectives.terms import channel_means
from featviz.schema import Real, checked

# The most numbers in one layer's gradient, over all the outputs of a chunk. On a CPU, chunks
# that outgrow the cache are slower than a loop.
_HOST_CHUNK_NUMBERS, _DEVICE_CHUNK_NUMBERS = 1 << 20, 1 << 27
_MOST_JACOBIAN_NUMBERS = 1 << 32

Explained = Channels | Callable[[Any], Tensor] | Objective | None
# For each input its unit or its index, or else a function of all outputs, or None for the top one.
_Targets = list[Unit] | Tensor | Callable[[Any], Tensor] | None


def gradient(
    model: nn.Module | Network,
    inputs: Tensor,
    target: Explained = None,
    *,
    layer: str | None = None,
    wrt: str | None = None,
    guided: bool = False,
    smooth: int = 0,
    noise: float = 0.15,
    seed: int = 0,
) -> Tensor:
    """The gradient of one output for each input, in the shape of `inputs`.

    Args:
        model: Any PyTorch module, or a `Network`.
        inputs: A batch, as the model receives it.
        target: An index or label, one index for each input, a function from the output to one
            value for each input, an objective of one unit or of one for each input, or `None` for
            the top class.
        layer: Take this layer's channel means as the outputs, in place of the class scores.
        wrt: Take the gradient at this layer's output, in place of the input.
        guided: Guided backprop: no negative gradient passes a ReLU.
        smooth: The number of SmoothGrad samples (Smilkov et al. 2017).
        noise: The deviation of their noise, as a share of the input's range.
        seed: Chooses that noise.
    """
    smooth = checked("smooth", smooth, limits.Samples)
    is_objective = isinstance(target, Objective)
    if is_objective and layer is not None:
        raise FeatvizError("an objective names its own layers.", "Leave out layer=.")
    asked = target if isinstance(target, Objective) else layer
    with _reading(model, inputs, asked, not callable(target)) as (net, read):
        cut = None if wrt is None else net.names.find(wrt)
        inputs, batching = inputs.detach().clone(), Batching(len(inputs))
        signs, each = inputs.new_ones(len(inputs)), _for_each(net, read, target, len(inputs))
        if target is None and (smooth or read.channels == 1):  # the input's own class, not a copy's
            with torch.no_grad():
                means = torch.cat(batching.map(lambda x: _means(net, read, x), inputs))
            each = means.argmax(1)
            signs = top_signs(net, read, means).to(inputs)

        def one(seen: Tensor) -> Tensor:
            def of_rows(batch: range) -> Tensor:
                rows = slice(batch.start, batch.stop)
                own = each[rows] if isinstance(each, list | Tensor) else each
                arguments = net, seen[rows], own, signs[rows], read, cut, guided, layer is None
                return differentiating(net, lambda: _gradient(*arguments))

            if callable(each):  # it may hold a label for each input, so it must see them all
                return of_rows(range(len(seen)))
            return torch.cat(batching.map(of_rows, range(len(seen))), _batch_axis(cut))

        if not smooth:
            return one(inputs)
        low, high = inputs.flatten(1).aminmax(dim=1)
        spread = checked("noise", noise, Real, ge=0) * (high - low).view(
            -1, *[1] * len(inputs.shape[1:])
        )
        generator, total = (
            torch.Generator().manual_seed(checked("seed", seed, limits.Seed)),
            torch.zeros(()),
        )
        for _ in range(smooth):
            # The same draws for each input, so that none depends on its place in the batch.
            noisy = inputs + spread * torch.randn(inputs.shape[1:], generator=generator).to(inputs)
            total = total + one(noisy)
        return total / smooth


def top_unit(net: Network, picture: Tensor, layer: str) -> Unit:
    """The channel that responds most to a picture in 0..1. A lone logit has the winner's label."""
    means = means_on(net, picture, layer)
    (top,) = channel(layer, int(means.argmax())).units(net)
    if top.label and top_signs(net, net.catalog.layer(layer), means[None]) < 0:
        return dataclasses.replace(top, label=(net.class_names or [top.label])[0])
    return top


def jacobian(model: nn.Module | Network, inputs: Tensor, *, layer: str | None = None) -> Tensor:
    """The gradient of every output for each input, `(batch, outputs, *shape)`.

    Args:
        model: Any PyTorch module, or a `Network`.
        inputs: A batch, as the model receives it.
        layer: Take this layer's channel means as the outputs, in place of the class scores.
    """
    with _reading(model, inputs, layer) as (net, read):
        count = read.channels or 1
        if count * inputs.numel() > _MOST_JACOBIAN_NUMBERS:
            raise FeatvizError(
                f"this Jacobian has {count * inputs.numel():,} numbers, past the limit of "
                f"{_MOST_JACOBIAN_NUMBERS:,}.",
                "Pass fewer inputs at a time, or ask fv.gradient for the outputs that you need.",
            )
        result = inputs.new_empty(len(inputs), count, *inputs.shape[1:])

        def fill(batch: range) -> None:
            rows = slice(batch.start, batch.stop)
            differentiating(net, lambda: _fill_jacobian(net, read, inputs[rows], result[rows]))

        Batching(len(inputs)).map(fill, range(len(inputs)))
        return result


def _means(net: Network, read: Layer, inputs: Tensor) -> Tensor:
    return net.reader.activations(inputs, [read], channel_means)[read.name]


def _fill_jacobian(net: Network, read: Layer, inputs: Tensor, result: Tensor) -> None:
    leaf = inputs.detach().clone().requires_grad_()
    means = _means(net, read, leaf)
    if not means.requires_grad:
        raise no_gradient(net, read)
    # Images don't affect each other, so one backward pass serves an output for all of them.
    totals = means.sum(0)

    def row(weights: Tensor) -> Tensor:
        with running(BACKWARD):
            (found,) = torch.autograd.grad(
                totals, leaf, weights, retain_graph=True, allow_unused=True
            )
        if found is None:
            raise no_gradient(net, read)
        return found

    widest = max(math.prod(x.shape) for x in net.probe.layers.values()) * len(inputs)
    budget = _HOST_CHUNK_NUMBERS if is_host(totals.device) else _DEVICE_CHUNK_NUMBERS
    chunks = Batching(max(budget // max(widest, inputs.numel()), 1))
    outputs = torch.arange(result.shape[1], device=totals.device)

    def rows(weights: Tensor) -> Tensor:
        if len(weights) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(row)(weights)
            except RuntimeError as error:
                if out_of_memory(error):
                    raise
                log.debug("this chunk can't be vectorized: %s", brief(error))
                chunks.size = 1
        return torch.stack([row(x) for x in weights])

    def fill(chunk: range) -> None:
        own = slice(chunk.start, chunk.stop)
        result[:, own] = rows((outputs[own, None] == outputs).to(totals.dtype)).transpose(0, 1)

    chunks.map(fill, range(len(outputs)))


@contextlib.contextmanager
def _reading(
    model: nn.Module | Network, inputs: Tensor, layer: str | Objective | None, by_class: bool = True
) -> Iterator[tuple[Network, Layer]]:
    """The network, and the last layer that is read."""
    if not (
        isinstance(inputs, Tensor)
        and inputs.is_floating_point()
        and inputs.ndim > 1
        and len(inputs)
    ):
        raise FeatvizError(
            "inputs must be a floating-point tensor with a batch axis, as the model receives it.",
            "For one image, pass image[None].",
        )
    if isinstance(model, Network):
        net = model
    else:  # a bare module stays where its user put it
        home = next(unwrap(model).parameters(), inputs).device
        net = Network(model, inputs.shape[1:], device=home)
    with net.borrow():
        if isinstance(layer, Objective):
            layer = read_layers(net, _units(net, layer, len(inputs)))[-1].name
        is_scores = layer is None and by_class
        name = net.names.output_name if layer is None else layer
        read = net.catalog.logits() if is_scores else net.catalog.layer(name)
        if inputs.ndim != len(net.shape) + 1 or inputs.shape[1] != net.shape[0]:
            raise FeatvizError(
                f"inputs have the shape {list(inputs.shape)}, not (batch, *{list(net.shape)}).",
                "For one image, pass image[None].",
            )
        if net.reader.space_for([read], tuple(inputs.shape[2:])) != inputs.shape[2:]:
            raise FeatvizError(
                f"{net.name} takes size {net.shape[1:]}, not {tuple(inputs.shape[2:])}."
            )
        yield net, read


def _units(net: Network, objective: Objective, count: int) -> list[Unit]:
    """One for each input."""
    units = list(objective.units(net))
    if len(units) not in (1, count):
        raise FeatvizError(
            f"the objective has {len(units)} units for {count} inputs.",
            "Give one unit, or one for each input.",
        )
    return units * (count // len(units))


def _for_each(net: Network, read: Layer, target: Explained, count: int) -> _Targets:
    if isinstance(target, Objective):
        return _units(net, target, count)
    if target is None or callable(target):
        return target
    indices = select(target, read.channels or 1, f"'{read.name}'", net.catalog.labels_of(read))
    if len(indices) not in (1, count):
        raise FeatvizError(
            f"target has {len(indices)} indices for {count} inputs.",
            "Give one index, or one for each input. For every output at once, use fv.jacobian.",
        )
    return torch.tensor(indices).expand(count)


def _batch_axis(cut: Layer | None) -> int:
    return (cut.batch_axis if cut else 0) or 0


def top_signs(net: Network, read: Layer, means: Tensor) -> Tensor:
    """-1 for each input whose top class is the one that a single logit falls for, else 1."""
    ones, mark = means.new_ones(len(means)), read.mark
    if read.channels != 1 or mark is None:
        return ones
    is_sigmoid = mark.squashed is not None and mark.squashed[0] == "sigmoid"
    negative = means[:, 0] < (0.5 if is_sigmoid else 0)
    if is_sigmoid or len(net.class_names) == 2:
        return ones.where(~negative, -1)
    if negative.any():
        raise FeatvizError(
            f"'{read.name}' is a single output, and below 0 here, so its top class is in doubt.",
            "For the gradient of the output itself, add channel=0 (target=0 in Python).",
            "If it is the logit of two classes, name them: labels=[negative,positive]",
        )
    return ones


def _gradient(
    net: Network,
    inputs: Tensor,
    target: _Targets,
    signs: Tensor,
    read: Layer,
    cut: Layer | None,
    guided: bool,
    whole: bool,
) -> Tensor:
    # A loss sees the output as the model returns it: a tuple, a dict, or maps.
    raw = dataclasses.replace(read, name=WHOLE, place=("", 0, WHOLE))
    units = target if isinstance(target, list) else []
    layers = read_layers(net, units) or [read]
    at_once = all(x.batched for x in layers) and (cut is None or cut.batch_axis is not None)
    sees_raw = callable(target) and whole
    leaves, outputs, rule = [], [], Guided()
    places = net.measured.places_to_arrange(layers, tuple(inputs.shape[2:]))

    def arranged(layer: Layer, output: Tensor, count: int) -> Tensor:
        assert layer.layout is not None
        filled = max(count, net.probe.smallest_batch)
        return layer.layout.arrange(output, filled, places.get(layer.name))[:count]

    for first in range(0, len(inputs), len(inputs) if at_once else 1):
        leaf = (inputs if at_once else inputs[first, None]).clone().requires_grad_()
        filled, count = net.reader.filled(leaf), len(leaf)
        with contextlib.ExitStack() as rules:
            for mode in (BackwardRules(rule), HandWrittenRelus(rule)) if guided else ():
                rules.enter_context(mode)
            keep = None if units else lambda _, x: x
            kept = net.reader.outputs(filled, [raw] if sees_raw else layers, keep, cut)
        leaves.append(leaf if cut is None else kept[cut.name])
        if units:
            every = {x.name: arranged(x, kept[x.name], count) for x in layers}
            each = ({name: x[row, None] for name, x in every.items()} for row in range(count))
            outputs.append(torch.cat(list(map(scores_of, units[first:], each))))
        elif not sees_raw:
            outputs.append(channel_means(arranged(read, kept[read.name], count)))
        elif at_once and len(filled) == count:
            outputs.append(kept[WHOLE])
        else:
            outputs.append(arranged(read, floats_in(kept[WHOLE])[read.place[2]], count))
    scores = _scores(net, outputs[0] if at_once else torch.cat(outputs), target, len(inputs))
    found: Any = [None]
    if scores.requires_grad:
        total = (scores.flatten() * signs[: scores.numel()].to(scores)).sum()
        with running(BACKWARD):
            found = torch.autograd.grad(total, leaves, allow_unused=True)
    if any(part is None for part in found):
        if cut is None:
            raise no_gradient(net, read)
        raise FeatvizError(
            f"'{read.name}' doesn't depend on '{cut.name}', so there is no gradient there.",
            "wrt must name a layer on the way to the output that is explained.",
        )
    if guided and not rule.used:
        raise FeatvizError(
            f"guided backprop changes only ReLUs, and no ReLU is on the way to '{read.name}'.",
            "Leave out guided to get the plain gradient.",
        )
    axis = _batch_axis(cut)
    if cut is not None and len(inputs) < net.probe.smallest_batch:
        found = [found[0].chunk(2, axis)[0]]
    return torch.cat(found, axis).to(inputs.device)


def _scores(net: Network, output: Any, target: _Targets, count: int) -> Tensor:
    if isinstance(target, list):
        return output
    if callable(target):
        with running("the target function"), StraysMoved(net.weight.device):
            scores = target(output)
        if not isinstance(scores, Tensor) or scores.numel() not in (1, count):
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise FeatvizError(
                f"target must return one value for each of {count} inputs, not {got}."
            )
        return scores
    if target is None:
        return output.gather(1, output.argmax(1, keepdim=True))
    return output.gather(1, target.to(output.device)[:, None])
