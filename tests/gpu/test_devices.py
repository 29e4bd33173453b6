"""Choosing a device, and the settings that featviz holds while it computes."""

import logging

import pytest
import torch
from torch import nn

import featviz as fv
from featviz.network.devices import choice as devices
from featviz.network.devices.placement import MissingKernelsOnHost
from tests.nets import Small, draw, wrap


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
