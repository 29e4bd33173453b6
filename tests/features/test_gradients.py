import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from captum.attr import GuidedBackprop
from PIL import Image
from torch import nn

import featviz as fv
from tests.conftest import SMALL, records
from tests.nets import Made, Small, Tokens, output_of, wrap


def finite_differences(score, inputs):
    steps = 1e-6 * torch.eye(inputs.numel(), dtype=torch.float64).view(-1, *inputs.shape)
    with torch.no_grad():
        slopes = [(score(inputs + step) - score(inputs - step)).sum() / 2e-6 for step in steps]
    return torch.stack(slopes).view(inputs.shape)


FIRST_LAYERS = {
    "conv": (lambda: [nn.Conv2d(2, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)], (2, 4, 4)),
    "linear": (lambda: [nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)], (6,)),
    "norm": (
        lambda: [nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(32, 3)],
        (2, 4, 4),
    ),
    "in place": (lambda: [nn.ReLU(inplace=True), nn.Linear(6, 3)], (6,)),
}


@pytest.mark.parametrize("first", FIRST_LAYERS)
@pytest.mark.parametrize("kind", ["plain", "leaf", "non-leaf", "frozen"])
def test_gradients_equal_finite_differences(first, kind):
    layers, shape = FIRST_LAYERS[first]
    model = nn.Sequential(*layers()).double().requires_grad_(kind != "frozen")
    leaf = torch.randn(2, *shape, dtype=torch.float64, requires_grad="leaf" in kind)
    inputs, before = leaf * 1 if kind == "non-leaf" else leaf, leaf.detach().clone()
    got = fv.gradient(model, inputs, [2, 0])
    assert model.training and leaf.grad is None and torch.equal(inputs, before)
    assert not got.requires_grad and all(p.grad is None for p in model.parameters())
    wanted = finite_differences(lambda x: model.eval()(x)[[0, 1], [2, 0]], before)
    assert torch.allclose(got, wanted, atol=1e-7)


def test_every_kind_of_target():
    model, inputs = Small().eval(), torch.rand(3, 3, 16, 16, requires_grad=True)
    labels, logits = torch.tensor([1, 4, 0]), model(inputs)

    def loss(output):
        return F.cross_entropy(output, labels, reduction="none")

    for target, scores in (
        (2, logits[:, 2]),
        (labels, logits[range(3), labels]),
        (None, logits.amax(1)),
        (loss, loss(logits)),
    ):
        (wanted,) = torch.autograd.grad(scores.sum(), inputs, retain_graph=True)
        assert torch.allclose(fv.gradient(model, inputs, target), wanted, atol=1e-8)
    named = wrap(model, labels=list("abcde"))
    assert torch.equal(fv.gradient(named, inputs, "c"), fv.gradient(model, inputs, 2))
    for target, words in (
        (5, "0-4"),
        ([0, 1], "2 indices for 3"),
        (lambda y: y, "one value for each"),
    ):
        with pytest.raises(fv.FeatvizError, match=words):
            fv.gradient(model, inputs, target)
    with pytest.raises(fv.FeatvizError, match=r"image\[None\]"):
        fv.gradient(named, inputs[0])


def test_any_unit_in_place_of_a_class():
    model, inputs = Tokens().double(), torch.rand(1, 3, 16, 16, dtype=torch.float64)
    wanted = finite_differences(lambda x: output_of(model, "mlp", x)[:, 2:, 4].mean(), inputs)
    assert torch.allclose(fv.gradient(model, inputs, 4, layer="mlp"), wanted, atol=1e-7)


def test_the_gradient_at_a_layer_before_an_in_place_relu():
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 2)).requires_grad_(
        False
    )
    inputs = torch.randn(3, 4)
    assert torch.allclose(
        fv.gradient(model, inputs, 1, wrt="0"), model[2].weight[1] * (model[0](inputs) > 0)
    )
    with pytest.raises(fv.FeatvizError, match="doesn't depend on"):
        fv.gradient(model, inputs, 1, layer="0", wrt="2")


RELUS = {
    "module": lambda m, x: m.relu(x),
    "functional": lambda m, x: F.relu(x),
    "in place": lambda m, x: F.relu(x, inplace=True),
    "result unused": lambda m, x: (x.view(-1).relu_(), x)[1],
    "clamp": lambda m, x: x.clamp(min=0),
}


@pytest.mark.parametrize("relu", RELUS)
def test_guided_backprop_equals_the_computation_on_paper(relu):
    gate = RELUS[relu]
    parts = {"a": nn.Linear(4, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, 2), "relu": nn.ReLU()}
    model, inputs = (
        Made(lambda m, x: m.c(gate(m, m.b(gate(m, m.a(x))))), **parts),
        torch.randn(5, 4),
    )
    first = model.a(inputs)
    second = model.b(first.relu())
    back = model.c.weight[1].clamp(min=0) * (second > 0)
    wanted = ((back @ model.b.weight).clamp(min=0) * (first > 0)) @ model.a.weight
    assert torch.allclose(fv.gradient(model, inputs, 1, guided=True), wanted, atol=1e-7)
    assert not torch.allclose(fv.gradient(model, inputs, 1), wanted, atol=1e-3)


def test_guided_backprop_without_a_relu_is_refused():
    clamped = Made(lambda m, x: m.fc(x.clamp(0, 1)), fc=nn.Linear(4, 2))
    with pytest.raises(fv.FeatvizError, match="no ReLU"):
        fv.gradient(clamped, torch.rand(1, 4), guided=True)
    with pytest.raises(fv.FeatvizError, match="no ReLU"):
        fv.gradient(Tokens(), torch.rand(1, 3, 16, 16), guided=True)
    with pytest.raises(fv.FeatvizError, match="no ReLU"):
        fv.gradient(Small(), torch.rand(1, 3, 16, 16), layer="conv1", guided=True)


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_guided_backprop_equals_captums_on_vgg16():
    model, inputs = torchvision.models.vgg16().eval(), torch.randn(2, 3, 64, 64)
    got = fv.gradient(model, inputs, 7, guided=True)
    wanted = GuidedBackprop(model).attribute(inputs.requires_grad_(), 7)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


class Opaque(torch.autograd.Function):
    """Its backward pass leaves torch, so it can't be vectorized."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * 2)


@pytest.mark.parametrize("front", [lambda x: x, Opaque.apply, lambda x: x - x.mean()])
def test_the_jacobian_equals_a_loop(front):
    model, inputs = (
        Made(lambda m, x: m.body(front(x)), body=Small()).eval(),
        torch.rand(4, 3, 16, 16),
    )
    wanted = torch.stack(
        [torch.autograd.functional.jacobian(model, x[None])[0, :, 0] for x in inputs]
    )
    assert torch.allclose(fv.jacobian(model, inputs), wanted, atol=1e-7)
    rows = fv.jacobian(model, inputs, layer="body.conv2")
    assert rows.shape == (4, 8, 3, 16, 16)
    assert torch.allclose(rows[:, 6], fv.gradient(model, inputs, 6, layer="body.conv2"), atol=1e-7)


def test_the_jacobians_backward_passes_do_not_grow_with_the_batch():
    def run(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: passes.append(len(gradient)))
        return self.body(x)

    passes = []
    fv.jacobian(Made(run, body=Small()), torch.rand(32, 3, 16, 16))
    assert passes == [32]


def test_smoothgrad_averages_over_noise():
    model, inputs = nn.Sequential(nn.ReLU()), torch.tensor([[0.0, 1.0]])
    assert fv.gradient(model, inputs, 0).tolist() == [[0, 0]]
    assert fv.gradient(model, inputs, 0, smooth=400)[0, 0].item() == pytest.approx(0.5, abs=0.08)


@pytest.mark.downloads
def test_the_task_explains_and_names_the_top_class(cli, photos):
    text = cli("task=gradients", f"images={photos / 'chelsea.png'}").text
    (record,) = records("outputs")
    assert "cat" in record["label"] and record["label"] in text
    assert np.load(record["path"].with_suffix(".npy")).shape == (3, 224, 224)
    assert Image.open(record["path"].with_suffix(".png")).size == (448, 224)
    assert record["image"] in (record["path"].parents[1] / "index.html").read_text()


def test_the_task_takes_any_unit_and_resumes(cli, photos):
    arguments = [
        *SMALL,
        "task=gradients",
        f"images={photos}",
        "layer=conv2",
        "channel=1,2",
        "guided=true",
    ]
    cli(*arguments)
    times = [r["path"].stat().st_mtime_ns for r in records("outputs")]
    cli(*arguments)
    assert len(times) == 16
    assert times == [r["path"].stat().st_mtime_ns for r in records("outputs")]


def test_a_batch_norm_before_a_transpose_gives_one_image_its_true_gradient():
    def run(self, x):
        tokens = self.norm(self.conv(x)).reshape(len(x), 8, -1).transpose(1, 2)
        return self.fc(self.mix(tokens)).mean(1)

    parts = {"conv": nn.Conv2d(3, 8, 1), "norm": nn.BatchNorm2d(8), "mix": nn.LayerNorm(8)}
    model, photo = Made(run, **parts, fc=nn.Linear(8, 2)).eval(), torch.rand(1, 3, 16, 16)
    step = torch.randn_like(photo).double() / 1e4
    got = (fv.gradient(wrap(model), photo, 1) * step).sum()
    with torch.no_grad():
        wanted = (model.double()(photo + step) - model(photo - step))[0, 1] / 2
    assert float(got) == pytest.approx(float(wanted), rel=1e-3)
