"""Scores and gradients of any objective, on one model and on an ensemble, against plain hooks."""

import shlex

import pytest
import torch
from PIL import Image
from torch import nn

import featviz as fv
from tests.conftest import NETS, records
from tests.nets import Small, output_of, wrap

VECTOR = torch.linspace(-1, 1, 8)
KNOWN = [
    (fv.channel("conv2", [5, 1]), lambda x: x.mean((2, 3))[:, [5, 1]]),
    (fv.neuron("conv2", [4, 2], at=(1, 6)), lambda x: x[:, [4, 2], 1, 6]),
    (fv.channel("conv2", 3, pool="max"), lambda x: x[:, 3:4].amax((2, 3))),
    (fv.direction("conv2", VECTOR), lambda x: x.mean((2, 3)) @ VECTOR[:, None]),
    (
        2 * fv.neuron("conv2", 0) - fv.layer("conv2"),
        lambda x: 2 * x[:, :1, 4, 4] - (x**2).mean((1, 2, 3))[:, None],
    ),
]


def test_scores_are_a_plain_hooks_on_5000_images():
    model, images = Small(), torch.rand(5000, 3, 16, 16)
    net, wanted = wrap(model, mean=0.1), output_of(model, "conv2", images - 0.1)
    assert torch.allclose(
        fv.score(net, KNOWN[0][0], images, batch_size=64), KNOWN[0][1](wanted), atol=1e-5
    )
    stimuli = 3 * torch.randn(9, 3, 16, 16)  # far outside the range of pictures
    for objective, by_hand in KNOWN:
        found = fv.score(net, objective, stimuli, normalized=True)
        assert torch.allclose(found, by_hand(output_of(model, "conv2", stimuli)), atol=1e-5)


def test_no_row_of_a_folder_goes_missing(small, tmp_path):
    for name in "bac":
        Image.new("RGB", (16, 16), "white" if name == "b" else "black").save(
            tmp_path / f"{name}.png"
        )
    (tmp_path / "a.txt").write_text("notes")
    with pytest.warns(fv.FeatvizWarning, match="a.txt"):
        found = fv.score(small, fv.channel("conv1"), tmp_path)
    assert found.photos == ["a.png", "b.png", "c.png"] and found[0] == found[2] != found[1]
    (tmp_path / "b.png").write_text("damaged")
    with pytest.raises(fv.FeatvizError, match=r"'b\.png' is"):
        fv.score(small, fv.channel("conv1"), tmp_path)


@pytest.mark.parametrize(("objective", "by_hand"), KNOWN)
def test_the_gradient_of_an_objective(objective, by_hand):
    model, inputs, kept = Small().eval(), torch.rand(2, 3, 16, 16, requires_grad=True), []
    with model.conv2.register_forward_hook(lambda *call: kept.append(call[2])):
        model(inputs)
    (wanted,) = torch.autograd.grad(by_hand(kept[0]).expand(2, 2).trace(), inputs)
    assert torch.allclose(fv.gradient(model, inputs, objective), wanted, atol=1e-6)


@pytest.mark.parametrize("method", ["mei", "pyramid"])
def test_an_ensembles_unit_is_the_mean_of_its_members(method):
    models = [Small().eval(), Small(width=4).eval(), Small().eval()]
    net, images = fv.ensemble([wrap(x) for x in models]), torch.rand(5, 3, 16, 16)
    means = torch.stack([output_of(x, "conv2", images) for x in models]).mean(0)
    assert torch.allclose(fv.score(net, KNOWN[1][0], images), KNOWN[1][1](means), atol=1e-6)
    assert torch.allclose(net.module(images), sum(x(images) for x in models) / 3, atol=1e-6)
    (result,) = fv.render(net, fv.channel("fc", 2), method, steps=20)
    wanted = [float(x(result.input[None]).detach()[0, 2]) for x in models]
    assert result.members == pytest.approx(wanted, abs=1e-5)
    assert result.activation == pytest.approx(sum(wanted) / 3, abs=1e-5)
    assert result.status == "ok"
    with pytest.raises(fv.FeatvizError, match="not every member has a layer 'conv1'"):
        fv.render(net, fv.channel("conv1"), method)


def test_two_linear_members_get_the_mean_of_their_filters():
    models = [nn.Sequential(nn.Flatten(), nn.Linear(768, 1)) for _ in range(2)]
    (result,) = fv.render(
        fv.ensemble([wrap(x, mean=0.5) for x in models]), fv.channel("1"), "mei", norm=1
    )
    mean = sum(x[1].weight.data for x in models).view(3, 16, 16)
    assert torch.allclose(result.input, mean / mean.norm(), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda net: fv.ensemble([net.members[0], wrap(Small(), (3, 8, 8))]),
            "input shapes differ",
        ),
        (lambda net: fv.ensemble([net.members[0], wrap(Small(), std=2)]), "input scales differ"),
        (lambda net: fv.remove(net, fv.channel("conv1")), "on each member"),
        (
            lambda net: fv.circuit(net, fv.channel("fc"), images=torch.rand(3, 3, 16, 16)),
            "on each member",
        ),
        (
            lambda net: fv.concepts(net, torch.rand(9, 3, 16, 16), fv.channel("fc")),
            "on each member",
        ),
    ],
)
def test_what_an_ensemble_cannot_do_is_refused(call, message):
    with pytest.raises(fv.FeatvizError, match=message):
        call(fv.ensemble([wrap(Small()), wrap(Small())]))


def test_a_list_of_weights_is_an_ensemble(cli):
    for name in ("a.pt", "epoch=2.pt"):
        torch.save(Small().state_dict(), name)
    model = f"model={NETS}:Small", "input.shape=[3,16,16]", "layer=conv2", "steps=2"
    cli(*model, "weights=[a.pt,epoch=2.pt]")
    (record,) = records("outputs")
    assert record["activation"] == pytest.approx(sum(record["members"]) / 2, abs=1e-5)
    command = record["command"].replace("/PATH/TO/model.py", NETS.as_posix())
    assert "1 done" in cli(*shlex.split(command)[3:]).text
