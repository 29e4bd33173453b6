"""The whole command against its imports, load and render: python -m benchmarks.startup"""

from __future__ import annotations

import subprocess
import sys
import tempfile

import featviz as fv
from benchmarks.measuring import in_turns, print_table

# The model is read from the cache, as featviz reads it.
BARE = """import os; os.environ["HF_HUB_OFFLINE"] = "1"
import featviz.cli.hydra_job, featviz.features.render.command, torch, timm
timm.create_model("resnet18.a1_in1k", pretrained=True)"""


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


if __name__ == "__main__":
    net = fv.load("resnet18")
    with tempfile.TemporaryDirectory() as out:
        actions = [
            lambda: python("-m", "featviz", "layer=conv2", "channel=0", "redo=true", f"out={out}"),
            lambda: python("-c", BARE),
            lambda: fv.render(net, fv.channel("conv2", 0)),
        ]
        whole, bare, render = in_turns(actions, 5)
    row = [whole, bare, render, whole - render - bare]
    print_table(["command, s", "import and load, s", "render, s", "the rest, s"], [row])
