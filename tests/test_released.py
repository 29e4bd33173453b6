"""What a release promised: names, signatures, config keys, unit keys and stored results.

The figures and folders here were made by 9a2df39. They may be added to, and never edited.
"""

import inspect
import json
import shutil

import pytest
import torch
import yaml

import featviz as fv
from tests.conftest import ROOT, records
from tests.stored import calls

STORED = ROOT / "tests/stored"
API = json.loads((STORED / "api.json").read_bytes())


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "outputs")


@pytest.mark.parametrize("name", API["signatures"])
def test_a_released_call_means_the_same(name):
    thing = fv.Network.layers if name == "Network.layers" else getattr(fv, name)
    now = calls.parameters(thing)
    by_place = [p for p in API["signatures"][name] if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(by_place)] == by_place
    assert [p for p in API["signatures"][name] if p not in now] == []
    added = [p for p in now if p not in API["signatures"][name]]
    assert [p for p in added if p[2] == repr(inspect.Parameter.empty)] == []


def test_released_names_and_fields_remain(small, tmp_path):
    assert set(fv.__all__) >= set(API["names"])
    (found,) = fv.exemplars(small, fv.channel("conv1"), calls.PHOTOS)
    things = {
        "Summary": fv.survey(small, fv.channel("conv1"), tmp_path, steps=1),
        "Result": fv.read_results(tmp_path)[0],
        "Exemplars": found,
        "Exemplar": found.strongest[0],
        "Layer": small.layers()[0],
        "Network": small,
    }
    for kind, fields in API["fields"].items():
        assert [name for name in fields if not hasattr(things[kind], name)] == [], kind


def test_released_config_keys_keep_their_defaults(cli):
    config = yaml.safe_load(cli("--cfg", "job").text)
    assert {key: config[key] for key in API["config"]} == API["config"]


def test_every_released_method_setting_is_accepted(small):
    settings = API["method_settings"] | {"steps": 1, "rate": 0.1}
    assert fv.render(small, fv.channel("conv1"), settings)[0].steps == 1


def test_every_kind_of_unit_resumes_in_the_folder_of_its_release(old):
    before = {record["path"] for record in records(old)}
    redrawn = {name: summary.drawn for name, summary in calls.surveys(old) if summary.drawn}
    after = {record["path"] for record in records(old)}
    assert redrawn.pop("failed") == 1
    # A function's key comes from its bytecode, which changes with Python's version.
    assert redrawn.keys() <= {"custom"}
    assert [path for path in after - before if not path.name.startswith("custom-")] == []


def test_gradients_resume_in_the_folder_of_their_release(old, cli):
    stamps = {r["path"]: r["path"].stat().st_mtime_ns for r in records(old, "gradients-*")}
    cli(*calls.GRADIENTS)
    assert len(stamps) == 3
    assert {r["path"]: r["path"].stat().st_mtime_ns for r in records(old, "gradients-*")} == stamps


def test_the_first_default_still_draws_its_pictures_and_resumes_its_folder(tmp_path):
    out = shutil.copytree(STORED / "first-default", tmp_path / "outputs")
    (released,) = fv.read_results(out)
    net, unit = fv.load("glyphs", device="cpu", precision="fp32"), fv.channel("conv3", 7)
    assert fv.survey(net, unit, out, "pyramid_v1", steps=12).skipped == 1
    (again,) = fv.render(net, unit, "pyramid_v1", steps=12)
    assert (again.image - released.image).abs().mean() < 0.002


def test_units_keep_their_random_numbers(tmp_path):
    stored = {(r.layer, r.key): r for r in fv.read_results(STORED / "format-1/glyphs")}
    for _ in calls.surveys(tmp_path):
        pass
    drawn = fv.read_results(tmp_path / "glyphs")
    pairs = [(r, stored[r.layer, r.key]) for r in drawn if r.key.startswith(("variant", "frame"))]
    assert len(pairs) == 4
    for new, released in pairs:
        assert new.baseline == pytest.approx(released.baseline, rel=1e-3, abs=1e-4)


def test_results_of_format_1_open_whole(old, cli):
    neuron, channel = fv.read_results(old / "glyphs/pyramid-cc75686c1a")
    assert (channel.layer, channel.channel, channel.label) == ("fc2", 7, "7")
    assert neuron.key == "neuron-0dedf98f568e"
    assert torch.equal(channel.input, 1 - channel.image)
    assert channel.activation > channel.baseline

    results = fv.read_results(old)
    drawn = [r for r in records(old) if "curve" in r]
    assert len(results) == len(drawn) == 19
    fields = ("key", "layer", "title", "status", "activation", "baseline", "robustness", "curve")
    assert sorted(repr([getattr(r, name) for name in fields]) for r in results) == sorted(
        repr([record[name] for name in fields]) for record in drawn
    )
    assert sum(r.frames is not None and r.transparency is not None for r in results) == 1

    cli("task=gallery")
    assert "fc2/0007.png" in (old / "index.html").read_text()
    for record in records(old):
        layer = record["path"].parent
        assert record["key"] in (layer.parent / "_pages" / f"{layer.name}.js").read_text()
