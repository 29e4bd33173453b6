"""The calls behind each stored folder: one for every kind of record that featviz writes.

To store a new format, run this at its first release: python -m tests.stored.calls FOLDER
"""

import inspect
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import featviz as fv
from tests.nets import brittle, half_dead, spread, wrap

PHOTOS = Path(__file__).with_name("photos")
GRADIENTS = ["model=glyphs", "task=gradients", f"images={PHOTOS}", "size=64", "device=cpu"]


def parameters(thing):
    """A signature in the form that api.json keeps."""
    found = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in found]


def signal_net():
    conv = nn.Conv1d(2, 1, 1)
    conv.weight.data[0, :, 0], conv.bias.data[0] = torch.tensor([1.0, -1.0]), 0
    return wrap(nn.Sequential(conv), (2, 16))


def surveys(out):
    """Yields each survey's name and summary."""
    net, one, other = fv.load("glyphs", device="cpu"), fv.channel("conv2", 1), fv.layer("conv1")
    vectors = torch.arange(48.0).view(2, 24) % 5 - 2
    small = {"size": 16, "steps": 6}
    objectives = {
        "channel": one,
        "neuron": fv.neuron("conv2", 3, at=(2, 5)),
        "layer": other,
        "direction": fv.direction("conv2", vectors, power=1),
        "custom": fv.custom("conv2", spread),
        "sum": one - 0.5 * other * fv.channel("conv1", 2),
        "variants": fv.diverse(one, 2),
        "frames": fv.interpolate(one, fv.channel("conv2", 2), 2),
    }
    for name, objective in objectives.items():
        yield name, fv.survey(net, objective, out, "fourier", **small)
    photo = PHOTOS / "ring.png"
    yield "dream", fv.survey(net, other, out, "dream", images=photo, **small)
    yield "invert", fv.survey(net, other, out, "invert", images=photo, **small)
    yield "animated", fv.survey(net, one, out, "maco_light", animate=True, **small)
    yield "signal", fv.survey(signal_net(), fv.channel("0"), out, "fourier", steps=6)
    yield "dead", fv.survey(wrap(half_dead()), fv.channel("1", 1), out, "fourier", steps=6)
    yield "failed", fv.survey(wrap(brittle()), fv.channel("out"), out, "fourier", steps=30, rate=1)


def scan(out):
    net = fv.load("glyphs", device="cpu")
    return fv.exemplars(net, fv.channel("conv2", 1), PHOTOS, top=2, out=out)


if __name__ == "__main__":
    print(*surveys(sys.argv[1]), scan(sys.argv[1]), sep="\n")
    subprocess.run([sys.executable, "-m", "featviz", *GRADIENTS, f"out={sys.argv[1]}"], check=True)
