"""Soft gradients and priors change the way to a picture, and not whose picture it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz.methods.canvas import frequencies
from tests.nets import TRUE_GRADIENT, Made, colours, draw, output_of, wrap

BEST = torch.tensor([0.8, 0.3, 0.55])


def peaked():
    """Minus each pixel's L1 distance from the colour BEST, from ReLUs and a residual sum."""
    away, total, twice = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 1, 1), nn.Conv2d(1, 1, 1)
    away.weight.data = torch.cat([torch.eye(3), -torch.eye(3)])[..., None, None]
    away.bias.data = torch.cat([-BEST, BEST])
    total.weight.data.fill_(-1)
    twice.weight.data.fill_(1)

    def run(m, x):
        x = m.total(m.away(x).relu_())
        return m.out(x + m.twice(x))

    return Made(run, away=away, total=total, twice=twice, out=nn.Identity())


@pytest.mark.parametrize(
    ("side", "options"),
    [
        (32, {"method": "pyramid"}),
        (32, {"method": TRUE_GRADIENT}),
        # At this size the layer counts as shallow, where the default keeps the true gradient.
        (112, {"method": TRUE_GRADIENT, "soft_gates": [0.3, 0.1], "branches": 0.6}),
        (112, {"method": TRUE_GRADIENT}),
    ],
)
def test_soft_gates_find_the_optimum_that_the_true_gradient_does(side, options):
    result = draw(wrap(peaked(), (3, side, side)), "out", steps=None, **options)
    inner = result.image[:, 4:-4, 4:-4]  # the warps seldom show the rim
    assert (inner - BEST[:, None, None]).abs().mean() < 0.03  # from 0.18 at the start


def test_soft_gates_reach_a_better_optimum_behind_a_shut_gate():
    """Blue is worth 1 at once, but red is worth more once it passes 0.6."""
    conv, total = nn.Conv2d(3, 2, 1), nn.Conv2d(2, 1, 1)
    conv.weight.data = torch.tensor([[1.0, 0, 0], [0, 0, 1]])[..., None, None]
    conv.bias.data = torch.tensor([-0.6, 0])
    total.weight.data = torch.tensor([8.0, 1]).view(1, 2, 1, 1)
    net = wrap(nn.Sequential(conv, nn.ReLU(), total))
    plain = {"canvas": "pixels", "start": [120, 130], "clip": True, "steps": 40, "rate": 0.03}
    reds = [draw(net, "2", steps=None, method=plain, soft_gates=x).image[0] for x in (0, 0.3)]
    assert reds[0].max() < 0.55
    assert reds[1].min() > 0.95


@pytest.mark.parametrize("method", ["pyramid", "natural"])
def test_the_verdict_is_the_plain_models_and_no_picture_depends_on_its_batch(small, method):
    together = fv.render(small, fv.channel("conv2", "0-2"), method, steps=20)
    alone = draw(small, "conv2", 1, steps=20, method=method)
    assert (alone.image - together[1].image).abs().mean() < 0.005
    wanted = output_of(small.module, "conv2", alone.input[None])[0, 1].mean()
    assert alone.activation == pytest.approx(float(wanted), rel=1e-5)


@pytest.mark.parametrize("method", ["fourier", "maco", "mei"])
def test_methods_that_copy_a_source_keep_the_true_gradient(method):
    loaded = fv.methods.load(method)
    recipes = [loaded.choose_recipe(case) for case in ("shallow", "middle", "deep", "patches")]
    rules = "soft_gates soft_bends soft_pools no_grid centre hold_gates hold_norm hold_attention"
    for key in rules.split():
        assert {getattr(x, key) for x in recipes} <= {0, (0,)}
    assert {x.branches for x in recipes} == {(1,)}


def test_centre_weighs_positions_by_a_gaussian():
    model = Made(lambda m, x: m.fc(m.conv(x).mean((2, 3))), conv=colours(), fc=nn.Linear(3, 1))
    method = {"canvas": "pixels", "steps": 1, "rate": 0.01, "transparency": True, "centre": 0.25}
    weights = draw(wrap(model), "fc", steps=1, method=method).transparency[0]
    away = torch.tensor([7.5, 3.5]) / 16 / 0.25
    wanted = (-away.square() / 2).exp()
    assert float(weights[0] / weights[4]) == pytest.approx(float(wanted[0] / wanted[1]), rel=1e-3)


@pytest.mark.parametrize(("gain", "is_lowered"), [(1.1, True), (0.3, False), (30, False)])
def test_a_class_lowers_only_a_rival_that_is_about_as_high(gain, is_lowered):
    """Class 0 reads red. Class 1 reads `gain` times that, and a little blue. Eight read nothing."""
    fc = nn.Linear(3, 10, bias=False)
    fc.weight.data.zero_()[:2] = torch.tensor([[1.0, 0, 0], [gain, 0, 0.3]])
    net = wrap(Made(lambda m, x: m.fc(x.mean((2, 3))), fc=fc))
    plain = {
        "canvas": "pixels",
        "start": [127, 128],
        "clip": True,
        "steps": 60,
        "rate": 0.02,
        "l2": 0.1,
    }
    free, held = (draw(net, "fc", steps=None, method=plain, rivals=x) for x in (0, 0.6))
    assert min(free.image[0].mean(), held.image[0].mean()) > 0.95
    assert free.image[2].mean() == pytest.approx(0.5, abs=0.02)
    assert held.image[2].mean() == pytest.approx(0 if is_lowered else 0.5, abs=0.05)


def smooth_pictures(count):
    """Gray clouds, as the real images of a made-up world."""
    spectrum = torch.fft.rfft2(torch.randn(count, 1, 32, 32)) / frequencies((32, 32)).clamp(0.03)
    clouds = torch.fft.irfft2(spectrum)
    return (0.5 + 0.1 * clouds / clouds.std()).repeat(1, 3, 1, 1)


@pytest.fixture(scope="module")
def cued():
    """Trained to tell classes apart that differ only by a small magenta or green square."""
    torch.manual_seed(0)
    blocks = [
        part
        for widths in ((3, 8), (8, 16), (16, 16))
        for part in (nn.Conv2d(*widths, 3, 2, 1), nn.BatchNorm2d(widths[1]), nn.ReLU())
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    cues = torch.tensor([[1.0, 0, 1], [0, 1, 0]])[..., None, None]
    for _ in range(120):
        pictures, classes = smooth_pictures(24), torch.arange(24) % 3
        for picture, kind, (y, x) in zip(
            pictures, classes, torch.randint(26, (24, 2)), strict=True
        ):
            if kind < 2:
                picture[:, y : y + 6, x : x + 6] = cues[kind]
        optimizer.zero_grad()
        F.cross_entropy(model(pictures), classes).backward()
        optimizer.step()
    return wrap(model.eval(), (3, 32, 32))


@pytest.mark.parametrize("method", ["pyramid", "natural"])
def test_a_picture_shows_a_planted_colour_cue(cued, method):
    results = fv.render(cued, fv.channel("output", [0, 1]), method)
    magenta, green = ((r.image[0] + r.image[2]) / 2 - r.image[1] for r in results)
    assert (magenta > 0.4).float().mean() > 36 / 32**2
    assert (green < -0.4).float().mean() > 36 / 32**2
    assert magenta.mean() > 0 > green.mean()


def test_a_large_natural_picture_is_seen_at_the_models_own_size(small):
    sides = set()
    small.layers()
    small.module.register_forward_pre_hook(
        lambda _, x: sides.add((x[0].requires_grad, x[0].shape[-1]))
    )
    assert draw(small, "fc", method="natural", size=48).image.shape == (3, 48, 48)
    assert max(side for in_a_step, side in sides if in_a_step) == 16


@pytest.mark.parametrize("method", fv.methods.names())
def test_every_method_fades_what_the_unit_ignores(method):
    left = Made(lambda m, x: m.conv(x[..., : x.shape[-1] // 3]).relu(), conv=colours(bias=1))
    options = {"images": torch.rand(3, 32, 32)} if fv.methods.load(method).photo != "none" else {}
    if method.startswith("maco"):  # its own crops would carry the unit all over the picture
        options |= {"crop": [1, 1], "views": 4}
    whole = method in ("invert", "caricature")
    objective = fv.layer("output") if whole else fv.channel("output", 0)
    net = wrap(left, (3, 32, 32))
    (result,) = fv.render(net, objective, method, 32, 9, transparency=True, **options)
    assert result.transparency.shape == (32, 32)
    assert 0 <= result.transparency.min() <= result.transparency.max() <= 1
    assert result.transparency[:, 2:8].mean() > 0.5 > 0.1 > result.transparency[:, -8:].mean()
