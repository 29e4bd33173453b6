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

from benchmarks import peers, scores
from benchmarks.contestants import Contest, Entry, enter
from benchmarks.measuring import apart, print_table
from benchmarks.subjects import OUT, SIZE, subject

_ROWS = ["pyramid", "lucent", "expert", "pyramid:0.4", "lucent-cut", "dreamlens", "fourier"]
_NAMES = {"pyramid": "featviz", "expert": "lucent, expert", "lucent-cut": "lucent, cut short"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", choices=["resnet18", "resnet50", "vit"])
    parser.add_argument("--seed", type=int, default=1, help="draws the channels; 0 is for tuning")
    parser.add_argument("--channels", type=int, default=4, help="for each layer")
    parser.add_argument(
        "--classes", type=int, default=0, help="more of the last layer, for transfer"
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
    references = {layer: peers.reference(on, layer, channels) for layer, channels in units.items()}
    contest = Contest(options.model, units, options.device, options.precision, options.full)
    entries: dict[str, Entry] = {}
    peaks: dict[str, float] = {}
    for row in options.rows:
        budgets = entries[options.rows[0]].seconds if entries else {}
        entries[row], peaks[row] = apart(enter, row, contest, budgets)
        entries[row].pictures = entries[row].pictures or references
    name = f"{options.model}-seed{options.seed}-{options.rows[0]}"
    points = _report(contest, entries, peaks, references, options.channels)
    for start, layer in enumerate(units):
        rows = [
            (f"{layer}, {_NAMES.get(row, row)}", entries[row].pictures[layer][:8])
            for row in entries
        ]
        scores.contact_sheet(rows, OUT / f"{name}-{start}-{layer}.png", SIZE)
    _plot(points, OUT / f"{name}.png", options.model)
    print(f"contact sheets and plot: {OUT / name}*.png")


def _report(
    contest: Contest,
    entries: dict[str, Entry],
    peaks: dict[str, float],
    references: dict[str, torch.Tensor],
    each: int,
) -> dict[str, tuple[float, float]]:
    """Print the tables, and return each row's seconds and strength."""
    on, units = subject(contest.model, contest.device), contest.units
    lucents = {x: scores.warped_activation(on, x, units[x], references[x]) for x in units}
    dead = sum(len(units[x]) - len(scores.strengths(lucents[x], lucents[x])) for x in units)
    print(
        f"{torch.get_num_threads()} threads, {contest.precision}; lucent left {dead} units dead\n"
    )
    summary, by_layer, points = [], [], {}
    for row, entry in entries.items():
        pictures = {x: F.interpolate(p, SIZE, mode="area") for x, p in entry.pictures.items()}
        own = {x: scores.warped_activation(on, x, units[x], pictures[x]) for x in units}
        # Each layer weighs the same, however many classes are drawn for transfer.
        strength = _median(
            [s for x in units for s in scores.strengths(own[x][:each], lucents[x][:each])]
        )
        seconds = statistics.mean(entry.seconds.values())
        speed = transfer = "–"
        if "lucent" in entries:
            speed = f"{statistics.mean(entries['lucent'].seconds.values()) / seconds:.1f}×"
        if contest.model == "resnet18" and on.head in units:
            transfer = "{:.0%} / {:.0%}".format(*scores.transfer(units[on.head], pictures[on.head]))
        every = torch.cat([pictures[x][:each] for x in units])
        looks = f"{scores.roughness(every):.0%}", f"{scores.burnt(every):.1%}"
        summary.append(
            [
                _NAMES.get(row, row),
                seconds,
                speed,
                strength,
                transfer,
                *looks,
                f"{peaks[row]:.0f}",
            ]
        )
        cells = [
            f"{entry.seconds[x]:.1f} s, {_median(scores.strengths(own[x], lucents[x])):.2f}"
            for x in units
        ]
        by_layer.append([_NAMES.get(row, row), *cells])
        for index, floor in enumerate(("floor", "floor, fast kernels") if entry.floors else ()):
            shares = [
                f"{entry.floors[x][index]:.1f} s, {entry.floors[x][index] / entry.seconds[x]:.0%}"
                for x in units
            ]
            by_layer.append([floor, *shares])
        points[_NAMES.get(row, row)] = seconds, strength
    print_table(
        ["", "s a picture", "speed", "strength", "transfer", "rough", "burnt", "peak MB"], summary
    )
    print_table(["seconds, strength", *units], by_layer)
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
