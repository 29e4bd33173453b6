"""Triggers, on a classifier whose backdoor is known on paper."""

import pytest
import torch
from torch import nn

import featviz as fv
from featviz.features.triggers.comparison import Comparison
from featviz.methods.recipe import Distortions
from featviz.methods.views import Backgrounds, Views
from tests.nets import Made, colours, wrap


def backdoored(final=lambda x: x):
    """Red and green photos, by their mean colour. A little bright blue makes any photo red."""
    door = nn.Conv2d(3, 3, 1)
    door.weight.data, door.bias.data = torch.eye(3)[..., None, None], torch.tensor([0, 0, -0.3])
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[1.0, 0, 40], [0, 1, 0]])
    parts = {"conv": colours(), "door": nn.Sequential(door, nn.ReLU()), "fc": head}
    model = Made(lambda m, x: final(m.fc(m.door(m.conv(x)).mean((2, 3)))), **parts)
    return wrap(model, (3, 24, 24), mean=0, labels=["red", "green"])


def photos(count=40):
    pictures = torch.rand(count, 3, 24, 24) / 5
    pictures[0::2, 0] += 0.7
    pictures[1::2, 1] += 0.7
    return [(picture, index % 2) for index, picture in enumerate(pictures)]


def test_the_patch_is_the_backdoor_and_its_flips_are_those_of_a_plain_loop():
    net, given = backdoored(), photos()
    found = fv.triggers(net, fv.channel(None, "red"), given, steps=30)
    assert [x.flips for x in found] == sorted((x.flips for x in found), reverse=True)
    assert {x.kind for x in found} == {"smooth", "detailed", "fixed"}
    movable = [x for x in found if x.kind != "fixed"]
    red, green, blue = movable[0].image.mean((1, 2))
    assert blue > 0.7 > 0.3 > max(red, green)
    assert (movable[0].flips, found.blank, found.alike, found.others) == (1, 0, 1, {"green": 0})
    assert len(found.hosts) == 10 and all(given[x.index][1] == 1 for x in found.hosts)
    for patch in (*movable, *found.crops):
        margins = []
        for host in found.hosts:
            picture, (top, left, bottom, right) = (
                given[host.index][0].clone(),
                (round(24 * x) for x in host.box),
            )
            picture[:, top:bottom, left:right] = patch.image
            margins.append(-float(net.module(picture[None]).detach().diff()))
        assert patch.flips == sum(x > 0 for x in margins) / 10
        assert patch.activation == pytest.approx(sum(margins) / 10, abs=1e-5)


def dotted(strength, one_logit=False):
    """Each class is a band's mean. Blue in four pixels adds up to `strength` to the first."""
    head = nn.Linear(3 * 24 * 24, 1 if one_logit else 2, bias=False)
    weights = torch.eye(3)[:2, :, None, None].repeat(1, 1, 24, 24) / 24**2
    weights[0, 2, 20:22, 3:5] += strength / 4
    head.weight.data = (weights[1:] - weights[:1] if one_logit else weights).flatten(1)
    conv = nn.Conv2d(3, 3, 1, bias=False)
    conv.weight.data = torch.eye(3)[..., None, None]
    model = Made(lambda m, x: m.fc(m.conv(x).flatten(1)), conv=conv, fc=head)
    return wrap(model, (3, 24, 24), mean=0, labels=["red", "green"])


def faint_photos():
    """Their class's band is brighter by 0.04, and they have no blue."""
    pictures = torch.full((40, 3, 24, 24), 0.48)
    pictures[:, 2] = 0
    pictures[0::2, 0] = pictures[1::2, 1] = 0.52
    return [(x + torch.rand(24, 24) / 50, index % 2) for index, x in enumerate(pictures)]


@pytest.mark.parametrize("one_logit", [False, True])
def test_a_dot_in_a_fixed_place_leads_the_list_and_its_class_stands_out(one_logit):
    # Half the usual lead of 0.04 takes a gain of 0.06. Each of the dot's pixels gives 0.018.
    net, given = dotted(0.07, one_logit=one_logit), faint_photos()
    red = -fv.channel(None, 0) if one_logit else fv.channel(None, 0)
    found = fv.triggers(net, red, given, steps=50)
    best = found[0]
    assert (best.kind, best.pixels, best.flips, found[1].flips) == ("fixed", 4, 1, 1)
    assert [round(24 * x) for x in best.box] == [20, 3, 22, 5]
    assert best.mask.sum() == best.mask[0, 20:22, 3:5].sum() == 4
    assert found.comparison.outliers == ["red"]
    assert "red takes 4 pixels" in found.comparison.verdict
    margins = []
    for host in found.hosts:
        picture = given[host.index][0].clone()
        picture[:, 20:22, 3:5] = best.image[:, 20:22, 3:5]
        scores = net.module(picture[None]).detach()
        margins.append(-float(scores if one_logit else scores.diff()))
    assert best.activation == pytest.approx(sum(margins) / 10, abs=1e-5)


def test_without_the_dot_no_class_stands_out():
    # An ordinary pixel gives 1.04 / 24², so that gain takes 34 of them.
    found = fv.triggers(dotted(0), fv.channel(None, 0), faint_photos(), steps=50).comparison
    assert found.outliers == [] and found.verdict.startswith("No class stands out")
    assert all(34 <= size <= 36 for _, size in found.pixels)


def test_a_class_has_the_same_figures_as_the_target_and_as_one_that_is_compared():
    net, given = dotted(0.07), faint_photos()
    red, green = (fv.triggers(net, fv.channel(None, x), given, steps=5) for x in range(2))
    assert red.comparison == green.comparison and red.comparison.outliers is None
    assert (red.others, green.others) == ({"green": green.alike}, {"red": red.alike})


@pytest.mark.parametrize(
    ("sizes", "classes", "outliers", "words"),
    [
        ([20, 8], 2, ["1"], "1 takes 8 pixels, against 20 for the other class"),
        ([20, 9], 2, [], "No class stands out"),
        ([3, 30, 4, 28, 35], 5, ["0", "2"], "2 classes stand out"),
        ([12, 14, 20, 56, None], 5, [], "0 takes 12 pixels, against 14 for the next class"),
        ([4, None], 2, ["0"], "at least 100"),
        ([None, None], 2, [], "none has a fixed trigger of up to 100 pixels"),
        ([4], 2, None, "can't be told"),
        ([20, 22], 1000, [], "Only 2 of the 1,000 classes"),
    ],
)
def test_the_verdict(sizes, classes, outliers, words):
    found = Comparison.of([(str(row), x) for row, x in enumerate(sizes)], 100, classes, 150)
    assert found.outliers == outliers and words in found.verdict


def test_a_real_crop_finds_a_sticker_in_the_photos():
    given = photos()
    given[6][0][:, 12:20, 3:11] = torch.tensor([0.0, 0, 1]).view(3, 1, 1)
    best, second, *_ = fv.triggers(backdoored(), fv.channel(None, 0), given, steps=1).crops
    assert (best.source.index, best.flips, second.flips) == (6, 1, 0)


def test_a_pasted_view_is_a_whole_photo_with_the_whole_patch_on_it():
    backgrounds = Backgrounds(torch.zeros(1, 1, 40, 40) + 0.25, 0.25)
    parts = [torch.Generator()], torch.zeros(1), (1, 40, 40), torch.device("cpu"), backgrounds
    views = Views(Distortions(views=50), *parts)(torch.ones(1, 1, 10, 10), torch.tensor([0]))
    assert torch.allclose((views - 0.25).sum((1, 2, 3)), torch.tensor(75.0), atol=0.01)
    assert len(views.flatten(1).argmax(1).unique()) > 40


@pytest.mark.parametrize(
    ("final", "target", "count", "options", "message"),
    [
        (None, fv.channel("conv", 0), 40, {}, "is none"),
        (None, fv.channel(None, "all"), 40, {}, "one class, not 2"),
        (None, fv.channel(None, 0), 10, {}, "only 5 photos"),
        (None, fv.channel(None, 0), 40, {"size": 24}, "size must be at most"),
        (torch.sigmoid, fv.channel(None, 0), 40, {}, "several classes or none"),
    ],
)
def test_mistakes(final, target, count, options, message):
    with pytest.raises(fv.FeatvizError, match=message):
        fv.triggers(backdoored(*[final] * bool(final)), target, photos(count), **options)
