"""Pictures that photos guide, and the guard that says whether they still show their unit."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz.objectives.priors import Lifelike
from featviz.optimize import lifelike
from tests.conftest import SMALL, records
from tests.nets import Made, colours, output_of, wrap

OWN_SIZE = {"method": "lifelike", "size": 16}


def tinted(*colour, count=20):
    return (torch.tensor(colour).view(3, 1, 1) + 0.4 * (torch.rand(count, 3, 16, 16) - 0.5)).clamp(
        0, 1
    )


def reds():
    """Its first class reads red alone, and its second green."""
    fc = nn.Linear(3, 2, bias=False)
    fc.weight.data = torch.eye(2, 3)
    run = lambda self, x: self.fc(self.bands(x).mean((2, 3)))  # noqa: E731
    bands = nn.Conv2d(3, 3, 1, bias=False)
    bands.weight.data = torch.eye(3)[..., None, None]
    return wrap(Made(run, bands=bands, fc=fc), mean=0)


@pytest.mark.parametrize("minimize", [False, True])
def test_what_the_unit_ignores_follows_its_best_photos(minimize):
    photos = torch.cat([tinted(0.7, 0.2, 0.8), tinted(0.3, 0.2, 0.2)])
    (result,) = fv.render(
        reds(), fv.channel(None, 0), images=photos, steps=90, minimize=minimize, **OWN_SIZE
    )
    red, _, blue = result.image.mean((1, 2))
    assert blue == pytest.approx(0.2 if minimize else 0.8, abs=0.06)
    assert 0.1 < red < 0.29 if minimize else 0.71 < red < 0.9
    assert (result.percentile, result.photo_count) == (1, 40)


def test_the_fewer_its_best_photos_the_less_a_picture_follows_them():
    def picture(count):
        photos = torch.cat([tinted(0.7, 0.2, 0.9, count=count), tinted(0.3, 0.2, 0.2)])
        return fv.render(reds(), fv.channel(None, 0), images=photos, steps=90, **OWN_SIZE)[0].image

    (default,) = fv.render(reds(), fv.channel(None, 0), steps=90)
    assert (picture(1) - default.image).abs().max() <= 1 / 255
    assert picture(12)[2].mean() > default.image[2].mean() + 0.2


def test_the_percentile_is_that_of_a_plain_count_and_a_low_one_is_flagged(small):
    photos = F.interpolate(torch.rand(30, 3, 2, 2), 16)
    (result,) = fv.render(small, fv.channel("conv2", 1), images=photos, steps=0, **OWN_SIZE)
    scores = output_of(small.module, "conv2", photos)[:, 1].mean((1, 2))
    assert result.percentile == pytest.approx(float((scores < result.activation).float().mean()))
    assert 0 < result.percentile < 0.95 and result.guard == "weak"
    assert "may show the photos and not the unit" in result.reason


def test_another_units_photos_are_flagged():
    photos = torch.cat([tinted(0.2, 0.9, 0.5), tinted(0.1, 0.9, 0.5)])
    red, green = fv.render(reds(), fv.channel(None, [0, 1]), images=photos, steps=60, **OWN_SIZE)
    assert (red.percentile, red.selectivity, red.guard) == (1, 2, "astray")
    assert green.selectivity == 1 and green.guard != "astray"


def test_a_near_copy_is_flagged(monkeypatch):
    photos = F.interpolate(torch.rand(9, 3, 4, 4), 64, mode="bilinear")
    near = 0.1 + 0.8 * photos[4] + torch.randn(3, 64, 64) / 10
    assert lifelike.likeness(near, photos) > 0.9 > 0.6 > lifelike.likeness(near.flip(1), photos)
    monkeypatch.setattr(lifelike, "likeness", lambda *_: 0.91)
    (result,) = fv.render(
        reds(), fv.channel(None, 0), images=tinted(0.6, 0.2, 0.5), steps=30, **OWN_SIZE
    )
    assert result.guard == "copy"


def test_the_penalty_ignores_where_things_are():
    values = torch.rand(2, 3, 4, 4)
    curves = values.flatten(2).sort(2).values
    prior = Lifelike(("x",), 1, {"x": curves}, *torch.ones(4, 2))
    moved = torch.stack([values[0].flip(1, 2), values[1] + 0.5])
    wanted = 0.3 * 0.25 / float(curves[1].var(1).mean())
    assert prior.penalty({"x": moved}, {}, 1) == pytest.approx([0, wanted], abs=1e-5)


def test_a_small_input_is_enlarged_if_the_model_takes_that(small):
    photos, fixed = tinted(0.5, 0.5, 0.5), nn.Sequential(colours(), nn.Flatten(), nn.Linear(768, 2))
    sizes = [
        fv.render(net, fv.channel(None, 0), "lifelike", steps=1, images=photos)[0].image.shape[1]
        for net in (small, wrap(fixed))
    ]
    assert sizes == [48, 16]
    with pytest.raises(fv.FeatvizError, match="Add images="):
        fv.render(small, fv.channel(None, 0), "lifelike")


def test_concepts_are_drawn_lifelike_and_stored_with_their_guard(cli, photos):
    keys = *SMALL, "task=concepts", f"images={photos}", "layer=conv2", "count=2", "steps=3"
    cli(*keys, "method=lifelike")
    assert [x["photo_count"] for x in records("outputs", "lifelike-*")] == [8, 8]
    assert all(x.percentile is not None for x in fv.read_results(Path("outputs")))
