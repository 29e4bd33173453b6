"""Whether a CPPN converges, on random units of ResNet-18: python -m benchmarks.cppn"""

from __future__ import annotations

import torch

import featviz as fv
from benchmarks.measuring import print_table, timed
from benchmarks.subjects import OUT

LAYERS, UNITS, SIZE = ("layer1", "layer2", "layer3", "layer4", "fc"), 4, 128

if __name__ == "__main__":
    net, rows, drawn = fv.load("resnet18"), [], []
    for layer in net.layers(list(LAYERS)):
        chosen = torch.randperm(layer.channels, generator=torch.Generator().manual_seed(1))[:UNITS]
        units = fv.channel(layer.name, chosen)
        (usual_time, usual), (time, own) = (
            timed(lambda x=x, units=units: fv.render(net, units, x, SIZE))
            for x in ("pyramid", "cppn")
        )
        rises = [torch.tensor([x.activation - x.baseline for x in side]) for side in (own, usual)]
        shares, risen = rises[0] / rises[1], sum(x.status == "ok" for x in own)
        rows.append(
            [layer.name, risen, float(shares.min()), float(shares.mean()), time / usual_time]
        )
        drawn += own
    OUT.mkdir(parents=True, exist_ok=True)
    fv.grid(drawn, 10, OUT / "cppn.png")
    print_table(["Layer", "Rose", "Least rise, over the default's", "Mean", "Time"], rows)
