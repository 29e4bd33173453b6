"""Every method, objective and task gives the CPU's numbers, and never waits within a step."""

import io

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import featviz as fv
from featviz import methods
from featviz.cli.job import run
from featviz.cli.settings import Settings
from featviz.network.exporting import exported
from featviz.store import runs_in
from tests.nets import Made, Small, colours, wrap
from tests.pretend_gpu import a_gpu

PHOTOS = torch.rand(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
HELD = torch.linspace(-1, 1, 8)
OBJECTIVES = {
    "channel": fv.channel("conv2", [0, 1]),
    "class": fv.channel("fc", [0, 3]),
    "neuron": fv.neuron("conv2", 1, at=(2, 3)),
    "layer": fv.layer("block"),
    "peak": fv.channel("conv2", 1, pool="max"),
    "feature": fv.feature("conv2", lambda x: (x * HELD).relu(), 7),
    "direction": fv.direction("conv2", HELD, power=2),
    "custom": fv.custom("conv2", lambda x: x.mean((2, 3)) @ HELD),
    "sum": fv.channel("conv2", 0) * fv.channel("block", 1) - 0.5 * fv.layer("conv1"),
    "variants": fv.diverse(fv.channel("conv2", 0), 2),
    "frames": fv.interpolate(fv.channel("conv2", 0), fv.channel("conv2", 1), 3),
}

pytestmark = pytest.mark.lengthy


def assert_as_on_cpu(gpu, model, objective, **options):
    wanted, got = (
        fv.render(wrap(model, device=device), objective, **{"steps": 12} | options)
        for device in ("cpu", "cuda")
    )
    # A real GPU sums in another order, and the steps grow that.
    tolerance = 1e-3 if gpu else 0.1
    for ours, theirs in zip(got, wanted, strict=True):
        rise = abs(theirs.activation - theirs.baseline)
        assert ours.status == theirs.status
        assert ours.activation == pytest.approx(theirs.activation, abs=tolerance * rise + 1e-6)
        assert (ours.image - theirs.image).abs().mean() <= tolerance
        assert ours.input.device.type == "cpu"
    if gpu:
        assert gpu.steps
        assert [wait for step in gpu.steps for wait in step.waits] == []
    return got


@pytest.mark.parametrize("method", methods.names())
def test_every_method(gpu, method):
    loaded = methods.load(method)
    photo = {"images": PHOTOS[0]} if loaded.photo != "none" else {}
    objective = OBJECTIVES["layer" if loaded.photo in ("match", "exaggerate") else "channel"]
    options = {"size": 20, "transparency": True, "views": 2} | photo
    assert_as_on_cpu(gpu, Small(), objective, method=method, **options)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective(gpu, name):
    assert_as_on_cpu(gpu, Small(), OBJECTIVES[name])


def test_an_ensemble(gpu):
    models, unit = [Small(), Small()], fv.channel(None, 1)
    wanted, got = (
        fv.render(fv.ensemble([wrap(x, device=device) for x in models]), unit, steps=6)[0]
        for device in ("cpu", "cuda")
    )
    assert got.members == pytest.approx(wanted.members, abs=1e-3 if gpu else 0.1)


def test_an_edited_model_is_exported_for_the_cpu(either_gpu):
    model, unit = Small().eval(), fv.channel("conv1", 0)
    with a_gpu():
        data = exported(fv.remove(wrap(model, device="cuda"), unit))
    got = torch.export.load(io.BytesIO(data)).module()(PHOTOS)
    assert torch.allclose(got, fv.remove(wrap(model), unit).module(PHOTOS), atol=1e-5)


def test_an_animation(gpu):
    (result, _) = assert_as_on_cpu(gpu, Small(), OBJECTIVES["channel"], animate=True)
    assert len(result.frames) == 13


@pytest.mark.parametrize("gate", [nn.ReLU(inplace=True), nn.GELU()], ids=["relu", "gelu"])
def test_silent_units_are_rescued_and_then_cost_nothing(gpu, gate):
    model = nn.Sequential(colours(bias=-0.2), gate)
    results = assert_as_on_cpu(gpu, model, fv.channel("1", "all"), steps=60, soft_gates=0)
    assert all(result.activation > 0.1 for result in results)
    if gpu:
        assert any(step.rescuing for step in gpu.steps)
        assert not any(step.rescuing for step in gpu.steps[-20:])


def test_a_unit_that_falls_silent_in_mid_run_is_rescued_at_that_step(gpu):
    model = nn.Sequential(colours(bias=0.2), nn.ReLU())
    # The second term starts live, and the first drives it under its ReLU everywhere.
    objective = 9 * fv.channel("0", 0) + fv.channel("1", 1)
    plain = {"canvas": "pixels", "start": [126, 129], "clip": True, "steps": 40, "rate": 0.02}
    assert_as_on_cpu(gpu, model, objective, method=plain, steps=40)
    if gpu:
        rescuing = [step.rescuing for step in gpu.steps]
        assert rescuing.index(True) > 2


def test_a_recurrent_layer_runs_without_cudnn(gpu):
    with_cudnn = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.gru and torch.is_grad_enabled():
                with_cudnn.append(torch.backends.cudnn.enabled)
            return func(*args, **(kwargs or {}))

    def forward(self, x):
        return self.fc(self.rows(x.mean(1))[0][:, -1])

    model = Made(forward, rows=nn.GRU(16, 4, batch_first=True), fc=nn.Linear(4, 2))
    with Watch():
        assert_as_on_cpu(gpu, model, fv.channel("fc", 0), steps=4)
    assert with_cudnn
    assert not any(with_cudnn)
    assert torch.backends.cudnn.enabled


def test_a_module_on_the_cpu_is_read_on_the_gpu_and_stays_where_it_is(gpu):
    model, seen = Small(), set()
    weight, own = model.fc.weight, wrap(model)
    wanted = fv.gradient(own, PHOTOS, 1), fv.exemplars(own, OBJECTIVES["channel"], PHOTOS)
    net = wrap(model, device="cuda")
    net.layers()
    model.conv1.register_forward_hook(lambda *call: seen.add(call[2].device))
    fv.render(net, OBJECTIVES["class"], steps=2)
    assert torch.allclose(fv.gradient(net, PHOTOS, 1), wanted[0], atol=1e-5)
    assert torch.allclose(
        fv.gradient(net, PHOTOS, lambda y: y @ torch.eye(5)[1]), wanted[0], atol=1e-5
    )
    assert torch.allclose(fv.jacobian(net, PHOTOS)[:, 1], wanted[0], atol=1e-5)
    for ours, theirs in zip(
        fv.exemplars(net, OBJECTIVES["channel"], PHOTOS), wanted[1], strict=True
    ):
        assert [x.index for x in ours.strongest] == [x.index for x in theirs.strongest]
    assert seen == {net.device}
    assert model.fc.weight is weight
    assert weight.device.type == "cpu"


def test_a_model_that_makes_tensors_on_the_cpu_runs_there_with_a_warning(gpu):
    model = Made(lambda m, x: m.conv(x - torch.full((3, 1, 1), 0.5)), conv=colours())
    with pytest.warns(fv.FeatvizWarning, match="so it runs on cpu"):
        (result,) = fv.render(wrap(model, device="cuda"), fv.channel("conv", 0), steps=8)
    assert result.status == "ok"


@pytest.mark.parametrize(
    "keys",
    [
        {"task": "render", "steps": 6, "method": methods.read("pyramid"), "precision": "fp32"},
        {"task": "gradients", "images": "photos", "smooth": 2, "guided": True},
        {"task": "exemplars", "images": "photos"},
        {"task": "circuits", "images": "photos", "steps": 1, "method": methods.read("pyramid")},
    ],
    ids=lambda keys: keys["task"],
)
def test_every_task_stores_the_same_and_resumes_across_devices(gpu, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for index, photo in enumerate(F.interpolate(PHOTOS, 64)):
        pixels = (photo[0] * 255).byte().numpy()
        Image.fromarray(pixels).save(f"photos/{index}.png")

    def stored(device, out):
        chosen = {"model": "glyphs", "layer": "conv3", "channel": "0-2", "device": device}
        run(Settings.of(chosen | keys | {"out": out}))
        return [
            x.activation
            for folder in runs_in(tmp_path / out)
            if folder.info.task == keys["task"]
            for x in folder.records("conv3")
        ]

    wanted = stored("cpu", "host")
    assert len(wanted) >= 3
    assert stored("cuda", "device") == pytest.approx(wanted, rel=1e-3 if gpu else 0.1)
    assert stored("cuda", "host") == wanted


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_is_as_strong(gpu, precision):
    model, objective = Small(), fv.channel("conv2", 0)
    (wanted,) = fv.render(wrap(model), objective, steps=60)
    (got,) = fv.render(wrap(model, device="cuda", precision=precision), objective, steps=60)
    assert got.precision == precision
    assert got.activation == pytest.approx(wanted.activation, rel=0.1)
