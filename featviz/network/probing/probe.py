"""Learn a model by running it: what is called, and what each output's axes mean.

One pass takes a single image and one takes two. The axis that doubles is the batch, and the
first image must give the same numbers in both, or the layer gets its images one at a time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import FeatvizError, brief
from featviz.images.resampling import resize
from featviz.network.hooks import hookable
from featviz.network.layer import Layer, Mark, Place
from featviz.network.layout import Layout
from featviz.network.modes import GATE
from featviz.network.probing.recording import Pass, Seen, differs, independent, record
from featviz.network.probing.tracer import Tracer

OUTPUT = "output"


@dataclass(frozen=True)
class Probe:
    layers: dict[str, Layer]  # in call order
    calls: Counter[str]
    conv_norms: dict[str, str]  # convolution -> the batch norm that alone reads it
    norm_after: dict[str, str]  # layer -> a batch norm of any class that has its statistics
    smallest_batch: int
    dropout: bool
    cut_into_patches: bool
    functions: set[str]  # the names of those that the input goes through
    gate_after: dict[str, Layer]  # layer -> the output of the gate that its units then pass
    consumed: set[int]  # the sources of marks that later layers make new features from
    merged: dict[int, set[int]]  # the source of a sum or a join -> those of its parts
    softmaxed: list[int]  # the values of marks that a softmax takes as its classes
    selects: bool  # it picks among its results, as a detector does, so their number varies
    samples: bool  # the same input gives different outputs
    first_width: int | None  # the channels that its first convolution takes
    special_tokens: dict[int, tuple[int, int, int]]  # as the tracer has them


def probe_pictures(shape: tuple[int, ...]) -> Tensor:
    """Two fixed and very different pictures, each with coarse and fine detail."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(2, shape[0], *[4] * len(shape[1:]), generator=generator)
    pictures = 0.4 * resize(coarse, shape[1:]) + 0.3 * torch.rand(2, *shape, generator=generator)
    pictures[1] += 0.3
    return pictures


def probe(module: nn.Module, forward: Callable[[Tensor], Any], inputs: Tensor) -> Probe:
    """`inputs` are the probe pictures, as the model receives them."""
    first_error = None
    for smallest in (1, 2):  # a bare squeeze() drops or breaks the batch axis of one image
        single = record(module, forward, inputs[[0] * smallest], None)
        first_error = first_error or single.error
        if single.error is None:
            double = record(module, forward, inputs.repeat_interleave(smallest, 0), single)
            shared = single.seen.keys() & double.seen.keys()
            if all(len(single.seen[p].shape) == len(double.seen[p].shape) for p in shared):
                break
            if smallest == 1 and double.error is not None:
                break
    if single.error is not None:
        raise FeatvizError(
            f"the model can't run on an input of the shape {list(inputs.shape[1:])}.",
            brief(first_error or single.error),
            "If that isn't its shape, set input.shape=[channels,height,width] (shape= in Python).",
            "If it takes more than one tensor, give forward= a method's name or a function.",
        ) from first_error
    loops = any(count > single.calls[name] for name, count in double.calls.items())
    parts = {**hookable(module), "": module}
    layers = {}
    for place, seen in single.seen.items():
        other = None if loops else double.seen.get(place)
        layer = _describe(place, seen, other, single, parts, smallest)
        layers[layer.name] = layer
    samples = False
    if not all(layer.batched for layer in layers.values() if layer.mark and layer.layout):
        again = record(module, forward, inputs[[0] * smallest], None).seen
        samples = any(differs(seen, again.get(place, seen)) for place, seen in single.seen.items())
    if single.tracer.joined_rows:
        other_picture = record(module, forward, inputs[[1] * smallest], None).seen
        for name, layer in layers.items():
            layers[name] = _own_rows(
                layer, single.seen[layer.place], other_picture.get(layer.place)
            )
    return Probe(
        layers,
        single.calls,
        _conv_norms(single, parts),
        _norm_after(layers, single, parts),
        smallest,
        single.dropout.found,
        single.tracer.cut_into_patches,
        single.tracer.called,
        _gates_after(layers, single.tracer),
        single.tracer.consumed,
        single.tracer.merged,
        single.tracer.softmaxed,
        single.tracer.ragged,
        samples,
        single.tracer.first_width,
        single.tracer.special_tokens,
    )


def _own_rows(layer: Layer, seen: Seen, other: Seen | None) -> Layer:
    """Leave out the rows of the batch that are the same for another picture."""
    layout = layer.layout
    if not (layout and other and other.shape == seen.shape) or layout.batch or layout.channel == 0:
        return layer
    if seen.rows is None or other.rows is None:
        return layer
    moved = (seen.rows != other.rows).nonzero().flatten().tolist()
    if len(moved) in (0, len(seen.rows)):
        return layer
    rows = moved[0], moved[-1] + 1
    own = (
        replace(layout, batch=0, skip=(0, 0), rows=rows)
        if len(moved) == len(range(*rows))
        else None
    )
    return replace(layer, layout=own, batch_axis=None)


def _describe(
    place: Place,
    single: Seen,
    double: Seen | None,
    run: Pass,
    parts: dict[str, nn.Module],
    smallest: int,
) -> Layer:
    module_name, call, path = place
    # A submodule may itself be named "output"; its real name wins.
    name = module_name or (OUTPUT if OUTPUT not in parts else f"model.{OUTPUT}")
    name += f"@{call}" * (run.calls[module_name] > 1) + f":{path}" * (not single.main)
    shape, mark = list(single.shape), single.mark
    batch = double.batch if double else None
    batched = double is not None and batch is not None and independent(single, double)
    batched = batched and not single.ragged
    if (
        mark is None
        and double is not None
        and batch is not None
        and not torch.equal(*double.samples)
    ):
        mark = Mark(axis=None, source=-1, values=-1)  # made by code that can't be traced
    axis = mark.axis if mark and mark.whole else None
    if double and double.mark and batch is not None:  # axes of length 1 are harder to follow
        axis = double.mark.axis if double.mark.whole else None
    part = parts[module_name]
    if mark and axis is None and single.main:
        axis = _own_axis(part, shape)
    if batch is None and single.ragged and len(shape) > 1 and axis not in (0, None):
        batch = 0  # a row for each thing that was found
    if batch is None:
        batch = next((i for i, n in enumerate(shape) if n == smallest and i != axis), None)
    if batch is not None:
        shape[batch] //= smallest
    layout = layout_of(shape, batch, axis, run.tracer.special_tokens) if mark else None
    weighted = next(part.parameters(), None) is not None
    kind = type(part).__name__
    return Layer(
        name,
        kind,
        tuple(shape),
        layout,
        place,
        single.main,
        batch if batched else None,
        mark,
        weighted,
        _width(part),
        single.fed,
    )


def _own_axis(part: nn.Module, shape: list[int]) -> int | None:
    """A convolution's or linear layer's feature axis, which needs no trace."""
    if isinstance(part, nn.modules.conv._ConvNd):
        axis = len(shape) - len(part.kernel_size) - 1
    else:
        axis = len(shape) - 1 if isinstance(part, nn.Linear) else -1
    return axis if axis >= 0 and shape[axis] == _width(part) else None


def _width(part: nn.Module) -> int | None:
    """The number of features that this module declares, or the last one in it that declares any."""
    names = "out_channels", "out_features", "num_features", "embed_dim"
    found = (vars(inner).get(name) for inner in (part, *[*part.modules()][::-1]) for name in names)
    return next((width for width in found if isinstance(width, int)), None)


def _gates_after(layers: dict[str, Layer], tracer: Tracer) -> dict[str, Layer]:
    by_source = defaultdict(list)
    for call in tracer.gates:
        by_source[call.mark.source].append(call)
    found = {}
    for layer in layers.values():
        mark, layout = layer.mark, layer.layout
        if not (mark and layout and layout.channel is not None):
            continue
        gate = next((x for x in by_source[mark.source] if x.mark.values > mark.values), None)
        if gate and (len(gate.shape), gate.mark.axis) == (layout.ndim, layout.channel):
            place = GATE, gate.number, ""
            if gate.shape[layout.channel] == layer.channels:
                found[layer.name] = replace(layer, name=GATE, type=gate.name, place=place)
    return found


def layout_of(
    shape: list[int],
    batch: int | None,
    axis: int | None,
    special_tokens: dict[int, tuple[int, int, int]],
) -> Layout | None:
    others = [other for other in range(len(shape)) if other != batch]
    if len(others) <= 1:
        return Layout(len(shape), batch, others[0] if others else None)
    if axis not in others:
        return None
    layout = Layout(len(shape), batch, axis)
    if len(layout.positions) != 1:
        return layout
    lead, trail, amid = special_tokens.get(shape[layout.positions[0]], (0, 0, 0))
    return Layout(len(shape), batch, axis, (lead, trail), amid=amid)


def _conv_norms(run: Pass, parts: dict[str, nn.Module]) -> dict[str, str]:
    once = [name for name, count in run.calls.items() if count == 1]
    convs = {
        mark.values: name
        for name in once
        if isinstance(parts[name], nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and (seen := run.seen.get((name, 0, "")))
        and (mark := seen.mark)
        and run.tracer.uses[mark.values] == 1
    }
    return {
        convs[run.fed[name]]: name
        for name in once
        if parts[name]._buffers.get("running_var") is not None and run.fed.get(name) in convs
    }


def _norm_after(layers: dict[str, Layer], run: Pass, parts: dict[str, nn.Module]) -> dict[str, str]:
    makers = {x.mark.values: x for x in reversed(layers.values()) if x.mark}  # the innermost wins
    found = {}
    for name, values in run.fed.items():
        layer, variance = makers.get(values), parts[name]._buffers.get("running_var")
        if layer and variance is not None and variance.shape == (layer.channels,):
            found[layer.name] = name
    return {layer: norm for layer, norm in found.items() if run.calls[norm] == 1}
