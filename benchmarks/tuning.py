"""What tuning and scoring cost on ResNet-18: python -m benchmarks.tuning"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import featviz as fv
from benchmarks.measuring import apart, in_turns, print_table

SIDE = 96


class Noise(Dataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        return torch.rand(3, SIDE, SIDE)


def score(count: int) -> None:
    fv.score(fv.load("resnet18", shape=(3, SIDE, SIDE)), fv.channel("conv3", "all"), Noise(count))


def cost(net: fv.Network, layer: str) -> list[object]:
    """The bare pass gets its stimuli ready-made, and stops at the layer."""
    stimuli = fv.tuning(net, fv.channel(layer))[0].bench.stimuli
    batches = [net.normalize(x) for x in stimuli.batches(8)]
    names = [name for name, _ in net.module.named_children()]
    cut = nn.Sequential(*list(net.module.children())[: names.index(layer) + 1])
    bare = torch.no_grad()(lambda: [cut(x).shape for x in batches])
    own, floor = in_turns([lambda: fv.tuning(net, fv.channel(layer, "all")), bare], 2)
    return [layer, stimuli.count, own, floor, own / floor]


if __name__ == "__main__":
    resnet = fv.load("resnet18", shape=(3, SIDE, SIDE))
    rows = [cost(resnet, layer) for layer in ("layer1", "layer2", "layer3")]
    print_table(["Layer", "Stimuli", "Tuning, s", "Bare, s", "Ratio"], rows)
    print_table(["Scored images", "Peak MB"], [[x, apart(score, x)[1]] for x in (500, 5000)])
