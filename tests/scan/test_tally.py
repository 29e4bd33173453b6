"""Every figure of a scan equals a brute-force pass, however the photos are batched."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import featviz as fv
from featviz.objectives import Unit
from featviz.objectives.terms import Channel
from featviz.scan.evidence_tally import EvidenceTally
from featviz.scan.photo_scan import Batch
from tests.nets import Made, Small, colours, output_of, wrap

# Few values, so that ties are common.
VALUES = st.integers(-4, 4).map(float) | st.sampled_from([0.5, 1e6, math.nan, math.inf, -math.inf])


def assert_binned(found, values):
    bins = found.histogram
    edges = bins.start + bins.width * np.arange(len(bins.counts) + 1)
    assert edges[0] <= values.min() and values.max() < edges[-1]
    assert bins.counts == np.histogram(values, edges)[0].tolist()
    assert len(bins.counts) >= 16 or np.ptp(values) < 1e-4 * max(abs(values).max(), 1e-30)
    assert sum(band.count for band in found.bands) == len(values)
    for band in found.bands:
        assert band.count == ((values >= band.low) & (values < band.high)).sum()
        assert bool(band.photos) == bool(band.count)
        assert all(band.low <= photo.activation < band.high for photo in band.photos)


@given(
    st.lists(st.lists(VALUES, min_size=1, max_size=6), min_size=1, max_size=8), st.integers(1, 9)
)
def test_any_batching_gives_the_ends_the_moments_and_the_histogram(batches, keep):
    tally, states, values = EvidenceTally([Unit.of(Channel("layer", 1))], keep, False), {}, []
    for batch in batches:
        activations = {"layer": torch.tensor([[0.0, value] for value in batch])}
        indices = range(len(values), len(values) + len(batch))
        states = tally.reduced(
            states, [tally.read(Batch(None, indices, [-1] * len(batch), activations))]
        )
        values += batch
    (found,) = tally.results(states, SimpleNamespace(name=str))
    finite = [index for index, value in enumerate(values) if math.isfinite(value)]
    assert [x.index for x in found.strongest] == sorted(finite, key=lambda i: -values[i])[:keep]
    assert [x.index for x in found.weakest] == sorted(finite, key=lambda i: values[i])[:keep]
    kept = np.array(values)[finite]
    wanted = (len(kept), kept.mean(), kept.std(), (kept > 0).mean()) if finite else (0, *[None] * 3)
    assert (found.count, found.mean, found.std, found.firing_rate) == pytest.approx(
        wanted, abs=1e-6
    )
    if finite:
        assert_binned(found, kept)
        assert all(photo.activation == values[photo.index] for photo in found.photos)


def test_rates_histograms_and_correlations_of_a_network():
    model, pictures = Small(), torch.rand(300, 3, 16, 16) * torch.rand(300, 3, 1, 1)
    model.conv2.weight.data[5], model.conv2.bias.data[5] = 2 * model.conv2.weight.data[2], -50
    maps = output_of(model, "conv2", pictures)
    means = maps.mean((2, 3)).double()
    table = np.corrcoef(means.T)
    results = fv.exemplars(wrap(model), fv.channel("conv2", [5, 0, 2]), pictures, batch_size=7)
    for found in results:
        own = found.channel
        assert found.firing_rate == pytest.approx((maps[:, own].amax((1, 2)) > 0).double().mean())
        assert np.abs(np.array(found.histogram.counts).sum()) == 300
        others = [channel for channel in np.argsort(-table[own]) if channel != own]
        assert [channel for channel, _ in found.similar] == others
        assert [value for _, value in found.similar] == pytest.approx(table[own, others], abs=1e-4)
    assert_binned(results[1], means[:, 0].numpy())
    assert (results[0].firing_rate, results[0].duplicate) == (0, True)


def test_every_objective_gets_its_photos(small):
    pictures, vectors = torch.rand(20, 3, 16, 16), torch.randn(2, 8)
    maps, early = (output_of(small.module, x, pictures) for x in ("conv2", "conv1"))
    dots = torch.einsum("bchw,c->bhw", maps, vectors[1])
    cosines = (dots / maps.norm(dim=1) / vectors[1].norm()).clamp(min=0.1)
    for objective, scores in (
        (fv.direction("conv2", vectors, power=2, rows=1), (dots * cosines**2).mean((1, 2))),
        (fv.neuron("conv2", 3, at=(1, 2)), maps[:, 3, 1, 2]),
        (fv.layer("conv2"), maps.square().mean((1, 2, 3))),
        (fv.custom("conv2", lambda x: x.amax((1, 2, 3))), maps.amax((1, 2, 3))),
        (
            fv.channel("conv2", 1) - 2 * fv.channel("conv1", 0),
            maps[:, 1].mean((1, 2)) - 2 * early[:, 0].mean((1, 2)),
        ),
    ):
        (found,) = fv.exemplars(small, objective, pictures, top=4)
        assert [x.index for x in found.strongest] == scores.topk(4).indices.tolist()
        assert found.mean == pytest.approx(scores.mean().item(), abs=1e-5)


def test_the_box_holds_what_drives_the_unit():
    pictures = torch.zeros(2, 3, 56, 112)
    pictures[1, 0, 40:48, 16:32] = 1
    (found,) = fv.exemplars(wrap(nn.Sequential(colours()), (3, 56, 112)), fv.channel("0"), pictures)
    top, left, bottom, right = found.strongest[0].box
    assert top <= 40 / 56 + 1e-4 and bottom + 1e-4 >= 48 / 56 and bottom - top < 0.25
    assert left <= 16 / 112 + 1e-4 and right + 1e-4 >= 32 / 112 and right - left < 0.25


def test_queries_get_no_box_but_patches_do():
    def run(self, x):
        tokens = self.tokens(self.patches(x).flatten(2).mT)
        return self.queries(self.mix.weight @ tokens)

    parts = {"patches": nn.Conv2d(3, 6, 4, 4), "mix": nn.Linear(16, 16)}
    net = wrap(Made(run, **parts, tokens=nn.Identity(), queries=nn.Identity()))
    tokens, queries = fv.exemplars(net, fv.channel(["tokens", "queries"]), torch.rand(4, 3, 16, 16))
    assert tokens.strongest[0].box is not None
    assert (queries.strongest[0].box, queries.strongest[0].at) == (None, None)


def test_the_classes_it_fires_on(tmp_path):
    for name, shades in (("red", ["#f00", "#c00"]), ("blue", ["#00f"]), ("gray", ["#888"])):
        (tmp_path / name).mkdir()
        for shade in shades:
            Image.new("RGB", (16, 16), shade).save(tmp_path / name / f"{shade}.png")
    (found,) = fv.exemplars(wrap(nn.Sequential(colours())), fv.channel("0", 0), tmp_path)
    assert [name for name, _ in found.classes] == ["red", "gray", "blue"]
    assert [mean for _, mean in found.classes] == pytest.approx([0.9, 0, -0.5], abs=1e-5)


def test_a_dataset_keeps_its_labels():
    class Shades(list):
        classes = ("dark", "red")

    items = Shades(
        (torch.tensor([x / 4, 0, 0]).view(3, 1, 1).expand(3, 16, 16), x // 2) for x in range(4)
    )
    (found,) = fv.exemplars(wrap(nn.Sequential(colours())), fv.channel("0", 0), items)
    assert [x.label for x in found.strongest] == ["red", "red", "dark", "dark"]
    assert (found.classes, found.class_sizes) == ([("red", 0.625), ("dark", 0.125)], [2, 2])
