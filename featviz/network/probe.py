"""Learn a model by running it: what is called, and what each output's axes mean.

One pass takes a single image and one takes two. The axis that doubles is the batch, and the
first image must give the same numbers in both, or the layer gets its images one at a time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import FeatvizError, brief, out_of_memory
from featviz.images.resampling import resize
from featviz.network.hooks import hookable, listening
from featviz.network.layout import Layout
from featviz.network.modes import NoDropout
from featviz.network.outputs import floats_in
from featviz.network.tracer import Mark, Tracer

OUTPUT = "output"
_SAMPLE = 512
Place = tuple[str, int, str]  # a module's name, which call of it, and the path into its output


@dataclass(frozen=True)
class Layer:
    """One tensor that a forward pass makes. `shape` is for a single image."""

    name: str
    type: str
    shape: tuple[int, ...]
    layout: Layout | None
    place: Place = field(repr=False)
    main: bool = field(repr=False)  # the first tensor of its call
    batch_axis: int | None = field(repr=False)  # None if images must pass one at a time
    mark: Mark | None = field(repr=False)  # None if it doesn't depend on the input
    weighted: bool = field(repr=False)

    @property
    def channels(self) -> int | None:
        if self.layout is None:
            return None
        return 1 if self.layout.channel is None else self.shape[self.layout.channel]

    @property
    def batched(self) -> bool:
        return (
            self.layout is not None
            and self.batch_axis is not None
            and self.layout.batch == self.batch_axis
        )

    @property
    def spatial(self) -> bool:
        return any(self.shape[axis] > 1 for axis in self.layout.positions) if self.layout else False

    @property
    def windows(self) -> int:
        """How many rows of the batch axis one image takes."""
        batch = self.layout.batch if self.layout else None
        return 1 if batch is None else self.shape[batch]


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


@dataclass
class _Seen:
    shape: tuple[int, ...]
    mark: Mark | None
    main: bool
    samples: list[Tensor]  # of the whole tensor, or of each half of its batch axis
    batch: int | None


@dataclass
class _Pass:
    tracer: Tracer
    dropout: NoDropout
    seen: dict[Place, _Seen] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    fed: dict[str, int] = field(default_factory=dict)  # module -> the values it was given
    error: Exception | None = None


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
        single = _record(module, forward, inputs[[0] * smallest], None)
        first_error = first_error or single.error
        if single.error is None:
            double = _record(module, forward, inputs.repeat_interleave(smallest, 0), single)
            shared = single.seen.keys() & double.seen.keys()
            if all(len(single.seen[p].shape) == len(double.seen[p].shape) for p in shared):
                break
            if smallest == 1 and double.error is not None:
                break
    if single.error is not None:
        raise FeatvizError(
            f"the model can't run on an input of the shape {list(inputs.shape[1:])}.",
            brief(first_error or single.error),
            "Set input.shape=[channels,height,width] (shape= in Python) to what it takes.",
            "If it takes more than one tensor, give forward= a method's name or a function.",
        ) from first_error
    loops = any(count > single.calls[name] for name, count in double.calls.items())
    parts = {**hookable(module), "": module}
    layers = {}
    for place, seen in single.seen.items():
        other = None if loops else double.seen.get(place)
        layer = _describe(place, seen, other, single, parts, smallest)
        layers[layer.name] = layer
    return Probe(
        layers,
        single.calls,
        _conv_norms(single, parts),
        _norm_after(layers, single, parts),
        smallest,
        single.dropout.found,
        single.tracer.cut_into_patches,
        single.tracer.called,
    )


def _record(
    module: nn.Module, forward: Callable[[Tensor], Any], inputs: Tensor, single: _Pass | None
) -> _Pass:
    run = _Pass(Tracer(inputs), NoDropout())

    def note(name: str, call: int, args: Any, output: Any) -> None:
        run.tracer.paused = True
        run.calls[name] += 1
        if args and isinstance(args[0], Tensor) and args[0] in run.tracer.marks:
            run.fed[name] = run.tracer.marks[args[0]].values
        for index, (path, tensor) in enumerate(floats_in(output).items()):
            earlier = single.seen.get((name, call, path)) if single else None
            batch = _doubled_axis(earlier.shape, tensor.shape) if earlier else None
            halves = [tensor] if batch is None else tensor.chunk(2, batch)
            samples = [
                half.flatten()[:: half.numel() // _SAMPLE | 1].cpu().double() for half in halves
            ]
            samples = [sample.clone() for sample in samples]
            mark = run.tracer.marks.get(tensor)
            run.seen[name, call, path] = _Seen(tuple(tensor.shape), mark, not index, samples, batch)
        run.tracer.paused = False

    try:
        with torch.no_grad(), listening(module, hookable(module), note), run.tracer, run.dropout:
            note("", 0, (), forward(inputs))
    except Exception as error:
        if out_of_memory(error):
            raise
        run.error = error
    return run


def _doubled_axis(single: tuple[int, ...], double: Any) -> int | None:
    if len(single) != len(double):
        return None
    changed = [axis for axis, length in enumerate(single) if length != double[axis]]
    return (
        changed[0] if len(changed) == 1 and double[changed[0]] == 2 * single[changed[0]] else None
    )


def _independent(single: _Seen, double: _Seen) -> bool:
    (alone,), (first, second) = single.samples, double.samples
    error, apart, size = (
        x.nan_to_num(0, 0, 0).norm() for x in (first - alone, first - second, alone)
    )
    return bool(error <= 0.01 * apart + 1e-5 * size)


def _describe(
    place: Place,
    single: _Seen,
    double: _Seen | None,
    run: _Pass,
    parts: dict[str, nn.Module],
    smallest: int,
) -> Layer:
    module_name, call, path = place
    # A submodule may itself be named "output"; its real name wins.
    name = module_name or (OUTPUT if OUTPUT not in parts else f"model.{OUTPUT}")
    name += f"@{call}" * (run.calls[module_name] > 1) + f":{path}" * (not single.main)
    shape, mark = list(single.shape), single.mark
    batch = double.batch if double else None
    batched = double is not None and batch is not None and _independent(single, double)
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
    if batch is None:
        batch = next((i for i, n in enumerate(shape) if n == smallest and i != axis), None)
    if batch is not None:
        shape[batch] //= smallest
    layout = _layout(shape, batch, axis, run.tracer.special_tokens) if mark else None
    part = parts[module_name]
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
    )


def _layout(
    shape: list[int],
    batch: int | None,
    axis: int | None,
    special_tokens: dict[int, tuple[int, int] | None],
) -> Layout | None:
    others = [other for other in range(len(shape)) if other != batch]
    if len(others) <= 1:
        return Layout(len(shape), batch, others[0] if others else None)
    if axis not in others:
        return None
    layout = Layout(len(shape), batch, axis)
    if len(layout.positions) != 1:
        return layout
    skip = special_tokens.get(shape[layout.positions[0]], (0, 0))
    return None if skip is None else Layout(len(shape), batch, axis, skip)


def _conv_norms(run: _Pass, parts: dict[str, nn.Module]) -> dict[str, str]:
    once = [name for name, count in run.calls.items() if count == 1]
    convs = {
        mark.values: name
        for name in once
        if type(parts[name]) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        and (seen := run.seen.get((name, 0, "")))
        and (mark := seen.mark)
        and run.tracer.uses[mark.values] == 1
    }
    return {
        convs[run.fed[name]]: name
        for name in once
        if type(parts[name]) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        and run.fed.get(name) in convs
    }


def _norm_after(
    layers: dict[str, Layer], run: _Pass, parts: dict[str, nn.Module]
) -> dict[str, str]:
    makers = {x.mark.values: x for x in reversed(layers.values()) if x.mark}  # the innermost wins
    found = {}
    for name, values in run.fed.items():
        layer, variance = makers.get(values), parts[name]._buffers.get("running_var")
        if layer and variance is not None and variance.shape == (layer.channels,):
            found[layer.name] = name
    return {layer: norm for layer, norm in found.items() if run.calls[norm] == 1}
