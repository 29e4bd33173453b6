"""One traced forward pass, and what is kept of each tensor that it makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import out_of_memory
from featviz.network.hooks import hookable, listening
from featviz.network.layer import Mark, Place
from featviz.network.modes import NoDropout
from featviz.network.outputs import floats_in
from featviz.network.probing.tracer import Tracer

_SAMPLE = 512


@dataclass
class Seen:
    shape: tuple[int, ...]
    mark: Mark | None
    main: bool
    samples: list[Tensor]  # of the whole tensor, or of each half of its batch axis
    batch: int | None
    ragged: bool
    fed: tuple[int, ...]  # the sources of the module's inputs
    rows: Tensor | None  # a sum of each row, in a model that joins fixed rows to the batch


@dataclass
class Pass:
    tracer: Tracer
    dropout: NoDropout
    seen: dict[Place, Seen] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    fed: dict[str, int] = field(default_factory=dict)  # module -> the values it was given
    error: Exception | None = None


def record(
    module: nn.Module, forward: Callable[[Tensor], Any], inputs: Tensor, single: Pass | None
) -> Pass:
    run = Pass(Tracer(inputs), NoDropout())

    def note(name: str, call: int, args: Any, output: Any) -> None:
        run.tracer.paused = True
        run.calls[name] += 1
        fed = run.tracer.marks.get(args[0]) if args and isinstance(args[0], Tensor) else None
        given = [run.tracer.marks.get(tensor) for tensor in floats_in(args).values()]
        if fed:
            run.fed[name] = fed.values
        for index, (path, tensor) in enumerate(floats_in(output).items()):
            earlier = single.seen.get((name, call, path)) if single else None
            batch = _doubled_axis(earlier.shape, tensor.shape) if earlier else None
            halves = [tensor] if batch is None else tensor.chunk(2, batch)
            samples = [
                half.flatten()[:: half.numel() // _SAMPLE | 1].cpu().double() for half in halves
            ]
            samples = [sample.clone() for sample in samples]
            mark = run.tracer.marks.get(tensor)
            has_rows = run.tracer.joined_rows and tensor.ndim > 1
            rows = tensor.flatten(1).cpu().double().abs().sum(1) if has_rows else None
            run.seen[name, call, path] = Seen(
                tuple(tensor.shape),
                mark,
                not index,
                samples,
                batch,
                run.tracer.ragged,
                tuple(dict.fromkeys(mark.source for mark in given if mark)),
                rows,
            )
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


def independent(single: Seen, double: Seen) -> bool:
    (alone,), (first, second) = single.samples, double.samples
    error, apart, size = (
        x.nan_to_num(0, 0, 0).norm() for x in (first - alone, first - second, alone)
    )
    return bool(error <= 0.01 * apart + 1e-5 * size)


def differs(one: Seen, other: Seen) -> bool:
    first, second = (seen.samples[0].nan_to_num(0, 0, 0) for seen in (one, other))
    return one.shape != other.shape or bool((first - second).norm() > 1e-4 * first.norm())
