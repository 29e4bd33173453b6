"""Each fast path equals the plain one, is really taken, and is dropped when it would differ."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz import methods
from featviz.accelerate import graphs, machine
from featviz.accelerate.convolutions import faster
from featviz.accelerate.copies import frozen_copy
from featviz.accelerate.tuning import tune
from featviz.network.depth import measure_response
from featviz.optimize.loop import optimize
from featviz.optimize.plan import make_plan
from featviz.optimize.request import Request
from tests.nets import Made, Small, colours, draw, wrap

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU on this machine")


def tuned(net, layer):
    with net.borrow():
        return tune(net, [measure_response(net, net.catalog.layer(layer))], channels_only=True)


@pytest.mark.parametrize("size", [(8, 8), (7, 14), (13, 10), (3, 3)])
@pytest.mark.parametrize(
    "shape",
    [(128, 130, 3, 1, 1), (3, 8, 7, 2, 3), (3, 8, 3, 2, 1), (1, 8, 2, 2, 0), (3, 8, 3, 2, 0)],
)
def test_faster_convolutions_equal_torchs(shape, size):
    conv = nn.Conv2d(*shape).requires_grad_(False)
    fast, inputs = faster(conv), torch.randn(2, shape[0], *size, requires_grad=True)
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


@pytest.mark.parametrize("method", ["pyramid", "fourier", "maco_light"])
@pytest.mark.parametrize(
    "objective",
    [fv.channel("conv2", [0, 1]), fv.diverse(fv.layer("block") - fv.neuron("conv2"), 2)],
)
def test_the_loop_never_reads_the_device(small, method, objective, monkeypatch):
    """The meta device has no values: any host read raises, and so does a stray CPU tensor."""
    # torch's optimizers read their rate on the host, except in the fused and capturable forms.
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    monkeypatch.setattr(torch.optim.NAdam, "step", lambda self: None)
    request = Request.of(small, methods.load(method, transparency=False), size=16, steps=6)
    with small.borrow():
        units = [unit for group in request.groups(objective) for unit in group]
        copy = frozen_copy(small.module, torch.device("meta"), torch.float32, channels_last=True)
        plan = dataclasses.replace(make_plan(request, units[0]), net=small.twin(copy))
        outcome = optimize(plan, units, lambda share: None)
    assert outcome.pictures.is_meta
    assert outcome.curves.shape == (2, 6)


@pytest.mark.parametrize("fault", [None, "raises", "stale"])
def test_a_captured_step_is_checked_and_leaves_no_mark(fault):
    value, replays = torch.ones(1), []

    def step():
        value.mul_(2)

    def capture(step):
        step()
        if fault == "raises":
            raise RuntimeError("not while capturing")
        return lambda: (replays.append(1), value.add_(8) if fault else step())

    assert len(list(graphs.repeat(step, 20, lambda: [value], capture))) == 20
    assert value.item() == 2**20
    assert (len(replays) > 2) == (fault is None)


def test_threads_respect_a_containers_quota(tmp_path, monkeypatch):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    for quota in ("max 100000", "250000 100000"):
        (tmp_path / "cpu.max").write_text(quota)
        machine.respect_cpu_quota(tmp_path)
    assert chosen == [3]


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_cuda_matches_the_cpu(precision):
    model = Small()
    usual = draw(wrap(model), "conv2", steps=60)
    result = draw(wrap(model, device="cuda", precision=precision), "conv2", steps=60)
    assert result.activation == pytest.approx(usual.activation, rel=0.1)
    assert not model.fc.weight.is_cuda


@needs_gpu
@pytest.mark.parametrize("method", ["pyramid", "maco_light"])
def test_cuda_steps_are_captured(monkeypatch, method):
    checked, kept = graphs._checked, []

    def watched(step, state, capture):
        kept.append(checked(step, state, capture) is not step)
        return step

    monkeypatch.setattr(graphs, "_checked", watched)
    draw(wrap(Small(), device="cuda"), "conv2", steps=60, method=method)
    assert kept and all(kept)


@needs_gpu
def test_cuda_gradients_have_the_cpus_shape():
    model, inputs = Small(), torch.rand(2, 3, 16, 16)
    wanted = fv.gradient(model, inputs, 1)
    got = fv.gradient(model.cuda(), inputs.cuda(), 1).cpu()
    assert F.cosine_similarity(got.flatten(), wanted.flatten(), dim=0) > 0.999
