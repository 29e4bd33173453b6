"""A column of the table that every task must pass: a deleted photo leaves the whole gallery."""

import itertools
import os
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from featviz.store import runs_in
from tests.conftest import records
from tests.runner.test_every_task import CHANGES, TABLE, Row, inputs, pytestmark  # noqa: F401

# These results are made from one photo or a few, and docs/results.md says that they stay.
STAYING = {"gradients", "circuits"}
ROWS = {(name, "images"): row for name, row in TABLE.items() if "images=" in row.keys + row.before}
ROWS |= {
    (name, "validation"): Row(f"{row.keys} validation=held")
    for name, row in TABLE.items()
    if row.reads("validation")
}


@pytest.fixture(autouse=True)
def working_folder(inputs, cli, tmp_path):  # noqa: F811
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    shutil.copy("more/b/11.png", "photos/b")  # so that there is one to spare
    for file in Path("more").glob("*/*[01].png"):
        (folder := Path("held", file.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(file).transpose(0).save(folder / f"held{file.name}")


def shown():
    """Each photo that a record shows, with its thumbnail's file."""
    return [
        (photo.name, run.thumbnails / photo.thumbnail)
        for run in runs_in(Path("outputs"))
        for layer in run.filled_layers()
        for record in run.records(layer)
        for photo in record.shown_photos
    ]


def first_shown(folder):
    name = next(name for name, _ in shown() if Path(folder, name).exists())
    return name, {file for other, file in shown() if other == name}


def naming(name, but=()):
    kept = {run.path for run in runs_in(Path("outputs")) if run.info.task in but}
    files = (x for x in Path("outputs").rglob("*") if x.is_file() and not kept & {*x.parents})
    return [file for file in files if name.encode() in file.read_bytes()]


@pytest.mark.parametrize(("name", "key"), ROWS)
def test_a_deleted_photo_leaves_the_runs_of_an_earlier_model_too(cli, name, key):
    row = ROWS[name, key]
    folder = re.search(rf"{key}=(\w+)", row.keys + row.before)[1]
    row.run(cli)
    cli("task=report")
    if name == "gradients":
        assert not shown()
        return
    photo, copies = first_shown(folder)
    copies = {file.read_bytes() for file in copies}
    copies |= {
        x["path"].with_suffix(".png").read_bytes()
        for x in records("outputs")
        if x["kind"] == "exemplars" and x["strongest"][0]["name"] == photo
    }
    others = {x for x, _ in shown()} - {photo}
    assert naming(photo, but=STAYING)

    os.remove(Path(folder, photo))
    CHANGES["model"]()
    row.run(cli)
    assert naming(photo, but=STAYING) == []
    assert not Path("outputs/report.html").exists()
    thumbnails = set(Path("outputs").glob("*/*/_photos/*"))
    assert thumbnails == {file for _, file in shown()}
    covers = Path("outputs").glob("*/*/*/*.png")
    assert not copies & {file.read_bytes() for file in (*thumbnails, *covers)}
    assert others <= {x for x, _ in shown()}
    cli("task=report")


def test_a_replaced_photo_leaves_and_a_touched_one_stays(cli):
    TABLE["audit"].run(cli)
    photo, copies = first_shown("more")
    os.utime(Path("more", photo), (1, 1))
    TABLE["exemplars"].run(cli, "channel=0", swap=("=photos", "=more"))
    assert all(file.exists() for file in copies)
    Image.new("RGB", (16, 16)).save(Path("more", photo))
    TABLE["exemplars"].run(cli, "channel=0", swap=("=photos", "=more"))
    assert not any(file.exists() for file in copies)
    assert "deleted or replaced" in next(Path("outputs").glob("*/audit-*/index.html")).read_text()


def test_a_validation_photo_outlasts_a_training_photo_of_its_name(cli):
    shutil.copytree("photos", "twin")
    TABLE["evaluate"].run(cli, "validation=twin")
    (photo, copy), *_ = shown()
    os.remove(Path("photos", photo))
    TABLE["exemplars"].run(cli, "channel=0")
    assert copy.exists()


def test_a_photo_that_comes_back_is_shown_again(cli):
    row = TABLE["exemplars"]
    row.run(cli)
    before, (photo, _) = shown(), first_shown("photos")
    os.rename(Path("photos", photo), "aside.png")
    row.run(cli, "top=2")
    os.rename("aside.png", Path("photos", photo))
    row.run(cli)
    assert set(before) <= set(shown())


def test_a_class_whose_photos_were_replaced_loses_its_concepts(cli):
    def split():
        return {x["label"]: x["outdated"] for x in records("outputs") if x["kind"] == "concepts"}

    keys = TABLE["audit"].keys.replace("audit", "concepts").split()
    cli(*keys)
    assert split() == {"a": False, "b": False}
    os.remove(Path("more", next(x for x, _ in shown() if x.startswith("b/"))))
    cli(*keys, "channel=a")
    assert split() == {"a": False, "b": True}
    for file, gray in zip(Path("more/b").iterdir(), itertools.count(0, 5)):
        Image.new("L", (16, 16), gray).save(file)
    cli(*keys, "channel=a")
    assert split() == {"a": False}
