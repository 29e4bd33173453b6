"""Circuits, against products of weights and plain hooks."""

from collections import OrderedDict

import pytest
import timm
import torch
from torch import nn

import featviz as fv
from featviz.features.circuits.analysis import Measuring, Stimuli
from featviz.network.batching import Batching
from featviz.network.naming.blocks import block_after, blocks_before, levels_under
from featviz.scan.photo_scan import PhotoScan
from tests.conftest import SMALL, records
from tests.nets import Made, Small, colours, output_of, wrap

PHOTOS = torch.rand(12, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def test_effects_are_the_product_of_the_weights_across_a_residual_sum():
    def run(self, x):
        x = self.first(x)
        return self.last(x + self.branch(x))

    widths = {"first": (3, 8), "branch": (8, 8), "last": (8, 2)}
    model = Made(run, **{name: nn.Conv2d(*pair, 1, bias=False) for name, pair in widths.items()})
    (found,) = fv.circuit(wrap(model), fv.channel("last", 1), "first", PHOTOS, top=3)
    scores = model(PHOTOS)[:, 1].mean((1, 2))
    best = scores.topk(3).indices
    paths = model.last.weight.flatten(1) @ (torch.eye(8) + model.branch.weight.flatten(1))
    wanted = paths[1] * model.first(PHOTOS[best]).mean((0, 2, 3))
    assert torch.allclose(found.effects, wanted, atol=1e-6)
    share = wanted.topk(5).values.relu().sum() / scores[best].mean().abs()
    assert (found.ablated, found.measured_on) == (pytest.approx(share.item(), rel=1e-3), "photos")


def test_in_a_transformer_the_class_token_counts_and_removal_is_real():
    model = timm.create_model("test_vit", img_size=32, num_classes=4).eval()
    photos = torch.rand(3, 3, 32, 32)
    (found,) = fv.circuit(wrap(model, (3, 32, 32)), fv.channel(None, 2), "blocks.3", photos)
    kept, block = [], model.blocks[3]
    with block.register_forward_hook(lambda *call: kept.append(call[2])):
        score = model(photos)[:, 2].mean()
    wanted = (kept[0] * torch.autograd.grad(score, kept)[0]).sum((0, 1))
    assert torch.allclose(found.effects, wanted, atol=1e-5)
    with block.register_forward_hook(
        lambda *call: call[2].index_fill(2, wanted.topk(5).indices, 0)
    ):
        lost = (score - model(photos)[:, 2].mean()) / score.abs()
    assert found.ablated == pytest.approx(lost.item(), abs=1e-3)


def test_without_photos_the_picture_is_used_and_said(small):
    (found,) = fv.circuit(small, fv.channel("conv2", 1))
    (picture,) = fv.render(small, fv.channel("conv2", 1))
    assert (found.measured_on, found.source) == ("picture", "block")
    assert found.score == pytest.approx(picture.activation)


@pytest.mark.parametrize(
    ("layer", "source", "words"),
    [("block", "conv2", "doesn't come before"), ("conv1", None, "from the picture itself")],
)
def test_a_source_must_come_before(small, layer, source, words):
    with pytest.raises(fv.FeatvizError, match=words):
        fv.circuit(small, fv.channel(layer), source, PHOTOS)


def test_a_source_beside_the_path_is_refused():
    model = Made(lambda m, x: (m.a(x), m.b(x)), a=nn.Conv2d(3, 2, 1), b=nn.Conv2d(3, 2, 1))
    with pytest.raises(fv.FeatvizError, match="doesn't depend on 'a'"):
        fv.circuit(wrap(model), fv.channel("b"), "a", PHOTOS)


@pytest.mark.parametrize(
    ("model", "chain"),
    [
        ("resnet18", ["fc", "layer4", "layer3", "layer2", "layer1", "bn1"]),
        ("resnet18", ["layer3.1", "layer3.0", "layer2"]),
        ("resnet18", ["layer3.1.act2", "layer3.0"]),
        ("test_vit", ["head", "blocks.5", "blocks.4"]),
        ("test_vit", ["blocks", "blocks.4"]),
        ("test_vit", ["blocks.0", "patch_embed"]),
        ("test_efficientnet", ["blocks", "blocks.3", "blocks.2"]),
        ("test_vit", ["blocks.3", "blocks.2", "blocks.1"]),
    ],
)
def test_the_default_source_is_the_stage_or_block_before(model, chain):
    net = wrap(timm.create_model(model), (3, 160, 160))
    layers = [net.layers(name)[0] for name in chain]
    assert [y.name for x in layers[:-1] for y in blocks_before(net.names, x)] == chain[1:]
    if chain[0] in ("fc", "head", "blocks.3", "blocks.0"):
        assert [block_after(net.names, x).name for x in layers[1:]] == chain[:-1]


def test_a_graphs_levels_are_spread_over_the_network():
    net = wrap(timm.create_model("test_vit", depth=10), (3, 160, 160))
    levels = levels_under(net.names, net.layers("blocks.9"), 4)
    assert [x.name for (x,) in levels] == ["blocks.9", "blocks.6", "blocks.3", "blocks.0"]


def test_the_task_stores_both_directions_and_a_graph_with_its_pictures(cli, photos, tmp_path):
    arguments = *SMALL, "task=circuits", "layer=fc", "channel=1", f"images={photos}", "steps=4"
    assert "up to 17 pictures" in cli(*arguments, "dry_run=true").text
    assert not (tmp_path / "outputs").exists()
    cli(*arguments)
    stored = {(x["layer"], x["channel"]): x for x in records("outputs", "circuits-*")}
    drawn = {(x["layer"], x["channel"]) for x in records("outputs", "pyramid-*")}
    graph = stored["fc", 1]["graph"]
    nodes = {(level["layer"], x["channel"]) for level in graph for x in level["raising"]}
    assert [level["layer"] for level in graph] == ["conv2", "block", "conv1"]
    assert drawn == nodes | {("fc", 1)}
    assert stored.keys() == {node for node in drawn if node[0] != "conv1"}
    assert "drew 0" in cli(*arguments).text

    net = fv.load(SMALL[0][6:], weights="none", shape=(3, 16, 16), device="cpu")
    unit = stored["conv2", graph[0]["raising"][0]["channel"]]
    pictures = PhotoScan.of(net, photos).photos
    hidden = output_of(net.module, "conv2", pictures.pictures([x for x, _ in unit["photos"]]))
    wanted = net.module.fc.weight[:, unit["channel"]] * hidden[:, unit["channel"]].relu().mean()
    links = unit["classes"]["raising"] + unit["classes"]["lowering"]
    assert {x["channel"]: x["effect"] for x in links} == pytest.approx(
        dict(enumerate(wanted.tolist())), abs=1e-6
    )


def test_one_photo_explains_its_top_class_and_says_where(cli, photos):
    said = cli(*SMALL, "task=circuits", f"images={photos / 'coffee.png'}", "steps=2").text
    (root,) = [x for x in records("outputs", "circuits-*") if x["layer"] == "fc"]
    assert f"the top of fc is {root['channel']}" in said
    assert root["photos"] == [[0, "coffee.png"]]
    assert all(x["heat"] and x["box"] for level in root["graph"] for x in level["raising"])


def test_a_whole_layer_is_sharded_and_resumed(cli):
    arguments = *SMALL, "task=circuits", "layer=[block,conv2]", "channel=all", "steps=2"
    cli(*arguments, "shard=1", "shards=2")
    assert len(records("outputs", "circuits-*")) == len(records("outputs", "pyramid-*")) == 7
    assert "stored 7 and skipped 7" in cli(*arguments).text
    assert {(x["measured_on"], x["graph"]) for x in records("outputs", "circuits-*")} == {
        ("picture", None)
    }


def linear(weights, bias=0.0):
    """Each of `first`'s channels is 1 everywhere, and `last` sums them with these weights."""
    model = nn.Sequential(
        OrderedDict(first=nn.Conv2d(3, len(weights), 1), last=nn.Conv2d(len(weights), 1, 1))
    )
    model.first.weight.data *= 1e-4
    nn.init.ones_(model.first.bias), nn.init.constant_(model.last.bias, bias)
    model.last.weight.data = torch.tensor(weights).view(1, -1, 1, 1)
    return wrap(model)


@pytest.mark.parametrize(("bias", "score"), [(0.0, 1), (-5.0, -4)])
def test_only_the_listed_inputs_of_each_sign_are_removed(bias, score):
    (found,) = fv.circuit(linear([2.0, 1, -0.5, -1.5], bias), fv.channel("last"), images=PHOTOS)
    assert found.removed == (2, 2)
    wanted = score, 3 / abs(score), 2 / abs(score)
    assert (found.score, found.ablated, found.released) == pytest.approx(wanted, abs=2e-3)
    assert f"it scores {score - 3}" in found._repr_html_()


def test_a_neuron_goes_without_the_rest_of_its_channel(small):
    small.module.conv2.bias.data[2] = 1
    unit, measuring = fv.neuron("conv2", 2, at=(1, 1)), Measuring(small, None, False, Batching(8))
    with small.borrow():
        found = measuring.circuit(next(unit.units(small)), Stimuli(PHOTOS))
    neuron = output_of(small.module, "conv2", PHOTOS)[:, 2, 1, 1].relu().mean() / 64
    effects = {x.channel: x.effect for x in found.classes.raising + found.classes.lowering}
    wanted = dict(enumerate((small.module.fc.weight[:, 2] * neuron).tolist()))
    assert effects == pytest.approx(wanted, abs=1e-6)


def test_every_branch_of_a_join_is_a_source():
    parts = {
        "wide": nn.Conv2d(3, 8, 1),
        "thin": nn.Conv2d(3, 1, 1),
        "last": nn.Conv2d(9, 1, 1, bias=False),
    }
    model = Made(lambda m, x: m.last(torch.cat([m.wide(x), m.thin(x)], 1)), **parts)
    (found,) = fv.circuit(wrap(model), fv.channel("last"), images=PHOTOS)
    assert (found.source, list(found.all_effects)) == ("wide", ["wide", "thin"])
    assert sum(total for _, total in found.branches) == pytest.approx(found.score, abs=1e-5)


def test_photos_that_hardly_drive_the_unit_are_told_apart():
    photos = torch.zeros(12, 3, 16, 16)
    photos[5, 0] = 1
    model = nn.Sequential(nn.Conv2d(3, 3, 1), colours())
    model[0].load_state_dict(colours().state_dict())
    (found,) = fv.circuit(wrap(model), fv.channel("1", 0), images=photos)
    assert (found.driving, len(found.photos)) == (1, 8)
    assert "Only 1 of the 8" in found._repr_html_()


def test_pictures_of_another_size_keep_their_sources(cli):
    cli(*SMALL, "task=circuits", "layer=[block,conv2]", "channel=0-4", "size=24", "steps=1")
    assert {x["inputs"]["layer"] for x in records("outputs", "circuits-*")} == {"conv1", "block"}


@pytest.mark.parametrize("call", ["circuit", "compare", "atlas"])
def test_the_advice_for_normalized_tensors_can_be_followed(call):
    net = wrap(Small(), mean=0.5, std=0.2)
    analyse = {
        "circuit": lambda *x, **y: fv.circuit(net, fv.channel("fc"), None, *x, **y)[0].effects,
        "compare": lambda *x, **y: fv.compare(net, wrap(other), "fc", *x, **y).similarity,
        "atlas": lambda *x, **y: torch.tensor(
            [c.count for c in fv.atlas(net, "conv2", *x, 2, steps=1, **y)]
        ),
    }[call]
    other = Small()
    with pytest.raises(fv.FeatvizError, match="normalized=True"):
        analyse((PHOTOS - 0.5) / 0.2)
    assert torch.allclose(
        analyse((PHOTOS - 0.5) / 0.2, normalized=True), analyse(PHOTOS), atol=1e-4
    )
