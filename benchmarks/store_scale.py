"""The gallery and a finished rerun, at 5,000 and 50,000 units: python -m benchmarks.store_scale"""

from __future__ import annotations

import functools
import json
import os
import tempfile
from pathlib import Path

from torch import nn

import featviz as fv
from benchmarks.measuring import in_turns, print_table
from featviz import gallery

LAYERS = 10


def finished_store(out: Path, units: int) -> functools.partial[object]:
    """One real result a layer, copied to its other channels. Returns the survey that it answers."""
    width = units // LAYERS
    heads = [nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1)) for _ in range(LAYERS)]
    for head in heads:  # all channels alike, so that the copies are true and a rerun accepts them
        for values in head[0].parameters():
            values.detach().copy_(values[:1].clone())
    net = fv.Network(nn.Sequential(*heads), (3, 16, 16))
    names = [f"{index}.0" for index in range(LAYERS)]
    run = fv.survey(net, fv.channel(names, 0), out, steps=64).folder
    for name in names:
        record = json.loads((run / name / "0000.json").read_bytes())
        for channel in range(1, width):
            key = f"{channel:04d}"
            os.link(run / name / "0000.png", run / name / f"{key}.png")
            copy = record | {"channel": channel, "key": key, "image": f"{key}.png"}
            copy["title"] = f"channel {channel}"
            (run / name / f"{key}.json").write_text(json.dumps(copy))
    survey = functools.partial(fv.survey, net, fv.channel(names, "all"), out, steps=64)
    if survey().skipped != units:
        raise SystemExit("the copied results were not taken as done")
    return survey


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        outs = {units: Path(folder, str(units)) for units in (5_000, 50_000)}
        reruns = in_turns([finished_store(out, units) for units, out in outs.items()], 3)
        builds = in_turns([functools.partial(gallery.rebuild, out) for out in outs.values()], 3)
    rows = [[name, *x, x[1] / x[0]] for name, x in (("build", builds), ("nothing to do", reruns))]
    print_table(["seconds", "5,000", "50,000", "ratio"], rows)
