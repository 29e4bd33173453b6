"""The rules for factors, bends, pools and strides, against gradients worked out on paper.

Each network is written with modules, and again with functions.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz import methods
from featviz.accelerate.response import measure_response
from featviz.network.backward.rules import BackwardRules
from featviz.network.backward.soft_gradient import Anatomy
from featviz.network.backward.soft_sampling import SoftPooling
from featviz.optimize.backward_rules import StageRules
from featviz.optimize.batches import Batches
from featviz.optimize.layer_kind import kind_of, reach
from featviz.optimize.request import Request
from tests.nets import Made, wrap
from tests.pretend_gpu import a_gpu, assert_steps_never_wait, slack

SHAPE = (3, 8, 8)
PLAIN = {"canvas": "pixels", "steps": 4, "rate": 0.02}


@pytest.fixture
def inputs():
    return 2 * torch.randn(2, *SHAPE)


@pytest.fixture
def arriving():
    return torch.randn(2, *SHAPE)


def model_of(part):
    return Made(lambda m, x: m.out(m.part(m.first(x))), first=same(), part=part, out=nn.Identity())


def same():
    conv = nn.Conv2d(3, 3, 1, bias=False)
    conv.weight.data = torch.eye(3)[..., None, None]
    return conv


def net_of(part, **options):
    return wrap(model_of(part), SHAPE, mean=0.5, std=0.125, layouts={"out": "BCHW"}, **options)


def followed(part, inputs, arriving, **settings):
    """The gradient that a step follows. The values must be the model's own."""
    net, leaf = net_of(part), inputs.clone().requires_grad_()
    with net.borrow():
        request = Request.of(net, methods.load(PLAIN | settings))
        plan = Batches(request, next(fv.layer("out").units(net))).plan
        with StageRules(plan, torch.zeros(1)).at(torch.zeros(1).long(), []):
            values = plan.net.reader.activations(leaf, plan.layers)["out"]
        assert torch.allclose(values, part(inputs.clone()), atol=1e-5)
    return torch.autograd.grad(values, leaf, arriving)[0]


def true(function, inputs, arriving):
    leaf = inputs.clone().requires_grad_()
    return torch.autograd.grad(function(leaf * 1), leaf, arriving)[0]


def assert_follows(part, wanted, inputs, arriving, atol=1e-4, **settings):
    """With the settings it follows `wanted`, without them it doesn't, and a GPU draws the same."""
    assert torch.allclose(followed(part, inputs, arriving, **settings), wanted, atol=atol)
    assert not torch.allclose(followed(part, inputs, arriving), wanted, atol=2 * atol)
    objective = fv.neuron("out", 1)
    (on_cpu,) = fv.render(net_of(part), objective, PLAIN | settings)
    with a_gpu() as gpu:
        (on_gpu,) = fv.render(net_of(part, device="cuda"), objective, PLAIN | settings)
    assert_steps_never_wait(gpu)
    assert (on_gpu.image - on_cpu.image).abs().mean() < slack(1e-3)


def pooled(x):
    return x.mean((2, 3), keepdim=True)


GATES = {
    "modules": Made(
        lambda m, x: x * m.gate(m.pool(x)), pool=nn.AdaptiveAvgPool2d(1), gate=nn.Sigmoid()
    ),
    "functions": lambda x: torch.mul(torch.sigmoid(pooled(x)), x),
    "expanded": lambda x: x * pooled(x).sigmoid().expand_as(x),
    "repeated": lambda x: x.mul(pooled(x).sigmoid().repeat(1, 1, *x.shape[2:])),
    "in place": lambda x: x.clone().mul_(1 / (1 + (-pooled(x)).exp())),
}


@pytest.mark.parametrize("form", GATES)
def test_a_held_gate_only_scales_the_gradient(form, inputs, arriving, either_gpu):
    wanted = arriving * pooled(inputs).sigmoid()
    assert_follows(GATES[form], wanted, inputs, arriving, hold_gates=1)
    halfway = (wanted + true(GATES[form], inputs, arriving)) / 2
    assert torch.allclose(
        followed(GATES[form], inputs, arriving, hold_gates=0.5), halfway, atol=1e-5
    )


@pytest.mark.parametrize("fast_paths", ["none", "tuned"])
def test_a_learned_scale_is_no_gate(fast_paths, inputs, arriving, monkeypatch):
    monkeypatch.setenv("FEATVIZ_FAST_PATHS", fast_paths)
    part = Made(
        lambda m, x: GATES["functions"](x * m.scale), scale=nn.Parameter(torch.ones(3, 1, 1))
    )
    got = followed(part, inputs, arriving, hold_gates=1)
    assert torch.allclose(got, arriving * pooled(inputs).sigmoid(), atol=1e-5)
    assert part.scale.requires_grad and not part.scale._backward_hooks


@pytest.mark.parametrize("part", [lambda x: x * x, lambda x: x * x.flip(1), lambda x: x / x.exp()])
def test_a_product_of_equals_keeps_its_gradient(part, inputs, arriving):
    got = followed(part, inputs, arriving, hold_gates=1, hold_norm=1, soft_bends=3)
    assert torch.allclose(got, true(part, inputs, arriving), atol=1e-4)


def affine(norm):
    for weight in norm.parameters():
        weight.data.fill_(2)
    return norm


def by_hand(axes, divide):
    def norm(x):
        x = x - x.mean(axes, keepdim=True)
        variance = x.square().mean(axes, keepdim=True) + 1e-5
        return 2 * (x / variance.sqrt() if divide else x * torch.rsqrt(variance)) + 2

    return norm


NORMS = {
    "LayerNorm": (affine(nn.LayerNorm([8, 8])), (2, 3)),
    "InstanceNorm": (affine(nn.InstanceNorm2d(3, affine=True)), (2, 3)),
    "GroupNorm": (affine(nn.GroupNorm(1, 3)), (1, 2, 3)),
    "layer_norm": (lambda x: 2 * F.layer_norm(x, [8]), (3,)),
    "group_norm": (lambda x: 2 * F.group_norm(x, 3), (2, 3)),
    "divided": (by_hand((1, 2, 3), divide=True), (1, 2, 3)),
    "multiplied": (by_hand((3,), divide=False), (3,)),
}


@pytest.mark.parametrize("form", NORMS)
def test_a_held_norm_divides_by_a_constant(form, inputs, arriving, either_gpu):
    part, axes = NORMS[form]
    deviation = (inputs.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()
    wanted = 2 * (arriving - arriving.mean(axes, keepdim=True)) / deviation
    assert_follows(part, wanted, inputs, arriving, hold_norm=1)


@pytest.mark.parametrize("part", [nn.RMSNorm(8), lambda x: x * x.square().mean(3, True).rsqrt()])
def test_a_held_norm_without_a_mean(part, inputs, arriving, either_gpu):
    wanted = arriving / inputs.square().mean(3, keepdim=True).sqrt()
    assert_follows(part, wanted, inputs, arriving, hold_norm=1)


@pytest.mark.parametrize("first", ["layer_norm", "multiplied"])
def test_only_the_last_norm_is_held_and_none_is_a_gate(first, inputs, arriving):
    def held(x):
        x = NORMS[first][0](x).tanh()
        return (x - pooled(x)) / (x.var((2, 3), correction=0, keepdim=True).detach() + 1e-5).sqrt()

    def part(x):
        return F.layer_norm(NORMS[first][0](x).tanh(), [8, 8])

    got = followed(part, inputs, arriving, hold_norm=1, hold_gates=1)
    assert torch.allclose(got, true(held, inputs, arriving), atol=1e-4)


def weights_of(x):
    return (x @ x.mT / math.sqrt(8)).softmax(-1)


def attention_module():
    attention = nn.MultiheadAttention(8, 1, bias=False, batch_first=True)
    attention.in_proj_weight.data = torch.eye(8).repeat(3, 1)
    attention.out_proj.weight.data = torch.eye(8)

    def run(m, x):
        rows = x.reshape(-1, 8, 8)
        return m.attention(rows, rows, rows)[0].reshape(x.shape)

    return Made(run, attention=attention)


ATTENTIONS = {
    "module": attention_module(),
    "fused": lambda x: F.scaled_dot_product_attention(x, x, x),
    "matmul": lambda x: weights_of(x) @ x,
    "einsum": lambda x: torch.einsum("bhjd,bhij->bhid", x, weights_of(x)),
}


@pytest.mark.parametrize("form", ATTENTIONS)
def test_held_attention_passes_the_gradient_to_the_values_alone(form, inputs, arriving, either_gpu):
    inputs = inputs / 3
    wanted = weights_of(inputs).mT @ arriving
    assert_follows(ATTENTIONS[form], wanted, inputs, arriving, hold_attention=1)


BENDS = {  # each with the function that it is, and how far it may be from that one's slope
    "SiLU": (nn.SiLU(inplace=True), F.silu, 1e-4),
    "GELU": (nn.GELU(), F.gelu, 1e-4),
    "Hardswish": (nn.Hardswish(), F.hardswish, 1e-4),
    "mish": (F.mish, F.mish, 1e-4),
    "swish by hand": (lambda x: x * x.sigmoid(), F.silu, 0.02),
    "gelu by hand": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), F.gelu, 0.05),
    "quick gelu": (lambda x: torch.sigmoid(1.702 * x) * x, F.gelu, 0.05),
}


@pytest.mark.parametrize("form", BENDS)
def test_a_wide_bend_has_the_slope_of_a_point_nearer_to_zero(form, inputs, either_gpu):
    part, function, tolerance = BENDS[form]
    ones = torch.ones_like(inputs)
    wanted = true(function, inputs / 2.5, ones)
    assert_follows(part, wanted, inputs, ones, tolerance, soft_bends=10)


@pytest.mark.parametrize("part", [nn.SiLU(), lambda x: x * x.sigmoid()])
def test_a_bend_is_widened_by_as_much_as_it_lacks(part, inputs):
    net, ones = net_of(nn.ReLU()), torch.ones_like(inputs)
    with net.borrow():
        (spread,) = Anatomy.of(net, [net.names.output]).spreads
    own_width = 2 / spread
    for width, widening in ((own_width / 2, 1), (2 * own_width, 2)):
        got = followed(part, inputs, ones, soft_bends=width)
        assert torch.allclose(got, true(F.silu, inputs / widening, ones), atol=0.02)


@pytest.mark.parametrize("part", [nn.MaxPool2d(2), lambda x: F.max_pool2d(x, kernel_size=(2, 2))])
def test_a_soft_pool_shares_its_gradient_by_the_squares(part, either_gpu):
    window, shares = torch.tensor([[1.0, -5], [3, 0]]), torch.tensor([[0.1, 0], [0.9, 0]])
    inputs, wanted = window.repeat(2, 3, 4, 4), shares.repeat(2, 3, 4, 4)
    inputs[1], wanted[1] = -1, 0.25
    assert_follows(part, wanted, inputs, torch.ones(2, 3, 4, 4), soft_pools=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("space", [(6,), (6, 6), (6, 6, 6), (2, 6, 6)])
def test_a_soft_pool_keeps_its_values_and_the_sum_of_its_gradient(space, dtype):
    pool = getattr(nn, f"MaxPool{len(space)}d")(3, 2, 1)
    leaf = (300 * torch.randn(1, 2, *space)).to(dtype).requires_grad_()
    with BackwardRules(SoftPooling()):
        values = pool(leaf)
    assert torch.equal(values, pool(leaf))
    (gradient,) = torch.autograd.grad(values.sum(), leaf)
    assert gradient.float().sum() == pytest.approx(values.numel(), rel=0.02)


def corner_picker():
    conv = nn.Conv2d(3, 3, 2, 2, bias=False)
    conv.weight.data = torch.eye(3)[..., None, None] * torch.tensor([[4.0, 0], [0, 0]])
    return conv


@pytest.mark.parametrize(
    "part",
    [
        corner_picker(),
        Made(lambda m, x: F.conv2d(x, m.own.weight, stride=2), own=corner_picker()),
    ],
)
def test_a_strided_convolution_leaves_no_grid_but_keeps_the_rest(part, inputs, either_gpu):
    arriving, wanted = torch.ones(2, 3, 4, 4), torch.ones_like(inputs)
    arriving[..., 0, :2] += torch.tensor([1.0, -1])
    wanted[..., 0, [0, 2]] += torch.tensor([4.0, -4])
    assert_follows(part, wanted, inputs, arriving, no_grid=True)


@pytest.mark.parametrize(("blocks", "share"), [(4, 0.5), (16, 0.25), (40, 0.125)])
def test_the_branches_of_a_deeper_network_are_quieter(blocks, share, inputs, arriving):
    def run(m, x):
        for _ in range(blocks):
            x = x + m.branch(x)
        return x

    branch = same()
    branch.weight.data /= 20
    got = followed(Made(run, branch=branch), inputs, arriving, branches=0.5)
    assert torch.allclose(got, arriving * (1 + share / 20) ** blocks, atol=1e-4)


def test_contrast_limits_itself_where_nothing_else_does():
    def burnt(**settings):
        edges = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        (result,) = fv.render(wrap(edges, (3, 112, 112)), fv.channel("1", 0), **settings)
        return ((result.image - 0.5).abs() > 0.49).float().mean(), result.activation

    torch.manual_seed(0)
    limited, strength = burnt(steps=150)
    torch.manual_seed(0)
    free, most = burnt(steps=150, burnt=1)
    assert limited < 0.05 < 0.2 < free
    assert strength > 0.6 * most


def test_a_gate_that_pools_the_picture_makes_no_early_layer_deep():
    def run(m, x):
        signal = m.conv(x)
        return (signal + 100) * (pooled(signal) - pooled(signal).detach()).sigmoid()

    gated = Made(run, conv=nn.Conv2d(3, 4, 3))
    net = wrap(gated, (3, 112, 112))
    with net.borrow():
        response = measure_response(net, net.names.output)
        assert reach(response.gradient) > 0.15
        assert kind_of(net, response, lambda _: Anatomy.of(net, [response.layer])) == "middle"
