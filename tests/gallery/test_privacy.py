"""A gallery can be published: nothing of the user's computer or environment is in it."""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import featviz as fv
from featviz.cli.settings import TASKS
from featviz.images.pictures import to_image
from featviz.records.privacy import publishable
from tests.conftest import ROOT, SMALL, records
from tests.models.test_hubs import save
from tests.nets import Small, save_describer, stickered

MARK = "zq7marked"
NET = """
from tests.nets import Small

def Net(gate="relu", **others):
    return Small()

def forward(model, inputs):
    return model(inputs)

def spread(activations):
    return activations[:, 0].var((1, 2))

calls = []

def brittle(model, inputs):
    calls.append(1)
    if len(calls) > 40 and inputs.requires_grad:
        raise OSError(f"can't open {__file__} with zq7" + "marked-argument")
    return model(inputs)
"""
# {far} is an absolute path outside the working folder, and {near} a relative one.
MODEL = """model={far}/net_{mark}.py:Net weights={near}/{mark}.pt labels={far}/{mark}.txt
forward={far}/net_{mark}.py:forward input.shape=[3,16,16] input.mean={near}/mean_{mark}.npy
model_args.key={mark}-argument model_args.token=${{oc.env:SECRET}} model_args.gate=relu
model_args.pin=${{oc.decode:${{oc.env:PIN}}}} model_args.files=[{far}/{mark}.txt,{near}/absent]
model_args.more={{url:'https://example.org/{mark}'}}"""
STORE = "out={far}/gallery_{mark} name=${{oc.env:SECRET}}"
PHOTOS, RUN = "images={far}/photos_{mark}", f"{MODEL} {STORE} layer=conv2"
BOTH = "weights=[{near}/{mark}.pt,{far}/other_{mark}.pt]"
CLASSES = "images={far}/classes_{mark}"
COMMANDS = {
    "render": [
        f"{RUN} steps=1 method=lifelike {PHOTOS}",
        f"{RUN} steps=1 method=dream images=${{{{oc.env:FOLDER}}}}",
        f"{RUN} steps=1 directions=~/{{mark}}.npy",
        f"{RUN} steps=1 sae={{far}}/sae_{{mark}}.pt k=0",
        f"{RUN} steps=1 towards=custom(conv2,{{near}}/net_{{mark}}.py:spread) frames=2",
        f"{MODEL} {STORE} steps=1 objective=direction(conv2,{{far}}/{{mark}}.npy)-channel(conv2,1)",
        f"{STORE} model=hf:{{far}}/vit_{{mark}} layer=output steps=1",
        f"{STORE} model=timm:local-dir:{{far}}/timm_{{mark}} layer=fc steps=1",
        f"-m {RUN} steps=1 seed=0,1",
        f"{RUN} steps=1 method=mei mask={{far}}/mask_{{mark}}.npy",
        f"{RUN} steps=1 channel=1 remove=channel(conv1,0)+direction(conv2,{{far}}/{{mark}}.npy)",
    ],
    "layers": [MODEL],
    "gradients": [f"{RUN} {PHOTOS} channel=0"],
    "exemplars": [
        f"{RUN} {PHOTOS}",
        f"{RUN} images=linked",
        f"{RUN} images=${{{{oc.env:INSIDE}}}}",
    ],
    "circuits": [f"{RUN} steps=1 {PHOTOS}"],
    "compare": [f"{RUN} steps=1 top=1 against={{far}}/other_{{mark}}.pt {PHOTOS}"],
    "atlas": [f"{RUN} steps=1 grid=2 {PHOTOS}"],
    "concepts": [
        f"{RUN} steps=1 count=2 {PHOTOS}",
        f"{RUN} steps=1 box=[0,0,0.5,0.5] photo={{far}}/photos_{{mark}}/coins.png {PHOTOS}",
    ],
    "triggers": [f"{MODEL} {STORE} steps=1 channel=hen,fox {CLASSES}"],
    "describe": [f"{STORE} words={{near}}/{{mark}}.txt describer={{far}}/clip_{{mark}} channel=0"],
    "tuning": [f"{RUN} steps=1".replace("weights={near}/{mark}.pt", BOTH)],
    "evaluate": [f"{MODEL} {STORE} {CLASSES} validation={{near}}/classes_{{mark}}"],
    "audit": [f"{MODEL} {STORE} {CLASSES} count=1 steps=1"],
    "report": ["out={far}/gallery_{mark}"],
    "gallery": ["out={far}/gallery_{mark} sheet=true"],
}

pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def far(tmp_path_factory, photos):
    """A folder of the user's files, with the mark in each name."""
    import timm

    folder = tmp_path_factory.mktemp("home") / f"clients_{MARK}"
    shutil.copytree(photos, folder / f"photos_{MARK}")
    (folder / f"photos_{MARK}/salaries_{MARK}.xlsx").write_text("no photo")
    for index, (picture, label) in enumerate(stickered(24, (0.5, 0))):
        own = folder / f"classes_{MARK}" / ("cat", "dog")[label]
        own.mkdir(parents=True, exist_ok=True)
        to_image(picture).save(own / f"{index}.png")
    (folder / f"net_{MARK}.py").write_text(NET)
    (folder / f"{MARK}.txt").write_text("cat\ndog\nhen\nfox\nowl")
    for name in (MARK, f"other_{MARK}"):
        state = Small().state_dict()
        state["fc.bias"][0] += 1  # so that there are photos which it doesn't take for hens or foxes
        torch.save(state, folder / f"{name}.pt")
    np.save(folder / f"{MARK}.npy", np.ones((1, 8)))
    np.save(folder / f"mean_{MARK}.npy", np.zeros((16, 16)))
    np.save(folder / f"mask_{MARK}.npy", np.ones((16, 16)))
    sae = {"weight": torch.eye(8), "bias": torch.full((8,), 9.0)}
    sae = {f"encoder.final_block.0.{k}": x for k, x in sae.items()} | {
        "dictionary._weights": torch.eye(8)
    }
    torch.save(sae, folder / f"sae_{MARK}.pt")
    save(folder / f"vit_{MARK}")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder / f"timm_{MARK}")
    save_describer(folder / f"clip_{MARK}")
    return folder


@pytest.fixture
def marked(far, cli, tmp_path, monkeypatch):
    """Gives a command's words. The working folder and the environment are marked too."""
    here = tmp_path / f"work_{MARK}"
    shutil.copytree(far / f"photos_{MARK}", here / f"inside_{MARK}")
    (here / "linked").symlink_to(far / f"photos_{MARK}")
    monkeypatch.chdir(here)
    values = {"SECRET": f"{MARK}-key", "PIN": "918273645", "FOLDER": far / f"photos_{MARK}"}
    for name, value in (values | {"INSIDE": f"inside_{MARK}", "HOME": far}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    shutil.rmtree(far / f"gallery_{MARK}", ignore_errors=True)
    return lambda text: text.format(far=far, near=os.path.relpath(far), mark=MARK).split()


def assert_unmarked(out):
    files = {path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert any(b"python -m featviz" in content for content in files.values())
    for mark in (MARK, "918273645", out.parents[1].name, out.parents[2].name):
        assert [path for path, x in files.items() if mark in str(path) or mark.encode() in x] == []


@pytest.mark.filterwarnings("ignore::featviz.errors.FeatvizWarning")
@pytest.mark.parametrize("task", TASKS)
def test_no_task_writes_anything_private(cli, marked, far, task):
    cli(*marked(f"{RUN} steps=1"))
    for command in COMMANDS[task]:
        cli(f"task={task}", *marked(command))
    assert_unmarked(far / f"gallery_{MARK}")


def test_an_exception_of_the_model_is_told_in_full_only_on_the_console(cli, marked, far):
    words = [x.replace(":forward", ":brittle") for x in marked(f"{RUN} steps=80")]
    assert MARK in cli(*words, ok=False).text.partition("failed:")[2]
    (record,) = records(far / f"gallery_{MARK}")
    assert "raised OSError: can't open" in record["reason"]
    assert_unmarked(far / f"gallery_{MARK}")


def test_a_command_keeps_what_is_harmless_and_runs_once_it_is_filled_in(cli, monkeypatch):
    Path("net.py").write_text(NET)
    Path("a b.txt").touch()
    monkeypatch.setenv("SECRET", MARK)
    arguments = ["gate=relu", "n=3", "key=hidden", "token=${oc.env:SECRET}", "files=[a b.txt,/etc]"]
    cli("model=net.py:Net", *SMALL[1:], "steps=1", *(f"model_args.{x}" for x in arguments))
    words = shlex.split(records("outputs")[0]["command"])[3:]
    assert [x.removeprefix("model_args.") for x in words if "model_args" in x] == [
        "gate=relu",
        "n=3",
        "key=FILL_IN",
        "token=${oc.env:SECRET}",
        "files=['a b.txt',/PATH/TO/files]",
    ]
    assert "Replace FILL_IN" in cli(*words, ok=False).text
    filled = [x.replace("FILL_IN", "hidden").replace("/PATH/TO/files", "/etc") for x in words]
    assert "1 done" in cli(*filled).text


def test_a_working_folder_above_the_homes_hides_nothing_less(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path.anchor)
    assert publishable("images", tmp_path) == "/PATH/TO/images"


@pytest.mark.parametrize(
    "task",
    ["task=exemplars channel=0", "task=atlas grid=2 steps=1", "task=concepts count=2 steps=1"],
)
def test_deleted_photos_leave_the_gallery(cli, photos, task):
    def thumbnails():
        return {
            file.name: np.array(Image.open(file)) for file in Path().glob("outputs/*/*/_photos/*")
        }

    shutil.copytree(photos, "photos")
    Image.new("RGB", (16, 16), "red").save("photos/red.png")
    keys = [*SMALL, *task.split(), "images=photos"]
    cli(*keys, "layer=conv1,conv2")
    is_red = [np.abs(x - np.array([255, 0, 0])).max() < 9 for x in thumbnails().values()]
    assert any(is_red)
    stored = {x["path"] for x in records("outputs")}
    os.remove("photos/red.png")
    cli(*keys, "layer=conv2")
    assert all(np.abs(x - np.array([255, 0, 0])).max() > 9 for x in thumbnails().values())
    assert not any(
        b"red.png" in x.read_bytes() for x in Path("outputs").rglob("*.*") if x.is_file()
    )
    assert {x["path"] for x in records("outputs")} >= stored
    texts = "".join(x["path"].read_text() for x in records("outputs"))
    assert set() < set(re.findall(r'"thumbnail": "(.*)"', texts)) <= thumbnails().keys()


def test_a_scan_that_is_stopped_keeps_no_name_of_another_file(small, far, tmp_path, monkeypatch):
    monkeypatch.setattr("featviz.features.exemplars.task.add_thumbnails", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), pytest.warns(fv.FeatvizWarning, match=MARK):
        fv.exemplars(small, fv.channel("conv2"), far / f"photos_{MARK}", out=tmp_path)
    (checkpoint,) = tmp_path.rglob(".scan-*")
    assert MARK.encode() not in checkpoint.read_bytes()
