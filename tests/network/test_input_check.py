"""An assumed input is checked against the first batch norm, and on labelled photos."""

import json
import re

import pytest
import torch
import yaml
from torch import nn

import featviz as fv
from featviz.images.pictures import to_image
from featviz.images.synthetic import dead_leaves
from tests.nets import Made, draw, wrap

SHAPE = (3, 16, 16)
PHOTOS = torch.stack([dead_leaves(SHAPE, index) for index in range(64)])
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FEEDS = {
    "imagenet": lambda x: (x - IMAGENET[0]) / IMAGENET[1],
    "signed": lambda x: 2 * x - 1,
    "bytes": lambda x: 255 * x,
}


def trained_on(inputs, *before, batches=1):
    norm = nn.BatchNorm2d(16, momentum=1 if batches == 1 else 0.1)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), *before, norm, nn.ReLU())
    for _ in range(batches):
        model(inputs)
    return model.eval()


def answer(error, line):
    """The keys on a line of a question, as the arguments of a Network."""
    (text,) = re.findall(f"{line}(.*)", str(error.value))
    return {key: yaml.safe_load(x) for key, x in re.findall(r"input\.(\w+)=(\S+)", text)}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("before", [(), (nn.ReLU(), nn.MaxPool2d(2))], ids=["linear", "gated"])
def test_photos_far_from_the_first_norm_are_asked_about(feed, before):
    model, unit = trained_on(FEEDS[feed](PHOTOS[:32]), *before), fv.channel("0", 0)
    with pytest.raises(fv.FeatvizError, match="far from") as asked:
        fv.exemplars(wrap(model), unit, PHOTOS[32:])
    suggested = wrap(model, **answer(asked, "This one fits"))
    wanted = FEEDS[feed](PHOTOS)
    assert (suggested.normalize(PHOTOS) - wanted).norm() < 0.3 * wanted.norm()
    insisting = wrap(model, **answer(asked, "say so"))
    assert torch.equal(insisting.normalize(PHOTOS), PHOTOS)
    assert fv.exemplars(insisting, unit, PHOTOS[32:])[0].count == 32


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("batches", [1, 12])
def test_a_scale_that_no_pictures_give_is_asked_about_without_photos(feed, batches):
    model = trained_on(FEEDS[feed](PHOTOS), batches=batches)
    with pytest.raises(fv.FeatvizError, match="no pictures give"):
        draw(wrap(model), "0", steps=1)
    assert wrap(model).layers() and fv.gradient(model, PHOTOS[:1], 0).shape == (1, *SHAPE)


@pytest.mark.parametrize(
    "photos",
    [PHOTOS, PHOTOS.round(), PHOTOS**8 / 4, 1 - PHOTOS / 10, (PHOTOS > 0.9).float()],
    ids=["usual", "binary", "dark", "pale", "sparse"],
)
@pytest.mark.parametrize("batches", [1, 12])
def test_a_model_that_takes_pictures_as_they_are_is_not_asked_about(photos, batches):
    net = wrap(trained_on(photos[:32], batches=batches))
    assert draw(net, "0", steps=1).status == "ok"
    assert fv.exemplars(net, fv.channel("0", 0), photos[32:])[0].count == 32
    assert "32 photos lie" in net.facts["Input scale"].evidence


def test_a_model_that_normalizes_its_own_input_is_not_asked_about():
    body = trained_on(FEEDS["imagenet"](PHOTOS))
    net = wrap(Made(lambda m, x: m.body(FEEDS["imagenet"](x)), body=body))
    assert fv.exemplars(net, fv.channel("body.0", 0), PHOTOS)[0].count == 64


@pytest.mark.downloads
def test_resnet18s_own_scale_passes_and_others_do_not(photos):
    loaded = fv.load("resnet18")
    right = wrap(loaded.module, (3, 224, 224), mean=IMAGENET[0], std=IMAGENET[1])
    signed = wrap(loaded.module, (3, 224, 224), mean=0.5, std=0.5)
    for net in (right, signed):
        net.facts["Input scale"] = wrap(loaded.module).facts["Input scale"]  # as for a fine-tune
    assert fv.exemplars(right, fv.channel("conv1"), photos)[0].count == 8
    with pytest.raises(fv.FeatvizError, match="This one fits"):
        fv.exemplars(signed, fv.channel("conv1"), photos)
    with pytest.raises(fv.FeatvizError, match="no pictures give"):
        draw(wrap(loaded.module, (3, 224, 224)), "conv1")


LEVELS = """
import torch
from torch import nn

def Net(levels):
    '''It answers with the nearest of these mean values of its input.'''
    fc, levels = nn.Linear(3, len(levels)), torch.tensor(levels)
    fc.weight.data, fc.bias.data = levels[:, None].repeat(1, 3) / 3, -levels**2 / 2
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), fc)
"""


def gray_classes(folder, levels, each):
    for name, level in levels.items():
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(each):
            to_image(torch.full(SHAPE, level + index / 255)).save(
                folder / f"photos/{name}/{index}.png"
            )
    (folder / "net.py").write_text(LEVELS)
    return ["model=net.py:Net", "input.shape=[3,16,16]", "channel=0", "layer=2"]


@pytest.mark.parametrize(
    "task", [["task=exemplars", "images=photos"], ["labels=photos", "steps=1"]]
)
def test_without_a_norm_labelled_photos_tell_the_scale(cli, tmp_path, task):
    keys = [*gray_classes(tmp_path, {"a": 0.2, "b": 0.5, "c": 0.8}, 8), *task]
    cli(*keys, "model_args.levels=[0.2,0.5,0.8]")
    assert "8 of 8 labelled" in next(tmp_path.rglob("run.json")).read_text()
    text = cli(*keys, "model_args.levels=[51.0,127,204]", ok=False).text
    assert "only 8 of 24" in text and "gets 24 right: input.range=[0,255]" in text
    cli(*keys, "model_args.levels=[51.0,127,204]", "input.range=[0,255]")


def test_labelled_photos_tell_the_order_of_labels_that_are_named_after_folders(cli, tmp_path):
    levels = {name: place / 12 for place, name in enumerate(sorted(map(str, range(12))))}
    keys = [*gray_classes(tmp_path, levels, 2), f"model_args.levels={list(levels.values())}"]
    (tmp_path / "names.json").write_text(json.dumps({x: f"name{x}" for x in range(12)}))
    keys += ["labels=names.json", "task=exemplars", "images=photos"]
    assert "label_order=text" in cli(*keys, ok=False).text
    cli(*keys, "label_order=text")


def test_labelled_photos_tell_that_a_fine_tune_has_another_size(tmp_path):
    """The model counts its input's pixels, as a real one depends on the size of what it sees."""

    def run(m, x):
        return m.fc(
            (m.conv(x)[:, 0].sum((1, 2))[:, None] / 32**2 - torch.tensor([0.2, 0.5, 0.8])).abs()
        )

    gray_classes(tmp_path, {"a": 0.2, "b": 0.5, "c": 0.8}, 8)
    model = Made(run, conv=nn.Conv2d(3, 1, 1, bias=False), fc=nn.Linear(3, 3, bias=False))
    model.conv.weight.data.fill_(1 / 3)
    model.fc.weight.data = -torch.eye(3)
    net = wrap(model, (3, 96, 96), mean=0)
    net.facts["Input shape"] = wrap(model).facts["Input scale"]  # assumed, as for a fine-tune
    with pytest.raises(fv.FeatvizError, match=r"24 right: input\.shape=\[3,32,32\]"):
        fv.exemplars(net, fv.channel("conv"), tmp_path / "photos")
