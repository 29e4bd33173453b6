"""What lucent's pictures score, which strength is measured against: python -m benchmarks.references

Drawing them takes over an hour, so their activations are kept in `references.json`. This command
draws and adds those that the file lacks. Delete the file to measure them all again.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import peers, scores
from benchmarks.subjects import Subject, subject

FILE = Path(__file__).with_suffix(".json")


def activations(on: Subject, layer: str, channels: Sequence[int]) -> Tensor:
    """Each unit's warped activation on lucent's 512-step picture of it."""
    table = json.loads(FILE.read_bytes()) if FILE.exists() else {}
    known = table.setdefault(on.name, {}).setdefault(layer, {})
    missing = [channel for channel in channels if str(channel) not in known]
    for start in range(0, len(missing), peers.EXPERT_BATCH):
        batch = missing[start : start + peers.EXPERT_BATCH]
        values = scores.warped_activation(on, layer, batch, peers.reference(on, layer, batch))
        known |= {str(c): round(x, 4) for c, x in zip(batch, values.tolist(), strict=True)}
        FILE.write_text(json.dumps(table, indent=1) + "\n")
    return torch.tensor([known[str(channel)] for channel in channels])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--layers", nargs="+")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--channels", type=int, default=8, help="for each layer")
    options = parser.parse_args()
    for model in map(subject, options.models):
        for name in options.layers or model.layers:
            chosen = model.channels(name, options.channels, options.seed)
            print(model.name, name, activations(model, name, chosen), flush=True)
