import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import featviz as fv
from featviz.objectives.channels import select
from tests.nets import Made, draw, output_of, spread, wrap

VECTOR = torch.linspace(-1, 2, 8)
ONE, TWO = fv.channel("conv2", 1), fv.channel("conv2", 2)


def cosine_weighted(y):
    cosine = F.cosine_similarity(y, VECTOR[:, None, None], dim=0).clamp(min=0.1)
    return ((y * VECTOR[:, None, None]).sum(0) * cosine**2).mean()


OBJECTIVES = {
    "neuron": (fv.neuron("conv2", 1), lambda y: y[1, 4, 4]),
    "corner": (fv.neuron("conv2", 1, at=(1, 6)), lambda y: y[1, 1, 6]),
    "layer": (fv.layer("conv2"), lambda y: y.square().mean()),
    "direction": (fv.direction("conv2", VECTOR), lambda y: y.mean((1, 2)) @ VECTOR),
    "cosine": (fv.direction("conv2", VECTOR, power=2), cosine_weighted),
    "custom": (fv.custom("conv2", spread), lambda y: y[0].var()),
    "sum": (ONE + 2 * TWO, lambda y: y[1].mean() + 2 * y[2].mean()),
    "difference": (ONE - TWO, lambda y: y[1].mean() - y[2].mean()),
    "negative": (-ONE, lambda y: -y[1].mean()),
    "product": (ONE * fv.layer("conv2"), lambda y: y[1].mean() * y.square().mean()),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_records_and_raises_its_own_score(small, name):
    objective, formula = OBJECTIVES[name]
    (result,) = fv.render(small, objective, steps=30)
    wanted = formula(output_of(small.module, "conv2", result.input[None])[0]).item()
    assert result.baseline < result.activation == pytest.approx(wanted, abs=1e-5)


def test_no_objective_overwrites_another_and_each_resumes(small, tmp_path):
    def offset(amount):
        return fv.custom("conv2", lambda y: spread(y) + amount)

    every = [x for x, _ in OBJECTIVES.values()] + [ONE, offset(1), offset(2), fv.neuron("conv2", 2)]
    every += [fv.diverse(ONE, 2), fv.diverse(ONE, 2, weight=3), fv.interpolate(ONE, TWO, 3)]
    drawn = sum(fv.survey(small, x, tmp_path, steps=2).drawn for x in every)
    assert len({r.key for r in fv.read_results(tmp_path)}) == drawn == len(every) + 4
    assert sum(fv.survey(small, x, tmp_path, steps=2).drawn for x in [*every, offset(2)]) == 0


@pytest.mark.parametrize(
    ("objective", "key"),
    [
        (ONE, "0001"),
        (fv.neuron("conv2", 3, at=(2, 5)), "neuron-79c5eb69200d"),
        (fv.layer("conv1"), "layer-5aa4d3bc0aa1"),
        (ONE - 0.5 * fv.layer("conv1") * fv.channel("conv1", 2), "sum-a9988e160f3d"),
        (fv.diverse(ONE, 2), "variant-e3c7db304a96"),
        (fv.interpolate(ONE, TWO, 2), "frame-77be408fd739"),
    ],
)
def test_a_unit_has_its_released_key(small, objective, key):
    assert fv.render(small, objective, steps=0)[0].key == key


def test_minimizing(small):
    result = draw(small, "conv2", 1, minimize=True)
    assert result.status == "ok"
    assert result.activation < result.baseline


def test_a_one_hot_direction_is_its_channel(small):
    (result,) = fv.render(small, fv.direction("conv2", torch.eye(8)[3]), steps=6)
    channel = draw(small, "conv2", 3, steps=6)
    assert result.activation == pytest.approx(channel.activation, rel=1e-3)
    assert torch.allclose(result.image, channel.image, atol=1.01 / 255)


def test_diverse_pictures_are_further_apart_than_reseeded_ones(small):
    def likeness(results):
        maps = [output_of(small.module, "block", r.input[None])[0].flatten(1) for r in results]
        grams = [F.normalize((x @ x.T).flatten(), dim=0) for x in maps]
        return np.mean([float(a @ b) for a, b in itertools.combinations(grams, 2)])

    varied = fv.render(small, fv.diverse(fv.channel("block", 2), 3, weight=3), steps=60)
    reseeded = [draw(small, "block", 2, steps=60, seed=seed) for seed in range(3)]
    assert 1 - likeness(varied) > 3 * (1 - likeness(reseeded))
    assert all(r.status == "ok" for r in varied)


def test_an_interpolation_trades_one_unit_for_the_other(small):
    frames = fv.render(small, fv.interpolate(ONE, TWO, 4), steps=40)
    means = output_of(small.module, "conv2", torch.stack([r.input for r in frames])).mean((2, 3))
    assert ((means[:, 2] - means[:, 1]).diff() > 0).all()


def test_directions_load_from_files(small, tmp_path):
    vectors = torch.randn(3, 8)
    np.save(tmp_path / "d.npy", vectors.double().numpy())
    torch.save(vectors, tmp_path / "d.pt")
    save_file({"W_dec": vectors, "b": torch.zeros(3)}, tmp_path / "d.safetensors")
    sources = [vectors, *(f"{tmp_path}/d.{end}" for end in ("npy", "pt", "safetensors:W_dec"))]
    keys = [[r.key for r in fv.render(small, fv.direction("conv2", x), steps=0)] for x in sources]
    assert len(set(keys[0])) == 3
    assert keys == [keys[0]] * 4
    with pytest.raises(fv.FeatvizError, match=r"safetensors:W_dec"):
        fv.direction("conv2", tmp_path / "d.safetensors")


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (fv.direction("conv2", torch.ones(8, 3)), "transpose"),
        (fv.neuron("conv2", 0, at=(8, 0)), r"positions are \[8, 8\]"),
        (fv.custom("conv2", lambda y: y), "one score for each image"),
        (fv.custom("conv2", lambda y: y.detach().mean()), "no gradient"),
        (fv.custom("conv2", lambda y: y[:, 99]), "IndexError"),
        (fv.channel("conv2", [0, 1]) + fv.channel("fc", [0, 1, 2]), "2 units with 3"),
        ("conv2", "expected an objective"),
    ],
)
def test_bad_objectives_are_refused(small, objective, words):
    with pytest.raises(fv.FeatvizError, match=words):
        fv.render(small, objective)


def test_a_selection_past_the_limit_is_refused_before_its_first_unit():
    heads = {name: torch.nn.Linear(1, 600_000) for name in "ab"}
    net = wrap(Made(lambda m, x: m.a(x[:, 0, 0]) + m.b(x[:, 0, 0]), **heads), (1, 1, 1))
    with pytest.raises(fv.FeatvizError, match="limit of 1,000,000"):
        next(fv.channel(["a", "b"], "all").units(net))


LABELS = ["tench, Tinca tinca", "crane", "great white shark, white shark", "crane", "Tinca"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (3, [3]),
        ("1-3", [1, 2, 3]),
        ("0,3, 1-2", [0, 3, 1, 2]),
        ("[4,0]", [4, 0]),
        ("range(0,5,2)", [0, 2, 4]),
        (np.array([1, 2]), [1, 2]),
        ("all", [0, 1, 2, 3, 4]),
        ("WHITE_shark", [2]),
        ("tench, Tinca tinca", [0]),
        ("tinca,tench", [4, 0]),
    ],
)
def test_channel_selections(typed, meant):
    assert select(typed, 5, "fc", LABELS) == meant


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (5, "0-4"),
        (-1, "0-4"),
        ("0-99999999999999", "0-4"),
        ("3-1", "backwards"),
        ([], "nothing"),
        (1.5, "not a channel"),
        (True, "not a channel"),
        ("shark", "white shark"),
        ("crane", r"(?s)channel=1.*channel=3"),
    ],
)
def test_bad_channel_selections(typed, words):
    with pytest.raises(fv.FeatvizError, match=words):
        select(typed, 5, "fc", LABELS)
