"""An atlas of a layer whose vectors are the colours of the photos."""

import colorsys
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import featviz as fv
from featviz.features.atlas import analysis as atlas
from featviz.network.places import Places
from featviz.scan.photo_scan import Batch
from featviz.scan.regions import Regions
from tests.conftest import NETS, records
from tests.nets import output_of, wrap

HUES = {"red": 0, "green": 1 / 3, "blue": 2 / 3, "purple": 5 / 6}
ATLAS = ["task=atlas", "model=nets.py:palette", "weights=none", "input.shape=[3,16,16]", "layer=0"]
ATLAS += ["images=photos", "grid=2", "steps=40"]


def make_photos():
    shutil.copy(NETS, "nets.py")
    for name, hue in HUES.items():
        Path("photos", name).mkdir(parents=True)
        for index in range(3):
            colour = colorsys.hsv_to_rgb(hue + index / 100, 1, 1)
            Image.new("RGB", (16, 16), tuple(int(255 * x) for x in colour)).save(
                f"photos/{name}/{index}.png"
            )


def test_each_cell_shows_its_own_photos_and_a_rerun_draws_the_same_map(cli, monkeypatch):
    make_photos()
    cli(*ATLAS, "shard=0", "shards=2")
    monkeypatch.setattr("featviz.features.atlas.task.lay_out", None)
    assert "stored 2 and skipped 2" in cli(*ATLAS).text
    cells = records("outputs")
    assert sorted(cell["classes"][0][0] for cell in cells) == sorted(HUES)
    for cell in cells:
        mean = torch.tensor(
            Image.open(cell["path"].with_suffix(".png")).resize((1, 1)).getpixel((0, 0))
        )
        hue, name = colorsys.rgb_to_hsv(*(mean / 255).tolist())[0], cell["classes"][0][0]
        assert min(HUES, key=lambda x, hue=hue: abs((hue - HUES[x] + 0.5) % 1 - 0.5)) == name
        assert cell["strongest"][0]["name"].startswith(name)
    assert Image.open(next(Path("outputs").rglob("0.atlas.png"))).size == (34, 34)


def test_the_sample_stays_bounded_and_does_not_depend_on_the_batches(monkeypatch):
    monkeypatch.setattr(atlas, "MOST_SAMPLES", 50)
    centres = (torch.arange(6) + 0.5) / 6
    regions = Regions(Places((centres, centres), torch.arange(36), (), True))
    sampler, maps, found = atlas.Sampler(["x"], None, regions), torch.rand(60, 4, 6, 6), []
    for size in (7, 60):
        states = {}
        for indices in torch.arange(60).split(size):
            read = sampler.read(
                Batch(None, indices.tolist(), [-1] * len(indices), {"x": maps[indices]})
            )
            states = sampler.reduced(states, [read])
        found.append(states["samples"])
    assert len(found[0]["vectors"]) == 50
    assert torch.equal(found[0]["vectors"], found[1]["vectors"])
    rows, columns = (found[0]["places"] * 6).long().T
    assert torch.equal(found[0]["vectors"], maps[found[0]["photos"], :, rows, columns])
    assert 1 <= rows.min() <= rows.max() <= 4


def test_a_caricature_reaches_past_its_photo(small, photos):
    options = {"method": "caricature", "images": photos / "coffee.png"}
    (photo,), (result,) = (
        fv.render(small, fv.layer("block"), steps=x, **options) for x in (0, None)
    )
    own, wanted = (
        output_of(small.module, "block", x.input[None]).flatten() for x in (result, photo)
    )
    score = own @ wanted / wanted.square().sum() * torch.cosine_similarity(own, wanted, 0)
    assert photo.activation == pytest.approx(1, abs=0.01)
    assert result.activation == pytest.approx(score.item(), rel=0.02)
    assert result.activation > 1


def test_python_gives_the_cells_that_the_command_stores(cli):
    make_photos()
    cli(*ATLAS[:-1], "steps=2", f"seed={2**40}")
    net = fv.load("nets.py:palette", weights="none", shape=(3, 16, 16))
    cells = fv.atlas(net, "0", "photos", 2, steps=2, seed=2**40)
    assert [(x.row, x.column, x.top_class, x.result.activation) for x in cells] == [
        (x["row"], x["column"], x["classes"][0][0], pytest.approx(x["activation"], abs=1e-4))
        for x in records("outputs")
    ]


def test_a_layer_that_is_too_wide_is_refused_before_any_photo_is_read():
    net = wrap(nn.Sequential(nn.Conv2d(3, 8193, 1)), (3, 2, 2))
    with pytest.raises(fv.FeatvizError, match="past the limit of 8,192"):
        fv.atlas(net, "0", "no such folder")
