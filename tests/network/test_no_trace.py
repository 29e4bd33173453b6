"""The user's model and process are left as they were."""

import contextlib
import copy
import gc
import threading

import pytest
import torch
from torch import nn

import featviz as fv
from tests.nets import Made, Small, colours, draw, wrap


def snapshot(model):
    return (
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()],
        [(x.dtype, x.stride(), x.tolist()) for x in model.state_dict().values()],
        [(id(p), p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("trouble", [None, KeyboardInterrupt, fv.FeatvizError])
@pytest.mark.parametrize("call", ["render", "gradient", "exemplars"])
def test_the_model_is_left_as_it_was(trouble, call):
    model, inputs = Small(), torch.rand(2, 3, 16, 16)
    model(inputs).sum().backward()
    model.conv1.requires_grad_(False).eval()
    model.register_buffer("passes", torch.zeros(()))
    modes = []

    def users_hook(module, args, output):
        modes.append(module.training)
        model.passes += 1
        if trouble and len(modes) > 2:
            raise trouble("stop")

    model.block.register_forward_hook(users_hook)
    before, net = snapshot(model), wrap(model)
    with pytest.raises(trouble) if trouble else contextlib.nullcontext():
        if call == "render":
            draw(net, "fc")
        elif call == "gradient":
            fv.gradient(net, inputs)
        else:
            fv.exemplars(net, fv.channel("fc"), inputs)
    assert snapshot(model) == before
    assert modes and not any(modes)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode):
    model = Small()
    usual = draw(wrap(model), "fc")
    with mode():
        assert torch.equal(draw(wrap(model), "fc").image, usual.image)


def test_a_model_made_under_inference_mode():
    with torch.inference_mode():
        assert draw(wrap(Small()), "fc").status == "ok"


@pytest.mark.lengthy
def test_many_renders_leave_nothing_behind(small):
    def alive():
        gc.collect()
        return sum(issubclass(type(x), torch.Tensor | nn.Module) for x in gc.get_objects())

    passes = []
    small.module.conv1.register_forward_pre_hook(lambda *_: passes.append(1))
    counts, work = [], []
    for index in range(200):
        passes.clear()
        draw(small, "conv1", index % 6, steps=1)
        work.append(len(passes))
        if index in (10, 199):
            counts.append(alive())
    assert counts[1] <= counts[0]
    assert set(work[1:]) == {work[1]}


def locked(model):
    model.lock = threading.Lock()
    with pytest.raises(TypeError):
        copy.deepcopy(model)
    return model


def normed(norm):
    def apply(model):
        norm(model.conv1)
        return model

    return apply


def compiled(model):
    model = torch.compile(model, backend="eager")
    model(torch.rand(1, 3, 16, 16))
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.DataParallel,
        compiled,
        locked,
        normed(nn.utils.weight_norm),
        normed(nn.utils.parametrizations.weight_norm),
    ],
)
def test_wrapped_and_unusual_models(change):
    model = Small().eval()
    usual = draw(wrap(model), "conv2", steps=4)
    result = draw(wrap(change(model)), "conv2", steps=4)
    assert result.activation == pytest.approx(usual.activation, rel=0.01)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace
    with pytest.raises(fv.FeatvizError, match="TorchScript"):
        wrap(trace(colours(), torch.rand(1, 3, 4, 4)))


def test_a_model_that_reaches_its_layers_through_a_closure():
    conv = colours()
    assert draw(wrap(Made(lambda m, x: conv(x), conv=conv)), "conv", steps=30).activation > 0.9
    assert conv.weight.grad is None
