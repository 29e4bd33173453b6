"""Triggers, on a classifier whose backdoor is known on paper."""

import pytest
import torch
from torch import nn

import featviz as fv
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
    assert {x.kind for x in found} == {"smooth", "detailed"}
    red, green, blue = found[0].image.mean((1, 2))
    assert blue > 0.7 > 0.3 > max(red, green)
    assert (found[0].flips, found.blank, found.others) == (1, 0, {"green": 0})
    assert len(found.hosts) == 10 and all(given[x.index][1] == 1 for x in found.hosts)
    for patch in (*found, *found.crops):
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
