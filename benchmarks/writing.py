"""How fast the store takes finished pictures: python -m benchmarks.writing

The bound beside it is encoding the same PNGs on all cores, in memory.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import nn

import featviz as fv
from benchmarks.measuring import in_turns, print_table
from featviz import methods
from featviz.features.render.results import record_of
from featviz.features.render.task import RenderTask
from featviz.objectives.objective import Selection
from featviz.optimize.request import Group, Request
from featviz.progress import Advance
from featviz.runner.destination import Destination
from featviz.runner.running import run_task
from featviz.runner.task import Output
from featviz.store import results

_UNITS = 1500


class _Instant(RenderTask):
    """Stands for a GPU that draws in no time."""

    result: fv.Result

    def compute(self, items: Iterator[Group], advance: Advance) -> Iterator[Output]:
        for (unit,) in items:
            result = dataclasses.replace(self.result)
            yield Output(unit, record_of(result), functools.partial(results.files_of, result))


def main() -> None:
    (result,) = fv.render(fv.load("resnet18"), fv.channel("conv3", 0))
    net = fv.Network(nn.Sequential(nn.Conv2d(3, _UNITS, 1)), (3, 4, 4))
    task = _Instant(
        Request.of(net, methods.load("pyramid")), Selection(fv.channel("0", "all"), net)
    )
    task.result = result

    def store() -> None:
        run_task(task, Destination(Path(tempfile.mkdtemp(dir=folder))))

    def encode() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda x: len(results.files_of(x)), [result] * _UNITS))

    with tempfile.TemporaryDirectory() as folder:
        stored, encoded = (_UNITS / seconds for seconds in in_turns([store, encode], 3))
    header = ["cores", "stored a second", "encoded a second", "share"]
    print_table(header, [[os.cpu_count(), f"{stored:.0f}", f"{encoded:.0f}", stored / encoded]])


if __name__ == "__main__":
    main()
