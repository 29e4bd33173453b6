"""Any input: channels, sizes, axes, ranges and number types."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import featviz as fv
from featviz import methods
from featviz.methods.recipe import Distortions
from featviz.methods.views import Views
from tests.conftest import records
from tests.nets import LeNet, Made, Small, colours, draw, output_of, wrap


@pytest.mark.parametrize(
    ("shape", "mode", "array"),
    [
        ((1, 12, 12), "L", False),
        ((2, 12, 12), "L", True),
        ((4, 12, 12), "L", True),
        ((24, 12, 12), "L", True),
        ((2, 40), "RGB", True),
        ((1, 6, 10, 12), "L", True),
        ((3, 6, 10, 12), "RGB", True),
    ],
)
@pytest.mark.parametrize("method", ["pyramid", "fourier", "classic"])
def test_any_channels_and_axes(tmp_path, shape, mode, array, method):
    conv = {2: nn.Conv1d, 3: nn.Conv2d, 4: nn.Conv3d}[len(shape)]
    model = nn.Sequential(conv(shape[0], 4, 3), nn.Tanh(), conv(4, 2, 3))
    fv.survey(wrap(model, shape), fv.channel("2", 1), tmp_path, method, shape[1:], 24)
    (record,), (result,) = records(tmp_path), fv.read_results(tmp_path)
    assert record["status"] == "ok"
    assert result.image.shape == shape
    assert Image.open(record["path"].with_suffix(".png")).mode == mode
    assert record["path"].with_suffix(".npy").exists() == array
    assert model(result.input[None])[0, 1].mean().item() == pytest.approx(
        record["activation"], abs=1e-5
    )


@pytest.mark.parametrize("method", ["pyramid", "classic", "maco_light"])
def test_an_rgb_model_can_be_held_to_gray(small, method):
    result = draw(small, "conv2", gray=True, method=method, size=16)
    assert torch.equal(result.image[0], result.image[1])
    assert result.activation > result.baseline


def test_a_fixed_size_model_only_gets_its_own_size():
    model, sizes = LeNet(), set()
    model.fc1.register_forward_hook(lambda m, args, out: sizes.add(len(args[0])))
    net = fv.Network(model, precision="fp32")
    # At 52 px, view(-1, 400) raises nothing, and gives four rows for each image.
    result = draw(net, "fc1", 7, size=52, steps=20)
    assert (result.image.shape, result.input.shape) == ((3, 52, 52), (3, 32, 32))
    wanted = output_of(model, "fc1", result.input[None])[0, 7].item()
    assert result.baseline < result.activation == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(fv.FeatvizError, match="mixed up the batch"):
        draw(wrap(model, (3, 52, 52)), "fc1")
    with pytest.raises(fv.FeatvizError, match=r"input\.shape"):
        draw(wrap(model, (3, 40, 40)), "fc1")


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.fc(m.conv(x).mean((2, 3)).view(1, -1)),
        lambda m, x: m.fc(m.conv(x - x.mean() + 0.5).mean((2, 3))),
        lambda m, x: torch.cat([m.fc(m.conv(one[None]).mean((2, 3))) for one in x]),
        lambda m, x: m.fc(F.adaptive_avg_pool2d(m.conv(x), 1).squeeze()),
        lambda m, x: m.fc(F.normalize(F.adaptive_avg_pool2d(m.conv(x), 1).squeeze(), dim=1)),
    ],
    ids=["one image only", "mixes its batch", "loops", "squeezes", "needs two images"],
)
def test_models_with_their_own_idea_of_a_batch(run):
    net = wrap(Made(run, conv=colours(), fc=nn.Linear(3, 3)))
    together = fv.render(net, fv.channel("fc", [0, 1, 2]), steps=6, batch_size=3)
    alone = draw(net, "fc", 1, steps=6)
    assert together[1].status == "ok"
    assert together[1].activation == pytest.approx(alone.activation, abs=2e-3)


@pytest.mark.parametrize("size", [28, (31, 33), (64, 256), 128, 1])
def test_pictures_have_exactly_the_size_asked(size):
    result = draw(wrap(Small(), (3, 32, 32)), "conv2", size=size)
    space = (size, size) if isinstance(size, int) else size
    assert result.image.shape == result.input.shape == (3, *space)


def test_jitter_and_blur_scale_with_the_size():
    def farthest(side):
        generators = [torch.Generator().manual_seed(0)]
        views = Views(
            Distortions(jitter=22, views=32), generators, torch.zeros(1), (1, side), "cpu"
        )
        seen = views(torch.arange(float(side)).view(1, 1, -1), torch.zeros(1, dtype=torch.long))
        return (seen[:, 0, side // 2] - side // 2).abs().max().item()

    assert farthest(224) == pytest.approx(11, abs=1)
    assert farthest(28) == pytest.approx(farthest(224) / 8, abs=0.01)
    classic = methods.load("classic").choose_recipe()
    assert [classic.blur_width((side, side)) for side in (28, 416, 832)] == [1, 5, 11]


def test_range_and_mean_image_are_applied_once(tmp_path):
    mean = np.random.default_rng(0).uniform(0, 60, (16, 16)).astype("float32")
    np.save(tmp_path / "mean.npy", mean)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3))
    result = draw(wrap(model, (1, 16, 16), range=(255, 0), mean=tmp_path / "mean.npy", std=2), "2")
    result.save(tmp_path / "unit.png")
    inputs = torch.from_numpy(
        (255 - np.array(Image.open(tmp_path / "unit.png"), "float32") - mean) / 2
    )
    assert torch.allclose(result.input[0], inputs, atol=1e-4)
    assert result.activation == pytest.approx(
        model(inputs[None, None])[0, 0].mean().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mean": [1, 2]},
        {"std": 0},
        {"range": (1, 1)},
        {"range": 5},
        {"mean": "no.npy"},
        {"mean": np.nan},
    ],
)
def test_bad_normalization_is_refused(options):
    with pytest.raises(fv.FeatvizError, match=r"input\."):
        wrap(Small(), **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_weights_of_any_type(dtype):
    model = Small()
    usual = draw(wrap(model), "conv2", steps=30)
    result = draw(wrap(model.to(dtype)), "conv2", steps=30)
    assert result.activation == pytest.approx(usual.activation, rel=0.05)
    assert result.input.dtype == model.fc.weight.dtype == dtype


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("method", ["pyramid", "fourier"])
def test_weights_of_any_scale(scale, method):
    def drawn(gain):
        model = nn.Sequential(colours(gain=gain), nn.ReLU(), colours(gain=gain))
        return draw(wrap(model), "2", method=method, steps=30)

    result = drawn(scale)
    assert result.status == "ok"
    assert result.activation / scale**2 == pytest.approx(drawn(1).activation, rel=0.02)
