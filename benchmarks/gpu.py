"""Check and time the GPU path, with no network: python -m benchmarks.gpu

It runs the CUDA tests, and checks that the tuned paths draw as strongly as the plain one. It then
writes pictures a second, a survey's time and a contact sheet to a folder. It exits with 1 if a
check fails.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from huggingface_hub import try_to_load_from_cache

import featviz as fv
from benchmarks.measuring import in_turns, print_table, timed
from benchmarks.scores import contact_sheet
from benchmarks.subjects import FAMILIES, OUT
from featviz import methods
from featviz.objectives.terms import channel_means
from featviz.optimize.batches import Batches
from featviz.optimize.request import Request

_PATHS = {"plain": "none", "tuned": "tuned", "tuned, graphs": "graphs"}
_AS_STRONG = 0.9  # the least median rise over the baseline, as a share of the plain path's
_SURVEY_SECONDS, _TEST_WORKERS = 60, 4
_VIT = "vit_base_patch16_224"  # timm's, which can be built without a download


@dataclass(frozen=True)
class Workload:
    layers: dict[str, str]  # the table's columns
    surveyed: list[str]
    units: int  # of each layer, in the table
    steps: int | None


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--weights", help="timm's resnet18; by default the cached one, else glyphs")
    parser.add_argument("--quick", action="store_true", help="few small pictures, for a CPU")
    parser.add_argument("--out", type=Path, default=OUT / "gpu")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    weights = options.weights or try_to_load_from_cache(
        "timm/resnet18.a1_in1k", "model.safetensors"
    )
    if isinstance(weights, str):
        shape = (3, 96, 96) if options.quick else None
        net = fv.load("resnet18", weights=weights, shape=shape, device=options.device)
        layers, surveyed = ("conv2", "conv4", "fc"), ["layer?.?", "fc"]
    else:
        net = fv.load("glyphs", device=options.device)
        layers, surveyed = ("conv2", "conv4", "fc2"), ["all"]
    columns = dict(zip(("conv2", "conv4", "classes"), layers, strict=True))
    work = Workload(columns, surveyed, *((2, 8) if options.quick else (64, None)))
    options.out.mkdir(parents=True, exist_ok=True)

    with contextlib.redirect_stdout(io.StringIO()) as report:
        on_cuda = net.device.type == "cuda"
        card = torch.cuda.get_device_name(net.device) if on_cuda else net.device.type
        print(f"{net.name} on {card}, PyTorch {torch.__version__}\n")
        faults = _run_cuda_tests() if on_cuda else []
        faults += _compare_paths(net, work, options.out / "paths.png")
        _time_families(options.device, work)
        _time_survey(net, work)
        print("\n".join(f"FAILED: {fault}" for fault in faults) or "All checks passed.")
    (options.out / "report.md").write_text(report.getvalue(), encoding="utf-8")
    print(f"{report.getvalue()}\nThe report and contact sheet are in {options.out}")
    sys.exit(bool(faults))


def _run_cuda_tests() -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", str(_TEST_WORKERS)]
    code = subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    return [f"the CUDA tests ended with {code}"] if code else []


def _compare_paths(net: fv.Network, work: Workload, sheet: Path) -> list[str]:
    """Print each path's pictures a second and strength, and return what fell short."""
    table: dict[str, list[str]] = {name: [] for name in (*_PATHS, "floor")}
    rows, faults = [], []
    for column, layer in work.layers.items():
        count = min(work.units, net.layers(layer)[0].channels or 1)
        objective, plain = fv.channel(layer, range(count)), None
        for name, allowed in _PATHS.items():
            with mock.patch.dict(os.environ, FEATVIZ_FAST_PATHS=allowed):
                fv.render(net, objective, steps=3 if work.steps is None else 1)  # plans and caches
                draw = functools.partial(fv.render, net, objective, steps=work.steps)
                seconds, results = timed(draw)
            rises = [(x.activation or 0) - (x.baseline or 0) for x in results]
            plain = plain or rises
            shares = [own / other for own, other in zip(rises, plain, strict=True) if other > 0]
            strength = statistics.median(shares or [0])
            taken = "graphs" in results[0].fast_paths or allowed != "graphs"
            note = "" if taken else ", none captured"
            table[name].append(f"{count / seconds:.1f} ({strength:.2f}{note})")
            rows.append((f"{column}, {name}", [x.image for x in results[:8]]))
            if strength < _AS_STRONG or any(x.status == "failed" for x in results):
                faults.append(f"{name} has {strength:.2f} of plain's strength at {column}")
        table["floor"].append(f"{1 / _floor(net, layer, count, work.steps):.1f}")
    header = ["pictures a second (strength)", *work.layers]
    print_table(header, [[name, *cells] for name, cells in table.items()])
    contact_sheet(rows, sheet)
    return faults


def _floor(net: fv.Network, layer: str, count: int, steps: int | None) -> float:
    """Seconds a picture for the tuned copy's bare passes, at the same sizes, steps and batch."""
    with net.borrow():
        request = Request.of(net, methods.load("pyramid"), steps=steps)
        batches = Batches(request, next(fv.channel(layer).units(net)))
        plan, count = batches.plan, min(count, batches.size)
        batches.fast.choose(range(count))

        def passes(inputs: torch.Tensor) -> None:
            values = plan.net.reader.activations(inputs, plan.layers)[plan.target.name]
            torch.autograd.grad(channel_means(values).diagonal().sum(), inputs)

        total = 0.0
        for stage in (stage for stage in plan.stages if stage.steps):
            inputs = torch.randn(count, net.shape[0], *plan.view_space(stage.space))
            action = functools.partial(passes, inputs.to(plan.net.weight).requires_grad_())
            total += stage.steps * in_turns([action], 5)[0]
    return total / count


def _time_families(device: str, work: Workload) -> None:
    """Class pictures a second. The weights are random, so that no file is needed."""
    rows = []
    for name in FAMILIES if work.steps is None else ["mobilenet"]:
        architecture = _VIT if name == "vit" else FAMILIES[name].weights
        net = fv.load(f"timm:{architecture}", weights="none", device=device)
        objective = fv.channel(None, range(work.units))
        fv.render(net, objective, steps=3, progress=False)
        draw = functools.partial(fv.render, net, objective, steps=work.steps, progress=False)
        seconds, (first, *_) = timed(draw)
        rows.append([name, work.units / seconds, first.precision, ", ".join(first.fast_paths)])
    print_table(["Family", "Classes a second", "Precision", "Fast paths"], rows)


def _time_survey(net: fv.Network, work: Workload) -> None:
    """Draw and store whole layers, the first ones first, until all are done or time is up."""
    layers, drawn, total = net.layers(work.surveyed), 0, 0.0
    with tempfile.TemporaryDirectory() as out:
        for layer in layers:
            objective = fv.channel(layer.name, "all" if work.steps is None else 0)
            seconds, summary = timed(
                functools.partial(fv.survey, net, objective, out, steps=work.steps)
            )
            drawn, total = drawn + summary.drawn, total + seconds
            if total > (_SURVEY_SECONDS if work.steps is None else 5):
                break
    every = sum(layer.channels or 0 for layer in layers)
    print(f"A survey drew and stored {drawn:,} of {every:,} units in {total:.1f} s.\n")


if __name__ == "__main__":
    main()
