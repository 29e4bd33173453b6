"""A concept is accepted by the model that it was found in, and by no other."""

import shutil
from pathlib import Path

import pytest
import torch

import featviz as fv
from tests.conftest import records
from tests.nets import Small
from tests.runner.test_every_task import CHANGES, MODEL, inputs, pytestmark  # noqa: F401

FIND = f"{MODEL} task=concepts layer=conv2 images=photos count=2 steps=1".split()


def test_a_stored_concept_is_refused_once_the_model_computes_otherwise(cli, inputs, tmp_path):  # noqa: F811
    def remove(*more, ok=True):
        return cli(*MODEL.split(), "layer=out", "dry_run=true", f"remove={text}", *more, ok=ok).text

    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    cli(*FIND)
    text = next(x for x in records("outputs") if x["kind"] == "concepts")["concepts"][0]["text"]
    assert "removed: concept" in remove()
    cli(*MODEL.split(), f"objective={text}", "remove=channel(conv1,0)", "dry_run=true")
    assert "another input.range" in remove("input.range=[0,255]", ok=False)
    CHANGES["model"]()
    assert "other activations" in remove(ok=False)

    Path("tweak.json").unlink()
    shutil.rmtree(next(Path("outputs").glob("*/_readings")))
    assert "removed: concept" in remove()
    assert "another input.range" in remove("input.range=[0,255]", ok=False)


def test_a_concept_in_memory_is_held_to_the_same():
    module = Small()
    net = fv.Network(module, shape=(3, 16, 16))
    concept = fv.concepts(net, torch.rand(8, 3, 16, 16), count=2)[0]
    fv.remove(fv.Network(module, shape=(3, 16, 16)), concept)
    with pytest.raises(fv.FeatvizError, match=r"another input\.range"):
        fv.remove(fv.Network(module, shape=(3, 16, 16), range=(0, 255)), concept)
