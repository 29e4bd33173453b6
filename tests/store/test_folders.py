"""What a results folder holds, and what featviz leaves alone in it."""

import errno
import fcntl
import json
import random
import shutil

import pytest
import torch
from PIL import Image

import featviz as fv
from featviz.store import Run
from featviz.store.files import escape, folder_names
from tests.conftest import SMALL, records
from tests.nets import Small, Tokens, brittle, wrap


def test_results_load_back_from_a_moved_folder(tmp_path):
    net = wrap(Small(), range=(255, 0), mean=torch.rand(3, 16, 16), std=50)
    options = {"method": "maco_light", "size": 20, "steps": 4, "animate": True}
    (drawn,) = fv.render(net, fv.channel("fc", 2), **options)
    fv.survey(net, fv.channel("fc", 2), tmp_path / "a", **options)
    shutil.move(tmp_path / "a", tmp_path / "b")
    (stored,) = fv.read_results(tmp_path / "b", "fc")
    assert repr(stored) == repr(drawn)
    assert torch.equal(stored.image, drawn.image) and torch.equal(stored.input, drawn.input)
    assert torch.allclose(stored.transparency, drawn.transparency, atol=1 / 255)
    assert (stored.curve, stored.frames.shape) == (drawn.curve, drawn.frames.shape)


def test_numbers_that_are_not_finite_are_null(tmp_path):
    fv.survey(wrap(brittle()), fv.channel("out"), tmp_path, steps=30)
    text = records(tmp_path)[0]["path"].read_text()
    assert None in json.loads(text, parse_constant=pytest.fail)["curve"]


def test_a_newer_format_is_refused(small, tmp_path, cli):
    file = fv.survey(small, fv.channel("fc"), "outputs", steps=1).folder / "run.json"
    file.write_text(json.dumps({"format": 2}))
    assert "format version 2" in cli("task=gallery", ok=False).text
    with pytest.raises(fv.FeatvizError, match="Upgrade"):
        fv.read_results("outputs")
    with pytest.raises(fv.FeatvizError, match="Upgrade"):
        fv.survey(small, fv.channel("fc"), "outputs", steps=1)


def test_any_name_becomes_a_safe_and_distinct_folder():
    chance = random.Random(0)
    names = {"".join(chance.choices("aA./\\_~:é\0 ", k=chance.randint(1, 5))) for _ in range(3000)}
    names = sorted(names | {"..", "run.json", "NUL", "x" * 500})
    folders = folder_names(names)
    assert len({folder.casefold() for folder in folders}) == len(names)
    assert all(
        x[0].isalnum() and x[-1] != "." and len(x) < 130 and not set(x) & set("/\\:\0 ")
        for x in folders
    )
    assert [escape(name) for name in ("layer1.0.conv1", "relu@1")] == ["layer1.0.conv1", "relu@1"]


def test_a_record_names_its_kind_and_the_layout_that_was_read(tmp_path):
    fv.survey(wrap(Tokens(batch_first=False)), fv.channel("mlp"), tmp_path, steps=1)
    assert [(r["kind"], r["layout"]) for r in records(tmp_path)] == [("picture", "TBC:2")]


def test_a_failed_unit_has_a_reason_and_no_picture(tmp_path):
    folder = fv.survey(wrap(brittle()), fv.channel("out", [0, 1]), tmp_path, steps=30).folder
    assert [path.name for path in folder.rglob("*.png")] == ["0001.png"]
    failed, _ = fv.read_results(folder)
    assert failed.status == "failed" and "at step" in failed.reason and not failed.image.any()


def test_a_scan_is_not_called_empty(small, photos, tmp_path):
    fv.exemplars(small, fv.channel("fc"), photos, out=tmp_path)
    with pytest.raises(fv.FeatvizError, match="holds results of task=exemplars"):
        fv.read_results(tmp_path)


@pytest.mark.parametrize("name", ["index.html", "Small/index.html", "_assets/gallery.css"])
def test_a_file_of_the_users_is_never_replaced(small, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(fv.FeatvizError, match="didn't write"):
        fv.survey(small, fv.channel("fc"), tmp_path, steps=1)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    "damage", [('"folder"', '"fodler"'), ('"layers": [', '"layers": [5,'), ("{", "")]
)
def test_a_damaged_run_is_left_out_until_its_command_repairs_it(small, tmp_path, damage):
    file = fv.survey(small, fv.channel("fc"), tmp_path, steps=1).folder / "run.json"
    whole = file.read_text()
    file.write_text(whole.replace(*damage, 1))
    with pytest.warns(fv.FeatvizWarning, match="damaged"):
        fv.survey(small, fv.channel("fc"), tmp_path, steps=1, seed=1)
    assert file.parent.name not in (tmp_path / "index.html").read_text()
    assert fv.survey(small, fv.channel("fc"), tmp_path, steps=1).skipped == 1
    assert file.read_text() == whole and file.parent.name in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("out", ["outputs", "."])
@pytest.mark.parametrize("task", ["task=exemplars", "task=gradients", "method=dream steps=1"])
def test_results_are_not_taken_for_photos(cli, task, out):
    for index in range(3):
        Image.new("RGB", (16, 16), (80 * index, 9, 200)).save(f"{index}.png")
    arguments = [*SMALL, *task.split(), "images=.", "layer=fc", "channel=0", f"out={out}"]
    cli(*arguments)
    text = cli(*arguments).text
    assert " 0 to do" in text and "warning" not in text


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_without_locks(small, cli, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert fv.survey(small, fv.channel("fc"), "outputs", steps=1).drawn == 1
    assert "index.html" in cli("task=gallery").text


def test_a_job_neither_rewrites_nor_rereads_most_other_runs(small, cli, tmp_path, monkeypatch):
    first = fv.survey(small, fv.channel("fc"), "outputs", steps=1).folder
    for index in range(100):
        shutil.copytree(first, first.with_name(f"pyramid-{index:010}"))
    cli("task=gallery")
    before = {path: path.stat().st_mtime_ns for path in first.parent.glob("pyramid-*/**/*")}
    opened, plain = set(), Run.open
    monkeypatch.setattr(Run, "open", lambda path: opened.add(path) or plain(path))
    new = fv.survey(small, fv.channel("fc"), "outputs", steps=1, seed=1).folder
    assert len(opened) <= 25
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert (first.parent / "index.html").read_text().count("/index.html") == 102 + 1
    assert new.name in (first.parent / "index.html").read_text()
