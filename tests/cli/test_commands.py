"""The real command line."""

import os
import shlex
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from featviz import methods
from tests.conftest import NETS, ROOT, SMALL, finish, records, spawn
from tests.nets import M7, LeNet, Small

# Any attempt to reach another host fails.
OFFLINE = """
import runpy, sys
def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("tried the network")
        raise OSError("the network is blocked")
sys.addaudithook(refuse)
runpy.run_module("featviz", run_name="__main__")
"""


@pytest.mark.downloads
def test_the_real_command_on_resnet18_and_again_without_the_network(tmp_path):
    text = finish(spawn(tmp_path, "layer=conv2", "channel=0"))
    (record,) = records(tmp_path / "outputs")
    assert "conv2 is layer1" in text
    assert f"gallery: {record['path'].parent.parent / 'index.html'}" in text
    assert (record["layer"], record["channel"], record["status"]) == ("layer1", 0, "ok")
    assert record["activation"] > 3 * record["baseline"]
    picture = record["path"].with_name("0000.png")
    assert Image.open(picture).size == (224, 224)

    again = finish(spawn(tmp_path, "layer=conv2", "channel=0", "out=again", python=("-c", OFFLINE)))
    assert "tried the network" not in again
    if not torch.cuda.is_available():
        assert next(tmp_path.glob("again/*/*/layer1/0000.png")).read_bytes() == picture.read_bytes()


@pytest.mark.lengthy
def test_without_a_network_or_a_cache_glyphs_works_and_is_offered(tmp_path):
    env = {
        "HF_HOME": str(tmp_path / "empty"),
        "HF_HUB_CACHE": str(tmp_path / "empty"),
        "HF_HUB_OFFLINE": "1",
    }
    text = finish(spawn(tmp_path, env=env, python=("-c", OFFLINE)), code=1)
    assert "model=glyphs" in text and "Traceback" not in text
    assert not (tmp_path / "outputs").exists()
    keys = "model=glyphs", "layer=conv2", "channel=0", "steps=8"
    finish(spawn(tmp_path, *keys, env=env, python=("-c", OFFLINE)))
    assert records(tmp_path / "outputs")[0]["status"] == "ok"


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import featviz.cli; sys.argv[1:] = ['--help']; featviz.cli.main()", ["torch", "hydra"]),
        ("import featviz", ["torch"]),
        ("import featviz.cli.hydra_job", ["torch"]),
        (
            "import featviz as fv; fv.load('glyphs'); fv.render",
            ["hydra", "timm", "transformers", "cv2"],
        ),
    ],
)
def test_only_what_is_needed_is_imported(tmp_path, code, absent):
    check = f"import sys; {code}; print([name for name in {absent} if name in sys.modules])"
    assert finish(spawn(tmp_path, python=("-c", check))).strip().endswith("[]")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("layer=conv3", "Closest: conv2"),
        ("channel=8", "0-7"),
        ("-m channel=0,8", "0-7"),
        ("layer=conv2,fc channel=6", "0-4"),
        ("lyer=conv2", "Closest: layer"),
        ("+lyer=conv2", "Closest: layer"),
        ("input.shap=[1]", "Closest: input.shape"),
        ("method=furier", "Closest: fourier"),
        ("method.jiter=1", "Closest: jitter"),
        ("task=draw", "render"),
        ("steps=-1", "steps must be"),
        ("steps=1000000", "limit"),
        ("size=0", "size must be"),
        ("size=100000", "limit"),
        ("device=cuda:99", "no such GPU"),
        ("precision=int8", "fp32"),
        ("out=file/sub", "can't write to out"),
        ("-m seed=0,1 out=file/sub", "out="),
        ("shard=2 shards=2", "shard"),
        ("-m seed=range(0,0)", "empty"),
        ("-m seed=range(0,99999999)", "limit"),
        ("conv2", "key=value"),
        ("channel=goldfish", "no class labels"),
        ("guided=true", "task=gradients"),
        ("task=gradients", "images="),
        ("task=gallery", "no stored results"),
        ("objective=channel(conv2,1)+", "can't read the objective"),
        ("objective=layer channel=3", "means nothing"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(cli, tmp_path, arguments, words):
    (tmp_path / "file").touch()
    text = cli(*SMALL * ("=gallery" not in arguments), *arguments.split(), ok=False).text
    assert words in text and "Traceback" not in text
    assert not list(tmp_path.rglob("*.png")) + list(tmp_path.rglob("*.json"))


def test_the_full_error_can_be_asked_for(tmp_path):
    assert "Traceback" in finish(
        spawn(tmp_path, "task=draw", env={"HYDRA_FULL_ERROR": "1"}), code=1
    )


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("-m channel=0,1,2", 3),
        ("channel=0,1,2", 3),
        ("channel=[0,1,1]", 2),
        ("layer=conv1,conv2 -m channel=range(0,4)", 8),
        ("layer=[conv1,fc] channel=all", 11),
        ("layer=conv[12]", 2),
        ("layer=all channel=0-1", 10),
        ("-m shard=0,1 shards=2 channel=all", 8),
    ],
)
def test_sweeps_load_once_and_fill_one_gallery(cli, tmp_path, arguments, count):
    text = cli(*SMALL, "steps=2", *arguments.split()).text
    assert len(records("outputs")) == count
    assert len(list(tmp_path.glob("outputs/*/*/run.json"))) == text.count("loaded Small") == 1
    assert os.listdir() == ["outputs"]


def test_a_sweep_goes_on_after_a_failed_job(cli):
    assert (
        "unknown precision"
        in cli(*SMALL[:3], "-m", "precision=int8,fp32", "steps=1", ok=False).text
    )
    assert len(records("outputs")) == 1


@pytest.mark.parametrize("layer", ["0.10", "7_1", "3"])
def test_layer_names_that_hydra_would_read_as_numbers(cli, layer):
    cli(f"model={NETS}:numbered", *SMALL[1:], f"layer={layer}", "steps=1", "out=2024_01")
    assert [(r["layer"], r["path"].parent.name) for r in records("2024_01")] == [(layer, layer)]


@pytest.mark.parametrize("layer", ["0.10", "7_1", "3"])
def test_layer_names_that_yaml_would_read_as_numbers(cli, tmp_path, layer):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/a.yaml").write_text(f"# @package _global_\nlayer: {layer}\n")
    cli("--config-dir", "mine", "+experiment=a", f"model={NETS}:numbered", *SMALL[1:], "steps=1")
    assert [record["layer"] for record in records("outputs")] == [layer]


def test_paths_that_hydra_could_not_parse(cli):
    name = "epoch=3-step=100, été ${x} 'b'.ckpt"
    torch.save(Small(classes=3).state_dict(), name)
    cli(
        f"model={NETS}:Small",
        "model_args.classes=3",
        f"weights={name}",
        SMALL[2],
        "steps=1",
        "out=my résultats",
    )
    assert len(records("my résultats")) == 1


def test_layers_are_listed(cli):
    lines = cli(*SMALL, "task=layers", "layer=block*").text.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == [
        "block.conv",
        "block.norm",
        "block.relu",
        "block",
    ]
    assert "7_1" in cli(f"model={NETS}:numbered", *SMALL[1:], ok=False).text
    assert not os.listdir()


def test_failed_and_dead_units_are_reported(cli):
    text = cli(
        f"model={NETS}:brittle", SMALL[2], "layer=out", "channel=all", "steps=30", ok=False
    ).text
    assert "1 unit failed" in text and "at step" in text
    assert [r["status"] for r in records("outputs")] == ["failed", "ok", "ok"]
    assert (
        "2 ok, 1 dead"
        in cli(f"model={NETS}:half_dead", SMALL[2], "layer=1", "channel=all", "steps=9").text
    )
    assert (
        "1 dead"
        in next(iter(records("outputs")[-1]["path"].parents[1].glob("index.html"))).read_text()
    )


def test_lenet_renders_every_layer(cli):
    torch.save({"state_dict": LeNet().state_dict()}, "lenet.pt")
    cli(f"model={NETS}:LeNet", "weights=lenet.pt", "layer=all", "channel=1", "steps=12")
    wanted = ["conv1", "conv2", "fc1", "fc2", "fc3"]
    assert [(r["layer"], r["status"]) for r in records("outputs")] == [(x, "ok") for x in wanted]


def test_m7_renders_every_layer_with_its_inverted_input_and_mean_image(cli):
    model, mean = M7(), np.random.default_rng(0).uniform(0, 50, (64, 64)).astype("float32")
    torch.save(model.state_dict(), "m7.pt")
    np.save("mean.npy", mean)
    inputs = ["input.shape=[1,64,64]", "input.range=[255,0]", "input.mean=mean.npy"]
    assert (
        "F.dropout"
        in cli(f"model={NETS}:M7", "weights=m7.pt", *inputs, "layer=all", "steps=8").text
    )
    found = {r["layer"]: r for r in records("outputs")}
    assert list(found) == ["conv1", "conv2", "conv3", "conv4", "conv5", "fc1", "fc2"]
    assert {r["status"] for r in found.values()} == {"ok"}
    ink = 255 - np.array(Image.open(found["conv2"]["path"].with_suffix(".png")), "float32") - mean
    wanted = model.conv2(F.max_pool2d(F.relu(model.conv1(torch.from_numpy(ink)[None])), 2))[
        0
    ].mean()
    assert found["conv2"]["activation"] == pytest.approx(wanted.item(), rel=1e-4)


OBJECTIVES = [
    "objective=neuron at=[2,3]",
    "objective=layer",
    "layer=fc channel=dog labels=labels.txt",
    "directions=d.npy channel=1 power=1",
    "objective=channel(conv2,1)-0.5*neuron(block,2)+direction(conv2,d.npy,1)",
    "objective=custom(conv2,nets.py:spread)",
    "variants=2",
    "towards=channel(conv2,2) frames=3",
    "minimize=true",
    "method.tv=0.1 method.l2=0.1 method.blur=0.1 method.noise=0.05 method.rate=0.1 animate=true",
    "--config-dir mine method=soft",
]
METHODS = [
    f"method={name} size=24" + " images=cat.png" * (methods.load(name).photo != "none")
    for name in methods.names()
]


@pytest.mark.parametrize("arguments", METHODS + OBJECTIVES)
@pytest.mark.lengthy
def test_every_method_and_objective_moves_its_score_and_names_its_command(
    cli, tmp_path, photos, arguments
):
    shutil.copy(NETS, "nets.py")
    shutil.copy(photos / "chelsea.png", "cat.png")
    np.save("d.npy", np.random.default_rng(0).normal(size=(2, 8)))
    (tmp_path / "labels.txt").write_text("cat\ndog\nhen\nfox\nowl\n")
    (tmp_path / "mine/method").mkdir(parents=True)
    (tmp_path / "mine/method/soft.yaml").write_text("steps: 64\nrate: 0.1\ntv: 0.2\n")
    cli("model=nets.py:Small", *SMALL[1:], "steps=24", "device=cpu", *arguments.split())
    found, sign = records("outputs"), -1 if "minimize" in arguments else 1
    assert found
    assert all(sign * (r["activation"] - r["baseline"]) > 0 and r["status"] == "ok" for r in found)

    cli(*shlex.split(found[0]["command"])[3:], "device=cpu", "out=again")
    assert [(r["path"].parts[1:], r["files"]) for r in records("again")] == [
        (r["path"].parts[1:], r["files"]) for r in found
    ]


@pytest.mark.lengthy
def test_the_example(cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    finish(spawn(tmp_path, python=["examples/handwriting.py"]))
    cli("--config-dir", "examples", "+experiment=handwriting", "steps=20")
    classes = [r for r in records("outputs") if r["layer"] == "fc"]
    assert len(records("outputs")) == 34
    assert [(r["label"], r["selectivity"]) for r in classes[:2]] == [("zero", 1), ("one", 1)]
