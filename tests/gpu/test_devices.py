"""Choosing a device, and the settings that featviz holds while it computes."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz.accelerate import fast_copy as tuning
from featviz.images.resampling import resize
from featviz.network.devices import choice as devices
from featviz.network.devices.placement import MissingKernelsOnHost
from tests.nets import Made, Small, colours, draw, wrap
from tests.pretend_gpu import pretending


@pytest.fixture
def unsupported_card(monkeypatch):
    ones = torch.ones

    def failing(*shape, device):
        if device.type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return ones(*shape, device=device)

    monkeypatch.setattr(torch, "ones", failing)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")


def test_a_card_that_the_build_cannot_run_is_named(unsupported_card):
    with pytest.warns(fv.FeatvizWarning, match="on the CPU.*Tesla V100.*no kernel image"):
        assert devices.choose_device("auto").type == "cpu"
    with pytest.raises(fv.FeatvizError, match="Tesla V100"):
        devices.choose_device("cuda")


def test_a_cpu_build_beside_a_gpu_gets_a_hint(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    with pytest.warns(fv.FeatvizWarning, match="CPU-only build"):
        devices.choose_device("auto")
    with pytest.raises(fv.FeatvizError, match="CPU-only build"):
        devices.choose_device("cuda")
    assert devices.choose_device("cpu").type == "cpu"


def test_tf32_is_off_while_drawing_and_restored_after():
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    model, seen = Small(), set()
    model.conv1.register_forward_hook(lambda *_: seen.add(switches()))
    torch.set_float32_matmul_precision("medium")
    try:
        draw(wrap(model), "conv2", steps=2)
        assert switches() == (True, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(False, "highest")}


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs PyTorch 2.9")
def test_the_newer_tf32_switches_are_held_too():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    switches = cudnn.conv, cudnn.rnn, matmul
    cudnn.rnn.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
    try:
        with wrap(Small()).borrow():
            assert {x.fp32_precision for x in switches} == {"ieee"}
        assert [x.fp32_precision for x in switches] == ["tf32", "ieee", "tf32"]
    finally:
        cudnn.rnn.fp32_precision, matmul.fp32_precision = "tf32", "none"


def test_kernels_that_a_device_lacks_run_on_the_cpu(pretend):
    model, pretend.lacks = Small(), ["grid_sampler_2d_backward"]
    with pytest.raises(NotImplementedError):
        torch.ops.aten.grid_sampler_2d_backward(
            *(torch.ones(1, 2, 2, 2, device="meta") for _ in range(3)), 0, 0, False, [True, False]
        )
    with MissingKernelsOnHost():
        result = draw(wrap(model, device="cuda"), "conv2")
    assert result.activation == pytest.approx(draw(wrap(model), "conv2").activation, rel=1e-3)


@pytest.mark.parametrize("lacking", ["index_copy_", "index_add_", "_fused_adam_", "clamp_"])
def test_kernels_that_work_in_place_run_on_the_cpu_too(pretend, lacking):
    model, pretend.lacks = Small(), [lacking]
    with MissingKernelsOnHost():
        result = draw(wrap(model, device="cuda"), "fc")
    wanted = draw(wrap(model), "fc")
    assert result.curve == pytest.approx(wanted.curve, rel=1e-3)


def test_fast_paths_are_stored_and_a_dropped_one_is_explained(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "featviz")
    fv.survey(wrap(Small()), fv.channel("block", 0), tmp_path, steps=2)
    (stored,) = fv.read_results(tmp_path)
    assert stored.fast_paths == ["frozen", "folded", "channels_last", "narrowed"]
    grouped = wrap(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)))
    assert draw(grouped, "1", steps=2).fast_paths == ["frozen", "channels_last"]
    assert "dropped the narrowed copy in fp32: its values or gradient differ" in caplog.text
    monkeypatch.setenv("FEATVIZ_FAST_PATHS", "none")
    assert draw(grouped, "1", steps=2).fast_paths == []


def test_a_full_gpu_gives_way_to_a_free_one(unsupported_card, monkeypatch):
    def ones(*_, device):
        if device.index == 0:
            raise RuntimeError("CUDA error: out of memory")
        return torch.zeros(1)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert devices.choose_device("auto") == torch.device("cuda:1")
    with pytest.raises(fv.FeatvizError, match="memory of cuda:0 is full"):
        devices.choose_device("cuda:0")


@pytest.mark.parametrize(
    "words",
    [
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "GET was unable to find an engine to execute this computation",
        "Invalid buffer size: 9.00 GB",
    ],
)
def test_each_librarys_lack_of_memory_halves_the_batch(words):
    def run(model, x):
        if len(x) > 2:
            raise RuntimeError(words)
        return model.conv(x)

    net = wrap(Made(run, conv=nn.Conv2d(3, 4, 3)))
    results = fv.render(net, fv.channel("conv", "all"), steps=4, batch_size=4)
    assert [x.status for x in results] == ["ok"] * 4
    assert fv.exemplars(net, fv.channel("conv"), torch.rand(5, 3, 16, 16))[0].count == 5


def with_a_plain_tensor():
    model = Made(lambda m, x: m.conv(x - m.mean), conv=nn.Conv2d(3, 4, 3))
    model.mean = torch.full((3, 1, 1), 0.5)
    return model


def test_a_loaded_model_with_a_plain_tensor_moves_whole(gpu):
    net = fv.load(f"{__name__}:with_a_plain_tensor", weights="none", shape=(3, 8, 8), device="cuda")
    assert net.module.mean.device == net.module.conv.weight.device == net.device
    assert draw(net, "conv").status == "ok"
    assert gpu is None or gpu.steps


def test_analyses_and_the_models_own_pools_run_under_the_limits_of_mps():
    run = lambda m, x: m.last(F.adaptive_avg_pool2d(m.conv(x), 5))  # noqa: E731
    model, photos = (
        Made(run, conv=nn.Conv2d(3, 4, 2), last=nn.Conv2d(4, 2, 1)),
        torch.rand(8, 3, 18, 18),
    )

    def figures(device):
        net = wrap(model, (3, 18, 18), device=device)
        return [
            fv.exemplars(net, fv.channel("conv"), photos)[0].mean,
            fv.circuit(net, fv.channel("last"), images=photos)[0].score,
            fv.compare(net, net, "conv", photos).similarity.mean().item(),
            draw(net, "last", steps=3).activation,
        ]

    wanted = figures("cpu")
    with pretending(mps=True):
        assert figures("cuda") == pytest.approx(wanted, abs=1e-3)


def test_what_overflows_float16_is_drawn_in_float32(monkeypatch):
    monkeypatch.setattr(
        tuning, "choose_dtype", lambda x, _: torch.float16 if x == "auto" else torch.float32
    )
    net = wrap(nn.Sequential(colours()), precision="auto")
    (result,) = fv.render(net, fv.custom("0", lambda x: 1e6 * x[:, 0].mean()), steps=6)
    assert (result.status, result.precision) == ("ok", "fp32")


@pytest.mark.parametrize("size", [(12, 16), (11, 13)])
@pytest.mark.parametrize("method", ["fourier", "maco_light"])
def test_each_inverse_transform_gets_the_spectrum_of_a_real_picture(monkeypatch, method, size):
    real, errors = torch.fft.irfftn, []

    def checked(spectrum, s, dim=None, norm=None):
        picture = real(spectrum, s, dim, norm)
        errors.append(
            (torch.fft.rfftn(picture, dim=dim, norm=norm) - spectrum).norm() / spectrum.norm()
        )
        return picture

    monkeypatch.setattr(torch.fft, "irfftn", checked)
    draw(wrap(Small()), "conv2", steps=100, method=method, size=size)
    assert max(errors) < 1e-4


def test_no_resize_shrinks_by_more_than_cuda_can(monkeypatch):
    real, factors = F.interpolate, []
    monkeypatch.setattr(
        F,
        "interpolate",
        lambda x, size, **y: factors.append(x.shape[3] / size[1]) or real(x, size, **y),
    )
    ramp = torch.linspace(0, 1, 1344).expand(1, 1, 1344, -1)
    torch.testing.assert_close(
        resize(ramp, (14, 14)), real(ramp, 14, mode="bilinear", antialias=True), atol=0.01, rtol=0
    )
    assert max(factors) < 90
