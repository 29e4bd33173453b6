"""Each family's speed beside lucent's, in one run: python -m benchmarks.speed --help

It runs in float32 on one thread. Each row is measured in a process of its own, and its
processor time includes probing the model and judging the pictures.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import peak_megabytes, print_table
from benchmarks.subjects import FAMILIES, SIZE, subject

_ROOT = Path(__file__).parents[1]


def _featviz(family: str, layer: str, count: int) -> float:
    import featviz as fv

    on = subject(family)
    objective = fv.channel(layer, on.channels(layer, count, 1))

    start = time.process_time()
    net = fv.Network(on.model, (3, SIZE, SIZE), mean=on.mean, std=on.std, precision="fp32")
    fv.render(net, objective, progress=False)
    return (time.process_time() - start) / count


def _lucent(family: str, layer: str) -> float:
    from benchmarks import peers

    return peers.LUCENT_STEPS * peers.lucent_step(subject(family), layer, expert=False)


def _apart(who: str, row: str, count: int, source: Path = _ROOT) -> list[float]:
    """Seconds a picture and peak megabytes, with the featviz that lies in `source`."""
    own = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, (source, _ROOT)))}
    command = [sys.executable, __file__, row, "--only", who, "--count", str(count)]
    return json.loads(subprocess.check_output(command, env=os.environ | own).splitlines()[-1])


def main(options: argparse.Namespace) -> None:
    rows = []
    for row in options.rows:
        seconds, peak = _apart("featviz", row, options.count)
        cells = [row, seconds, f"{peak:.0f}"]
        if options.lucent:
            cells.append(f"{_apart('lucent', row, 1)[0] / seconds:.1f}×")
        for source in options.against:
            other, its_peak = _apart("featviz", row, options.count, source.resolve())
            cells += f"{other / seconds:.2f}×", f"{its_peak:.0f}"
        rows.append(cells)
        print(cells, file=sys.stderr, flush=True)
    header = ["", "Seconds", "Peak MB", *(["Over lucent"] if options.lucent else [])]
    print_table(header + [y for x in options.against for y in (f"Over {x.name}", "Its MB")], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", help="FAMILY for its classes, or FAMILY:LAYER")
    parser.add_argument("--count", type=int, default=8, help="units in each row")
    parser.add_argument("--no-lucent", dest="lucent", action="store_false")
    parser.add_argument("--against", nargs="*", type=Path, default=[], help="other checkouts")
    parser.add_argument("--only", choices=["featviz", "lucent"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        name, _, part = given.rows[0].partition(":")
        measure = partial(_featviz, count=given.count) if given.only == "featviz" else _lucent
        print(json.dumps([measure(name, part or FAMILIES[name].head), peak_megabytes()]))
    else:
        main(given)
