"""Models that work in their own repositories, and must work here or fail for a true reason."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import featviz as fv
from tests.nets import Made, Small, colours, draw, wrap


def test_a_train_method_with_another_meaning_is_never_called():
    class Trainable(nn.Sequential):
        def train(self, loader):
            pytest.fail("training was started")

    model = nn.Sequential(Trainable(colours(), nn.Dropout()))
    assert draw(wrap(model), "0").robustness > 0.9
    assert all(part.training for part in model.modules())
    assert "train" not in vars(model[0])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("layer", ["body.block", "body"])
def test_checkpointed_blocks_give_the_plain_picture(reentrant, layer):
    body = Small()
    plain = Made(lambda m, x: m.body(x), body=body)
    saving = Made(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=body)
    assert torch.equal(draw(wrap(saving), layer).image, draw(wrap(plain), layer).image)


def test_in_place_box_decoding_has_its_true_gradient():
    def decode(self, x):
        y = self.conv(x).sigmoid()
        y[:, :2] = y[:, :2] * 2 - 0.5
        return y.mean((2, 3))

    model, image = Made(decode, conv=colours()), torch.rand(1, 3, 16, 16, requires_grad=True)
    (wanted,) = torch.autograd.grad(2 * model.conv(image).sigmoid()[0, 0].mean(), image)
    assert torch.allclose(fv.gradient(model, image, 0), wanted)
    assert torch.allclose(fv.jacobian(model, image)[:, 0], wanted)
    assert draw(wrap(model), "output").status == "ok"


def test_state_in_an_attribute_reaches_no_later_pass():
    def run(self, x):
        self.state = self.cell(self.body(x), self.state)
        return self.state

    model = Made(run, body=Small(), cell=nn.GRUCell(5, 4), state=None)
    fresh = copy.deepcopy(model).eval()
    result = draw(wrap(model), "output")
    assert model.state is None
    assert result.activation == pytest.approx(fresh(result.input[None])[0, 0].item(), abs=1e-6)


def without_gradient(x):
    with torch.no_grad():
        return x * 2


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        (lambda x: x.detach(), r"a detach\(\)"),
        (lambda x: x.data, r"\.data"),
        (without_gradient, r"no_grad\(\) block"),
        (lambda x: (x > 0.5).float(), r"gt\(\)"),
        (lambda x: torch.from_numpy(x.detach().numpy()), "outside PyTorch"),
    ],
)
def test_a_lost_gradient_is_blamed_on_the_operation_that_lost_it(cut, cause):
    model = Made(
        lambda m, x: m.conv(cut(x) + 0 * len(x.argmax(1))), conv=colours().requires_grad_(False)
    )
    with pytest.raises(fv.FeatvizError, match=cause):
        draw(wrap(model), "conv")
    with pytest.raises(fv.FeatvizError, match=cause):
        draw(wrap(model.requires_grad_()), "conv")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_an_int8_model_is_named_as_such():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), colours(), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(torch.rand(4, 3, 16, 16))
    with pytest.raises(fv.FeatvizError, match="quantization to integers"):
        draw(wrap(quantization.convert(model)), "output")


def test_a_models_own_exception_arrives_as_a_message():
    class NoBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    model, images = (
        Made(lambda m, x: NoBackward.apply(m.body(x)), body=Small()),
        torch.rand(1, 3, 16, 16),
    )
    for use in (
        lambda: draw(wrap(model), "output"),
        lambda: fv.gradient(model, images),
        lambda: fv.jacobian(model, images),
    ):
        with pytest.raises(fv.FeatvizError, match="backward pass raised NotImplementedError"):
            use()


def test_guided_backprop_finds_relus_that_are_written_by_hand():
    class Rectifier(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.is_open = x.clamp(0, 1).ceil()
            return x * ctx.is_open

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.is_open

    def overwritten(x):
        x = x.clone()
        x[x < 0] = 0
        return x

    def guided(relu):
        model = Made(lambda m, x: m.fc(relu(m.conv(x - 0.5)).mean((2, 3))), conv=conv, fc=fc)
        return fv.gradient(model, image, 0, guided=True)

    conv, fc, image = nn.Conv2d(3, 8, 3), nn.Linear(8, 2), torch.rand(1, 3, 16, 16)
    wanted = guided(F.relu)
    for relu in (
        Rectifier.apply,
        overwritten,
        lambda x: x * (x > 0),
        lambda x: torch.where(x > 0, x, 0),
        lambda x: torch.maximum(x, torch.zeros(())),
    ):
        assert torch.allclose(guided(relu), wanted)
    with pytest.raises(fv.FeatvizError, match="no ReLU"):
        guided(lambda x: x * x.sigmoid())
