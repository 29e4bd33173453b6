"""The right unit, or a clear error."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from tests.nets import Made, Small, Tokens, colours, draw, numbered, output_of, wrap


def add_in_place(self, x):
    y = self.conv(x)
    y += 100
    return self.after(y)


@pytest.mark.parametrize("run", [lambda m, x: m.after(F.relu_(m.conv(x))), add_in_place])
def test_a_conv_keeps_its_own_value_before_an_in_place_operation(run):
    net = wrap(Made(run, conv=colours(bias=-5), after=nn.Identity()))
    result = draw(net, "conv", steps=30)
    assert result.baseline + 0.8 < result.activation < -3.9
    # With a later layer in the objective, the pass goes on past the conv.
    both = fv.channel("conv", 0) + 0 * fv.channel("after", 0)
    (summed,) = fv.render(net, both, steps=5)
    assert summed.activation == pytest.approx(net.module.conv(summed.input)[0].mean().item())


def test_a_conv_is_read_before_its_norm(small):
    for layer in ("block.conv", "block.norm", "block"):
        result = draw(small, layer, 2)
        wanted = output_of(small.module, layer, result.input[None])[0, 2].mean()
        assert result.activation == pytest.approx(wanted.item(), rel=1e-4)


def test_a_module_called_twice_needs_its_call():
    net = wrap(Made(lambda m, x: m.act(10 + m.conv(m.act(x))), act=nn.ReLU(), conv=colours()))
    assert draw(net, "act@0").activation <= 1 < 10 < draw(net, "act@1").activation
    with pytest.raises(fv.FeatvizError, match="act@0, act@1"):
        draw(net, "act")
    with pytest.raises(fv.FeatvizError, match="called 2 times"):
        draw(net, "act@2")


def test_a_module_that_is_never_called_offers_its_parent():
    with pytest.raises(fv.FeatvizError, match=r"(?s)never called.*layer=attn$"):
        draw(wrap(Tokens()), "attn.out_proj")


def windows(self, x):
    x = self.embed(x).unflatten(2, (2, 2)).unflatten(4, (2, 2)).permute(0, 2, 4, 3, 5, 1)
    return self.read(x.reshape(-1, 4, 4)).reshape(len(x), -1)


def mixer(self, x):
    x = self.embed(x)[..., :2, :2].flatten(2).mT
    return self.read(self.mix(x.mT).mT + x)


def made(run):
    return Made(run, embed=nn.Conv2d(3, 4, 4, stride=4), mix=nn.Linear(4, 4), read=nn.Identity())


# In each of these, every axis but the batch has the same length.
LAYOUTS = {
    "BCHW": (lambda m, x: m.read(m.embed(x)), lambda y: y[:, 1]),
    "BHWC": (lambda m, x: m.read(m.embed(x).permute(0, 2, 3, 1).contiguous()), lambda y: y[..., 1]),
    "BCT": (lambda m, x: m.read(m.embed(x).mean(3)), lambda y: y[:, 1]),
    "BTC windows": (windows, lambda y: y[..., 1]),
    "BTC mixer": (mixer, lambda y: y[..., 1]),
    "BHWC einsum": (
        lambda m, x: m.read(torch.einsum("bchw,dc->bhwd", m.embed(x), m.mix.weight)),
        lambda y: y[..., 1],
    ),
    "BCT merged and parted": (
        lambda m, x: m.read(m.embed(x).flatten(1, 2).relu().unflatten(1, (4, 4)).flatten(2)),
        lambda y: y[:, 1],
    ),
    "BC": (lambda m, x: m.read(m.embed(x).mean((2, 3))), lambda y: y[:, 1]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_channel_indexes_features(name):
    run, pick = LAYOUTS[name]
    net = wrap(made(run))
    assert str(net.layers("read")[0].layout) == name.split()[0]
    result = fv.render(net, fv.channel("read", [0, 1, 2, 3]), steps=8)[1]
    wanted = pick(output_of(net.module, "read", result.input[None])).mean().item()
    assert result.activation == pytest.approx(wanted, abs=1e-5)
    assert result.activation > result.baseline


@pytest.mark.parametrize(("batch_first", "layout"), [(True, "BTC:2"), (False, "TBC:2")])
def test_special_tokens_stay_out_of_the_mean(batch_first, layout):
    net = wrap(Tokens(batch_first))
    for layer in ("entry", "mlp"):
        assert str(net.layers(layer)[0].layout) == layout
        result = fv.render(net, fv.channel(layer, "all"), steps=8)[3]
        tokens = output_of(net.module, layer, result.input[None]).squeeze()
        assert result.activation == pytest.approx(tokens[2:, 3].mean().item(), abs=1e-5)


def test_an_unknown_layout_is_asked_for_and_can_be_given():
    def run(self, x):
        x = self.embed(x).flatten(2)
        return self.read(x.mT @ x)

    model = made(run)
    with pytest.raises(fv.FeatvizError, match="layout=BTC"):
        draw(wrap(model), "read")
    result = draw(wrap(model, layouts={"read": "BTC:1"}), "read", 5)
    wanted = output_of(model, "read", result.input[None])[0, 1:, 5].mean()
    assert result.activation == pytest.approx(wanted.item(), rel=1e-4)
    with pytest.raises(fv.FeatvizError, match="doesn't describe"):
        draw(wrap(model, layouts={"read": "BCHW"}), "read")


def test_features_that_were_split_into_a_map_are_not_guessed():
    def run(self, x):
        return self.read(self.fc(x.mean((2, 3))).view(-1, 4, 2, 2).flatten(2))

    net = wrap(Made(run, fc=nn.Linear(3, 16), read=nn.Identity()))
    assert net.layers("read")[0].layout is None


Pair = collections.namedtuple("Pair", "main extra")


@pytest.mark.parametrize(
    ("pack", "other"),
    [
        (lambda a, b: (a, b), "1"),
        (lambda a, b: {"extra": b, "logits": a}, "extra"),
        (Pair, "extra"),
        (lambda a, b: (a.sum(), a, [b]), "2.0"),
    ],
)
def test_the_main_tensor_is_read_and_any_other_can_be_chosen(pack, other):
    inner = Made(lambda m, x: pack(m.conv(x), m.far(x)), conv=colours(), far=colours(bias=50))
    net = wrap(Made(lambda m, x: m.inner(x), inner=inner))
    for layer in ("inner", "output"):
        assert draw(net, layer).activation < 2 < 50 < draw(net, f"{layer}:{other}").activation
    with pytest.raises(fv.FeatvizError, match=f"inner:{other}"):
        draw(net, "inner:nothing")


def test_extra_inputs_go_through_a_forward_function_or_method():
    class Timed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = colours()

        def forward(self, x, time):
            return self.conv(x) + time

        def encode(self, x):
            return self(x, 7)

    with pytest.raises(fv.FeatvizError, match="forward="):
        draw(wrap(Timed()), "conv")
    assert 7 < draw(wrap(Timed(), forward="encode"), "output").activation < 8.1
    assert 3 < draw(wrap(Timed(), forward=lambda m, x: m(x, 3)), "output").activation < 4.1


def test_names_that_look_like_numbers():
    net = wrap(numbered())
    widths = {name: net.layers(name)[0].channels for name in ("0.1", "0.10", "3", "7_1", "71")}
    assert widths == {"0.1": 5, "0.10": 14, "3": 2, "7_1": 7, "71": 9}
    with pytest.raises(fv.FeatvizError, match="must be a string"):
        draw(net, 0.10)


@pytest.mark.parametrize("squash", [F.softmax, F.log_softmax])
def test_a_softmax_head_points_to_the_logits(squash):
    net = wrap(Made(lambda m, x: squash(m.body(x), dim=1), body=Small()), labels=list("abcde"))
    with pytest.warns(fv.FeatvizWarning, match=r"logits.*layer=body\.fc"):
        draw(net, "output")
    assert (draw(net, None, "C").layer, draw(net, None, "C").channel) == ("body.fc", 2)


@pytest.mark.parametrize(
    "cut", [lambda m, x: m.a(x).detach(), torch.no_grad()(lambda m, x: m.a(x))]
)
def test_a_cut_graph_is_an_error(cut):
    net = wrap(Made(lambda m, x: m.b(cut(m, x)), a=colours(), b=colours()))
    with pytest.raises(fv.FeatvizError, match="no gradient reaches the input"):
        draw(net, "b")


def test_all_lists_each_set_of_units_once(small):
    assert [x.name for x in small.layers("all")] == ["conv1", "block.conv", "block", "conv2", "fc"]
    assert [x.name for x in small.layers(["conv*", "fc"])] == ["conv1", "conv2", "fc"]
    assert repr(small.layers("conv2")).split()[5:] == ["conv2", "Conv2d", "1×8×8×8", "8", "BCHW"]


def test_stage_names_yield_to_real_names():
    stages = {f"layer{n}": colours(bias=n) for n in (1, 2, 3, 4)}
    net = wrap(nn.Sequential(collections.OrderedDict(**stages, conv3=colours())))
    assert [draw(net, name).layer for name in ("conv2", "conv3")] == ["layer1", "conv3"]


def test_later_calls_see_new_weights_and_new_layers(small):
    before = draw(small, "fc").activation
    small.module.fc.bias.data += 10
    assert draw(small, "fc").activation == pytest.approx(before + 10, abs=1e-3)
    small.module.fc = nn.Linear(8, 9)
    assert draw(small, "fc", 8).status == "ok"


def test_a_module_with_two_names_answers_to_both():
    conv = colours()
    net = wrap(Made(lambda m, x: m.second(x), first=conv, second=conv))
    assert draw(net, "second").layer == "first"
