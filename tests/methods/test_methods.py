"""Each method's defining property."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import featviz as fv
from featviz import methods
from featviz.images.preparation import Preparation, prepare
from featviz.methods.canvas import COLOUR_BASIS, Phase, Spectrum, frequencies
from featviz.methods.cppn import Cppn
from featviz.methods.recipe import Recipe, Stage
from featviz.optimize.plan import Plan
from featviz.optimize.upsample_and_blur import grow
from tests.nets import Small, colours, draw, output_of, wrap


def test_classic_follows_the_blogs_schedule():
    recipe = methods.load("classic").choose_recipe()
    stages = recipe.schedule(recipe.usual_space((224, 224)), None)
    assert (len(stages), stages[0], stages[-1].space) == (12, Stage((56, 56), 20, 0.1), (416, 416))
    assert recipe.schedule((208, 208), None)[0].space == (28, 28)


def test_classic_equals_a_plain_reimplementation(monkeypatch):
    model, mean, std = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh()), 0.45, 0.226
    monkeypatch.setattr(Plan, "generators", lambda *_: [torch.Generator().manual_seed(5)])
    net = wrap(model, mean=mean, std=std)
    published = {"normalize": False, "clip": False, "jitter": 0, "tv": 0, "l2": 0}
    result = draw(
        net, "1", method="classic", steps=None, start_size=20, stages=2, rate=0.01, **published
    )

    picture = (
        150 + 30 * torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(5))
    ) / 255
    for stage in range(2):
        if stage:
            grown = cv2.resize(
                picture[0].permute(1, 2, 0).numpy(), (24, 24), interpolation=cv2.INTER_CUBIC
            )
            picture = torch.from_numpy(cv2.blur(grown, (5, 5))).permute(2, 0, 1)[None]
        leaf = ((picture - mean) / std).requires_grad_()
        optimizer = torch.optim.Adam([leaf], lr=0.01, weight_decay=1e-6)
        for _ in range(20):
            optimizer.zero_grad()
            (-model(leaf)[0, 0].mean()).backward()
            optimizer.step()
        picture = leaf.detach() * std + mean
    assert (result.image - picture[0].clamp(0, 1)).abs().max() < 1 / 255


@pytest.mark.parametrize("total", [0, 1, 2, 7, 1000])
def test_steps_are_shared_out_exactly(total):
    for name in methods.names():
        stages = methods.load(name).choose_recipe("deep").schedule((64, 64), total)
        assert sum(stage.steps for stage in stages) == total
        assert stages[-1].steps >= min(total, 1)


@given(
    steps=st.lists(st.integers(0, 200), min_size=1, max_size=8),
    total=st.none() | st.integers(0, 5000),
    growth=st.floats(1, 3),
    space=st.lists(st.integers(1, 600), min_size=1, max_size=2).map(tuple),
)
def test_any_schedule_takes_its_steps_and_grows_to_the_full_size(steps, total, growth, space):
    stages = Recipe(stages=len(steps), steps=steps, rate=0.1, growth=growth).schedule(space, total)
    taken = [stage.steps for stage in stages]
    assert taken == steps if total is None else sum(taken) == total
    if total is not None and any(steps):
        assert taken == pytest.approx([total * x / sum(steps) for x in steps], abs=1)
    assert stages[-1].space == space
    for axis, full in enumerate(space):
        lengths = [stage.space[axis] for stage in stages]
        assert lengths == sorted(lengths) and lengths[0] >= min(full, 8)


def test_pyramid_grows_and_blurs_between_stages():
    spaces = [
        stage.space[0]
        for stage in methods.load("pyramid").choose_recipe("deep").schedule((224, 224), None)
    ]
    assert spaces == sorted(set(spaces)) and len(spaces) > 1 and spaces[-1] == 224
    noise = torch.randn(1, 1, 16, 16)
    assert (
        grow(noise, (24, 24), 3, opencv=False).std()
        < 0.8 * grow(noise, (24, 24), 1, opencv=False).std()
    )


def test_fourier_starts_from_a_one_over_f_spectrum():
    canvas = Spectrum(
        3, (128, 128), torch.device("cpu"), methods.load("fourier").choose_recipe().decay, 1, 0, 0
    )
    magnitude = torch.fft.rfft2(canvas.noise(torch.Generator().manual_seed(0)))[0].abs().mean(0)
    used = frequencies((128, 128)) > 0
    slope = np.polyfit(frequencies((128, 128))[used].log(), magnitude[used].log(), 1)[0]
    assert slope == pytest.approx(-1, abs=0.05)


def test_maco_changes_the_phase_and_not_the_magnitude(small):
    def spectrum(result):
        basis = torch.tensor(COLOUR_BASIS)
        mixed = torch.linalg.solve(basis / basis.norm(dim=0).max(), result.image.logit().flatten(1))
        return torch.fft.rfft2(mixed.view(3, 32, 32)[0])

    options = {"method": "maco", "size": 32, "views": 2, "contrast": 0.8}
    before, after = (draw(small, "conv2", steps=steps, **options) for steps in (0, 20))
    change = (spectrum(after) - spectrum(before)).norm()
    assert (spectrum(after).abs() - spectrum(before).abs()).norm() < 0.03 * change
    assert after.transparency.shape == (32, 32)
    assert (after.transparency == 1).float().mean() == pytest.approx(0.2, abs=0.01)

    canvas = Phase(1, (8, 6), torch.device("cpu"), 1.65, 1, 0, 0.25, 1)
    field = canvas.field(torch.randn(1, 1, 8, 4) * 3)
    assert torch.allclose(torch.fft.rfft2(field, norm="ortho").abs(), canvas.magnitude, atol=1e-4)


@pytest.fixture
def cat(photos):
    return photos / "chelsea.png", prepare(
        Image.open(photos / "chelsea.png"), (3, 32, 32), Preparation()
    )


@pytest.mark.parametrize("method", ["dream", "accentuate", "invert"])
def test_with_zero_steps_the_photo_comes_back(method, cat):
    net = wrap(Small(), (3, 32, 32))
    extremes = torch.rand(3, 32, 32).round()
    for photo, wanted in (cat, (extremes, extremes)):
        (result,) = fv.render(net, fv.layer("conv2"), method, steps=0, images=photo)
        assert torch.equal(result.image, wanted)


def test_settings_that_would_be_ignored_are_refused(small, cat):
    with pytest.raises(fv.FeatvizError, match="Leave the channel out"):
        draw(small, "conv2", method="invert", images=cat[0], steps=0)
    with pytest.raises(fv.FeatvizError, match=r"Use method\.size"):
        draw(small, "conv2", when={"small": {"size": 8}}, rate=0.1, method="fourier", steps=0)


def test_dream_keeps_the_photos_detail_through_its_octaves(cat):
    result = draw(wrap(Small(), (3, 32, 32)), "conv2", method="dream", images=cat[0], rate=1e-5)
    assert (result.image - cat[1]).abs().max() <= 1.01 / 255


def distance(model, layer, result, photo):
    own, wanted = (output_of(model, layer, x[None]) for x in (result.input, photo))
    return ((own - wanted).norm() / wanted.norm()).item()


def test_accentuation_holds_an_earlier_layer_near_the_photos(cat):
    net = wrap(Small(), (3, 32, 32))
    options = {"method": "accentuate", "images": cat[0], "steps": 40, "preserve_layer": "conv1"}
    held, free = draw(net, "conv2", **options), draw(net, "conv2", preserve=0, **options)
    assert held.activation > held.baseline
    assert distance(net.module, "conv1", held, cat[1]) < 0.7 * distance(
        net.module, "conv1", free, cat[1]
    )


def test_inversion_matches_the_layer(cat):
    net = wrap(Small(), (3, 32, 32))
    (result,) = fv.render(net, fv.layer("block"), "invert", images=cat[0])
    assert result.activation == pytest.approx(
        -(distance(net.module, "block", result, cat[1]) ** 2), abs=1e-5
    )
    assert result.activation > 0.1 * result.baseline


def test_an_inversion_that_leaves_most_unmatched_fails(cat):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False))
    net = wrap(model, (3, 32, 32), mean=0.5)
    (result,) = fv.render(net, fv.layer("0"), "invert", images=cat[0], steps=1, rate=1e-4)
    assert result.status == "failed" and f"{-result.activation:.0%}" in result.reason


@pytest.mark.parametrize("scale", [1 / 255, 255])
def test_classic_draws_the_same_on_an_input_of_any_scale(scale):
    def drawn(gain):
        model = nn.Sequential(colours(gain=1 / gain), nn.ReLU(), nn.Conv2d(3, 1, 3, bias=False))
        model[2].weight.data = torch.linspace(-1, 1, 27).view(1, 3, 3, 3)
        return draw(wrap(model, range=(0, gain)), "2", method="classic", size=16, steps=24)

    assert (drawn(scale).image - drawn(1).image).abs().mean() < 0.01
    assert drawn(scale).image.std() > 0.1


@pytest.mark.parametrize(
    ("key", "weight", "cost"),
    [
        ("tv", 1, lambda x: x.diff().abs().mean()),
        ("l2", 3, lambda x: (x - 0.5).square().mean()),
        ("blur", 10, lambda x: x.diff().square().mean()),
    ],
)
def test_each_regularizer_lowers_its_own_cost(small, key, weight, cost):
    free, held = (draw(small, "conv2", steps=40, **{key: value}).image for value in (0, weight))
    assert cost(held) < 0.7 * cost(free)


@pytest.mark.parametrize(
    "key", ["jitter", "scale", "rotate", "noise", "uniform_noise", "colour_shift", "pad"]
)
def test_each_distortion_reaches_the_picture(small, key):
    plain = {"steps": 8, "rate": 0.1}
    amount = 30 if key in ("jitter", "rotate", "pad") else 0.3
    assert not torch.equal(
        *(draw(small, "conv2", method=plain | x).image for x in ({}, {key: amount}))
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"jiter": 1}, "Closest: jitter"),
        ({"tv": -1}, "method.tv"),
        ({"rate": [1, 2]}, "one for each"),
        ({"canvas": "oil"}, "spectrum"),
        ({"method": "dream"}, "images="),
        ({"images": "x.png"}, "would ignore"),
    ],
)
def test_bad_settings_are_refused(small, settings, words):
    with pytest.raises(fv.FeatvizError, match=words):
        draw(small, "conv2", **settings)


def test_an_animation_runs_from_the_noise_to_the_picture(small):
    result = draw(small, "conv2", steps=100, animate=True)
    assert 20 <= len(result.frames) <= 34
    assert torch.equal(result.frames[-1], result.image)
    assert torch.equal(result.image, draw(small, "conv2", steps=100).image)


def test_a_cppn_is_the_plain_network_at_every_size():
    small, large = (Cppn(3, space, torch.device("cpu")) for space in ((5, 8), (15, 24)))
    weights = small.noise(torch.Generator().manual_seed(0))
    assert torch.equal(small.picture(weights), torch.full((1, 3, 5, 8), 0.5))
    weights += torch.randn_like(weights) / 20
    assert torch.allclose(
        large.picture(weights)[..., 1::3, 1::3], small.picture(weights), atol=1e-3
    )

    values, rest = torch.tensor([-0.5, 0.125]) * 3**0.5, weights[0]  # of row 0 and column 4
    for outputs in [24] * 8 + [3]:
        size = outputs * (len(values) + 1)
        layer, rest = rest[:size].view(outputs, -1), rest[size:]
        sums = layer[:, :-1] @ values + layer[:, -1]
        values = torch.cat([sums.atan() / 0.67, (sums.atan() ** 2 - 0.45) / 0.4])
    assert torch.allclose(small.picture(weights)[0, :, 0, 4], sums.sigmoid(), atol=1e-3)


def test_a_large_cppn_picture_is_scored_at_the_models_size(small):
    usual, large = (draw(small, "conv2", method="cppn", size=x) for x in (None, 128))
    assert (large.image.shape, large.input.shape) == ((3, 128, 128), (3, 16, 16))
    assert usual.status == large.status == "ok"


@pytest.mark.parametrize("seed", [3, 4, 7])  # with these, variants that start gray end alike
def test_the_variants_of_a_cppn_differ(small, seed):
    variants = fv.diverse(fv.channel("block", 2), 4)
    results = fv.render(small, variants, "cppn", steps=60, seed=seed)
    pictures = torch.stack([result.image for result in results])
    assert (pictures - pictures[0]).abs().mean((1, 2, 3)).max() > 0.3
