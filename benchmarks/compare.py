"""featviz beside its peers, in one run: python -m benchmarks.compare --help

Rows: any featviz method, `pyramid:0.5` for half its steps, `maco:views=4` for one setting,
`lucent` as shipped, `expert` (lucent frozen, batched and cut), `lucent-cut` (the expert,
stopped at the first row's seconds) and `dreamlens`.
"""

from __future__ import annotations

import argparse
import math
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import judges, references, scores
from benchmarks.contestants import Contest, Entry, enter
from benchmarks.measuring import apart, print_table
from benchmarks.subjects import OUT, SIZE, subject

_ROWS = ["pyramid", "lucent", "expert"]
_NAMES = {"pyramid": "featviz", "expert": "lucent, expert", "lucent-cut": "lucent, cut short"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", choices=["resnet18", "resnet50", "vit"])
    parser.add_argument("--seed", type=int, default=1, help="draws the channels; 0 is for tuning")
    parser.add_argument("--channels", type=int, default=8, help="for each layer")
    parser.add_argument(
        "--classes", type=int, default=0, help="more of the last layer, for the judges"
    )
    parser.add_argument("--layers", nargs="+")
    parser.add_argument("--rows", nargs="+", default=_ROWS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--full", action="store_true", help="draw and time all of lucent's steps")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    if options.device != "cpu" and not torch.cuda.is_available():
        print("skipped: no CUDA GPU on this machine")
        return
    if options.device == "cpu" and torch.cuda.is_available():
        raise SystemExit(
            "lucent always takes a GPU. Use --device cuda, or CUDA_VISIBLE_DEVICES=''."
        )
    on = subject(options.model, options.device)
    units = {
        layer: on.channels(
            layer, max(options.channels, options.classes * (layer == on.head)), options.seed
        )
        for layer in options.layers or on.layers
    }
    contest = Contest(options.model, units, options.device, options.precision, options.full)
    entries: dict[str, Entry] = {}
    peaks: dict[str, float] = {}
    for row in options.rows:
        budgets = entries[options.rows[0]].seconds if entries else {}
        entries[row], peaks[row] = apart(enter, row, contest, budgets)
    name = f"{options.model}-seed{options.seed}-{options.rows[0]}"
    points = _report(contest, entries, peaks, options.channels)
    for start, layer in enumerate(units):
        rows = [
            (f"{layer}, {_NAMES.get(row, row)}", entries[row].pictures[layer][:8])
            for row in entries
            if entries[row].pictures
        ]
        scores.contact_sheet(rows, OUT / f"{name}-{start}-{layer}.png", SIZE)
    _plot(points, OUT / f"{name}.png", options.model)
    print(f"contact sheets and plot: {OUT / name}*.png")


def _report(
    contest: Contest, entries: dict[str, Entry], peaks: dict[str, float], each: int
) -> dict[str, tuple[float, float]]:
    """Print the tables, and return each row's seconds and strength over the inner layers."""
    on, units = subject(contest.model, contest.device), contest.units
    inner = [layer for layer in units if layer != on.head] or list(units)
    lucents = {x: references.activations(on, x, units[x][:each]) for x in units}
    dead = sum(len(x) - len(scores.strengths(x, x)) for x in lucents.values())
    threads = torch.get_num_threads()
    print(f"{threads} threads, {contest.precision}; lucent left {dead} units dead\n")
    summary, by_layer, judged, points = [], [], [], {}
    for row, entry in entries.items():
        name, looks, own = _NAMES.get(row, row), ["–", "–"], lucents
        pictures = {x: F.interpolate(p, SIZE, mode="area") for x, p in entry.pictures.items()}
        if pictures:  # lucent's are not drawn again without --full
            own = {
                x: scores.warped_activation(on, x, units[x][:each], pictures[x][:each])
                for x in units
            }
            every = torch.cat([pictures[x][: each or None] for x in inner])
            looks = [f"{scores.roughness(every):.0%}", f"{scores.burnt(every):.1%}"]
        if on.head in pictures:
            ranks = judges.judge(units[on.head], pictures[on.head])
            judged.append([name, len(units[on.head]), entry.seconds[on.head], *ranks.cells()])
        strengths = {x: scores.strengths(own[x], lucents[x]) for x in units}
        strength = _median([value for x in inner for value in strengths[x]])
        seconds, speed = statistics.mean(entry.seconds[x] for x in inner), "–"
        if "lucent" in entries:
            speed = f"{statistics.mean(entries['lucent'].seconds[x] for x in inner) / seconds:.1f}×"
        summary.append([name, seconds, speed, strength, *looks, f"{peaks[row]:.0f}"])
        cells = [f"{entry.seconds[x]:.1f} s, {_median(strengths[x]):.2f}" for x in units]
        by_layer.append([name, *cells])
        for index, floor in enumerate(("floor", "floor, fast kernels") if entry.floors else ()):
            floors = {x: entry.floors[x][index] for x in units}
            shares = [f"{floors[x]:.1f} s, {floors[x] / entry.seconds[x]:.0%}" for x in units]
            by_layer.append([floor, *shares])
        points[name] = seconds, strength
    print_table(["", "s a picture", "speed", "strength", "rough", "burnt", "peak MB"], summary)
    print_table(["seconds, strength", *units], by_layer)
    if judged:
        print_table(["", "classes", "seconds", "ViT top 1", "SigLIP top 1", "SigLIP rank"], judged)
    return points


def _median(values: list[float]) -> float:
    return statistics.median(values) if values else math.nan


def _plot(points: dict[str, tuple[float, float]], path: Path, model: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, (seconds, strength) in points.items():
        ours = not name.startswith(("lucent", "dreamlens"))
        axes.plot(seconds, strength, "o", color="#4b3fd1" if ours else "#888", markersize=8)
        variant = ours and name != "featviz"
        label = "featviz, " + name.replace("pyramid:", "steps × ") if variant else name
        rise = -15 if name == "lucent" else 8
        axes.annotate(
            label, (seconds, strength), (0, rise), textcoords="offset points", ha="center", size=9
        )
    axes.set(xscale="log", ylim=(0, 1.25), xlabel=f"seconds a picture ({model})", ylabel="strength")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(path)


if __name__ == "__main__":
    main()
