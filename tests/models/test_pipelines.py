"""featviz's logits on a folder equal those of each library's usual evaluation script."""

import argparse

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms

import featviz as fv
from benchmarks import families
from tests.conftest import SMALL
from tests.nets import Made


def assert_logits_equal(net, photos, script):
    found = fv.exemplars(net, fv.channel(None, "0-2"), photos)
    files = sorted(photos.iterdir())
    with torch.no_grad():
        wanted = torch.cat([script(Image.open(file).convert("RGB")) for file in files])[:, :3]
    got = [
        [{x.name: x.activation for x in unit.strongest}[file.name] for unit in found]
        for file in files
    ]
    assert (torch.tensor(got) - wanted).abs().max() < 1e-3 * wanted.std(0).max()


def timms(pretrained, arguments, _folder):
    name = "resnet18.a1_in1k" if pretrained else "test_vit"
    model = timm.create_model(name, pretrained=pretrained, **arguments).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return f"timm:{name}", model, lambda image: model(transform(image)[None])


def torchvisions(_pretrained, arguments, _folder):
    model = torchvision.models.convnext_tiny(**arguments).eval()
    transform = torchvision.models.ConvNeXt_Tiny_Weights.DEFAULT.transforms()
    return "torchvision:convnext_tiny", model, lambda image: model(transform(image)[None])


def hugging_faces(_pretrained, arguments, folder):
    processor = families.save_family("convnext", folder)
    kind = transformers.AutoModelForImageClassification
    options = {"num_labels": arguments.get("num_classes", 3), "ignore_mismatched_sizes": True}
    model = kind.from_pretrained(folder, **options).eval()
    if not arguments:
        model.save_pretrained(folder)
    return f"hf:{folder}", model, lambda x: model(**processor(x, return_tensors="pt")).logits


@pytest.mark.lengthy
@pytest.mark.parametrize("source", [timms, torchvisions, hugging_faces])
def test_a_fine_tune(photos, tmp_path, source):
    spec, model, script = source(False, {"num_classes": 5}, tmp_path)
    torch.save(model.state_dict(), tmp_path / "best.pt")
    assert_logits_equal(fv.load(spec, weights=tmp_path / "best.pt", device="cpu"), photos, script)


@pytest.mark.downloads
@pytest.mark.parametrize("source", [timms, hugging_faces])
def test_a_model_with_its_own_weights(photos, tmp_path, source):
    spec, _, script = source(True, {}, tmp_path)
    assert_logits_equal(fv.load(spec, device="cpu"), photos, script)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"crop": 160 / 183}, [transforms.Resize(183), transforms.CenterCrop(160)]),
        ({"crop": "squash"}, [transforms.Resize((160, 160))]),
    ],
)
def test_the_users_own_resize_and_crop(photos, tmp_path, options, steps):
    spec, model, _ = timms(False, {"num_classes": 5}, tmp_path)
    torch.save(model.state_dict(), tmp_path / "best.pt")
    net = fv.load(
        spec, weights=tmp_path / "best.pt", interpolation="bilinear", device="cpu", **options
    )
    own = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    assert_logits_equal(net, photos, lambda image: model(own(image)[None]))


def test_a_photo_of_the_given_shape_goes_in_as_it_is(photos):
    net = fv.load("timm:test_resnet", weights="none", shape=(3, 160, 160), device="cpu")
    (found,) = fv.exemplars(net, fv.channel("conv1"), photos / "astronaut.png")
    assert torch.equal(
        found.load([0])[0], transforms.ToTensor()(Image.open(photos / "astronaut.png"))
    )


def test_the_console_says_how_photos_are_fitted(cli):
    said = cli("model=timm:test_resnet", "weights=none", "task=layers").text
    assert "resized to cover 168×168 (bilinear), and the central 160×160 is kept" in said
    assert (
        "squashed to 16×16 (bilinear) (given)"
        in cli(*SMALL, "task=layers", "input.crop=squash").text
    )
    assert "at most the limit of 1" in cli(*SMALL, "input.crop=224", ok=False).text


def grader():
    """Class k is the gray level 20 k."""
    levels = torch.arange(12) * 20 / 255
    return Made(
        lambda m, x: -m.scale * (x.mean((1, 2, 3))[:, None] - levels).abs(),
        scale=nn.Parameter(torch.ones(())),
    )


@pytest.mark.parametrize("key", [str, lambda name: int(name[5:])], ids=["text", "numbers"])
def test_the_order_of_class_folders_is_measured_or_asked(tmp_path, key):
    names = sorted((f"grade{number}" for number in range(1, 13)), key=key)
    torch.save(
        {"state_dict": grader().state_dict(), "args": argparse.Namespace()}, tmp_path / "a.pt"
    )
    for name in names:
        (tmp_path / "train" / name).mkdir(parents=True)
    options = {"weights": tmp_path / "a.pt", "labels": tmp_path / "train", "shape": (3, 8, 8)}
    with pytest.raises(fv.FeatvizError, match="label_order=numbers"):
        fv.load(f"{__name__}:grader", **options)
    order = "text" if key is str else "numbers"
    assert fv.load(f"{__name__}:grader", label_order=order, **options).labels == names
    for number, name in enumerate(names):
        Image.new("L", (8, 8), 20 * number).save(tmp_path / "train" / name / "a.png")
    assert fv.load(f"{__name__}:grader", **options).labels == names
