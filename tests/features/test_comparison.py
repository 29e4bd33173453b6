"""Comparing two networks whose differences were planted."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import featviz as fv
from tests.conftest import NETS, records
from tests.nets import Small, output_of, wrap


def test_shuffled_channels_are_matched_without_photos():
    net, other = fv.load("glyphs"), fv.load("glyphs")
    order, conv = torch.randperm(48), other.module.conv4
    conv.weight.data, conv.bias.data = conv.weight.data[order], conv.bias.data[order]
    found = fv.compare(net, other, "conv4")
    assert torch.equal(found.match, order.argsort())
    assert found.similarity.min() > 0.9999
    assert found.trained_apart


def test_planted_changes_rank_first_and_equal_a_brute_force_correlation():
    model, photos = Small(), torch.rand(20, 3, 16, 16) * torch.rand(20, 3, 1, 1)
    other = copy.deepcopy(model)
    other.conv2.weight.data[[2, 5]] += 0.1 * torch.randn(2, 6, 3, 3)
    other.fc.weight.data += 0.3 * torch.randn(5, 8)
    for images in (None, photos):
        change = fv.compare(wrap(model), wrap(other), "conv2", images).change
        assert set(change.topk(2).indices.tolist()) == {2, 5}
        assert change.sort().values[5] < 1e-6
    table = np.corrcoef(*(output_of(x, "fc", photos).T for x in (model, other)))[:5, 5:]
    found = fv.compare(wrap(model), wrap(other), "fc", photos)
    assert found.change.tolist() == pytest.approx(1 - table.diagonal(), abs=1e-4)
    assert found.match.tolist() == table.argmax(1).tolist()


def test_other_widths_and_sizes_have_matches_but_no_change():
    found = fv.compare(wrap(Small()), wrap(Small(width=9), (3, 24, 24)), "conv1")
    assert found.change is None
    assert found.match.shape == (6,)


def test_the_task_ranks_the_units_and_draws_the_most_changed(cli):
    state = Small().state_dict()
    torch.save(state, "old.pt")
    state["conv2.weight"][3] *= -1
    torch.save(state, "new.pt")
    model = f"model={NETS}:Small", "weights=new.pt", "input.shape=[3,16,16]"
    assert "against=" in cli(*model, "task=compare", ok=False).text
    arguments = *model, "task=compare", "against=old.pt", "steps=4", "top=1"
    assert "conv2: mean change 0.250, most in channel 3" in cli(*arguments).text
    (drawn,) = [x for x in records("outputs", "compare-*") if x["files"]]
    assert (drawn["layer"], drawn["channel"], drawn["paired"]) == ("conv2", 3, 3)
    assert Image.open(drawn["path"].with_suffix(".png")).size == (36, 16)
    assert len(records("outputs", "pyramid-*")) == 2
    assert "mean change 0.250" in (drawn["path"].parent.parent / "index.html").read_text()
    assert "stored 0 and" in cli(*arguments).text
    assert "conv1: nothing changed" in cli(*arguments, "layer=conv1", "channel=2").text
    assert sum(bool(x["files"]) for x in records("outputs", "compare-*")) == 1
    cli(*arguments, "layer=fc")  # none of its units was among the most changed of all layers
    assert [x["layer"] for x in records("outputs", "compare-*") if x["files"]].count("fc") == 1


def test_nan_and_dead_channels_get_no_false_figure():
    model = Small()
    model.conv2.weight.data[[0, 1]] = 0
    other = copy.deepcopy(model)
    found = fv.compare(wrap(model), wrap(other), "conv2")
    assert not found.change.any() and "nothing changed" in found.summary()
    assert found.match.tolist() == [-1, -1, *range(2, 8)]
    other.conv2.bias.data[4] = torch.nan
    found = fv.compare(wrap(model), wrap(other), "conv2")
    assert found.of_channel(4) is None and "1 not finite" in found.summary()


def test_both_models_see_the_same_pictures_or_none():
    gray, colour = (nn.Sequential(nn.Conv2d(bands, 4, 1)) for bands in (1, 3))
    gray[0].weight.data = colour[0].weight.data.sum(1, keepdim=True)
    assert fv.compare(wrap(colour), wrap(gray, (1, 16, 16)), "0").change.max() < 1e-6
    with pytest.raises(fv.FeatvizError, match="can't be shown the same pictures"):
        fv.compare(wrap(colour), wrap(nn.Sequential(nn.Conv2d(5, 4, 1)), (5, 16, 16)), "0")


def test_too_few_photos_and_too_many_channels_are_refused(small):
    with pytest.raises(fv.FeatvizError, match="2 photos can't tell"):
        fv.compare(small, wrap(Small()), "fc", torch.rand(2, 3, 16, 16))
    wide = wrap(nn.Sequential(nn.Conv2d(3, 12_000, 1)), (3, 2, 2))
    with pytest.raises(fv.FeatvizError, match="past the limit"):
        fv.compare(wide, wide, "0")
