"""How smoothly a table of 512 units by 6 runs scrolls in Chromium: python -m benchmarks.table"""

from __future__ import annotations

import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from torch import nn

import featviz as fv
from benchmarks.measuring import print_table, timed
from featviz.images.encoding import encode
from featviz.images.pictures import to_image

_FRAMES = """async (pixels) => {
  const frame = document.getElementById("frame"), times = [];
  for (let count = 0, last = performance.now(); count < 300; count += 1) {
    frame.scrollTop += pixels;
    const now = await new Promise(requestAnimationFrame);
    times.push(now - last);
    last = now;
  }
  return times.slice(1);
}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        net = fv.Network(nn.Sequential(nn.Conv2d(3, 512, 8)), (3, 8, 8))
        for seed in range(6):
            fv.survey(net, fv.channel("0", "all"), out, steps=0, seed=seed)
        picture = encode(to_image(torch.rand(3, 224, 224)))  # as costly as a real one
        for file in Path(out).glob("*/*/0/*.png"):
            file.write_bytes(picture)
        found = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=found).new_page()
        address = next(Path(out).glob("*/_pages/table.html")).as_uri()
        seconds, _ = timed(lambda: (page.goto(address), page.wait_for_selector("#unit-0511")))
        times = page.evaluate(_FRAMES, 40)
    row = [seconds, statistics.median(times), statistics.quantiles(times, n=20)[-1]]
    print_table(["Opening, s", "Median frame, ms", "95th percentile, ms"], [row])


if __name__ == "__main__":
    main()
