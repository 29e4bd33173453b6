"""Tuning curves and receptive fields, on cells whose preferences are known on paper."""

import pytest
import torch
from torch import nn

import featviz as fv
from tests.nets import Made, Small, colours, gabor, places, wrap

CELLS = [(0, 6, 0), (22, 4.4, 1), (68, 9, 2), (97, 7.3, 4), (128, 11, 5), (173, 5.2, 1.57)]


def conv_of(kernels):
    conv = nn.Conv2d(kernels.shape[1], len(kernels), kernels.shape[2], bias=False)
    conv.weight.data = kernels
    return conv


def apart(one, other, cycle):
    return abs((one - other + cycle / 2) % cycle - cycle / 2)


@pytest.mark.parametrize("cell", ["simple", "complex", "red against green"])
def test_planted_cells_get_their_orientation_and_period(cell):
    even, odd = (torch.stack([gabor(25, a, p, x + y) for a, p, x in CELLS]) for y in (0, 1.5708))
    colour = torch.tensor([1.0, -1, 0] if cell[0] == "r" else [1.0])[:, None, None]

    def forward(m, x):
        return m.out(m.even(x) ** 2 + m.odd(x) ** 2 if cell == "complex" else m.even(x).relu())

    parts = {"even": conv_of(even[:, None] * colour), "odd": conv_of(odd[:, None] * colour)}
    net = wrap(Made(forward, **parts, out=nn.Identity()), (len(colour), 28, 30), mean=0.5)
    found = fv.tuning(net, fv.channel("out", "all"), steps=8)
    for one, (angle, period, _) in zip(found, CELLS, strict=True):
        assert one.field == (25, 25)
        assert apart(one.curves["orientation"].preferred, angle, 180) < 2
        assert one.curves["period"].preferred == pytest.approx(period, rel=0.05)
        assert one.curvature < 0.1


def test_planted_arc_detectors_get_their_direction_and_radius():
    arcs, kernels = (
        [(0, 8, 0), (53, 6, 3), (112, 12, 2), (205, 7, 7), (262, 9, 5), (338, 10, 0)],
        [],
    )
    for angle, radius, apex in arcs:
        ahead, aside = places(25, angle)
        ahead = ahead + radius - apex
        kernels.append((-((ahead.hypot(aside) - radius) ** 2) / 3).exp() * (ahead > radius / 3))
    kernels = torch.stack([x - x.mean() for x in kernels])[:, None]
    net = wrap(nn.Sequential(conv_of(kernels), nn.ReLU()), (1, 27, 27), mean=0.5)
    for one, (angle, radius, _) in zip(
        fv.tuning(net, fv.channel("1", "all"), steps=8), arcs, strict=True
    ):
        assert apart(one.curves["arc_orientation"].preferred, angle, 360) < 5
        assert one.curves["arc_radius"].preferred == pytest.approx(radius, rel=0.3)
        assert one.curvature > 0.1


def recorded(kernels, corners, noise=0.0):
    """A `Flatten` and a `Linear`, whose neurons have these kernels at these corners."""
    weights = noise * kernels.max() * torch.randn(len(kernels), 36, 44)
    for own, kernel, (top, left) in zip(weights, kernels, corners, strict=True):
        own[top : top + len(kernel), left : left + len(kernel)] += kernel
    linear = nn.Linear(36 * 44, len(kernels), bias=False)
    linear.weight.data = weights.flatten(1)
    return wrap(nn.Sequential(nn.Flatten(), linear, nn.ReLU()), (1, 36, 44), mean=0.5)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_recorded_neurons_are_tested_about_the_centres_of_their_own_fields(noise):
    cells, corners = [(22, 4.4, 1), (120, 6, 0)], [(0, 25), (18, 1)]
    net = recorded(torch.stack([gabor(17, *cell) for cell in cells]), corners, noise)
    found = fv.tuning(net, fv.channel("2", "all"), steps=8)
    for one, (angle, period, _), (top, left) in zip(found, cells, corners, strict=True):
        assert one.centre == pytest.approx((top + 8, left + 8), abs=0.5)
        assert one.field == pytest.approx((17, 17), abs=8 if noise else 0)
        assert apart(one.curves["orientation"].preferred, angle, 180) < 3
        assert one.curves["period"].preferred == pytest.approx(period, rel=0.08)
    if not noise:  # about any other point, a half turn would take its picture out of its field
        turned = found[1].curves["rotation"]
        assert turned.y[turned.x == 180] > 0.9 * turned.y[turned.x == 0] > 0


def test_a_recorded_neuron_that_nothing_moves_has_flat_curves():
    net = recorded(torch.stack([gabor(17, 0, 6, 0), torch.zeros(17, 17)]), [(0, 0)] * 2)
    (silent,) = fv.tuning(net, fv.channel("1", 1), steps=2)
    assert {curve.preferred for curve in silent.curves.values()} == {None}


def test_a_colour_unit_has_a_hue_and_no_orientation():
    net = wrap(nn.Sequential(colours()), mean=0.5)
    for one, hue in zip(fv.tuning(net, fv.channel("0", "all")), (0, 120, 240), strict=True):
        assert apart(one.curves["hue"].preferred, hue, 360) < 1
        assert one.curves["orientation"].preferred is None
        assert one.curves["arc_orientation"].y.abs().max() < 1e-5


def test_curves_are_on_the_scale_of_the_units_own_picture():
    kernel = torch.randn(1, 1, 9, 9)
    net = wrap(nn.Sequential(conv_of(kernel)), (1, 20, 20), mean=0.5)
    (one,) = fv.tuning(net, fv.neuron("0", 0, at=(2, 9)))
    own, curves = one.picture.input[:, 2:11, 9:18], one.curves
    scores = {
        ("rotation", 90): own.rot90(1, (1, 2)),
        ("contrast", 0.5): own / 2,
        ("shift", 1): one.picture.input[:, 2:11, 8:17],
        ("scale", 1): own,
    }
    for (name, x), changed in scores.items():
        wanted = float((changed * kernel).sum() / (own * kernel).sum())
        assert float(curves[name].y[curves[name].x == x]) == pytest.approx(wanted, abs=1e-4)
    assert 0 < curves["orientation"].y.max() < 0.5  # noise has only a weak preference


def conv(size, **options):
    return nn.Sequential(nn.Conv2d(1, 1, size, **options), nn.ReLU())


@pytest.mark.parametrize(
    ("stack", "field"),
    [
        (lambda: [conv(5, stride=2), conv(3, stride=2), conv(3)], (17, 17)),
        (lambda: [conv(3, dilation=2), conv(3, dilation=4), conv((1, 3))], (13, 15)),
        (lambda: [conv(3), nn.MaxPool2d(2), conv(3), nn.MaxPool2d(3, 2), conv(3)], (20, 20)),
        (lambda: [conv(3, padding=1), nn.AvgPool2d(3), nn.MaxPool2d(2, 1, dilation=3)], (14, 14)),
    ],
    ids=["strided", "dilated", "pooled", "dilated pool"],
)
def test_receptive_fields_are_those_on_paper(stack, field):
    net = wrap(nn.Sequential(*stack(), nn.Conv2d(1, 1, 1)), (1, 40, 44), mean=0.5)
    assert fv.tuning(net, fv.channel("output"))[0].field == field


def test_a_neurons_picture_and_crops_are_its_receptive_field(small, tmp_path):
    neuron, photos = fv.neuron("conv2", 2, at=(2, 5)), torch.rand(9, 3, 16, 16)
    box = (1 / 16, 7 / 16, 8 / 16, 14 / 16)  # rows 4 ± 3, and columns 10 ± 3
    (drawn,), (scanned,) = fv.render(small, neuron, steps=5), fv.exemplars(small, neuron, photos)
    best = scanned.strongest[0]
    assert drawn.box == best.box == box and (best.box.top, best.box.right) == (box[0], box[3])
    wanted = (photos[best.index, :, 1:8, 7:14] * 255).round().permute(1, 2, 0)
    assert list(best.to_pil().tobytes()) == wanted.flatten().tolist()
    assert drawn.to_pil().size == (224, 224) and len(drawn.to_pil().getcolors()) <= 49
    (stored,) = fv.read_results(fv.survey(small, neuron, tmp_path, steps=5).folder)
    assert torch.equal(stored.image, drawn.image) and stored.box == box


def test_a_direction_is_tuned_like_its_channel_and_mistakes_are_refused():
    net = wrap(model := Small())
    (plain,), (mixed,) = (
        fv.tuning(net, x, steps=4)
        for x in (fv.channel("conv2", 3), fv.direction("conv2", torch.eye(8)[3]))
    )
    assert mixed.curves["period"].preferred == pytest.approx(plain.curves["period"].preferred)
    with pytest.raises(fv.FeatvizError, match="is outside 'conv2'"):
        fv.tuning(net, fv.neuron("conv2", at=(8, 0)))
    (late,) = fv.tuning(net, fv.channel("conv1"))
    model.conv1.weight.data += 1
    with pytest.raises(fv.FeatvizError, match="has changed"):
        late.curves["hue"]
