"""What a step costs, what it leaves behind, and how it is replayed as a graph."""

import contextlib
import gc

import pytest
import timm
import torch
import torchvision  # noqa: F401 (its operators can't be registered under a dispatch mode)
from torch import nn

import featviz as fv
from featviz.accelerate import graphs
from featviz.optimize.step import Step
from tests.nets import Made, Small, colours, draw, wrap

capture_on_cuda = graphs._capture

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize(
    ("layer", "operations", "megabytes"), [("conv2", 160, 120), ("conv5", 300, 210)]
)
def test_a_steady_step_keeps_its_budget(pretend, layer, operations, megabytes):
    model = timm.create_model("resnet18", zero_init_last=False)
    result = draw(wrap(model, (3, 224, 224), device="cuda", precision="bf16"), layer, 1, steps=8)
    assert result.precision == "bf16"
    steady = pretend.steps[-1]
    assert steady.operations <= operations
    assert steady.bytes <= megabytes * 1e6


def test_the_host_waits_once_for_many_steps(pretend):
    net, waits = wrap(Small(), device="cuda"), []
    for steps in (64, 64, 224):
        pretend.outside.waits.clear()
        draw(net, "conv2", method="fourier", steps=steps)
        waits.append(len(pretend.outside.waits))
    assert waits[2] - waits[1] == 10


@pytest.mark.parametrize("method", ["pyramid", "natural", "fourier"])
@pytest.mark.parametrize("bias", [0.0, -50.0], ids=["live", "silent"])
def test_no_tensor_outlives_its_step(pretend, monkeypatch, method, bias):
    model = nn.Sequential(
        colours(), nn.BatchNorm2d(3), nn.ReLU(), colours(bias), nn.ReLU(), colours()
    )
    alive, counted = [], Step.__call__

    def watched(step):
        is_first = not step.optimizer.state[step.leaf]  # it makes the optimizer's state
        counted(step)
        if not is_first:
            alive.append(sum(tensor() is not None for tensor in pretend.steps[-1].made))

    monkeypatch.setattr(Step, "__call__", watched)
    gc.disable()
    try:
        draw(wrap(model, device="cuda"), "4", method=method, steps=20)
    finally:
        gc.enable()
    assert len(alive) >= 15
    assert set(alive) == {0}


@pytest.mark.parametrize("method", ["pyramid", "natural", "maco_light"])
def test_a_graph_is_captured_once_and_serves_later_batches(gpu, monkeypatch, method):
    model, options = Small(), {"method": method, "steps": 24, "size": 16, "batch_size": 2}
    objective = fv.channel("conv2", "0-3")
    wanted = fv.render(wrap(model, device="cuda"), objective, **options)
    monkeypatch.setenv("FEATVIZ_FAST_PATHS", "graphs")
    got = fv.render(wrap(model, device="cuda"), objective, **options)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.fast_paths == [*theirs.fast_paths, "graphs"]
        assert ours.curve == pytest.approx(theirs.curve, rel=1e-4 if gpu else 0.1, abs=1e-3)
        assert (ours.image - theirs.image).abs().mean() <= (1e-4 if gpu else 0.1)
    if gpu:
        assert gpu.captures == 1
        assert gpu.replays >= 2 * 16


def test_a_graph_that_freezes_a_changing_number_is_not_used(gpu, monkeypatch):
    def forward(self, x):
        return self.conv(x) * (1 + len(steps) / 100)

    def step_and_note(step, take=Step.__call__):
        steps.append(step)
        take(step)

    steps = []
    monkeypatch.setattr(Step, "__call__", step_and_note)
    monkeypatch.setenv("FEATVIZ_FAST_PATHS", "graphs")
    counter = Made(forward, conv=colours())
    net = wrap(nn.Sequential(counter), device="cuda")
    with pytest.warns(fv.FeatvizWarning, match="without CUDA graphs"):
        assert "graphs" not in draw(net, "0", method="fourier", steps=20).fast_paths


def test_a_failed_capture_restores_the_stream_and_is_reported_once(pretend, monkeypatch):
    class Stream:
        def wait_stream(self, other):
            pass

    @contextlib.contextmanager
    def failing_graph(graph, stream, **_):
        attempts.append(stream)
        streams.append(stream)
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    usual, attempts = Stream(), []
    streams = [usual]
    fakes = {"Stream": Stream, "CUDAGraph": object, "graph": failing_graph}
    fakes |= {"current_stream": lambda: streams[-1], "set_stream": streams.append}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(graphs, "_capture", capture_on_cuda)
    net, objective = wrap(Small(), device="cuda"), fv.channel(["block", "conv2"], "0-1")
    wanted = fv.render(net, objective, steps=24, batch_size=1)
    monkeypatch.setenv("FEATVIZ_FAST_PATHS", "graphs")
    with pytest.warns(fv.FeatvizWarning, match="previous error during capture") as said:
        got = [x for _ in range(2) for x in fv.render(net, objective, steps=24, batch_size=1)]
    assert (len(said), len(attempts), streams[-1]) == (1, 1, usual)
    assert [x.curve for x in got] == [x.curve for x in wanted] * 2
    assert not any("graphs" in result.fast_paths for result in got)
