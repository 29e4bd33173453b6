"""What can't be told from a model is asked, all at once, and what is known is shown."""

import json
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import featviz as fv
from tests.conftest import NETS
from tests.nets import LeNet, Small, draw

OWN = """
import torch
from torch import nn
from tests.nets import Small

def seeded():
    torch.manual_seed(5)
    return Small()

def loaded(without=""):
    model = Small()
    model.for_training = nn.Linear(2, 2)
    state = torch.load("small.pt")
    model.load_state_dict({k: x for k, x in state.items() if k != without}, strict=False)
    return model

def lazy():
    return nn.Sequential(nn.LazyConv2d(2, 3))

instance = Small()
"""


@pytest.fixture
def own(cli):
    Path("own.py").write_text(OWN)
    torch.save(Small().state_dict(), "small.pt")
    return lambda name, **options: fv.load(f"own.py:{name}", shape=(3, 16, 16), **options)


@pytest.mark.parametrize("name", ["Small", "seeded", "lazy", "instance"])
def test_forgotten_weights_are_asked_for(own, name):
    with pytest.raises(fv.FeatvizError, match=r"(?s)random weights.*weights=FILE.*weights=none"):
        own(name)
    assert own(name, weights="none").facts["Weights"].value == "random"


def test_a_factory_may_load_its_own_weights_if_it_loads_all_that_are_used(own):
    assert torch.equal(own("loaded").module.fc.bias.cpu(), torch.load("small.pt")["fc.bias"])
    with pytest.raises(fv.FeatvizError, match=r"random weights in fc\.bias\.\n"):
        own("loaded", model_args={"without": "fc.bias"})


@pytest.mark.downloads
def test_a_new_head_on_pretrained_weights_is_asked_about():
    with pytest.raises(fv.FeatvizError, match=r"random weights in fc\.weight, fc\.bias"):
        fv.load("resnet18", model_args={"num_classes": 3})
    assert fv.load("resnet18", model_args={"num_classes": 0}).shape == (3, 224, 224)


def test_a_shape_is_taken_only_where_it_is_stated_or_alone_fits():
    with pytest.raises(fv.FeatvizError, match=r"(?s)several shapes.*input\.shape="):
        fv.Network(Small())
    assert fv.Network(LeNet()).shape == (3, 32, 32)
    stating = Small()
    stating.example_input_array = torch.zeros(4, 3, 20, 24)
    assert fv.Network(stating).shape == (3, 20, 24)
    assert fv.Network(timm.create_model("test_vit", img_size=48)).shape == (3, 48, 48)


@pytest.mark.downloads
def test_a_wrapped_timm_model_describes_itself():
    loaded = fv.load("resnet18")
    wrapped = fv.Network(loaded.module)
    wrapped.check_input()
    assert (wrapped.shape, wrapped.normalize.summary()) == (
        loaded.shape,
        loaded.normalize.summary(),
    )


def test_all_open_questions_come_in_one_message(cli):
    def trained():
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, momentum=1))
        model(torch.linspace(-1, 1, 8).view(8, 1, 1, 1).expand(-1, 3, 8, 8))
        return model.state_dict() | {"4.weight": torch.ones(12, 16), "4.bias": torch.ones(12)}

    Path("own.py").write_text(
        "from torch import nn\ndef Net(): return nn.Sequential(nn.Conv2d(3, 16, 3), "
        "nn.BatchNorm2d(16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 12))"
    )
    extra = {"projector.weight": torch.ones(2)}
    torch.save({"student": trained() | extra, "teacher": trained() | extra}, "two.pt")
    Path("names.json").write_text(json.dumps({x: f"name{x}" for x in range(1, 13)}))
    keys = ["model=own.py:Net", "weights=two.pt", "labels=names.json", "channel=name2", "steps=2"]
    answers = ["weights_key=teacher", "weights_skip=[projector]", "input.shape=[3,32,32]"]
    answers += ["input.mean=0.5", "input.std=0.5", "label_order=text"]
    text = cli(*keys, ok=False).text
    assert "has 5 questions" in text and all(answer in text for answer in answers)
    assert not Path("outputs").exists()
    cli(*keys, *answers)
    assert fv.read_results("outputs")[0].channel == 4


def test_the_facts_are_stored_and_shown_on_the_page_and_in_a_notebook(cli):
    torch.save({"<b>net": LeNet().state_dict()}, "lenet.pt")
    cli(f"model={NETS}:LeNet", "weights=lenet.pt", "layer=conv1", "steps=1")
    (run,) = Path("outputs").glob("*/*/run.json")
    facts = json.loads(run.read_bytes())["facts"]
    assert {topic: fact["basis"] for topic, fact in facts.items()} == {
        "Weights": "given",
        "Input shape": "measured",
        "Input scale": "assumed",
        "Photos": "assumed",
    }
    net = fv.load(f"{NETS}:LeNet", weights="lenet.pt")
    for shown in (
        run.with_name("index.html").read_text(encoding="utf-8"),
        net._repr_html_(),
        fv.render(net, fv.channel("conv1"), steps=1)._repr_html_(),
        fv.read_results("outputs")._repr_html_(),
    ):
        assert "3×32×32" in shown and "lenet.pt, under &#x27;&lt;b&gt;net" in shown


def test_a_warning_about_the_model_stays_with_its_results(tmp_path):
    class Dropping(Small):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x))

    net = fv.Network(Dropping(), (3, 16, 16))
    with pytest.warns(fv.FeatvizWarning):
        draw(net, "fc", steps=0)
    folder = fv.survey(net, fv.channel("fc"), tmp_path, steps=1).folder
    assert "F.dropout" in (folder / "index.html").read_text(encoding="utf-8")
