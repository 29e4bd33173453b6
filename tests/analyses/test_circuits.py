"""Circuits, against products of weights and plain hooks."""

import pytest
import timm
import torch
from torch import nn

import featviz as fv
from featviz.network.naming.blocks import stage_after, stage_before, stages_under
from tests.conftest import SMALL, records
from tests.nets import Made, output_of, wrap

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
    share = wanted.topk(5).values.sum() / scores[best].mean().abs()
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
    assert [stage_before(net.names, x).name for x in layers[:-1]] == chain[1:]
    if chain[0] in ("fc", "head", "blocks.3", "blocks.0"):
        assert [stage_after(net.names, x).name for x in layers[1:]] == chain[:-1]


def test_a_graphs_levels_are_spread_over_the_network():
    net = wrap(timm.create_model("test_vit", depth=10), (3, 160, 160))
    levels = stages_under(net.names, net.layers("blocks.9")[0], 4)
    assert [x.name for x in levels] == ["blocks.9", "blocks.6", "blocks.3", "blocks.0"]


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
    pictures = fv.analyses.exemplars.ExemplarScan.of(
        net, fv.channel("fc"), photos, 8, None, 8, 0
    ).source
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
