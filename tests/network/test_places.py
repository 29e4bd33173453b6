"""Where tokens and positions lie in the picture, against models in which that is known on paper."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from tests.nets import Made, output_of, wrap

PHOTOS = torch.rand(2, 3, 16, 32, generator=torch.Generator().manual_seed(0))
SHUFFLE = torch.randperm(16, generator=torch.Generator().manual_seed(0))


def with_token(model, tokens, at):
    return torch.cat(
        [tokens[:, :at], model.cls_token.expand(len(tokens), 1, -1), tokens[:, at:]], 1
    )


def windows(maps):
    rolled = maps.roll((-1, -1), (2, 3)).view(-1, 6, 4, 2, 1, 2)
    return rolled.permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, 6)


# From patches `(batch, 6, 8, 2)` to tokens.
ORDERS = {
    "rows": lambda m, x: x.flatten(2).mT,
    "columns": lambda m, x: x.mT.flatten(2).mT,
    "shuffled": lambda m, x: x.flatten(2).mT[:, SHUFFLE],
    "shifted windows": lambda m, x: windows(x),
    "class token first": lambda m, x: with_token(m, x.flatten(2).mT, 0),
    "class token amid": lambda m, x: with_token(m, x.flatten(2).mT, 5),
    "class token turned": lambda m, x: with_token(m, x.flatten(2).mT, 0).flip(1),
}


def tokens(order):
    parts = {"patches": nn.Conv2d(3, 6, (2, 16), (2, 16)), "mix": nn.Linear(6, 5)}
    token = nn.Parameter(9 * torch.ones(1, 1, 6))
    return Made(lambda m, x: m.mix(order(m, m.patches(x))), cls_token=token, **parts)


@pytest.mark.parametrize("order", ORDERS)
def test_a_neuron_is_the_token_of_that_patch(order):
    model = tokens(ORDERS[order])
    net, neuron = wrap(model, (3, 16, 32)), fv.neuron("mix", 2, at=(6, 1))
    grid = model.mix(model.patches(PHOTOS).movedim(1, -1))[..., 2].detach()

    def mean(objective, net=net):
        return fv.exemplars(net, objective, PHOTOS)[0].mean

    assert mean(neuron) == pytest.approx(grid[:, 6, 1].mean().item(), abs=1e-5)
    assert mean(fv.channel("mix", 2)) == pytest.approx(grid.mean().item(), abs=1e-5)
    if "class" in order:
        own = model.mix(model.cls_token)[0, 0, 2].item()
        assert mean(fv.channel("mix", 2, token="cls")) == pytest.approx(own, abs=1e-5)
    gone = (fv.remove(net, neuron).module(PHOTOS) != model(PHOTOS)).nonzero(as_tuple=True)
    torch.testing.assert_close(model(PHOTOS)[gone], grid[:, 6, 1])


def test_tokens_whose_order_changes_are_not_given_places():
    net = wrap(tokens(lambda m, x: x.flatten(2).mT[:, torch.randperm(16)]), (3, 16, 32))
    with (
        pytest.warns(fv.FeatvizWarning, match="samples"),
        pytest.raises(fv.FeatvizError, match="can't tell where"),
    ):
        fv.exemplars(net, fv.neuron("mix", 2, at=(6, 1)), PHOTOS)


def passing(*settings):
    """A convolution that passes the middle of its window on."""
    conv = nn.Conv2d(1, 1, *settings, bias=False)
    conv.weight.data.zero_()[0, 0, settings[0] // 2, settings[0] // 2] = 1
    return conv


def padded(x):
    whole = x.new_zeros(len(x), 1, 32, 40)
    whole[..., :28, :28].copy_(x)
    return whole


MAPS = {
    "unpadded": lambda x: passing(5)(passing(5)(x)),
    "dilated": lambda x: passing(3, 1, 0, 4)(x),
    "strided": lambda x: passing(5, 2)(x),
    "padded too much": lambda x: passing(3, 1, 9)(x),
    "pooled": lambda x: F.max_pool2d(passing(7)(x), 2),
    "copied into a corner": padded,
    "cut and mirrored": lambda x: x[..., 3:, :-4].flip(3).mT,
}


@pytest.mark.parametrize("pool", ["mean", "max"])
@pytest.mark.parametrize("kind", MAPS)
def test_a_crop_holds_the_spot_that_drives_it(kind, pool):
    model = Made(lambda m, x: m.last(MAPS[kind](x).contiguous()), last=passing(1))
    spots = torch.cartesian_prod(torch.arange(4, 24, 2), torch.arange(4, 24, 4))
    photos = torch.zeros(len(spots) + 1, 1, 28, 28)
    photos[range(len(spots)), 0, spots[:, 0], spots[:, 1]] = 1
    (unit,) = fv.exemplars(wrap(model, (1, 28, 28)), fv.channel("last", pool=pool), photos, top=99)
    *fired, dark = unit.strongest
    assert (dark.index, dark.at, dark.box, dark.heat) == (len(spots), None, None, None)
    for photo in fired:
        spot, corners = (spots[photo.index] + 0.5) / 28, torch.tensor(photo.box).view(2, 2)
        assert photo.at == pytest.approx(spot.tolist(), abs=0.51 / 28 if kind == "pooled" else 1e-4)
        assert ((corners[0] < spot) & (spot < corners[1])).all()
        row, column = (spot * len(photo.heat)).long().tolist()
        assert photo.heat[row][column] != "0"


def test_a_map_that_is_moved_where_no_trace_sees_it_gets_no_crops():
    class Turn(torch.autograd.Function):
        forward = staticmethod(
            lambda _, x: x.clone().copy_(torch.from_numpy(x.numpy(force=True)[..., ::-1].copy()))
        )
        backward = staticmethod(lambda _, gradient: gradient.flip(3))

    model = Made(lambda m, x: m.last(Turn.apply(x)), last=nn.Conv2d(3, 2, 1))
    model.last.bias.data += 5
    (unit,) = fv.exemplars(wrap(model, (3, 16, 32)), fv.channel("last"), PHOTOS)
    assert unit.mean == pytest.approx(output_of(model, "last", PHOTOS)[:, 0].mean().item())
    assert [photo.box for photo in unit.strongest] == [None, None]
