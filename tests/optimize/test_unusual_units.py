"""Units that an ordinary classifier lacks: each is drawn rightly, or its verdict says why not."""

import collections
import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import featviz as fv
from featviz.optimize.batches import Batches
from tests.nets import Made, Small, colours, draw, output_of, wrap


def ascent(score, shape):
    pixels = (0.45 + 0.1 * torch.rand(1, *shape)).requires_grad_()
    for _ in range(100):
        (gradient,) = torch.autograd.grad(score(pixels), pixels)
        pixels.data = (pixels.data + 0.02 * gradient.sign()).clamp(0, 1)
    return score(pixels).item()


def one_spot():
    run = lambda m, x: m.out(F.elu(m.core(x - 0.5))[:, :, 5, 50])  # noqa: E731
    return Made(run, core=nn.Conv2d(1, 3, 7, padding=3), out=nn.Linear(3, 2)), (1, 36, 64)


def electrodes():
    run = lambda m, x: m.out(m.across(m.along(x - 0.5)).square()).mean(3)[..., 0]  # noqa: E731
    parts = {"along": nn.Conv2d(1, 2, (1, 9)), "across": nn.Conv2d(2, 4, (22, 1))}
    model = Made(run, out=nn.Conv2d(4, 2, 1), **parts)
    model.out.weight.data = torch.eye(4)[:2, :, None, None].clone()
    return model, (1, 22, 128)


@pytest.mark.parametrize("make", [one_spot, electrodes])
def test_a_unit_that_is_tied_to_places_reaches_what_plain_ascent_does(make):
    model, shape = make()
    for result in fv.render(wrap(model, shape), fv.channel("output", "all")):
        best = ascent(lambda x, result=result: model(x)[0, result.channel], shape)
        assert result.activation - result.baseline > 0.7 * (best - result.baseline)
        assert result.channel or "without warps" in result.reason
    assert "method=pyramid" in draw(wrap(model, shape), "output", steps=100, jitter=40).reason


def test_an_ordinary_unit_is_drawn_once(monkeypatch):
    cases, plan_for = [], Batches._plan_for
    monkeypatch.setattr(
        Batches, "_plan_for", lambda x, case: cases.append(case) or plan_for(x, case)
    )
    glyphs = fv.load("glyphs", device="cpu", precision="fp32")
    for objective in (fv.channel(None, "all"), fv.neuron("conv3", "0-7")):
        fv.render(glyphs, objective, steps=6)
    assert "fixed" not in cases
    monkeypatch.setattr("featviz.optimize.tied_to_places.probe_pictures", pytest.fail)
    assert draw(glyphs, "conv3").reason is None


HEADS = {
    "distances": (lambda m, x: F.log_softmax(-m.scores(x).mean((2, 3)), 1), "output"),
    "turned": (lambda m, x: m.scores(x).mean((2, 3)).flip(1).softmax(1), "output"),
    "cooled": (lambda m, x: (m.scores(x).mean((2, 3)) / 0.1).softmax(1), "scores"),
    "actor": (
        lambda m, x: (Categorical(logits=m.fc(x.mean((2, 3)))), m.value(x.mean((2, 3)))),
        "fc",
    ),
    "actor's probabilities": (
        lambda m, x: (m.value(x.mean((2, 3))), Categorical(m.fc(x.mean((2, 3))).softmax(1))),
        "fc",
    ),
}


@pytest.mark.filterwarnings("ignore:'output' is a softmax")
@pytest.mark.parametrize("head", HEADS)
def test_a_class_is_drawn_as_the_model_ranks_it(head):
    run, layer = HEADS[head]
    model = Made(run, scores=colours(), fc=nn.Linear(3, 3, bias=False), value=nn.Linear(3, 1))
    model.fc.weight.data = model.scores.weight.data.flatten(1)
    result = draw(wrap(model), None, 0, steps=30)
    output = model(result.input[None])
    scores = (
        output
        if torch.is_tensor(output)
        else next(x.probs for x in output if isinstance(x, Categorical))
    )
    assert (result.layer, scores.argmax().item()) == (layer, 0)


@pytest.mark.parametrize("widths", [(3, 3), (1, 8)])
def test_several_plausible_outputs_are_asked_about(widths):
    one, other = (nn.Linear(3, width) for width in widths)
    model = Made(
        lambda m, x: (m.one(x.mean((2, 3))), m.other(x.mean((2, 3)))), one=one, other=other
    )
    for call in (
        lambda: draw(wrap(model), None),
        lambda: fv.gradient(model, torch.rand(1, 3, 8, 8)),
    ):
        with pytest.raises(fv.FeatvizError, match=r"(?s)layer=one.*layer=other"):
            call()


def test_gradients_are_taken_before_a_sigmoid_too():
    plain, inputs = Small().eval(), torch.rand(2, 3, 16, 16)
    plain.fc.bias.data += 30
    squashed = nn.Sequential(plain, nn.Sigmoid())
    torch.testing.assert_close(fv.gradient(squashed, inputs, 1), fv.gradient(plain, inputs, 1))
    torch.testing.assert_close(fv.jacobian(squashed, inputs), fv.jacobian(plain, inputs))


class Charging(nn.Module):
    """It adds the last pass's input to this one's."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.memory, self.space = (
            kind,
            {"charge": 0.0},
            types.SimpleNamespace(charge=0.0),
        )
        self.history, self.plain = collections.deque([0.0], 4), torch.zeros(())
        self.register_buffer("buffer", torch.zeros(()))

    def forward(self, x):
        charge = (
            self.memory["charge"] + self.space.charge + self.history[-1] + self.plain + self.buffer
        )
        new = x.detach().mean() + 1
        {
            "dict": lambda: self.memory.update(charge=new),
            "namespace": lambda: setattr(self.space, "charge", new),
            "deque": lambda: self.history.append(new),
            "attribute": lambda: self.plain.add_(new),
            "buffer": lambda: self.buffer.add_(new),
        }[self.kind]()
        return x + charge


@pytest.mark.parametrize("kind", ["dict", "namespace", "deque", "attribute", "buffer"])
def test_every_pass_starts_from_rest(kind):
    model = nn.Sequential(colours(), Charging(kind))
    rested, result = copy.deepcopy(model), draw(wrap(model), "1")
    assert result.activation == pytest.approx(
        rested(result.input[None])[0, 0].mean().item(), abs=1e-5
    )
    assert model(result.input[None])[0, 0].mean().item() == pytest.approx(
        result.activation, abs=1e-5
    )


@pytest.mark.parametrize(
    ("norm", "name"),
    [
        (nn.InstanceNorm2d(3), "instance_norm"),
        (nn.GroupNorm(3, 3), "group_norm"),
        (nn.LayerNorm([16, 16]), "layer_norm"),
    ],
)
def test_a_norm_that_holds_a_mean_is_named_with_a_way_round(norm, name):
    net = wrap(nn.Sequential(colours(), norm))
    reason = draw(net, "1").reason
    assert f"{name}() holds its mean" in reason
    assert "pool=max" in reason
    assert fv.render(net, fv.channel("1", pool="max"), steps=30)[0].status == "ok"


def test_a_unit_at_its_floor_says_so():
    net = wrap(nn.Sequential(colours(bias=-1), nn.ReLU()))
    assert "floor of relu(). Draw what goes in: layer=0" in draw(net, "1", minimize=True).reason
    assert draw(net, "0", minimize=True).status == "ok"


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, margin: (x * x + margin).sqrt(), "gradient of sqrt()"),
        (lambda x, margin: (x + margin).log(), "result of log()"),
    ],
)
def test_the_operation_that_breaks_is_named_with_a_way_round(function, words):
    def result(margin):
        conv = colours()
        conv.bias.data, conv.weight.data[1] = torch.tensor([2.0, 0, 2]), 0
        return draw(
            wrap(Made(lambda m, x: function(m.conv(x), margin).sum(1, True), conv=conv)),
            "output",
        )

    assert words in result(0).reason
    assert "1e-12" in result(0).reason
    assert result(1e-12).status == "ok"


def test_a_layer_that_wraps_its_tensor_is_read_and_removed():
    class Wrapping(nn.Conv2d):
        def forward(self, x):
            return types.SimpleNamespace(kind="field", tensor=super().forward(x))

    model = Made(lambda m, x: m.conv(x).tensor.mean((2, 3)), conv=Wrapping(3, 4, 3))
    result = draw(net := wrap(model), "conv", 2)
    assert result.activation == pytest.approx(model(result.input[None])[0, 2].item(), abs=1e-5)
    assert fv.remove(net, fv.channel("conv", 2)).module(result.input[None])[0, 2] == 0


def test_an_exported_module_is_drawn_and_says_how_to_reach_its_layers():
    model, batch = Small().eval(), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.rand(2, 3, 16, 16),), dynamic_shapes=batch)
    result = draw(wrap(program.module()), None, 1)
    assert result.activation == pytest.approx(model(result.input[None])[0, 1].item(), abs=1e-5)
    with pytest.raises(fv.FeatvizError, match="unflatten"):
        draw(wrap(program.module()), "conv2")
    result = draw(wrap(torch.export.unflatten(program)), "conv2", 1)
    wanted = output_of(model, "conv2", result.input[None])[0, 1].mean().item()
    assert result.activation == pytest.approx(wanted, abs=1e-5)


def test_a_buffer_that_a_pass_makes_goes_together_with_its_flag():
    def run(model, x):
        if not model.is_ready:
            model.register_buffer("offset", torch.ones_like(x[0]))
            model.is_ready = True
        return model.conv(x + model.offset)

    model = Made(run, conv=colours(), is_ready=False)
    assert draw(wrap(model), "conv").status == "ok"
    assert (model.is_ready, list(model.buffers())) == (False, [])
