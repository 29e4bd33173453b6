"""Whether circuits and crops hold when they are tested: python -m benchmarks.circuits PHOTOS

Removals and blankings are made with plain hooks on the plain model.
"""

from __future__ import annotations

import argparse
import functools
import random
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

import featviz as fv
from benchmarks.measuring import in_turns, print_table
from benchmarks.subjects import SIZE, Cut, Subject, subject
from featviz.features.circuits.analysis import Measuring, Stimuli
from featviz.features.exemplars.analysis import Exemplars, ExemplarScan
from featviz.network.batching import Batching
from featviz.objectives import Objective

_PAIRS = {
    "resnet18": ("layer4", "layer3"),
    "vit": ("vit.layers.5.mlp.activation_fn", "vit.layers.4"),
}
_CROPPED_LAYERS = ("layer1", "layer2", "layer3", "layer4")


def without(on: Subject, layer: str, source: str, channels: Tensor, pictures: Tensor) -> Tensor:
    def remove(_module: object, _args: object, output: Tensor) -> Tensor:
        return output.index_fill(1 if output.ndim == 4 else 2, channels, 0)

    with on.model.get_submodule(source).register_forward_hook(remove):
        return on.read(layer, pictures).mean(0)


def bare_passes(on: Subject, layer: str, source: str, channel: int, pictures: Tensor) -> None:
    """One forward pass, the backward pass as far as the source, and one more for the removal."""
    kept: list[Tensor] = []

    def cut(_module: object, _args: object, output: Tensor) -> Tensor:
        kept.append(output.detach().requires_grad_())
        return kept[0].clone()

    with on.model.get_submodule(source).register_forward_hook(cut):
        torch.autograd.grad(Cut(on.model, layer)(on.normalize(pictures))[:, channel].sum(), kept)
    on.read(layer, pictures)


def blanking_counts(on: Subject, unit: Exemplars, picture: Tensor, box: Sequence[float]) -> bool:
    """Whether graying the crop lowers the unit more than graying a random region of its size."""
    top, left, bottom, right = (round(SIZE * edge) for edge in box)
    rng, both = random.Random(f"{unit.layer}{unit.channel}"), picture.repeat(2, 1, 1, 1)
    y, x = rng.randint(0, SIZE - bottom + top), rng.randint(0, SIZE - right + left)
    both[0, :, top:bottom, left:right] = both[1, :, y : y + bottom - top, x : x + right - left] = (
        0.5
    )
    own, other = on.read(unit.layer, both)[:, unit.channel]
    return bool(own < other)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder")
    parser.add_argument("--model", default="resnet18", choices=list(_PAIRS))
    parser.add_argument("--units", type=int, default=30)
    parser.add_argument("--top", type=int, default=8)
    options = parser.parse_args()
    on, (layer, source) = subject(options.model), _PAIRS[options.model]
    net = fv.Network(on.model, (3, SIZE, SIZE), mean=on.mean, std=on.std, device="cpu")
    chosen = [fv.channel(layer, on.channels(layer, options.units, 1))]
    if options.model == "resnet18":  # 50 units in all, for the crops
        chosen += [
            fv.channel(x, on.channels(x, 13 - i % 2, 2)) for i, x in enumerate(_CROPPED_LAYERS)
        ]
    every = Objective(lambda net: (unit for part in chosen for unit in part.units(net)))
    search = ExemplarScan.of(net, every, options.photos, options.top, None, "auto", "auto")

    with net.borrow():
        found = list(map(search.with_unit, search.units, search.find(search.units)))
        measuring, listed, active = Measuring(net, source, False, Batching(options.top)), [], []
        for unit, evidence in zip(search.units[: options.units], found, strict=False):
            pictures = evidence.load([photo.index for photo in evidence.strongest])
            measure = functools.partial(measuring.circuit, unit, Stimuli(pictures))
            circuit = measure()
            busiest = on.read(source, pictures).mean(0).topk(5).indices
            for shares, channels in ((listed, circuit.effects.topk(5).indices), (active, busiest)):
                left = float(without(on, layer, source, channels, pictures)[unit.channel])
                shares.append((circuit.score - left) / abs(circuit.score))
        bare = functools.partial(bare_passes, on, layer, source, unit.channel, pictures)
        own, floor = in_turns([measure, bare], 5)
    header = [
        "photos",
        "the five listed take",
        "the five most active take",
        "time over bare passes",
    ]
    print_table(header, [[found[0].count, *map(statistics.median, (listed, active)), own / floor]])
    wins = [
        blanking_counts(on, x, x.load([x.strongest[0].index]), x.strongest[0].box)
        for x in found[options.units :]
    ]
    if wins:
        print(f"Blanking the crop beats a random region for {sum(wins)} of {len(wins)} units.")


if __name__ == "__main__":
    main()
