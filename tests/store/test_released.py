"""Results that a release stored open whole, and later commands leave them as they are.

`tests/stored/c05070c` and `108e7e1` have every kind of record that those releases write, and the
other folders were written by 9a2df39. They may be added to, and never edited.
"""

import json
import shutil

import pytest
import torch

import featviz as fv
from featviz.records.kinds import KINDS
from featviz.store import runs_in
from tests.conftest import ROOT, records

STORED = ROOT / "tests/stored"


@pytest.fixture(params=["format-1", "first-default", "c05070c", "108e7e1"])
def old(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "outputs")


def holds(value, stored):
    """Whether a record that was read has all that its file has."""
    if isinstance(stored, dict):
        return all(holds(value[key], x) for key, x in stored.items())
    if isinstance(stored, list):
        return len(value) == len(stored) and all(map(holds, value, stored))
    return value == stored


def test_every_kind_of_record_is_stored_here():
    tasks = {run.info.task for run in runs_in(STORED / "c05070c")}
    assert tasks == {"render", "exemplars", "gradients", "circuits", "describe", "compare", "atlas"}
    later = {run.info.task for run in runs_in(STORED / "108e7e1")} - tasks
    assert later == {"concepts", "triggers", "tuning", "evaluate", "audit"}
    assert tasks | later <= KINDS.keys()


@pytest.mark.parametrize("name", ["45214b8454", "208ba3d2c0"])  # of task=concepts, and of an audit
def test_a_stored_concept_is_still_the_same_unit(name, cli, tmp_path):
    old = shutil.copytree(STORED / "108e7e1", tmp_path / "outputs")
    shutil.copytree(STORED / "letters", "letters")
    keys = ["model=glyphs", "precision=fp32", f"objective=concept({name},0)"]
    stored = next(x for x in records(old, "pyramid-*") if f"concept({name},0)" in x["command"])
    cli(*keys, "steps=0", "seed=5")
    (new,) = [x for x in records(old) if "seed=5" in x["command"]]
    assert new["key"] == stored["key"]
    cli(*keys[:2], "task=evaluate", "images=letters/val", f"remove=concept({name},0)")


def test_every_record_opens_whole_and_reaches_its_page(old, cli):
    runs = {run.path: run for run in runs_in(old)}
    cli("task=gallery")
    for stored in records(old):
        folder = stored.pop("path").parent
        record = runs[folder.parent].record(stored["layer"], stored["key"])
        assert holds(record.to_json(), stored) and runs[folder.parent].intact(record)
        script = (folder.parent / "_pages" / f"{folder.name}.js").read_text()
        units = json.loads(script.removeprefix("featviz.add(").removesuffix(");\n"))["units"]
        assert stored["key"] in [unit["key"] for unit in units]


def test_every_picture_reads_back(old):
    drawn = [record for record in records(old) if "curve" in record and "row" not in record]
    fields = ("key", "layer", "title", "label", "status", "activation", "robustness", "curve")
    assert sorted(repr([getattr(r, x) for x in fields]) for r in fv.read_results(old)) == sorted(
        repr([record[name] for name in fields]) for record in drawn
    )


def test_a_picture_keeps_its_input_transparency_and_frames():
    neuron, channel = fv.read_results(STORED / "format-1/glyphs/pyramid-cc75686c1a")
    assert (channel.layer, channel.channel, channel.label) == ("fc2", 7, "7")
    assert neuron.key == "neuron-0dedf98f568e"
    assert torch.equal(channel.input, 1 - channel.image)
    results = fv.read_results(STORED / "format-1")
    assert sum(r.frames is not None and r.transparency is not None for r in results) == 1


def test_new_work_in_an_old_folder_loses_nothing_and_mixes_no_models(old, cli):
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    unit = ["model=glyphs", "layer=conv2", "channel=1"]
    cli(*unit, "steps=6", "size=24", "precision=fp32")
    cli(*unit, "steps=6", "size=24", "precision=fp32", "weights=none")
    cli(*unit, "task=exemplars", f"images={STORED / 'photos'}", "top=2")
    assert {path: path.read_bytes() for path in before} == before
    weights = {}
    for run in runs_in(old):
        assert weights.setdefault(run.info.subject, run.info.weights) == run.info.weights
