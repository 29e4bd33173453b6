"""Model sources, checkpoints and labels."""

import argparse
import json
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import featviz as fv
from featviz.images.preparation import prepare
from featviz.models import glyphs
from featviz.models.labels import in_order, read_numbered
from tests.conftest import NETS
from tests.nets import Small, draw
from training.glyphs import accuracy

SPEC = f"{NETS}:Small"


def load(weights, **options):
    return fv.load(SPEC, weights=weights, shape=(3, 16, 16), device="cpu", **options)


def read_labels(path):
    labels = read_numbered(path)
    return [labels[number] for number in in_order(labels, None)]


@pytest.fixture
def state():
    torch.manual_seed(99)
    return Small().state_dict()


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def same(net, state):
    return all(torch.equal(value, state[key]) for key, value in net.module.state_dict().items())


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: s,
        lambda s: {"state_dict": prefixed(s, "model."), "epoch": 3},
        lambda s: {"model": s, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)},
        lambda s: {"loss": torch.ones(()), "model_state_dict": prefixed(s, "module.")},
        lambda s: prefixed(s, "_orig_mod."),
        lambda s: prefixed(s, "module._orig_mod.model."),
        lambda s: {k: v for k, v in s.items() if "num_batches" not in k},
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, state, pack):
    torch.save(pack(state), tmp_path / "w.pt")
    assert same(load(tmp_path / "w.pt"), state)


def test_safetensors_and_tensors_saved_on_a_gpu(tmp_path, state, monkeypatch):
    save_file(state, tmp_path / "w.safetensors")
    assert same(load(tmp_path / "w.safetensors"), state)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(state, tmp_path / "gpu.pt")
    assert b"cuda:0" in (tmp_path / "gpu.pt").read_bytes()
    assert same(load(tmp_path / "gpu.pt"), state)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s.pop("fc.bias"), r"Missing \(1\): fc.bias"),
        (lambda s: s.update(extra=torch.ones(1)), r"Not in the model \(1\): extra"),
        (lambda s: s.update({"fc.bias": torch.ones(7)}), r"fc.bias is \[7\], not \[5\]"),
        (lambda s: s.clear(), "no state dict"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, state, change, words):
    change(state)
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(fv.FeatvizError, match=words):
        load(tmp_path / "w.pt")


def test_files_that_are_not_checkpoints(tmp_path, state):
    path = tmp_path / "w.pt"
    torch.save(state, path)
    with pytest.raises(fv.FeatvizError, match="not the model's class"):
        fv.load(path)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    for content, words in (
        (path.read_bytes()[:900], "truncated"),
        (b"", "truncated"),
        (pointer, "LFS"),
    ):
        path.write_bytes(content)
        with pytest.raises(fv.FeatvizError, match=words):
            load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    with pytest.raises(fv.FeatvizError, match="TorchScript"):
        load(path)


def test_a_pickled_model_needs_an_opt_in(tmp_path):
    model = Small()
    torch.save(model, tmp_path / "whole.pt")
    for attempt in (
        lambda **x: fv.load(tmp_path / "whole.pt", device="cpu", shape=(3, 16, 16), **x),
        lambda **x: load(tmp_path / "whole.pt", **x),
    ):
        with pytest.raises(fv.FeatvizError, match="trust_pickle=true"):
            attempt()
        assert same(attempt(trust_pickle=True), model.state_dict())


def test_a_file_may_import_its_neighbours_and_they_count_in_the_hash(tmp_path):
    settings = []
    for index, (gate, importing) in enumerate(
        [("ReLU", "blocks"), ("Tanh", "blocks"), ("ELU", ".blocks")]
    ):
        folder = tmp_path / str(index)
        folder.mkdir()
        (folder / "blocks.py").write_text(f"from torch.nn import {gate} as Gate\n")
        (folder / "my net.py").write_text(
            f"from torch import nn\nfrom {importing} import Gate\n"
            "def make(width):\n    return nn.Sequential(nn.Conv2d(3, width, 1), Gate())\n"
        )
        net = fv.load(
            f"{folder}/my net.py:make", weights="none", model_args={"width": 4}, shape=(3, 8, 8)
        )
        assert (net.layers("1")[0].type, net.layers("1")[0].channels) == (gate, 4)
        settings.append(net.settings())
    assert settings[0]["weights"] == settings[1]["weights"]
    assert settings[0]["source"] != settings[1]["source"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("resnet81", "Closest: resnet18"),
        ("timm:resnet81", "timm has no model"),
        ("torchvision:resnet81", "torchvision has no model"),
        (f"{NETS}:Smal", "Closest: Small"),
        (str(NETS), "say which model"),
        (f"{NETS}:Block", "model_args"),
        ("missing.py:Net", "no file"),
        ("no_such_package:Net", "can't be imported"),
    ],
)
def test_bad_model_strings(spec, words):
    with pytest.raises(fv.FeatvizError, match=words):
        fv.load(spec)


@pytest.mark.parametrize(
    ("spec", "layer"),
    [
        ("torchvision:squeezenet1_1", "features.3"),
        ("timm:test_vit", "blocks.1"),
        ("tests.nets:Small", "conv1"),
    ],
)
def test_random_weights_are_the_same_at_every_load(spec, layer):
    shape = (3, 16, 16) if "Small" in spec else None
    first, second = (fv.load(spec, weights="none", shape=shape) for _ in range(2))
    assert first.settings() == second.settings()
    assert draw(first, layer, steps=4).status == "ok"


@pytest.mark.parametrize(
    ("spec", "layer"),
    [
        ("vit", "*.5.*activation_fn"),
        ("hf:microsoft/resnet-50", "conv3"),
        ("hf:facebook/dinov2-small", "*layer*.5"),
    ],
)
@pytest.mark.downloads
def test_pretrained_transformers_models(spec, layer, photos):
    from transformers import AutoImageProcessor

    net = fv.load(spec, precision="fp32")
    result = draw(net, layer, 3, steps=4)
    assert result.activation > result.baseline
    image = Image.open(photos / "chelsea.png")
    processor = AutoImageProcessor.from_pretrained(
        spec.replace("vit", "hf:google/vit-base-patch16-224")[3:]
    )
    wanted = processor(image, return_tensors="pt")["pixel_values"]
    assert (
        net.normalize(prepare(image, net.shape, net.preparation)[None]) - wanted
    ).abs().mean() < 0.005


@pytest.mark.downloads
def test_photos_are_prepared_as_timm_and_torchvision_do(photos):
    import timm.data
    from torchvision.models import SqueezeNet1_1_Weights

    resnet, image = fv.load("resnet18"), Image.open(photos / "chelsea.png")
    pairs = [
        (resnet, timm.data.create_transform(**timm.data.resolve_model_data_config(resnet.module))),
        (
            fv.load("torchvision:squeezenet1_1", weights="none"),
            SqueezeNet1_1_Weights.DEFAULT.transforms(),
        ),
    ]
    for net, transform in pairs:
        own = net.normalize(prepare(image, net.shape, net.preparation)[None])[0]
        assert torch.allclose(own, transform(image), atol=1e-5)


@pytest.mark.lengthy
def test_glyphs_is_small_accurate_and_recognizes_its_own_class_pictures():
    net = fv.load("glyphs", device="cpu", precision="fp32")
    assert glyphs.WEIGHTS.stat().st_size <= 1_000_000
    assert accuracy(net.module, 720) >= 0.95
    results = fv.render(net, fv.channel(None, "all"))
    guesses = net.module(torch.stack([r.input for r in results])).argmax(1)
    # Another machine's rounding may lead a picture or two into a poorer local optimum.
    assert (guesses == torch.arange(36)).sum() >= 34


NAMES = ["café", "tench, Tinca tinca", "7 up"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(NAMES).encode()),
        ("a.txt", ("\r\n".join(NAMES) + "\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", "\r\n".join(NAMES).encode("utf-16")),
        ("a.txt", "\r".join(NAMES).encode("cp1252")),
        ("a.txt", "\n".join(f"{i}: {x}" for i, x in enumerate(NAMES)).encode()),
        ("a.csv", ("id,name\n" + "\n".join(f'{i},"{x}"' for i, x in enumerate(NAMES))).encode()),
        ("a.json", json.dumps(NAMES).encode("utf-8-sig")),
        ("a.json", json.dumps(dict(reversed(list(enumerate(NAMES))))).encode()),
        ("a.JSON", json.dumps({x: i for i, x in enumerate(NAMES)}).encode()),
        ("a.json", json.dumps({"id2label": dict(enumerate(NAMES))}).encode()),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name) == NAMES


def test_labels_that_do_not_fit(tmp_path):
    (tmp_path / "a.json").write_text('{"1": "cat", "2": "dog"}')
    with pytest.raises(fv.FeatvizError, match="0 to 1"):
        read_labels(tmp_path / "a.json")
    with pytest.raises(fv.FeatvizError, match="2 labels, but 'fc' has 5"):
        draw(load("none", labels=["cat", "dog"]), None, "cat")
