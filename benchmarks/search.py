"""How fast a model's page searches 50,000 units in Chromium: python -m benchmarks.search"""

from __future__ import annotations

import random
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from torch import nn

import featviz as fv
from benchmarks.measuring import print_table
from featviz.features.describe.describer import read_words
from featviz.gallery.layer_data import index_script

_UNITS = 50_000
_TIMED = """async (query) => {
  const start = performance.now();
  box.value = query;
  await search();
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return [performance.now() - start, parseInt(document.getElementById("found-count").textContent)];
}"""


def main() -> None:
    words, rng = read_words(None), random.Random(0)
    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        net = fv.Network(nn.Sequential(nn.Conv2d(3, 1, 1)), (3, 8, 8))
        run = fv.survey(net, fv.channel("0"), out, steps=1).folder
        # Each unit gets five words and four photos, as after a scan and task=describe.
        rows = [
            [
                f"{x:04d}",
                f"channel {x}",
                False,
                [[word, rng.random(), "word"] for word in rng.sample(words, 5)]
                + [
                    [f"{word}/photo_{rng.randrange(10**6)}", 0.1, "photo"]
                    for word in rng.sample(words, 4)
                ],
            ]
            for x in range(_UNITS)
        ]
        (run / "_pages/0.search.js").write_bytes(index_script(run.name, "0", rows))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((Path(run).parent / "index.html").as_uri())
        queries = ["dog", "wheel", "dog face", "p", "photo", "nothing at all"]
        timings = [
            [query, *page.evaluate(_TIMED, query)] for query in ["(loading the index)", *queries]
        ]
    print_table(["query", "milliseconds", "found"], timings)


if __name__ == "__main__":
    main()
