"""Backward rules, against gradients worked out on paper."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from featviz.network.backward.rules import BackwardRules, Guided
from featviz.network.backward.soft_gradient import Anatomy, QuietBranches, SoftGates
from tests.nets import Made, Small, colours, wrap


def on_a_view(x):
    x[:].relu_()
    return x


def result_unused(x):
    F.relu(x, inplace=True)
    return x


RELUS = {
    "module": nn.ReLU(),
    "module in place": nn.ReLU(inplace=True),
    "function": F.relu,
    "keyword": lambda x: torch.relu(input=x),
    "method in place": lambda x: x.relu_(),
    "clamp": lambda x: x.clamp(min=0),
    "threshold": nn.Threshold(0, 0),
    "on a view": on_a_view,
    "result unused": result_unused,
}


def soft(spread, softness):
    return SoftGates(Anatomy([spread]), torch.tensor(softness), torch.tensor([spread]))


def through(gate, rule, values, arriving=1.0):
    leaf = values.clone().requires_grad_()
    with BackwardRules(rule):
        result = gate(leaf * 1)
    return result.detach(), torch.autograd.grad((result * arriving).sum(), leaf)[0]


@pytest.mark.parametrize("form", RELUS)
def test_every_form_of_relu_keeps_its_values_and_gets_the_rule(form):
    values, arriving = torch.tensor([-2, -0.1, 0.1, 3]), torch.tensor([1.0, -1, -1, 2])
    result, gradient = through(RELUS[form], soft(2.0, 0.25), values, arriving)
    assert torch.equal(result, values.relu())
    assert torch.allclose(gradient, arriving * (values / 0.5).sigmoid())
    result, gradient = through(RELUS[form], Guided(), values, arriving)
    assert torch.equal(result, values.relu())
    assert gradient.tolist() == [0, 0, 0, 2]


def test_relu6_is_soft_at_both_bends():
    result, gradient = through(nn.ReLU6(True), soft(1.0, 0.1), torch.tensor([-3.0, 0, 3, 6, 9]))
    assert result.tolist() == [0, 0, 3, 6, 6]
    assert gradient.tolist() == pytest.approx([0, 0.5, 1, 0.5, 0], abs=1e-6)


@pytest.mark.parametrize("gate", [lambda x: x.clamp(0, 1), torch.tanh, nn.LeakyReLU()])
def test_other_gates_keep_their_own_gradient(gate):
    values = torch.tensor([-0.1, 0.5, 1.1], requires_grad=True)
    (wanted,) = torch.autograd.grad(gate(values).sum(), values)
    assert torch.equal(through(gate, soft(1.0, 0.5), values.detach())[1], wanted)


def test_no_rule_outlives_its_scope():
    with pytest.raises(ZeroDivisionError), BackwardRules(soft(1.0, 1.0)):
        raise ZeroDivisionError
    leaf = torch.tensor([-0.1], requires_grad=True)
    assert torch.autograd.grad(leaf.relu(), leaf)[0] == 0


def anatomy_of(model):
    net = wrap(model)
    with net.borrow():
        return Anatomy.of(net, [net.names.output])


@pytest.mark.parametrize(
    ("run", "branches"),
    [
        (lambda m, x: x + m.a(x), [1]),
        (lambda m, x: m.a(x).add_(x), [0]),
        (lambda m, x: m.a(x) + m.b(x), [None]),  # side by side
        (lambda m, x: x + 0.04 * x**3, [None]),  # a formula, with no layer in it
        (lambda m, x: m.a(x) + 1, []),
    ],
)
def test_only_a_branch_around_a_skip_connection_is_residual(run, branches):
    assert anatomy_of(Made(run, a=colours(), b=colours())).branches == branches


def test_a_residual_branch_passes_its_share_of_the_gradient():
    rule = QuietBranches(Anatomy(branches=[0]), torch.tensor(0.25))
    result, gradient = through(lambda x: (8 * x).add_(x), rule, torch.ones(1))
    assert (result.item(), gradient.item()) == (9, 3)


def test_a_gates_spread_scales_with_its_input_and_ignores_a_far_off_channel():
    model = Small(width=16)
    usual = anatomy_of(model).spreads[0]
    model.conv1.weight.data *= 10
    model.conv1.bias.data *= 10
    assert anatomy_of(model).spreads[0] == pytest.approx(10 * usual, rel=1e-3)
    model.conv1.bias.data[0] = -1e4
    assert math.isclose(anatomy_of(model).spreads[0], 10 * usual, rel_tol=0.3)
