"""The manual's shell commands run, in each page's order, on a narrow ResNet and tiny photos."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from featviz.cli.settings import tasks_reading
from featviz.images.pictures import to_image
from tests.conftest import ROOT
from tests.nets import save_describer
from tests.test_docs import PAGES

OWN_MODEL = """from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 5, 4), nn.Conv2d(4, 8, 3)
"""
# What would take long even so: a whole model, and a wide layer.
FEWER = {"channel=all": "channel=0-1"}


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("python ")]


def narrow(create_model):
    """Stands in for the hub. Its batch norms have seen the photos, as a trained model's would."""

    def create(name, pretrained=False, **arguments):
        torch.manual_seed(0)
        model = create_model(name, layers=(1, 1, 1, 1), channels=(8, 16, 16, 64), **arguments)
        model.pretrained_cfg["input_size"] = (3, 32, 32)
        for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
            norm.momentum, _ = 1, nn.init.ones_(norm.weight)
        with torch.no_grad():
            model((pictures() - 0.45) / 0.225)
        return model.eval()

    return create


def pictures():
    cells = torch.rand(32, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return F.interpolate(cells, 32)


@pytest.fixture
def workplace(cli, monkeypatch):
    """All the files that the manual's commands name."""
    monkeypatch.setattr(timm, "create_model", narrow(timm.create_model))
    # It gets many photos wrong, so each command would try them at sizes of up to 384.
    monkeypatch.setattr("featviz.network.input_check._OTHER_SIZES", (32, 48))
    for index, picture in enumerate(pictures()):
        (folder := Path("train", ("tulips", "roses")[index % 2])).mkdir(parents=True, exist_ok=True)
        to_image(picture).save(folder / f"{index}.jpg", quality=100, subsampling=0)
    for name in ("photos", "val"):
        shutil.copytree("train", name)
    shutil.copy("train/roses/1.jpg", "cat.jpg")
    shutil.copytree(ROOT / "examples", "examples")
    Path("net.py").write_text(OWN_MODEL)
    for name in ("net.pt", "other.pt"):
        torch.save(runpy.run_path("net.py")["Net"]().state_dict(), name)
    tuned = timm.create_model("resnet18", num_classes=2)
    with torch.no_grad():  # a head that knows the two classes
        features = tuned.forward_head(tuned.forward_features((pictures() - 0.45) / 0.225), True)
        tuned.fc.weight.copy_(torch.linalg.pinv(features).mm(torch.eye(2).repeat(16, 1).flip(1)).T)
    for name in ("epoch1.pt", "epoch2.pt", "best.pt"):
        tuned.layer4[0].conv1.weight.data += torch.randn_like(tuned.layer4[0].conv1.weight) / 1000
        torch.save(tuned.state_dict(), name)
    np.save("mean.npy", np.zeros((64, 64)))
    np.save("mask.npy", np.ones((32, 32)))
    save_describer("describer")
    Path("words.txt").write_text("cat\nbrick\nsky")


def tiny(words):
    task = next((x[5:] for x in words if x.startswith("task=")), "render")
    small = {"steps": 2, "count": 2, "grid": 2, "describer": "describer", "words": "words.txt"}
    is_own = not any(x.startswith("objective=concept") for x in words)
    given = {x.partition("=")[0] for x in words} | ({"count"} if not is_own else set())
    more = [f"{k}={x}" for k, x in small.items() if task in tasks_reading(k) and k not in given]
    return [FEWER.get(x, x) for x in words] + more


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore::featviz.errors.FeatvizWarning")
@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, workplace, cli, monkeypatch):
    """A concept's name stands for one that an earlier command of the page has found."""
    found = "none"
    for words in commands_of(page):
        if words[:2] != ["-m", "featviz"]:
            monkeypatch.setattr("sys.argv", words)
            runpy.run_path(words[0], run_name="__main__")
            continue
        cli(*(re.sub(r"(?<=concept\()\w+", found, x) for x in tiny(words[2:])))
        stored = (x.read_text(encoding="utf-8") for x in Path().glob("outputs/*/*/fc/*.json"))
        names = re.findall(r'"text": "concept\((\w+)', "".join(stored))
        found = names[0] if names and found == "none" else found


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore::featviz.errors.FeatvizWarning")
def test_the_demo_draws_channels_and_classes_and_so_does_its_fallback(workplace, cli):
    recipe = (ROOT / "Makefile").read_text(encoding="utf-8").partition("\ndemo:")[2]
    for command in re.findall(r"-m featviz ([^;&|]+)", recipe.partition("\n\n")[0]):
        cli(*tiny(shlex.split(command)))
    drawn = {x.parent.name for x in Path().glob("outputs/*/pyramid-*/*/0001.png")}
    assert drawn >= {"layer1", "layer3", "fc", "conv1", "fc2"}
