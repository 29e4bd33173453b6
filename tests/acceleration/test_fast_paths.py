"""Each fast path equals the plain one, is really taken, and is dropped when it would differ."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import featviz as fv
from featviz.accelerate import convolutions, machine
from featviz.accelerate.convolutions import faster
from featviz.accelerate.fast_copy import fastest_copy
from featviz.accelerate.response import measure_response
from tests.nets import Made, Small, colours, draw, wrap


def tuned(net, layer):
    with net.borrow():
        response = measure_response(net, net.catalog.layer(layer))
        return fastest_copy(net, [response], channels_only=True)


@pytest.mark.parametrize("size", [(8, 8), (7, 14), (13, 10), (3, 3)])
@pytest.mark.parametrize(
    "shape",
    [(256, 258, 3, 1, 1), (3, 8, 7, 2, 3), (3, 8, 3, 2, 1), (1, 8, 2, 2, 0), (3, 8, 3, 2, 0)],
)
@pytest.mark.parametrize("is_wide", [False, True])
def test_faster_convolutions_equal_torchs(shape, size, is_wide, monkeypatch):
    monkeypatch.setattr(convolutions, "_IS_WIDE", is_wide)
    conv = nn.Conv2d(*shape).requires_grad_(False)
    fast, inputs = faster(conv), torch.randn(8, shape[0], *size, requires_grad=True)
    assert fast is not conv
    wanted, got = conv(inputs), fast(inputs)
    assert torch.allclose(got, wanted, atol=1e-4)
    seed = torch.randn_like(wanted)
    gradients = [torch.autograd.grad(x, inputs, seed)[0] for x in (wanted, got.mul_(1))]
    assert torch.allclose(*gradients, atol=1e-4)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="packing is for x86"
)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 80, 1), (2, 64, 7, 10)),
        (nn.Conv2d(64, 80, 1, 2, bias=False), (1, 64, 7, 10)),
        (nn.Conv2d(64, 80, 1, (3, 1)), (2, 64, 1, 1)),
        (nn.Conv2d(64, 80, 1), (64, 3, 3)),
        (nn.Linear(64, 80), (2, 5, 64)),
        (nn.Linear(64, 80, bias=False), (2, 3, 5, 64)),
        (nn.Linear(64, 80), (2, 64)),
    ],
)
def test_packed_layers_equal_torchs(layer, shape):
    fast = faster(layer.requires_grad_(False))
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    assert fast is not layer
    wanted, got = layer(inputs).relu_(), fast(inputs).relu_()
    assert torch.allclose(got, wanted, atol=1e-5)
    gradients = [torch.autograd.grad(x.square().sum(), inputs)[0] for x in (wanted, got)]
    assert torch.allclose(*gradients, atol=1e-4)


def test_the_tuned_copy_is_folded_frozen_and_narrowed(small):
    copy = tuned(small, "block")
    assert isinstance(copy.net.module.block.norm, nn.Identity)
    assert copy.narrowed is copy.net.module.block.conv
    assert not any(p.requires_grad for p in copy.net.module.parameters())
    assert copy.net.module.conv1.weight.is_contiguous(memory_format=torch.channels_last)
    assert isinstance(tuned(small, "block.conv").net.module.block.norm, nn.BatchNorm2d)


def learned(norm):
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.bias.data.normal_()
    return norm


@pytest.mark.parametrize(
    ("conv", "norm", "is_folded"),
    [
        (nn.Conv2d, timm.layers.BatchNormAct2d, True),
        (timm.layers.Conv2dSame, nn.BatchNorm2d, True),
        (nn.Conv2d, torchvision.ops.FrozenBatchNorm2d, True),
        (nn.Conv2d, nn.SyncBatchNorm, True),
        (timm.layers.StdConv2d, nn.BatchNorm2d, False),  # which would undo the scaling
    ],
)
def test_a_norm_is_folded_however_it_is_wrapped(conv, norm, is_folded):
    model = nn.Sequential(conv(3, 8, 3), learned(norm(8)), nn.Conv2d(8, 4, 3)).eval()
    copy, inputs = tuned(wrap(model), "2"), torch.rand(2, 3, 16, 16)
    assert "channels_last" in copy.paths and ("folded" in copy.paths) == is_folded
    with torch.profiler.profile(acc_events=True) as profile:
        got = copy.net.module(inputs)
    assert torch.allclose(got, model(inputs), atol=1e-4)
    assert any(x.name == "aten::batch_norm" for x in profile.events()) != is_folded


def test_early_stages_run_small_before_a_head_of_one_size():
    sizes = []

    def run(self, x):
        sizes.append(x.shape[-1])
        return self.fc(self.pool(self.conv(x).relu()).reshape(len(x), -1))

    parts = {"conv": nn.Conv2d(3, 4, 3, 2), "pool": nn.AvgPool2d(8), "fc": nn.Linear(4 * 49, 3)}
    model = Made(run, **parts)
    result = draw(wrap(model, (3, 128, 128)), "fc", steps=17)
    assert sum(x < 128 for x in sizes) >= 10 and result.status == "ok"
    assert result.activation == pytest.approx(model(result.input[None])[0, 0].item(), rel=1e-4)


def test_a_conv_with_a_second_reader_is_not_folded():
    def run(self, x):
        x = self.conv(x)
        return self.out(self.norm(x) + x)

    net = wrap(Made(run, conv=colours(), norm=nn.BatchNorm2d(3), out=nn.Identity()))
    assert net.probe.conv_norms == {}


def test_channels_that_need_each_other_are_not_narrowed():
    net = wrap(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)))
    assert tuned(net, "0").narrowed is not None
    assert tuned(net, "1").narrowed is None


def test_a_model_that_breaks_in_channels_last_gets_a_plain_copy():
    model = Made(
        lambda m, x: m.fc(m.conv(x).view(len(x), -1)), conv=nn.Conv2d(3, 4, 3), fc=nn.Linear(784, 2)
    )
    copy = tuned(wrap(model), "fc").net.module
    assert copy is not model
    assert copy.conv.weight.is_contiguous()


def test_reduced_precision_is_used_where_it_agrees_and_dropped_where_not():
    assert draw(wrap(Small(), precision="bf16"), "conv2").precision == "bf16"
    overflows = nn.Sequential(colours(gain=1e3), colours(gain=1e3))
    with pytest.warns(fv.FeatvizWarning, match="runs in fp32"):
        result = draw(wrap(overflows, precision="fp16"), "1")
    assert (result.precision, result.status) == ("fp32", "ok")


def test_the_pass_stops_at_the_target(small):
    small.layers()
    small.module.conv2.register_forward_pre_hook(lambda *_: pytest.fail("ran past the target"))
    assert draw(small, "block", 2).status == "ok"


def test_threads_respect_a_containers_quota(tmp_path, monkeypatch):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    for quota in ("max 100000", "250000 100000"):
        (tmp_path / "cpu.max").write_text(quota)
        machine.respect_cpu_quota(tmp_path)
    assert chosen == [3]
