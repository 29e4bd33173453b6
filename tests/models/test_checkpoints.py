"""Checkpoints with more in them than one network's weights, and fine-tunes."""

import argparse
import collections
import gzip
import json
import logging
import pathlib
import pickle
import re
import sys
import types

import numpy as np
import pytest
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import featviz as fv
from tests.conftest import SMALL, records
from tests.models.test_loading import load, prefixed, same
from tests.nets import Small


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def path(tmp_path, caplog):
    caplog.set_level(logging.INFO, "featviz")
    return tmp_path / "w.pt"


def test_several_networks_are_chosen_among_in_the_open(path, caplog):
    student, teacher = Small().state_dict(), Small().state_dict()
    torch.save(prefixed(student, "student.net.") | prefixed(teacher, "teacher.net."), path)
    with pytest.raises(fv.FeatvizError, match=r"weights_key=student.net\s+weights_key=teacher.net"):
        load(path)
    assert same(load(path, weights_key="teacher"), teacher)
    with pytest.raises(fv.FeatvizError, match=r"Choose from: student\.net, teacher\.net"):
        load(path, weights_key="ema")
    torch.save({"state_dict_ema": teacher, "state_dict": student}, path)
    assert same(load(path), student)
    assert "under 'state_dict'" in caplog.text
    assert same(load(path, weights_key="state_dict_ema"), teacher)


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: {"model": a, "best_model": b},
        lambda a, b: {"ema": a, "swa": b},
        lambda a, b: [a, b],
        lambda a, b: a | prefixed(b, "teacher."),
    ],
)
def test_each_answer_about_several_networks_loads_its_own(path, pack):
    states = Small().state_dict(), Small().state_dict()
    torch.save(pack(*states), path)
    with pytest.raises(fv.FeatvizError) as asked:
        load(path)
    keys = re.findall(r"weights_key=(\S+)", str(asked.value))
    assert sorted([same(load(path, weights_key=key), x) for x in states] for key in keys) == [
        [False, True],
        [True, False],
    ]


def test_several_whole_models_are_asked_about(path):
    torch.save({"student": Small(), "teacher": Small(classes=2)}, path)
    with pytest.raises(fv.FeatvizError, match="weights_key=teacher"):
        fv.load(path, trust_pickle=True, shape=(3, 16, 16))


def test_a_wrappers_mean_and_deviation_are_asked_about(path):
    outside = {"normalize.mean": torch.full((3, 1, 1), 0.5), "normalize.std": torch.tensor([0.25])}
    torch.save(prefixed(Small().state_dict(), "model.") | outside, path)
    with pytest.raises(fv.FeatvizError, match=r"input.mean=\[0.5,0.5,0.5\] input.std=\[0.25\]"):
        load(path)
    assert load(path, mean=0.5, std=0.25).facts["Input scale"].basis == "given"


def inside(state, wrapper):
    return {key.replace(".", f".{wrapper}.", 1): value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: [s, {"lr": 0.1}, 3],
        lambda s: {"folds": {0: s}},
        lambda s: {"optimized_model": s},
        lambda s: inside(s, "module"),
        lambda s: inside(s, "_fsdp_wrapped_module"),
    ],
)
def test_weights_are_found_in_lists_and_under_wrappers(path, pack):
    state = Small().state_dict()
    torch.save(pack(state), path)
    assert same(load(path), state)


def test_a_pruned_layer_gets_its_mask(path):
    model = Small()
    prune.l1_unstructured(model.conv1, "weight", 0.5)
    torch.save(model.state_dict(), path)
    assert torch.equal(load(path).module.conv1.weight, model.conv1.weight)


def test_a_plain_pickle_loads_when_it_is_trusted(path):
    state = Small().state_dict()
    path.write_bytes(pickle.dumps(state))
    assert same(load(path, trust_pickle=True), state)


@pytest.mark.parametrize(("kind", "words"), [("meta", "no numbers"), (torch.int8, "quantized")])
def test_weights_without_their_values_are_refused(path, kind, words):
    torch.save({key: value.to(kind) for key, value in Small().state_dict().items()}, path)
    with pytest.raises(fv.FeatvizError, match=words):
        load(path)


def test_a_folder_or_an_archive_is_named_as_such(path):
    path.write_bytes(gzip.compress(b"weights"))
    with pytest.raises(fv.FeatvizError, match="Unpack it"):
        load(path)
    with pytest.raises(fv.FeatvizError, match=r"Name one in it: w\.pt"):
        load(path.parent)


def test_the_part_is_chosen_by_the_models_shapes(path):
    own, wider = Small().state_dict(), Small(width=7).state_dict()
    torch.save(prefixed(wider, "a.") | prefixed(own, "b."), path)
    assert same(load(path), own)


@pytest.mark.parametrize(
    ("pack", "said"),
    [
        (lambda s: s | {"mask_values": [0, 1]}, "mask_values"),
        (lambda s: prefixed(s, "module.") | {"n_averaged": torch.tensor(3)}, "n_averaged"),
        (lambda s: s | {"criterion.weight": torch.ones(5)}, "criterion.weight"),
        (lambda s: s | {"discriminator.0.weight": torch.ones(5)}, "discriminator.0"),
        (lambda s: s | {"fc.weight_ema": torch.ones(5, 8)}, "fc.weight_ema"),
        (
            lambda s: prefixed(s, "net.") | {f"loss.{i}.w": torch.ones(2) for i in range(30)},
            "loss.0",
        ),
        (lambda s: {"model": s, "rng": np.random.get_state(), "names": np.array(["a"])}, "model"),
        (lambda s: {"model": s, "at": Reduces(pathlib.WindowsPath, ("runs",))}, "model"),
    ],
)
@pytest.mark.parametrize("trust_pickle", [False, True])
def test_what_lies_beside_the_weights_is_left_out(path, pack, said, trust_pickle):
    state = Small().state_dict()
    torch.save(pack(state), path)
    net = load(path, trust_pickle=trust_pickle)
    assert same(net, state) and said in net._repr_html_()


@pytest.mark.parametrize(
    "extra",
    [
        "conv3.weight",
        "block.second.weight",
        "bn1.weight",
        "gloss.weight",
        "ema.conv9.weight",
        "scale",
    ],
)
def test_trained_weights_are_left_out_only_when_that_is_said(cli, path, extra):
    state = Small().state_dict()
    torch.save(state | {extra: torch.ones(2 if "." in extra else ())}, path)
    keys = [SMALL[0], SMALL[2], f"weights={path}", "task=layers"]
    text = cli(*keys, ok=False).text
    assert f"Not in the model (1): {extra}" in text
    cli(*keys, text.split()[-1].strip('"'))
    assert same(load(path, weights_skip=extra), state)


@pytest.mark.parametrize("trust_pickle", [False, True])
def test_an_absent_trainer_package_is_not_needed(path, monkeypatch, trust_pickle):
    trainer, state = types.ModuleType("gone_trainer"), Small().state_dict()
    for name, base in (("Options", object), ("AttributeDict", dict), ("Net", nn.Sequential)):
        setattr(trainer, name, type(name, (base,), {"__module__": "gone_trainer"}))
    options = trainer.Options()
    options.rate = 0.1
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone_trainer", trainer)
        torch.save({"model": state, "a": options, "b": trainer.AttributeDict(x=1)}, path)
        torch.save(trainer.Net(), path.with_name("whole.pt"))
    assert same(load(path, trust_pickle=trust_pickle), state)
    with pytest.raises(fv.FeatvizError, match=r"(?i)install"):
        fv.load(path.with_name("whole.pt"), trust_pickle=trust_pickle)


def test_no_code_runs_and_the_callers_safe_globals_stay(path):
    marker = path.with_name("ran")
    torch.save({"model": Small().state_dict(), "x": Reduces(np.save, (str(marker), [1]))}, path)
    with torch.serialization.safe_globals([np.dtype, np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        load(path)
        assert set(torch.serialization.get_safe_globals()) == before
    torch.save({"x": Reduces(open, (str(marker), "w"))}, path)
    with pytest.raises(fv.FeatvizError, match="runs code"):
        load(path)
    assert [file.name for file in path.parent.iterdir()] == ["w.pt"]


def test_a_newer_pickle_protocol_is_named(path):
    state = Small().state_dict()
    torch.save(state, path, pickle_protocol=4)
    with pytest.raises(fv.FeatvizError, match="protocol 4"):
        load(path)
    assert same(load(path, trust_pickle=True), state)


def test_a_sharded_checkpoint(tmp_path):
    state, index = Small().state_dict(), tmp_path / "model.safetensors.index.json"
    places = {key: f"{number % 2}.safetensors" for number, key in enumerate(state)}
    index.write_text(json.dumps({"weight_map": places}))
    for name in ("0.safetensors", "1.safetensors"):
        with pytest.raises(fv.FeatvizError, match=f"needs the shard '{name}'"):
            load(index)
        save_file({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    assert same(load(index), state)


def test_a_fine_tune_draws_its_classes_at_the_first_try(cli, tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"state_dict": prefixed(state, "model."), "epoch": 9}, "best.ckpt")
    for name in ("fox", "cat", "dog", ".ipynb_checkpoints"):
        (tmp_path / "train" / name).mkdir(parents=True)
    said = cli(
        "model=timm:test_resnet", "weights=best.ckpt", "labels=train", "channel=all", "steps=2"
    ).text
    drawn = [(x["layer"], x["channel"], x["label"]) for x in records(tmp_path / "outputs")]
    assert drawn == [("fc", 0, "cat"), ("fc", 1, "dog"), ("fc", 2, "fox")]
    for line in (
        "num_classes=3",
        "weights: best.ckpt",
        "input shape: 3×160×160",
        "layer: fc (Linear)",
    ):
        assert line in said


def test_the_classes_of_ones_own_model_come_from_the_checkpoint_too(path):
    state = Small(classes=11).state_dict()
    torch.save(state, path)
    assert same(load(path), state)
    with pytest.raises(fv.FeatvizError, match="Misshapen"):
        load(path, model_args={"classes": 4})


@pytest.mark.parametrize("rescales", [True, False])
def test_a_googlenet_checkpoint_is_asked_about_its_input_transform(path, rescales):
    options = {"transform_input": rescales, "init_weights": False}
    tuned = torchvision.models.googlenet(num_classes=4, aux_logits=False, **options).eval()
    torch.save(tuned.state_dict(), path)
    with pytest.raises(fv.FeatvizError, match=f"transform_input={str(rescales).lower()}"):
        fv.load("torchvision:googlenet", weights=path, model_args={"init_weights": False})
    net, image = (
        fv.load("torchvision:googlenet", weights=path, model_args=options),
        torch.rand(1, 3, 64, 64),
    )
    assert torch.equal(net.module.cpu()(image), tuned(image))


class Settings(dict):
    pass


class History(list):
    pass


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_data_is_passed_over_in_one_reading(path, monkeypatch, is_zip):
    state, loads, real = Small().state_dict(), [], torch.load
    extras = [
        OmegaConf.create({"a": [0.1]}),
        collections.defaultdict(list, loss=[1.0]),
        np.zeros(0),
    ]
    extras += [torch.__version__, collections.deque([1.0, 2.0]), Settings(a=1), History([1, 2])]
    torch.save({"model": state, "extras": extras}, path, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setattr(
        torch, "load", lambda *x, **y: loads.append(y["weights_only"]) or real(*x, **y)
    )
    assert same(load(path), state)
    assert loads == [True]


def strided(width, stride=1, gate=None):
    return nn.Sequential(nn.Conv2d(3, width, 3, stride))


@pytest.mark.parametrize("holder", [dict, Settings, OmegaConf.create])
def test_lightnings_hyperparameters_are_used(path, holder):
    def loaded(recorded, **given):
        torch.save({"state_dict": strided(4).state_dict(), "hyper_parameters": recorded}, path)
        return fv.load(f"{__name__}:strided", weights=path, shape=(3, 8, 8), model_args=given)

    recorded = holder({"width": 4, "stride": 2, "lr": 0.1})
    assert loaded(recorded).module[0].stride == (2, 2)
    assert loaded(recorded, stride=3).module[0].stride == (3, 3)
    with pytest.raises(fv.FeatvizError, match=r"model_args\.gate=VALUE"):
        loaded({"width": 4, "gate": argparse.Namespace()})
