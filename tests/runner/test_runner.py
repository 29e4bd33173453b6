"""Resuming, sharding, launching, and the stored format."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image

import featviz as fv
from tests.conftest import LAUNCHERS, ROOT, SMALL, finish, records, spawn
from tests.forks import Fork
from tests.gallery.test_privacy import MARK, MODEL, STORE, assert_unmarked, far, marked  # noqa: F401
from tests.nets import Small, wrap

ALL = fv.channel("all", "all")
SWEEP = [*SMALL, "layer=all", "channel=all", "steps=4", "batch_size=2", "device=cpu"]


def stamps(out):
    return {r["path"]: r["path"].stat().st_mtime_ns for r in records(out)}


def pictures(out):
    return {
        r["path"].relative_to(out): np.array(Image.open(r["path"].with_suffix(".png")), int)
        for r in records(out)
    }


def assert_same_pictures(out, reference):
    own, wanted = pictures(out), pictures(reference)
    assert own.keys() == wanted.keys()
    assert max(np.abs(own[key] - wanted[key]).max() for key in own) <= 2


def wait_for_more(out, count, process):
    while len(list(out.glob("*/*/*/*.json"))) <= count and process.poll() is None:
        time.sleep(0.02)


@pytest.mark.lengthy
def test_a_sweep_survives_kills_at_random_moments(cli, tmp_path):
    out, chance, done = tmp_path / "outputs", random.Random(0), {}
    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process = Fork(tmp_path, *SWEEP, "model_args.classes=120")
        wait_for_more(out, len(done), process)
        time.sleep(chance.uniform(0, 0.1))
        process.send_signal(stop)
        text = finish(process, -stop if stop == signal.SIGKILL else 128 + stop)
        assert stop == signal.SIGKILL or ("same command" in text and "Traceback" not in text)
        assert stamps(out).items() >= done.items()
        done = stamps(out)
    assert f"{len(done)} done" in cli(*SWEEP, "model_args.classes=120").text
    assert stamps(out).items() >= done.items()
    cli(*SWEEP, "model_args.classes=120", "out=unbroken")
    assert_same_pictures(out, tmp_path / "unbroken")


def test_damaged_missing_and_failed_units_are_redone(small, tmp_path):
    objective = fv.channel("conv2", "all")
    folder = fv.survey(small, objective, tmp_path, steps=2).folder / "conv2"
    (folder / "0000.json").write_text('{"layer": "conv')
    (folder / "0001.png").write_bytes((folder / "0001.png").read_bytes()[:-20])
    (folder / "0002.png").unlink()
    (folder / "0003.json").write_text(
        (folder / "0003.json").read_text().replace('"ok"', '"failed"')
    )
    (folder / "0004.json").write_text("[]")
    (folder.parent / "run.json").write_text("")
    assert fv.survey(small, objective, tmp_path, steps=2).drawn == 5
    assert fv.survey(small, objective, tmp_path, steps=2, batch_size=3).drawn == 0
    assert fv.survey(small, objective, tmp_path, steps=2, redo=True).drawn == 8
    assert len(fv.read_results(tmp_path)) == 8


def test_a_full_disk_loses_nothing(small, tmp_path, monkeypatch):
    fv.survey(small, fv.channel("conv2", "0-3"), tmp_path, steps=2)
    before, calls = pictures(tmp_path), []

    def full(descriptor):
        calls.append(descriptor)
        if len(calls) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(fv.FeatvizError, match="No space left"):
        patch.setattr(os, "fsync", full)
        fv.survey(small, fv.channel("conv2", "all"), tmp_path, steps=2, redo=True)
    assert pictures(tmp_path).keys() == before.keys()
    assert not list(tmp_path.glob("*/*/.scratch/*"))
    assert fv.survey(small, fv.channel("conv2", "all"), tmp_path, steps=2).skipped == 4


def test_whatever_changes_a_picture_changes_the_folder(tmp_path):
    model = Small()

    def folder(net=None, **options):
        return fv.survey(
            net or wrap(model), fv.channel("conv2"), tmp_path, **{"steps": 1} | options
        ).folder

    first = folder()
    assert folder(batch_size=1, size=16) == first
    assert folder(minimize=False, stages=3, blur=0) == first
    others = [folder(seed=1), folder(steps=2), folder(size=12), folder(tv=1), folder(minimize=True)]
    others += [folder(wrap(model, mean=0.5)), folder(wrap(model, precision="auto"))]
    model.fc.bias.data += 1
    assert len({first, *others, folder()}) == 9


def test_retrained_weights_under_the_same_name_are_drawn_again(cli):
    for _ in range(2):
        torch.save(Small().state_dict(), "best.pt")
        assert "0 done" in cli(SMALL[0], SMALL[2], "weights=best.pt", "steps=1").text


def test_shards_never_overlap_even_when_some_units_are_done(small, tmp_path):
    fv.survey(small, fv.channel("conv1", [0, 1]), tmp_path, steps=1)
    parts = [fv.survey(small, ALL, tmp_path, steps=1, shard=shard, shards=3) for shard in range(3)]
    assert [part.drawn + part.skipped for part in parts] == [11, 10, 10]
    assert sum(part.drawn for part in parts) == len(records(tmp_path)) - 2 == 29


def test_a_dry_run_only_prints_the_plan(cli):
    assert "31 units in 5 layers, 0 done" in cli(*SWEEP, "dry_run=true").text
    assert not os.listdir()


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.lengthy
def test_a_launcher_fills_one_gallery_as_one_process_does_and_with_nothing_private(
    cli,
    marked,  # noqa: F811
    far,  # noqa: F811
    tmp_path,
    launcher,
):
    keys = marked(f"{MODEL} {STORE} layer=all channel=all steps=2 batch_size=2 device=cpu")
    out = far / f"gallery_{MARK}"
    cli(*keys)
    alone = out.rename(tmp_path / "alone")
    # A Fork would wait five minutes for joblib's idle workers before it ends.
    finish(spawn(os.getcwd(), *keys, "shard=range(0,2)", "shards=2", *launcher.split()))
    assert_same_pictures(out, alone)
    assert_unmarked(out)
    pages = [[path.read_bytes() for path in sorted(x.rglob("*.html"))] for x in (out, alone)]
    assert pages[0] == pages[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_from_any_folder(tmp_path, source):
    python, package = tmp_path / "env/bin/python", f"git+file://{ROOT}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    if source == "wheel":
        subprocess.run(
            [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
        package = next(tmp_path.glob("featviz-*.whl"))
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", package], check=True)
    subprocess.run(
        [python.with_name("featviz"), "layer=conv2", "channel=0"], cwd=tmp_path, check=True
    )
    subprocess.run([python, "-m", "featviz", "model=glyphs"], cwd=tmp_path, check=True)
    assert [r["status"] for r in records(tmp_path / "outputs")] == ["ok", "ok"]
    shutil.rmtree(tmp_path / "env")


@pytest.mark.slow
def test_the_main_job_runs_on_the_lowest_versions_that_are_allowed(tmp_path):
    python = tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    needed = [Requirement(text) for text in metadata.requires("featviz")]
    lowest = [
        f"{x.name}=={bound.version}"
        for x in needed
        for bound in x.specifier
        if x.marker is None and bound.operator == ">="
    ]
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-compile", ROOT, *lowest], check=True
    )
    command = [python, "-m", "featviz", "layer=conv2", "channel=0"]
    ran = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "warn" not in ran.stderr.lower()
    assert [r["status"] for r in records(tmp_path / "outputs")] == ["ok"]
    shutil.rmtree(tmp_path / "env")
