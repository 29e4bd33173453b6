"""Every task reads all its photos on one scale, and its pages say which it left out."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from featviz.cli.settings import TEXT_KEYS, Settings
from featviz.images.deep_scale import DeepScale
from featviz.store import runs_in
from tests.runner.test_every_task import TABLE, inputs  # noqa: F401

# How each key names a second set. That one is dim, so that alone it would be taken for 10 bits.
SECOND_SETS = {"validation": "validation=dim", "photo": "photo=dim/a/00.tif box=[0,0,0.5,0.5]"}
CASES = [
    pytest.param(row, key, id=f"{name}-{key}")
    for name, row in TABLE.items()
    for key in ("images", *SECOND_SETS)
    if row.reads(key) and (key != "images" or not row.reads("validation"))
    if "images=" in row.keys + row.before
]
pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.filterwarnings("ignore::featviz.errors.FeatvizWarning"),
]


def test_every_key_that_names_photos_is_tried():
    described = {x: Settings.model_fields[x].description.lower() for x in TEXT_KEYS}
    naming = {key for key, text in described.items() if re.match(r"(a |the )?photos?\b", text)}
    assert naming == {"images", *SECOND_SETS}


@pytest.mark.parametrize(("row", "key"), CASES)
def test_one_scale_is_used_and_pages_say_what_was_read(row, key, inputs, cli, monkeypatch):  # noqa: F811
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    for photo in Path("more").glob("*/*.png"):
        for folder, gain in (("deep", 16), ("dim", 3)):
            path = Path(folder, photo.parent.name, f"{photo.stem}.tif")
            path.parent.mkdir(parents=True, exist_ok=True)
            values = np.array(Image.open(photo).convert("RGB"), "u2") * gain
            tifffile.imwrite(path, values, photometric="rgb")
    Path("deep/b/cut.tif").write_bytes(path.read_bytes()[:300])
    used, ends_of = set(), DeepScale.ends_of

    def watched(scale, array):
        used.add(ends := ends_of(scale, array))
        return ends

    monkeypatch.setattr(DeepScale, "ends_of", watched)
    images = re.search(r"images=\w+", row.keys + row.before)[0]
    if key == "photo":
        keys = re.sub(r"(channel|count|source)=\S+|conv2,", "", row.keys)
        row = type(row)(keys)
    row.run(cli, *SECOND_SETS.get(key, "").split(), swap=(images, "images=deep"))
    assert used == {(0, 4095)}
    for run in runs_in(Path("outputs")):
        if run.info.photos:
            page = html.unescape((run.path / "index.html").read_text(encoding="utf-8"))
            assert "0 as black and 4095 as white" in page
            assert "1 of 33 photos in “deep” (damaged)" in page
